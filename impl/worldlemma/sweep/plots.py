"""Learning curves: the interquartile mean over seeds, its interval, and both floors."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from worldlemma._core import plot_style
from worldlemma._core.errors import InputError
from worldlemma.sweep.estimates import estimate
from worldlemma.sweep.results import Results
from worldlemma.sweep.tables import FLOORS

_PANEL_WIDTH, _PANEL_HEIGHT, _LEGEND_ROW = 3.9, 2.9, 0.19
_TITLE_LETTERS = 52  # to a line
_Dash = Literal["solid", "dashed", "dotted"]


class Stroke(NamedTuple):
    """A colour and a line style, in words that matplotlib and CSS share."""

    colour: str
    dash: _Dash


def strokes(results: Results) -> dict[str, Stroke]:
    """One stroke for each label and floor, the same in every panel."""
    labels = dict.fromkeys(s["label"] for panel in results["training"] for s in panel["series"])
    dashes, colours = get_args(_Dash), plot_style.COLOURS[:-1]  # grey is for floors
    chosen = {
        label: Stroke(colours[index % len(colours)], dashes[index // len(colours) % len(dashes)])
        for index, label in enumerate(labels)
    }
    floors = Stroke(plot_style.MUTED, "dotted"), Stroke(plot_style.INK, "dashed")
    return chosen | dict(zip(FLOORS.values(), floors, strict=True))


def plot_curves(results: Results) -> Figure:
    """Every task and noise level in one figure, with one legend."""
    panels, chosen = results["training"], strokes(results)
    if not panels:
        raise InputError("These results hold no training runs, so there are no curves to plot.")
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows, legend_columns = math.ceil(len(panels) / columns), max(columns, 2)
    height = rows * _PANEL_HEIGHT + _LEGEND_ROW * math.ceil(len(chosen) / legend_columns)
    figure = Figure(figsize=(legend_columns * _PANEL_WIDTH, height), layout="constrained")
    for index, panel in enumerate(panels):
        axes = plot_style.style_axes(figure.add_subplot(rows, columns, index + 1))
        draw_panel(axes, panel, chosen)
        title = textwrap.fill(panel["title"], _TITLE_LETTERS)
        axes.set_title(title, loc="left", fontsize=9.5, color=plot_style.INK, parse_math=False)
    figure.legend(
        [Line2D([], [], color=stroke.colour, linestyle=stroke.dash) for stroke in chosen.values()],
        list(chosen),
        loc="outside lower center",
        ncols=legend_columns,
        frameon=False,
        fontsize=plot_style.FONT_SIZE,
    )
    return figure


def draw_panel(axes: Axes, panel: Mapping[str, Any], chosen: Mapping[str, Stroke]) -> None:
    """One task and noise level."""
    for series in panel["series"]:
        if not series["runs"]:
            continue
        steps, (colour, dash) = series["steps"], chosen[series["label"]]
        curve = estimate([run["returns"] for run in series["runs"]])
        if curve["interval"] is not None:
            band = np.array(curve["interval"])
            axes.fill_between(steps, band[0], band[1], color=colour, alpha=0.12, linewidth=0)
        (line,) = axes.plot(steps, curve["value"], color=colour, linestyle=dash, linewidth=1.6)
        line.set(marker="o", markersize=3.5, markevery=[-1])
    for key, floor in (panel["floors"] or {}).items():
        colour, dash = chosen[FLOORS[key]]
        axes.axhline(floor["value"], color=colour, linestyle=dash, linewidth=1)
    axes.set_xlim(0, 1.03 * max(series["settings"]["steps"] for series in panel["series"]))
    plot_style.format_steps(axes)
    axes.set_ylabel("Clean return")
