"""Opening a checkpoint: as a policy to run, or as a model to audit."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.run_folder import list_checkpoints, read_description
from worldlemma._core.settings import config_from_json
from worldlemma._core.tensors import read_checkpoint
from worldlemma.agents.agent import Agent
from worldlemma.agents.audited import AuditedAgent
from worldlemma.agents.interaction import Spaces
from worldlemma.agents.settings import TrainConfig

TRAINER = "sac"


def load_policy(
    folder: str | Path, *, step: int | None = None, device: str | torch.device | None = "cpu"
) -> Agent:
    """The agent of a run folder at `step`, by default its last, as an `envs.Policy`."""
    description, paths = read_description(Path(folder)), list_checkpoints(Path(folder))
    if description["trainer"] != TRAINER:
        raise InputError(f"{folder} holds a {description['trainer']} run. Give a run of SAC.")
    if not paths or (step is not None and step not in paths):
        wanted = "" if step is None else f" at step {step}"
        raise InputError(f"{folder} has no checkpoint{wanted}. Its steps are {list(paths)}.")
    path = paths[max(paths) if step is None else step]
    return _load(description, path, read_checkpoint(path), resolve_device(device))


def load_encoder(description: Mapping[str, Any], path: Path) -> AuditedAgent:
    """A checkpoint's agent, for the audit. Weights that are not finite load as they are."""
    tensors = read_checkpoint(path)
    agent = _load(description, path, tensors, torch.device("cpu"))
    return AuditedAgent(agent, whole=agent.learner.other_tensors().keys() <= tensors.keys())


def _load(
    description: Mapping[str, Any], path: Path, tensors: Mapping[str, Tensor], device: torch.device
) -> Agent:
    try:
        config = config_from_json(TrainConfig, description["config"])
        agent = Agent(config, config_from_json(Spaces, description["details"]["spaces"]), device)
        agent.load(tensors)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{path} does not fit the run's run.json: {problem}. Restore both from a copy."
        ) from error
    return agent
