"""A checkpoint file, from `pickle` or `torch.save`, whose arrays are read only when asked for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.runs.formats.arrays import Span, StoredArray, list_archive
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.formats.pickles import Instance, read_pickle

_STORAGES = {
    **{"Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": "<u2", "Bool": "b1"},
    **{"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1"},
}
# From torch.compile, Lightning Fabric, data parallelism, sharding and activation checkpointing.
_WRAPPERS = (
    *("_orig_mod", "_forward_module", "module"),
    *("_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
)
_OBSERVATION_NAMED_MODULE = ("mean_layer", "module")  # dreamerv3-torch names heads by their keys
_CHECKED_AT_ONCE = 2**26  # a longer pickle holds a replay buffer, and listing should stay quick


class CheckpointFile:
    """The structure of a checkpoint.

    Attributes:
        contents: What was saved, as `read_pickle` gives it. `array` interprets its leaves.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, Span] = {}
        with reading(path):
            with path.open("rb") as file:
                is_archive = file.read(2) == b"PK"
            if is_archive:  # torch.save puts every member in one folder
                members = list_archive(path).items()
                self._members = {name.partition("/")[2]: span for name, span in members}
                span = self._members["data.pkl"]
                if span.coding == "raw" and span.size < _CHECKED_AT_ONCE:
                    span.verify()
            else:
                span = Span(path, 0, path.stat().st_size)
        self.contents = read_pickle(span)

    def verify(self) -> None:
        """Check every checksum that the file has."""
        with reading(self.path):
            for span in self._members.values():
                span.verify()

    def section(self, *keys: str) -> Any:
        """What lies under `keys`, one a level, or None."""
        value = self.contents
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def arrays(self, section: Mapping[Any, Any]) -> dict[str, StoredArray]:
        """The named arrays among the values of `section`."""
        found = {name: self.array(value) for name, value in section.items() if type(name) is str}
        return {name: array for name, array in found.items() if array is not None}

    def module_state(self, section: Any) -> dict[str, StoredArray]:
        """A torch `state_dict`, without what compiling or wrapping a module adds to its names."""
        state: dict[str, StoredArray] = {}
        for name, array in self.arrays(section if isinstance(section, dict) else {}).items():
            plain = ".".join(
                part
                for parent, part in pairwise(["", *name.split(".")])
                if part not in _WRAPPERS or (parent, part) == _OBSERVATION_NAMED_MODULE
            )
            if plain in state:
                raise InputError(
                    f"{self.path} holds {plain} twice, wrapped and not. Save it with one of them."
                )
            state[plain] = array
        return state

    def array(self, value: Any) -> StoredArray | None:
        """The NumPy array, JAX array or tensor that `value` stands for, if it is one."""
        if not isinstance(value, Instance):
            return None
        with reading(self.path):
            match value.name.rpartition(".")[2]:
                case "_reconstruct":
                    return _numpy_array(*value.state[1:])
                case "_reconstruct_array":
                    return _numpy_array(*value.arguments[2][1:])
                case "_frombuffer":
                    return _buffer_array(*value.arguments)
                case "scalar":
                    return _numpy_array((), value.arguments[0], False, value.arguments[1])
                case "_rebuild_tensor_v2":
                    return self._tensor(*value.arguments[:4])
                case "_rebuild_parameter":
                    return self._tensor(*value.arguments[0].arguments[:4])
        return None

    def count(self, value: Any) -> int | None:
        """`value` as a whole number from zero up, whether a Python, NumPy or torch scalar."""
        if (array := self.array(value)) is not None and math.prod(array.shape) == 1:
            value = array.read().item()
        whole = type(value) is int or (type(value) is float and value.is_integer())
        return int(value) if whole and 0 <= value < 2**62 else None

    def _tensor(
        self, storage: Instance, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> StoredArray:
        _, kind, key, *_ = storage.arguments
        kind = kind.name.removeprefix("torch.").removesuffix("Storage")
        dtype, span = np.dtype(_STORAGES[kind]), self._members["data/" + key]
        axes = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        array = StoredArray(span, shape, dtype, 0, _unless_in_order(axes), kind == "BFloat16")
        expected = 1
        for axis in reversed(axes):
            if shape[axis] > 1 and strides[axis] != expected:
                raise ValueError("it holds a tensor that skips or repeats elements")
            expected *= shape[axis]
        if span.coding != "raw" or (offset, array.nbytes) == (0, span.size):
            return array
        if type(offset) is not int or not 0 <= offset * dtype.itemsize <= span.size - array.nbytes:
            raise EOFError
        view = Span(self.path, span.offset + offset * dtype.itemsize, array.nbytes)
        return replace(array, source=view)


def numpy_dtype(described: Instance) -> np.dtype[Any]:
    """The type that a pickled `numpy.dtype` stands for. bfloat16 gives uint16, for its bits."""
    code = "u2" if _is_bfloat16(described) else described.arguments[0]
    if not (type(code) is str and code[0] in "biuf" and code[1:] in ("1", "2", "4", "8")):
        raise ValueError("it holds an array of something other than numbers")
    return np.dtype((">" if described.state[1] == ">" else "<") + code)


def _is_bfloat16(described: Instance) -> bool:
    code = described.arguments[0]
    return isinstance(code, Instance) and code.name.endswith(".bfloat16")


def _numpy_array(
    shape: tuple[int, ...], dtype: Instance, fortran: bool, data: Any
) -> StoredArray | None:
    if not isinstance(data, Span):  # an array of objects, or an empty one
        return None
    axes = _unless_in_order(tuple(reversed(range(len(shape))))) if fortran else None
    return StoredArray(data, shape, numpy_dtype(dtype), 0, axes, _is_bfloat16(dtype))


def _buffer_array(
    data: Any, dtype: Instance, shape: tuple[int, ...], order: str, axes: Any = None
) -> StoredArray | None:
    """Protocol 5. Under order "K" the shape is as stored, and `axes` transposes it."""
    array = _numpy_array(shape, dtype, order == "F", data)
    if array is None or axes is None:
        return array
    stored_order = tuple(axes.index(axis) for axis in range(len(array.shape)))
    return replace(array, shape=tuple(shape[axis] for axis in axes), axes=stored_order)


def _unless_in_order(axes: tuple[int, ...]) -> tuple[int, ...] | None:
    return None if list(axes) == sorted(axes) else axes
