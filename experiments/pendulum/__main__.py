"""Measure CSR-ADM's clean return on Pendulum-P at noise 0.1, with the default settings.

    python -m experiments.pendulum run --out runs/pendulum
    python -m experiments.pendulum publish runs/pendulum

The target is a mean of at least -250 after 16,000 steps, over five seeds. Settings were tuned on
seeds 0 and 100. The exit status is 1 if the target is missed.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from experiments.pendulum.page import COMMITTED, PAGE, filled_page
from worldlemma import agents, envs
from worldlemma._core.storage import read_json, write_file, write_json
from worldlemma.cli._terminal import Device, SkipProperties, new_app, progress_bar, run_app
from worldlemma.gate import require_properties

TASK, NOISE, STEPS, TARGET = "Pendulum-P", 0.1, 16_000, -250.0
SEEDS = (1, 2, 3, 4, 5)

app = new_app("The clean return of CSR-ADM on Pendulum-P.")


@app.command()
def run(
    out: Annotated[Path, typer.Option(help="Folder for the runs and result.json.")],
    device: Device = "cpu",
    skip_properties: SkipProperties = False,
) -> None:
    """Train each seed, continuing any that was interrupted, and write result.json."""
    gate = require_properties(device, override=skip_properties)
    runs = []
    for seed in SEEDS:
        config = agents.configure(TASK, noise=NOISE, steps=STEPS, seed=seed)
        with progress_bar() as progress:
            runs.append(agents.train(config, out / f"seed-{seed}", progress, device=device))
        print(f"seed {seed}: {runs[-1].returns[-1]:.0f}", flush=True)
    mean = fmean(each.returns[-1] for each in runs)
    summary = {
        "format": 1,
        "gate": gate,
        "target": TARGET,
        "mean_return": mean,
        "random_floor": envs.random_floor(TASK, episodes=100).mean(),
        "constant_floor": envs.constant_floor(TASK, episodes=100).mean(),
        "steps": runs[0].steps,
        "returns": {each.config.seed: [round(r, 1) for r in each.returns] for each in runs},
        "cpu_seconds": [round(each.cpu_seconds) for each in runs],
        "config": dataclasses.asdict(runs[0].config),
    }
    write_json(out / "result.json", summary)
    print(f"mean {mean:.0f}: the target of {TARGET:.0f} is {'met' if mean >= TARGET else 'missed'}")
    raise typer.Exit(0 if mean >= TARGET else 1)


@app.command()
def publish(out: Annotated[Path, typer.Argument(help="The folder that `run` wrote.")]) -> None:
    """Copy the result into the repository, and rewrite its table in the manual."""
    write_json(COMMITTED, read_json(out / "result.json", newest_format=1))
    write_file(PAGE, filled_page())


if __name__ == "__main__":
    run_app(app, "python -m experiments.pendulum")
