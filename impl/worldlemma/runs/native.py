"""Runs written by worldlemma's own trainers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from worldlemma._errors import InputError
from worldlemma.dreamer import Architecture, WorldModel
from worldlemma.protocols import Checkpoint, Run
from worldlemma.runs.logs import read_jsonl_returns
from worldlemma.runs.replay import open_chunks
from worldlemma.training.folder import (
    DESCRIPTION,
    METRICS,
    RETURN_KEY,
    list_checkpoints,
    list_chunks,
    read_description,
)
from worldlemma.training.tensors import read_checkpoint

WORLD_MODEL = "world_model."
"""The prefix of the world model's weights in a Dreamer checkpoint."""


def open_native(path: Path) -> Run:
    """Open a folder that holds a run.json. It may still be training."""
    description = read_description(path)
    load = _loader(description, path / DESCRIPTION)
    checkpoints = tuple(
        Checkpoint(step, file, partial(load, file)) for step, file in list_checkpoints(path).items()
    )
    if not checkpoints:
        raise InputError(f"{path} has no checkpoint yet. Wait for the first, or train again.")
    # Neighbouring chunks may come from different environments, so no clip spans two.
    chains = [[chunk] for chunk in list_chunks(path).values()]
    notes: list[str] = []
    returns = read_jsonl_returns(path / METRICS, RETURN_KEY, notes=notes)
    return Run(
        path=path,
        trainer=f"worldlemma-{description['trainer']}",
        checkpoints=checkpoints,
        replay=open_chunks(chains) if chains else None,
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
    return partial(_load_world_model, architecture)


def _load_world_model(architecture: Architecture, file: Path) -> WorldModel:
    weights = read_checkpoint(file, WORLD_MODEL)
    try:
        return WorldModel.from_weights(architecture, weights)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
