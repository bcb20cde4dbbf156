"""The auditing paper's value bounds, with the solver's policies and its certified bound."""

from dataclasses import replace

import numpy as np
from hypothesis import Phase, find, settings
from hypothesis import strategies as st

from worldlemma import bisimulation
from worldlemma_spec import for_all
from worldlemma_spec.audit import stability, value
from worldlemma_spec.mdp import action_values
from worldlemma_spec.strategies import (
    abstractions,
    close_abstractions,
    exact_abstractions,
    finite_mdps,
    lipschitz_mdps,
)

FIRST_FOUND = settings(max_examples=3000, phases=[Phase.generate], derandomize=True)


def certify(case):
    """The implementation's bound, and the policy that it lifts as one-hot rows."""
    true, model = (bisimulation.as_mdp(m.transitions, m.rewards) for m in (case.mdp, case.model))
    bound = bisimulation.policy_gap_bound(
        true, model, case.labels, gamma=case.gamma, latent_distances=case.distances
    )
    return bound, np.eye(case.mdp.actions)[bound.policy]


def is_the_right_side(reported, outcome):
    """The implementation reports the claim's own bound, and not merely a larger one."""
    return replace(outcome, lhs=reported, relation="==", rtol=1e-7, tol=1e-6)


@for_all(case=lipschitz_mdps(), min_share=1)
def test_lipschitz_mdps_have_lipschitz_values(case):
    return value.lipschitz_values(*case)


@for_all(case=abstractions(), min_share=1, min_useful=0.05)
def test_the_certified_bound_covers_the_gap(case):
    certificate, policy = certify(case)
    yield value.transition_error(case)
    for reported, outcome in (
        (certificate.value_bound, value.value_error(case)),
        (certificate.bound, value.value_gap(case, policy)),
        (certificate.printed_bound, value.printed_value_gap(case, policy)),
    ):
        yield outcome
        yield is_the_right_side(reported, outcome)


def test_the_certified_bound_is_attained():
    for case in (value.aliased_rewards(), value.blurred_moves()):
        outcome = value.value_gap(case, value.FIRST_ACTION)
        replace(outcome, rhs=certify(case)[0].bound).assert_tight()


@for_all(case=close_abstractions(), min_share=1, min_useful=0.5, effort=0.5)
def test_the_bound_is_useful_where_value_is_lost(case):
    """With no gap, any bound would hold."""
    policy = case.optimal_lift()
    assert case.gap(policy) > 1e-4
    return value.value_gap(case, policy)


def test_search_finds_the_fault_in_eq_4_unaided():
    def refutes(case):
        return value.gap_by_value_error(case, case.optimal_lift()).violated

    case = find(abstractions(), refutes, settings=FIRST_FOUND)
    assert not value.value_gap(case, certify(case)[1]).violated


@for_all(mdp=finite_mdps(), noise=st.lists(st.integers(-4, 4), min_size=5, max_size=5), min_share=1)
def test_greedy_policies_lose_little(mdp, noise):
    best = bisimulation.optimal_values(mdp.transitions, mdp.rewards, gamma=mdp.gamma)
    estimate = best + np.array(noise[: mdp.states]) / 4
    greedy = np.eye(mdp.actions)[action_values(mdp, estimate).argmax(axis=1)]
    return value.greedy_gap(mdp, estimate, greedy)


@for_all(case=exact_abstractions(), min_share=1, effort=0.5)
def test_an_exact_model_loses_nothing(case):
    return stability.exact_is_optimal(case, certify(case)[1])
