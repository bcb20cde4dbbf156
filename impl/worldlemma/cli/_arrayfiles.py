"""An .npy or .npz file as data to denoise, flat data sets in D4RL's layout included."""

from __future__ import annotations

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.storage import atomic_path
from worldlemma.cli._datafiles import Array, DataFile, Selection
from worldlemma.runs.formats.arrays import StoredArray, list_arrays, verify_archive

_ENDINGS = ("terminals", "timeouts", "terminations", "truncations", "dones")


def from_arrays(path: Path, wanted: Selection) -> DataFile:
    """The array to denoise, with the actions, times and ends of episodes stored beside it."""
    if wanted.episode_column is not None:
        raise InputError(
            "--episode-column is for tables. Shape arrays (episodes, steps, channels), or store "
            "terminals and timeouts beside them."
        )
    stored = list_arrays(path)
    endings = [name for name in _ENDINGS if name in stored]
    inputs = [] if wanted.actions is None else wanted.actions.split(",")
    key = wanted.columns
    if endings and key in (None, "observations") and "observations" in stored:
        key, inputs = "observations", inputs or [name for name in stored if name == "actions"]
    key = _key(path, stored, key, [*inputs, *filter(None, [wanted.time_column])])
    if key:  # the other members will be copied
        verify_archive(path)
    array = stored[key].read()
    if not 1 <= array.ndim <= 3 or not array.size or array.dtype.kind not in "fiu":
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}. Give real numbers shaped (rows,), "
            "(rows, channels) or (episodes, steps, channels)."
        )
    leading = array.shape[: max(array.ndim - 1, 1)]
    count = int(np.prod(leading))

    def beside(*names: str) -> Array:
        for name in names:
            if stored[name].shape[: len(leading)] != leading:
                raise InputError(f"{path}: {name!r} has shape {stored[name].shape}, not {leading}.")
        return np.hstack(
            [np.zeros((count, 0)), *(stored[n].read().reshape(count, -1) for n in names)]
        )

    values, actions = array.reshape(count, -1).astype(np.float64), beside(*inputs)
    times = None if wanted.time_column is None else beside(wanted.time_column)[:, 0]
    ends = np.asarray(beside(*endings).any(1))
    ends[leading[-1] - 1 :: leading[-1]] = True
    lasts, notes = np.flatnonzero(ends), []
    episodes = np.split(np.arange(count), lasts[:-1] + 1)
    if endings:
        notes.append(f"Split at {' and '.join(endings)}. Actions: {', '.join(inputs) or 'none'}.")

    # Each next observation is a copy of the following row, so it must get that row's estimate.
    following = None
    if endings and (twin := f"next_{key}") in stored and stored[twin].shape == array.shape:
        later = beside(twin)
        if np.array_equal(later[:-1][~ends[:-1]], values[1:][~ends[:-1]], equal_nan=True):
            following = np.arange(count) + 1
            following[lasts] = count + np.arange(len(lasts))
            episodes = [np.append(rows, following[rows[-1]]) for rows in episodes]
            values, actions = (
                np.vstack([values, later[lasts]]),
                np.vstack([actions, actions[lasts]]),
            )
            if times is not None:
                times = np.append(times, times[lasts] + np.median(np.abs(np.diff(times))))
            notes.append(f"{twin} is denoised to match.")
        else:
            notes.append(f"{twin} is copied unchanged: it does not repeat the following rows.")

    def write(out: Path, results: Array) -> None:
        replaced = {key: results[:count]}
        if following is not None:
            replaced[f"next_{key}"] = results[following]
        dtype = array.dtype if array.dtype.kind == "f" else np.dtype(np.float64)
        _write(path, out, {k: v.reshape(array.shape).astype(dtype) for k, v in replaced.items()})

    return DataFile(
        values=values,
        actions=actions,
        times=times,
        names=[f"channel {index}" for index in range(values.shape[1])],
        episodes=episodes if wanted.sequence or endings or array.ndim == 3 else [],
        copied=[],
        notes=notes,
        suffix=".npz" if key else ".npy",
        write=write,
    )


def _key(path: Path, stored: Mapping[str, StoredArray], key: str | None, others: list[str]) -> str:
    candidates = [name for name in stored if name not in others] if key is None else [key]
    listed = ", ".join(filter(None, stored)) or "none"
    if missing := [name for name in (*candidates, *others) if name not in stored]:
        raise InputError(f"{path} has no array {missing[0]!r}. Its named arrays: {listed}.")
    if len(candidates) != 1:
        raise InputError(
            f"{path} must hold one array of numbers, or --columns must name one. It has: {listed}."
        )
    return candidates[0]


def _write(source: Path, out: Path, replaced: Mapping[str, Array]) -> None:
    """An .npy file, or the archive `source` with some members replaced and the rest copied."""
    with atomic_path(out) as partial, partial.open("wb") as file:
        if "" in replaced:
            np.save(file, replaced[""])
            return
        with (
            zipfile.ZipFile(source) as old,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                with old.open(name) as original, new.open(name, "w", force_zip64=True) as member:
                    if (key := name.removesuffix(".npy")) in replaced:
                        np.save(member, replaced[key])
                    else:
                        shutil.copyfileobj(original, member)
