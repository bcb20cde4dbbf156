"""`python -m experiments.denoising`, from the root of the checkout."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from experiments.denoising.pages import RESULTS, filled_pages
from worldlemma._core.errors import InputError
from worldlemma._core.storage import read_json, write_file, write_json
from worldlemma.cli._terminal import SkipProperties, new_app, run_app

Case = Callable[[int], dict[str, float]]
"""Measures one seed."""

app = new_app("The denoiser and the causal-state filter, against the best possible.")


def _cases(study: str) -> dict[str, Case]:
    from experiments.denoising import finite, mixtures, sequences

    laws = {name: partial(mixtures.measure, build()) for name, build in mixtures.MIXTURES.items()}
    two_modes = partial(laws["two modes, 2-D"], draws=4000)
    studies: dict[str, dict[str, Case]] = {
        "mixtures": {**laws},
        "scores": {
            "mixture, two-term loss": partial(two_modes, loss="two-term", updates=500),
            "MLP, two-term loss": partial(two_modes, score="mlp"),
            "MLP, as printed": partial(two_modes, score="mlp", variant="paper"),
        },
        "linear": {"oscillators": partial(sequences.measure_linear, "oscillators")},
        "systems": {
            name: partial(sequences.measure_linear, name, updates=50) for name in sequences.SYSTEMS
        },
        "noise": {name: partial(sequences.measure_noise, name) for name in sequences.SYSTEMS},
        "pendulum": {"noise 0.5": sequences.measure_pendulum},
        "finite": {"six states and a distractor": finite.measure},
    }
    return studies[study]


@app.command()
def run(
    study: Annotated[
        Literal["mixtures", "scores", "linear", "systems", "noise", "pendulum", "finite"],
        typer.Argument(),
    ],
    seeds: Annotated[int, typer.Option(min=1, help="Seeds 0, 1, ... for each case.")] = 1,
    out: Annotated[Path, typer.Option(help="The folder for STUDY.json.")] = RESULTS,
    skip_properties: SkipProperties = False,
) -> None:
    """Measure one study, on the CPU."""
    from worldlemma.gate import require_properties

    result = out / f"{study}.json"
    if result.exists():
        stored = len({row["seed"] for row in read_json(result, newest_format=1)["rows"]})
        if stored > seeds:
            raise InputError(
                f"{result} holds {stored} seeds, and this run would replace them with {seeds}. "
                f"Pass --seeds {stored}, or another --out."
            )
    gate = require_properties("cpu", override=skip_properties)
    rows = []
    for name, case in _cases(study).items():
        for seed in range(seeds):
            start = time.process_time()
            figures = {**case(seed), "cpu_seconds": time.process_time() - start}
            rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
            rows.append({"case": name, "seed": seed, **rounded})
            print(*(f"{key}={value}" for key, value in rows[-1].items()), sep="  ", flush=True)
    write_json(result, {"format": 1, "study": study, "gate": gate, "rows": rows})


@app.command()
def publish() -> None:
    """Bring the manual's tables up to date with the committed results."""
    for page, text in filled_pages().items():
        write_file(page, text)


if __name__ == "__main__":
    run_app(app, "python -m experiments.denoising")
