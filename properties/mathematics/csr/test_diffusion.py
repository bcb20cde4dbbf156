"""The schedule, the closed-form mixture and the masking of conditions."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from worldlemma import InputError
from worldlemma.csr.diffusion.asynchronous import AsynchronousDiffusion
from worldlemma.csr.diffusion.losses import bisimulation_loss
from worldlemma.csr.diffusion.mixture import Mixture
from worldlemma.csr.diffusion.networks import MixtureScore
from worldlemma.csr.diffusion.process import Schedule
from worldlemma.csr.filter.metric import greedy_transport
from worldlemma_spec.transport import wasserstein


def test_schedule_matches_the_golden_case():
    cases = json.loads((Path(__file__).parents[2] / "golden/csr.json").read_text())["cases"]
    case = next(case for case in cases if case["kind"] == "schedule")
    inputs, expected, schedule = case["inputs"], case["expected"], Schedule()
    assert [schedule.delta(std) for std in inputs["noise_std"]] == expected["delta_nearest"]
    levels = [schedule.std(step) for step in inputs["steps"]]
    np.testing.assert_allclose(levels, expected["std_at_steps"], rtol=0, atol=case["atol"])


@pytest.mark.parametrize("noise_std", [0, -1, float("nan"), float("inf")])
def test_schedule_refuses_a_level_that_no_sensor_has(noise_std):
    with pytest.raises(InputError, match="positive"):
        Schedule().delta(noise_std)


def random_mixture(seed, components, dim, rows):
    """A `Mixture` repeated over rows, and its clean covariances written out in full."""
    generator = torch.Generator().manual_seed(seed)
    logits, means, roots, factors, axes = (
        torch.randn(components, *shape, generator=generator, dtype=torch.float64)
        for shape in ((), (dim,), (dim,), (dim,), (dim, dim))
    )
    axes = torch.linalg.qr(axes).Q
    covariances = (
        axes @ (torch.diag_embed(roots**2) + factors[..., None] * factors[:, None]) @ axes.mT
    )
    parts = (part.expand(rows, *part.shape) for part in (logits, means, roots**2, factors))
    return Mixture(*parts, axes), covariances


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 4), st.floats(0.01, 12))
def test_mixture_agrees_with_dense_gaussians(seed, components, dim, level):
    mixture, covariances = random_mixture(seed, components, dim, rows=5)
    noisy_law = MixtureSameFamily(
        Categorical(logits=mixture.logits[0]),
        MultivariateNormal(mixture.means[0], covariances + level**2 * torch.eye(dim).double()),
    )
    points = torch.linspace(-3, 3, 5 * dim).double().view(5, dim).requires_grad_()
    expected, level = noisy_law.log_prob(points), torch.tensor(level, dtype=torch.float64)
    torch.testing.assert_close(mixture.log_density(points, level), expected)
    gradient = torch.autograd.grad(expected.sum(), points)[0]
    torch.testing.assert_close(mixture.score(points, level), gradient)


def test_posterior_draws_of_noisy_samples_follow_the_clean_law():
    mixture, covariances = random_mixture(0, components=2, dim=2, rows=40_000)
    generator, level = torch.Generator().manual_seed(0), torch.tensor(1.5).double()
    clean = mixture.sample(generator)
    noisy = clean + level * torch.randn(clean.shape, generator=generator)
    weights, means = mixture.logits[0].softmax(0), mixture.means[0]
    moment = (weights[:, None, None] * (covariances + means[..., None] * means[:, None])).sum(0)
    for draws in (clean, mixture.sample_posterior(noisy, level, generator)):
        # A second moment of 40,000 draws is known to about 0.8% of the largest.
        assert (draws.T @ draws / len(draws) - moment).abs().max() < 0.04 * moment.max()


def test_training_hides_the_condition_at_the_masking_rate():
    network = MixtureScore(1, 1, hidden=4, components=1, rotated=False)
    seen = []
    network.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model = AsynchronousDiffusion(network, loss="likelihood", masking=0.3)
    model.loss(torch.zeros(4000, 1), torch.ones(4000, 1), torch.Generator().manual_seed(0))
    assert float((seen[0] == 0).float().mean()) == pytest.approx(0.3, abs=0.03)  # four sigma


def test_no_gradient_reaches_the_bisimulation_target():
    codes, target = torch.eye(2, requires_grad=True), torch.ones(2, requires_grad=True)
    bisimulation_loss(codes, codes.flip(0), target).backward()
    assert target.grad is None
    assert codes.grad.abs().sum() > 0


@given(st.integers(0, 999))
def test_greedy_transport_bounds_w1_and_is_exact_in_the_plain_cases(seed):
    generator = np.random.default_rng(seed)
    supply, demand = generator.dirichlet(np.ones(3), 2)
    here, there = generator.standard_normal((2, 3))
    costs = np.abs(here[:, None] - there)

    def greedy(*arrays):
        return float(greedy_transport(*map(torch.tensor, arrays)))

    assert greedy(supply, demand, costs) >= wasserstein(supply, demand, costs) - 1e-9
    assert greedy(np.eye(3)[1], demand, costs) == pytest.approx(costs[1] @ demand)
    assert greedy(supply, supply[::-1].copy(), np.abs(here[:, None] - here[::-1])) == 0
