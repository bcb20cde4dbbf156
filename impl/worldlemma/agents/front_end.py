"""What stands between the observations and SAC.

Shape letters: B episodes side by side, T steps, D observed channels, A actions, F features.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.agents.experience import Array, Encoded
from worldlemma.csr import Episode
from worldlemma.csr.filter.health import Health

_LEAST_SHARE, _LEAST_SCALE = 0.05, 1e-4


class FrontEnd:
    """A causal map from an episode so far to features. By default it has nothing to learn."""

    feature_dim: int
    device = torch.device("cpu")
    network: nn.Module | None = None
    """All its weights."""
    learns_state = False
    """Whether its features are the representation that an audit should measure."""
    anticipates = False
    """Whether it has `anticipate`."""
    is_refitted = False
    """Whether `learn` changes the features that it gives."""
    learns_with_policy = False
    """Whether the learner trains it, and so is given its features as they are."""

    def in_training(self) -> FrontEnd:
        """What makes the features that SAC learns from and explores on. They have the same form."""
        return self

    def advance(
        self, memory: Tensor | None, observations: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Features (B, F) and the new memory, given observations and the actions that led to them.

        `memory` is None at the first step, where `actions` is zero. Differentiable.
        """
        raise NotImplementedError

    def anticipate(self, memory: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The features (B, F) and rewards (B,) that it expects to follow `actions`."""
        raise NotImplementedError

    @torch.inference_mode()
    def step(
        self, memory: Array | None, observations: Array, actions: Array
    ) -> tuple[Array, Array]:
        """`advance`, on arrays."""
        before = None if memory is None else torch.tensor(memory, device=self.device)
        inputs = (torch.tensor(x, device=self.device) for x in (observations, actions))
        features, after = self.advance(before, *inputs)
        return features.cpu().numpy(), after.cpu().numpy()

    def rewards(self, memory: Array, actions: Array, rewards: Array) -> Array:
        """The rewards (B,) to learn from, given those that `actions` earned after `memory`."""
        return rewards

    def encode(self, episodes: Sequence[Episode]) -> list[Encoded]:
        """The features that `step` would give, and the rewards to learn from, in one pass."""
        encoded: dict[int, Encoded] = {}
        for group in _similar_lengths(episodes):
            members = [episodes[index] for index in group]
            encoded.update(zip(group, self._encode_together(members), strict=True))
        return [encoded[index] for index in range(len(episodes))]

    def _encode_together(self, episodes: Sequence[Episode]) -> Iterator[Encoded]:
        """Step through episodes, longest first, dropping each from the batch when it ends."""
        lengths = np.array([episode.steps + 1 for episode in episodes])
        observations, actions = (
            np.zeros((lengths[0], len(episodes), array.shape[1]), np.float32)
            for array in (episodes[0].observations, episodes[0].actions)
        )
        for index, episode in enumerate(episodes):
            observations[: lengths[index], index] = episode.observations
            actions[1 : lengths[index], index] = episode.actions
        features = np.zeros((lengths[0], len(episodes), self.feature_dim), np.float32)
        features[0], memory = self.step(None, observations[0], actions[0])
        for t in range(1, lengths[0]):
            live = slice(np.count_nonzero(lengths > t))
            stepped = self.step(memory[live], observations[t, live], actions[t, live])
            features[t, live], memory[live] = stepped
        for index, episode in enumerate(episodes):
            yield Encoded(features[: lengths[index], index], episode.rewards, memory[[index]])

    def learn(self, episodes: Sequence[Episode], new_steps: int | None) -> dict[str, float]:
        """Train on `episodes`, and give values to log. Earlier features are void afterwards.

        `new_steps` have been taken since the last call; None marks the first.
        """
        return {}

    def health(self, episodes: Sequence[Episode]) -> Health | None:
        """The spread and rank of the state that it learns, if it learns one."""
        return None

    def tensors(self) -> dict[str, Tensor]:
        """All that has been learned, with what learning needs to continue."""
        return {}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Continue from `tensors`."""


def units_of(features: Array) -> tuple[Array, Array]:
    """A centre and a scale (F,) by which to standardise features like these (N, F).

    A feature that hardly varies is not blown up to the size of the others.
    """
    spread = features.std(axis=0)
    least = max(_LEAST_SHARE * spread.mean(), _LEAST_SCALE)
    return features.mean(axis=0, dtype=np.float64).astype(np.float32), np.maximum(spread, least)


def _similar_lengths(episodes: Sequence[Episode], rows: int = 2**17) -> Iterator[list[int]]:
    """Groups of indices, longest episodes first, each of about `rows` steps once padded."""
    order = sorted(range(len(episodes)), key=lambda index: -episodes[index].steps)
    while order:
        count = max(1, rows // (episodes[order[0]].steps + 1))
        yield order[:count]
        order = order[count:]
