"""Crafter (Hafner, "Benchmarking the Spectrum of Agent Capabilities") for Gymnasium."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import crafter
import gymnasium
import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.envs.actions import action_index

__all__ = ["ACHIEVEMENTS", "CrafterEnv", "achievement_score", "success_rates"]

ACHIEVEMENTS: tuple[str, ...] = tuple(crafter.constants.achievements)

Frame = NDArray[np.uint8]


class _OrderedGame(crafter.Env):  # type: ignore[misc]
    """Crafter despawns a creature by its index in a set, whose order differs between processes."""

    def _balance_chunk(self, chunk: Any, objs: Any) -> None:
        super()._balance_chunk(chunk, sorted(objs, key=lambda thing: tuple(thing.pos)))

    def start(self, world_seed: int) -> Frame:
        """Begin an episode that depends on `world_seed` alone, not on the episodes before."""
        self._seed, self._episode = world_seed, 0
        return np.ascontiguousarray(self.reset())


class CrafterEnv(gymnasium.Env[Frame, Any]):
    """Crafter with 64x64 RGB frames and 17 actions. A seed and the actions fix an episode.

    Death terminates, and reaching `length` steps truncates. `info["achievements"]` counts how
    often each achievement has been earned in this episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, *, length: int = 10_000, render_mode: str | None = None) -> None:
        self._game = _OrderedGame(length=length, seed=0)
        self._frame = np.zeros((64, 64, 3), np.uint8)
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 255, self._frame.shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(self._game.action_names))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        self._frame = self._game.start(int(self.np_random.integers(2**31 - 1)))
        return self._frame.copy(), {}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        self._frame, reward, done, info = self._game.step(action_index(action, self.action_space))
        dead = info["discount"] == 0
        kept = {key: info[key] for key in ("achievements", "inventory")}
        return self._frame.copy(), float(reward), dead, bool(done) and not dead, kept

    def render(self) -> Any:
        """The last frame. Drawing it again at night would advance the world's generator."""
        return self._frame.copy() if self.render_mode else None


def success_rates(episodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Percent of episodes with each achievement, from their last `info["achievements"]`."""
    earned = [[episode[name] > 0 for name in ACHIEVEMENTS] for episode in episodes]
    if not earned:
        raise InputError("Success rates need at least one finished episode.")
    return dict(zip(ACHIEVEMENTS, (100 * np.mean(earned, axis=0)).tolist(), strict=True))


def achievement_score(episodes: Iterable[Mapping[str, float]]) -> float:
    """Crafter's score in percent: exp(mean(ln(1 + s_i))) - 1 over the 22 success rates s_i.

    It rewards breadth, and is not the return. The benchmark takes it over all the training
    episodes of the first million steps.
    """
    return float(np.expm1(np.log1p(list(success_rates(episodes).values())).mean()))
