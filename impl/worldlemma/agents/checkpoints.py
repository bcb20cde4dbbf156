"""Opening a checkpoint: as a policy to run, or as a model to audit."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.run_folder import list_checkpoints, read_description
from worldlemma._core.settings import config_from_json
from worldlemma._core.tensors import read_checkpoint
from worldlemma.agents.agent import Agent
from worldlemma.agents.causal import CausalFrontEnd
from worldlemma.agents.interaction import Spaces
from worldlemma.agents.settings import TrainConfig
from worldlemma.protocols import Encoder, Trace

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
    return _load(description, paths[max(paths) if step is None else step], resolve_device(device))


def load_encoder(description: Mapping[str, Any], path: Path) -> Encoder:
    """What the audit measures of a checkpoint: the representation that the method learns.

    That is the filter's features for CSR-ADM and its ablations, the latent for DBC, and the
    actor's last hidden layer for the rest, and for reward denoising, which learns no other.
    """
    agent = _load(description, path, torch.device("cpu"))
    front_end = agent.front_end
    if isinstance(front_end, CausalFrontEnd) and agent.config.method != "reward-denoising":
        return _FilterModel(front_end)
    return _LearnerEncoder(agent)


def _load(description: Mapping[str, Any], path: Path, device: torch.device) -> Agent:
    tensors = read_checkpoint(path)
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


class _LearnerEncoder:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def encode(self, inputs: Tensor) -> Tensor:
        """The representation of observations (B, D), each taken as an episode's first."""
        no_action = inputs.new_zeros(len(inputs), self._agent.spaces.action_dim)
        return self._agent.represent(self._agent.front_end.advance(None, inputs, no_action)[0])


class _FilterModel(nn.Module):
    """A `protocols.SequenceModel`. A step's context is the state before it and the action."""

    def __init__(self, front_end: CausalFrontEnd) -> None:
        super().__init__()
        self._front_end, self._filter = front_end, front_end.filter
        self.model = self._filter.model  # registered, so that it moves with this module

    def encode(self, inputs: Tensor) -> Tensor:
        """The features of observations (B, D), each taken as an episode's first."""
        no_action = inputs.new_zeros(len(inputs), self._filter.action_dim)
        return self._front_end.advance(None, inputs, no_action)[0]

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        state, actions = context.split([self._filter.state_dim, self._filter.action_dim], dim=1)
        return self._filter.advance(state, inputs, actions)[0]

    def trace(self, inputs: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor) -> Trace:
        sizes = (self._filter.obs_dim,), (self._filter.action_dim,)
        if (inputs.shape[2:], actions.shape[2:]) != sizes:
            raise InputError(f"The filter needs observations and actions of shapes {sizes}.")
        state, steps = inputs.new_zeros(len(inputs), self._filter.state_dim), []
        for t in range(inputs.shape[1]):
            state = state * ~is_first[:, t, None]
            context = torch.cat([state, actions[:, t]], dim=1)
            prior, reward = self._filter.anticipate(state, actions[:, t])
            posterior, _, state = self._filter.advance(state, inputs[:, t], actions[:, t])
            steps.append((context, posterior, prior, reward.float()))
        context, posterior, prior, reward = (torch.stack(x, 1) for x in zip(*steps, strict=True))
        # Denoising is meant to move away from the input, so it is not scored as a reconstruction.
        return Trace(context, posterior, prior, reconstruction=None, reward=reward)
