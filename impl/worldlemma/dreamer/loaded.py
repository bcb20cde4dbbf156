"""A trained DreamerV3 agent, as a checkpoint of any trainer loads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import Architecture, RewardCoding, Stack
from worldlemma.dreamer.layers import MLP
from worldlemma.dreamer.model import WorldModel, expectation
from worldlemma.dreamer.policy import Action, Choice, action_distribution, output_sizes
from worldlemma.protocols import ActionPart, Interface, Traits

MISFITS = (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError)
"""What torch raises when it is given sizes that no model has."""


@dataclass(frozen=True)
class ActorShape:
    """An MLP on (h, z) whose outputs describe each part of the action in turn."""

    stack: Stack
    actions: tuple[Action, ...]


@dataclass(frozen=True)
class CriticShape:
    """An MLP on (h, z). The value is `scale` times what its outputs stand for, plus `offset`."""

    stack: Stack
    bins: int
    coding: RewardCoding = "symlog_bins"
    offset: float = 0.0
    scale: float = 1.0


class LoadedAgent(WorldModel):
    """A frozen float32 world model, with the actor and the critic that have been added to it.

    It shares the memory of float32 `weights`. They need not be finite: an audit reports that.

    Attributes:
        stored_dtype: The precision of the world model's weights in their file.
        notes: What was assumed or left out in loading.
        interface: What it expects of an environment. Its reader adds what the trainer did.

    Raises:
        InputError: If a weight is missing, left over or of the wrong shape.
    """

    def __init__(self, architecture: Architecture, weights: Mapping[str, Tensor]) -> None:
        with torch.device("meta"):
            super().__init__(architecture, seed=None)
        fill(self, weights)
        self.stored_dtype = stored_dtype(weights)
        self.notes: tuple[str, ...] = ()
        self.discount: float | None = None
        self.interface = Interface(
            observation=architecture.image or (architecture.vector,),
            extras=architecture.vector if architecture.image else 0,
        )
        self.actor: MLP | None = None
        self.critic: MLP | None = None

    def add_actor(self, shape: ActorShape, weights: Mapping[str, Tensor]) -> None:
        """Give the agent its policy. Raises as the constructor does, and then changes nothing."""
        size, wanted = sum(part.size for part in shape.actions), self.architecture.actions
        if size != wanted:
            raise InputError(f"It gives {size} action values, and the model takes {wanted}.")
        self.actor = self._head(shape.stack, sum(output_sizes(shape.actions)), weights)
        self._actor_shape = shape
        parts = tuple(ActionPart(part.size, isinstance(part, Choice)) for part in shape.actions)
        self.interface = replace(self.interface, actions=parts)

    def add_critic(self, shape: CriticShape, weights: Mapping[str, Tensor]) -> None:
        """Give the agent its values. Raises as the constructor does, and then changes nothing."""
        self.critic = self._head(shape.stack, shape.bins, weights)
        self._critic_shape = shape

    @contextmanager
    def optional(self, part: str) -> Iterator[None]:
        """Turn a failure to add `part` into a note, so that it does not cost the other parts."""
        try:
            yield
        except InputError as error:
            self.notes += (f"The {part} is left out. {error}",)
        except MISFITS:
            self.notes += (f"The {part} is left out. Its weights' shapes do not fit together.",)

    def _head(self, stack: Stack, outputs: int, weights: Mapping[str, Tensor]) -> MLP:
        with torch.device("meta"):
            head = MLP(self.architecture.state_features, stack, outputs)
        fill(head, weights)
        return head

    def policy(self, state: Tensor) -> Distribution | None:
        """The distribution that the trainer draws actions from. None without an actor."""
        if not self.actor:
            return None
        return action_distribution(self.actor(state), self._actor_shape.actions)

    def value(self, state: Tensor) -> Tensor | None:
        """The expected discounted sum of the rewards after each state. None without a critic."""
        if not self.critic:
            return None
        shape = self._critic_shape
        return shape.scale * expectation(self.critic, state, shape.coding) + shape.offset

    @property
    def traits(self) -> Traits:
        """What the outputs do not show."""
        return replace(
            super().traits,
            discount=self.discount,
            stored_dtype=self.stored_dtype,
            notes=self.notes,
            interface=self.interface,
        )


def stored_dtype(weights: Mapping[str, Tensor]) -> str:
    """Their precision, or precisions."""
    return "+".join(sorted({str(w.dtype).removeprefix("torch.") for w in weights.values()}))


def fill(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a module that was built on the meta device its weights, and freeze it."""
    wanted = {name: tuple(value.shape) for name, value in module.named_parameters()}
    for name in sorted(wanted.keys() | weights.keys()):
        found = tuple(weights[name].shape) if name in weights else None
        if found != wanted.get(name):
            raise InputError(
                f"The weights do not fit the model: {name} is {found or 'missing'}, "
                f"and should be {wanted.get(name, 'absent')}."
            )
    floats = {name: value.detach().float() for name, value in weights.items()}
    for name, value in floats.items():
        if value.ndim == 4:
            floats[name] = value.contiguous(memory_format=torch.channels_last)
    module.load_state_dict(floats, assign=True)
    module.requires_grad_(False).eval()
