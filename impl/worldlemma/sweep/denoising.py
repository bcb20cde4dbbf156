"""One trial of the filter's denoising error, on episodes of random actions."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from worldlemma._core.progress import Progress
from worldlemma._core.settings import settings
from worldlemma.csr import CausalStateFilter
from worldlemma.csr.filter.settings import Delta
from worldlemma.envs import Rollout, random_rollouts


@settings
class DenoiseSettings:
    """A `[[denoise]]` job. None leaves a choice to `CausalStateFilter`."""

    task: str = ""
    noise: PositiveFloat = 0.1
    seed: NonNegativeInt = 0
    steps: PositiveInt = 10_000
    """Of noisy experience to fit on."""
    test_steps: PositiveInt = 5000
    updates: PositiveInt | None = None
    variant: Literal["corrected", "paper"] = "corrected"
    delta: Delta | None = None
    """The diffusion step that the filter takes the noise for. None tells it the true noise, or
    as printed is 2."""
    score: Literal["mixture", "mlp", "unet"] | None = None


def measure_denoising(
    settings: DenoiseSettings, device: str | None, progress: Progress
) -> dict[str, float]:
    """Mean squared errors against the clean observations of held-out episodes.

    "raw" leaves the noise in. "shrinkage" is the fair floor: it pulls each coordinate towards
    its mean, by the share of its variance that is noise. Neither it nor the filter sees a clean
    value.
    """
    seen = _collect(settings, settings.steps, stream=0)
    unseen = _collect(settings, settings.test_steps, stream=1)
    model = CausalStateFilter(
        seen[0].observations.shape[1],
        seen[0].actions.shape[1],
        noise_std=None if settings.variant == "paper" else settings.noise,
        seed=settings.seed,
        device=device,
        variant=settings.variant,
        delta=settings.delta,
        score=settings.score,
    )
    model.fit(
        [episode.observations for episode in seen],
        [episode.actions for episode in seen],
        [episode.rewards for episode in seen],
        updates=settings.updates,
        progress=progress,
    )
    noisy = [episode.observations for episode in unseen]
    training = np.concatenate([episode.observations for episode in seen], dtype=np.float64)
    mean, kept = training.mean(axis=0), np.maximum(1 - settings.noise**2 / training.var(axis=0), 0)
    estimates = {
        "raw": noisy,
        "shrinkage": [mean + kept * (episode - mean) for episode in noisy],
        "filter": model.denoise(noisy, [episode.actions for episode in unseen]),
    }
    clean = np.concatenate([episode.clean_observations for episode in unseen], dtype=np.float64)
    return {name: float(np.mean((np.concatenate(x) - clean) ** 2)) for name, x in estimates.items()}


def _collect(settings: DenoiseSettings, steps: int, stream: int) -> list[Rollout]:
    """Whole episodes, of at least `steps` steps in all."""
    seeds = np.random.default_rng([settings.seed, stream])
    episodes: list[Rollout] = []
    while (gathered := sum(len(episode.rewards) for episode in episodes)) < steps:
        count = math.ceil((steps - gathered) * len(episodes) / gathered) if episodes else 2
        seed = int(seeds.integers(2**32))
        episodes += random_rollouts(settings.task, episodes=count, noise=settings.noise, seed=seed)
    return episodes
