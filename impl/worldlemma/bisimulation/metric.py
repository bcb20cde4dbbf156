"""The bisimulation metric of a finite MDP, to a certified accuracy.

The metric is the value of a game on pairs of states: one player picks the action, and the other
couples the two next-state laws. With both choices frozen the equation is linear, so solving it
is a Newton step, and a handful of steps replace hundreds of applications of the operator.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, ProgressLines, silent
from worldlemma.bisimulation import checks
from worldlemma.bisimulation.checks import Floats, Integers
from worldlemma.bisimulation.couplings import (
    ConvergenceError,
    Couplings,
    power_of_two_near,
    transport_distances,
)
from worldlemma.bisimulation.linear import solve_discounted
from worldlemma.bisimulation.mdp import MDP, as_mdp, under_policy
from worldlemma.bisimulation.memory import explaining_memory
from worldlemma.bisimulation.simplex import EPSILON

_DEFAULT_TOLERANCE = 1e-6
_NEWTON_ROUNDS = 12


@dataclass(frozen=True, eq=False)
class Solution:
    """A metric and its certificate."""

    distances: Floats
    """(S, S): symmetric, with a zero diagonal."""
    error_bound: float
    """No entry is further than this from the true metric."""
    rounds: int
    """How many times the operator was applied."""


def bisimulation_metric(
    P: Any,
    R: Any = None,
    c_r: float = 0.1,
    c_t: float = 0.9,
    p: float = 1,
    *,
    policy: Any = None,
    reward_values: Any = None,
    tolerance: float | None = None,
    progress: Progress | bool = True,
) -> Floats:
    """The bisimulation metric (S, S): the unique fixed point of

        T d(s, t) = max_a [ c_r W_p(r_sa, r_ta) + c_t W_p(d)(P_sa, P_ta) ].

    This is Eq. 12 of the CSR-ADM paper, corrected: rewards are compared by |r - r'|. As
    printed they are compared by d, and the only fixed point is zero. The paper's condition
    c_r + c_t < 1 is not needed.

    Args:
        P, R, reward_values: The MDP, as `as_mdp` takes it: arrays (S, A, S) and (S, A),
            reward laws, an `MDP`, or a Gymnasium toy-text environment.
        c_r: The weight of rewards, at least 0.
        c_t: The weight of the future, in [0, 1).
        p: The order of the Wasserstein distance, at least 1.
        policy: Probabilities (S, A) or actions (S,). Gives the on-policy metric: that of the
            chain with transitions and rewards averaged under the policy.
        tolerance: The largest error allowed in any entry. The default is 1e-6, and a millionth
            of the largest distance if that is less. For distances too large for float64 to
            resolve 1e-6, the default is what it can resolve; smaller ones keep their accuracy.
        progress: By default, a round that lasts over a second reports on stderr. False is quiet,
            and a function is called with a label, the pairs of states done, and their number.

    Raises:
        ValueError: On bad input.
        ConvergenceError: If the tolerance cannot be certified.

    Example:
        Two absorbing states whose rewards differ by 1 are c_r / (1 - c_t) apart:

        >>> d = bisimulation_metric([[[1, 0]], [[0, 1]]], [[0], [1]], c_r=0.05, c_t=0.9)
        >>> d.round(6).tolist()
        [[0.0, 0.5], [0.5, 0.0]]
    """
    return solve_bisimulation(
        P,
        R,
        c_r,
        c_t,
        p,
        policy=policy,
        reward_values=reward_values,
        tolerance=tolerance,
        progress=progress,
    ).distances


@explaining_memory()
def solve_bisimulation(
    P: Any,
    R: Any = None,
    c_r: float = 0.1,
    c_t: float = 0.9,
    p: float = 1,
    *,
    policy: Any = None,
    reward_values: Any = None,
    tolerance: float | None = None,
    progress: Progress | bool = True,
) -> Solution:
    """`bisimulation_metric`, with the certificate |x - d| <= |T x - x| / (1 - c_t)."""
    if tolerance is not None:
        tolerance = checks.at_least(tolerance, "tolerance", 0)
    operator = _Operator(as_mdp(P, R, reward_values=reward_values), c_r, c_t, p, policy, progress)
    x = operator.immediate.max(axis=1, initial=0.0)
    if not x.any():
        return Solution(operator.matrix(x), error_bound=0.0, rounds=0)

    x, residual, rounds = _iterate(operator, x, tolerance, entrywise=False)
    solution = _certify(operator, x, residual, tolerance, rounds)
    if tolerance is None and solution.error_bound > _DEFAULT_TOLERANCE:
        # The rounding of the largest distances may have hidden errors in the small ones.
        x, residual, more = _iterate(operator, x, tolerance, entrywise=True)
        return _certify(operator, x, residual, tolerance, rounds + more)
    return solution


@explaining_memory()
def bisimulation_operator(
    d: Any,
    P: Any,
    R: Any = None,
    c_r: float = 0.1,
    c_t: float = 0.9,
    p: float = 1,
    *,
    policy: Any = None,
    reward_values: Any = None,
) -> Floats:
    """T d, for a symmetric non-negative `d` (S, S) with a zero diagonal.

    T is a c_t-contraction in the largest entry, for every p. The other arguments are those of
    `bisimulation_metric`.
    """
    mdp = as_mdp(P, R, reward_values=reward_values)
    d = checks.distance_matrix(d, "d", len(mdp.rewards))
    operator = _Operator(mdp, c_r, c_t, p, policy, progress=True, size=float(d.max()))
    return operator.matrix(operator(d[operator.pairs] / operator.unit)) * operator.unit


class _Operator:
    """T, on vectors with one entry for each pair s < t, in units of `unit`."""

    def __init__(
        self,
        mdp: MDP,
        c_r: float,
        c_t: float,
        p: float,
        policy: Any,
        progress: Progress | bool,
        size: float = 0.0,
    ) -> None:
        self._progress = progress if callable(progress) else ProgressLines() if progress else silent
        self._rounds = 0
        c_r, p = checks.at_least(c_r, "c_r", 0), checks.at_least(p, "p", 1)
        self.c_t = checks.discount(c_t, "c_t")
        if policy is not None:
            mdp = under_policy(mdp, policy)
        paid = mdp.rewards if mdp.reward_laws is None else mdp.reward_laws.values
        if not np.isfinite(c_r * (float(paid.max()) - float(paid.min())) / (1 - self.c_t)):
            raise InputError("The distances would overflow float64. Scale the rewards down.")

        self.states = len(mdp.rewards)
        first, second = np.triu_indices(self.states, 1)
        self.pairs = (first, second)
        order = np.argsort((mdp.rewards / mdp.rewards.shape[1]).sum(axis=1), kind="stable")
        self._couplings = Couplings(mdp.transitions, first, second, p, order)
        self.relative_rounding = (3 * self._couplings.largest_tree + 8) * EPSILON

        immediate = c_r * _reward_distances(mdp, first, second, p)
        self.unit = power_of_two_near(max(size, immediate.max(initial=0.0)))
        self.immediate = immediate / self.unit

    def __call__(self, x: Floats, *, improve: bool = True) -> Floats:
        def report(_: str, done: float, total: float) -> None:
            self._progress(f"Bisimulation, round {self._rounds}", done, total)

        self._rounds += improve
        return self._couplings.maximise(
            self.matrix(x), self.immediate, self.c_t, improve=improve, progress=report
        )

    def newton_step(self, x: Floats, change: Floats, target: float) -> Floats:
        """The fixed point of T's tangent at x, where T was last applied and made `change`."""
        step = solve_discounted(self._couplings.slopes(), self.c_t, change, target)
        return np.maximum(x + step, 0.0)

    def matrix(self, x: Floats) -> Floats:
        square = np.zeros((self.states, self.states))
        square[self.pairs] = square[self.pairs[::-1]] = x
        return square


