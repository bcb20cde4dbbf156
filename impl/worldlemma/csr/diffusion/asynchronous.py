"""The asynchronous diffusion model: a score network trained on data that is already noisy."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from worldlemma.csr import checks
from worldlemma.csr.diffusion import losses
from worldlemma.csr.diffusion.networks import MixtureScore, ScoreNetwork
from worldlemma.csr.diffusion.process import (
    Schedule,
    Score,
    guided,
    reverse_process,
    standard_normal,
    tweedie,
)

SCHEDULE = Schedule()
PAPER_DELTA = 2
"""Table 4's noise intensity."""
PAPER_MASKING = 0.5
"""The probability of hiding the condition in Eq. 5."""

_POSTERIOR_STEPS = 8


def diffusion_units(data: Tensor, noise_std: Tensor, delta: int | None) -> tuple[int, Tensor]:
    """δ, and the scale (D,) that turns every channel's noise into the level s_δ exactly.

    Unless δ is given it follows from the noise's share of the data (N, D), such that the scaled
    data has about unit variance. The result then does not depend on the data's units.
    """
    if delta is None:
        ratio = float((data.var(0, correction=0) / noise_std.square()).mean().sqrt())
        delta = SCHEDULE.delta(1 / max(ratio, 1.0))
    return delta, noise_std / SCHEDULE.std(delta)


def with_flag(condition: Tensor) -> Tensor:
    """Append the column of ones that tells a condition from the all-zero empty one."""
    return torch.cat([condition, condition.new_ones(*condition.shape[:-1], 1)], -1)


