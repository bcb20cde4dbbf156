"""Distortion, the condition-number trade-off, and the auditor's measurements of both."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import worldlemma_spec as spec
from properties.mathematics.theorems.auditor import audit_around, golden
from worldlemma import audit_encoder
from worldlemma_spec import for_all, strategies
from worldlemma_spec.actions import LinearAction
from worldlemma_spec.audit import geometry, probes
from worldlemma_spec.encoders import Network
from worldlemma_spec.transport import euclidean_distances


def audit_matrix(matrix, device, *, count=16, **options):
    inputs = np.random.default_rng(0).standard_normal((count, matrix.shape[1]))
    return audit_encoder(Network.linear(matrix), torch.tensor(inputs, device=device), **options)


@for_all(action=strategies.linear_actions(), min_share=1, effort=0.3)
def test_the_measured_condition_number_pays_for_equivariance(action, device):
    measured = audit_matrix(action.encoder, device)
    yield geometry.condition_trade_off(action, condition=measured.condition)
    yield geometry.reciprocal_trade_off(action, condition=measured.condition)
    yield probes.condition_on_the_data(action.encoder, np.eye(len(action.g)), measured.condition)
    yield probes.probes_are_a_lower_bound(action.encoder, measured.kappa)
    states = np.random.default_rng(1).standard_normal((8, len(action.g)))
    upper, lower = measured.sigma_max, measured.sigma_max / measured.condition
    yield geometry.bi_lipschitz(states, states @ action.encoder.T, lower=lower, upper=upper)


@for_all(
    action=strategies.linear_actions() | strategies.permutation_actions(), min_share=1, effort=2
)
def test_the_trade_off_holds_for_linear_and_crooked_encoders(action):
    return geometry.condition_trade_off(action), geometry.reciprocal_trade_off(action)


@pytest.mark.parametrize("stretch", [1.5, 4, 100])
def test_the_measured_condition_number_attains_the_bound_and_the_probes_do_not(stretch, device):
    action = geometry.elliptic_turn(stretch)
    measured = audit_matrix(action.encoder, device)
    geometry.condition_trade_off(action, condition=measured.condition).assert_tight()
    assert geometry.condition_trade_off(action, condition=measured.kappa).violated


def test_the_trade_off_needs_both_hypotheses():
    stretch = np.diag([3.0, 1.0])
    assert geometry.condition_trade_off(LinearAction(np.eye(2), stretch, np.eye(2))).vacuous
    blind = LinearAction(np.array([[0.0, 1.0]]), stretch, np.eye(1))
    assert geometry.condition_trade_off(blind).unmet == ["L′ > 0"]


@golden("prop1")
def test_golden_trade_off(inputs, expected):
    action = LinearAction(np.array(inputs["phi"]), np.array(inputs["g"]), np.array(expected["rho"]))
    measured = audit_matrix(action.encoder, "cpu")
    outcome = geometry.condition_trade_off(action, condition=measured.condition)
    assert not outcome.unmet
    assert not outcome.violated
    assert {
        "L": measured.sigma_max,
        "L_lower": action.lower,
        "condition": outcome.rhs,
        "D_S": action.state_expansion,
        "D_Z": action.latent_expansion,
        "lower_bound": outcome.lhs,
    } == pytest.approx({key: x for key, x in expected.items() if key != "rho"}, rel=1e-9)


@for_all(action=strategies.permutation_actions(), upper=st.sampled_from([0, 0.5, 2]), min_share=1)
def test_an_offset_costs_little_on_separated_points(action, upper):
    excess = euclidean_distances(action.latents) - upper * euclidean_distances(action.states)
    return geometry.offset_on_separated_points(
        action.states, action.latents, upper=upper, offset=excess.max()
    )


def test_the_auditors_probes_miss_a_collapse_that_its_condition_number_sees(device):
    jacobian = np.diag([1e-3] + [1.0] * 63)
    directions = np.eye(64)[:, :4]
    inputs = np.random.default_rng(0).standard_normal((16, 4)) @ directions.T
    measured = audit_encoder(Network.linear(jacobian), torch.tensor(inputs, device=device))
    assert probes.probes_are_conservative(jacobian, measured.kappa).violated
    probes.condition_on_the_data(jacobian, directions, measured.condition).assert_holds()


@for_all(rank=st.integers(32, 128), decay=st.sampled_from([1.0, 0.99]), effort=0.2)
def test_the_probes_measure_how_many_directions_are_in_use(rank, decay, device):
    jacobian = np.diag(decay ** np.arange(128))[:rank]
    measured = audit_matrix(jacobian, device, count=64, protocol="paper")
    yield probes.probes_track_participation(jacobian, measured.kappa)
    yield probes.probes_give_the_stable_rank(jacobian, measured.stable_rank, probes=32 * 128)


def test_scaled_isometries_attain_the_probe_bound(device):
    measured = audit_matrix(3 * np.eye(4), device)
    probes.probes_are_a_lower_bound(3 * np.eye(4), measured.kappa).assert_tight()


def test_the_auditor_meets_the_lipschitz_contract(device):
    def estimator(encoder, point):
        return audit_around(encoder, point, device).sigma_max

    spec.check(estimator, contract="lipschitz", cases=8).assert_passed()
