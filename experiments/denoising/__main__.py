"""`python -m experiments.denoising`, from the root of the checkout."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from experiments.denoising.pages import PAGE, RESULTS, filled_page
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


def _rows(
    study: str, seeds: int, recordings: Path | None
) -> Iterator[tuple[str, int, dict[str, float]]]:
    from experiments.denoising import faults, promise

    if study == "promise":
        for seed in range(seeds):
            yield f"fault: {promise.System.drawn(seed).fault}", seed, promise.measure(seed)
        return
    if study not in ("faults", "recordings"):
        for name, case in _cases(study).items():
            yield from ((name, seed, case(seed)) for seed in range(seeds))
        return
    for compare in faults.recorded(recordings) if recordings else faults.simulated():
        for seed in range(seeds):
            yield from ((name, seed, found) for name, found in compare(seed))


@app.command()
def run(
    study: Annotated[
        Literal[
            "mixtures",
            "scores",
            "linear",
            "systems",
            "noise",
            "pendulum",
            "finite",
            "promise",
            "faults",
            "recordings",
        ],
        typer.Argument(),
    ],
    seeds: Annotated[int, typer.Option(min=1, help="Seeds 0, 1, ... for each case.")] = 1,
    out: Annotated[Path, typer.Option(help="The folder for STUDY.json.")] = RESULTS,
    recordings: Annotated[
        Path | None, typer.Option(help="For `recordings`: the folder of the real pendulum's files.")
    ] = None,
    skip_properties: SkipProperties = False,
) -> None:
    """Measure one study, on the CPU."""
    from worldlemma.gate import require_properties

    if (study == "recordings") != (recordings is not None):
        raise InputError("The study `recordings`, and no other, takes --recordings FOLDER.")
    result = out / f"{study}.json"
    if result.exists():
        stored = len({row["seed"] for row in read_json(result, newest_format=1)["rows"]})
        if stored > seeds:
            raise InputError(
                f"{result} holds {stored} seeds, and this run would replace them with {seeds}. "
                f"Pass --seeds {stored}, or another --out."
            )
    gate = require_properties("cpu", override=skip_properties)
    rows, start = [], time.process_time()
    for name, seed, found in _rows(study, seeds, recordings):
        found, start = {**found, "cpu_seconds": time.process_time() - start}, time.process_time()
        rounded = {key: float(f"{value:.4g}") for key, value in found.items()}
        rows.append({"case": name, "seed": seed, **rounded})
        print(*(f"{key}={value}" for key, value in rows[-1].items()), sep="  ", flush=True)
    write_json(result, {"format": 1, "study": study, "gate": gate, "rows": rows})


@app.command()
def publish() -> None:
    """Bring the manual's tables up to date with the committed results."""
    write_file(PAGE, filled_page())


if __name__ == "__main__":
    run_app(app, "python -m experiments.denoising")
