"""Learning codes whose distances follow the bisimulation metric (Eq. 12).

Shape letters: B transitions, A candidate actions, K atoms, Z the length of a code.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldlemma.csr.diffusion.losses import bisimulation_loss, bisimulation_target
from worldlemma.csr.diffusion.networks import perceptron

_ATOMS = 3
_LOSERS_SHARE = 0.005  # of the transition loss, so that no atom is left behind for good
_CHANCES_WEIGHT = 0.5
_DISCRETE_ACTIONS = 8
_CONTINUOUS_ACTIONS = 3
_PARTNERS = 4


class MetricLearner(nn.Module):
    """An embedding of the memory, and a model of the next step's code as a few weighted atoms.

    A Gaussian model would be simpler, but it sees only the gap between two laws' moments, and
    misorders states whose transitions branch.

    Codes are learned for c_R = 1 - c_T and rewards of unit variance, which keeps them near unit
    size. The metric is linear in both, so the caller rescales.
    """

    def __init__(
        self, memory_dim: int, action_dim: int, hidden: int, causal_dim: int, c_t: float
    ) -> None:
        super().__init__()
        self.c_t = c_t
        self.embed = perceptron(memory_dim, hidden, causal_dim, gain=0.1)
        outputs = _ATOMS * (1 + causal_dim)
        self.transition = perceptron(memory_dim + action_dim, hidden, outputs, gain=0.1)

    def next_code(self, situations: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (·, K) and places (·, K, Z) of the next code, given the memory and an action."""
        atoms = self.transition(situations).unflatten(-1, (_ATOMS, -1))
        return atoms[..., 0], atoms[..., 1:]

    def losses(
        self, memory: Tensor, actions: Tensor, next_memory: Tensor, reward_model: nn.Module
    ) -> dict[str, Tensor]:
        """The transition loss (Eq. 10a) and the pairwise loss, on B transitions in random order.

        The atom nearest to the next code moves towards it and gains weight. Both targets are
        detached: otherwise shrinking the codes would lower both losses.
        """
        with torch.no_grad():
            following = self.embed(next_memory)
        logits, places = self.next_code(torch.cat([memory, actions], -1))
        errors = (places - following[:, None]).square().sum(-1)
        least, nearest = errors.min(-1)
        transition = least.mean() + _LOSERS_SHARE * errors.mean()
        transition = transition + _CHANCES_WEIGHT * functional.cross_entropy(logits, nearest)

        rows = torch.arange(len(memory), device=memory.device).repeat(_PARTNERS)
        shifts = torch.arange(1, _PARTNERS + 1, device=memory.device)
        partners = (rows + shifts.repeat_interleave(len(memory))) % len(memory)
        target = self._target(memory, _candidates(actions), rows, partners, reward_model)
        codes = self.embed(memory)
        return {
            "transition": transition,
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
        logits, places = self.next_code(situations)
        chances = logits.softmax(-1)
        costs = torch.linalg.vector_norm(places[:, left, :, None] - places[:, right, None], dim=-1)
        moves = greedy_transport(chances[:, left], chances[:, right], costs)
        gaps = rewards[:, left] - rewards[:, right]
        return bisimulation_target(gaps, moves, c_r=1 - self.c_t, c_t=self.c_t)


def greedy_transport(supply: Tensor, demand: Tensor, costs: Tensor) -> Tensor:
    """The cost of moving masses (·, K) to masses (·, K) along the cheapest routes (·, K, K) first.

    It is never below W_1, and equals it when the laws are equal or either is a single point.
    """
    supply, demand, atoms = supply.clone(), demand.clone(), supply.shape[-1]
    prices, routes = costs.flatten(-2).sort(-1)
    sources, sinks = (routes // atoms).split(1, -1), (routes % atoms).split(1, -1)
    moved = []
    for source, sink in zip(sources, sinks, strict=True):
        moved.append(torch.minimum(supply.gather(-1, source), demand.gather(-1, sink)))
        supply.scatter_add_(-1, source, -moved[-1])
        demand.scatter_add_(-1, sink, -moved[-1])
    return (torch.cat(moved, -1) * prices).sum(-1)


def _candidates(actions: Tensor) -> Tensor:
    """The actions to maximise over: all that occur if they are few, and otherwise a sample."""
    distinct = list(dict.fromkeys(map(tuple, actions.tolist())))
    if len(distinct) > _DISCRETE_ACTIONS:
        return actions[:_CONTINUOUS_ACTIONS]
    return actions.new_tensor(distinct)
