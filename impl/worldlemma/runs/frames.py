"""Frames from a user's own .npy or .npz file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.protocols import Clips, Replay
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.arrays import StoredArray, list_arrays
from worldlemma.runs.formats.limits import reading, require_within
from worldlemma.runs.replay import Arrays, Columns, Segment
from worldlemma.runs.sampling import SegmentReplay
from worldlemma.runs.trainers.official.chunks import CHUNK_NAME

_FRAME_KEYS = ("frames", "image", "images", "rgb", "pixels", "observation", "observations", "obs")
_LEADING_ACTION_KEYS = ("prev_action", "prev_actions")
_ACTION_KEYS = (*_LEADING_ACTION_KEYS, "action", "actions")
_REWARD_KEYS = ("reward", "rewards")
_FIRST_KEYS = ("is_first", "episode_starts")
_ENDING_KEYS = {
    "is_terminal": ("is_terminal", "terminated", "terminations", "terminal", "terminals"),
    "is_last": ("is_last", "done", "dones"),
    "truncated": ("truncated", "truncations", "timeouts"),
}
_NEXT_KEYS = ("next_observations", "next_observation", "next_obs")
_MOST_COLOURS = 4
_MOST_CLASSES = 4096
_ENDS_CHECKED = 16

_Layout = Literal["frames", "departures", "arrivals"]
"""Whether the rows are frames, or else transitions, read by the frame that they leave or reach."""


def load_frames(
    path: str | Path,
    *,
    key: str | None = None,
    channels: Literal["first", "last"] | None = None,
    action_follows: bool | None = None,
) -> Replay:
    """Frames or vectors from an .npy or .npz file, which is sampled and never loaded whole.

    Frames are (N, H, W, C), (N, C, H, W) or grey (N, H, W), and vectors (N, D). Episodes add a
    leading axis. Samples hold frames as uint8, or as floats in [0, 1] where that would round them.
    Clips are longer than one step only if the file has actions, and rewards are NaN if it has none.

    Args:
        path: The file. An .npz may also hold `actions`, `rewards`, `is_first`, `is_last`
            and `is_terminal`.
        key: The array of frames, where an .npz has several and no usual name settles it.
        channels: Where the colour axis is, if the shape does not show it.
        action_follows: Whether action t was taken after frame t, rather than led to it. By
            default it was, unless it is named `prev_action` or is zero at every episode's start.

    Raises:
        InputError: If the file holds no such array, or what it means is ambiguous.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass frames as an .npy or .npz file.")
    with reading(path), path.open("rb") as file:
        if file.read(2) not in (b"PK", b"\x93N"):
            raise InputError(f"{path} is not an .npy or .npz file. Save frames with numpy.save.")
    stored = list_arrays(path)
    frames_key = _frames_key(path, stored, key)
    arrays = {"frames": stored[frames_key]}
    named = {"action": _ACTION_KEYS, "reward": _REWARD_KEYS, "is_first": _FIRST_KEYS}
    found = {role: name for role, names in named.items() if (name := _first_of(stored, names))}
    arrays, chain_length = _end_to_end(path, arrays | {r: stored[n] for r, n in found.items()})
    notes = _add_endings(path, stored, arrays, stored[frames_key].shape)
    rows, frames = arrays["frames"].shape[0], arrays["frames"]
    if chunk_name := CHUNK_NAME.fullmatch(path.name):  # later rows may be uninitialised memory
        rows = chain_length = min(rows, int(chunk_name["length"]))
    if not (rows and frames.nbytes):
        raise InputError(f"{path} holds an empty array, of shape {frames.shape}.")
    require_within(path, "rows", rows, limits.ROWS)
    if action_follows is None:
        leads = found.get("action") in _LEADING_ACTION_KEYS or _starts_without_action(arrays, rows)
        action_follows = not leads
        if action_follows and "action" in arrays:
            notes.append(
                f"Each action in {path.name} is assumed to follow the frame in its row. Name the "
                "array prev_action if it led to that frame."
            )
    layout: _Layout = "frames"
    if action_follows and "reward" in arrays and _are_transitions(stored):
        layout = "departures"
        notes.append(
            f"Each row of {path.name} is read as a step of Gymnasium: a frame, the action taken "
            "there, and the reward and the end that followed. Give `is_first` if the rewards came "
            "with their frames."
        )
        if name := _arrivals_key(stored, stored[frames_key].shape, arrays):
            layout, action_follows = "arrivals", False
            arrays["frames"] = _laid_like(stored[name], frames)
            notes.append(f"The frames are those of {name}, which has each episode's last.")
    are_images = len(frames.shape) > 2
    columns = Columns(
        images=("frames",) if are_images else (),
        vectors=() if are_images else ("frames",),
        actions=("action",) if "action" in arrays else (),
        reward="reward" if "reward" in arrays else None,
        is_first="is_first" if "is_first" in arrays else None,
        is_last=("is_last",) if "is_last" in arrays else ("is_terminal", "truncated"),
        widths={"action": _action_width(arrays.get("action"), rows)},
        action_follows=action_follows,
        channels_first=are_images and _channels_first(path, frames.shape, channels),
    )
    if not columns.actions:
        chain_length = rows
    chains = [[Segment(path, arrays.copy, chain_length, i)] for i in range(0, rows, chain_length)]
    replay = SegmentReplay(chains, lambda _: columns, episodic=chain_length < rows)
    white = _white_level(frames, rows) if are_images else None
    return _Frames(path, replay, bool(columns.actions), white, notes, layout)


