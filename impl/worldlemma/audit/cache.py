"""What an audit keeps beside its report, so that auditing again measures only what is new."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from worldlemma._core.errors import InputError
from worldlemma._core.storage import read_json, strict_json, write_json
from worldlemma.audit.results import Measured

FORMAT = 2
CACHE_FOLDER = "measurements"
_MEASURING_CODE = ("audit/measures", "audit/playing", "audit/frames.py", "dreamer", "runs/trainers")
_SETTLED_SECONDS = 5  # two changes within the resolution of a clock would look like one
_MEASURED = TypeAdapter(Measured)


def digest(*parts: object) -> str:
    """A name for some JSON data."""
    return hashlib.sha256(json.dumps(strict_json(parts), sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, or of the names and contents of a folder's files."""
    try:
        if path.is_dir():
            files = sorted(file for file in path.rglob("*") if file.is_file())
            return digest([(file.relative_to(path), file_digest(file)) for file in files])
        status = path.stat()
        if time.time() - status.st_ctime < _SETTLED_SECONDS:
            return _hashed(path)
        return _remembered(path.resolve(), status.st_ino, status.st_size, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _hashed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=4096)
def _remembered(path: Path, *_unchanged: int) -> str:
    """A watcher audits again at each checkpoint, and must not read all the others each time."""
    return _hashed(path)


@cache
def code_digest(package: Path = Path(__file__).parents[1]) -> str:
    """Identifies the code that measures, so that values from two versions are never mixed."""
    roots = [package / name for name in _MEASURING_CODE]
    files = [file for root in roots for file in (root.rglob("*.py") if root.is_dir() else [root])]
    return digest([file_digest(file) for file in sorted(files)])


class MeasurementCache:
    """Small JSON files, each named after all that its content depends on.

    With no folder it keeps nothing. A damaged file counts as missing, and is made again.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.keeps = folder is not None

    def get(self, key: str) -> Measured | None:
        """A checkpoint's measurements."""
        with suppress(KeyError, ValueError):
            stored = self._read(key)
            if stored["sha256"] == digest(stored["measured"]):
                return _MEASURED.validate_python(stored["measured"])
        return None

    def put(self, key: str, measured: Measured) -> None:
        """Keep a checkpoint's measurements."""
        self._write(key, sha256=digest(asdict(measured)), measured=asdict(measured))

    def record(self, run: str, key: str, origin: str | None) -> None:
        """Note that the checkpoint under `key` is of the run with this digest of its inputs."""
        entries = self._read(f"run-{run}").get("entries") or []
        if [key, origin] not in entries:
            self._write(f"run-{run}", entries=[*entries, [key, origin]])

    def recorded(self, run: str) -> Iterator[tuple[Measured, str | None]]:
        """Those checkpoints with their `Run.origin`, in the order in which they were measured."""
        with suppress(TypeError, ValueError):
            for key, origin in self._read(f"run-{run}").get("entries") or []:
                if measured := self.get(key):
                    yield measured, origin

    def forget(self, run: str) -> None:
        """Drop that record, once a report holds what it lists."""
        if self._folder is not None:
            (self._folder / f"run-{run}.json").unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any]:
        if self._folder is not None:
            with suppress(InputError):
                return read_json(self._folder / f"{name}.json", newest_format=FORMAT)
        return {}

    def _write(self, name: str, **content: object) -> None:
        if self._folder is not None:
            write_json(self._folder / f"{name}.json", {"format": FORMAT, **content})
