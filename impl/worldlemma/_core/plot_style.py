"""The look of every plot: the report's, learning curves and the studies'.

Nothing here touches pyplot or changes matplotlib's global settings.
"""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from worldlemma._core.storage import atomic_path
from worldlemma._core.wording import tick_text

__all__ = ["COLOURS", "format_steps", "new_figure", "save_figure", "style_axes"]

INK = "#1c2330"
MUTED = "#5b6472"
RULE = "#c5cad3"
GRID = "#e9ebef"
PRINTED = "#a85a00"
CORRECTED = "#0b63b0"
ALERT = "#b42335"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5b4a9e", "#6b6b6b")
"""For series. The first six are Okabe and Ito's, which stay apart under colour blindness."""
FONT_SIZE = 8.5


def new_figure(*, width: float = 6.0, height: float = 3.6) -> tuple[Figure, Axes]:
    """A figure of this size in inches, with one styled axes."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, style_axes(figure.add_subplot())


def style_axes(axes: Axes) -> Axes:
    """Give any axes the house style: a baseline, a light grid and quiet labels."""
    axes.set_prop_cycle(color=list(COLOURS))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(RULE)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color=GRID, linewidth=0.8)
    axes.tick_params(color=RULE, labelcolor=MUTED, labelsize=FONT_SIZE, length=3)
    axes.tick_params(axis="y", which="both", left=False, pad=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=MUTED, fontsize=FONT_SIZE)
    return axes


def format_steps(axes: Axes) -> None:
    """Label the x axis as training steps: 50k, 1.5M."""
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: tick_text(value)))
    axes.set_xlabel("Step")


def save_figure(figure: Figure, path: Path) -> None:
    """Write the figure atomically, in the format of its suffix. An SVG is the same every time."""
    metadata = {"Date": None} if path.suffix == ".svg" else None
    with matplotlib.rc_context({"svg.hashsalt": "worldlemma"}), atomic_path(path) as partial:
        figure.savefig(partial, dpi=160, facecolor="white", metadata=metadata)
