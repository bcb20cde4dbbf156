"""Measure what the causal state drops, keeps and recalls.

    python -m experiments.causal_state run returns --out runs/causal-state
    python -m experiments.causal_state publish runs/causal-state

Each case and seed has its own file, so an interrupted part continues where it stopped.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from experiments.causal_state import page, planted, probes, returns, tasks
from worldlemma._core.errors import InputError
from worldlemma._core.storage import read_json, write_file, write_json
from worldlemma.cli._terminal import SkipProperties, new_app, run_app
from worldlemma.gate import require_properties

_SEEDS = range(101, 106)  # settings were tuned on seeds 0 to 9, and 100


class Part(NamedTuple):
    cases: Collection[str]
    measure: Callable[[str, int, Path], dict[str, Any]]
    seeds: range = _SEEDS[:3]


PARTS = {
    "returns": Part(returns.ARMS, returns.measure, _SEEDS),
    "planted": Part(planted.CASES, lambda case, seed, _: planted.measure(case, seed), _SEEDS),
    "tasks": Part(tasks.CASES, lambda case, seed, _: tasks.measure(case, seed)),
    "rewards": Part(
        probes.REWARDS, lambda case, seed, _: probes.measure_rewards(case, seed), _SEEDS[:2]
    ),
    "cues": Part(probes.CUES, lambda case, seed, _: probes.measure_cue(case, seed)),
}

app = new_app("What the causal state drops, keeps and recalls.")


@app.command()
def run(
    part: Annotated[str, typer.Argument(help=f"One of {', '.join(PARTS)}.")],
    out: Annotated[Path, typer.Option(help="Folder for the runs and their results.")],
    skip_properties: SkipProperties = False,
) -> None:
    """Measure every case of one part, on the CPU."""
    if part not in PARTS:
        raise InputError(f"Unknown part {part!r}. Use one of {', '.join(PARTS)}.")
    gate, (cases, measure, seeds) = require_properties("cpu", override=skip_properties), PARTS[part]
    for case in cases:
        for seed in seeds:
            name = re.sub(r"\W+", "-", f"{case} {seed}".lower())
            if not (path := out / part / f"{name}.json").exists():
                result = measure(case, seed, out / "runs" / name)
                record = {"gate": gate, "case": case, "seed": seed, "result": result}
                write_json(path, {"format": 1, **record})
                print(f"{case}, seed {seed}: done", flush=True)


@app.command()
def publish(out: Annotated[Path, typer.Argument(help="The folder that `run` wrote.")]) -> None:
    """Copy the results of the parts in that folder into the repository, and rewrite the page."""
    measured = [part for part in PARTS if any((out / part).glob("*.json"))]
    if not measured:
        raise InputError(f"{out} holds no results. Give the --out of a run.")
    for part in measured:
        records = [read_json(path, newest_format=1) for path in sorted((out / part).glob("*.json"))]
        gates = list({repr(each["gate"]): each["gate"] for each in records}.values())
        cases = {
            case: [
                {"seed": each["seed"], "gate": gates.index(each["gate"]), **each["result"]}
                for each in records
                if each["case"] == case and each["seed"] in PARTS[part].seeds
            ]
            for case in PARTS[part].cases
        }
        write_json(page.RESULTS / f"{part}.json", {"format": 1, "gates": gates, "cases": cases})
    write_file(page.PAGE, page.filled_page())
    page.draw_curves()


if __name__ == "__main__":
    run_app(app, "python -m experiments.causal_state")
