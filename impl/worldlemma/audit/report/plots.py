"""The plots that the auditing paper has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from worldlemma._core import plot_style
from worldlemma._core.wording import number, tick_text
from worldlemma.audit.report.axes import (
    HALF,
    THIRD,
    Array,
    annotate,
    column_of,
    finite_or_nan,
    log_ticks,
    panel,
    step_axis,
    value_axis,
)
from worldlemma.audit.report.wording import Document

_MOST_MARKERS = 40
_BOTTOM_EDGE = 0.06
_HIGHEST_LINEAR_BOUND = 5.0


class Stroke(NamedTuple):
    """How one run's line is drawn."""

    colour: str
    dash: str = "solid"


def run_stroke(index: int) -> Stroke:
    """A stroke for each run. Colours repeat after eight, with another dash."""
    turn, colour = divmod(index, len(plot_style.COLOURS))
    return Stroke(plot_style.COLOURS[colour], ("solid", "dashed", "dotted")[turn % 3])


def profile(
    runs: Sequence[Document],
    name: str,
    strokes: Sequence[Stroke],
    flagged: Sequence[int],
    no_skill: float | None = None,
) -> Figure:
    """One measure against the step, with its intervals (the paper's Figure 7)."""
    figure, axes = panel(THIRD, 2.0)
    series = [column_of(run["checkpoints"], name) for run in runs]
    for run, values, (colour, dash) in zip(runs, series, strokes, strict=True):
        rows = run["checkpoints"]
        steps = column_of(rows, "step")
        ends = [row.get("intervals", {}).get(name, [None, None]) for row in rows]
        low, high = finite_or_nan(np.array(ends, dtype=np.float64)).T
        if len(rows) > _MOST_MARKERS // 4:
            axes.fill_between(steps, low, high, color=colour, alpha=0.16, linewidth=0)
        else:
            axes.vlines(steps, low, high, color=colour, alpha=0.3, linewidth=4)
        size = 3.2 if len(rows) <= _MOST_MARKERS else 1.4
        axes.plot(
            steps, finite_or_nan(values), color=colour, ls=dash, lw=1.3, marker="o", ms=size, mew=0
        )
        _mark_at_edge(axes, steps[values == math.inf], colour, top=True)
        _mark_at_edge(axes, steps[values == -math.inf], colour, top=False)
    for step in flagged if len(flagged) <= 3 else ():
        axes.axvline(step, color=plot_style.ALERT, linewidth=0.6, alpha=0.35, zorder=1)
    edge = axes.get_xaxis_transform()
    axes.plot(
        flagged,
        [0] * len(flagged),
        "|",
        color=plot_style.ALERT,
        ms=7,
        mew=1.4,
        transform=edge,
        clip_on=False,
    )
    if no_skill is not None:
        axes.axhline(no_skill, color=plot_style.MUTED, lw=0.9, ls="dashed")
    every_step = np.concatenate([column_of(run["checkpoints"], "step") for run in runs])
    step_axis(axes, every_step)
    value_axis(axes, np.concatenate(series))
    _room_for_infinities(axes, np.concatenate(series))
    return figure


def gap_against_rhs(calibration: Document, colour: str) -> Figure:
    """The checkpoints under the lines gap = β · RHS (the paper's Figure 5, left)."""
    figure, axes = panel(HALF, 2.6)
    points = calibration["points"]
    rhs = column_of(points, "rhs")
    reach = np.array([0, 1.06 * rhs.max() or 1])
    for key, dash in (("beta_star", "solid"), ("beta_90", "dashed"), ("beta_50", "dotted")):
        if math.isfinite(beta := float(calibration[key])):
            axes.plot(reach, beta * reach, color=colour, linestyle=dash, linewidth=1.3)
    _draw_gaps(axes, rhs, points, top=1.15)
    axes.set(xlim=(-0.03 * reach[1], reach[1]), xlabel="RHS: sum of the scaled channels")
    axes.set_ylabel("Gap")
    return figure


