"""A Wasserstein distance between discrete laws

The function is given masses a (N,) and b (M,) and ground distances (N, M), not yet raised to the
power p, and returns W_p with the root taken, within a relative 1e-6. Masses may be zero, and
distances need not be Euclidean. An entropic approximation such as Sinkhorn's does not pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract
from worldlemma_spec.csr.wasserstein import cheapest_coupling, lipschitz_duality
from worldlemma_spec.laws import DiscreteLaw
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.laws import discrete_laws, masses, pseudometrics
from worldlemma_spec.subject import Subject
from worldlemma_spec.transport import euclidean_distances, wasserstein

ERROR = 1e-6

contract = Contract(
    "wasserstein",
    "distance(a, b, distances, p=) -> W_p, for masses (N,) and (M,) and ground distances (N, M)",
)


def _between(distance: Subject, first: DiscreteLaw, second: DiscreteLaw, p: float) -> Outcome:
    ground = euclidean_distances(first.points, second.points)
    w = distance(first.masses, second.masses, ground, p=p).scalar()
    outcome = cheapest_coupling(w, first.masses, second.masses, ground, p=p, rtol=ERROR)
    return outcome.about("the distance")


def _cloud(size: int) -> DiscreteLaw:
    """Enough points that a simplex method cut short, or a greedy matching, goes wrong."""
    rng = np.random.default_rng(size)
    return DiscreteLaw(rng.standard_normal((size, 2)), rng.dirichlet(np.ones(size)))


@contract.clause(
    first=discrete_laws(dimension=2),
    second=discrete_laws(dimension=2),
    p=st.sampled_from([1, 2, 3, 1.5]),
    pinned=[{"first": _cloud(30), "second": _cloud(40), "p": p} for p in (1, 1.5, 2)],
)
def is_the_cheapest_coupling(
    distance: Subject, first: DiscreteLaw, second: DiscreteLaw, p: float
) -> Outcome:
    """Between laws in the plane, the answer is the optimum of the transport programme."""
    return _between(distance, first, second, p)


@contract.clause(a=masses(5, dyadic=False), b=masses(5, dyadic=False), ground=pseudometrics(5))
def takes_any_pseudometric(
    distance: Subject, a: Array, b: Array, ground: Array
) -> Iterator[Outcome]:
    """Under shortest-path distances, some of them zero, W₁ equals both its primal and its dual."""
    w = distance(a, b, ground, p=1).scalar()
    yield cheapest_coupling(w, a, b, ground, p=1, rtol=ERROR).about("the distance")
    yield lipschitz_duality(w, a, b, ground, rtol=ERROR).about("the distance")


@contract.clause(
    first=discrete_laws(heavy_tails=True, dyadic=False),
    second=discrete_laws(heavy_tails=True, dyadic=False),
    pinned=[{"first": DiscreteLaw([0], [1]), "second": DiscreteLaw([0, 1e4], [1 - 1e-4, 1e-4])}],
    effort=0.5,
)
def keeps_distant_mass(distance: Subject, first: DiscreteLaw, second: DiscreteLaw) -> Outcome:
    """A little mass that moves a long way still counts."""
    return _between(distance, first, second, 1)


@contract.mistake("takes no p-th root")
def _no_root(a: Array, b: Array, distances: Array, p: float) -> Any:
    """A transport solver returns the cost, which is W_p to the power p."""
    return wasserstein(a, b, distances, p=p) ** p


@contract.mistake("does not raise the distances to the power p")
def _no_power(a: Array, b: Array, distances: Array, p: float) -> Iterator[Any]:
    """The cost of a move is its distance to the power p."""
    first_order = wasserstein(a, b, distances, p=1)
    yield from (first_order, first_order ** (1 / p))


@contract.mistake("couples the laws independently")
def _independent(a: Array, b: Array, distances: Array, p: float) -> Any:
    """That is an upper bound. Solve for the cheapest coupling."""
    return (a @ distances**p @ b) ** (1 / p)


@contract.mistake("ignores the masses")
def _uniform(a: Array, b: Array, distances: Array, p: float) -> Any:
    """Pass them to the solver, whose default is uniform."""
    return wasserstein(np.full(len(a), 1 / len(a)), np.full(len(b), 1 / len(b)), distances, p=p)
