"""Every entry point means the same by its arguments: their defaults, their forms, their limits."""

import math
from dataclasses import asdict, is_dataclass

import numpy as np
import pytest
from scipy import stats

from properties.mathematics.bisimulation.instances import garnet
from worldlemma import InputError
from worldlemma import bisimulation as bi

VALUES, LABELS = np.array([-1.0, 0.5, 2.0]), [0, 1, 0, 1]
P, LAWS = (np.random.default_rng(n).multinomial(16, [1 / n] * n, (4, 2)) / 16 for n in (4, 3))
TRUE, MODEL = bi.as_mdp(P, LAWS, reward_values=VALUES), bi.as_mdp(*garnet(4, 2, 2, seed=1))
D = np.abs(np.subtract.outer(*[[0, 1, 3, 7.0]] * 2))
WEIGHTS = {"c_r": 0.1, "c_t": 0.9}
METRIC = WEIGHTS | {"p": 1, "policy": None}

CALLS = {
    # The arguments that a function needs, and the defaults of the others.
    bi.bisimulation_metric: ({"P": TRUE}, METRIC),
    bi.solve_bisimulation: ({"P": TRUE}, METRIC),
    bi.bisimulation_operator: ({"d": D, "P": TRUE}, METRIC),
    bi.wasserstein: ({"a": P[0, 0], "b": P[1, 1], "distances": D}, {"p": 1}),
    bi.aggregate: ({"d": D, "diameter": 1}, {}),
    bi.abstract_mdp: ({"P": TRUE, "labels": LABELS}, {"weights": np.ones(4)}),
    bi.optimal_values: ({"P": TRUE, "gamma": 0.8}, {}),
    bi.optimal_policy: ({"P": TRUE, "gamma": 0.8}, {}),
    bi.policy_values: ({"P": TRUE, "policy": LABELS, "gamma": 0.8}, {}),
    bi.certify_values: ({"true": TRUE, "values": D[0], "gamma": 0.8}, {"backups": 1}),
    bi.model_errors: ({"true": TRUE, "model": MODEL, "d": D}, {"p": 1}),
    bi.metric_error_bound: ({"errors": bi.ModelErrors(0.3, 0.7)}, WEIGHTS),
    bi.aggregation_bound: ({"d": D, "labels": LABELS, "gamma": 0.8}, WEIGHTS | {"metric_error": 0}),
    bi.learned_aggregation_bound: (
        {"true": TRUE, "model": MODEL, "labels": LABELS, "gamma": 0.8, "learned_distances": D},
        WEIGHTS,
    ),
    bi.policy_gap_bound: (
        {"true": TRUE, "abstract": MODEL, "labels": LABELS, "gamma": 0.8, "latent_distances": D},
        {},
    ),
}
BEYOND = {"c_r": -0.01, "c_t": 1, "gamma": 1, "p": 0.99, "diameter": -0.01, "backups": 0}
BEYOND |= {"metric_error": -0.01, "labels": LABELS[:3], "weights": np.ones(3), "values": D[0, :3]}
BEYOND |= dict.fromkeys(["d", "distances", "learned_distances", "latent_distances"], D[:3, :3])
BEYOND |= {"model": bi.as_mdp(*garnet(4, 3, 2))}


def assert_same(found, expected):
    np.testing.assert_equal(*(asdict(x) if is_dataclass(x) else x for x in (found, expected)))


@pytest.mark.parametrize("function", CALLS)
def test_the_defaults_are_the_documented_ones_and_arrays_serve_as_an_mdp_does(function):
    given, defaults = CALLS[function]
    expected = function(**given, **defaults)
    assert_same(function(**given), expected)
    if function in (bi.optimal_values, bi.optimal_policy, bi.policy_values):
        np.testing.assert_allclose(function(**given | {"P": P, "R": LAWS @ VALUES}), expected)
    elif "P" in given:
        assert_same(function(**given | {"P": P, "R": LAWS, "reward_values": VALUES}), expected)


@pytest.mark.parametrize("function", CALLS)
def test_an_argument_beyond_its_limits_is_refused(function):
    given, defaults = CALLS[function]
    any_size = {"d"} if function is bi.aggregate else set()
    for name in BEYOND.keys() & (given | defaults).keys() - any_size:
        with pytest.raises(InputError):
            function(**given | {name: BEYOND[name]})


@pytest.mark.parametrize("c_r", [0.1, 2.0])
def test_the_learned_bound_adds_its_terms_and_the_solvers_own_errors(c_r):
    weights = {"c_r": c_r, "c_t": 0.85}
    exact, modelled = (bi.solve_bisimulation(each, **weights) for each in (TRUE, MODEL))
    found = bi.learned_aggregation_bound(
        TRUE, MODEL, LABELS, gamma=0.8, learned_distances=D, **weights
    )
    errors, apart = bi.model_errors(TRUE, MODEL, exact.distances), np.abs(D - modelled.distances)
    moved = np.abs(TRUE.transitions - MODEL.transitions).sum(-1).max()
    through_the_model = c_r * errors.reward + 0.85 * (errors.transition + moved * exact.error_bound)
    total = 6 + apart.max() + modelled.error_bound + 2 * through_the_model / 0.15
    assert (found.diameter, found.learning_error, found.errors) == (6, apart.max(), errors)
    assert math.isclose(found.bound, total / (c_r * 0.2), rel_tol=1e-14)


@pytest.mark.parametrize(
    "pair",
    [(TRUE, MODEL), (MODEL, TRUE), (TRUE, bi.as_mdp(P, LAWS[::-1], reward_values=VALUES + 1))],
)
def test_the_reward_error_is_the_largest_distance_between_the_laws(pair):
    def law(mdp, where):
        if mdp.reward_laws is None:
            return [mdp.rewards[where]], [1]
        return mdp.reward_laws.values, mdp.reward_laws.probabilities[where]

    laws = [[law(mdp, where) for mdp in pair] for where in np.ndindex(4, 2)]
    expected = max(stats.wasserstein_distance(x, y, a, b) for (x, a), (y, b) in laws)
    assert bi.model_errors(*pair, D).reward == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1, 1e-20, -1e9])
def test_the_optimal_policy_looks_ahead_in_every_state_and_takes_the_first_of_a_tie(scale):
    moves, paid = garnet(6, 3, 2, seed=2)
    moves, paid = moves[:, [0, 1, 2, 1]], scale * paid[:, [0, 1, 2, 1]]
    values = np.zeros(6)
    for _ in range(400):
        values = (q := paid + 0.9 * moves @ values).max(1)
    assert (q.argmax(1) != paid.argmax(1)).any()
    assert bi.optimal_policy(moves, paid, gamma=0.9).tolist() == q.argmax(1).tolist()
