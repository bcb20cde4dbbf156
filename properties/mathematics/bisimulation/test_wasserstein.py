"""The checked Wasserstein distance, on the inputs where POT alone gives wrong answers."""

import itertools

import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from properties.mathematics.bisimulation.instances import golden
from worldlemma import InputError
from worldlemma.bisimulation import transport, wasserstein

UNIFORM = np.full(50, 1 / 50)
COSTS = np.random.default_rng(0).random((50, 50))
BEST = COSTS[linear_sum_assignment(COSTS)].mean()  # uniform masses make it an assignment


@pytest.fixture(params=["pot", "simplex"])
def either_solver(request, monkeypatch):
    if request.param == "simplex":
        monkeypatch.setattr(transport, "_certified_cost", lambda a, b, costs: None)


@golden("wasserstein")
@pytest.mark.usefixtures("either_solver")
def test_matches_the_golden_distances(case):
    inputs = case["inputs"]
    x, y = (np.reshape(inputs[name], (len(inputs[name]), -1)) for name in "xy")
    found = [wasserstein(inputs["a"], inputs["b"], cdist(x, y), p) for p in inputs["p"]]
    np.testing.assert_allclose(found, case["expected"]["w"], rtol=0, atol=case["atol"])


def test_a_sound_result_from_pot_is_accepted():
    assert transport._certified_cost(UNIFORM, UNIFORM, COSTS) == pytest.approx(BEST, rel=1e-12)


def test_rounding_in_the_masses_is_forgiven():
    """PythonOT/POT#342: POT calls these infeasible, and returns 0."""
    line = np.abs(np.subtract.outer([0.0, 1, 2], [0.0, 1, 2]))
    assert wasserstein([1 + 1e-9, -1e-9, 0], [0, 0, 1], line) == pytest.approx(2)
    assert wasserstein(np.full(3, 1 / 3, np.float32), [1, 0, 0], line) == pytest.approx(1)


def test_float32_rounding_is_forgiven_on_a_large_support():
    weights = np.random.default_rng(0).random(20_000, np.float32)
    masses = weights / weights.cumsum()[-1]  # summed one by one, as a plain loop does
    assert abs(masses.sum(dtype=np.float64) - 1) > 1e-6
    ones = np.ones((len(masses), 1))
    assert wasserstein(masses, [1], ones) == pytest.approx(1, rel=1e-10)  # renormalised in float64
    with pytest.raises(InputError, match=r"sums to 0\.999"):
        wasserstein(0.9995 * masses, [1], ones)


@pytest.mark.parametrize(
    ("b", "distances", "message"),
    [
        (np.ma.masked_equal([0, 1], 1), np.eye(2), "masked"),
        ([np.nan, 1], np.eye(2), r"b\[0\] is nan"),
        ([0.4, 0.5], np.eye(2), "b sums to 0.9"),
        ([-0.5, 1.5], np.eye(2), "cannot be negative"),
        ([0, 1], [[0, np.inf], [1, 0]], r"distances\[0, 1\] is inf"),
        ([0, 1], -np.eye(2), "cannot be negative"),
        ([0, 1], np.eye(3), r"must be \(2, 2\)"),
    ],
)
def test_a_real_mismatch_is_refused(b, distances, message):
    with pytest.raises(InputError, match=message):
        wasserstein([0.5, 0.5], b, distances)


def test_an_iteration_cap_cannot_leave_mass_unmoved(monkeypatch):
    """PythonOT/POT#24: at its cap, POT returns the cost of the mass moved so far."""
    monkeypatch.setattr(transport, "_POT_ITERATIONS", 10)
    assert transport._certified_cost(UNIFORM, UNIFORM, COSTS) is None
    assert wasserstein(UNIFORM, UNIFORM, COSTS) == pytest.approx(BEST, rel=1e-12)


@pytest.mark.parametrize("huge", [1e8, 1e16, 1e32, 1e300])
@pytest.mark.parametrize("where", [(0, 0), (3, 7)], ids=["in the first plan", "elsewhere"])
def test_one_huge_unused_cost_changes_nothing(huge, where):
    """PythonOT/POT#229: POT returns a plan that is not optimal, with no warning."""
    costs = COSTS.copy()
    costs[where] = huge
    assert wasserstein(UNIFORM, UNIFORM, costs) == pytest.approx(BEST, rel=1e-10)


@pytest.mark.parametrize("plan", [np.eye(50) / 50, np.zeros((50, 50))], ids=["costly", "empty"])
def test_a_wrong_plan_that_claims_success_is_caught(monkeypatch, plan):
    _, log = ot.emd(UNIFORM, UNIFORM, COSTS / COSTS.max(), log=True)
    monkeypatch.setattr(ot, "emd", lambda *arguments, **options: (plan, log))
    assert wasserstein(UNIFORM, UNIFORM, COSTS) == pytest.approx(BEST, rel=1e-12)


@given(
    st.lists(st.integers(-12, 12), min_size=25, max_size=25),
    st.sampled_from([1, 2, 7, 300]),
)
def test_costs_of_any_range_match_the_best_permutation(exponents, p):
    ground = np.reshape(10.0 ** np.array(exponents), (5, 5))
    moves = np.array([ground[range(5), order] for order in itertools.permutations(range(5))])
    longest = moves.max(axis=1)
    best = (longest * ((moves / longest[:, None]) ** p).mean(axis=1) ** (1 / p)).min()
    assert wasserstein(np.full(5, 0.2), np.full(5, 0.2), ground, p) == pytest.approx(
        best, rel=1e-10, abs=0
    )


def test_the_root_does_not_magnify_rounding():
    assert wasserstein([0.1, 0.2, 0.7], [0.3, 0.7], [[0, 1], [0, 1], [1, 0]], p=8) == 0
