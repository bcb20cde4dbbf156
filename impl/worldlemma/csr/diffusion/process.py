"""The forward and reverse processes of CSR-ADM (Eq. 2-4), one function to an equation.

Step k holds x_k = sqrt(ᾱ_k) x + sqrt(1 - ᾱ_k) ε. So x_k / sqrt(ᾱ_k) is the clean value plus
noise of standard deviation s_k = sqrt((1 - ᾱ_k) / ᾱ_k), the step's *level*, and a sensor reading
o = x + σ ε enters the process as x_δ = sqrt(ᾱ_δ) o at the step δ whose level is σ.

Shape letters: B batch, D channels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from worldlemma._core.errors import InputError

Score = Callable[[Tensor, Tensor], Tensor]
"""Estimates ∇ log p_k(x), shape (B, D), from x (B, D) and the steps k (B,)."""


@dataclass(frozen=True)
class Schedule:
    """K variances β_k, evenly spaced. The paper gives K = 500; the ends are DDPM's."""

    steps: int = 500
    beta_start: float = 1e-4
    beta_end: float = 0.02

    def __post_init__(self) -> None:
        if self.steps < 2 or not 0 < self.beta_start <= self.beta_end < 1:
            raise InputError(f"{self} needs steps >= 2 and 0 < beta_start <= beta_end < 1.")

    @cached_property
    def alpha_bar(self) -> Tensor:
        """ᾱ_k = Π_{j<=k} (1 - β_j) for k = 0..K, in float64."""
        betas = torch.linspace(self.beta_start, self.beta_end, self.steps, dtype=torch.float64)
        return torch.cat([betas.new_ones(1), torch.cumprod(1 - betas, 0)])

    @cached_property
    def levels(self) -> Tensor:
        """s_k for k = 0..K, in float64."""
        return ((1 - self.alpha_bar) / self.alpha_bar).sqrt()

    def std(self, step: int) -> float:
        """The sensor noise that `step` forward steps amount to."""
        return float(self.levels[step])

    def delta(self, noise_std: float) -> int:
        """The step, from 1 to K, whose level is nearest to `noise_std`.

        >>> [Schedule().delta(std) for std in (0.1, 0.5, 1, 2)]
        [20, 104, 184, 282]
        """
        if not 0 < noise_std < float("inf"):
            raise InputError(f"noise_std is {noise_std}. It must be positive and finite.")
        return 1 + int((self.levels[1:] - noise_std).abs().argmin())


def standard_normal(like: Tensor, generator: torch.Generator) -> Tensor:
    """Noise shaped like `like`. Drawn where the generator lives, so devices share a stream."""
    noise = torch.randn(like.shape, generator=generator, dtype=like.dtype, device=generator.device)
    return noise.to(like.device)


def forward_process(x: Tensor, alpha_bar: Tensor | float, noise: Tensor) -> Tensor:
    """Eq. 2: x_k = sqrt(ᾱ) x + sqrt(1 - ᾱ) ε. From step j, pass ᾱ = ᾱ_k / ᾱ_j."""
    return x * alpha_bar**0.5 + noise * (1 - alpha_bar) ** 0.5


def printed_clean_estimate(x_delta: Tensor, alpha_bar: Tensor | float, noise: Tensor) -> Tensor:
    """Eq. 3 as printed: (x_δ - sqrt(1 - ᾱ_δ) ε) / sqrt(ᾱ_δ).

    ε is fresh, not the noise that x_δ carries, so this doubles the squared error. See `tweedie`.
    """
    return (x_delta - noise * (1 - alpha_bar) ** 0.5) / alpha_bar**0.5


def tweedie(x: Tensor, score: Tensor, alpha_bar: Tensor | float) -> Tensor:
    """The posterior mean E[x_0 | x_k] = (x_k + (1 - ᾱ_k) ∇ log p_k(x_k)) / sqrt(ᾱ_k)."""
    return (x + score * (1 - alpha_bar)) / alpha_bar**0.5


def guided(conditional: Tensor, unconditional: Tensor, weight: float) -> Tensor:
    """Classifier-free guidance: weight 0 ignores the condition, 1 obeys it, more exaggerates it."""
    return unconditional + weight * (conditional - unconditional)


def reverse_step(x: Tensor, score: Tensor, beta: Tensor | float, noise: Tensor) -> Tensor:
    """One step of Eq. 4: x_{k-1} = (x_k + β_k ∇ log p_k + sqrt(β_k) ε) / sqrt(1 - β_k)."""
    return (x + score * beta + noise * beta**0.5) / (1 - beta) ** 0.5


def reverse_process(
    score: Score,
    x: Tensor,
    schedule: Schedule,
    *,
    start: int,
    stop: int,
    generator: torch.Generator,
    steps: int | None = None,
) -> Tensor:
    """Run Eq. 4 from x (B, D) at step `start` down to the early-stopping step `stop`.

    `steps` caps the number of score evaluations, by striding. Each score is taken after half of
    the step's noise has been added. For a Gaussian this gives the step's variance to second order
    in β at no extra cost, which keeps long strides accurate.
    """
    count = start - stop if steps is None else min(steps, start - stop)
    visited = torch.linspace(start, stop, count + 1).round().long().tolist()
    for k, following in pairwise(visited):
        beta = float(1 - schedule.alpha_bar[k] / schedule.alpha_bar[following])
        noise = standard_normal(x, generator)
        halfway = x + noise * (beta**0.5 / 2)
        x = reverse_step(x, score(halfway, torch.full((len(x),), k)), beta, noise)
    return x
