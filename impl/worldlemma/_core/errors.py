"""The errors that a user can put right. The command exits with status 2 on them."""

from __future__ import annotations

import importlib
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message names what arrived and the remedy."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{module} is not installed. It comes with the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the worldlemma checkout.'
        ) from error
