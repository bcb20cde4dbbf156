"""The settings with which each task is trained, unless the user gives others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.settings import apply_overrides
from worldlemma.agents.settings import (
    DBCSettings,
    DMBPSettings,
    FilterSettings,
    RecurrentSettings,
    SACSettings,
    TrainConfig,
)
from worldlemma.envs.tasks import body_of

PRESETS: dict[str, dict[str, Any]] = {
    "small": {
        "environments": 4,
        "refresh_growth": 0.1,
        "realign": True,
        "sac": SACSettings(
            entropy_per_action=-2.0,
            layer_norm=True,
            horizon=3,
            bootstrap="mean",
            actor_every=2,
            policy_rate=0.01,
        ),
    },
    "locomotion": {
        "steps": 100_000,
        "warmup": 5000,
        "action_repeat": 3,
        "environments": 8,
        "refresh_growth": 0.2,
        "realign": True,
        "evaluate_every": 25_000,
        "evaluation_episodes": 5,
        "final_episodes": 20,
        "sac": SACSettings(
            hidden=(128, 128),
            discount=0.993,
            updates_per_step=1 / 3,
            entropy_per_action=-0.7,
            initial_temperature=0.2,
            layer_norm=True,
            horizon=2,
            bootstrap="mean",
            actor_every=2,
            policy_rate=0.005,
        ),
        "filter": FilterSettings(updates_per_step=0.04),
        "dbc": DBCSettings(hidden_dim=128),
    },
    # Tables 3 and 4 of the CSR-ADM paper. Its δ = 2 and UNet come with the variant as printed.
    "paper": {
        "steps": 600_000,
        "noise": 2.0,
        "standardise": False,
        "warmup": 5000,
        "evaluate_every": 10_000,
        "sac": SACSettings(
            hidden=(256, 256),
            learning_rate=3e-4,
            discount=0.99,
            target_rate=0.005,
            batch_size=64,
            target_entropy=0.2,
        ),
        "filter": FilterSettings(hidden_dim=256, learning_rate=3e-4, updates_per_step=1.0),
        "dbc": DBCSettings(hidden_dim=256, learning_rate=3e-4),
        "dmbp": DMBPSettings(hidden_dim=256, learning_rate=3e-4, updates_per_step=1.0),
    },
    "debug": {
        "steps": 400,
        "warmup": 250,
        "refresh_every": 100,
        "evaluate_every": 150,
        "evaluation_episodes": 1,
        "final_episodes": 2,
        "sac": SACSettings(hidden=(16, 16), batch_size=16),
        "filter": FilterSettings(
            memory_dim=8, hidden_dim=8, first_updates=3, updates_per_step=0.02
        ),
        "dbc": DBCSettings(latent_dim=8, hidden_dim=16),
        "dmbp": DMBPSettings(hidden_dim=16, first_updates=3, updates_per_step=0.02),
        "recurrent": RecurrentSettings(memory_dim=8, clips=4, length=4, burn_in=2),
    },
}
"""Each preset's departures from `TrainConfig`'s defaults."""

# Walker must learn that a fall is worse than any stride is good, so it looks far ahead.
_WALKER = ("sac.discount=0.997", "sac.horizon=3", "sac.entropy_per_action=-1")
# Ant seldom falls, and a long view only blurs each action's small effect.
_ANT = (
    *("warmup_scale=0.5", "sac.discount=0.97", "sac.horizon=1"),
    *("sac.initial_temperature=0.05", "sac.entropy_per_action=-1"),
)
_ROBOTS: dict[str | None, tuple[str, ...]] = {
    # Its return swings between evaluations, and a longer average is steadier.
    "Hopper-P": ("sac.policy_rate=0.001",),
    "Walker": _WALKER,
    # It cannot see its pitch, and stayed up longest with long, steady actions.
    "Walker-V": (
        *(*_WALKER, "warmup_hold=10", "action_repeat=6"),
        *("sac.horizon=4", "sac.entropy_per_action=-2.5"),
    ),
    "Ant": _ANT,
    "Ant-V": (*_ANT, "warmup_hold=3", "sac.discount=0.92", "sac.entropy_per_action=-1.5"),
    # Another simulator's step may already last as long as three of ours.
    None: ("action_repeat=1", "sac.horizon=3"),
}
"""Where a task, or else its body, departs from "locomotion", whose own values are Hopper's."""


def configure(
    task: str, preset: str | None = None, *, overrides: Iterable[str] = (), **fields: Any
) -> TrainConfig:
    """A preset, changed by `fields` and then by `key=value` overrides.

    The default preset is "locomotion" for Hopper, Walker and Ant, and "small" otherwise.
    "locomotion" has some values for each robot. Unless `filter.guarded` is given, it has the guard
    only where there are spikes or gaps.

    Example:
        >>> configure("Hopper-P", method="stack", overrides=["sac.hidden=64,64"]).sac.hidden
        (64, 64)
    """
    if preset is None:
        preset = "locomotion" if task.startswith(("Hopper", "Walker", "Ant")) else "small"
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Use one of {', '.join(PRESETS)}.")
    config = TrainConfig(task=task, **PRESETS[preset])
    if preset == "locomotion":
        config = apply_overrides(config, _ROBOTS.get(task, _ROBOTS.get(body_of(task), ())))
    config = apply_overrides(config, overrides, **fields)
    has_faults = config.spikes or config.gaps
    if preset == "locomotion" and config.filter.guarded is None and not has_faults:
        return replace(config, filter=replace(config.filter, guarded=False))
    return config
