"""The weights of worldlemma's own Dreamer, which need no renaming."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.run_folder import DESCRIPTION
from worldlemma._core.tensors import read_checkpoint
from worldlemma.dreamer import Architecture
from worldlemma.dreamer.architecture import ImageDecoder, ImageEncoder, Stack
from worldlemma.dreamer.loaded import MISFITS, ActorShape, CriticShape, LoadedAgent
from worldlemma.dreamer.policy import Choice
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import require_within
from worldlemma.runs.settings import Settings

WORLD_MODEL = "world_model."
"""The prefix of the world model's weights in a Dreamer checkpoint."""
_ACTOR_UNIMIX = 0.01


def dreamer_loader(description: Mapping[str, Any], source: Path) -> Callable[[Path], LoadedAgent]:
    """The function that loads any checkpoint of the run whose run.json, `source`, says this."""
    try:
        architecture = Architecture.from_dict(description["details"]["architecture"])
    except (KeyError, TypeError, InputError) as error:
        message = f"{source} does not describe the model ({error}). Restore it from a copy."
        raise InputError(message) from error
    require_within(source, "layers in one part", _depth(architecture), limits.LAYERS)
    return partial(_load, architecture, Settings(description, str(source), "config."))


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


def _load(architecture: Architecture, config: Settings, file: Path) -> LoadedAgent:
    weights = read_checkpoint(file)
    try:
        agent = LoadedAgent(architecture, _under(weights, WORLD_MODEL))
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except MISFITS as error:
        raise InputError(
            f"Cannot load {file}: no model has the sizes in {DESCRIPTION}. Restore it from a copy."
        ) from error
    agent.interface = replace(agent.interface, padded_frames=True)
    if actor := _under(weights, "behaviour.actor."):
        with agent.optional("actor"):
            choice = Choice(architecture.actions, _ACTOR_UNIMIX)
            agent.add_actor(ActorShape(_stack(architecture, config), (choice,)), actor)
    if critic := _under(weights, "behaviour.critic."):
        with agent.optional("critic"):
            agent.discount = config.get("discount", float)
            shape = CriticShape(_stack(architecture, config), architecture.reward_bins)
            agent.add_critic(shape, critic)
    return agent


def _under(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _stack(architecture: Architecture, config: Settings) -> Stack:
    """The hidden layers of the actor, and of the critic."""
    width, layers = (
        config.get("model.behaviour_hidden", int),
        config.count("model.behaviour_layers"),
    )
    return Stack((width,) * layers, architecture.prior.style)
