"""Learning codes whose distances follow the bisimulation metric (Eq. 12)."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldlemma.csr.losses import bisimulation_loss, bisimulation_target, gaussian_w2
from worldlemma.csr.networks import perceptron

_DISCRETE_ACTIONS = 8
_CONTINUOUS_ACTIONS = 3
_PARTNERS = 4


class MetricLearner(nn.Module):
    """An embedding of the memory, and a Gaussian model of the next step's code.

    Codes are learned for c_R = 1 - c_T and rewards of unit variance, which keeps them near unit
    size. The metric is linear in both, so the caller rescales.
    """

    def __init__(
        self, memory_dim: int, action_dim: int, hidden: int, causal_dim: int, c_t: float
    ) -> None:
        super().__init__()
        self.c_t = c_t
        self.embed = perceptron(memory_dim, hidden, causal_dim, gain=0.1)
        self.transition = perceptron(memory_dim + action_dim, hidden, 2 * causal_dim, gain=0.1)

    def next_code(self, situations: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation of the next code, given the memory and an action."""
        mean, spread = self.transition(situations).chunk(2, -1)
        return mean, spread.abs()

    def losses(
        self, memory: Tensor, actions: Tensor, next_memory: Tensor, reward_model: nn.Module
    ) -> dict[str, Tensor]:
        """The transition loss (Eq. 10a) and the pairwise loss, on B transitions in random order.

        Both targets are detached. Otherwise shrinking the codes would lower both losses.
        """
        with torch.no_grad():
            following = self.embed(next_memory)
        mean, std = self.next_code(torch.cat([memory, actions], -1))
        # A Gaussian's mean absolute deviation is sqrt(2 / π) of its standard deviation.
        deviation = (following - mean.detach()).abs() * (torch.pi / 2) ** 0.5
        transition = (mean - following).square() + (std - deviation).square()

        rows = torch.arange(len(memory), device=memory.device).repeat(_PARTNERS)
        shifts = torch.arange(1, _PARTNERS + 1, device=memory.device)
        partners = (rows + shifts.repeat_interleave(len(memory))) % len(memory)
        target = self._target(memory, _candidates(actions), rows, partners, reward_model)
        codes = self.embed(memory)
        return {
            "transition": transition.sum(-1).mean(),
            "bisimulation": bisimulation_loss(codes[rows], codes[partners], target),
        }

    @torch.no_grad()
    def _target(
        self, memory: Tensor, actions: Tensor, left: Tensor, right: Tensor, reward_model: nn.Module
    ) -> Tensor:
        """Eq. 12 under the learned models. Both states of a pair take each of the actions."""
        everywhere = actions[:, None].expand(-1, len(memory), -1)
        situations = torch.cat([memory.expand(len(actions), -1, -1), everywhere], -1)
        rewards = reward_model(situations)[..., 0]
        mean, std = self.next_code(situations)
        moves = gaussian_w2(mean[:, left], std[:, left], mean[:, right], std[:, right])
        gaps = rewards[:, left] - rewards[:, right]
        return bisimulation_target(gaps, moves, c_r=1 - self.c_t, c_t=self.c_t)


def _candidates(actions: Tensor) -> Tensor:
    """The actions to maximise over: all that occur if they are few, and otherwise a sample."""
    distinct = functional.pad(actions, (0, 1)).unique(dim=0)[:, :-1]  # unique needs a column
    return distinct if len(distinct) <= _DISCRETE_ACTIONS else actions[:_CONTINUOUS_ACTIONS]
