"""Which settings a run goes on with, when its folder already exists."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.run_folder import DESCRIPTION, read_description
from worldlemma._core.settings import config_from_json, flatten_config
from worldlemma.agents.checkpoints import TRAINER
from worldlemma.agents.presets import PRESETS, configure
from worldlemma.agents.settings import TrainConfig

_MARK = "began_in_format"
_RETUNED = (
    *("environments", "refresh_growth", "realign", "dbc.frames", "dmbp.unroll"),
    *("evaluate_every", "evaluation_episodes", "final_episodes"),
    *("sac.layer_norm", "sac.horizon", "sac.actor_every", "sac.policy_rate"),
    *("sac.discount", "sac.updates_per_step", "filter.updates_per_step", "filter.guarded"),
    *("action_repeat", "warmup_scale", "warmup_hold"),
    *("sac.bootstrap", "sac.entropy_per_action", "sac.initial_temperature"),
    *("recurrent.memory_dim", "recurrent.clips", "recurrent.length", "recurrent.burn_in"),
)
"""The settings that the presets of format 1 lacked, or gave other values."""


def is_format_1(stored: Mapping[str, Any]) -> bool:
    """Whether these settings were stored when the presets were plain SAC's."""
    return "environments" not in stored


def as_begun(config: TrainConfig, out: Path) -> tuple[TrainConfig, dict[str, Any]]:
    """The settings with which to train in `out`, and details to store with them.

    The command that began a run must also continue it. So where `config` leaves a setting to a
    preset, a run of format 1 keeps the value that its own presets gave.

    Raises:
        InputError: If the run there is longer than `config`.
    """
    if not (out / DESCRIPTION).exists():
        return config, {}
    description = read_description(out)
    stored = description["config"]
    if isinstance(steps := stored.get("steps"), int) and steps > config.steps:
        raise InputError(
            f"{out} holds a run of {steps} steps, which cannot be cut to {config.steps}. "
            f"Ask for at least {steps}, or choose another folder."
        )
    is_old = is_format_1(stored) or _MARK in (description.get("details") or {})
    if description["trainer"] != TRAINER or not is_old:
        return config, {}
    wanted, before = asdict(config), flatten_config(asdict(config_from_json(TrainConfig, stored)))
    presets = [flatten_config(asdict(configure(config.task, name))) for name in PRESETS]
    for key in _RETUNED:
        *parents, name = key.split(".")
        group = reduce(getitem, parents, wanted)
        if any(group[name] == preset[key] for preset in presets):
            group[name] = before[key]
    return config_from_json(TrainConfig, wanted), {_MARK: 1}
