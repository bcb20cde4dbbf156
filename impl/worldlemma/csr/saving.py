"""The stored form of denoisers and filters: one safetensors file, with JSON in its header.

Loading runs no code from the file, and checks every tensor against the model it describes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from worldlemma._core import tensors as stored
from worldlemma._core.errors import InputError
from worldlemma._core.storage import require_format, strict_json
from worldlemma.csr.checks import whole_number
from worldlemma.csr.diffusion.asynchronous import SCHEDULE, AsynchronousDiffusion
from worldlemma.csr.sensors.survey import KINDS, Sensors
from worldlemma.csr.units import Units

FORMAT = 3
MAX_BYTES = 2**31


def pack(kind: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """The bytes of a file that holds a `kind` of object."""
    header = json.dumps(strict_json({"format": FORMAT, "kind": kind, **description}))
    return stored.pack(tensors, {"worldlemma": header})


def read(path: Path) -> bytes:
    """The file's bytes, if there are not too many."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB, too large for a saved model.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


@contextmanager
def unpacked(
    content: bytes, kind: str, source: str
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Yield the description and the tensors. If they prove unusable, say so about `source`."""
    try:
        tensors, metadata = stored.unpack(content)
        description = json.loads(metadata["worldlemma"])
        require_format(description["format"], FORMAT, "it")
        if description["kind"] != kind:
            raise InputError(f"it holds a {description['kind']}")
        yield description, tensors
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"Cannot load a {kind} from {source}: {' '.join(problem.split())[:300].rstrip('.')}. "
            f"Use a file written by {kind}.save."
        ) from error


def require_finite(tensors: Mapping[str, Tensor]) -> None:
    """Refuse weights that hold NaN or infinity."""
    if not all(torch.isfinite(value).all() for value in tensors.values()):
        raise InputError("it holds values that are not finite")


def restore(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load the weights, which must fit the model and hold only values that training can give."""
    model.load_state_dict(weights)
    for name, part in model.named_modules():
        if isinstance(part, AsynchronousDiffusion):
            whole_number(part.delta, "delta", 1, SCHEDULE.steps)
        if isinstance(part, AsynchronousDiffusion | Units) and (part.scale <= 0).any():
            raise InputError(f"the scale of {name} is not positive")
        if isinstance(part, Sensors) and not set(part.kinds.tolist()) <= set(range(len(KINDS))):
            raise InputError("a channel is of an unknown kind")


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with `prefix` put before each name."""
    return {prefix + name: value for name, value in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names begin with `prefix`, without it."""
    return {
        name.removeprefix(prefix): value
        for name, value in tensors.items()
        if name.startswith(prefix)
    }
