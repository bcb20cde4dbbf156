"""`python -m experiments.world_models`, from the root of the checkout."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from worldlemma._core.errors import InputError
from worldlemma.cli._terminal import Device, SkipProperties, new_app, progress_bar, run_app

app = new_app("The auditing paper's study, on DreamerV3 runs trained here.")

Preset = Annotated[Literal["cpu", "paper", "debug"], typer.Option(help="The size of the study.")]
Out = Annotated[Path, typer.Option(help="The study's folder: runs, audits and results.")]


def _gate_and_train(
    preset: str, out: Path, only: Sequence[str], device: str | None, skip_properties: bool
) -> dict[str, Any]:
    from experiments.world_models.presets import STUDIES
    from experiments.world_models.training import train_run
    from worldlemma.gate import require_properties

    runs = {name: config for arm in STUDIES[preset].arms for name, config in arm.runs().items()}
    if unknown := set(only) - runs.keys():
        raise InputError(f"There is no run {min(unknown)!r}. The runs: {', '.join(runs)}.")
    gate = require_properties(device, override=skip_properties)
    for name in only or runs:
        with progress_bar() as progress:
            train_run(runs[name], out / name, gate, device, progress)
    return gate


@app.command()
def run(
    out: Out, preset: Preset = "cpu", device: Device = None, skip_properties: SkipProperties = False
) -> None:
    """Train what is not yet trained, audit it, and write OUT/results."""
    from experiments.world_models import measuring, pages, tables
    from experiments.world_models.presets import STUDIES
    from experiments.world_models.results import read_results

    record = {"preset": preset, "gate": _gate_and_train(preset, out, (), device, skip_properties)}
    with progress_bar() as progress:
        measuring.measure(STUDIES[preset], out, out / "results", record, device, progress)
    results = read_results(out / "results")
    print(f"{tables.answer(results)}\n\nSee {pages.write_report(results, out / 'results')}")


@app.command()
def train(
    names: Annotated[list[str], typer.Argument(help="Runs, such as catch-0.")],
    out: Out,
    preset: Preset = "cpu",
    device: Device = None,
    skip_properties: SkipProperties = False,
) -> None:
    """Train only some runs, so that several processes can share the work."""
    _gate_and_train(preset, out, names, device, skip_properties)


@app.command()
def publish(
    out: Annotated[Path | None, typer.Option(help="A study whose results to adopt.")] = None,
) -> None:
    """Regenerate the manual's tables and figures from the committed result files."""
    from experiments.world_models import pages
    from experiments.world_models.results import copy_results, read_results

    if out is not None:
        copy_results(out / "results", pages.COMMITTED)
    pages.write_page(read_results(pages.COMMITTED))


@app.command()
def demo(
    source: Annotated[Path, typer.Argument(help="A finished run, such as OUT/crafter-0.")],
    to: Annotated[Path, typer.Option(help="Where to put it.")] = Path(
        "impl/worldlemma/demo/crafter"
    ),
    last_only: Annotated[
        bool, typer.Option("--last-only", help="Keep the last agent whole, as the Catch demos do.")
    ] = False,
) -> None:
    """Remake the data of `worldlemma demo` from a run."""
    from experiments.world_models.demo import copy_last_checkpoint, make_demo

    (copy_last_checkpoint if last_only else make_demo)(source, to)


if __name__ == "__main__":
    run_app(app, "python -m experiments.world_models")
