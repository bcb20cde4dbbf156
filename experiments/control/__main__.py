"""`python -m experiments.control`: run the deployment trial, and publish results in the manual."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from experiments.control import deployment
from experiments.control.page import COMMITTED, DEPLOYMENT, PAGE, blocks, committed, figure_path
from experiments.publishing import filled
from worldlemma import sweep
from worldlemma._core.plot_style import save_figure
from worldlemma._core.storage import write_file, write_json
from worldlemma.cli._terminal import SkipProperties, new_app, run_app
from worldlemma.gate import require_properties

app = new_app("The control study.")


@app.command()
def deploy(
    out: Annotated[Path, typer.Option(help="Folder for the policies' runs.")],
    skip_properties: SkipProperties = False,
) -> None:
    """Deploy policies trained on clean observations behind each denoiser, and store the result."""
    gate = require_properties("cpu", override=skip_properties)
    trials = [deployment.trial(seed, out / f"seed-{seed}") for seed in deployment.SEEDS]
    write_json(DEPLOYMENT, {"format": 1, "gates": [gate], "trials": trials})


@app.command()
def publish(
    sweeps: Annotated[
        list[Path] | None, typer.Argument(help="Sweep folders to adopt, named after their presets.")
    ] = None,
) -> None:
    """Regenerate the manual's tables and curves from the committed result files."""
    for folder in sweeps or []:
        write_json(COMMITTED / f"{folder.resolve().name}.json", sweep.read_results(folder))
    for name, results in committed().items():
        if figure := figure_path(name, results):
            save_figure(sweep.plot_curves(results), PAGE.parent / figure)
    write_file(PAGE, filled(PAGE, blocks()))


if __name__ == "__main__":
    run_app(app, "python -m experiments.control")
