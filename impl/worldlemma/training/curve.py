"""The learning curve of a run."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from worldlemma._storage import atomic_path

_STRETCHES = 25


def plot_learning_curve(path: Path, episodes: NDArray[np.float64], title: str) -> None:
    """Draw `episodes`, rows of (step, return), and their means over consecutive stretches."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="environment steps", ylabel="return")
    axes.spines[["top", "right"]].set_visible(False)
    if len(episodes):
        stretches = np.array_split(episodes, min(_STRETCHES, len(episodes)))
        means = np.array([stretch.mean(axis=0) for stretch in stretches])
        axes.plot(*episodes.T, ".", color="0.75", markersize=3, label="episode")
        axes.plot(*means.T, color="#0072B2", label="mean")
        axes.legend(frameon=False)
    else:
        axes.text(0.5, 0.5, "No episode has ended.", ha="center", transform=axes.transAxes)
    with atomic_path(path) as partial:
        figure.savefig(partial, dpi=130)