class AsynchronousDiffusion(nn.Module):
    """Learns a clean law, given a condition (B, C), from noisy rows (B, D) in their own units.

    Rows are centred and scaled in float64, so a large offset costs no precision. An all-zero
    condition is the paper's ∅.
    """

    centre: Tensor
    scale: Tensor
    step: Tensor
    level: Tensor

    def __init__(
        self, network: ScoreNetwork, *, loss: str, masking: float = 0.0, early_stop: int = 1
    ) -> None:
        super().__init__()
        self.network, self.loss_kind = network.float(), loss
        self.masking, self.early_stop = masking, early_stop
        dim = len(network.spread)
        self.register_buffer("centre", torch.zeros(dim, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(dim, dtype=torch.float64))
        self.register_buffer("step", torch.tensor(1))
        self.register_buffer("level", SCHEDULE.levels[1].float())

    @property
    def delta(self) -> int:
        """The step of the forward process at which the data stands."""
        return int(self.step)

    @property
    def noise_std(self) -> Tensor:
        """The noise (D,) in the data's units."""
        return self.scale * SCHEDULE.std(self.delta)

    def set_delta(self, delta: int) -> None:
        """Declare the noise intensity and leave the units alone, as the paper does."""
        self.step.fill_(delta)
        self.level.fill_(SCHEDULE.std(delta))

    def calibrate(self, data: Tensor, noise_std: Tensor, delta: int | None = None) -> None:
        """Fix the units and δ from float64 data (N, D) and its noise (D,)."""
        delta, scale = diffusion_units(data, noise_std, delta)
        self.set_delta(delta)
        self.centre.copy_(data.mean(0))
        self.scale.copy_(scale)
        self.network.spread.copy_(torch.maximum(data.std(0, correction=0), noise_std) / scale)
        checks.no_overflow(self.network.spread.square().cpu().numpy())

    def loss(
        self,
        noisy: Tensor,
        condition: Tensor,
        generator: torch.Generator,
        present: Tensor | None = None,
    ) -> Tensor:
        """The training loss, a mean over rows, with each condition hidden at the masking rate.

        The likelihood leaves out what is not `present` (B, D). The other losses take it as filled.
        """
        if self.masking:
            kept = torch.rand(len(condition), 1, generator=generator) >= self.masking
            condition = condition * kept.to(condition)
        scaled = self._scaled(noisy)
        if self.loss_kind == "likelihood":
            assert isinstance(self.network, MixtureScore)
            return -self.network.law(condition).log_density(scaled, self.level, present).mean()
        x_delta = scaled * float(SCHEDULE.alpha_bar[self.delta]) ** 0.5
        score, delta, stop = self._score(condition), self.delta, self.early_stop
        if self.loss_kind == "printed":
            return losses.printed_loss(
                score, x_delta, SCHEDULE, delta=delta, early_stop=stop, generator=generator
            )
        draws = self._posterior_draws(scaled, condition, generator)
        return losses.two_term_loss(
            score, x_delta, draws, SCHEDULE, delta=delta, early_stop=stop, generator=generator
        )

    def denoise(self, noisy: Tensor, condition: Tensor, guidance: float = 1.0) -> Tensor:
        """The posterior mean o + σ² ∇ log p(o), in float64: one Tweedie step from δ."""
        score = self._guided(self._scaled(noisy), self.level, condition, guidance)
        return noisy + score * self.level.square() * self.scale

    def predict(self, condition: Tensor) -> Tensor:
        """The clean mean given the condition alone: a Tweedie step from K, past all data."""
        origin = condition.new_zeros(len(condition), len(self.centre))
        level = condition.new_tensor(SCHEDULE.std(SCHEDULE.steps))
        score: Tensor = self.network(origin, level, condition)
        return self.centre + score * level.square() * self.scale

    @torch.no_grad()
    def sample(self, condition: Tensor, guidance: float, generator: torch.Generator) -> Tensor:
        """Draws from the clean law, by the reverse process from K to the early-stopping step.

        An unguided mixture that is not stopped early is drawn from exactly instead.
        """
        if isinstance(self.network, MixtureScore) and guidance == 1 and self.early_stop == 1:
            return self.centre + self.network.law(condition).sample(generator) * self.scale
        spread = self.network.spread.expand(len(condition), -1)
        kept = float(SCHEDULE.alpha_bar[-1])
        x = standard_normal(spread, generator) * (kept * spread.square() + 1 - kept).sqrt()
        clean = self._descend(self._score(condition, guidance), x, SCHEDULE.steps, generator)
        return self.centre + clean * self.scale

    @torch.no_grad()
    def _posterior_draws(
        self, scaled: Tensor, condition: Tensor, generator: torch.Generator
    ) -> Tensor:
        if isinstance(self.network, MixtureScore):
            return self.network.law(condition).sample_posterior(scaled, self.level, generator)
        x = scaled * float(SCHEDULE.alpha_bar[self.delta]) ** 0.5
        return self._descend(self._score(condition), x, self.delta, generator, _POSTERIOR_STEPS)

    def _descend(
        self,
        score: Score,
        x: Tensor,
        start: int,
        generator: torch.Generator,
        steps: int | None = None,
    ) -> Tensor:
        """The reverse process from `start` to the early-stopping step, then a Tweedie step."""
        stop = min(self.early_stop, start)
        x = reverse_process(
            score, x, SCHEDULE, start=start, stop=stop, generator=generator, steps=steps
        )
        return tweedie(x, score(x, torch.full((len(x),), stop)), float(SCHEDULE.alpha_bar[stop]))

    def _scaled(self, noisy: Tensor) -> Tensor:
        return ((noisy - self.centre) / self.scale).to(self.level.dtype)

    def _guided(self, noisy: Tensor, level: Tensor, condition: Tensor, guidance: float) -> Tensor:
        score: Tensor = self.network(noisy, level, condition)
        if guidance == 1:
            return score
        return guided(score, self.network(noisy, level, torch.zeros_like(condition)), guidance)

    def _score(self, condition: Tensor, guidance: float = 1.0) -> Score:
        """The network as a score of x_k, which is the noisy value times sqrt(ᾱ_k)."""

        def score(x: Tensor, steps: Tensor) -> Tensor:
            shrink = SCHEDULE.alpha_bar[steps].sqrt().to(x)[:, None]
            level = SCHEDULE.levels[steps].to(x)[:, None]
            return self._guided(x / shrink, level, condition, guidance) / shrink

        return score
