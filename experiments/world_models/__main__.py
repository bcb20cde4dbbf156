"""`python -m experiments.world_models`, from the root of the checkout."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from worldlemma._errors import InputError
from worldlemma.cli._terminal import Device, progress_bar

app = typer.Typer(
    help="The auditing paper's study, on DreamerV3 runs trained here.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Preset = Annotated[Literal["cpu", "paper", "debug"], typer.Option(help="The size of the study.")]
Out = Annotated[Path, typer.Option(help="The study's folder: runs, audits and results.")]
SkipProperties = Annotated[
    bool,
    typer.Option("--skip-properties", help="Start without a pass of the properties. Recorded."),
]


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
) -> None:
    """Remake the data of `worldlemma demo` from a run."""
    from experiments.world_models.demo import make_demo

    make_demo(source, to)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. Exit status: 0 done, 2 bad input, 1 anything else."""
    try:
        app(arguments, prog_name="python -m experiments.world_models")
    except InputError as error:
        print(f"world_models: {error}", file=sys.stderr)
        raise SystemExit(2) from None


if __name__ == "__main__":
    main()
