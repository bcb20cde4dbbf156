"""Gymnasium's pendulum, drawn without pygame, which is an extra and cannot be pickled."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium.envs import classic_control
from PIL import Image, ImageDraw

_SIDE, _LENGTH = 500, 115


class PendulumEnv(classic_control.PendulumEnv):
    """The angle is zero upright, and grows anticlockwise."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        picture, pivot, angle = Image.new("RGB", (_SIDE, _SIDE), "white"), _SIDE / 2, self.state[0]
        tip = pivot - _LENGTH * math.sin(angle), pivot - _LENGTH * math.cos(angle)
        pen = ImageDraw.Draw(picture)
        pen.line([(pivot, pivot), tip], fill=(0, 114, 178), width=20)
        pen.ellipse([pivot - 12, pivot - 12, pivot + 12, pivot + 12], fill="black")
        return np.array(picture)
