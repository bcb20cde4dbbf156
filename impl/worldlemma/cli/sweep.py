"""`worldlemma sweep`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from worldlemma._core.errors import InputError
from worldlemma.cli._terminal import Device, SkipProperties, progress_bar

if TYPE_CHECKING:
    from worldlemma.sweep import Sweep


def sweep(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[SWEEP]", help="A preset or a TOML file. Leave out to list the presets."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The sweep's folder: new, empty, or its own.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Replace a setting: steps=50k, seed=[0,1]."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the jobs and their states, and run nothing.")
    ] = False,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Report on the jobs that have finished so far.")
    ] = False,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Jobs at a time.  [default: one for each core; on Slurm, all]"),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Run the jobs on Slurm.")] = False,
    slurm_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="An sbatch option: partition=gpu, time=240 (minutes)."
        ),
    ] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Return as soon as Slurm has the jobs.")
    ] = False,
    device: Device = None,
    skip_properties: SkipProperties = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the report of a sweep with other jobs.")
    ] = False,
) -> None:
    """Run a grid of training runs, denoising trials or audits, here or on Slurm.

    Run the same command again to continue: finished jobs are kept, and the others resume. The exit
    status is 1 if any job did not finish.
    """
    if (slurm_option or no_wait) and not slurm:
        raise InputError("--slurm-option and --no-wait are for Slurm. Add --slurm.")
    if source is not None and out is None and not dry_run:
        raise InputError("Name the sweep's folder with --out, or list its jobs with --dry-run.")

    from worldlemma import sweep as sweeps

    if source is None:
        presets = sweeps.list_presets()
        for name, path in presets.items():
            print(f"{name:<{max(map(len, presets))}}  {path}")
        return
    grid = sweeps.load_sweep(source, settings or [])
    if dry_run or out is None:
        _list_jobs(grid, out)
        return
    options: dict[str, Any] = {
        "workers": workers,
        "slurm": dict(map(_slurm_option, slurm_option or [])) if slurm else None,
        "device": device,
        "skip_properties": skip_properties,
        "overwrite": overwrite,
    }
    if report_only:
        results = sweeps.report_sweep(grid, out, overwrite=overwrite)
    elif no_wait:
        ids = sweeps.submit_sweep(grid, out, **options)
        print(f"Jobs in Slurm's queue: {len(ids)}. Run again without --no-wait for the report.")
        return
    else:
        results = _run(grid, out, options)
    print(sweeps.markdown_tables(results))
    print(f"Report: {out / 'report.html'}")
    if results["unfinished"] and not report_only:
        typer.echo(
            f"worldlemma: {len(results['unfinished'])} of {len(grid.jobs)} jobs did not finish. "
            f"Their output is in {out / 'jobs'}. Run again to retry them.",
            err=True,
        )
        raise typer.Exit(1)


def _slurm_option(text: str) -> tuple[str, Any]:
    """Brackets make a list of `setup` lines. Elsewhere they are Slurm's, as in a constraint."""
    from worldlemma._core.settings import split_setting
    from worldlemma.sweep.grid import split_axis

    key, value = split_setting(text if "=" in text else f"{text}=true")
    return split_axis(text) if key == "setup" else (key, value)


def _run(grid: Sweep, out: Path, options: dict[str, Any]) -> dict[str, Any]:
    from worldlemma.sweep import run_sweep

    try:
        with progress_bar() as progress:
            return run_sweep(grid, out, **options, progress=progress)
    except KeyboardInterrupt:
        fate = "The jobs have stopped" if options["slurm"] is None else "Slurm's jobs carry on"
        typer.echo(f"worldlemma: {fate}. Run the same command to continue.", err=True)
        raise


def _list_jobs(grid: Sweep, out: Path | None) -> None:
    from worldlemma.sweep import job_states

    states = {job.name: "new" for job in grid.jobs} if out is None else job_states(grid, out)
    for name, state in states.items():
        print(f"{state:<9}{name}")
    counts = ", ".join(f"{count} {state}" for state, count in Counter(states.values()).items())
    print(f"{grid.title}: {counts}")
