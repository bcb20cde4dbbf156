"""Gaussian mixtures, whose score and posterior are closed forms at every noise level.

Shape letters: B batch, M components, D channels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from worldlemma.csr.diffusion.process import standard_normal


@dataclass(frozen=True)
class Mixture:
    """A clean law for each row: Σ_m w_m N(μ_m, U_m (diag v_m + f_m f_mᵀ) U_mᵀ).

    The axes U are orthogonal, so noise of level s only adds s² to v. The factor f lets the
    direction of greatest doubt turn with the condition. `level` has shape (B, 1) or ().
    """

    logits: Tensor
    """(B, M)"""
    means: Tensor
    """(B, M, D)"""
    variances: Tensor
    """(B, M, D)"""
    factors: Tensor
    """(B, M, D)"""
    axes: Tensor | None = None
    """(M, D, D), one axis to a column. None for the coordinate axes."""

    def log_density(self, noisy: Tensor, level: Tensor, present: Tensor | None = None) -> Tensor:
        """log p(noisy), shape (B,), under this law plus noise of standard deviation `level`.

        On the coordinate axes, the channels that are not `present` (B, D) are integrated out.
        """
        joint, _ = self._weigh(noisy[:, None] - self.means, level, present)
        count = noisy.shape[-1] if present is None else present.sum(-1)
        constant = count * math.log(2 * math.pi) / 2
        return joint.logsumexp(-1) - self.logits.logsumexp(-1) - constant

    def score(self, noisy: Tensor, level: Tensor) -> Tensor:
        """The gradient of `log_density`: Σ_m ρ_m (Σ_m + s² I)⁻¹ (μ_m - noisy)."""
        joint, solved = self._weigh(noisy[:, None] - self.means, level)
        return -(joint.softmax(-1)[..., None] * self._from_axes(solved)).sum(1)

    def sample(self, generator: torch.Generator) -> Tensor:
        """One draw (B, D) from each row's clean law."""
        return _choose(self._draw_components(generator), self.logits, generator)

    def sample_posterior(self, noisy: Tensor, level: Tensor, generator: torch.Generator) -> Tensor:
        """One draw (B, D) from p(clean | noisy), by correcting a prior draw (Matheron's rule)."""
        joint, _ = self._weigh(noisy[:, None] - self.means, level)
        renoised = noisy - level * standard_normal(noisy, generator)
        _, solved = self._weigh(renoised[:, None] - self._draw_components(generator), level)
        draws = renoised[:, None] - level[..., None].square() * self._from_axes(solved)
        return _choose(draws, joint, generator)

    def _weigh(
        self, offsets: Tensor, level: Tensor, present: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Unnormalised log-responsibilities, and (Σ + s² I)⁻¹ offsets along the axes."""
        if self.axes is not None:
            offsets = torch.einsum("bmd,mde->bme", offsets, self.axes)
        total = self.variances + level[..., None].square()
        factors, log_total = self.factors, total.log()
        if present is not None:
            assert self.axes is None
            offsets, factors, log_total = (
                x * present[:, None] for x in (offsets, factors, log_total)
            )
        scaled = factors / total
        stretch = 1 + (scaled * factors).sum(-1, keepdim=True)
        solved = offsets / total - scaled * ((scaled * offsets).sum(-1, keepdim=True) / stretch)
        energy = (offsets * solved + log_total).sum(-1) + stretch[..., 0].log()
        return self.logits - energy / 2, solved

    def _from_axes(self, values: Tensor) -> Tensor:
        return values if self.axes is None else torch.einsum("bme,mde->bmd", values, self.axes)

    def _draw_components(self, generator: torch.Generator) -> Tensor:
        spread = self.variances.sqrt() * standard_normal(self.means, generator)
        along = self.factors * standard_normal(self.logits, generator)[..., None]
        return self.means + self._from_axes(spread + along)


def _choose(candidates: Tensor, logits: Tensor, generator: torch.Generator) -> Tensor:
    """Pick one of each row's candidates (B, M, D) with probability softmax(logits)."""
    chances = logits.softmax(-1).to(generator.device)
    picks = torch.multinomial(chances, 1, generator=generator).to(candidates.device)
    return candidates.take_along_dim(picks[..., None], dim=1)[:, 0]
