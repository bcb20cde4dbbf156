"""Optimal couplings of many pairs of discrete laws, kept from one ground distance to the next."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.bisimulation import simplex
from worldlemma.bisimulation.checks import Floats, Integers
from worldlemma.bisimulation.linear import SparseRows
from worldlemma.bisimulation.memory import require_room

_MAX_SUPPORT = 2**15 - 1  # a tree's nodes are numbered in 16 bits
_BYTES_PER_NODE, _BYTES_PER_SLOPE = 10, 12
_BLOCK_WORK = 2**20  # arcs to price in one compiled call, which cannot be interrupted
_PHANTOM_MASS = 2**13  # 2^-49, or 1.8e-15


class ConvergenceError(RuntimeError):
    """No answer could be certified to the accuracy asked for."""


class _Block(NamedTuple):
    """Some consecutive pairs, with views of their plans and choices."""

    pairs: slice
    trees: simplex.Trees
    choice: simplex.Choice


class Couplings:
    """A transport plan for each action, between each given pair of rows of `laws`.

    The p-th root magnifies rounding: masses 0.1 + 0.2 and 0.3 differ by 6e-17, which is 0.009
    in W_8. So for p > 1 each law gets a phantom point, at no distance from any other, which
    lets 2^-49 of the mass stay unmoved. W_p is then still a least p-norm over a fixed set of
    plans, which is all that the contraction needs.

    Args:
        laws: (N, A, X) probabilities of X points.
        first, second: The two rows of each pair.
        p: The order of the Wasserstein distance.
        order: The points, similar ones together. It only affects the first plans tried.
    """

    def __init__(
        self,
        laws: Floats,
        first: Integers,
        second: Integers,
        p: float,
        order: Integers | None = None,
    ) -> None:
        _, self._actions, points = laws.shape
        self._p = p
        self._laws = _sparse(laws, np.arange(points) if order is None else order, phantom=p > 1)
        sizes = np.diff(self._laws.start).reshape(-1, self._actions)
        widest, total = sizes.max(axis=1), sizes.sum(axis=1)
        if (support := int(widest.max())) > _MAX_SUPPORT:
            raise InputError(f"A law of {support} points is too large. The most is {_MAX_SUPPORT}.")
        self.largest_tree, self._pairs = 2 * support, (first, second)
        self._most_arcs = int(widest[first].sum() + widest[second].sum())
        nodes = int(total[first].sum() + total[second].sum())
        require_room(nodes * _BYTES_PER_NODE + self._most_arcs * _BYTES_PER_SLOPE + 8 * support**2)

        self._ground = np.zeros((points + 1, points + 1))  # the phantom comes last
        self._scratch = _scratch(support, self._actions)
        self._values = np.empty(len(first))
        parent, flow = np.zeros(nodes, np.uint16), np.zeros(nodes, np.int64)
        work = np.cumsum(total[first] * (widest[second] + 1)) // _BLOCK_WORK
        self._blocks = []
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(work)) + 1), len(first)]):
            pairs = slice(start, stop)
            rows = np.ascontiguousarray(first[pairs]), np.ascontiguousarray(second[pairs])
            size = total[rows[0]].sum() + total[rows[1]].sum()
            trees = simplex.Trees(*rows, parent[:size], flow[:size])
            parent, flow = parent[size:], flow[size:]
            choice = simplex.Choice(self._values[pairs], *np.empty((2, stop - start), np.int64))
            simplex.plant(self._laws, trees, self._actions)
            self._blocks.append(_Block(pairs, trees, choice))

    def maximise(
        self,
        ground: Floats,
        immediate: Floats,
        weight: float,
        *,
        improve: bool = True,
        progress: Progress = silent,
    ) -> Floats:
        """For each pair, the largest over actions of `immediate + weight * W_p(ground)`.

        Without `improve` the plans stay as they are, which gives an upper bound.
        """
        self._ground[: ground.shape[0], : ground.shape[1]] = ground
        for pairs, trees, choice in self._blocks:
            progress("pairs of states", pairs.start, len(self._values))
            terms = self._ground, self._p, np.ascontiguousarray(immediate[pairs]), weight
            simplex.maximise(self._laws, trees, *terms, improve, self._scratch, choice)
        if not np.isfinite(self._values).all():
            raise ConvergenceError("A transport problem did not reach its optimum.")
        return self._values.copy()

    def slopes(self) -> SparseRows:
        """The derivative of the W_p last chosen for each pair, in each pair's ground distance.

        It has meaning when rows and points are the same things: the states of an MDP.
        """
        start = np.zeros(len(self._values) + 1, np.int64)
        column, value = np.empty(self._most_arcs, np.uint32), np.empty(self._most_arcs)
        for pairs, trees, choice in self._blocks:
            plans = self._laws, trees, self._actions, self._ground, self._p, choice
            simplex.differentiate(*plans, self._pair_of, start[pairs.start :], column, value)
        return SparseRows(start, column[: start[-1]], value[: start[-1]])

    @cached_property
    def _pair_of(self) -> NDArray[np.int32]:
        first, second = self._pairs
        numbers = np.full(self._ground.shape, -1, np.int32)
        numbers[first, second] = numbers[second, first] = np.arange(len(first))
        return numbers


def transport_distances(
    laws: Floats, first: Integers, second: Integers, ground: Floats, p: float
) -> Floats:
    """W_p between rows `first` and rows `second` of `laws` (N, X)."""
    unit = power_of_two_near(float(ground.max()))
    couplings = Couplings(laws[:, None], first, second, p)
    return couplings.maximise(ground / unit, np.zeros((len(first), 1)), 1.0) * unit


def power_of_two_near(size: float) -> float:
    """A unit to work in. Dividing by it is exact, and keeps what follows far from overflow."""
    return float(np.ldexp(0.5, np.frexp(size)[1]))


def _sparse(laws: Floats, order: Integers, *, phantom: bool) -> simplex.Laws:
    """The positive masses, as integers that sum to exactly the same total in every law."""
    points = laws.shape[-1]
    masses = np.zeros((laws.size // points, points + 1), np.int64)
    masses[:, :-1] = np.rint(laws.reshape(-1, points)[:, order] * simplex.TOTAL_MASS)
    masses[np.arange(len(masses)), masses.argmax(axis=1)] += simplex.TOTAL_MASS - masses.sum(axis=1)
    masses[:, -1] = _PHANTOM_MASS if phantom else 0
    law, place = np.nonzero(masses)
    start = np.searchsorted(law, np.arange(len(masses) + 1))
    return simplex.Laws(
        start, np.append(order, points)[place].astype(np.uint32), masses[law, place]
    )


def _scratch(support: int, actions: int) -> simplex.Scratch:
    return simplex.Scratch(
        cost=np.empty(support * support),
        high=np.empty(2 * support),
        low=np.empty(2 * support),
        depth=np.empty(2 * support, np.int64),
        stack=np.empty(2 * support, np.int64),
        distance=np.empty(actions),
        bound=np.empty(actions),
        offset=np.empty(actions, np.int64),
        exact=np.empty(actions, np.bool_),
    )