def _are_transitions(stored: Arrays) -> bool:
    """Whether the file marks what follows each step, and not where episodes start."""
    marks = {
        name for names in _ENDING_KEYS.values() for name in names if not name.startswith("is_")
    }
    return "is_first" not in stored and bool(stored.keys() & {*marks, *_NEXT_KEYS})


def _arrivals_key(stored: Arrays, shape: tuple[int, ...], arrays: Arrays) -> str | None:
    """The array of the frames that the steps lead to, if it has the ones that end episodes.

    After an automatic reset it has the next episode's first frame in their place.
    """
    name, frames = _first_of(stored, _NEXT_KEYS), arrays["frames"]
    flags = [arrays[role].read()[:-1] for role in _ENDING_KEYS if role in arrays]
    if name is None or stored[name].shape != shape or not np.any(flags):
        return None
    ends = np.flatnonzero(np.any(flags, 0))[:_ENDS_CHECKED]
    reset = np.array_equal(_laid_like(stored[name], frames).rows(ends), frames.rows(ends + 1))
    return None if reset else name


def _laid_like(array: StoredArray, frames: StoredArray) -> StoredArray:
    return array if array.shape == frames.shape else array.reshaped(*frames.shape)


class _Frames:
    """A replay whose frames are put on one scale."""

    def __init__(
        self,
        path: Path,
        replay: SegmentReplay,
        linked: bool,
        white: int | None,
        notes: list[str],
        layout: _Layout,
    ) -> None:
        self._path, self._replay, self._linked = path, replay, linked
        self._white, self._notes, self._layout = white, notes, layout

    @property
    def notes(self) -> Sequence[str]:
        """What was assumed or left out."""
        return (*self._notes, *self._replay.notes)

    def sample(self, count: int, length: int, seed: int) -> Clips:
        """Up to `count` clips. Without actions, nothing links frames, so clips have one step."""
        clips = self._replay.sample(count, length if self._linked else 1, seed)
        return self._scaled(self._in_order(clips))

    def sample_events(self, count: int, length: int, seed: int) -> Clips | None:
        """Up to `count` clips that each end on a terminal frame or a rare reward."""
        if self._layout == "departures":  # an event's frame is in another row, or in none
            return None
        clips = self._replay.sample_events(count, length if self._linked else 1, seed)
        return clips and self._scaled(self._in_order(clips))

    def outline(self, steps: int) -> Clips:
        """One clip of whole episodes, without observations."""
        return self._in_order(self._replay.outline(steps))

    def _in_order(self, clips: Clips) -> Clips:
        """Give each frame of a file of transitions the reward that it came with.

        Among arrivals, an episode starts at its second frame. Departures lack its final frame, so
        the one before gets its reward, and is not terminal.
        """
        if self._layout == "frames":
            return clips
        if self._layout == "arrivals":
            later = ~clips.is_first
            actions = clips.actions * later[..., None]
            return replace(clips, actions=actions, rewards=np.where(later, clips.rewards, 0))
        rewards = np.where(clips.is_first, 0, np.roll(clips.rewards, 1, 1))
        ends = clips.is_terminal if clips.is_last is None else clips.is_last
        if ends is not None:
            rewards += np.where(ends, clips.rewards, 0)
        return replace(clips, rewards=rewards, is_terminal=None)

    def _scaled(self, clips: Clips) -> Clips:
        values = clips.observations
        if values.dtype == np.uint8:
            return clips
        if not np.isfinite(values).all():
            raise InputError(f"{self._path} holds NaN or infinite values. Remove those rows.")
        if self._white is None:
            return clips
        _require_range(self._path, values, self._white)
        if self._white == 255 and _are_whole(values):
            return replace(clips, observations=values.astype(np.uint8))
        floats = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        return replace(clips, observations=floats / self._white)


