"""Benchmarks of the diffusion model and the filter. Run with --benchmark."""

import time

import numpy as np
import pytest
import torch

from numerics.verdicts import assert_filters_nearly_optimally, driven_system
from worldlemma import CausalStateFilter, Denoiser
from worldlemma.csr import Episode, sample_windows
from worldlemma_spec.contracts.denoiser import SLACK
from worldlemma_spec.csr import diffusion
from worldlemma_spec.laws import Gaussian, GaussianMixture

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")


def best_time(work, rounds):
    """The least wall time of `work`, which returns arrays and so has waited for the device."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def fitted_filter(device):
    clean, observations, actions = driven_system(count=60, steps=50, seed=0)
    data = observations, actions, clean[..., 0] + actions[..., 0]
    return CausalStateFilter(2, 1, noise_std=0.3, device=device).fit(*data, updates=2), data


def test_one_filter_step_against_the_same_step_in_torch(benchmark, device):
    model, (observations, actions, _) = fitted_filter(device)
    state, arrays = model.initial_state(), (observations[:1, 0], actions[:1, 0])

    @torch.no_grad()
    def in_torch():
        return model.advance(state, *(torch.tensor(x, device=device) for x in arrays))[0].cpu()

    step = benchmark.pedantic(model.step, (state, *arrays), rounds=500, warmup_rounds=10)
    np.testing.assert_allclose(step.features, in_torch(), atol=1e-5)
    assert_filters_nearly_optimally(model)
    if benchmark.stats:
        ratio = best_time(in_torch, 500) / benchmark.stats["min"]
        benchmark.extra_info["speed_over_torch"] = ratio
        assert ratio > (2 if device == "cpu" else 0.5)


def test_one_filter_update(benchmark, device):
    model, data = fitted_filter(device)
    replay = [Episode(*parts) for parts in zip(*data, strict=True)]
    windows = sample_windows(replay, 16, 40, np.random.default_rng(0))
    before = model.update(windows)
    assert (
        benchmark.pedantic(model.update, (windows,), rounds=20)["observation"]
        < before["observation"]
    )
    assert_filters_nearly_optimally(model)


@pytest.mark.parametrize("score", ["mixture", "mlp", "unet"])
def test_one_tweedie_step_against_a_reverse_chain(benchmark, score, device):
    """The free-form scores get one Gaussian, which they learn in a hundred updates."""
    modes = [Gaussian([side, side], 0.04 * np.eye(2)) for side in (-1, 1)]
    law = GaussianMixture(*modes) if score == "mixture" else Gaussian([1, -2], 0.25 * np.eye(2))
    clean = law.sample(2000, random := np.random.default_rng(0))
    noisy = random.normal(clean, 0.5)
    denoiser = Denoiser(0.5, score=score, updates=100, early_stop=2, device=device).fit(noisy)
    denoised = benchmark.pedantic(denoiser.denoise, (noisy[:256],), rounds=20, warmup_rounds=2)
    best = law.posterior_mean(noisy[:256], 0.5)
    diffusion.near_least_risk(denoised, best, clean[:256], slack=SLACK).assert_holds()
    if benchmark.stats:
        ratio = best_time(lambda: denoiser.sample(256), 1) / benchmark.stats["min"]
        benchmark.extra_info["speed_over_chain"] = ratio
        assert ratio > 100  # the chain takes 499 evaluations
