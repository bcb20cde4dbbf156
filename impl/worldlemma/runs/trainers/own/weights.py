"""The weights of worldlemma's own Dreamer, which need no renaming."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.run_folder import DESCRIPTION
from worldlemma._core.tensors import read_checkpoint
from worldlemma.dreamer import Architecture, WorldModel
from worldlemma.dreamer.architecture import ImageDecoder, ImageEncoder, Stack
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import require_within

WORLD_MODEL = "world_model."
"""The prefix of the world model's weights in a Dreamer checkpoint."""


def dreamer_loader(description: Mapping[str, Any], source: Path) -> Callable[[Path], WorldModel]:
    """The function that loads any checkpoint of the run whose run.json, `source`, says this."""
    try:
        architecture = Architecture.from_dict(description["details"]["architecture"])
    except (KeyError, TypeError, InputError) as error:
        message = f"{source} does not describe the model ({error}). Restore it from a copy."
        raise InputError(message) from error
    require_within(source, "layers in one part", _depth(architecture), limits.LAYERS)
    return partial(_load_world_model, architecture)


def _depth(architecture: Architecture) -> int:
    """The most layers that any part of the model has."""
    depths = [architecture.recurrence.block_layers]
    for part in vars(architecture).values():
        if isinstance(part, Stack):
            depths.append(len(part.widths))
        elif isinstance(part, ImageEncoder | ImageDecoder):
            depths.append(len(part.channels) * (1 + 2 * max(part.residual_blocks, 0)))
        if isinstance(part, ImageDecoder):
            depths.append(len(part.stoch_widths))
    return max(depths)


def _load_world_model(architecture: Architecture, file: Path) -> WorldModel:
    weights = read_checkpoint(file, WORLD_MODEL)
    try:
        return WorldModel.from_weights(architecture, weights)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot load {file}: no model has the sizes in {DESCRIPTION}. Restore it from a copy."
        ) from error
