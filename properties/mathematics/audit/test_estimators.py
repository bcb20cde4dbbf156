"""Each of the encoder's estimators against an exact value, which a slip in it would miss."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import worldlemma as wl
from properties.product.audit.encoders import gaussian, images, linear, seeded
from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder import dependence
from worldlemma.audit.measures.encoder.graphs import WholeGraph
from worldlemma.audit.measures.encoder.scatter import Scatter
from worldlemma.audit.measures.inputs import Repeats

DOUBLE = torch.float64


def orthogonal_units(count, deviations):
    """Centred, uncorrelated columns with exactly those standard deviations."""
    z = gaussian(count, len(deviations), dtype=DOUBLE)
    scales = torch.tensor(deviations, dtype=DOUBLE) * math.sqrt(count - 1)
    return torch.linalg.qr(z - z.mean(0)).Q * scales


def test_gains_are_averaged_arithmetically_and_condition_numbers_geometrically(device):
    x = gaussian(32, 3, dtype=DOUBLE)
    gains = x.exp()  # the Jacobian of exp is diagonal
    largest, smallest = gains.amax(1), gains.amin(1)
    m = wl.audit_encoder(torch.exp, x, device=device)
    assert m.sigma_max == pytest.approx(largest.mean())
    assert m.condition == pytest.approx(stats.gmean(largest / smallest))
    assert m.stable_rank == pytest.approx((gains.square().sum(1) / largest**2).mean())


def test_kappa_is_the_mean_of_ratios_and_not_the_ratio_of_means():
    """In one dimension the probes are ±1, and at a kink they find the slope on either side."""
    x = torch.tensor([[0.0], [0.0], [1.0], [-1.0]], dtype=DOUBLE)
    m = wl.audit_encoder(lambda x: torch.where(x > 0, 6 * x, 2 * x), x, "paper")
    assert m.kappa == pytest.approx((3 + 3 + 1 + 1) / 4)
    assert (m.probe_max, m.probe_min) == pytest.approx(((6 + 6 + 6 + 2) / 4, (2 + 2 + 6 + 2) / 4))


def test_spread_and_rank_follow_the_singular_values(device):
    z = orthogonal_units(128, [4, 2, 2]) + torch.tensor([3.0, 0, 4])
    m = wl.audit_encoder(lambda x: x, z, device=device)
    assert m.spread == pytest.approx(math.sqrt(24))
    assert m.relative_spread == pytest.approx(math.sqrt(24 / (24 + 25)))
    assert m.effective_rank == pytest.approx(2**1.5)  # the entropy of (½, ¼, ¼) is 1.5 bits


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_relative_spread_has_no_scale_and_shows_a_collapse_from_few_inputs(scale):
    z = orthogonal_units(8, [7e-9])
    m = wl.audit_encoder(lambda x: scale * (1 + x), z)
    assert m.relative_spread == pytest.approx(7e-9, rel=1e-6, abs=0)


def test_the_limits_for_dormant_and_copied_units_are_the_stated_ones():
    # The mean deviation is 1, so the limit is 0.025.
    quiet = wl.audit_encoder(lambda x: x, orthogonal_units(64, [0.024, 0.026, 1.95, 2]))
    assert quiet.dormant == 1 / 4
    z = orthogonal_units(64, [1] * 6)
    pairs = [(0, 0.99991), (2, -0.99989)]
    near = [r * z[:, [i]] + math.sqrt(1 - r**2) * z[:, [i + 1]] for i, r in pairs]
    copied = wl.audit_encoder(lambda x: x, torch.cat([z[:, [0, 2, 4, 5]], *near], dim=1))
    assert copied.duplicated == 2 / 6


def test_aliasing_and_speed_of_a_wave():
    """A shift by one pixel turns each Fourier coefficient by its frequency ω."""
    x, omega = torch.zeros(4, 1, 8, 8, dtype=DOUBLE), 0.7
    x[:, 0, 3, 4] = amplitudes = torch.tensor([1.0, 2, 3, 4], dtype=DOUBLE)
    phases = omega * (torch.arange(8, dtype=DOUBLE)[:, None] + torch.arange(8)).flatten()
    encoder = linear(torch.stack([phases.cos(), phases.sin()]))
    m = wl.audit_encoder(encoder, x)
    assert m.aliasing == pytest.approx(math.tan(omega / 2))  # (2 − 2 cos ω) / (2 sin ω)
    assert m.lee_translation == pytest.approx(math.sin(omega) * amplitudes.mean())

    transforms = {"one": (lambda x, t: x + t * x, 0.1), "three": (lambda x, t: x + 3 * t * x, 0.1)}
    m = wl.audit_encoder(encoder, x, transforms=transforms)
    assert m.lee == pytest.approx(2 * amplitudes.mean())
    assert m.equivariance_speed == pytest.approx((5 * amplitudes.square().mean()).sqrt())


@pytest.mark.parametrize(
    ("samples", "distinct", "units", "ridge"),
    [
        (60, 40, 6, 0.0),
        (60, 40, 6, 0.1),
        (60, 9, 20, 0.1),
        (12, 12, 20, 0.1),
        (1100, 1100, 1030, 0.1),
    ],
)
def test_determinants_and_their_changes_without_a_block(samples, distinct, units, ridge, device):
    z = gaussian(distinct, units)[torch.arange(samples) % distinct]
    blocks = torch.tensor([[0, 1, 9], [3, 4, 5]])  # 0 and 9 may be the same latent
    scatter = Scatter(z.to(device))
    found = scatter.log_det(torch.full_like(scatter.variances, ridge), blocks)

    standard = stats.zscore(z.double().numpy()) / math.sqrt(samples)
    whole, *without = (
        np.linalg.slogdet(rows.T @ rows + ridge * np.eye(units))[1]
        for rows in (standard, *(np.delete(standard, block, axis=0) for block in blocks.numpy()))
    )
    tolerance = 1e-5 if units > 1024 else 1e-9  # a wide matrix with a ridge is factored in float32
    assert found.value == pytest.approx(whole, rel=tolerance)
    assert found.changes.tolist() == pytest.approx(np.array(without) - whole, rel=tolerance)


def test_the_score_of_copies_is_the_most_that_the_shrinkage_allows(device):
    """R is all ones, with one eigenvalue of d, however the rows are halved."""
    z = gaussian(2000, 1, dtype=DOUBLE).expand(-1, 8).to(device)
    found = dependence.measure_dependence(Scatter(z), np.random.default_rng(0))
    most = -(math.log(0.95 * 8 + 0.05) + 7 * math.log(0.05)) / 2 / 8
    assert found["tc_score"].value + found["tc_null"].value == pytest.approx(most)
    # Independent units on B rows have a TC of about d (d − 1) / 4B, here of 0.95 R.
    assert found["tc_null"].value == pytest.approx(0.95**2 * 7 / 4000, rel=0.3)


@given(st.lists(st.tuples(st.sampled_from([1e9, 0.0]), st.integers(0, 3)), min_size=1, max_size=12))
def test_equal_rows_are_grouped_even_beside_entries_that_swamp_the_difference(rows):
    found = Repeats.of(torch.tensor(rows))
    assert found.kept[found.groups].tolist() == [rows.index(row) for row in rows]
    assert found.counts.tolist() == [rows.count(rows[first]) for first in found.kept]


def test_the_shortcuts_through_layers_give_autograds_products():
    def build():
        norm = nn.LayerNorm([3, 3])
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        first, second = nn.Conv2d(3, 6, 4, 4, groups=3), nn.Conv2d(6, 2, 3, padding="same")
        return nn.Sequential(first, norm, nn.SiLU(), second, nn.Tanh()).double()

    network, x = seeded(build), images(2).double().requires_grad_()
    u, v = gaussian(2, 2, 3, 3, dtype=DOUBLE).requires_grad_(), gaussian(*x.shape, dtype=DOUBLE)

    def products(z):
        (pulled,) = torch.autograd.grad(z, x, u, create_graph=True)
        return z, pulled, torch.autograd.grad(pulled, u, v)[0]

    with WholeGraph():
        z = network(x)
    torch.testing.assert_close(products(z), products(network(x)))


def test_intervals_are_the_textbook_ones():
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 9))
    student = tuple(stats.ttest_1samp(a, 0).confidence_interval())
    assert estimate.mean(a).interval == pytest.approx(student)
    left_out = [np.delete(a, i).mean() for i in range(9)]
    assert estimate.jackknife(a.mean(), left_out, 9).interval == pytest.approx(student)
    exact = stats.binomtest(3, 20).proportion_ci()
    assert estimate.proportion(3, 20).interval == pytest.approx(tuple(exact))
    quotient, gradient = estimate.ratio(a, b), np.array([1, -a.mean() / b.mean()]) / b.mean()
    reach = stats.t.ppf(0.975, 8) * math.sqrt(gradient @ np.cov(a, b) @ gradient / 9)
    assert quotient.interval == pytest.approx(a.mean() / b.mean() + np.array([-reach, reach]))
