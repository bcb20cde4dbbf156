"""A front end and a learner, assembled for a method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.agents.experience import Array
from worldlemma.agents.interaction import Spaces
from worldlemma.agents.methods import METHODS
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr import Episode
from worldlemma.csr.filter.health import Health

_FRONT_END = "front_end."
_LEAST_SHARE, _LEAST_SCALE = 0.05, 1e-4


class DivergenceError(InputError):
    """The policy's weights are no longer usable."""


class Agent:
    """An `envs.Policy` that takes the mean action of what it has learned."""

    def __init__(self, config: TrainConfig, spaces: Spaces, device: torch.device) -> None:
        self.config, self.spaces, self._device = config, spaces, device
        self.generator = torch.Generator().manual_seed(config.seed_for("learner"))
        method, actions = METHODS[config.method], spaces.action_dim
        self.front_end = method.front_end(spaces.observation_dim, actions, config, device)
        width = self.front_end.feature_dim
        self.learner = method.learner(width, actions, config, self.generator, device)
        self.centre = np.zeros(width, np.float32)
        self.scale = np.ones(width, np.float32)
        self.reset(1)

    def reset(self, count: int) -> None:
        """Forget the past: `count` episodes are about to begin."""
        self._memory: Array | None = None
        self._actions = np.zeros((count, self.spaces.action_dim), np.float32)

    def act(self, observations: Array) -> Array:
        """Actions (count, A), in the task's own range, for noisy observations (count, D)."""
        seen = np.asarray(observations, np.float32)
        wanted = (len(self._actions), self.spaces.observation_dim)
        if seen.shape != wanted or not np.isfinite(seen).all():
            raise InputError(
                f"Got observations of shape {seen.shape}. After reset({wanted[0]}) they must be "
                f"finite and of shape {wanted}."
            )
        features, self._memory = self.front_end.step(self._memory, seen, self._actions)
        self._actions = self.choose(features, explore=False)
        return self.spaces.scale(self._actions)

    def choose(self, features: Array, *, explore: bool) -> Array:
        """Actions (B, A) in [-1, 1] for the front end's features (B, F)."""
        inputs = torch.from_numpy(self.standardised(features)).to(self._device)
        actions = self.learner.act(inputs, explore=explore).cpu().numpy()
        if not np.isfinite(actions).all():
            raise DivergenceError("Training diverged: the policy's actions are no longer finite.")
        return actions

    def choose_units(self, features: Array) -> None:
        """Standardise from now on by the mean and spread of these features (N, F).

        A memory's units vary little, and velocities lie in their smallest directions, which SAC
        is slow to find. A feature that hardly varies is not blown up to the size of the others.
        """
        spread = features.std(axis=0)
        self.centre[:] = features.mean(axis=0, dtype=np.float64)
        self.scale[:] = np.maximum(spread, max(_LEAST_SHARE * spread.mean(), _LEAST_SCALE))

    def standardised(self, features: Array) -> Array:
        """The front end's features (B, F) as the learner sees them."""
        return (features - self.centre) / self.scale

    def health(self, episodes: Sequence[Episode]) -> Health | None:
        """The spread and rank of the learned state, for the methods that learn one."""
        if health := self.front_end.health(episodes):
            return health
        features = np.concatenate([each.features for each in self.front_end.encode(episodes)])
        seen = np.concatenate([episode.observations for episode in episodes])
        inputs = torch.from_numpy(self.standardised(features)).to(self._device)
        return self.learner.health(torch.from_numpy(seen), inputs)

    def tensors(self) -> dict[str, Tensor]:
        """A checkpoint: all that acting needs, and the critics and any model, for the audit."""
        front_end = {_FRONT_END + key: value for key, value in self.front_end.tensors().items()}
        return self._own_tensors() | self.learner.other_tensors() | front_end

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Take on a checkpoint."""
        others = {key: ours for key, ours in self.learner.other_tensors().items() if key in tensors}
        for name, ours in (self._own_tensors() | others).items():
            ours.copy_(tensors[name].view_as(ours))
        names = [name for name in tensors if name.startswith(_FRONT_END)]
        self.front_end.load({name.removeprefix(_FRONT_END): tensors[name] for name in names})

    def _own_tensors(self) -> dict[str, Tensor]:
        units = {"centre": torch.from_numpy(self.centre), "scale": torch.from_numpy(self.scale)}
        return self.learner.policy_tensors() | units
