"""The Wasserstein contract passes correct distances and rejects each planted mistake."""

import numpy as np
import ot
import pytest

import worldlemma_spec as spec
from worldlemma.bisimulation import wasserstein

CONTRACT = "wasserstein"


def exact(a, b, distances, p):
    return ot.emd2(a, b, distances**p) ** (1 / p)


def greedy(a, b, distances, p):
    a, b, total = a.copy(), b.copy(), 0.0
    for i, j in sorted(np.ndindex(distances.shape), key=distances.__getitem__):
        moved = min(a[i], b[j])
        a[i], b[j], total = a[i] - moved, b[j] - moved, total + moved * distances[i, j] ** p
    return total ** (1 / p)


def entropic(a, b, distances, p):
    cost = distances**p
    blur = 0.02 * cost.max() + 1e-9
    return ot.sinkhorn2(a + 1e-300, b + 1e-300, cost, blur, numItermax=200, warn=False) ** (1 / p)


def without_small_masses(a, b, distances, p):
    a, b = (law * (law > 2e-4) for law in (a, b))
    return exact(a / a.sum(), b / b.sum(), distances, p)


WRONG = {
    "1% too large": lambda a, b, d, p: 1.01 * exact(a, b, d, p),
    "1% too small": lambda a, b, d, p: 0.99 * exact(a, b, d, p),
    "negated": lambda a, b, d, p: -exact(a, b, d, p),
    "no root": lambda a, b, d, p: ot.emd2(a, b, d**p),
    "no power": lambda a, b, d, p: ot.emd2(a, b, d) ** (1 / p),
    "always W_1": lambda a, b, d, p: exact(a, b, d, 1),
    "whole orders only": lambda a, b, d, p: exact(a, b, d, int(p)),
    "the coupling of W_1": lambda a, b, d, p: (ot.emd(a, b, d) * d**p).sum() ** (1 / p),
    "independent coupling": lambda a, b, d, p: (a @ d**p @ b) ** (1 / p),
    "masses ignored": lambda a, b, d, p: exact(ot.unif(len(a)), ot.unif(len(b)), d, p),
    "cost normalised": lambda a, b, d, p: exact(a, b, d / (d.max() or 1), p),
    "greedy": greedy,
    "entropic": entropic,
    "small masses dropped": without_small_masses,
}


@spec.parametrize(wasserstein, contract=CONTRACT)
def test_the_project_conforms(clause):
    clause()


def test_plain_network_simplex_conforms():
    spec.check(exact, contract=CONTRACT).assert_passed()


@pytest.mark.parametrize("distance", WRONG.values(), ids=WRONG)
def test_planted_mistake_is_rejected(distance):
    result = spec.check(distance, contract=CONTRACT, cases=4, shrink=False, fail_fast=True)
    assert not result.passed
    assert result.failures[0].outcome.claim == "csr.definition-3"
