"""Running jobs on Slurm, as job arrays, through submitit.

Waiting asks `squeue`. submitit would ask `sacct`, which a cluster without accounting lacks, and
would then wait for ever on a job that was killed.
"""

from __future__ import annotations

import os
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
    flags = {key.replace("-", "_"): value for key, value in options.items()}
    if reserved := sorted(flags.keys() & {"array", "job_name", "output", "error", "signal"}):
        raise InputError(f"The sweep sets Slurm's {reserved[0]} itself. Remove that option.")
    minutes, setup = str(flags.pop("time", _DEFAULT_MINUTES)), flags.pop("setup", [])
    if not minutes.isdecimal() or int(minutes) < 3:
        raise InputError(f"Slurm's time is {minutes}. Give it in whole minutes, at least 3.")
    if device is not None and device.startswith("cuda"):
        has_gpu = any(key == "gres" or key.startswith("gpus") for key in flags)
        flags |= {} if has_gpu else {"gpus_per_node": 1}
    executor = submitit.SlurmExecutor(out.resolve() / "slurm", max_num_timeout=_MOST_REQUEUES)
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


def submit(
    executor: Any, out: Path, names: Sequence[str], queued: Mapping[str, str]
) -> dict[str, str]:
    """Submit the jobs. Returns the Slurm id of each, and of those already `queued`."""
    submitit = import_extra("submitit", extra="slurm")
    ids = dict(queued)
    for start in range(0, len(names), _LARGEST_ARRAY):
        batch = names[start : start + _LARGEST_ARRAY]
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
