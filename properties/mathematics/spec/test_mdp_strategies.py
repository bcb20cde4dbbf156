"""The strategies for MDPs and laws reach the awkward cases, and shrink to the smallest."""

import random

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from worldlemma_spec import strategies
from worldlemma_spec.csr.reference import bisimilar
from worldlemma_spec.mdp import FiniteMDP, optimal_values


def search(strategy, condition, *, shrink):
    phases = [Phase.generate, Phase.shrink] if shrink else [Phase.generate]
    options = settings(database=None, max_examples=300, phases=phases)
    return find(strategy, condition, settings=options, random=random.Random(0))


def branching(mdp):
    return (mdp.transitions > 0).sum(axis=-1).max()


def test_an_mdp_shrinks_to_two_states_one_action_and_one_reward():
    mdp = search(strategies.finite_mdps(), lambda m: np.ptp(optimal_values(m)) > 0, shrink=True)
    assert (mdp.states, mdp.actions, branching(mdp)) == (2, 1, 1)
    assert np.count_nonzero(mdp.rewards) == 1


def test_a_law_shrinks_to_one_point():
    law = search(strategies.discrete_laws(), lambda law: law.second_moment > 3, shrink=True)
    assert law.points.tolist() == [[2]]


AWKWARD = {
    "largest": (strategies.finite_mdps(), lambda m: (m.states, m.actions) == (5, 3)),
    "branching": (strategies.garnet_mdps(), lambda m: branching(m) == 4),
    "slow": (strategies.finite_mdps(max_gamma=0.99), lambda m: m.gamma == 0.99),
    "reward laws": (strategies.finite_mdps(reward_laws=True), lambda m: m.reward_probs is not None),
    "rounded masses": (strategies.masses(4, dyadic=False), lambda a: (a * 2**20 % 1).any()),
    "zero mass": (strategies.discrete_laws(), lambda law: not law.masses.all()),
    "far point": (strategies.discrete_laws(heavy_tails=True), lambda law: law.points.max() > 1000),
    "rotated and singular": (
        strategies.gaussians(dimension=2, singular=True),
        lambda g: np.linalg.matrix_rank(g.covariance) == 1 and g.covariance.all(),
    ),
    "copies that move differently": (
        strategies.duplicated_mdps(),
        lambda c: (c.mdp.transitions[-1] != c.mdp.transitions[c.labels[-1]]).any(),
    ),
}


@pytest.mark.parametrize(("strategy", "condition"), AWKWARD.values(), ids=AWKWARD)
def test_awkward_cases_are_generated(strategy, condition):
    assert condition(search(strategy, condition, shrink=False))


@given(strategies.duplicated_mdps(strategies.garnet_mdps() | strategies.reward_law_mdps()))
def test_copies_are_bisimilar_and_worth_the_same(case):
    assert bisimilar(case.mdp)[case.labels[:, None] == case.labels].all()
    assert optimal_values(case.mdp) == pytest.approx(optimal_values(case.original)[case.labels])


@given(strategies.deterministic_mdps(), strategies.sparse_reward_mdps())
def test_kinds_are_what_they_say(deterministic, sparse):
    assert branching(deterministic) == 1
    assert np.count_nonzero(sparse.rewards) == 1


@given(st.data(), strategies.finite_mdps(max_states=4, max_gamma=0.6, reward_laws=True))
def test_limits_are_kept_and_a_printed_mdp_can_be_pasted(data, mdp):
    model = data.draw(strategies.perturbed_models(mdp))
    assert model.states <= 4
    assert model.gamma <= 0.6
    assert 0 <= model.rewards.min() <= model.rewards.max() <= 1
    assert np.abs(model.transitions - mdp.transitions).max() <= 0.5
    pasted = eval(repr(model), {"FiniteMDP": FiniteMDP})
    assert np.array_equal(pasted.transitions, model.transitions)
    assert np.array_equal(pasted.rewards, model.rewards)
