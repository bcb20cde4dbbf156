"""The study's figures."""

from __future__ import annotations

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from experiments.world_models.results import TRACKS, Results
from experiments.world_models.tables import penalty_label
from worldlemma._core import plot_style
from worldlemma._core.plot_style import COLOURS, FONT_SIZE, format_steps
from worldlemma.audit.measures.paper import PAPER_METRICS

_TRACK_COLOURS = dict(zip(TRACKS, (plot_style.PRINTED, plot_style.CORRECTED), strict=True))


def _panels(titles: list[str]) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(3.1 * len(titles), 2.7), layout="constrained")
    panels = [
        plot_style.style_axes(axes) for axes in figure.subplots(1, len(titles), squeeze=False)[0]
    ]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, fontsize=FONT_SIZE + 1, color=plot_style.INK)
    return figure, panels


def _legend(figure: Figure, panels: list[Axes]) -> None:
    entries = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    options = {"ncols": max(len(entries), 1), "frameon": False, "fontsize": FONT_SIZE}
    figure.legend(entries.values(), entries, loc="outside lower center", **options)


def learning(results: Results) -> Figure:
    """Each run's return at each checkpoint, with the random policy's and the window."""
    figure, panels = _panels([arm.title for arm in results.main_arms])
    for axes, arm in zip(panels, results.main_arms, strict=True):
        axes.axvspan(*arm.runs[0].window, color=plot_style.GRID, alpha=0.6, lw=0, label="window")
        for run in arm.runs:
            alpha = 1 if len(arm.runs) == 1 else 0.55
            axes.plot(run["step"], run["return"], color=COLOURS[0], alpha=alpha, label="one seed")
        axes.axhline(arm.floor["return"][0], color=plot_style.MUTED, ls="--", label="random policy")
        format_steps(axes)
    panels[0].set_ylabel("Return")
    _legend(figure, panels)
    return figure


def bound(results: Results) -> Figure:
    """The gap against the RHS on the first seed of each task (the paper's Figure 5)."""
    figure, panels = _panels([arm.title for arm in results.main_arms])
    for axes, arm in zip(panels, results.main_arms, strict=True):
        for track, found in arm.runs[0].calibrations.items():
            colour = _TRACK_COLOURS[track]
            for inside, kind, fill in ((True, "window", colour), (False, "held out", "none")):
                points = [(p.rhs, p.gap) for p in found.points if p.in_window == inside]
                rhs, gap = np.reshape(points, (-1, 2)).T
                axes.plot(rhs, gap, "o", color=colour, mfc=fill, ms=4, label=f"{track}, {kind}")
            if np.isfinite(found.beta_star):
                axes.axline((0, 0), slope=found.beta_star, color=colour, lw=1)
        axes.axhline(1, color=plot_style.MUTED, ls="--", lw=1, label="constant bound")
        axes.set_xlabel("RHS")
    panels[0].set_ylabel("Gap")
    _legend(figure, panels)
    return figure


def penalty(results: Results) -> Figure:
    """The TC control, as medians over seeds (the paper's Figure 9, and two more panels)."""
    shown = {"return": "Return", "tc": "TC, as printed"}
    shown |= {name: PAPER_METRICS[name].label for name in ("tc_score", "spread")}
    figure, panels = _panels(list(shown.values()))
    for axes, name in zip(panels, shown, strict=True):
        for arm in results.control_arms:
            steps = np.concatenate([run["step"] for run in arm.runs])
            values = np.concatenate([run[name] for run in arm.runs])
            medians = [np.median(values[steps == step]) for step in np.unique(steps)]
            axes.plot(np.unique(steps), medians, label=penalty_label(arm))
        format_steps(axes)
    panels[-1].set_yscale("log")
    _legend(figure, panels)
    return figure


def lee(results: Results) -> Figure:
    """Rotated frames, and where the rotation moves each latent (the paper's Figure 11)."""
    pictures = {arm.title: arm.lee_picture for arm in results.main_arms if arm.lee_picture}
    columns = max(len(pictures), 1)
    figure = Figure(figsize=(3.1 * columns, 3.7), layout="constrained")
    grid = figure.subplots(2, columns, squeeze=False, height_ratios=(1, 2.4))
    for (above, below), (title, picture) in zip(grid.T, pictures.items(), strict=False):
        files = [io.BytesIO(base64.b64decode(frame)) for frame in picture["frames"]]
        frames = [np.array(Image.open(file).convert("RGB")) for file in files]
        spaced = [np.pad(frame, ((0, 0), (1, 1), (0, 0)), constant_values=255) for frame in frames]
        above.imshow(np.hstack(spaced), interpolation="none")
        above.set_title(f"{title}: −5°, as is, +5°", fontsize=FONT_SIZE + 1, color=plot_style.INK)
        above.set_axis_off()
        points, moves = np.array(picture["points"]), np.array(picture["displacements"])
        plot_style.style_axes(below).plot(*points.T, ".", color=plot_style.MUTED, ms=3)
        below.quiver(*points.T, *moves.T, angles="xy", scale_units="xy", scale=1, color=COLOURS[0])
        below.update_datalim(points + moves)
        below.autoscale_view()
        below.set_xlabel(f"Mean cosine between the moves: {picture['mean_cosine']:.2f}")
    return figure
