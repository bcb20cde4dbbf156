"""Checkpoints and nested training state as safetensors files, so loading runs no code.

Each file's metadata holds "sha256": the digest of the whole file, taken with zeros in place of
those 64 digits. It is verified on every read. Version 0.1 wrote none.
"""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.storage import write_file

_CHECKSUM, _BLANK = "sha256", "0" * 64


def pack(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """The bytes of a safetensors file. The tensors may be on any device and may share memory."""
    copies = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    file = io.BytesIO(safetensors.torch.save(copies))
    # safetensors would put the metadata in a random order, and equal weights deserve equal files.
    entries = {"__metadata__": {**metadata, _CHECKSUM: _BLANK}} | json.loads(_header(file))
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header, body = len(text).to_bytes(8, "little") + text, file.getbuffer()[file.tell() :]
    digest = hashlib.sha256(header)
    digest.update(body)
    return header.replace(_entry(_BLANK), _entry(digest.hexdigest())) + body


def unpack(content: bytes) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The inverse of `pack`. An `InputError` gives the reason alone: the caller names the file."""
    try:
        tensors = safetensors.torch.load(content)
    except (safetensors.SafetensorError, KeyError) as error:  # the second: a dtype that torch lacks
        raise InputError(str(error)) from error
    return tensors, _verified_metadata(io.BytesIO(content))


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
        with safetensors.safe_open(path, "pt") as file, path.open("rb") as content:
            metadata = _verified_metadata(content)
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            tensors = {name.removeprefix(prefix): file.get_tensor(name).clone() for name in names}
            return tensors, metadata
    except (OSError, safetensors.SafetensorError, InputError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy.") from error


def _verified_metadata(file: BinaryIO) -> dict[str, str]:
    """Of a file whose header safetensors has accepted."""
    text = _header(file)
    metadata: dict[str, str] = json.loads(text).get("__metadata__") or {}
    if (stored := metadata.pop(_CHECKSUM, None)) is not None:
        blanked = text.replace(_entry(stored), _entry(_BLANK))
        digest = hashlib.sha256(len(text).to_bytes(8, "little") + blanked)
        while piece := file.read(2**20):
            digest.update(piece)
        if digest.hexdigest() != stored:
            raise InputError("it is damaged, for its contents no longer match its checksum")
    return metadata


def _header(file: BinaryIO) -> bytes:
    return file.read(int.from_bytes(file.read(8), "little"))


def _entry(checksum: str) -> bytes:
    return f'"{_CHECKSUM}":"{checksum}"'.encode()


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
