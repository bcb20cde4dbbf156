"""Running jobs on Slurm, as job arrays, through submitit.

Waiting asks `squeue`. submitit would ask `sacct`, which a cluster without accounting lacks, and
would then wait for ever on a job that was killed.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError, import_extra
from worldlemma._core.storage import explain_write_errors, read_json, write_json
from worldlemma.sweep.records import log_path
from worldlemma.sweep.worker import perform

_FORMAT = 1
_JOB_NAME = "worldlemma"
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
_MOST_REQUEUES = 100
_DEFAULT_MINUTES = 240
_SQUEUE_TRIES = 4
_TRUTHS = {"kill_on_invalid_dep": ("no", "yes"), "wait_all_nodes": (0, 1)}
"""The options that spell out false and true. The other switches are present or absent."""
_SPECIAL = re.compile(r"[%\\'\"\n]")  # what submitit or sbatch would rewrite in a path


class _Resumable:
    """A job that submitit requeues when it is preempted or runs out of time."""

    def __call__(self, out: Path, name: str) -> None:
        with log_path(out, name).open("a", buffering=1) as log:
            print(f"Slurm job {os.environ.get('SLURM_JOB_ID')}", file=log)
            with redirect_stdout(log), redirect_stderr(log):
                if not perform(out, name):
                    raise SystemExit(1)

    def checkpoint(self, out: Path, name: str) -> Any:
        """The same call again: the job's own folder holds its progress."""
        return import_extra("submitit", extra="slurm").helpers.DelayedSubmission(self, out, name)


def make_executor(
    out: Path, options: Mapping[str, Any], *, workers: int | None, threads: int, device: str | None
) -> Any:
    """A submitit executor. `options` are sbatch's, and `setup`: shell lines to run first."""
    submitit = import_extra("submitit", extra="slurm")
    if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise InputError("Slurm's commands are not here. Use a login node, or leave out --slurm.")
    flags = _flags(options)
    if reserved := sorted(flags.keys() & {"array", "job_name", "output", "error", "signal"}):
        raise InputError(f"The sweep sets Slurm's {reserved[0]} itself. Remove that option.")
    minutes, setup = str(flags.pop("time", _DEFAULT_MINUTES)), flags.pop("setup", [])
    if not minutes.isdecimal() or int(minutes) < 3:
        raise InputError(f"Slurm's time is {minutes}. Give it in whole minutes, at least 3.")
    if device is not None and device.startswith("cuda"):
        has_gpu = any(key == "gres" or key.startswith("gpus") for key in flags)
        flags |= {} if has_gpu else {"gpus_per_node": 1}
    executor = submitit.SlurmExecutor(_plain_folder(out), max_num_timeout=_MOST_REQUEUES)
    executor.update_parameters(
        job_name=_JOB_NAME,
        time=int(minutes),
        cpus_per_task=flags.pop("cpus_per_task", threads),
        array_parallelism=workers or _LARGEST_ARRAY,
        setup=[
            f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{threads}}}",
            *([setup] if isinstance(setup, str) else setup),
        ],
        stderr_to_stdout=True,
        additional_parameters=flags,
    )
    return executor


def _flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options as submitit needs them: True for a bare switch, and lists joined by commas."""
    named = {key.lstrip("-_").replace("-", "_"): value for key, value in options.items()}
    flags: dict[str, Any] = {}
    for key, value in named.items():
        truth = {"true": True, "false": False}.get(str(value).lower())
        if truth is None or key == "setup":
            is_list = isinstance(value, list | tuple) and key != "setup"
            flags[key] = ",".join(map(str, value)) if is_list else value
        elif key in _TRUTHS:
            flags[key] = _TRUTHS[key][truth]
        elif truth:
            flags[key] = True
        elif key == "requeue":  # leaving it out would allow requeueing
            flags["no_requeue"] = True
    return flags


def _plain_folder(out: Path) -> Path:
    """The path of `out`/slurm for Slurm: itself, or a link if it holds patterns such as %j.

    The link lies in the nearest parent with a plain path, which the nodes must also see.
    """
    folder = out.resolve() / "slurm"
    if not _SPECIAL.search(str(folder)):
        return folder
    parent = next(path for path in folder.parents if not _SPECIAL.search(str(path)))
    link = parent / f".worldlemma-slurm-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"
    with explain_write_errors(link):
        folder.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(folder)
    return link


def submit(
    executor: Any, out: Path, names: Sequence[str], queued: Mapping[str, str], *, in_turn: bool
) -> dict[str, str]:
    """Submit the jobs. Returns the Slurm id of each, and of those already `queued`.

    Slurm limits the running jobs of each array apart. So with `in_turn`, an array waits for the
    sweep's earlier ones.
    """
    submitit = import_extra("submitit", extra="slurm")
    ids, flags = dict(queued), executor.parameters["additional_parameters"]
    for start in range(0, len(names), _LARGEST_ARRAY):
        batch = names[start : start + _LARGEST_ARRAY]
        if in_turn and ids:
            earlier = ":".join(sorted({job_id.partition("_")[0] for job_id in ids.values()}))
            waits = ",".join(filter(None, [flags.get("dependency"), f"afterany:{earlier}"]))
            executor.update_parameters(additional_parameters=flags | {"dependency": waits})
        try:
            with explain_write_errors(out / "slurm"):
                jobs = executor.map_array(_Resumable(), [out.resolve()] * len(batch), batch)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(
                f"Slurm refused the jobs: {' '.join(str(error).split())}. "
                "Change the options with --slurm-option."
            ) from error
        ids |= {name: job.job_id for name, job in zip(batch, jobs, strict=True)}
        write_json(_ids_path(out), {"format": _FORMAT, "ids": ids})
    return ids


def still_queued(out: Path) -> dict[str, str]:
    """The jobs of an earlier submission that are pending or running, with their ids."""
    if not _ids_path(out).exists() or not shutil.which("squeue"):
        return {}
    ids, active = read_json(_ids_path(out), newest_format=_FORMAT)["ids"], _queue()
    return {name: job_id for name, job_id in ids.items() if job_id in active}


def wait_for(out: Path, ids: Mapping[str, str], watch: Callable[[], None]) -> dict[str, str]:
    """Wait until the jobs have left the queue. Returns where to learn how each ended."""
    pause = 1.0
    while _queue() & set(ids.values()):
        watch()
        time.sleep(pause)
        pause = min(pause * 1.1, 60.0)
    _ids_path(out).unlink(missing_ok=True)
    if (link := _plain_folder(out)) != out.resolve() / "slurm":
        link.unlink()
    return {
        name: f"Slurm job {job_id} ended early: see slurm/{job_id}_0_log.out."
        for name, job_id in ids.items()
    }


def _ids_path(out: Path) -> Path:
    return out / "slurm" / "submitted.json"


def _queue() -> set[str]:
    """The ids of the sweep jobs that Slurm still holds. A busy controller is asked again."""
    command = f"squeue --me --all --array --noheader --format=%i --name {_JOB_NAME}".split()
    for attempt in range(_SQUEUE_TRIES):
        time.sleep(attempt**3)
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        if answer.returncode == 0:
            return set(answer.stdout.split())
    raise InputError(
        f"squeue failed: {answer.stderr.strip()}. Submitted jobs carry on. Run this again later."
    )