def _first_of(stored: Arrays, names: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in stored}
    return next((by_lower_case[name] for name in names if name in by_lower_case), None)


def _frames_key(path: Path, stored: Arrays, key: str | None) -> str:
    others: tuple[str, ...] = (
        *_ACTION_KEYS,
        *_REWARD_KEYS,
        *_FIRST_KEYS,
        "stepid",
        "id",
        "deter",
        "stoch",
    )
    others += tuple(name for names in _ENDING_KEYS.values() for name in names)
    ranks = {
        name: len(array.shape)
        for name, array in stored.items()
        if name.lower() not in others and not name.startswith("dyn/")
    }
    images = [name for name, rank in ranks.items() if rank >= 3]
    candidates = images or [name for name, rank in ranks.items() if rank == 2]
    chosen = key
    if key is None:
        chosen = candidates[0] if len(candidates) == 1 else _first_of(stored, _FRAME_KEYS)
    if chosen is not None and chosen in stored and 2 <= len(stored[chosen].shape) <= 5:
        return chosen
    listed = ", ".join(f"{name} {array.shape}".strip() for name, array in stored.items())
    lacking = "that is plainly the frames" if key is None else f"of frames named {key!r}"
    remedy = "Frames have the shape (N, H, W, C), (N, C, H, W), (N, H, W) or (N, D)."
    if "" in stored and key is not None:
        remedy = "An .npy file holds one array, so leave the key out."
    elif candidates:
        remedy = "Name one with --frames-key, or with key= in load_frames."
    raise InputError(
        f"{path} has no array {lacking}. It has: {listed[:500] or 'no array of numbers'}. {remedy}"
    )


def _end_to_end(path: Path, arrays: dict[str, StoredArray]) -> tuple[dict[str, StoredArray], int]:
    """The arrays with any episodes laid end to end, and the length of an episode."""
    shape = arrays["frames"].shape
    per_step = [array.shape for role, array in arrays.items() if role in ("reward", "is_first")]
    if not per_step and "action" in arrays and len(arrays["action"].shape) == 3:
        per_step = [arrays["action"].shape[:2]]
    episodic = len(shape) == 5 or (len(shape) > 2 and shape[1] > 1 and shape[:2] in per_step)
    lead = shape[: 2 if episodic else 1]
    for role, array in arrays.items():
        if array.shape[: len(lead)] != lead:
            raise InputError(
                f"{path} has frames of shape {shape} but its {role} has {array.shape}. "
                "Give one for each frame, or leave it out."
            )
        if role in ("reward", "is_first") and math.prod(array.shape[len(lead) :]) != 1:
            raise InputError(
                f"The {role} in {path} has the shape {array.shape}. "
                "Give a single value for each frame, or leave it out."
            )
    if episodic:
        arrays = {k: a.reshaped(math.prod(lead), *a.shape[2:]) for k, a in arrays.items()}
    return arrays, lead[-1]


