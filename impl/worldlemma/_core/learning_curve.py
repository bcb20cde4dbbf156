"""The learning curve of a run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from worldlemma._core.plot_style import (
    COLOURS,
    FONT_SIZE,
    RULE,
    format_steps,
    new_figure,
    save_figure,
)

Points = Sequence[tuple[int, float]]

_STRETCHES = 25


def plot_learning_curve(path: Path, episodes: Points, evaluations: Points, title: str) -> None:
    """Draw pairs of step and return: training episodes with their local means, and evaluations."""
    figure, axes = new_figure()
    axes.set_title(title, fontsize=FONT_SIZE + 1, parse_math=False)
    axes.set_ylabel("Return")
    format_steps(axes)
    if episodes:
        points = np.array(episodes, dtype=float)
        stretches = np.array_split(points, min(_STRETCHES, len(points)))
        means = np.array([stretch.mean(axis=0) for stretch in stretches])
        axes.plot(*points.T, ".", color=RULE, markersize=3, label="training episodes")
        axes.plot(*means.T, color=COLOURS[0], label="their mean")
    if evaluations:
        points = np.array(evaluations, dtype=float)
        axes.plot(*points.T, "o-", color=COLOURS[1], markersize=3, label="evaluation")
    if episodes or evaluations:
        axes.legend(frameon=False, fontsize=FONT_SIZE)
    else:
        axes.text(0.5, 0.5, "No episode has ended.", ha="center", transform=axes.transAxes)
    save_figure(figure, path)
