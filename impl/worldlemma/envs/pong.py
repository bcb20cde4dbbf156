"""Atari Pong with the auditing paper's preprocessing (appendix A.6.1)."""

from __future__ import annotations

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from worldlemma._core.errors import InputError, import_extra
from worldlemma.envs.actions import action_index

__all__ = ["PongEnv"]

Frame = NDArray[np.uint8]

_REPEAT = 4


class PongEnv(gymnasium.Env[Frame, Any]):
    """`PongNoFrameskip-v4` in grey, with frames of shape (size, size, stack).

    One step repeats the action for four emulator frames, takes the brighter of the last two at
    each pixel, and clips the reward to [-1, 1]. The paper has `size=84, stack=4`. The channels
    run from the oldest frame to the newest. Needs the `atari` extra.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, *, size: int = 64, stack: int = 1, render_mode: str | None = None) -> None:
        if size < 1 or stack < 1:
            raise InputError(f"Pong needs a positive size and stack, not {size} and {stack}.")
        ale = import_extra("ale_py", extra="atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
        game = gymnasium.make("PongNoFrameskip-v4", obs_type="grayscale", render_mode=render_mode)
        self._game = gymnasium.wrappers.MaxAndSkipObservation(game, skip=_REPEAT)
        self._size = size
        self._frames: deque[Frame] = deque(maxlen=stack)
        self._stack = stack
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size, stack), np.uint8)
        self.action_space = game.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        screen, _ = self._game.reset(seed=seed)
        self._frames.extend([self._shrink(screen)] * self._stack)
        return np.stack(self._frames, axis=-1), {}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        index = action_index(action, self.action_space)
        screen, reward, terminated, truncated, _ = self._game.step(index)
        self._frames.append(self._shrink(screen))
        clipped = float(np.clip(float(reward), -1, 1))
        return np.stack(self._frames, axis=-1), clipped, terminated, truncated, {}

    def render(self) -> Any:
        return self._game.render() if self.render_mode else None

    def __getstate__(self) -> dict[str, Any]:
        """The emulator's own pickle holds only its arguments, and would start a new game."""
        game: Any = self._game.unwrapped
        return vars(self) | {"emulator": (game.ale.cloneState(include_rng=True), game.np_random)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        game = state["_game"].unwrapped
        snapshot, game.np_random = state.pop("emulator")
        game.ale.restoreState(snapshot)
        vars(self).update(state)

    def close(self) -> None:
        self._game.close()

    def _shrink(self, screen: Frame) -> Frame:
        shape = (self._size, self._size)
        return np.asarray(Image.fromarray(screen).resize(shape, Image.Resampling.BOX))
