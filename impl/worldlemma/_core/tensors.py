"""Checkpoints and nested training state as safetensors files, so loading runs no code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.storage import write_file


def pack(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """The bytes of a safetensors file. The tensors may be on any device and may share memory."""
    copies = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, dict(metadata))


def unpack(content: bytes) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The inverse of `pack`. An `InputError` gives the reason alone: the caller names the file."""
    try:
        tensors = safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise InputError(str(error)) from error
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def write_checkpoint(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write named tensors atomically."""
    write_file(path, pack(tensors, metadata))


def read_checkpoint(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, on the CPU and without that prefix."""
    tensors, _ = _read(path, prefix)
    return tensors


def write_state(path: Path, state: Any) -> None:
    """Write dicts, lists and tuples of tensors, arrays, numbers, strings and None, atomically."""
    tensors: dict[str, Tensor] = {}
    write_checkpoint(path, tensors, {"tree": json.dumps(_split(state, tensors))})


def read_state(path: Path) -> Any:
    """What `write_state` was given, with its tensors on the CPU."""
    tensors, metadata = _read(path, "")
    try:
        return _join(json.loads(metadata["tree"]), tensors)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} holds no training state. Restore it from a copy.") from error


def _read(path: Path, prefix: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name.removeprefix(prefix): file.get_tensor(name).clone() for name in names}
            return tensors, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy.") from error


def _split(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Move the arrays of `value` into `tensors`, and describe the rest as JSON data."""
    if isinstance(value, Tensor | np.ndarray):
        name = str(len(tensors))
        is_tensor = isinstance(value, Tensor)
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor" if is_tensor else "array": name}
    if isinstance(value, Mapping):
        return {"dict": [[key, _split(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_split(item, tensors) for item in value]}
    return value.item() if isinstance(value, np.generic) else value


def _join(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"dict": pairs}:
            return {key: _join(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_join(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_join(item, tensors) for item in items)
    return node
