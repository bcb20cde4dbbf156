"""Aggregation, the abstract MDP and the certified bounds, as a user would chain them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from properties.mathematics.bisimulation.instances import ABSORBING, garnet, golden, with_copies
from worldlemma import InputError
from worldlemma import bisimulation as bi

GAMMA = 0.9


def value_error(true, abstract, labels):
    exact, coarse = (bi.optimal_values(mdp, gamma=GAMMA) for mdp in (true, abstract))
    return np.abs(exact - coarse[labels]).max()


def perturbed(P, R, size, seed):
    noise_P, noise_R = garnet(*R.shape, 2, seed)
    return bi.as_mdp((1 - size) * P + size * noise_P, R + size * noise_R)


@golden("aggregation")
def test_matches_the_golden_aggregation(case):
    inputs, expected = case["inputs"], case["expected"]
    mdp, cells = bi.as_mdp(inputs["P"], inputs["R"]), {"labels": inputs["labels"]}
    cells["weights"] = inputs["xi"]
    d = bi.bisimulation_metric(mdp, c_r=inputs["c_r"])
    bound = bi.aggregation_bound(d, **cells, gamma=GAMMA, c_r=inputs["c_r"])
    coarse = bi.optimal_values(bi.abstract_mdp(mdp, **cells), gamma=GAMMA)
    assert coarse == pytest.approx(expected["v_star_aggregated"], abs=case["atol"])
    assert bound.by_diameter == pytest.approx(expected["bound_cell_diameter"], abs=case["atol"])
    assert bound.by_spread == pytest.approx(expected["bound_cell_average"], abs=case["atol"])


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.integers(0, 8))
def test_cells_keep_to_the_diameter_and_no_two_could_merge(points, diameter):
    d = np.abs(np.subtract.outer(points, points))
    labels = bi.aggregate(d, diameter)
    assert list(dict.fromkeys(labels)) == list(range(labels.max() + 1))
    for one, other in np.ndindex(labels.max() + 1, labels.max() + 1):
        widest = d[np.ix_(labels == one, labels == other)].max()
        assert (widest <= diameter) == (one == other)


def test_merging_copies_restores_the_original_with_its_reward_laws():
    P, R = garnet(4, 2, 3)
    coins = np.stack([1 - R, R], axis=-1)
    copies = bi.as_mdp(with_copies(P, R, 2)[0], np.tile(coins, (2, 1, 1)), reward_values=[0, 1])
    merged = bi.abstract_mdp(copies, labels=bi.aggregate(bi.bisimulation_metric(copies), 0))
    np.testing.assert_allclose(merged.transitions, P, atol=1e-15)
    np.testing.assert_allclose(merged.rewards, R)
    np.testing.assert_allclose(merged.reward_laws.probabilities, coins)


@given(st.integers(0, 2**32), st.sampled_from([1e-5, 1e-4, 1e-3]))
def test_every_bound_holds_and_beats_the_trivial_one(seed, size):
    P, R = with_copies(*garnet(3, 2, 2, seed), 2, seed)
    true, model = perturbed(P, R, size, seed + 1), perturbed(P, R, size, seed + 2)
    solution, labels = bi.solve_bisimulation(true), np.arange(6) % 3
    abstract, learned = bi.abstract_mdp(true, labels=labels), bi.abstract_mdp(model, labels=labels)

    exact = bi.aggregation_bound(
        solution.distances, labels, gamma=GAMMA, metric_error=solution.error_bound
    )
    assert value_error(true, abstract, labels) <= exact.by_spread <= exact.by_diameter < 1

    from_model = bi.learned_aggregation_bound(true, model, labels, gamma=GAMMA)
    assert value_error(true, learned, labels) <= from_model.bound < 10

    planned = bi.policy_gap_bound(true, learned, labels, gamma=GAMMA)
    earned = bi.policy_values(true, policy=planned.policy, gamma=GAMMA)
    assert value_error(true, learned, labels) <= planned.value_bound
    assert (bi.optimal_values(true, gamma=GAMMA) - earned).max() <= planned.bound < 1


def test_the_metric_error_bound_is_attained():
    true, model = bi.as_mdp(ABSORBING[0], [[0.5], [0.5]]), bi.as_mdp(ABSORBING[0], [[0.4], [0.6]])
    errors = bi.model_errors(true, model, bi.bisimulation_metric(true))
    assert bi.metric_error_bound(errors) == pytest.approx(bi.bisimulation_metric(model)[0, 1])


def test_model_errors_are_of_order_p():
    true = bi.as_mdp(ABSORBING[0], [[0], [0]])
    slips = [[[0.96, 0.04]], [[0, 1]]]
    model = bi.as_mdp(slips, [[[0.99, 0.01]], [[1, 0]]], reward_values=[0, 1])
    errors = bi.model_errors(true, model, [[0, 3], [3, 0]], p=2)
    assert (errors.reward, errors.transition) == pytest.approx((0.01**0.5, 3 * 0.04**0.5))


def test_an_encoder_is_charged_for_its_learning_error():
    true = bi.as_mdp(*ABSORBING)  # the states are 1 apart, and this encoder says 0.25
    found = bi.learned_aggregation_bound(
        true, true, [0, 0], gamma=GAMMA, learned_distances=[[0, 0.25], [0.25, 0]]
    )
    assert (found.diameter, found.learning_error, found.bound) == pytest.approx((0.25, 0.75, 100))


@pytest.mark.parametrize(
    ("true", "abstract", "labels", "gap"),
    [
        # Two aliased states want opposite actions.
        ((np.eye(2)[[[0, 0], [1, 1]]], np.eye(2)), ([[[1], [1]]], [[0.5, 0.5]]), [0, 0], 10),
        # The model cannot tell which action more often reaches the state that pays.
        (
            ([[[0.6, 0.4], [0.4, 0.6]]] * 2, [[0, 0], [1, 1]]),
            (np.full((2, 2, 2), 0.5), [[0, 0], [1, 1]]),
            [0, 1],
            1.8,
        ),
    ],
)
def test_the_policy_gap_bound_is_attained(true, abstract, labels, gap):
    true = bi.as_mdp(*true)
    found = bi.policy_gap_bound(true, bi.as_mdp(*abstract), labels, gamma=GAMMA)
    earned = bi.policy_values(true, policy=found.policy, gamma=GAMMA)
    lost = (bi.optimal_values(true, gamma=GAMMA) - earned).max()
    assert (lost, found.bound, found.printed_bound) == pytest.approx((gap, gap, 10 * gap))


def test_latent_distances_set_the_lipschitz_constant():
    true = bi.as_mdp(*ABSORBING)  # values 0 and 10

    def bound(distance):
        ground = distance * (1 - np.eye(2))
        return bi.policy_gap_bound(true, true, [0, 1], gamma=GAMMA, latent_distances=ground)

    assert (bound(2).lipschitz, bound(2).bound) == pytest.approx((5, 0))
    assert bound(0).bound == np.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: bi.abstract_mdp(mdp, labels=[0, 2]), "without gaps"),
        (lambda mdp: bi.abstract_mdp(mdp, labels=[0, 0.5]), "whole numbers"),
        (lambda mdp: bi.abstract_mdp(mdp, labels=[0]), "one entry for each state"),
        (lambda mdp: bi.abstract_mdp(mdp, labels=[0, 1], weights=[1, 0]), "Cell 1 has no weight"),
        (lambda mdp: bi.aggregate(1 - np.eye(2), -1), "diameter is -1"),
        (lambda mdp: bi.aggregation_bound(1 - np.eye(2), [0, 0], gamma=0.99), "c_t >= gamma"),
        (lambda mdp: bi.learned_aggregation_bound(mdp, mdp, [0, 0], gamma=0.5, c_r=0), "c_r > 0"),
        (lambda mdp: bi.model_errors(mdp, bi.as_mdp([[[1]]], [[0]]), [[0]]), "of the true MDP"),
        (lambda mdp: bi.policy_gap_bound(mdp, mdp, [0, 2], gamma=0.5), "every label up to 2"),
        (lambda mdp: bi.optimal_values(mdp, gamma=1), "gamma is 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(bi.as_mdp(*ABSORBING))
