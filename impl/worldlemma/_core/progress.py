"""How long computations report their progress."""

from collections.abc import Callable

Progress = Callable[[str, float, float], None]
"""Called with what is being done, the work finished so far, and the work in all."""


def silent(label: str, done: float, total: float) -> None:
    """Report nothing."""
