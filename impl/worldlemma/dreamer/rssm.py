"""The recurrent state-space model. State is passed in and returned."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal

from worldlemma.dreamer.architecture import Architecture, Recurrence
from worldlemma.dreamer.layers import (
    MLP,
    BlockDense,
    Unit,
    dense_unit,
    mixed_softmax,
    normal_parameters,
)

_LOWEST_LEVEL = 2**-24  # the mirror of float32's highest. At 0 a normal's quantile is infinite.


class State(NamedTuple):
    """The model's state. Both parts share any leading axes."""

    deter: Tensor
    """(..., D): the deterministic state h."""
    stoch: Tensor
    """(..., groups * classes): the flattened stochastic state z."""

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
    """Dynamics over (h, z).

    A belief about z is a tensor: probabilities (..., groups, classes) that include unimix, or for
    a Gaussian latent (..., groups, 2), each entry's mean and standard deviation.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = a = architecture
        deter, stoch = a.recurrence.deter, a.groups * a.classes
        cell = _BlockCell if a.recurrence.blocks else _DenseCell
        self.cell = cell(stoch, a.actions, a.recurrence)
        outputs = 2 * stoch if a.gaussian else stoch
        self.prior_net = MLP(deter, a.prior, outputs)
        seen = a.image_features + a.vector_features + (0 if a.absolute else deter)
        self.posterior_net = MLP(seen, a.posterior, outputs)
        self.start = nn.Parameter(torch.zeros(deter)) if a.recurrence.learned_start else None

    def initial(self, batch: int) -> State:
        """The state before an episode's first step."""
        a = self.architecture
        if self.start is None:
            zeros = next(self.parameters()).new_zeros
            return State(zeros(batch, a.recurrence.deter), zeros(batch, a.groups * a.classes))
        deter = self.start.tanh()
        prior = self.prior(deter)
        likeliest = (
            prior[..., 0] if a.gaussian else nn.functional.one_hot(prior.argmax(-1), a.classes)
        )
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
        """The belief about z before the observation."""
        return self._belief(self.prior_net(deter))

    def posterior(self, deter: Tensor, embedding: Tensor) -> Tensor:
        """The belief about z given the observation's embedding."""
        seen = embedding if self.architecture.absolute else torch.cat([deter, embedding], -1)
        return self._belief(self.posterior_net(seen))

    def _belief(self, outputs: Tensor) -> Tensor:
        a = self.architecture
        if a.gaussian:
            return torch.stack(normal_parameters(outputs, a.gaussian), -1)
        return mixed_softmax(outputs.unflatten(-1, (a.groups, a.classes)), a.unimix)

    def mean(self, belief: Tensor) -> Tensor:
        """The expected z (..., groups * classes)."""
        return belief[..., 0] if self.architecture.gaussian else belief.flatten(-2)

    def distribution(self, belief: Tensor) -> Distribution:
        """The belief as a distribution with batch shape (..., groups). It may hold NaN."""
        if self.architecture.gaussian:
            return Normal(belief[..., 0], belief[..., 1], validate_args=False)
        return Categorical(belief, validate_args=False)

    def quantile(self, belief: Tensor, levels: Tensor) -> Tensor:
        """z at each group's level (..., groups) in [0, 1), so a draw if those are uniform."""
        if not self.architecture.gaussian:
            return _one_hot_at(belief, levels).flatten(-2)
        noise: Tensor = torch.special.ndtri(levels.clamp(min=_LOWEST_LEVEL))
        return belief[..., 0] + belief[..., 1] * noise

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
        return State(deter, self.quantile(posterior, _levels(posterior, generator))), posterior

    def imagine(self, state: State, action: Tensor, generator: torch.Generator) -> State:
        """One step without an observation."""
        deter = self.advance(state, action)
        prior = self.prior(deter)
        return State(deter, self.quantile(prior, _levels(prior, generator)))


def sample_one_hot(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One-hot draws along the last axis, with straight-through gradients."""
    return _one_hot_at(probabilities, _levels(probabilities, generator))


def _levels(belief: Tensor, generator: torch.Generator) -> Tensor:
    """Uniform noise, drawn on the generator's device: a CPU generator gives the same anywhere."""
    noise = torch.rand(belief.shape[:-1], generator=generator, device=generator.device)
    return noise.to(belief.device)


def _one_hot_at(probabilities: Tensor, levels: Tensor) -> Tensor:
    """The class at which the cumulative probability passes each level in [0, 1), one-hot."""
    fixed = probabilities.detach()
    index = (fixed.cumsum(-1)[..., :-1] <= levels[..., None]).sum(-1, keepdim=True)
    return torch.zeros_like(fixed).scatter_(-1, index, 1.0) + (probabilities - fixed)
