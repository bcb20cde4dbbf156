"""The project's solver satisfies the claims about the bisimulation metric and its contraction."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from properties.mathematics.theorems import solver
from properties.mathematics.theorems.solver import (
    metric,
    operator,
    orders,
    reward_weights,
    transition_weights,
)
from worldlemma.bisimulation import solve_bisimulation
from worldlemma.csr.diffusion.losses import bisimulation_target
from worldlemma_spec import for_all
from worldlemma_spec.catalogue import claims_in
from worldlemma_spec.csr import bisimulation, contraction, models, values, wasserstein
from worldlemma_spec.csr.instances import C_R, C_T, absorbing
from worldlemma_spec.csr.reference import law_gaps, reward_gaps
from worldlemma_spec.strategies import (
    duplicated_mdps,
    finite_mdps,
    perturbed_models,
    pseudometrics,
    reward_law_mdps,
)

mdps = finite_mdps(reward_laws=True)


@for_all(mdp=mdps, c_r=reward_weights, c_t=transition_weights, p=orders)
def test_metric_is_a_bounded_pseudometric_and_a_fixed_point(mdp, c_r, c_t, p):
    d = metric(mdp, c_r=c_r, c_t=c_t, p=p)
    yield bisimulation.fixed_point(mdp, d, c_r=c_r, c_t=c_t, p=p)
    yield bisimulation.pseudometric(d)
    yield bisimulation.bounded_diameter(mdp, d, c_r=c_r, c_t=c_t)
    yield bisimulation.reward_gap(mdp, operator(mdp, 0 * d, c_r=1, c_t=c_t, p=p))


@for_all(mdp=mdps, c_r=reward_weights, c_t=transition_weights, p=orders, effort=0.5)
def test_metric_is_the_unique_fixed_point(mdp, c_r, c_t, p):
    d = metric(mdp, c_r=c_r, c_t=c_t, p=p)
    return contraction.unique_metric(mdp, d, c_r=c_r, c_t=c_t, p=p)


@for_all(mdp=mdps | duplicated_mdps(reward_law_mdps()).map(lambda case: case.mdp), p=orders)
def test_distance_is_zero_exactly_between_bisimilar_states(mdp, p):
    d = metric(mdp, c_r=C_R, c_t=C_T, p=p)
    yield bisimulation.bisimilar_states_coincide(mdp, d)
    yield bisimulation.separation(mdp, d, c_r=C_R, c_t=C_T)


@for_all(mdp=mdps, c_t=transition_weights, p=orders, factor=reward_weights)
def test_metric_is_linear_in_reward_and_grows_with_order(mdp, c_t, p, factor):
    d = metric(mdp, c_r=1, c_t=c_t, p=p)
    yield bisimulation.linear_in_reward(d, metric(mdp, c_r=factor, c_t=c_t, p=p), factor=factor)
    yield bisimulation.grows_with_order(d, metric(mdp, c_r=1, c_t=c_t, p=p + 1), p=p, q=p + 1)


@for_all(data=st.data(), mdp=finite_mdps(), c_t=transition_weights, effort=0.5)
def test_a_model_with_rewards_in_range_has_a_bounded_metric(data, mdp, c_t):
    model = data.draw(perturbed_models(mdp))
    d_model = metric(model, c_r=C_R, c_t=c_t)
    return bisimulation.bounded_model_diameter(
        model, d_model, reward_range=(0, 1), c_r=C_R, c_t=c_t
    )


def test_a_model_with_rewards_out_of_range_exceeds_the_diameter():
    model = replace(absorbing(0, 1), rewards=[[0], [2]])
    d_model = metric(model, c_r=C_R, c_t=C_T)
    outcome = bisimulation.bounded_model_diameter(
        model, d_model, reward_range=(0, 1), c_r=C_R, c_t=C_T
    )
    assert outcome.unmet == ["the model's rewards are in range"]
    assert outcome.worst() == pytest.approx((1, 0.5))


@for_all(data=st.data(), mdp=mdps, c_r=reward_weights, c_t=transition_weights, p=orders)
def test_operator_contracts_and_certifies(data, mdp, c_r, c_t, p):
    x, y = (data.draw(pseudometrics(mdp.states)) for _ in "xy")
    tx, ty = (operator(mdp, guess, c_r=c_r, c_t=c_t, p=p) for guess in (x, y))
    yield contraction.one_step(mdp, x, tx, c_r=c_r, c_t=c_t, p=p)
    yield contraction.contraction(x, y, tx, ty, c_t=c_t, p=p)
    yield contraction.error_certificate(x, tx, metric(mdp, c_r=c_r, c_t=c_t, p=p), c_t=c_t)


@for_all(mdp=finite_mdps(dyadic=False), tolerance=st.sampled_from([1e-1, 1e-3]), effort=0.5)
def test_a_loose_solve_is_within_the_error_that_it_reports(mdp, tolerance):
    found = solve_bisimulation(solver.as_mdp(mdp), c_r=C_R, c_t=C_T, tolerance=tolerance)
    return contraction.unique_metric(
        mdp, found.distances, c_r=C_R, c_t=C_T, error=found.error_bound
    )


@for_all(data=st.data(), mdp=finite_mdps(), c_t=transition_weights, effort=0.5)
def test_the_encoder_is_regressed_on_one_step_of_the_operator(data, mdp, c_t):
    x = data.draw(pseudometrics(mdp.states))
    gaps = reward_gaps(mdp), law_gaps(mdp.transitions, x)
    by_action = [torch.tensor(gap.reshape(-1, mdp.actions).T) for gap in gaps]
    target = np.reshape(bisimulation_target(*by_action, c_r=C_R, c_t=c_t).numpy(), x.shape)
    return contraction.one_step(mdp, x, target, c_r=C_R, c_t=c_t)


REAL = {
    "reference_metric": metric,
    "reference_operator": operator,
    "law_distance": solver.law_distance,
}
INSTANCES = [
    pytest.param(chapter, evidence, id=f"{claim.name}-{evidence.name}")
    for chapter in (wasserstein, bisimulation, contraction, values, models)
    for claim in claims_in(chapter)
    for evidence in claim.evidence
    if evidence.kind in ("tight", "counterexample")
]


@pytest.mark.parametrize(("chapter", "evidence"), INSTANCES)
def test_tight_instances_and_counterexamples_with_the_real_solver(chapter, evidence, monkeypatch):
    for name in REAL.keys() & vars(chapter).keys():
        monkeypatch.setattr(chapter, name, REAL[name])
    evidence.verify()
