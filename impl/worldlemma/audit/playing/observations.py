"""From what an environment shows to what an agent takes, or the reason that they do not fit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from PIL import Image

from worldlemma._core.errors import InputError
from worldlemma._core.wording import counted, joined
from worldlemma.audit.playing.environment import Env
from worldlemma.protocols import Interface, Traits

Array = NDArray[Any]

_MOST_COLOURS = 4
_MOST_PADDING = 32
_FLAGS = ("is_first", "is_last", "is_terminal")
_LUMA = np.array([0.299, 0.587, 0.114])


class Misfit(InputError):
    """The environment is not one that the agent can be played in."""


class Sight:
    """Turns one environment's observations into an agent's inputs and extras.

    An agent that states no interface gets the frames if there are any, and else the numbers.

    Attributes:
        notes: What had to be done or assumed, so far.
    """

    def __init__(self, env: Env, traits: Traits) -> None:
        self._env, self._traits, self._wanted = env, traits, traits.interface
        self._stack: list[Array] = []
        self.notes: dict[str, None] = {}

    def __call__(
        self, observation: Any, reward: float, *, first: bool
    ) -> tuple[Array, Array | None]:
        """Frames (H, W, C) with any vector beside them, or a vector (D,). Raises `Misfit`."""
        frames, vectors = self._parts(observation)
        if (wanted := self._wanted) is None:
            if frames:
                return np.concatenate(list(frames.values()), -1), None
            return np.concatenate(list(vectors.values())), None
        if wanted.reward_key is not None:
            vectors[wanted.reward_key] = np.array([reward], np.float32)
        if len(wanted.observation) == 1:
            return self._vector(vectors, wanted), None
        stacked = self._stacked(self._frame(frames, wanted), wanted, first)
        if not wanted.extras:
            return stacked, None
        return stacked, self._vector(vectors, wanted)

    def _parts(self, observation: Any) -> tuple[dict[str, Array], dict[str, Array]]:
        """The frames and the vectors, by key. An observation that has no keys has the key ""."""
        space = self._env.observation_space
        keyed = isinstance(space, spaces.Dict) and isinstance(observation, Mapping)
        frames, vectors = {}, {}
        for key, value in observation.items() if keyed else [("", observation)]:
            own = space.spaces.get(key) if isinstance(space, spaces.Dict) and keyed else space
            if own is None or key in _FLAGS:
                continue
            if isinstance(own, spaces.Box) and own.dtype == np.uint8 and len(own.shape) > 1:
                frames[key] = channels_last(np.asarray(value, np.uint8))
            elif isinstance(own, spaces.Box) and self._is_picture(own):
                frames[key] = channels_last(self._as_pixels(np.asarray(value, np.float32), own))
            elif own.is_np_flattenable:
                vectors[key] = np.asarray(spaces.flatten(own, value), np.float32)
        return frames, vectors

    def _is_picture(self, space: spaces.Box) -> bool:
        """Of other numbers than bytes. An agent that is known to take frames needs their scale."""
        if len(space.shape) < 3 or (self._wanted and len(self._wanted.observation) == 1):
            return False
        return self._wanted is None or (space.low.min() == 0 and space.high.max() in (1, 255))

    def _as_pixels(self, values: Array, space: spaces.Box) -> Array:
        if self._wanted is None:
            return values
        return np.asarray((values * 255 / space.high.max()).round().clip(0, 255), np.uint8)

    def _vector(self, shown: dict[str, Array], wanted: Interface) -> Array:
        keys, size = self._traits.extra_keys, wanted.extras
        if len(wanted.observation) == 1:
            keys, size = self._traits.input_keys, wanted.observation[0]
        names = [name for name, _ in keys]
        lacking = [name for name in names if name not in shown]
        if "" in shown and len(lacking) == 1:  # a trainer's wrapper gave the only one a name
            shown, lacking = shown | {lacking[0]: shown[""]}, []
        elif "" in shown and names:
            self._note(f"The observation is taken to be {joined(names)}, in that order.")
            names, lacking = [""], []
        elif not names:
            names = [name for name in shown if not name or _is_read(name, wanted.vector_pattern)]
            if names[1:]:
                self._note(f"The agent is given {joined(names)}, in that order.")
        if lacking or not names:
            raise Misfit(
                f"the agent reads {joined(lacking) or counted(size, 'number')}, and the "
                f"environment shows {self._env.observation_space}"
            )
        for name, width in keys:
            if name in names and len(shown[name]) != width:
                raise Misfit(
                    f"the agent's {name} has {counted(width, 'number')}, and the environment's "
                    f"{len(shown[name])}"
                )
        vector = np.concatenate([shown[name] for name in names])
        if len(vector) != size:
            raise Misfit(
                f"the agent observes {counted(size, 'number')}, and the environment shows "
                f"{len(vector)}"
            )
        return vector

    def _frame(self, shown: dict[str, Array], wanted: Interface) -> Array:
        keys = self._traits.input_keys or (("", wanted.observation[2]),)
        if not shown and self._env.render_mode == "rgb_array":
            self._note("The frames are the environment's own rendering.")
            shown = {"": np.asarray(self._env.render(), np.uint8)}
        if len(shown) == 1 == len(keys):
            shown = {keys[0][0]: next(iter(shown.values()))}
        if lacking := [name or "frames" for name, _ in keys if name not in shown]:
            raise Misfit(
                f"the agent sees {joined(lacking)} of shape {wanted.observation}, and the "
                f"environment shows {self._env.observation_space}. To play on what it renders, "
                "add --env-option render_mode=rgb_array"
            )
        return np.concatenate([self._fitted(shown[key], n, wanted) for key, n in keys], -1)

    def _fitted(self, frame: Array, channels: int, wanted: Interface) -> Array:
        """One camera's frame at the agent's size, in colour or grey as the agent sees it."""
        (height, width, _), shape = wanted.observation, frame.shape
        if shape[2] == 3 and channels == wanted.frame_stack:
            self._note("The frames are made grey.")
            frame = (frame @ _LUMA).round().astype(np.uint8)[..., None]
        lack = height - shape[0], width - shape[1]
        fits = channels in (frame.shape[2], frame.shape[2] * wanted.frame_stack)
        if fits and min(lack) >= 0 and max(lack) <= _MOST_PADDING * wanted.padded_frames:
            return np.pad(frame, ((0, lack[0]), (0, lack[1]), (0, 0)))
        if not fits or wanted.padded_frames or max(lack) > 0:
            raise Misfit(
                f"the agent sees frames of shape {(height, width, channels)}, and the "
                f"environment's have the shape {shape}"
            )
        self._note(f"The frames are shrunk from {shape[0]} × {shape[1]} to {height} × {width}.")
        planes = (Image.fromarray(plane) for plane in np.moveaxis(frame, 2, 0))
        return np.dstack(
            [np.asarray(p.resize((width, height), Image.Resampling.BOX)) for p in planes]
        )

    def _stacked(self, frame: Array, wanted: Interface, first: bool) -> Array:
        count = wanted.observation[2] // frame.shape[2]  # 1 if the environment stacks them itself
        self._stack = [frame] * count if first else [*self._stack[1:], frame]
        return np.concatenate(self._stack, -1)

    def _note(self, note: str) -> None:
        self.notes[note] = None


def _is_read(key: str, pattern: str) -> bool:
    return bool(re.match(pattern, key)) and key != "reward" and not key.startswith("log_")


def channels_last(frame: Array) -> Array:
    """(H, W, C), from a grey frame, one with its channels first, or a stack (K, H, W, C)."""
    if frame.ndim == 2:
        return frame[..., None]
    if frame.ndim == 4:
        return np.concatenate([channels_last(each) for each in frame], -1)
    first, middle, last = frame.shape
    if (first == middle) != (middle == last) and middle > _MOST_COLOURS:  # square, and any depth
        return frame if first == middle else np.moveaxis(frame, 0, -1)
    return np.moveaxis(frame, 0, -1) if last > max(_MOST_COLOURS, first) else frame
