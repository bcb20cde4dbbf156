"""Each figure of audit_encoder, against a value derived independently."""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import worldlemma as wl
from properties.mathematics.theorems import auditor
from properties.product.audit.encoders import gaussian, images, linear, small_cnn
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.encoder import NAMES
from worldlemma.audit.measures.encoder.transforms import rotate

GOLDEN = json.loads((Path(__file__).parents[2] / "golden" / "audit.json").read_text())["cases"]


@pytest.mark.parametrize("case", [c for c in GOLDEN if c["kind"] == "tc"], ids=lambda c: c["id"])
def test_total_correlation_matches_the_golden_values(case):
    z, given = case["inputs"]["Z"], case["inputs"]
    found = {
        "tc_paper": auditor.paper_total_correlation(z, ridge=given["eps"]),
        "tc_gauss": auditor.gaussian_total_correlation(z),
        "tc_shrunk": auditor.gaussian_total_correlation(z, shrinkage=given["shrink"]),
        "tc_debiased": auditor.debiased_total_correlation(z),
    }
    for name, value in found.items():
        expected = case["expected"][name]
        if expected is None:
            assert value is None, name
        else:
            assert value == pytest.approx(float(expected), rel=1e-9, abs=1e-12), name


@pytest.mark.parametrize("shape", [(700, 300), (300, 700)])
def test_printed_tc_is_the_formula_on_either_side_of_square(shape):
    z = (gaussian(*shape) * gaussian(shape[1], seed=1) + 5).numpy()
    covariance = np.cov(z.astype(np.float64).T)
    ridged = covariance + 1e-3 * np.eye(shape[1])
    expected = np.log(covariance.diagonal()).sum() - np.linalg.slogdet(ridged)[1]
    assert auditor.paper_total_correlation(z) == pytest.approx(expected, rel=1e-9)


def test_a_singular_float32_covariance_gives_no_finite_figure_in_nats():
    z = gaussian(32, 64)
    assert auditor.gaussian_total_correlation(z) == math.inf
    assert auditor.debiased_total_correlation(z) is None
    shrunk = auditor.gaussian_total_correlation(z, shrinkage=0.05)
    # Shrinkage is a ridge on the joint term and on the marginal ones, which stay at log 1.
    ridged = 0.95 * np.corrcoef(z.double().T) + 0.05 * np.eye(64)
    assert shrunk == pytest.approx(-np.linalg.slogdet(ridged)[1] / 2, rel=1e-10)  # past float32
    with_a_constant = torch.cat([z, torch.full((32, 1), 0.1)], dim=1)
    m = wl.audit_encoder(lambda x: x, with_a_constant)
    assert (m.tc, m.tc_debiased) == (-math.inf, None)
    assert (
        "32 distinct latents cannot give a correlation matrix of 64" in m.unmeasured["tc_debiased"]
    )
    assert auditor.gaussian_total_correlation(with_a_constant, shrinkage=0.05) == pytest.approx(
        shrunk
    )


def test_every_figure_is_catalogued_and_has_an_interval_or_a_reason():
    m = dataclasses.asdict(wl.audit_encoder(small_cnn(), images(512)))
    assert m["intervals"].keys() == set(NAMES) <= METRICS.keys()
    for name, (low, high) in m["intervals"].items():
        assert low <= m[name] <= high, name


def test_spectrum_of_a_linear_map():
    singular = torch.tensor([9.0, 4, 3, 2, 1, 0.5])
    left, right = (torch.linalg.qr(gaussian(n, 6, seed=n)).Q for n in (10, 6))
    m = wl.audit_encoder(linear(left * singular @ right.T), gaussian(200, 6))
    assert m.sigma_max == pytest.approx(9, rel=1e-4)
    assert m.condition == pytest.approx(18, rel=1e-3)
    assert m.stable_rank == pytest.approx(float(singular.square().sum()) / 81, rel=0.05)
    assert 1 < m.kappa < 18  # a lower bound on the condition number
    assert m.lee is None
    assert "transforms" in m.unmeasured["lee"]


