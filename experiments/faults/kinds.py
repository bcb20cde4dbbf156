"""The faults that are present during training, and the healthy runs to tell them from.

A fault lies in the settings, in the environment or in the training code. The last two kinds are
made by replacing a piece of the trainer before it runs, so the run folder does not record them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import TransformReward
from torch import Tensor

from worldlemma.dreamer.experience import ReplayBuffer, Rows
from worldlemma.dreamer.training import Trainer

Env = gymnasium.Env[Any, Any]
Change = Callable[[Trainer], None]

CATCH, CARTPOLE = "catch", "cartpole"
"""The tasks, by the names of their presets."""


@dataclass(frozen=True)
class Kind:
    """One way to train."""

    name: str
    description: str
    where: Literal["nowhere", "settings", "environment", "training code"]
    """Where it departs from the task's preset."""
    tasks: tuple[str, ...]
    parts: tuple[str, ...]
    """The faulty part, named before any audit: two if the cause lies between them, and none if
    the run is healthy."""
    settings: tuple[str, ...] = ()
    """As for `--set`."""
    change: Change | None = None


def in_environment(wrapper: Callable[[Env], Env]) -> Change:
    """Wrap each environment. The log then has the returns that the wrapper gives."""

    def change(trainer: Trainer) -> None:
        for player in trainer.players:
            player.env = wrapper(player.env)

    return change


