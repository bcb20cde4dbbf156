"""The diffusion model's precision, its rates of convergence, and agreement between devices."""

import copy

import numpy as np
import pytest
import torch

from properties.product.csr.systems import episodes, trained, two_modes
from worldlemma import CausalStateFilter, Denoiser
from worldlemma.csr import Episode, sample_windows
from worldlemma.csr.diffusion.networks import score_network, seeded_weights
from worldlemma.csr.diffusion.process import Schedule, reverse_process

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")
SCHEDULE = Schedule()


@pytest.mark.parametrize("kind", ["mixture", "mlp", "unet"])
@pytest.mark.parametrize("step", [1, 104, 500])
def test_float32_scores_agree_with_float64_on_the_cpu(kind, step, device):
    with seeded_weights(0):
        network = score_network(kind, 5, 3, hidden=32, components=4)
        inputs = 3 * torch.randn(200, 5), SCHEDULE.levels[step].float(), torch.randn(200, 3)
    exact = copy.deepcopy(network).double()(*(each.double() for each in inputs))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = network.to(device)(*(each.to(device) for each in inputs)).cpu()
    assert (found - exact).abs().max() < 1e-4 * exact.abs().max()  # some hundreds of roundings


def test_the_reverse_process_converges_at_second_order(device):
    """With the exact score of N(0, 1), which the forward process leaves alone."""

    def variance_error(steps):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(200_000, 1, generator=generator).to(device)
        options = {"start": 200, "stop": 0, "steps": steps, "generator": generator}
        return float(reverse_process(lambda x, _: -x, x, SCHEDULE, **options).var()) - 1

    # The variance is known to 0.003, and a first-order step would leave 0.02 at eight steps.
    coarse, fine = variance_error(1), variance_error(8)
    assert coarse > 0.03
    assert abs(fine) < 0.01


def test_the_excess_error_falls_about_as_one_over_n():
    clean_std, points = 0.5, np.linspace(-1, 1, 21)

    def excess(count, seed):
        noisy = np.random.default_rng(seed).normal(0, np.hypot(clean_std, 0.5), count)
        return np.mean((Denoiser(0.5).fit(noisy).denoise(points) - points / 2) ** 2)

    few, many = (np.mean([excess(count, seed) for seed in range(8)]) for count in (200, 5000))
    assert 25 / 5 < few / many < 25 * 5  # each mean of eight is known to about 40%


def test_a_large_offset_costs_no_precision(device):
    _, noisy = two_modes()
    near, far = (
        Denoiser(0.5, device=device).fit(noisy + s).denoise(noisy + s) - s for s in (0, 1e9)
    )
    np.testing.assert_allclose(far, near, atol=1e-5)


@pytest.mark.parametrize("options", [{"reward_noise_std": 0.2}, {"variant": "paper"}], ids=str)
def test_a_filter_gives_the_cpus_features_and_losses(options, device):
    reference = trained(**options)
    moved = CausalStateFilter.from_bytes(reference.to_bytes(), device=device)
    observations, actions, rewards = episodes(count=2, steps=1000)
    expected = reference.encode(observations, actions)
    state, stepped = moved.initial_state(2), []
    moved.encode(observations, actions)  # the printed variant draws noise here
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        windows = sample_windows(
            [Episode(observations[0], actions[0], rewards[0])], 4, 20, np.random.default_rng(0)
        )
        twin = CausalStateFilter.from_bytes(moved.to_bytes(), device=device)
        assert twin.update(windows) == pytest.approx(reference.update(windows), rel=1e-3)
        for t in range(1000):
            features, _, state = moved.step(state, observations[:, t], actions[:, t - 1])
            stepped.append(features)
    # Rounding must not build up along an episode.
    np.testing.assert_allclose(np.stack(stepped, 1), expected, atol=1e-4)
