"""What is kept of the episodes that a checkpoint played in an environment."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor

_MOST_MOMENTS = 128


class Moment(NamedTuple):
    """What the agent saw before its action number `step`, and its state (S,) then."""

    step: int
    observation: NDArray[Any]
    state: Tensor


@dataclass
class Episode:
    """Every reward, and every `stride`-th moment. The stride doubles as the episode grows."""

    rewards: list[float] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)
    stride: int = 1
    terminal: bool = False
    """Whether it ended for good, and not by a time limit."""

    def add(
        self, observation: NDArray[Any], state: Tensor | None, reward: float, terminal: bool
    ) -> None:
        """One action: where it was taken, and what came of it."""
        if len(self.moments) == _MOST_MOMENTS:
            self.moments, self.stride = self.moments[::2], 2 * self.stride
        if state is not None and len(self.rewards) % self.stride == 0:
            self.moments.append(Moment(len(self.rewards), observation, state.cpu().clone()))
        self.rewards.append(reward)
        self.terminal = terminal

    @property
    def total(self) -> float:
        """The return, without discount."""
        return sum(self.rewards)


@dataclass(frozen=True)
class Played:
    """A checkpoint's episodes, and the returns of random actions in the same environment."""

    episodes: list[Episode]
    random_returns: list[float]
    failure: str | None = None
    """Why the agent could not play."""
