"""Checking the action that a pixel environment is given."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Space

from worldlemma._core.errors import InputError


def action_index(action: int, space: Space[Any]) -> int:
    """`action` as one of a discrete space's. A game would count a negative one from the end."""
    if (index := int(action)) not in space:
        raise InputError(f"There is no action {index} in {space}. Actions count from 0.")
    return index