def bound_through_training(calibration: Document, colour: str) -> Figure:
    """The gap and β* · RHS against the step (the paper's Figure 5, right)."""
    figure, axes = panel(HALF, 2.6)
    points = calibration["points"]
    steps, bounds = column_of(points, "step"), column_of(points, "bound")
    if calibration["held_out"]:
        axes.axvspan(
            *calibration["window"], color=plot_style.GRID, alpha=0.6, linewidth=0, zorder=0
        )
    highest = float(np.nanmax([1.0, *finite_or_nan(bounds)]))
    axes.plot(steps, finite_or_nan(bounds), color=colour, linewidth=1.3)
    _draw_gaps(axes, steps, points, top=1.15 * highest)
    if np.isinf(bounds).all():
        annotate(axes, 1, 1.01, "the bound is infinite", ha="right")
    elif highest > _HIGHEST_LINEAR_BOUND:
        decades = math.floor(math.log10(highest))
        axes.set_yscale("symlog", linthresh=1, linscale=max(1, decades / 2))
        ticks = [0, *(10.0 ** np.arange(0, decades + 1, decades // 5 + 1))]
        ticks += [] if decades else [2, 5]
        axes.set_yticks(ticks, [tick_text(tick) for tick in ticks])
        axes.set_ylim(min(0.0, column_of(points, "gap").min()) - 0.1, 1.3 * highest)
        annotate(axes, 1, 1.01, "log scale above 1", ha="right")
    step_axis(axes, steps)
    axes.set_ylabel("Gap and bound")
    return figure


def permutation_null(calibration: Document, colour: str) -> Figure:
    """The exact distribution of β* over all pairings (the paper's Figure 6, right)."""
    figure, axes = panel(HALF, 2.2)
    values, shares = np.array(calibration["permutation"]["null"], dtype=np.float64).T
    values, shares = np.r_[values[0] / 1.1, values, values[-1] * 1.1], np.r_[0, shares, shares[-1]]
    axes.fill_between(values, shares, step="post", color=plot_style.GRID, linewidth=0)
    axes.step(values, shares, where="post", color=plot_style.MUTED, linewidth=1.2)
    if math.isfinite(star := float(calibration["beta_star"])):
        axes.axvline(star, color=colour, linewidth=1.3)
        axes.plot([star], [calibration["permutation"]["p"]], "o", color=colour, ms=5, clip_on=False)
        early = star < math.sqrt(values[0] * values[-1])
        axes.annotate(
            f"observed, {number(star)}",
            (star, 1.08),
            (4 if early else -4, 0),
            textcoords="offset points",
            ha="left" if early else "right",
            color=colour,
            fontsize=plot_style.FONT_SIZE,
        )
    axes.set(xlim=(values[0], values[-1]), ylim=(0, 1.2), yticks=[0, 0.5, 1])
    if values[-1] > 10 * values[0]:
        axes.set_xscale("log")
        log_ticks(axes.xaxis, values[-1] / values[0])
    axes.set(xlabel="β* of a shuffled pairing", ylabel="Share at or below")
    return figure


def latent_arrows(picture: Document) -> Figure:
    """Where rotation moves each frame's latent (the paper's Figure 11 B)."""
    figure, axes = _plane()
    points, moves = (np.array(picture[key], np.float64) for key in ("points", "displacements"))
    axes.plot(*points.T, "o", color=plot_style.INK, ms=2.4, mew=0)
    if moves.any():
        axes.quiver(
            *points.T,
            *moves.T,
            color=plot_style.PRINTED,
            angles="xy",
            scale_units="xy",
            scale=1,
            width=0.005,
        )
    axes.update_datalim(points + moves)
    axes.autoscale_view()
    return figure


def latent_displacements(picture: Document) -> Figure:
    """The same arrows' tips, with their tails at the origin (the paper's Figure 11 C)."""
    figure, axes = _plane()
    axes.axhline(0, color=plot_style.RULE, linewidth=0.8)
    axes.axvline(0, color=plot_style.RULE, linewidth=0.8)
    axes.plot([0], [0], "+", color=plot_style.INK, ms=8)
    moves = np.array(picture["displacements"], np.float64)
    axes.plot(*moves.T, "o", color=plot_style.PRINTED, ms=3.6, mew=0, alpha=0.75)
    return figure


def _plane() -> tuple[Figure, Axes]:
    figure, axes = panel(THIRD, 2.7)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xlabel="First principal direction", ylabel="Second principal direction")
    return figure, axes


def _mark_at_edge(axes: Axes, steps: Array, colour: str, *, top: bool) -> None:
    """Triangles for infinite values."""
    if steps.size:
        edge = axes.get_xaxis_transform()
        steps = steps[:: steps.size // _MOST_MARKERS + 1]
        heights = np.full(steps.size, 1.0 if top else _BOTTOM_EDGE)
        marker = "^" if top else "v"
        axes.plot(
            steps, heights, marker, color=colour, ms=4.5, mew=0, transform=edge, clip_on=False
        )


def _draw_gaps(axes: Axes, x: Array, points: Sequence[Document], *, top: float) -> None:
    gap = column_of(points, "gap")
    inside, covered = (column_of(points, key).astype(bool) for key in ("in_window", "covered"))
    size = 4.2 if len(points) <= _MOST_MARKERS else 2.6
    axes.axhline(1, color=plot_style.MUTED, linewidth=0.9, linestyle="dashdot")
    axes.plot(x[inside], gap[inside], "o", color=plot_style.INK, ms=size, mew=0)
    held_out = ~inside & covered
    axes.plot(x[held_out], gap[held_out], "D", color=plot_style.INK, mfc="white", ms=size, mew=0.9)
    axes.plot(x[~covered], gap[~covered], "x", color=plot_style.ALERT, ms=size + 1, mew=1.3)
    low, high = min(0.0, gap.min()), max(top, 1.08 * gap.max())
    axes.set_ylim(low - 0.05 * (high - low), high)


def _room_for_infinities(axes: Axes, values: Array) -> None:
    """Set a labelled strip aside for each infinity, so that it is not read off the scale."""
    below, above = -math.inf in values, math.inf in values
    if not (below or above):
        return
    low, high = axes.get_ylim()
    ticks = [tick for tick in axes.get_yticks() if low <= tick <= high]
    to_data = axes.transAxes + axes.transData.inverted()
    limits = to_data.transform([(0, -0.22 * below), (0, 1 + 0.18 * above)])[:, 1]
    axes.set(yticks=ticks, ylim=limits)
    for present, height, text in ((below, _BOTTOM_EDGE, "−∞"), (above, 1.0, "∞")):
        if present:
            annotate(axes, -0.02, height, text, ha="right", va="center")
