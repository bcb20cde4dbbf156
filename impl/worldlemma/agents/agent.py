"""A front end and a learner, assembled for a method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.agents.baselines.dbc import DBC
from worldlemma.agents.baselines.dmbp import DMBP
from worldlemma.agents.causal import CausalFrontEnd
from worldlemma.agents.experience import Array, Trajectory
from worldlemma.agents.front_end import FrameStack, FrontEnd
from worldlemma.agents.interaction import Spaces
from worldlemma.agents.sac import SAC
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr.filter.health import Health, assess

_FRONT_END = "front_end."
_LEAST_SHARE, _LEAST_SCALE = 0.05, 1e-4


class Agent:
    """An `envs.Policy` that takes the mean action of what it has learned."""

    def __init__(self, config: TrainConfig, spaces: Spaces, device: torch.device) -> None:
        self.config, self._spaces, self._device = config, spaces, device
        self.generator = torch.Generator().manual_seed(config.seed_for("learner"))
        self.front_end = _front_end(config, spaces, device)
        sizes = (self.front_end.feature_dim, spaces.action_dim)
        self.learner = (
            DBC(*sizes, config.sac, config.dbc, self.generator, device)
            if config.method == "dbc"
            else SAC(*sizes, config.sac, self.generator, device)
        )
        self._centre = np.zeros(sizes[0], np.float32)
        self._scale = np.ones(sizes[0], np.float32)
        self.reset(1)

    def reset(self, count: int) -> None:
        """Forget the past: `count` episodes are about to begin."""
        self._memory: Array | None = None
        self._actions = np.zeros((count, self._spaces.action_dim), np.float32)

    def act(self, observations: Array) -> Array:
        """Actions (count, A), in the task's own range, for noisy observations (count, D)."""
        seen = np.asarray(observations, np.float32)
        wanted = (len(self._actions), self._spaces.observation_dim)
        if seen.shape != wanted or not np.isfinite(seen).all():
            raise InputError(
                f"Got observations of shape {seen.shape}. After reset({wanted[0]}) they must be "
                f"finite and of shape {wanted}."
            )
        features, self._memory = self.front_end.step(self._memory, seen, self._actions)
        self._actions = self.choose(features, explore=False)
        return self._spaces.scale(self._actions)

    def choose(self, features: Array, *, explore: bool) -> Array:
        """Actions (B, A) in [-1, 1] for the front end's features (B, F)."""
        inputs = torch.from_numpy(self.standardised(features)).to(self._device)
        actions = self.learner.act(inputs, explore=explore).cpu().numpy()
        if not np.isfinite(actions).all():
            raise InputError(
                "Training diverged: the policy's actions are no longer finite. "
                "Start again with a lower learning rate."
            )
        return actions

    def choose_units(self, features: Array) -> None:
        """Standardise from now on by the mean and spread of these features (N, F).

        A memory's units vary little, and velocities lie in their smallest directions, which SAC
        is slow to find. A feature that hardly varies is not blown up to the size of the others.
        """
        spread = features.std(axis=0)
        self._centre[:] = features.mean(axis=0, dtype=np.float64)
        self._scale[:] = np.maximum(spread, max(_LEAST_SHARE * spread.mean(), _LEAST_SCALE))

    def standardised(self, features: Array) -> Array:
        """The front end's features (B, F) as the learner sees them."""
        return (features - self._centre) / self._scale

    def represent(self, features: Tensor) -> Tensor:
        """The learner's representation of the front end's features (B, F), differentiably."""
        centre, scale = (features.new_tensor(unit) for unit in (self._centre, self._scale))
        return self.learner.represent((features - centre) / scale)

    def health(self, episodes: Sequence[Trajectory]) -> Health | None:
        """The spread and rank of the learned state, for the methods that learn one."""
        if isinstance(self.front_end, CausalFrontEnd):
            observations, actions, _, _ = zip(*episodes, strict=True)
            return self.front_end.filter.health(observations, actions)
        if not isinstance(self.learner, DBC):
            return None
        features = np.concatenate([each.features for each in self.front_end.encode(episodes)])
        with torch.no_grad():
            latents = self.represent(torch.from_numpy(features).to(self._device))
        seen = np.concatenate([episode.observations for episode in episodes])
        # Layer normalisation starts each unit at size 1, so the spread is taken per unit.
        health = assess(seen, latents.cpu().numpy() / np.sqrt(latents.shape[1]), None)
        reason = (
            f"DBC's encoder has collapsed: its spread is {health.spread:.2g} and its rank "
            f"{health.rank:.2f}, where the raw observations have rank "
            f"{health.observation_rank:.2f}. Where rewards hardly vary, a constant encoder "
            "minimises its loss. Compare with the method raw."
        )
        return replace(health, reason=reason) if health.collapsed else health

    def tensors(self) -> dict[str, Tensor]:
        """A checkpoint: all that acting needs."""
        front_end = {_FRONT_END + key: value for key, value in self.front_end.tensors().items()}
        return self._own_tensors() | front_end

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Take on a checkpoint."""
        for name, ours in self._own_tensors().items():
            ours.copy_(tensors[name].view_as(ours))
        names = [name for name in tensors if name.startswith(_FRONT_END)]
        self.front_end.load({name.removeprefix(_FRONT_END): tensors[name] for name in names})

    def _own_tensors(self) -> dict[str, Tensor]:
        units = {"centre": torch.from_numpy(self._centre), "scale": torch.from_numpy(self._scale)}
        return self.learner.policy_tensors() | units


def _front_end(config: TrainConfig, spaces: Spaces, device: torch.device) -> FrontEnd:
    sizes = (spaces.observation_dim, spaces.action_dim)
    if config.uses_filter:
        return CausalFrontEnd(*sizes, config, device)
    if config.method == "dmbp":
        return DMBP(*sizes, config.noise, config.dmbp, config.seed_for("front end"), device)
    frames = {"raw": 1, "stack": config.frames, "dbc": config.dbc.frames}[config.method]
    return FrameStack(*sizes, frames)
