"""Merging nearby states, and the smaller MDP that results."""

from __future__ import annotations

from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.bisimulation import checks
from worldlemma.bisimulation.checks import Floats, Integers
from worldlemma.bisimulation.mdp import MDP, RewardLaws, as_mdp
from worldlemma.bisimulation.memory import explaining_memory


@explaining_memory()
def aggregate(d: Any, diameter: float) -> Integers:
    """Label each state (S,) with a cell, so that no two states in a cell are over `diameter` apart.

    Cells grow by complete linkage, and are numbered in order of their first state. The CSR-ADM
    paper's rule, "same cell if and only if d <= 2 epsilon", seldom defines a partition.

    Example:
        >>> aggregate([[0, 1, 3], [1, 0, 2], [3, 2, 0]], diameter=2).tolist()
        [0, 0, 1]
    """
    from scipy.cluster import hierarchy

    d, diameter = checks.distance_matrix(d, "d"), checks.at_least(diameter, "diameter", 0)
    if len(d) == 1:
        return np.zeros(1, np.int64)
    tree = hierarchy.linkage(d[np.triu_indices(len(d), 1)], method="complete")
    cells = hierarchy.fcluster(tree, diameter, criterion="distance")
    _, first_state, labels = np.unique(cells, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_state))[labels]


@explaining_memory()
def abstract_mdp(
    P: Any, R: Any = None, *, labels: Any, weights: Any = None, reward_values: Any = None
) -> MDP:
    """The MDP on cells: each cell averages its states' rewards and transitions (Eq. 45-46).

    Args:
        P, R, reward_values: The MDP, as `as_mdp` takes it.
        labels: The cell of each state (S,), numbered from 0 without gaps.
        weights: Each state's weight (S,) within its cell; the paper's xi. Equal by default.
    """
    mdp = as_mdp(P, R, reward_values=reward_values)
    labels = checks.indices(labels, "labels", len(mdp.rewards))
    shares = cell_shares(labels, weights)

    def average(table: Floats) -> Floats:
        return np.tensordot(shares, table, axes=1)

    laws = mdp.reward_laws
    return MDP(
        average(mdp.transitions @ np.eye(len(shares))[labels]),
        average(mdp.rewards),
        None if laws is None else RewardLaws(laws.values, average(laws.probabilities)),
    )


def cell_shares(labels: Integers, weights: Any) -> Floats:
    """(C, S): each cell's law over the states."""
    cells = np.unique(labels)
    if cells[-1] >= len(cells):
        raise InputError(
            f"labels reach {cells[-1]} but name only {len(cells)} cells. Number the cells from 0 "
            "without gaps, as numpy.unique(labels, return_inverse=True) does."
        )
    given = np.ones(len(labels)) if weights is None else checks.nonnegative(weights, "weights", "S")
    checks.require_shape(given, "weights", labels.shape, "one entry for each state")
    shares: Floats = (labels == cells[:, None]) * given
    totals = shares.sum(axis=1, keepdims=True)
    if not totals.all():
        raise InputError(f"Cell {totals.argmin()} has no weight. Give one of its states some.")
    shares /= totals
    return shares
