"""Measure CSR-ADM's clean return on Pendulum-P at noise 0.1, with the default settings.

    python -m experiments.pendulum --out runs/pendulum

The target is a mean of at least -250 after 16,000 steps, over five seeds. Settings were tuned on
seeds 0 and 100. The exit status is 1 if the target is missed.
"""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from worldlemma import agents, envs
from worldlemma._errors import InputError
from worldlemma._storage import write_json
from worldlemma.cli._terminal import Device, progress_bar
from worldlemma.gate import require_properties

TASK, NOISE, STEPS, TARGET = "Pendulum-P", 0.1, 16_000, -250.0
SEEDS = (1, 2, 3, 4, 5)


def measure(
    out: Annotated[Path, typer.Option(help="Folder for the runs and result.json.")],
    device: Device = "cpu",
    skip_properties: Annotated[
        bool, typer.Option(help="Run without a pass of properties/. The result records it.")
    ] = False,
) -> None:
    """Train each seed, continuing any that was interrupted, and write result.json."""
    gate = require_properties(device, override=skip_properties)
    runs = []
    for seed in SEEDS:
        config = agents.configure(TASK, noise=NOISE, steps=STEPS, seed=seed)
        with progress_bar() as progress:
            runs.append(agents.train(config, out / f"seed-{seed}", progress, device=device))
        print(f"seed {seed}: {runs[-1].returns[-1]:.0f}", flush=True)
    mean = fmean(run.returns[-1] for run in runs)
    summary = {
        "format": 1,
        "gate": gate,
        "target": TARGET,
        "mean_return": mean,
        "random_floor": envs.random_floor(TASK, episodes=100).mean(),
        "constant_floor": envs.constant_floor(TASK, episodes=100).mean(),
        "steps": runs[0].steps,
        "returns": {run.config.seed: [round(r, 1) for r in run.returns] for run in runs},
        "cpu_seconds": [round(run.cpu_seconds) for run in runs],
        "config": dataclasses.asdict(runs[0].config),
    }
    write_json(out / "result.json", summary)
    print(f"mean {mean:.0f}: the target of {TARGET:.0f} is {'met' if mean >= TARGET else 'missed'}")
    raise typer.Exit(0 if mean >= TARGET else 1)


if __name__ == "__main__":
    try:
        typer.run(measure)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
