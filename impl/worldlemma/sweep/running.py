"""Running a sweep: deciding what is left to do, starting it, and reporting."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma._core.storage import holding, write_json
from worldlemma.gate import require_properties, usable_cores
from worldlemma.sweep import slurm as cluster
from worldlemma.sweep.grid import Job, Sweep
from worldlemma.sweep.local import run_locally
from worldlemma.sweep.records import State, current_record, read_record, write_record
from worldlemma.sweep.report import compare_audits, write_report
from worldlemma.sweep.results import RESULTS, Results, collect_results, read_results


def job_states(sweep: Sweep, out: str | Path) -> dict[str, State]:
    """Each job's state in `out`: "new", "started", "failed" or "finished". Writes nothing."""
    return {job.name: current_record(Path(out), job).state for job in sweep.jobs}


def run_sweep(
    sweep: Sweep,
    out: str | Path,
    *,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    device: str | None = None,
    skip_properties: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Results:
    """Run every job that has not finished, and write the results and the report.

    A job that fails does not stop the others: it is listed under "unfinished" in the results,
    and the next call tries it again from where it stopped.

    Args:
        workers: Jobs at a time. By default one for each core, or on Slurm as many as it allows.
        slurm: Run on Slurm, with these sbatch options over the sweep's own; {} for none.
        device: By default, CUDA where a job finds it.
        skip_properties: Start without passing the gate. The results record that.
        overwrite: Replace the results and report of a sweep with other jobs.

    Returns:
        The content of results.json.
    """
    out = Path(out)
    with _holding(sweep, out, overwrite):
        if slurm is not None:
            ids = _submit(sweep, out, slurm, workers, device, skip_properties)
            watch = _watcher(out, list(ids), progress)
            endings = cluster.wait_for(out, ids, watch) if ids else {}
        else:
            if queued := cluster.still_queued(out):
                raise InputError(
                    f"Slurm still holds {len(queued)} jobs of {out}. "
                    "Pass --slurm to wait for them, or cancel them."
                )
            names = _prepare(_unfinished(sweep, out), out, device, skip_properties, gate_on=device)
            workers = workers or max(1, usable_cores() // _threads(sweep))
            endings = run_locally(out, names, workers, _watcher(out, names, progress))
        return _report(sweep, out, endings)


def submit_sweep(
    sweep: Sweep,
    out: str | Path,
    *,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    device: str | None = None,
    skip_properties: bool = False,
    overwrite: bool = False,
) -> dict[str, str]:
    """Queue on Slurm the jobs that are neither finished nor queued, and return at once.

    The arguments are those of `run_sweep`. Returns the Slurm id of each job in the queue.
    """
    with _holding(sweep, Path(out), overwrite):
        return _submit(sweep, Path(out), slurm or {}, workers, device, skip_properties)


def report_sweep(sweep: Sweep, out: str | Path, *, overwrite: bool = False) -> Results:
    """Write the results and the report from what has finished. The sweep may be running."""
    out = Path(out)
    _refuse_other_contents(sweep, out, overwrite)
    if not (out / "jobs").is_dir():
        raise InputError(f"No sweep has started in {out}. Run it first.")
    return _report(sweep, out, {})


def _report(sweep: Sweep, out: Path, endings: Mapping[str, str]) -> Results:
    write_json(out / RESULTS, collect_results(sweep, out, endings))
    results = read_results(out)
    compare_audits(results, out)
    write_report(results, out)
    return results


def _submit(
    sweep: Sweep,
    out: Path,
    options: Mapping[str, Any],
    workers: int | None,
    device: str | None,
    skip_properties: bool,
) -> dict[str, str]:
    executor = cluster.make_executor(
        out, {**sweep.slurm, **options}, workers=workers, threads=_threads(sweep), device=device
    )
    queued = cluster.still_queued(out)
    jobs = [job for job in _unfinished(sweep, out) if job.name not in queued]
    # A login node has no GPU. The first job to get one earns that device's pass.
    names = _prepare(jobs, out, device, skip_properties, gate_on="cpu")
    return cluster.submit(executor, out, names, queued, in_turn=workers is not None)


def _unfinished(sweep: Sweep, out: Path) -> list[Job]:
    states = job_states(sweep, out)
    return [job for job in sweep.jobs if states[job.name] != "finished"]


def _prepare(
    jobs: Sequence[Job], out: Path, device: str | None, skip_properties: bool, gate_on: str | None
) -> list[str]:
    """Pass the gate, and write each job's orders."""
    if jobs:
        require_properties(gate_on, override=skip_properties)
    for job in jobs:
        record = current_record(out, job)
        record.device, record.skip_properties = device, skip_properties
        record.state, record.error = "started" if record.gates else "new", None
        record.progress, record.result = 0.0, None
        write_record(out, job.name, record)
    return [job.name for job in jobs]


def _threads(sweep: Sweep) -> int:
    return max(int(job.settings.get("threads", 1)) for job in sweep.jobs)


def _watcher(out: Path, names: Sequence[str], progress: Progress) -> Callable[[], None]:
    ended: dict[str, State] = {}

    def watch() -> None:
        partial = 0.0
        for name in set(names) - ended.keys():
            record = read_record(out, name)
            if record.state in ("finished", "failed"):
                ended[name] = record.state
            else:
                partial += record.progress
        failed = list(ended.values()).count("failed")
        label = f"{len(ended)} of {len(names)} jobs" + f", {failed} failed" * (failed > 0)
        progress(label, len(ended) + partial, len(names))

    return watch


def _holding(sweep: Sweep, out: Path, overwrite: bool) -> AbstractContextManager[None]:
    """Keep other sweeps out of the folder."""
    _refuse_other_contents(sweep, out, overwrite)
    return holding(out / "jobs" / ".lock", f"A sweep is running in {out}.")


def _refuse_other_contents(sweep: Sweep, out: Path, overwrite: bool) -> None:
    """Adding jobs to an earlier sweep loses nothing, and is allowed."""
    if out.is_file() or (not (out / "jobs").is_dir() and any(out.glob("[!.]*"))):
        raise InputError(f"{out} holds something else. Choose a new or empty folder.")
    if (out / RESULTS).exists() and not overwrite:
        earlier = read_results(out)
        dropped = set(earlier["finished"]) - {job.name for job in sweep.jobs}
        if dropped:
            raise InputError(
                f"{out / RESULTS} includes {min(dropped)}, which this sweep leaves out. Choose "
                "another folder, or pass --overwrite, which keeps the jobs and replaces the report."
            )
