"""The most that a reader accepts, and how it words a refusal.

Each limit is far above real use and is checked before the memory or time is spent.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

from worldlemma._core.errors import InputError

ARRAY_BYTES = 8 * 2**30
"""One weight, or one sample of frames, in memory."""
INFLATED_BYTES = 32 * 2**30
"""One compressed array, once decompressed. It is streamed, never held."""
ROW_BYTES = 64 * 2**20
"""One frame or vector."""
ROWS = 2**31
"""Steps in one replay file."""
ARCHIVE_MEMBERS = 100_000
PICKLE_INSTRUCTIONS = 2_000_000
NESTING = 64
"""Levels in a configuration file, and containers that a pickle is filling at once."""
CONFIG_BYTES = 2**20
LAYERS = 256
"""Layers in one part of a model."""

# What parsers raise on bytes that are not what they expect.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    BadZipFile,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to make sense of `path` into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        reason = error.strerror or error
        raise InputError(
            f"Cannot read {path}: {reason}. Check that it is there and readable."
        ) from error
    except _MALFORMED as error:
        reason = str(error)[:300] if type(error) is ValueError else "it is damaged or cut short"
        raise InputError(f"Cannot read {path}: {reason}. Restore it from a copy.") from error


def require_within(path: Path, what: str, size: int, limit: int) -> None:
    """Refuse a file that asks for more than a limit allows."""
    if size > limit:
        raise InputError(
            f"{path} is past the limit on {what}: {size:,} where {limit:,} is allowed. "
            "If it is not damaged, use a smaller file."
        )
