"""Faults that were held out: the audit's rules were fixed without sight of them or their runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from experiments.faults.kinds import CARTPOLE, CATCH, Kind, in_storage, wrap_method
from worldlemma.dreamer.rssm import State
from worldlemma.dreamer.training import Trainer


def _act_on_raw_pixels(trainer: Trainer) -> None:
    """Only acting runs without gradients, so only it sees 0-255 where [0, 1] is meant."""
    wrap_method(
        trainer.agent.world_model,
        "encode",
        lambda right, images: right(images if torch.is_grad_enabled() else 255 * images),
    )


def _interleave_environments(trainer: Trainer) -> None:
    """Each stream takes its next row from the next environment, as in one flat buffer."""
    in_storage(lambda rows, _: {key: np.roll(rows[key], trainer.replay.ticks, 0) for key in rows})(
        trainer
    )


def _drop_straight_through(trainer: Trainer) -> None:
    def observe(right: Callable[..., tuple[State, Tensor]], *given: Any) -> tuple[State, Tensor]:
        state, posterior = right(*given)
        return State(state.deter, state.stoch.detach()), posterior

    wrap_method(trainer.agent.world_model.rssm, "observe", observe)


UNSEEN = (
    Kind(
        "raw-pixels-when-acting",
        "Frames are scaled for training, but not for acting",
        "training code",
        (CATCH,),
        ("actor",),
        change=_act_on_raw_pixels,
    ),
    Kind(
        "interleaved-environments",
        "Consecutive rows of the replay come from different environments",
        "training code",
        (CARTPOLE,),
        ("experience",),
        change=_interleave_environments,
    ),
    Kind(
        "no-straight-through",
        "No gradient passes through the sampled latent",
        "training code",
        (CARTPOLE,),
        ("latent", "encoder"),
        change=_drop_straight_through,
    ),
)
