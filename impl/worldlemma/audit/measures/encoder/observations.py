"""Observations as a user's encoder takes them, turned into inputs that can be moved a little."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.encoder.checked import RowEncoder, agree
from worldlemma.audit.measures.encoder.outputs import latent_of
from worldlemma.audit.measures.inputs import Repeats, as_float, evenly_spaced

Array = Tensor | NDArray[Any]
Observations = Array | Mapping[str, Array]

_TRIED = 8  # inputs on which two ways to call an encoder are compared


@dataclass(frozen=True)
class Adapted:
    """Images (B, C, H, W) or vectors (B, D), and the user's encoder as a function of them."""

    stored: Tensor
    encode: RowEncoder
    notes: tuple[str, ...] = ()
    uses_rows: bool = False
    continuous: bool = True


def adapt(encode: Callable[[Any], Any], observations: Observations) -> Adapted:
    """Take a dictionary apart, and put channels first. `from_integers` is the step after."""
    if isinstance(observations, Mapping):
        adapted = _from_keys(encode, {key: _tensor(x) for key, x in observations.items()})
    else:
        adapted = Adapted(_tensor(observations), lambda x, _rows: encode(x))
    shape = adapted.stored.shape
    if len(shape) == 1:
        return replace(
            adapted,
            stored=adapted.stored[:, None],
            encode=lambda x, rows: adapted.encode(x[:, 0], rows),
        )
    if len(shape) == 4 and shape[3] <= 4 < min(shape[1:3]):
        return replace(
            adapted,
            stored=adapted.stored.permute(0, 3, 1, 2),
            encode=lambda x, rows: adapted.encode(x.permute(0, 2, 3, 1), rows),
        )
    return adapted


def _tensor(array: Array) -> Tensor:
    try:
        return array if isinstance(array, Tensor) else torch.tensor(np.array(array))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The inputs hold a {type(array).__name__} that is not an array of numbers. "
            "Give one array, or a dictionary of arrays, with a row for each input."
        ) from error


def _from_keys(encode: Callable[[Any], Any], parts: dict[str, Tensor]) -> Adapted:
    """The largest image is moved, or else all the floats. The rest stay as each row has them."""
    if len({x.shape[:1] for x in parts.values()}) != 1 or any(x.ndim == 0 for x in parts.values()):
        shapes = {key: tuple(x.shape) for key, x in parts.items()}
        raise InputError(f"The observations have shapes {shapes}. Give each a row for each input.")
    images = [key for key, x in parts.items() if x.ndim == 4]
    floats = [key for key, x in parts.items() if x.is_floating_point()]
    whole = bool(images) or not floats
    moved = [max(images or parts, key=lambda key: parts[key].numel())] if whole else floats
    flat = [parts[key].reshape(len(parts[key]), -1) for key in moved]
    held = [key for key in parts if key not in moved]

    def encode_rows(x: Tensor, rows: Tensor) -> Any:
        given = {key: parts[key][rows].to(x.device) for key in held}
        if x.is_floating_point():
            given |= {key: y.to(x.dtype) for key, y in given.items() if y.is_floating_point()}
        pieces = [x] if whole else x.split([part.shape[1] for part in flat], dim=1)
        for key, piece in zip(moved, pieces, strict=True):
            given[key] = piece.reshape(len(x), *parts[key].shape[1:]).clone()
        return encode({key: given[key] for key in parts})

    note = f"Derivatives are taken along {', '.join(moved)}, with {', '.join(held)} held fixed."
    stored = parts[moved[0]] if images else torch.cat(flat, dim=1)
    return Adapted(stored, encode_rows, (note,) if held else (), uses_rows=bool(held))


def from_integers(adapted: Adapted, device: torch.device, dtype: torch.dtype) -> Adapted:
    """Find the floats that give what the encoder gives on integers. Call in `measuring_mode`.

    Bytes are measured on the scale [0, 1]. Integers that no floats stand in for are codes.
    """
    stored, encode = adapted.stored, adapted.encode
    distinct = Repeats.of(stored).kept.cpu()
    rows = distinct[evenly_spaced(len(distinct), _TRIED)]
    try:
        expected = latent_of(encode(stored[rows].to(device), rows))[0]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Inputs are {stored.dtype}, and the encoder fails on them: {error}. Give floats on "
            "the scale that it expects, such as frames.permute(0, 3, 1, 2) / 255."
        ) from error
    are_bytes = stored.dtype == torch.uint8
    scale = 255 if are_bytes else 1
    per_unit = ("Bytes are scaled to [0, 1], and derivatives are per unit of that.",) * are_bytes
    floats = as_float(stored[rows].to(device), dtype)
    candidates: list[RowEncoder] = [lambda x, rows: encode(scale * x, rows), encode]
    for candidate in candidates:
        with suppress(Exception):  # as from a look-up table, which takes no floats
            found, moved = (
                latent_of(candidate(floats + offset, rows))[0] for offset in (0, 0.25 / scale)
            )
            rounds = torch.equal(moved, found) and not (found == found[0]).all()
            if agree(found, expected, 1e-4) and not rounds:
                return replace(adapted, encode=candidate, notes=adapted.notes + per_unit)
    return replace(
        adapted,
        encode=lambda x, rows: encode((scale * x).round().to(stored.dtype), rows),
        continuous=False,
    )
