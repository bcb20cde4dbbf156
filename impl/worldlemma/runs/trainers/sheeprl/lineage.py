"""Finding the folder that a resumed SheepRL run refers to, although both may have moved."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

_LEVELS = 4
"""A run's folder is logs/runs/ALGORITHM/TASK/RUN_NAME/version_N."""


def find_folder(version: Path, run_name: str, stored: Sequence[str]) -> Path | None:
    """The other version_N folder whose path had the parts `stored`.

    The stored path itself is not followed. Only its last parts are looked for, beside `version`.
    """
    here = version.resolve()
    candidates = [here.parent / stored[-1]] if tuple(stored[-2:-1]) == (run_name,) else []
    for depth in range(2, min(len(stored), len(here.parents), _LEVELS) + 1):
        candidates.append(here.parents[depth - 1].joinpath(*stored[-depth:]))
        if ".." in stored[-depth:] or any("\\" in part for part in stored[-depth:]):
            candidates.pop()
    found = (path for path in candidates if path != here and (path / "config.yaml").is_file())
    return next(found, None)