def in_storage(store: Callable[[Rows, Rows], Rows]) -> Change:
    """Replay and save `store(tick, next tick)` for each pair of ticks. Acting is left alone."""

    class Altered(ReplayBuffer):
        held: Rows | None = None

        def add(self, rows: Rows) -> None:
            if self.held is not None:
                super().add(store(self.held, rows))
            self.held = rows

    def change(trainer: Trainer) -> None:
        trainer.replay = Altered(trainer.config.steps // trainer.config.envs)

    return change


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Make calls of one object's method go to `wrapper(method, *arguments)`."""
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def _rewards(scale: float, shift: float = 0.0) -> Change:
    return in_environment(lambda env: TransformReward(env, lambda r: scale * float(r) + shift))


class _FrozenFrames(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Shows an episode's first observation throughout, as a renderer that is not refreshed does."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._shown, info = self.env.reset(**options)
        return self._shown, info

    def step(self, action: Any) -> Any:
        return self._shown, *self.env.step(action)[1:]


def _stored_late(key: str) -> Change:
    """Store each step's `key` beside the frame after the one that it belongs to."""
    return in_storage(lambda earlier, rows: rows | {key: earlier[key]})


def _without_terminals(rows: Rows, _: Rows) -> Rows:
    return rows | {"is_terminal": np.zeros_like(rows["is_terminal"])}


def _never_update(part: Literal["actor", "critic"]) -> Change:
    def change(trainer: Trainer) -> None:
        _, actor, critic = trainer.agent.optimiser.param_groups
        (actor if part == "actor" else critic)["lr"] = 0.0

    return change


def _negate_advantages(trainer: Trainer) -> None:
    wrap_method(trainer.agent.behaviour, "advantages", lambda right, *given: -right(*given))


def _withhold_actions(trainer: Trainer) -> None:
    """Hold the action's weights at zero, so that the saved model is as blind as the trained one."""
    model = trainer.agent.world_model
    weight = model.get_parameter("rssm.cell.input.layer.weight")
    kept = torch.ones_like(weight)
    kept[:, -model.architecture.actions :] = 0
    weight.detach().mul_(kept)
    weight.register_hook(lambda gradient: gradient * kept)


def _overflow_gradients(trainer: Trainer) -> None:
    """Pass the encoder's and RSSM's gradients through float16, with a scale that only grows."""
    model = trainer.agent.world_model

    def through_float16(gradient: Tensor) -> Tensor:
        scale: float = 2.0 ** (trainer.replay.ticks / 25)
        return (gradient * scale).half().float() / scale

    for name, weight in model.named_parameters():
        if "encoder" in name or name.startswith("rssm"):
            weight.register_hook(through_float16)


HEALTHY = (
    Kind("healthy", "The preset as it is", "nowhere", (CATCH, CARTPOLE), ()),
    Kind(
        "large-rewards", "Rewards times 100", "environment", (CARTPOLE,), (), change=_rewards(100)
    ),
    Kind(
        "small-rewards",
        "Rewards times 0.01, with the entropy bonus and the reward loss scaled to suit",
        "environment",
        (CATCH,),
        (),
        ("entropy=1e-4", "reward_weight=500"),
        _rewards(0.01),
    ),
    Kind("offset-rewards", "Rewards less 1", "environment", (CATCH,), (), change=_rewards(1, -1)),
    Kind(
        "other-weights",
        "Half the dynamics weight and free bits, a tighter clip, and the critic's own rate",
        "settings",
        (CARTPOLE,),
        (),
        ("dynamics_weight=0.5", "free_bits=0.5", "gradient_clip=20", "critic_learning_rate=3e-3"),
    ),
    Kind(
        "other-sizes",
        "ReLU, a smaller memory, and fewer groups of more classes",
        "settings",
        (CARTPOLE,),
        (),
        ("model.activation=relu", "model.deter=48", "model.groups=6", "model.classes=12"),
    ),
)

FAULTS = (
    Kind(
        "no-reward-loss",
        "The reward loss has no weight",
        "settings",
        (CATCH,),
        ("reward",),
        ("reward_weight=0",),
    ),
    Kind(
        "stuck-actor",
        "No entropy bonus, and the actor learns 30 times too fast",
        "settings",
        (CATCH,),
        ("actor",),
        ("entropy=0", "behaviour_learning_rate=0.06"),
    ),
    Kind(
        "tiny-latent",
        "The latent is one binary variable",
        "settings",
        (CATCH,),
        ("latent",),
        ("model.groups=1", "model.classes=2"),
    ),
    Kind(
        "high-learning-rate",
        "The world model learns 30 times too fast",
        "settings",
        (CATCH,),
        ("encoder", "latent"),
        ("learning_rate=0.12",),
    ),
    Kind(
        "heavy-kl",
        "No free bits, and 100 times the representation weight",
        "settings",
        (CATCH,),
        ("latent",),
        ("free_bits=0", "representation_weight=10"),
    ),
    Kind(
        "no-decoder-loss",
        "The reconstruction loss has no weight",
        "settings",
        (CARTPOLE,),
        ("decoder",),
        ("decoder_weight=0",),
    ),
    Kind(
        "no-dynamics-loss",
        "The prior is never trained",
        "settings",
        (CATCH,),
        ("dynamics", "latent"),
        ("dynamics_weight=0",),
    ),
    Kind(
        "no-continuation-loss",
        "The continuation loss has no weight",
        "settings",
        (CARTPOLE,),
        ("continuation",),
        ("continuation_weight=0",),
    ),
    Kind(
        "huge-entropy",
        "The entropy bonus outweighs the return",
        "settings",
        (CARTPOLE,),
        ("actor",),
        ("entropy=10",),
    ),
    Kind(
        "frozen-frames",
        "Each episode shows only its first frame",
        "environment",
        (CATCH, CARTPOLE),
        ("experience",),
        change=in_environment(_FrozenFrames),
    ),
    Kind(
        "lost-rewards",
        "Every reward arrives as zero",
        "environment",
        (CATCH, CARTPOLE),
        ("experience",),
        change=_rewards(0),
    ),
    Kind(
        "shifted-actions",
        "Actions are stored one step late",
        "training code",
        (CARTPOLE,),
        ("experience",),
        change=_stored_late("action"),
    ),
    Kind(
        "shifted-rewards",
        "Rewards are stored one step late",
        "training code",
        (CATCH,),
        ("experience",),
        change=_stored_late("reward"),
    ),
    Kind(
        "lost-terminals",
        "Terminal flags are never stored",
        "training code",
        (CARTPOLE,),
        ("experience",),
        change=in_storage(_without_terminals),
    ),
    Kind(
        "action-blind",
        "The dynamics never get the action",
        "training code",
        (CARTPOLE,),
        ("dynamics",),
        change=_withhold_actions,
    ),
    Kind(
        "frozen-actor",
        "The actor is never updated",
        "training code",
        (CARTPOLE,),
        ("actor",),
        change=_never_update("actor"),
    ),
    Kind(
        "reversed-actor",
        "The advantage has the wrong sign, so the actor minimises the return",
        "training code",
        (CARTPOLE,),
        ("actor",),
        change=_negate_advantages,
    ),
    Kind(
        "frozen-critic",
        "The critic is never updated",
        "training code",
        (CARTPOLE,),
        ("critic",),
        change=_never_update("critic"),
    ),
    Kind(
        "overflow",
        "Gradients overflow float16 under a loss scale that never backs off, and weights turn NaN",
        "training code",
        (CATCH, CARTPOLE),
        ("numerics",),
        change=_overflow_gradients,
    ),
)