def _iterate(
    operator: _Operator, x: Floats, tolerance: float | None, *, entrywise: bool
) -> tuple[Floats, float, int]:
    """Improve x until T moves it by no more than the tolerance allows, or rounding explains.

    That rounding is the largest entry's, or with `entrywise` each entry's own. Returns the last
    T x, a bound on |T x - x| and the number of rounds.
    """
    # Newton steps on both players at once can cycle. So after the first few rounds the
    # couplings wait for the actions to settle: the iteration of Hoffman and Karp, which cannot.
    rounds, improve, settled = 0, True, np.inf
    for _ in range(1000 + 50 * operator.states):
        image = operator(x, improve=improve)
        change, size = image - x, float(image.max())
        bound = float(np.abs(change).max()) + operator.relative_rounding * size
        if entrywise:
            change[np.abs(change) <= operator.relative_rounding * image] = 0
            size = float(np.maximum(image, x)[change != 0].max(initial=0.0))
        residual, rounding = float(np.abs(change).max()), operator.relative_rounding * size
        allowed = _allowed_residual(operator, tolerance, image)
        enough = allowed if entrywise else max(allowed - rounding, rounding)
        if improve:
            rounds += 1
            if residual <= enough:
                return image, bound, rounds
            if rounds > _NEWTON_ROUNDS:
                settled = min(settled / 2, residual / 10)
        elif residual <= max(settled, enough / 2):
            improve = True
            continue
        improve = rounds <= _NEWTON_ROUNDS
        target = max(residual * min(0.1, residual / size), min(rounding, residual) / 4)
        x = operator.newton_step(x, change, max(target, enough / 1000))
    raise ConvergenceError(
        f"The metric is still uncertain by {residual * operator.unit / (1 - operator.c_t):.2g} "
        f"after {rounds} rounds. Raise the tolerance, or lower c_t or p."
    )


