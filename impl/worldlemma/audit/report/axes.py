"""The small panels that the report's plots are drawn on, and their SVG.

Titles and legends are in the HTML, so they wrap on a phone and no user text reaches matplotlib.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from worldlemma._core import plot_style
from worldlemma._core.wording import tick_text
from worldlemma.audit.report.wording import Document

THIRD, HALF = 3.3, 4.3  # widths in inches, for panels set three and two abreast
_LEFT, _RIGHT, _BOTTOM, _TOP = 0.5, 0.1, 0.42, 0.1
LOG_RATIO = 100

Array = NDArray[np.float64]


def to_svg(figure: Figure, prefix: str) -> str:
    """The figure as an inline SVG that scales with its box. `prefix` keeps its ids unique."""
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True)
    svg = text.getvalue()
    box = re.findall(r'viewBox="[^"]*"', svg)[0]
    body = svg[svg.index("</metadata>") + len("</metadata>") :]
    body = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", body, flags=re.DOTALL)
    body = re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}", body)
    body = re.sub(r"(\.\d\d)\d{3,}(?=[ \n\")])", r"\1", body)  # hundredths of a point are enough
    return f'<svg {box} aria-hidden="true">' + re.sub(r"\s+", " ", body).replace("> <", "><")


def panel(width: float, height: float) -> tuple[Figure, Axes]:
    """Axes at fixed margins, which align across panels and are quicker than automatic layout."""
    figure = Figure(figsize=(width, height))
    inner_width, inner_height = width - _LEFT - _RIGHT, height - _BOTTOM - _TOP
    box = _LEFT / width, _BOTTOM / height, inner_width / width, inner_height / height
    axes = plot_style.style_axes(figure.add_axes(box))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
        axis.set_major_formatter(FuncFormatter(lambda value, _: tick_text(value)))
    axes.xaxis.set_label_coords(0.5, -0.27 / inner_height)
    axes.yaxis.set_label_coords(-0.38 / inner_width, 0.5)
    return figure, axes


def column_of(rows: Iterable[Document], name: str) -> Array:
    return np.array([row.get(name) for row in rows], dtype=np.float64)


def finite_or_nan(values: Array) -> Array:
    return np.where(np.isfinite(values), values, np.nan)


def step_axis(axes: Axes, steps: Array) -> None:
    margin = 0.04 * float(np.ptp(steps)) or 1.0
    axes.set_xlim(steps.min() - margin, steps.max() + margin)
    plot_style.format_steps(axes)


def value_axis(axes: Axes, values: Array) -> None:
    finite = values[np.isfinite(values)]
    if not finite.size:
        axes.set_yticks([])
        annotate(axes, 0.5, 0.5, "No finite value", ha="center")
    elif finite.min() > 0 and finite.max() > LOG_RATIO * finite.min():
        axes.set_yscale("log")
        log_ticks(axes.yaxis, finite.max() / finite.min())
        annotate(axes, 1, 1.01, "log scale", ha="right")
    elif not finite.any():
        axes.set(ylim=(-0.1, 1), yticks=[0])
    else:
        # Round-off must not be blown up into a curve.
        low, high = axes.get_ylim()
        lacking = max(0.0, 0.005 * np.abs(finite).max() - (high - low)) / 2
        axes.set_ylim(low - lacking, high + lacking)


def annotate(axes: Axes, x: float, y: float, text: str, **alignment: Any) -> None:
    axes.text(
        x,
        y,
        text,
        color=plot_style.MUTED,
        size=plot_style.FONT_SIZE,
        transform=axes.transAxes,
        **alignment,
    )


def log_ticks(axis: Any, ratio: float) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 3) if ratio < LOG_RATIO else (1,), numticks=6))
    axis.set_major_formatter(FuncFormatter(lambda value, _: tick_text(value)))
    axis.set_minor_locator(NullLocator())
