"""The recurrent state-space model. State is passed in and returned."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldlemma.dreamer.architecture import Architecture, Recurrence
from worldlemma.dreamer.layers import MLP, BlockDense, Unit, dense_unit


class State(NamedTuple):
    """The model's state. Both parts share any leading axes."""

    deter: Tensor
    """(..., D): the deterministic state h."""
    stoch: Tensor
    """(..., groups * classes): the flattened one-hot state z."""

    @property
    def features(self) -> Tensor:
        """(h, z), which the heads read."""
        return torch.cat([self.deter, self.stoch], -1)


def _gated_update(gates: Tensor, deter: Tensor) -> Tensor:
    """h' = u tanh(sigmoid(r) c) + (1 - u) h, where u = sigmoid(g - 1) and gates = (r, c, g)."""
    reset, candidate, update = gates.chunk(3, -1)
    return deter + torch.sigmoid(update - 1) * (torch.tanh(reset.sigmoid() * candidate) - deter)


class _DenseCell(nn.Module):
    def __init__(self, stoch: int, actions: int, shape: Recurrence) -> None:
        super().__init__()
        self.input = dense_unit(stoch + actions, shape.hidden, shape.style)
        linear = replace(shape.style, activation="none")
        self.gates = dense_unit(shape.deter + shape.hidden, 3 * shape.deter, linear)

    def forward(self, state: State, action: Tensor) -> Tensor:
        message = self.input(torch.cat([state.stoch, action], -1))
        return _gated_update(self.gates(torch.cat([state.deter, message], -1)), state.deter)


class _BlockCell(nn.Module):
    def __init__(self, stoch: int, actions: int, shape: Recurrence) -> None:
        super().__init__()
        self.blocks = shape.blocks
        self.inputs = nn.ModuleList(
            dense_unit(size, shape.hidden, shape.style) for size in (shape.deter, stoch, actions)
        )
        self.units = nn.Sequential()
        width = shape.deter + shape.blocks * 3 * shape.hidden
        for _ in range(shape.block_layers):
            layer = BlockDense(width, shape.deter, shape.blocks, bias=shape.style.bias)
            self.units.append(Unit(layer, shape.deter, shape.style))
            width = shape.deter
        self.gates = BlockDense(width, 3 * shape.deter, shape.blocks)

    def forward(self, state: State, action: Tensor) -> Tensor:
        parts = [unit(x) for unit, x in zip(self.inputs, (*state, action), strict=True)]
        deter = state.deter.unflatten(-1, (self.blocks, -1))
        message = torch.cat(parts, -1).unsqueeze(-2).expand(*deter.shape[:-1], -1)
        gates = self.gates(self.units(torch.cat([deter, message], -1).flatten(-2)))
        return _gated_update(gates.unflatten(-1, (self.blocks, -1)), deter).flatten(-2)


class RSSM(nn.Module):
    """Dynamics over (h, z). Probabilities have shape (..., groups, classes) and include unimix."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = a = architecture
        deter, stoch = a.recurrence.deter, a.groups * a.classes
        cell = _BlockCell if a.recurrence.blocks else _DenseCell
        self.cell = cell(stoch, a.actions, a.recurrence)
        self.prior_net = MLP(deter, a.prior, stoch)
        seen = a.image_features + a.vector_features + (0 if a.absolute else deter)
        self.posterior_net = MLP(seen, a.posterior, stoch)
        self.start = nn.Parameter(torch.zeros(deter)) if a.recurrence.learned_start else None

    def initial(self, batch: int) -> State:
        """The state before an episode's first step."""
        a = self.architecture
        if self.start is None:
            zeros = next(self.parameters()).new_zeros
            return State(zeros(batch, a.recurrence.deter), zeros(batch, a.groups * a.classes))
        deter = self.start.tanh()
        likeliest = nn.functional.one_hot(self.prior(deter).argmax(-1), a.classes)
        return State(deter.expand(batch, -1), likeliest.flatten().to(deter).expand(batch, -1))

    def advance(self, state: State, action: Tensor, is_first: Tensor | None = None) -> Tensor:
        """The next h. Where `is_first` (B,) holds, the state is reset and the action zeroed."""
        if is_first is not None and bool(is_first.any()):
            first, start = is_first.bool()[:, None], self.initial(1)
            state = State(*(torch.where(first, *pair) for pair in zip(start, state, strict=True)))
            action = action.masked_fill(first, 0)
        if clip := self.architecture.recurrence.action_clip:
            action = action * (clip / action.detach().abs().clamp(min=clip))
        deter: Tensor = self.cell(state, action)
        return deter

    def prior(self, deter: Tensor) -> Tensor:
        """The probabilities of z before the observation."""
        return self._probabilities(self.prior_net(deter))

    def posterior(self, deter: Tensor, embedding: Tensor) -> Tensor:
        """The probabilities of z given the observation's embedding."""
        seen = embedding if self.architecture.absolute else torch.cat([deter, embedding], -1)
        return self._probabilities(self.posterior_net(seen))

    def _probabilities(self, logits: Tensor) -> Tensor:
        a = self.architecture
        softmax = torch.softmax(logits.unflatten(-1, (a.groups, a.classes)), -1)
        return (1 - a.unimix) * softmax + a.unimix / a.classes

    def observe(
        self,
        state: State,
        action: Tensor,
        embedding: Tensor,
        is_first: Tensor,
        generator: torch.Generator,
    ) -> tuple[State, Tensor]:
        """One filtering step: the new state and its posterior. `action` led to this frame."""
        deter = self.advance(state, action, is_first)
        posterior = self.posterior(deter, embedding)
        return State(deter, sample_one_hot(posterior, generator).flatten(-2)), posterior

    def imagine(self, state: State, action: Tensor, generator: torch.Generator) -> State:
        """One step without an observation."""
        deter = self.advance(state, action)
        return State(deter, sample_one_hot(self.prior(deter), generator).flatten(-2))


def sample_one_hot(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One-hot draws along the last axis, with straight-through gradients.

    The noise is drawn on the generator's device, so a CPU generator gives the same draws anywhere.
    """
    noise = torch.rand(probabilities.shape[:-1], generator=generator, device=generator.device)
    draws = quantile_one_hot(probabilities.detach(), noise.to(probabilities.device))
    return draws + (probabilities - probabilities.detach())


def quantile_one_hot(probabilities: Tensor, levels: Tensor) -> Tensor:
    """The class at which the cumulative probability passes each level in [0, 1), one-hot."""
    index = (probabilities.cumsum(-1)[..., :-1] <= levels[..., None]).sum(-1, keepdim=True)
    return torch.zeros_like(probabilities).scatter_(-1, index, 1.0)
