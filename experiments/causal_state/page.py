"""The generated blocks and the plot of docs/studies/causal-state.md."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from experiments.causal_state import planted
from experiments.publishing import DOCS, filled
from worldlemma._core.plot_style import FONT_SIZE, format_steps, new_figure, save_figure
from worldlemma._core.storage import read_json
from worldlemma._core.wording import markdown_table, number
from worldlemma.sweep.estimates import estimate

PAGE = DOCS / "studies/causal-state.md"
RESULTS = Path(__file__).with_name("results")

Runs = list[dict[str, Any]]

_ARMS = {
    "plain": ("None", "csr-adm"),
    "true-state": ("None", "SAC on the true state"),
    "appended": ("Appended", "csr-adm"),
    "mixed": ("Mixed", "csr-adm"),
    "appended-no-bisimulation": ("Appended", "no-bisimulation"),
    "appended-memory": ("Appended", "memory"),
    "appended-metric": ("Appended", "metric loss, no selection"),
}


def cases(part: str) -> dict[str, Runs]:
    """The committed runs of each case that has any."""
    found = read_json(RESULTS / f"{part}.json", newest_format=1)["cases"]
    return {case: runs for case, runs in found.items() if runs}


def filled_page() -> str:
    """The page, with its tables taken from the committed results."""
    blocks = {
        "returns": _returns(),
        "tasks": _tallies(cases("tasks"), cases("tasks")),
        "developed": _tallies(cases("planted"), planted.DEVELOPED_ON),
        "held-out": _tallies(cases("planted"), planted.HELD_OUT),
        "rewards": _rewards(),
        "cues": _cues(),
    }
    return filled(PAGE, blocks)


def draw_curves() -> None:
    """Each arm's mean return, in a band from its worst seed to its best."""
    figure, axes = new_figure(width=7.4)
    for arm, runs in cases("returns").items():
        steps, curves = runs[0]["steps"], np.array([run["returns"] for run in runs])
        (line,) = axes.plot(steps, curves.mean(0), label=": ".join(_ARMS[arm]))
        axes.fill_between(
            steps, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.12, linewidth=0
        )
    format_steps(axes)
    axes.set_ylabel("Clean return")
    figure.legend(loc="outside right center", frameon=False, fontsize=FONT_SIZE)
    save_figure(figure, PAGE.parent / "images/causal-state/returns.svg")


def _returns() -> str:
    rows = []
    for arm, runs in cases("returns").items():
        finals = [run["returns"][-1] for run in runs]
        mean = estimate(finals, trim=0)
        interval = " to ".join(map(number, mean["interval"] or ())) or mean["reason"]
        each, seconds = ", ".join(map(number, finals)), fmean(run["cpu_seconds"] for run in runs)
        kept = _listed(runs, "sources", "d")
        rows.append([*_ARMS[arm], number(mean["value"]), interval, each, kept, f"{seconds:.0f}"])
    header = ["Distractors", "Method", "Mean", "95% interval", "By seed", "Sources kept", "CPU s"]
    return markdown_table(header, rows)


def _tallies(results: dict[str, Runs], names: Collection[str]) -> str:
    def share(runs: Runs, part: str, whole: str) -> str:
        some, total = (sum(run[key] for run in runs) for key in (part, whole))
        text = f"{some} of {total}" if total else ""
        return f"**{text}**" if some and part == "lost" else text

    rows = [
        [name, len(runs), share(runs, "lost", "matter"), share(runs, "dropped", "distractors")]
        for name, runs in results.items()
        if name in names
    ]
    return markdown_table(["Case", "Seeds", "Wrongly dropped", "Distractors dropped"], rows)


def _rewards() -> str:
    columns = [("rewarded", ".1%"), ("default_sources", "d"), ("default", ".3f"), ("plain", ".3f")]
    rows = [
        [case, *(_listed(runs, *c) for c in columns)] for case, runs in cases("rewards").items()
    ]
    header = ["Reward", "Steps rewarded", "Sources kept", "R², default", "R², both off"]
    return markdown_table(header, rows)


def _cues() -> str:
    rows = [
        [task, _listed(runs, "default", ".1%"), _listed(runs, "plain", ".1%")]
        for task, runs in cases("cues").items()
    ]
    return markdown_table(["Task", "Default", "Both off"], rows)


def _listed(runs: Runs, key: str, form: str) -> str:
    return ", ".join(format(run[key], form) for run in runs)
