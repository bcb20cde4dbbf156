"""The tables and the plot of docs/studies/choice.md, and the code in docs/guide/own-model.md."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from experiments.choice.decision import (
    BLOCK,
    SCORE,
    chosen,
    conditions,
    interval,
    resampled_spearman,
    spearman,
)
from experiments.choice.experience import Array
from experiments.choice.fitting import beyond_the_step, by_family
from experiments.choice.results import Measured, read_results
from experiments.choice.scores import MEANINGS, combined
from experiments.publishing import DOCS
from worldlemma._core.plot_style import COLOURS, new_figure, save_figure
from worldlemma._core.storage import read_json
from worldlemma._core.wording import markdown_table

PAGE, PLOT = DOCS / "studies/choice.md", DOCS / "studies/images/choice.svg"
GUIDE, ADAPTER = DOCS / "guide/own-model.md", Path(__file__).resolve().with_name("lander.py")
COMMITTED = Path(__file__).resolve().parent / "results"
FITTING, HELD_OUT, PUBLIC, STUDY = "fitting.csv", "held-out.csv", "public.csv", "study.json"
_FAMILIES = {"actors": "Actors", "planners": "Planners", "across": "Across runs"}


def blocks(folder: Path = COMMITTED) -> dict[str, str]:
    """The page's generated blocks. The committed results stand in for any that `folder` lacks."""
    fitting, held_out, (public,) = (
        read_results((folder if (folder / name).exists() else COMMITTED) / name)
        for name in (FITTING, HELD_OUT, PUBLIC)
    )
    rule = [
        [each.text, _shown(each.margin, each.interval), "yes" if each.met else "**no**"]
        for each in conditions(held_out, public)
    ]
    study = read_json(folder / STUDY, newest_format=1)
    halves = f"Between random halves of the episodes, the mean ρ is {_shown(study['halves'])}."
    return {
        "candidates": _candidates(fitting, public),
        "held-out": _held_out(held_out),
        "public": f"{_public(public)}\n\n{halves}",
        "gate": f"Gate during the test: {study['gate']['status']}.",
        "rule": markdown_table(["Must be above 0", "Value", "Met"], rule),
    }


def listings() -> dict[str, str]:
    """The guide's generated blocks: the adapter's file, cut where the actor and critic begin."""
    code = ADAPTER.read_text("utf-8")
    cut = code.index("def head(")
    parts = {"world-model": code[:cut], "pilot": code[cut:]}
    return {name: f"```python\n{part.strip()}\n```" for name, part in parts.items()}


def draw() -> None:
    """The public run's returns, with the checkpoints that the score ranks highest."""
    (public,) = read_results(COMMITTED / PUBLIC)
    steps, returns = public.columns["step"], public.columns["return"]
    score = combined(public.columns, SCORE)
    best, top = chosen(score), np.argsort(score, kind="stable")[-10:]
    figure, axes = new_figure(height=2.8)
    axes.plot(steps, returns, color=COLOURS[-1], linewidth=1)
    axes.plot(steps[top], returns[top], "o", markersize=4, label="The ten highest scores")
    axes.plot(steps[best], returns[best], "o", markersize=10, fillstyle="none", label="Chosen")
    axes.set(xlabel="Epoch", ylabel="Mean return")
    axes.legend(frameon=False, fontsize=8.5, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    save_figure(figure, PLOT)


def _shown(value: float, bounds: tuple[float, float] | None = None, digits: int = 2) -> str:
    shown = [f"{x:z.{digits}f}".replace("-", "−") for x in (value, *(bounds or ()))]
    return "{} [{}, {}]".format(*shown) if bounds else shown[0]


def _rho(score: Array, returns: Array, block: int = BLOCK) -> str:
    return _shown(spearman(score, returns), interval(resampled_spearman(score, returns, block)))


def _candidates(fitting: Sequence[Measured], public: Measured) -> str:
    labels: dict[tuple[str, ...], str] = {(x,): f"`{x}`: {MEANINGS[x]}" for x in MEANINGS}
    labels[SCORE] = f"**The score**: mean rank under `{'` and `'.join(SCORE)}`"
    rows = [
        [
            label,
            *(_shown(by_family(fitting, names)[family]) for family in _FAMILIES),
            _rho(combined(public.columns, names), public.columns["return"]),
        ]
        for names, label in labels.items()
    ]
    return markdown_table(["Candidate", *_FAMILIES.values(), "Public run, afterwards"], rows)


def _held_out(pools: Sequence[Measured]) -> str:
    groups: dict[str, list[Measured]] = {}
    for pool in pools:
        groups.setdefault(_FAMILIES[pool.family], []).append(pool)
    rows = []
    for label, own in sorted(groups.items(), key=lambda group: group[1][0].family == "across"):
        means = np.mean([_summary(pool) for pool in own], 0)
        cells = [_shown(x) for x in means[:3]] + [_shown(x, digits=1) for x in means[3:]]
        if own[0].family == "across":
            cells[1] = cells[2] = cells[4] = "–"
        rows.append([label, len(own), *cells])
    rho = ["ρ of the score", "of the step", "of the score, given the step"]
    return markdown_table(["", "Sets", *rho, "Return: chosen", "last", "mean", "best"], rows)


def _summary(pool: Measured) -> list[float]:
    score, returns = combined(pool.columns, SCORE), pool.columns["return"]
    rho = [spearman(score, returns), spearman(pool.columns["step"], returns)]
    earned = [returns[chosen(score)], returns[-1], returns.mean(), returns.max()]
    return [*rho, beyond_the_step(pool, SCORE), *earned]


def _public(public: Measured) -> str:
    steps, returns = public.columns["step"], public.columns["return"]
    ways = {"The score": combined(public.columns, SCORE), "The epoch": steps}
    rows = [
        [
            label,
            _rho(score, returns),
            _rho(score, returns, 2 * BLOCK),
            f"{steps[chosen(score)]:.0f}",
            _shown(returns[chosen(score)], digits=1),
        ]
        for label, score in ways.items()
    ]
    rows.append(["A checkpoint at random", "–", "–", "–", _shown(returns.mean(), digits=1)])
    best = [f"{steps[returns.argmax()]:.0f}", _shown(returns.max(), digits=1)]
    rows.append(["The best, in hindsight", "–", "–", *best])
    header = ["Choice by", f"ρ, in blocks of {BLOCK}", f"of {2 * BLOCK}", "Epoch", "Its return"]
    return markdown_table(header, rows)
