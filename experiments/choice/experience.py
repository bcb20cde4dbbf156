"""Whole episodes, as a file that `load_frames` reads with their last frames and their endings."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.storage import atomic_path

Array = NDArray[Any]


class Episode(NamedTuple):
    """T actions, by index, with their rewards and the T + 1 observations around them."""

    observations: Array
    actions: Array
    rewards: Array
    terminal: bool


def as_rows(episodes: Sequence[Episode], actions: int) -> dict[str, Array]:
    """One row for each observation, with the action and the reward that led to it."""
    parts = []
    for episode in episodes:
        step = np.arange(len(episode.observations))
        taken = np.eye(actions)[episode.actions]
        parts.append(
            {
                "observation": episode.observations.astype(np.float32),
                "prev_action": np.vstack([np.zeros(actions), taken], dtype=np.float32),
                "reward": np.append(0, episode.rewards).astype(np.float32),
                "is_first": step == 0,
                "is_last": step == step[-1],
                "is_terminal": (step == step[-1]) & episode.terminal,
            }
        )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def save_rows(path: Path, rows: dict[str, Array]) -> None:
    """Write them, atomically."""
    with atomic_path(path) as partial:
        np.savez(partial, allow_pickle=False, **rows)