def _add_endings(
    path: Path, stored: Arrays, arrays: dict[str, StoredArray], shape: tuple[int, ...]
) -> list[str]:
    """Add the flags that end episodes to `arrays`, and note any that do not fit the frames."""
    notes, rows = [], arrays["frames"].shape[0]
    for role, names in _ENDING_KEYS.items():
        if (name := _first_of(stored, names)) is None:
            continue
        flags = stored[name]
        if flags.shape[:1] == shape[:1] and math.prod(flags.shape) == rows and not flags.axes:
            arrays[role] = flags.reshaped(rows)
        else:
            notes.append(f"Left out {name} in {path.name}, which is not one flag for each frame.")
    return notes


def _channels_first(path: Path, shape: tuple[int, ...], channels: str | None) -> bool:
    if channels not in (None, "first", "last"):
        raise InputError(f"channels is {channels!r}. Use 'first' or 'last'.")
    if len(shape) == 3:
        if min(shape[1:]) <= _MOST_COLOURS:
            raise InputError(
                f"{path} has the shape {shape}, too narrow for grey frames (N, H, W). Give a "
                "batch of frames (N, H, W, C), or of vectors (N, D)."
            )
        return False
    if channels:
        return channels == "first"
    first, middle, last = shape[1:]
    if (first <= _MOST_COLOURS) != (last <= _MOST_COLOURS):
        return first <= _MOST_COLOURS
    if first < middle == last or first == middle > last:  # square frames, stacked
        return first < middle
    raise InputError(
        f"Cannot tell whether the frames in {path}, of shape {shape}, have their channels first "
        "or last. Say which with --frames-channels, or with channels= in load_frames."
    )


def _action_width(actions: StoredArray | None, rows: int) -> int:
    """The number of choices, if the actions are indices. The model pads any that never occur."""
    if actions is None or actions.dtype.kind == "f" or math.prod(actions.shape[1:]) != 1:
        return 0
    choices = int(actions.read()[:rows].max()) + 1
    require_within(actions.path, "discrete actions", choices, _MOST_CLASSES)
    return max(choices, 2)


def _starts_without_action(arrays: Arrays, rows: int) -> bool:
    """Whether action vectors are zero exactly as where each row holds the action that led to it."""
    if "is_first" not in arrays or "action" not in arrays or len(arrays["action"].shape) < 2:
        return False
    head = np.arange(min(rows, 4096))
    acted = arrays["action"].rows(head).reshape(len(head), -1).any(1)
    first = arrays["is_first"].rows(head).reshape(len(head), -1).any(1)
    return bool(first.any() and np.array_equal(acted, ~first))


def _white_level(frames: StoredArray, rows: int) -> int:
    """255 or 1, judged from frames all through the file so that every sample agrees."""
    if frames.dtype.kind != "f":
        return 1 if frames.dtype.kind == "b" else 255
    values = frames.rows(np.unique(np.linspace(0, rows - 1, 256).astype(np.int64)))
    if not np.isfinite(values).all():
        raise InputError(f"{frames.path} holds NaN or infinite values. Remove those frames.")
    # Fractions a little past 1 are more likely an overshoot than a very dark 0-255 frame.
    white = 255 if values.max() > 16 or (values.max() > 1 and _are_whole(values)) else 1
    _require_range(frames.path, values, white)
    return white


def _are_whole(values: NDArray[Any]) -> bool:
    return values.dtype.kind != "f" or bool((values == values.round()).all())


def _require_range(path: Path, values: NDArray[Any], white: int) -> None:
    low, high = float(values.min()), float(values.max())
    if low < -1e-6 or high > white * (1 + 1e-6):  # resampling in float32 overshoots by this much
        raise InputError(
            f"The frames in {path} range from {low:g} to {high:g}. Give them in 0-255 or in "
            "[0, 1], without centring them: a model does that itself."
        )