def test_probes_that_drown_in_rounding_error_are_named_and_spoil_no_corrected_figure():
    m = wl.audit_encoder(lambda x: 1 + 3e-5 * x, gaussian(100, 4))
    assert "rounding error" in m.notes[0]
    assert m.sigma_max == pytest.approx(3e-5)
    assert m.stable_rank == pytest.approx(4, rel=0.15)  # 192 draws of χ² with three degrees


def test_lanczos_finds_a_direction_that_the_probes_miss():
    gains = torch.ones(3 * 32 * 32)
    gains[77] = 1.1
    m = wl.audit_encoder(lambda x: x.flatten(1)[:, :200] * gains[:200], images(12, size=32))
    assert m.sigma_max == pytest.approx(1.1, rel=1e-3)
    assert m.probe_max < 0.5


def test_sigma_max_of_a_network_is_that_of_its_dense_jacobians():
    encoder, x = small_cnn(), images(6)
    dense = [torch.autograd.functional.jacobian(encoder, row[None]).reshape(36, -1) for row in x]
    expected = torch.linalg.matrix_norm(torch.stack(dense), ord=2).mean()
    assert wl.audit_encoder(encoder, x).sigma_max == pytest.approx(float(expected), rel=2e-3)


def test_condition_sees_a_collapsed_principal_direction_and_kappa_does_not():
    x = gaussian(300, 400)
    x[:, 0] *= 300
    gains = torch.ones(400)
    gains[0] = 1e-3
    m = wl.audit_encoder(lambda x: x * gains, x.double())
    assert m.condition > 100
    assert m.kappa < 1.05


def test_lee_matches_scipys_resampling_on_a_wide_image():
    x = images(5, size=(10, 16)).double()
    weights = gaussian(7, 480, dtype=torch.float64)

    def warp(matrix, offset=(0, 0)):
        centre = (np.array([10, 16]) - 1) / 2
        shift = centre - matrix @ centre + offset
        planes = [
            ndimage.affine_transform(plane, matrix, shift, order=1, mode="grid-constant")
            for plane in x.flatten(0, 1).numpy()
        ]
        return np.reshape(planes, (5, -1)) @ weights.numpy().T

    def speed(ahead, behind, epsilon):
        return np.linalg.norm(ahead - behind, axis=1).mean() / (2 * epsilon)

    angle, one = math.radians(5), np.eye(2)
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    rotation = speed(warp(turn), warp(turn.T), angle)
    translation = np.mean([speed(warp(one, axis), warp(one, -axis), 1) for axis in one])
    scale = speed(warp(one / 1.05), warp(one / 0.95), 0.05)

    m = wl.audit_encoder(linear(weights), x, protocol="paper")
    assert (m.lee_rotation, m.lee_translation, m.lee_scale) == pytest.approx(
        (rotation, translation, scale)
    )
    assert m.lee == pytest.approx((rotation + translation + scale) / 3)


def turn_plane(x, angle):
    cos, sin = math.cos(angle), math.sin(angle)
    return x @ torch.tensor([[cos, sin], [-sin, cos]]).to(x)


def test_an_equivariant_encoder_has_no_residual_though_its_lee_is_large():
    x, turns = gaussian(200, 2, dtype=torch.float64), {"rotation": (turn_plane, 0.05)}
    exact = wl.audit_encoder(linear(gaussian(5, 2)), x, transforms=turns)
    bent = wl.audit_encoder(lambda x: x + torch.sin(3 * x), x, transforms=turns)
    assert exact.equivariance_residual < 1e-6
    assert exact.lee > 1
    assert bent.equivariance_residual > 0.5


