"""The bisimulation contract passes correct solvers and rejects each planted mistake."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import ot
import pytest

import worldlemma_spec as spec
from worldlemma.bisimulation import bisimulation_metric as solve

CONTRACT = "bisimulation_metric"


def iterate(P, R, *, c_r, c_t, transport=ot.emd2, combine=None, steps=1000, stop=1e-6):
    """Textbook fixed-point iteration, sharing nothing with the project or the spec."""
    d = np.zeros((len(R), len(R)))
    for _ in range(steps):
        previous, d = d, np.zeros_like(d)
        for s, t in combinations(range(len(R)), 2):
            now = c_r * np.abs(R[s] - R[t])
            later = c_t * np.array(
                [transport(a, b, previous) for a, b in zip(P[s], P[t], strict=True)]
            )
            d[s, t] = d[t, s] = combine(now, later) if combine else max(now + later)
        if np.abs(d - previous).max() < stop:
            break
    return d


def separate_maxima(now, later):
    return now.max() + later.max()


def in_order(a, b, d):
    """Couples the states by their numbers, as if they lay on a line."""
    places = np.arange(len(a), dtype=float)
    return (ot.emd_1d(places, places, a, b) * d).sum()


def after(change):
    return lambda P, R, **weights: change(solve(P, R, **weights))


def before(change):
    return lambda P, R, **weights: solve(*change(P, R), **weights)


def most_likely(P):
    return np.eye(len(P))[P.argmax(axis=-1)]


WRONG = {
    "1% too large": after(lambda d: 1.01 * d),
    "1% too small": after(lambda d: 0.99 * d),
    "rounded to three places": after(lambda d: d.round(3)),
    "upper triangle only": after(np.triu),
    "offset": after(lambda d: d + 1e-4),
    "clipped at one": after(lambda d: d.clip(max=1)),
    "zero": after(np.zeros_like),
    "negated": after(np.negative),
    "NaN on the diagonal": after(lambda d: np.where(np.eye(len(d)), np.nan, d)),
    "flattened": after(np.ravel),
    "c_t 1% too small": lambda P, R, c_r, c_t: solve(P, R, c_r=c_r, c_t=0.99 * c_t),
    "c_r taken as 1 - c_t": lambda P, R, c_r, c_t: solve(P, R, c_r=1 - c_t, c_t=c_t),
    "weights swapped": lambda P, R, c_r, c_t: solve(P, R, c_r=c_t, c_t=c_r),
    "W_2": partial(solve, p=2),
    "first action only": before(lambda P, R: (P[:, :1], R[:, :1])),
    "at most three actions": before(lambda P, R: (P[:, :3], R[:, :3])),
    "actions averaged": before(lambda P, R: (P.mean(1, keepdims=True), R.mean(1, keepdims=True))),
    "most likely move only": before(lambda P, R: (most_likely(P), R)),
    "rare moves dropped": before(
        lambda P, R: (P * (P > 0.01) / (P * (P > 0.01)).sum(-1)[..., None], R)
    ),
    "rewards clipped": before(lambda P, R: (P, R.clip(0, 1))),
    "a maximum for each term": partial(iterate, combine=separate_maxima),
    "independent coupling": partial(iterate, transport=lambda a, b, d: a @ d @ b),
    "states on a line": partial(iterate, transport=in_order),
    "stops on a step of 1e-4": partial(iterate, stop=1e-4),
    "ten steps": partial(iterate, steps=10),
}


@spec.parametrize(solve, contract=CONTRACT, cases=20)
def test_the_project_conforms(clause):
    clause()


def test_plain_iteration_conforms():
    spec.check(iterate, contract=CONTRACT, cases=6).assert_passed()


def test_an_error_of_a_millionth_is_allowed():
    spec.check(after(lambda d: d + 1e-6), contract=CONTRACT, cases=8).assert_passed()


NAMES = {
    "c_r taken as 1 - c_t": "weighs the rewards by 1 − c_t or by 1",
    "W_2": "uses W₂ in place of W₁",
    "actions averaged": "averages the actions",
    "a maximum for each term": "takes a maximum over actions for each term",
    "independent coupling": "couples the next states independently",
    "stops on a step of 1e-4": "stops iterating too early",
    "ten steps": "stops iterating too early",
}
NEAR_MISSES = ["1% too small", "c_t 1% too small", "weights swapped", "states on a line"]
"""These resemble a known mistake, and must get no name."""


@pytest.mark.parametrize("name", WRONG)
def test_planted_mistake_is_rejected_and_named_only_if_known(name):
    contract = spec.find_contract(CONTRACT)
    if name not in {*NAMES, *NEAR_MISSES}:  # looking for a name solves the MDP six more ways
        contract = replace(contract, mistakes=[])
    result = spec.check(WRONG[name], contract=contract, cases=4, shrink=False, fail_fast=True)
    (failure,) = result.failures
    assert failure.error is None  # rejected for its answer, not for a crash
    assert [mistake.name for mistake in failure.mistakes] == (
        [NAMES[name]] if name in NAMES else []
    )


def test_every_known_mistake_is_planted():
    assert {mistake.name for mistake in spec.find_contract(CONTRACT).mistakes} == {*NAMES.values()}


def test_a_failure_is_shrunk_to_two_states():
    result = spec.check(WRONG["1% too large"], contract=CONTRACT, fail_fast=True)
    (failure,) = result.failures
    assert (failure.inputs["mdp"].states, failure.inputs["mdp"].actions) == (2, 1)
    assert failure.outcome.claim == "csr.assumption-3"
    assert "Too large: the distance at [0, 1]." in str(failure)
