"""The losses of CSR-ADM (Eq. 5 and 10), as printed and corrected.

The diffusion losses take noisy data x_δ of shape (B, D) and return a mean over rows. Masking the
condition is the business of the `score` that they are given.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from worldlemma.csr.diffusion.process import (
    Schedule,
    Score,
    forward_process,
    printed_clean_estimate,
    standard_normal,
)


def printed_loss(
    score: Score,
    x_delta: Tensor,
    schedule: Schedule,
    *,
    delta: int,
    early_stop: int = 1,
    generator: torch.Generator,
) -> Tensor:
    """Eq. 5 as printed. The clean score does not minimise it.

    The first term starts from Eq. 3's estimate, which is noisier than the data. The second
    noises x_δ as though it stood at step 0. Steps are uniform and the errors unweighted.
    """
    noise = standard_normal(x_delta, generator)
    estimate = printed_clean_estimate(x_delta, float(schedule.alpha_bar[delta]), noise)
    total = x_delta.new_zeros(())
    for start, first in ((estimate, early_stop), (x_delta, delta)):
        steps = _draw_steps(len(start), first, schedule.steps, generator)
        error, variance = _kernel_error(score, start, 0, steps, schedule, generator)
        total = total + (error / variance).mean()
    return total


def ambient_loss(
    score: Score, x_delta: Tensor, schedule: Schedule, *, delta: int, generator: torch.Generator
) -> Tensor:
    """Eq. 5's second term with the kernel of Eq. 2. The clean score minimises it for k > δ.

        E |sqrt(1 - a) φ(sqrt(a) x_δ + sqrt(1 - a) ε, k) + ε|²,    a = ᾱ_k / ᾱ_δ

    Steps near δ, where the denoiser works, are drawn most often.
    """
    steps = _draw_steps(len(x_delta), delta + 1, schedule.steps, generator, skew=2)
    return _kernel_error(score, x_delta, delta, steps, schedule, generator)[0].mean()


def two_term_loss(
    score: Score,
    x_delta: Tensor,
    clean_draws: Tensor,
    schedule: Schedule,
    *,
    delta: int,
    early_stop: int = 1,
    generator: torch.Generator,
) -> Tensor:
    """Eq. 5 corrected: `ambient_loss` above δ, and ordinary score matching from k_0 to δ.

    `clean_draws` (B, D) are draws, not means, from the model's posterior given x_δ. If the model
    is right they follow the clean law, so the clean score is a fixed point of training.
    """
    steps = _draw_steps(len(x_delta), min(early_stop, delta), delta, generator)
    below, _ = _kernel_error(score, clean_draws.detach(), 0, steps, schedule, generator)
    return below.mean() + ambient_loss(score, x_delta, schedule, delta=delta, generator=generator)


def _draw_steps(
    count: int, first: int, last: int, generator: torch.Generator, *, skew: float = 1
) -> Tensor:
    """Steps from `first` to `last` inclusive; uniform at skew 1, nearer `first` above that."""
    share = torch.rand(count, generator=generator, device=generator.device).cpu() ** skew
    return (first + share * (last - first + 1)).long().clamp(max=last)


def _kernel_error(
    score: Score,
    start: Tensor,
    origin: int,
    steps: Tensor,
    schedule: Schedule,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """v |φ(x_k, k) - ∇ log p(x_k | start)|² and the kernel's variance v, each of shape (B,).

    `start` stands at step `origin`. Averaging over ε and -ε cancels most of the gradient's noise.
    """
    kept = (schedule.alpha_bar[steps] / schedule.alpha_bar[origin]).to(start)[:, None]
    noise = standard_normal(start, generator)
    errors = [
        ((1 - kept).sqrt() * score(forward_process(start, kept, signed), steps) + signed).square()
        for signed in (noise, -noise)
    ]
    return (errors[0] + errors[1]).sum(-1) / 2, 1 - kept[:, 0]


def gaussian_w2(mean1: Tensor, std1: Tensor, mean2: Tensor, std2: Tensor) -> Tensor:
    """W_2 between diagonal Gaussians, sqrt(|Δmean|² + |Δstd|²), over the last axis.

    Eq. 19 subtracts the variances instead, which is not a Wasserstein distance.
    """
    return ((mean1 - mean2).square() + (std1 - std2).square()).sum(-1).sqrt()


def bisimulation_target(
    reward_gaps: Tensor, transition_gaps: Tensor, *, c_r: float, c_t: float
) -> Tensor:
    """Eq. 12's operator, max_a [c_R |Δr| + c_T W(P, P')], from gaps of shape (A, B)."""
    return (c_r * reward_gaps.abs() + c_t * transition_gaps).amax(0)


def bisimulation_loss(left: Tensor, right: Tensor, target: Tensor) -> Tensor:
    """Mean of (|left - right| - target)² over B pairs of codes; no gradient reaches the target.

    Eq. 10 has no term that compares two states, so a constant encoder minimises it.
    """
    return functional.mse_loss(torch.linalg.vector_norm(left - right, dim=-1), target.detach())
