"""Benchmarks of the diffusion model and the filter. Run with --benchmark."""

import time

import numpy as np
import pytest
import torch

from properties.product.csr.systems import episodes, two_modes
from worldlemma import CausalStateFilter, Denoiser
from worldlemma.csr import Episode, sample_windows

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")


def best_time(work, rounds):
    """The least wall time of `work`, which returns arrays and so has waited for the device."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def test_one_filter_step_against_the_same_step_in_torch(benchmark, device):
    observations, actions, rewards = episodes()
    model = CausalStateFilter(2, 1, noise_std=0.3, device=device)
    model.fit(observations, actions, rewards, updates=2)
    state, arrays = model.initial_state(), (observations[:1, 0], actions[:1, 0])

    @torch.no_grad()
    def in_torch():
        return model.advance(state, *(torch.tensor(x, device=device) for x in arrays))[0].cpu()

    step = benchmark.pedantic(model.step, (state, *arrays), rounds=500, warmup_rounds=10)
    np.testing.assert_allclose(step.features, in_torch(), atol=1e-5)
    if benchmark.stats:
        ratio = best_time(in_torch, 500) / benchmark.stats["min"]
        benchmark.extra_info["speed_over_torch"] = ratio
        assert ratio > (2 if device == "cpu" else 0.5)


def test_one_filter_update(benchmark, device):
    data = episodes(steps=50)
    model = CausalStateFilter(2, 1, noise_std=0.3, device=device).fit(*data, updates=2)
    replay = [Episode(*parts) for parts in zip(*data, strict=True)]
    windows = sample_windows(replay, 16, 40, np.random.default_rng(0))
    before = model.update(windows)
    assert (
        benchmark.pedantic(model.update, (windows,), rounds=20)["observation"]
        < before["observation"]
    )


@pytest.mark.parametrize("score", ["mixture", "mlp", "unet"])
def test_one_tweedie_step_against_a_reverse_chain(benchmark, score, device):
    clean, noisy = two_modes(256)
    denoiser = Denoiser(0.5, score=score, updates=5, early_stop=2, device=device).fit(noisy)
    denoised = benchmark.pedantic(denoiser.denoise, (noisy,), rounds=20, warmup_rounds=2)
    assert np.mean((denoised - clean) ** 2) < np.mean((noisy - clean) ** 2)
    if benchmark.stats:
        ratio = best_time(lambda: denoiser.sample(256), 1) / benchmark.stats["min"]
        benchmark.extra_info["speed_over_chain"] = ratio
        assert ratio > 100  # the chain takes 499 evaluations
