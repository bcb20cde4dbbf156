"""The few small MDPs on which the bisimulation bounds are tight, or fail."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.mdp import FiniteMDP, deterministic_mdp

__all__ = ["C_R", "C_T", "absorbing", "drop", "fork", "twins"]

C_R, C_T = 0.05, 0.9
"""Weights that meet all of the paper's conditions at γ = 0.9."""


def absorbing(*rewards: ArrayLike, gamma: float = 0.9) -> FiniteMDP:
    """States that never move. Each argument is one state's reward, or its reward per action.

    With one action, d(s, t) = c_R |r_s − r_t| / (1 − c_T) and V*(s) = r_s / (1 − γ).
    """
    table = np.array(rewards, dtype=np.float64).reshape(len(rewards), -1)
    return deterministic_mdp(np.indices(table.shape)[0], table, gamma)


def twins() -> FiniteMDP:
    """Two absorbing states that both pay 0 for action 0 and 1 for action 1, so d = 0."""
    return absorbing([0, 1], [0, 1])


def drop(gamma: float = 0.9) -> FiniteMDP:
    """State 1 pays 1 and drops into state 0, which pays nothing: d = c_R and V* = (0, 1).

    Merged into one cell with weight w on state 1, they seem to pay w for ever.
    """
    return deterministic_mdp([[0], [0]], [[0], [1]], gamma)


def fork() -> FiniteMDP:
    """States 0 and 1 both pay ½, then move for good to state 2, paying 0, or 3, paying 1."""
    return deterministic_mdp([[2], [3], [2], [3]], [[0.5], [0.5], [0.0], [1.0]], 0.9)
