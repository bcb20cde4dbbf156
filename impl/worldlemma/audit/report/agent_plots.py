"""The plots of the evidence on an agent's parts. Each takes one of audit.json's `exhibits`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from worldlemma._core.plot_style import COLOURS, GRID, INK, MUTED
from worldlemma.audit.report.axes import HALF, THIRD, column_of, panel, step_axis, value_axis
from worldlemma.audit.report.plots import Stroke
from worldlemma.audit.report.wording import Document

PREDICTORS = {
    "model": ("the model", Stroke(COLOURS[0])),
    "wrong_actions": ("with wrong actions", Stroke(COLOURS[1])),
    "held": ("standing still", Stroke(COLOURS[2], "dashed")),
    "last": ("the last frame", Stroke(INK, "dashed")),
    "mean": ("the mean frame", Stroke(MUTED, "dotted")),
}
STORED = {"actions": ("actions", Stroke(COLOURS[0])), "rewards": ("rewards", Stroke(COLOURS[1]))}
FILM = {
    "real": ("real", Stroke(INK)),
    "reconstructed": ("reconstructed", Stroke(COLOURS[2], "dashed")),
    "imagined": ("imagined", Stroke(COLOURS[0])),
}
ACTIONS = {"shares": ("the policy", Stroke(COLOURS[0])), "recorded": ("the replay", Stroke(MUTED))}


def error_by_horizon(exhibit: Document) -> Figure:
    """The open-loop error beside its baselines."""
    figure, axes = panel(HALF, 2.4)
    for name, (_, stroke) in PREDICTORS.items():
        _curve(axes, exhibit["horizons"], exhibit[name], stroke)
    value_axis(axes, np.concatenate([column_of(exhibit[name], "value") for name in PREDICTORS]))
    axes.set(xticks=exhibit["horizons"], xlabel="Steps imagined")
    return figure


def learning_curve(exhibit: Document) -> Figure:
    """The logged return against the step."""
    figure, axes = panel(THIRD, 1.8)
    steps, values = (np.array(exhibit[name], np.float64) for name in ("steps", "values"))
    axes.plot(steps, values, color=INK, linewidth=1.3, marker="o" * (len(steps) < 10), ms=3)
    step_axis(axes, steps)
    return figure


def fit_by_shift(exhibit: Document) -> Figure:
    """How well the stored actions and rewards fit the frames, at each shift."""
    figure, axes = panel(HALF, 2.2)
    axes.axvline(0, color=GRID, linewidth=8, zorder=0)
    for name, (_, stroke) in STORED.items():
        if name in exhibit:
            _curve(axes, exhibit["shifts"], exhibit[name], stroke)
    axes.set(xticks=exhibit["shifts"], ylim=(-0.3, 1.05), yticks=[0, 0.5, 1])
    axes.set(xlabel="Stored this many steps late", ylabel="Fit (R²)")
    return figure


def learning_curves(runs: Sequence[Document], strokes: Mapping[str, Stroke], step: int) -> Figure:
    """Several runs' logged returns, and the step that they are compared at."""
    figure, axes = panel(THIRD, 2.0)
    for run in runs:
        curve, (colour, dash) = run["exhibits"]["returns"], strokes[run["name"]]
        axes.plot(curve["steps"], curve["values"], ".", color=colour, ls=dash, lw=1.2, ms=2)
    axes.axvline(step, color=MUTED, linewidth=0.9, linestyle="dashed")
    step_axis(axes, np.concatenate([[step], *(r["exhibits"]["returns"]["steps"] for r in runs)]))
    return figure


def along_episode(steps: Sequence[int], series: Sequence[Sequence[float | None]]) -> Figure:
    """Some quantities through one episode. Those that its last step lacks end one short."""
    figure, axes = panel(THIRD, 1.7)
    for index, values in enumerate(series):
        axes.plot(steps[: len(values)], np.array(values, np.float64), color=COLOURS[index], lw=1.3)
    axes.set_xlabel("Step")
    return figure


def against_truth(exhibit: Document, x: str, y: str, labels: tuple[str, str]) -> Figure:
    """Predictions `y` against what they predict. Values that repeat are spread out sideways."""
    figure, axes = panel(HALF, 2.4)
    real, predicted = (np.array(exhibit[name], np.float64) for name in (x, y))
    low, high = min(real.min(), predicted.min()), max(real.max(), predicted.max())
    if len(np.unique(real)) <= len(real) / 10:
        real = real + 0.03 * (high - low) * np.random.default_rng(0).uniform(-1, 1, len(real))
    axes.plot([low, high], [low, high], color=MUTED, linewidth=0.9, linestyle="dashed")
    axes.plot(real, predicted, "o", color=COLOURS[0], ms=2.8, mew=0, alpha=0.45)
    axes.set(xlabel=labels[0], ylabel=labels[1])
    return figure


def action_shares(exhibit: Document) -> Figure:
    """The policy's actions beside the replay's: discrete ones, or a continuous one's bins."""
    continuous = "edges" in exhibit
    figure, axes = panel(THIRD * 2 / 3 if continuous else HALF, 1.6 if continuous else 2.2)
    for side, (name, (_, stroke)) in zip((-1, 1), ACTIONS.items(), strict=True):
        shares = exhibit[name]
        if continuous:
            axes.stairs(shares, exhibit["edges"], color=stroke.colour, linewidth=1.4)
        else:
            axes.bar(np.arange(len(shares)) + 0.2 * side, shares, 0.38, color=stroke.colour)
    if not continuous:
        axes.set_xticks(range(0, count := len(exhibit["shares"]), count // 20 + 1))
        axes.set(xlabel="Action", ylabel="Share of steps")
    return figure


def vector_film(exhibit: Document, column: int) -> Figure:
    """One entry of the observation along a clip. The agent sees the shaded steps."""
    figure, axes = panel(THIRD, 1.7)
    axes.axvspan(0, exhibit["seen"] - 1, color=GRID, linewidth=0, zorder=0)
    for name, (_, (colour, dash)) in FILM.items():
        values = np.array(exhibit["curves"][name], np.float64)[:, column]
        axes.plot(values, color=colour, linestyle=dash, linewidth=1.3)
    axes.set_xlabel("Step")
    return figure


def _curve(axes: Axes, x: Sequence[int], points: Sequence[Document], stroke: Stroke) -> None:
    low, high = np.array([point["interval"] or [None, None] for point in points], np.float64).T
    axes.fill_between(x, low, high, color=stroke.colour, alpha=0.13, linewidth=0)
    values = column_of(points, "value")
    axes.plot(x, values, color=stroke.colour, ls=stroke.dash, lw=1.3, marker="o", ms=3, mew=0)
