"""Runs written by worldlemma's own trainers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.run_folder import (
    DESCRIPTION,
    METRICS,
    RETURN_KEY,
    list_checkpoints,
    list_chunks,
    read_description,
)
from worldlemma._core.tensors import read_checkpoint
from worldlemma.dreamer import Architecture, WorldModel
from worldlemma.dreamer.architecture import ImageDecoder, ImageEncoder, Stack
from worldlemma.protocols import Checkpoint, Run
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import require_within
from worldlemma.runs.logs import ACTIONS, read_jsonl_returns, unless_unreadable
from worldlemma.runs.replay import note_torn, open_chunks
from worldlemma.runs.trainer import stamp

WORLD_MODEL = "world_model."
"""The prefix of the world model's weights in a Dreamer checkpoint."""


def open_native(path: Path) -> Run:
    """Open a folder that holds a run.json. It may still be training."""
    source = path / DESCRIPTION
    require_within(source, "bytes of settings", stamp(source)[1], limits.CONFIG_BYTES)
    description = read_description(path)
    load = _loader(description, source)
    checkpoints = tuple(
        Checkpoint(step, file, partial(load, file)) for step, file in list_checkpoints(path).items()
    )
    if not checkpoints:
        raise InputError(f"{path} has no checkpoint yet. Wait for the first, or train again.")
    chunks = list_chunks(path).values()
    notes = note_torn(chunks)
    unit = (
        "frames collected, without action repeat"
        if description["trainer"] == "dreamer"
        else ACTIONS
    )
    read = partial(read_jsonl_returns, path / METRICS, RETURN_KEY, unit=unit, notes=notes)
    returns = unless_unreadable(read, notes)
    return Run(
        path=path,
        trainer=f"worldlemma-{description['trainer']}",
        checkpoints=checkpoints,
        # Neighbouring chunks may come from different environments, so no clip spans two.
        replay=open_chunks([[chunk] for chunk in chunks]) if chunks else None,
        returns=returns,
        task=description["task"],
        notes=tuple(notes),
    )


def _loader(description: dict[str, Any], source: Path) -> Callable[[Path], Any]:
    trainer = description["trainer"]
    if trainer == "sac":  # imported late: the agents bring the whole of CSR-ADM with them
        return partial(import_module("worldlemma.agents.checkpoints").load_encoder, description)
    if trainer != "dreamer":
        raise InputError(f"{source} names the unknown trainer {trainer!r}. Upgrade worldlemma.")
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
