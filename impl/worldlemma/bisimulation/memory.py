"""Problems that do not fit in the memory that this process may use."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from worldlemma._core.errors import InputError

_REMEDY = "Drop negligible probabilities, use fewer states, or allow the process more memory."
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class TooLargeError(InputError, MemoryError):
    """The problem needs more memory than there is."""


def require_room(needed: int) -> None:
    """Refuse before allocating: past a container's or Slurm's limit, the process is just killed."""
    if needed > (limit := min(_limits(), default=math.inf)):
        raise TooLargeError(
            f"The transport plans need {needed / 1e9:.2g} GB, which is too large for the "
            f"{limit / 1e9:.2g} GB that this process may use. {_REMEDY}"
        )


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Give a failed allocation a remedy. Also a decorator."""
    try:
        yield
    except TooLargeError:
        raise
    except MemoryError as error:
        raise TooLargeError(f"The problem is too large for the memory left. {_REMEDY}") from error


def _limits() -> Iterator[int]:
    """The machine's memory, and the limit of each control group that the process is in."""
    if sys.platform != "win32":  # where too large an array fails at once
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # versions 2 and 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # no limit, or "max"
                    yield int((_GROUPS / controllers / folder / name).read_text())
