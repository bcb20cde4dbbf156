"""Atomic writes and strict JSON, shared by everything that stores a result."""

from __future__ import annotations

import errno
import json
import math
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from worldlemma._core.errors import InputError


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message with a remedy."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space and run again." if full else "Choose a place you can write to."
        reason = error.strerror or error
        if isinstance(error, FileExistsError):  # from making a folder
            reason = f"{error.filename} is a file, not a folder"
        raise InputError(f"Cannot write {path}: {reason}. {remedy}") from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`, which replaces `path` once written in full."""
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    try:
        with explain_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def holding(lock: Path, busy: str) -> Iterator[None]:
    """Hold the file `lock`, making its folder. If another process has it, say `busy`."""
    with ExitStack() as stack:
        with explain_write_errors(lock.parent):
            lock.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise InputError(f"{busy} Wait for it, or stop it.") from None
        yield


def write_file(path: Path, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, atomically."""
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def strict_json(value: Any) -> Any:
    """Plain JSON data: arrays become lists, infinities "inf" and "-inf", and NaN null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return str(value) if isinstance(value, Path) else value


def write_json(path: Path, value: Any) -> None:
    """Write `value` as strict JSON, atomically."""
    write_file(path, json.dumps(strict_json(value), indent=1, allow_nan=False) + "\n")


def read_json(path: Path, *, newest_format: int) -> dict[str, Any]:
    """Read one of worldlemma's own versioned JSON files."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore or remove the file.") from error
    require_format(document.get("format") if isinstance(document, dict) else 0, newest_format, path)
    return dict(document)


def require_format(version: object, newest: int, source: object) -> None:
    """Refuse a stored format version that is missing, or later than this release knows."""
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{source} has no format version, so worldlemma did not write it.")
    if version > newest:
        raise InputError(f"{source} has format {version}. Upgrade worldlemma to open it.")
