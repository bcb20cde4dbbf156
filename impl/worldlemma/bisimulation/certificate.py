"""The tightest certificate for learned values: what a backup in the true MDP says of them."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.bisimulation import checks
from worldlemma.bisimulation.checks import Floats
from worldlemma.bisimulation.mdp import as_mdp, under_policy


@dataclass(frozen=True, eq=False)
class ValueCertificate:
    """An interval for each state's true value, and what follows for the values that were given."""

    lower: Floats
    upper: Floats
    """(S,) each."""
    bound: float
    """No given value is further than this from the true one."""
    trivial: float
    """(r_max - r_min) / (1 - gamma): how far apart any two values can be. Compare `bound` to it."""


def certify_values(
    true: Any, values: Any, *, gamma: float, policy: Any = None, backups: int = 1
) -> ValueCertificate:
    """Bound the error of any estimate v of the optimal values, from its Bellman residual.

    With u the backup of v in the true MDP (MacQueen's bounds):

        u + gamma min(u - v) / (1 - gamma) <= V* <= u + gamma max(u - v) / (1 - gamma)

    It needs no metric, and does not ask how v was learned. Where the bounds of CSR-ADM's
    Theorem 2 exceed the range of values, this one is still close to the true error.

    Args:
        true: An `MDP` or a Gymnasium toy-text environment.
        values: The estimate (S,), such as the abstract MDP's optimal values at each state's cell.
        policy: Actions (S,) or probabilities (S, A), to bound V^policy in place of V*.
        backups: Each further one narrows the intervals by a factor gamma or better.

    Example:
        Two absorbing states pay 0 and 1, so V* = (0, 2):

        >>> mdp = as_mdp([[[1, 0]], [[0, 1]]], [[0], [1]])
        >>> certify_values(mdp, [0.25, 2.0], gamma=0.5).bound
        0.25
    """
    mdp, gamma = as_mdp(true), checks.discount(gamma, "gamma")
    given = checks.finite_array(values, "values", "S")
    checks.require_shape(given, "values", mdp.rewards.shape[:1], "one entry for each state")
    if not isinstance(backups, Integral) or backups < 1:
        raise InputError(f"backups is {backups!r}. Give a whole number of at least 1.")
    least, most = mdp.rewards.min() / (1 - gamma), mdp.rewards.max() / (1 - gamma)
    if policy is not None:
        mdp = under_policy(mdp, policy)

    backed_up = given
    for _ in range(backups):
        previous = backed_up
        backed_up = (mdp.rewards + gamma * mdp.transitions @ previous).max(axis=1)
    to_come = gamma / (1 - gamma) * (backed_up - previous)
    lower, upper = ((backed_up + end).clip(least, most) for end in (to_come.min(), to_come.max()))
    bound = np.maximum(upper - given, given - lower).max()
    return ValueCertificate(lower, upper, float(bound), float(most - least))
