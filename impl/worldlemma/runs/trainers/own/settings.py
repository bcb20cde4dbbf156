"""What the configuration of one of worldlemma's own runs tells an audit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from worldlemma._core.settings import config_from_json, flatten_config
from worldlemma.protocols import Role, Setting

_DREAMER: dict[Role, str] = {
    "learning_rate": "learning_rate",
    "actor_learning_rate": "behaviour_learning_rate",
    "critic_learning_rate": "critic_learning_rate",
    "gradient_clip": "gradient_clip",
    "precision": "precision",
    "train_ratio": "train_ratio",
    "latent_groups": "model.groups",
    "latent_classes": "model.classes",
    "free_bits": "free_bits",
    "dynamics_weight": "dynamics_weight",
    "representation_weight": "representation_weight",
    "decoder_weight": "decoder_weight",
    "reward_weight": "reward_weight",
    "continuation_weight": "continuation_weight",
    "entropy": "entropy",
    "horizon": "horizon",
    "discount": "discount",
}
_SAC: dict[Role, str] = {
    "actor_learning_rate": "sac.learning_rate",
    "critic_learning_rate": "sac.learning_rate",
    "train_ratio": "sac.updates_per_step",
    "entropy": "sac.target_entropy",
    "discount": "sac.discount",
}
_REPRESENTATIONS = {"raw": "sac", "stack": "sac", "dbc": "dbc", "dmbp": "dmbp"}
_REPRESENTATIONS |= {"dmbp-clean": "dmbp", "recurrent": "recurrent"}
"""Whose settings train each method's representation, if not the filter's."""


@dataclass(frozen=True)
class Recipe:
    """How a run was trained."""

    settings: dict[Role, Setting]
    updates: Callable[[int], int]
    """The gradient steps made by a step."""
    envs: int = 1


def _dreamer(stored: Mapping[str, Any]) -> Recipe:
    """The defaults are those of the preset that the run most resembles."""
    from worldlemma.dreamer.config import PRESETS, DreamerConfig

    config = config_from_json(DreamerConfig, stored)
    values = _flat(config)
    presets = (_flat(preset) for name, preset in PRESETS.items() if name != "debug")
    defaults = max(presets, key=lambda preset: sum(values[k] == preset[k] for k in preset))
    names = {role: name for role, name in _DREAMER.items() if name in values}
    if values.get("critic_learning_rate") is None:
        names["critic_learning_rate"] = names["actor_learning_rate"]
    elif defaults["critic_learning_rate"] is None:
        defaults["critic_learning_rate"] = defaults["behaviour_learning_rate"]
    settings = {role: Setting(name, values[name], defaults[name]) for role, name in names.items()}
    return Recipe(settings, config.updates_due, config.envs)


def _sac(stored: Mapping[str, Any]) -> Recipe:
    from worldlemma.agents.settings import TrainConfig

    config = config_from_json(TrainConfig, stored)
    values, defaults = _flat(config), _flat(TrainConfig(task=config.task))
    owner = _REPRESENTATIONS.get(config.method, "filter")
    names = _SAC.copy()
    names["learning_rate"] = f"{owner}.learning_rate"
    return Recipe(
        {role: Setting(name, values[name], defaults[name]) for role, name in names.items()},
        lambda step: math.floor(max(0, step - config.warmup) * config.sac.updates_per_step),
    )


def _flat(config: Any) -> dict[str, Any]:
    return flatten_config(asdict(config))


RECIPES = {"dreamer": _dreamer, "sac": _sac}
