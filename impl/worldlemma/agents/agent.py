"""A front end and a learner, assembled for a method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.agents.experience import Array
from worldlemma.agents.front_end import units_of
from worldlemma.agents.interaction import Spaces, held
from worldlemma.agents.methods import METHODS
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr import Episode
from worldlemma.csr.filter.health import Health

_FRONT_END = "front_end."
_RIDGE = 1e-3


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
        self.learner = method.learner.behind(
            self.front_end, actions, config, self.generator, device
        )
        self.centre = np.zeros(width, np.float32)
        self.scale = np.ones(width, np.float32)
        self.reset(1)

    def reset(self, count: int) -> None:
        """Forget the past: `count` episodes are about to begin."""
        self._memory: Array | None = None
        self._age = 0
        self._readings = np.zeros((count, self.spaces.observation_dim), np.float32)
        self._actions = np.zeros((count, self.spaces.action_dim), np.float32)

    def act(self, observations: Array) -> Array:
        """Actions (count, A), in the task's own range, for noisy observations (count, D).

        A reading that is missing is NaN. A method without a filter takes the last that came.
        Call it at every step: it holds each action for `config.action_repeat` calls.
        """
        seen = np.asarray(observations, np.float32)
        wanted = (len(self._actions), self.spaces.observation_dim)
        if seen.shape != wanted or np.isinf(seen).any():
            raise InputError(
                f"Got observations of shape {seen.shape}. After reset({wanted[0]}) they must be "
                f"of shape {wanted}, and finite or NaN."
            )
        if not self.config.uses_filter:
            seen = self._readings = held(seen, self._readings)
        features, self._memory = self.front_end.step(self._memory, seen, self._actions)
        if self._age % self.config.action_repeat == 0:
            self._actions = self.choose(self.standardised(features), explore=False)
        self._age += 1
        return self.spaces.scale(self._actions)

    def choose(self, inputs: Array, *, explore: bool) -> Array:
        """Actions (B, A) in [-1, 1] for standardised features (B, F)."""
        given = torch.from_numpy(inputs).to(self._device)
        actions = self.learner.act(given, explore=explore).cpu().numpy()
        if not np.isfinite(actions).all():
            raise DivergenceError("Training diverged: the policy's actions are no longer finite.")
        return actions

    def choose_units(self, features: Array) -> None:
        """Standardise from now on by the mean and spread of these features (N, F).

        A memory's units vary little, and velocities lie in their smallest directions, which SAC
        is slow to find.
        """
        self.centre[:], self.scale[:] = units_of(features)

    def realign(self, inputs: Array, before: Array) -> None:
        """Keep what SAC has learned, now that the same steps give `inputs` (N, F), not `before`.

        The affine map that best turns the new inputs into the old is folded into its first layers.
        In directions where they do not vary, the map is the identity.
        """
        new, old = (torch.from_numpy(each).double() for each in (inputs, before))
        centred, identity = new - new.mean(dim=0), torch.eye(new.shape[1], dtype=new.dtype)
        ridge = _RIDGE * len(new) * identity
        matrix = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ old + ridge)
        offset = old.mean(dim=0) - new.mean(dim=0) @ matrix
        self.learner.substitute(*(x.float().to(self._device) for x in (matrix, offset)))

    def standardised(self, features: Array) -> Array:
        """The front end's features (B, F) as the learner sees them."""
        return (features - self.centre) / self.scale

    def health(self, episodes: Sequence[Episode]) -> Health | None:
        """The spread and rank of the learned state, for the methods that learn one."""
        if health := self.front_end.health(episodes):
            return health
        encoded = self.front_end.in_training().encode(episodes)
        features = np.concatenate([each.features for each in encoded])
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