def test_an_invariant_encoder_has_a_speed_of_zero_and_no_residual():
    turns = {"rotation": (turn_plane, 0.05)}
    m = wl.audit_encoder(lambda x: x.norm(dim=1), gaussian(50, 2), transforms=turns)
    assert m.equivariance_speed < 1e-5
    assert m.equivariance_residual is None
    assert "invariant" in m.unmeasured["equivariance_residual"]


def test_a_region_hides_the_inventory_from_the_corrected_figures_only():
    m = wl.audit_encoder(lambda x: x[..., 9:, :], images(), region=(9, 12))
    assert m.equivariance_speed == 0
    assert m.lee > 0


def test_aliasing_separates_a_smooth_filter_from_a_subsampled_one():
    x = gaussian(30, 1, 32, 32)
    bump = torch.exp(-((torch.arange(32) - 15.5) ** 2) / 50)
    waves = torch.stack([bump * torch.cos(k * torch.arange(32) / 10) for k in range(3)])
    smooth = wl.audit_encoder(lambda x: waves @ x @ waves.T, x)
    subsampled = wl.audit_encoder(lambda x: x[..., 4:-4:4, 4:-4:4], x)
    assert smooth.aliasing < 0.4
    assert subsampled.aliasing == pytest.approx(math.sqrt(6 / 2), rel=0.1)  # white noise


def test_dormant_and_duplicated_units_are_counted():
    m = wl.audit_encoder(
        lambda x: torch.cat([x, -3 * x[:, :2], 1e-4 * x[:, :4]], 1), gaussian(500, 10)
    )
    assert m.dormant == pytest.approx(4 / 16)
    assert m.duplicated == pytest.approx(4 / 12)
    assert m.tc_debiased == math.inf


@pytest.mark.parametrize("rank", [1, 3, 8])
def test_effective_rank_counts_equal_directions(rank):
    embed = torch.linalg.qr(gaussian(20, rank)).Q
    m = wl.audit_encoder(linear(embed), gaussian(256, rank, seed=1))
    assert m.effective_rank == pytest.approx(rank, rel=0.02)
    assert m.spread == pytest.approx(math.sqrt(rank), rel=0.1)


def test_with_more_units_than_samples_there_is_a_score_and_no_figure_in_nats():
    x = gaussian(512, 2)
    free = wl.audit_encoder(lambda x: x, gaussian(512, 520))
    tied = wl.audit_encoder(lambda x: torch.sin(x @ gaussian(2, 520, seed=1)), x)
    assert free.tc_debiased is None
    assert "dependence score" in free.unmeasured["tc_debiased"]
    assert free.intervals["tc_score"][0] < 0 < free.intervals["tc_score"][1]
    assert tied.intervals["tc_score"][0] > 0


def test_the_score_is_not_fooled_by_consecutive_frames():
    walks = gaussian(2000, 32).numpy()
    for t in range(1, len(walks)):
        walks[t] += 0.95 * walks[t - 1]
    m = wl.audit_encoder(lambda x: x, walks)
    assert m.tc_debiased > 1  # the units are independent, and the truth is 0
    assert m.intervals["tc_debiased"][0] <= 0
    assert abs(m.tc_score) < 0.1 * m.tc_null


def test_a_constant_encoder_gets_the_papers_best_kappa_and_reasons_for_the_rest():
    m = wl.audit_encoder(lambda x: 0 * x.flatten(1)[:, :5] + 1, images())
    assert (m.kappa, m.tc, m.lee, m.sigma_max, m.dormant) == (0, -math.inf, 0, 0, 1)
    missing = {name for name, value in dataclasses.asdict(m).items() if value is None}
    assert missing == m.unmeasured.keys() >= {"condition", "effective_rank", "tc_debiased"}


def test_rotating_there_and_back_keeps_the_centre():
    x = images(2, size=33)
    back = rotate(rotate(x, 0.3), -0.3)
    assert torch.allclose(back[..., 12:21, 12:21], x[..., 12:21, 12:21], atol=0.02)
