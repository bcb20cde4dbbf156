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
from worldlemma.agents.settings import PRESETS, TrainConfig, configure

_MARK = "began_in_format"
_NOT_TUNING = {"task", "method", "steps", "seed", "noise", "reward_noise", "delta", "threads"}
_NOT_TUNING |= {"distractors", "spikes", "gaps", "frames"}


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
    for key, value in flatten_config(wanted).items():
        *parents, name = path = key.split(".")
        if path[0] not in _NOT_TUNING and any(value == preset[key] for preset in presets):
            reduce(getitem, parents, wanted)[name] = before[key]
    return config_from_json(TrainConfig, wanted), {_MARK: 1}
