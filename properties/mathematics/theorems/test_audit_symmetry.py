"""The Grönwall bound, and the auditor's measurements of equivariance."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, find, settings
from hypothesis import strategies as st

import worldlemma_spec as spec
from properties.mathematics.theorems.auditor import golden
from worldlemma import audit_encoder
from worldlemma_spec import for_all, strategies
from worldlemma_spec.actions import Field
from worldlemma_spec.audit import equivariance, gronwall

starts = st.integers(-24, 20).map(lambda twentieths: twentieths / 20)
lengths = st.sampled_from([1.0, 0.1, 0.02, 2.0])
rates = st.floats(-8, 8) | st.sampled_from([1e-12, -1e-9, 1e-300])


@for_all(rate=rates, length=st.floats(0, 3), residual=st.floats(0, 10), min_share=1, effort=2)
def test_the_closed_form_is_the_integral(rate, length, residual):
    return gronwall.gronwall_solution(rate, length, residual)


@for_all(symmetry=strategies.symmetries(), start=starts, length=lengths, min_share=1)
def test_the_drift_is_the_accumulated_residual(symmetry, start, length):
    return gronwall.drift_is_accumulated_residual(symmetry, start, length)


@for_all(symmetry=strategies.symmetries(), start=starts, length=lengths, min_share=1, effort=2)
def test_the_worst_residual_bounds_the_defect(symmetry, start, length):
    yield gronwall.defect_by_worst_residual(symmetry, start, length)
    yield gronwall.defect_by_log_norm(symmetry, start, length)


@for_all(symmetry=strategies.symmetries(linear=False), start=starts, length=lengths, min_share=1)
def test_the_bounds_hold_for_fields_that_are_not_linear(symmetry, start, length):
    field = symmetry.field
    yield gronwall.field_is_lipschitz(
        field, symmetry.encoder(np.arange(-2, 2.0)), l_z=field.lipschitz
    )
    yield gronwall.defect_by_worst_residual(symmetry, start, length)
    yield gronwall.defect_by_log_norm(symmetry, start, length)


@for_all(symmetry=strategies.symmetries(isometric=True), start=starts, length=lengths, min_share=1)
def test_isometric_actions_drift_linearly(symmetry, start, length):
    return gronwall.isometric_defect(symmetry, start, length)


@for_all(symmetry=strategies.symmetries(periodic=True), length=lengths, min_share=1)
def test_the_mean_residual_bounds_the_mean_defect(symmetry, length):
    return gronwall.mean_defect(symmetry, length)


@pytest.mark.parametrize("rate", [-2, 1e-9, 0.7, 3])
def test_the_bound_is_attained(rate):
    for symmetry in (gronwall.exponential(rate), gronwall.spiral(rate)):
        gronwall.defect_by_log_norm(symmetry, 0, 1.5).assert_tight()


def test_search_finds_the_fault_in_lemma_a4_unaided():
    def refutes(path):
        return gronwall.defect_by_mean_residual(*path, mu=np.linspace(-2, 3, 4001)).violated

    first_found = settings(max_examples=3000, phases=[Phase.generate], derandomize=True)
    path = find(st.tuples(strategies.symmetries(), starts, lengths), refutes, settings=first_found)
    gronwall.defect_by_worst_residual(*path).assert_holds()


@golden("gronwall")
def test_golden_bound(inputs, expected):
    result = gronwall.accumulated(inputs["rate"], inputs["length"], inputs["lee_sup"])
    assert result == pytest.approx(expected["bound"], rel=1e-9)


@golden("gronwall_matrix")
def test_golden_rates(inputs, expected):
    field, path = Field(np.array(inputs["A"], float)), (inputs["length"], inputs["lee_sup"])
    assert {
        "L_Z": field.lipschitz,
        "log_norm": field.log_norm,
        "bound_paper": gronwall.accumulated(field.lipschitz, *path),
        "bound_log_norm": gronwall.accumulated(field.log_norm, *path),
    } == pytest.approx(expected, rel=1e-9, abs=1e-12)


@for_all(
    frequency=st.integers(1, 40),
    radius=st.sampled_from([1.0, 0.01, 100.0]),
    epsilon=st.sampled_from([equivariance.FIVE_DEGREES, 0.05, 1.0]),
    effort=0.2,
)
def test_the_printed_lee_is_a_speed(frequency, radius, epsilon, device):
    def encoder(s):
        return radius * torch.cat([torch.cos(frequency * s), torch.sin(frequency * s)], dim=1)

    angles = torch.linspace(0, 1, 8, dtype=torch.float64, device=device)[:, None]
    measured = audit_encoder(encoder, angles, transforms={"turn": (lambda s, t: s + t, epsilon)})
    return equivariance.printed_lee_is_a_speed(frequency, radius, epsilon, measured.lee)


@for_all(
    field=strategies.fields(2),
    mixing=strategies.injective_matrices(2, 2),
    wobble=st.sampled_from([0.0, 0.1, 1.0]),
    effort=0.3,
)
def test_the_fitted_residual_is_what_no_affine_action_explains(field, mixing, wobble, device):
    states = np.random.default_rng(0).uniform(-1, 1, (128, 2))
    latents = (states + wobble * np.sin(3 * states)) @ mixing.T
    derivatives = (1 + 3 * wobble * np.cos(3 * states)) * field(states) @ mixing.T
    # Each input carries its own derivative, along which the transform moves it.
    rows = torch.tensor(np.hstack([latents, derivatives]), device=device)
    flow = (lambda x, t: x + t * x.roll(2, dims=1), 0.1)
    ratio = audit_encoder(lambda x: x[:, :2], rows, transforms={"flow": flow}).equivariance_residual
    return equivariance.fitted_residual(latents, derivatives, np.nan if ratio is None else ratio)


def test_the_auditor_meets_the_equivariance_contract_once_told_the_latent_action(device):
    """The printed LEE of exp(−tA) φ(exp(tX) x), with t as one more input, is Definition 2.3."""

    def measure(encoder, inputs, generator, latent_generator):
        x, a = (torch.tensor(matrix, device=device) for matrix in (generator, latent_generator))

        def undone(rows):
            flows = torch.matrix_exp(-rows[:, -1, None, None] * a)
            return (flows @ encoder(rows[:, :-1])[..., None])[..., 0]

        def move(rows, t):
            return torch.cat([rows[:, :-1] @ torch.matrix_exp(t * x).T, rows[:, -1:] + t], dim=1)

        rows = torch.tensor(np.pad(inputs, ((0, 0), (0, 1))), device=device)
        return audit_encoder(undone, rows, "paper", transforms={"flow": (move, 1e-4)}).lee

    spec.check(measure, contract="equivariance", cases=6).assert_passed()
