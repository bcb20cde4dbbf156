"""The value-gap bounds hold for the project's metric, and its certificates are those bounds."""

import numpy as np
import pytest
from hypothesis import strategies as st

from properties.mathematics.theorems.solver import (
    as_mdp,
    far_sighted,
    metric,
    operator,
    orders,
    reward_weights,
    transition_weights,
)
from worldlemma import bisimulation
from worldlemma_spec import for_all
from worldlemma_spec.csr import models, values
from worldlemma_spec.csr.instances import C_R, absorbing
from worldlemma_spec.mdp import FiniteMDP, abstract_mdp, optimal_values
from worldlemma_spec.strategies import (
    duplicated_mdps,
    finite_mdps,
    masses,
    partitions,
    perturbed_models,
    policies,
    pseudometrics,
    state_weights,
)

mdps = finite_mdps(reward_laws=True, max_gamma=0.99)


@st.composite
def partitioned_mdps(draw):
    """Any partition of any MDP, or near-copies in their classes, where the bounds say most."""
    if draw(st.booleans()):
        mdp = draw(mdps)
        return mdp, draw(partitions(mdp.states))
    copies = draw(duplicated_mdps(max_states=5))
    return draw(perturbed_models(copies.mdp)), copies.labels


@for_all(data=st.data(), mdp=mdps, c_r=reward_weights, p=orders, effort=2)
def test_metric_bounds_the_optimal_value_gap(data, mdp, c_r, p):
    c_t = data.draw(far_sighted(mdp))
    return values.value_gap(mdp, metric(mdp, c_r=c_r, c_t=c_t, p=p), c_r=c_r, c_t=c_t)


def test_value_gap_needs_a_far_sighted_metric():
    mdp = absorbing(0, 1, gamma=0.9)
    outcome = values.value_gap(mdp, metric(mdp, c_r=C_R, c_t=0.5), c_r=C_R, c_t=0.5)
    assert outcome.unmet == ["gamma <= c_t < 1"]
    assert outcome.worst() == pytest.approx((0.5, 0.1))


@for_all(data=st.data(), mdp=mdps, c_r=reward_weights)
def test_one_backup_keeps_the_value_bound(data, mdp, c_r):
    x = data.draw(pseudometrics(mdp.states))
    v = x[0] / c_r  # the distance to one state is 1-Lipschitz, and no less
    tx = operator(mdp, x, c_r=c_r, c_t=mdp.gamma)
    return values.induction_step(mdp, v, x, tx, c_r=c_r, c_t=mdp.gamma)


@for_all(data=st.data(), mdp=mdps)
def test_policy_values_are_bounded_by_the_right_metric(data, mdp):
    weights = {"c_r": C_R, "c_t": data.draw(far_sighted(mdp))}
    policy = data.draw(policies(mdp))
    blind = np.tile(data.draw(masses(mdp.actions)), (mdp.states, 1))
    yield values.on_policy_value_gap(mdp, policy, metric(mdp, policy=policy, **weights), **weights)
    yield values.blind_policy_value_gap(mdp, blind, metric(mdp, **weights), **weights)


@for_all(data=st.data(), case=partitioned_mdps(), c_r=reward_weights)
def test_aggregation_costs_no_more_than_its_certificate(data, case, c_r):
    mdp, labels = case
    xi = data.draw(state_weights(mdp.states))
    weights = {"c_r": c_r, "c_t": data.draw(far_sighted(mdp))}
    d = metric(mdp, **weights)
    abstract = bisimulation.abstract_mdp(as_mdp(mdp), labels=labels, weights=xi)
    certificate = bisimulation.aggregation_bound(d, labels, gamma=mdp.gamma, weights=xi, **weights)

    built = FiniteMDP(abstract.transitions, abstract.rewards, mdp.gamma)
    by_diameter = values.aggregation_error(mdp, labels, xi, d, **weights)
    by_spread = values.weighted_aggregation_error(mdp, labels, xi, d, **weights)
    assert certificate.by_diameter == pytest.approx(by_diameter.rhs)
    assert certificate.by_spread == pytest.approx(by_spread.rhs)
    return values.averaged_mdp(mdp, labels, xi, built), by_diameter, by_spread


@for_all(mdp=mdps, share=st.sampled_from([0.5, 0.25, 0.75]))
def test_complete_linkage_keeps_the_bound_that_chaining_breaks(mdp, share):
    weights = {"c_r": C_R, "c_t": mdp.gamma}
    d = metric(mdp, **weights)
    labels = bisimulation.aggregate(d, share * d.max())
    outcome = values.aggregation_error(mdp, labels, np.ones(mdp.states), d, **weights)
    assert outcome.rhs <= share * d.max() / (C_R * (1 - mdp.gamma)) * (1 + 1e-12)
    return outcome


@for_all(data=st.data(), mdp=mdps, c_r=reward_weights, c_t=transition_weights, p=orders)
def test_model_errors_bound_the_error_of_the_metric(data, mdp, c_r, c_t, p):
    # Finer errors, cubed, would fall below what the reference's linear programme resolves.
    model = data.draw(perturbed_models(mdp, min_error=2**-4 if p > 1 else 2**-16))
    d, d_model = (metric(m, c_r=c_r, c_t=c_t, p=p) for m in (mdp, model))
    errors = bisimulation.model_errors(as_mdp(mdp), as_mdp(model), d, p)
    outcome = models.metric_error(mdp, model, d, d_model, c_r=c_r, c_t=c_t, p=p)
    certificate = bisimulation.metric_error_bound(errors, c_r=c_r, c_t=c_t)
    assert certificate == pytest.approx(outcome.rhs, rel=1e-6, abs=1e-9)
    return outcome


@for_all(data=st.data(), mdp=mdps, c_t=st.sampled_from([0.5, 0.9]), effort=0.5)
def test_the_printed_first_order_bound_holds(data, mdp, c_t):
    model = data.draw(perturbed_models(mdp))
    d, d_model = (metric(m, c_r=C_R, c_t=c_t) for m in (mdp, model))
    return models.first_order_metric_error(mdp, model, d, d_model, c_r=C_R, c_t=c_t)


@for_all(data=st.data(), case=partitioned_mdps(), blur=st.sampled_from([0, 2**-10, 2**-4]))
def test_learned_cells_cost_no_more_than_their_certificate(data, case, blur):
    mdp, labels = case
    model, xi = data.draw(perturbed_models(mdp)), data.draw(state_weights(mdp.states))
    weights = {"c_r": C_R, "c_t": data.draw(far_sighted(mdp))}
    d, d_model = metric(mdp, **weights), metric(model, **weights)
    d_encoder = (1 - blur) * d_model + blur * data.draw(pseudometrics(mdp.states))
    certificate = bisimulation.learned_aggregation_bound(
        as_mdp(mdp), as_mdp(model), labels, gamma=mdp.gamma, learned_distances=d_encoder, **weights
    )

    outcome = models.learned_value_gap(
        mdp, model, labels, xi, d=d, d_model=d_model, d_encoder=d_encoder, **weights
    )
    # The certificate solves both metrics to 1e-6, and adds what that could hide.
    allowance = 1e-5 / (C_R * (1 - mdp.gamma) * (1 - weights["c_t"]))
    assert outcome.rhs - outcome.tol <= certificate.bound <= outcome.rhs + allowance
    cell_values = optimal_values(abstract_mdp(model, labels, xi))[labels]
    return outcome, models.estimated_state_gap(mdp, cell_values, d, **weights)