def _reward_distances(mdp: MDP, first: Integers, second: Integers, p: float) -> Floats:
    """W_p between the rewards of each pair of states, for each action: (pairs, A)."""
    if mdp.reward_laws is None:
        return np.abs(mdp.rewards[first] - mdp.rewards[second])
    columns = []
    for laws in mdp.reward_laws.probabilities.swapaxes(0, 1):
        used = np.flatnonzero(laws.any(axis=0))
        used = used[np.argsort(mdp.reward_laws.values[used])]  # the first plan is then optimal
        values = mdp.reward_laws.values[used]
        ground = np.abs(values[:, None] - values)
        columns.append(transport_distances(laws[:, used], first, second, ground, p))
    return np.stack(columns, axis=1)


def _allowed_residual(operator: _Operator, tolerance: float | None, x: Floats) -> float:
    """Small distances are solved to as many digits as large ones, whatever the tolerance."""
    absolute = _DEFAULT_TOLERANCE if tolerance is None else tolerance
    return min(absolute / operator.unit, absolute * float(x.max())) * (1 - operator.c_t)


def _certify(
    operator: _Operator, x: Floats, residual: float, tolerance: float | None, rounds: int
) -> Solution:
    distances = operator.matrix(x) * operator.unit
    error_bound = residual * operator.unit / (1 - operator.c_t)
    if tolerance is None:
        tolerance = _DEFAULT_TOLERANCE * max(1.0, float(distances.max()))
    if error_bound > tolerance * (1 + 4 * EPSILON):
        raise ConvergenceError(
            f"With distances up to {distances.max():.3g} and c_t = {operator.c_t}, float64 can "
            f"certify an error of {error_bound:.2g}, not {tolerance:.2g}. "
            "Raise the tolerance, or lower c_t."
        )
    return Solution(distances, error_bound, rounds)
