"""`python -m experiments.faults`, from the root of the checkout."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from experiments.faults import tables
from experiments.faults.judging import judge_runs
from experiments.faults.planted import tables as planted
from experiments.faults.planted.cases import FRAMES, measure_run
from experiments.faults.planted.scoring import COLUMNS, Row, judge_cases
from experiments.publishing import DOCS, filled
from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.storage import write_file, write_json
from worldlemma.cli._terminal import Device, SkipProperties, new_app, progress_bar, run_app
from worldlemma.gate import require_properties
from worldlemma.runs import open_run
from worldlemma.tables import write_table

app = new_app("Score the audit on faults that are known to be there.")
PAGE = DOCS / "studies/faults.md"
COMMITTED = Path(__file__).resolve().parent / "results"
_FILES = (("cases.csv", "study.json"), (tables.FILE, "trained.json"))


@app.command()
def judge(
    runs: Annotated[Path, typer.Argument(help="The folder that the study's runs were trained in.")],
    out: Annotated[Path, typer.Option(help="For the results, and measurements to resume from.")],
    fitting: Annotated[
        bool, typer.Option("--fitting", help="Take the seeds that the rules may be fixed on.")
    ] = False,
    device: Device = None,
    skip_properties: SkipProperties = False,
) -> None:
    """Audit the runs that were trained with faults and without, and print the scores."""
    gate = require_properties(device, override=skip_properties)
    with progress_bar() as progress:
        outcomes = list(judge_runs(runs, out / "measurements", device, fitting, progress))
    if not outcomes:
        raise InputError(f"{runs} has no runs. Make them with experiments.faults.training.")
    tables.write_outcomes(out, outcomes)
    write_json(out / "trained.json", {"format": 1, "fitting": fitting, "gate": gate})
    print(*tables.blocks(outcomes).values(), sep="\n\n")


@app.command()
def run(
    fit: Annotated[list[Path], typer.Option(help="A run to fix thresholds on. Repeat it.")],
    score: Annotated[list[Path], typer.Option(help="A run to score on. Repeat it.")],
    out: Annotated[Path, typer.Option(help="For the results, and measurements to resume from.")],
    damaged: Annotated[
        int, typer.Option(min=1, help="Checkpoints to damage in a scoring run.")
    ] = 2,
    device: Device = None,
    skip_properties: SkipProperties = False,
) -> None:
    """Plant faults in the encoders of some checkpoints, and print the scores."""
    if {path.resolve() for path in fit} & {path.resolve() for path in score}:
        raise InputError("A run is named under both --fit and --score. Keep them apart.")
    runs = [(role, open_run(path)) for role, ps in (("fit", fit), ("score", score)) for path in ps]
    if not any(role == "fit" and len(opened.checkpoints) > 1 for role, opened in runs):
        raise InputError("The thresholds need a run under --fit with two checkpoints or more.")
    gate = require_properties(device, override=skip_properties)
    cases: list[Row] = []
    for role, opened in runs:
        with progress_bar() as progress:
            count = damaged if role == "score" else 0
            rows = measure_run(
                opened, count, out / "measurements", resolve_device(device), progress
            )
        cases += judge_cases(opened.path.name, role, rows)
    cells = [[round(c[k], 4) if isinstance(c[k], float) else c[k] for k in COLUMNS] for c in cases]
    write_table(out / "cases.csv", COLUMNS, cells)
    write_json(out / "study.json", {"format": 1, "frames": FRAMES, "gate": gate})
    print(*planted.blocks(planted.read_cases(out)).values(), sep="\n\n")


@app.command()
def publish(
    out: Annotated[Path | None, typer.Option(help="A study whose results to adopt.")] = None,
) -> None:
    """Regenerate the manual's tables from the committed result files."""
    if out is not None:
        finished = [names for names in _FILES if all((out / name).is_file() for name in names)]
        if not finished:
            raise InputError(f"{out} holds no results. Finish a study with `judge` or `run`.")
        for name in (name for names in finished for name in names):
            write_file(COMMITTED / name, (out / name).read_bytes())
    write_file(PAGE, filled(PAGE, committed_blocks()))


def committed_blocks() -> dict[str, str]:
    """The page's tables, from the committed results of both studies."""
    trained = tables.blocks(tables.read_outcomes(COMMITTED))
    return trained | planted.blocks(planted.read_cases(COMMITTED))


if __name__ == "__main__":
    run_app(app, "python -m experiments.faults")
