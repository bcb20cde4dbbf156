"""Catch: a pixel task that a small world model learns in minutes on a CPU."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.envs.actions import action_index

__all__ = ["CatchEnv"]

Frame = NDArray[np.uint8]

# Lengths are in pixels, and speeds in pixels per step.
_SIZE = 32
_RADIUS = 5.0
_TOP, _FALL, _DROP_STEPS = 5.0, 3.0, 6
_MAX_DRIFT = 1.0
_PADDLE_ROW, _PADDLE_HALF_WIDTH, _PADDLE_HALF_HEIGHT, _PADDLE_SPEED = 30.0, 4.0, 2.0, 4.0
_REACH = 5.0
_BALL_COLOUR, _PADDLE_COLOUR = (255, 200, 40), (40, 160, 255)


class CatchEnv(gymnasium.Env[Frame, Any]):
    """Move a paddle left (0), not at all (1) or right (2) to catch falling balls.

    Each ball starts anywhere along the top, drifts sideways, bounces off the walls and lands
    after six steps. A catch earns 1, and every ball can be caught. The episode is truncated
    after `balls` landings. Frames are 32x32 RGB, with smooth edges at continuous positions.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, *, balls: int = 10, render_mode: str | None = None) -> None:
        if balls < 1:
            raise InputError(f"Catch needs at least one ball, not {balls}.")
        self._balls = balls
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 255, (_SIZE, _SIZE, 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        self._paddle = self.np_random.uniform(_PADDLE_HALF_WIDTH, _SIZE - _PADDLE_HALF_WIDTH)
        self._landed = 0
        self._drop_ball()
        return self._draw(), {}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        moved = self._paddle + (action_index(action, self.action_space) - 1) * _PADDLE_SPEED
        self._paddle = min(max(moved, _PADDLE_HALF_WIDTH), _SIZE - _PADDLE_HALF_WIDTH)
        if self._age == _DROP_STEPS:
            self._drop_ball()
        else:
            self._move_ball()
        lands = self._age == _DROP_STEPS
        self._landed += lands
        caught = lands and abs(self._ball - self._paddle) <= _REACH
        return self._draw(), float(caught), False, self._landed >= self._balls, {}

    def render(self) -> Any:
        return self._draw() if self.render_mode else None

    def _drop_ball(self) -> None:
        self._ball = self.np_random.uniform(_RADIUS, _SIZE - _RADIUS)
        self._drift = self.np_random.uniform(-_MAX_DRIFT, _MAX_DRIFT)
        self._age = 0

    def _move_ball(self) -> None:
        if not _RADIUS <= self._ball + self._drift <= _SIZE - _RADIUS:
            self._drift = -self._drift
        self._ball += self._drift
        self._age += 1

    def _draw(self) -> Frame:
        x = np.arange(_SIZE) + 0.5
        y = x[:, None]
        ball = _cover(_RADIUS - np.hypot(x - self._ball, y - _TOP - _FALL * self._age))
        paddle = _cover(_PADDLE_HALF_WIDTH - abs(x - self._paddle))
        paddle = paddle * _cover(_PADDLE_HALF_HEIGHT - abs(y - _PADDLE_ROW))
        frame = np.maximum(ball[..., None] * _BALL_COLOUR, paddle[..., None] * _PADDLE_COLOUR)
        return np.asarray(frame.round(), np.uint8)


def _cover(depth: NDArray[Any]) -> NDArray[Any]:
    """The share of a pixel inside a shape, from how far its centre lies inside the edge."""
    return np.asarray(np.clip(depth + 0.5, 0, 1))
