"""The graph of what a filter's state depends on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from worldlemma._core.plot_style import CORRECTED, FONT_SIZE, INK, MUTED, RULE

if TYPE_CHECKING:
    from worldlemma.csr.filter.relevance import Relevance

Point = tuple[float, float]

_ROW, _TALLEST = 0.24, 60.0  # inches
_CHANNELS, _STATE, _OUTCOMES = 3.9, 5.7, 6.9  # inches from the left
_RADIUS = 19  # points


def draw(relevance: Relevance, labels: Sequence[str]) -> Figure:
    """As in the paper, an unobserved variable is a dashed circle, and a decision a dashed arrow."""
    row = min(_ROW, _TALLEST / len(labels))
    height, size = max(row * len(labels), 2.2), FONT_SIZE * row / _ROW
    figure = Figure(figsize=(7.4, height + 0.8))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 7.4), ylim=(-height / 2 - 0.3, height / 2 + 0.5))
    axes.set_axis_off()
    measured, state = relevance.influence is not None, (_STATE, 0.0)
    weights = relevance.kept if relevance.influence is None else relevance.influence
    for index, label in enumerate(labels):
        y, used = row * ((len(labels) - 1) / 2 - index), relevance.kept[index] > 0
        style = {"fontsize": size, "va": "center", "color": INK if used else MUTED}
        axes.text(
            _CHANNELS - 0.55,
            y,
            f"{label}: {relevance.explanation(index)}",
            style,
            ha="right",
            parse_math=False,
        )
        axes.text(_CHANNELS - 0.12, y, f"{weights[index]:.0%}", style, ha="right")
        axes.plot(_CHANNELS, y, "o", color=CORRECTED if used else RULE, markersize=size)
        if used:
            width = 0.3 + 2.7 * weights[index] / (weights.max() or 1)
            _arrow(axes, (_CHANNELS, y), state, start=size / 2, color=CORRECTED, linewidth=width)
    action, reward = (_OUTCOMES, 0.6), (_OUTCOMES, -0.6)
    for place, name in ((state, "state"), (action, "action"), (reward, "reward")):
        line = "--" if place == state else "-"
        axes.add_patch(Circle(place, _RADIUS / 72, fill=False, color=INK, linestyle=line))
        axes.text(*place, name, ha="center", va="center", color=INK, fontsize=FONT_SIZE)
    _arrow(axes, state, action, color=INK, linestyle="--")
    _arrow(axes, state, reward, color=INK)
    _arrow(axes, action, reward, color=INK)
    _arrow(axes, action, state, color=INK, connectionstyle="arc3,rad=0.5")
    note = "its influence on the features" if measured else "the share of it that is kept"
    axes.text(0.15, height / 2 + 0.25, relevance.summary, color=INK, fontsize=FONT_SIZE + 2)
    axes.text(
        0.15,
        -height / 2 - 0.2,
        f"A channel's percentage, and its arrow's width, show {note}.",
        color=MUTED,
        fontsize=FONT_SIZE,
    )
    return figure


def _arrow(
    axes: Axes, tail: Point, head: Point, start: float = _RADIUS + 3, **style: object
) -> None:
    ends = {"arrowstyle": "-|>", "shrinkA": start, "shrinkB": _RADIUS + 3, "mutation_scale": 9}
    axes.annotate("", head, tail, arrowprops=ends | style)
