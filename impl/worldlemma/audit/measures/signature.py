"""A few numbers that change when an agent's behaviour does, whatever the cause.

The same file loads as another agent after a change to the user's code, or to settings that it
reads. What was cached for the file then no longer holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from worldlemma.audit.measures.agent import users_code
from worldlemma.audit.measures.encoder.given import as_function
from worldlemma.audit.measures.encoder.outputs import latent_of
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.inputs import evenly_spaced
from worldlemma.audit.measures.measuring_mode import measuring_mode
from worldlemma.audit.measures.sample import ReplaySample
from worldlemma.protocols import Clips

_FRAMES = 8
_ROUND_OFF = 1e-4


@dataclass(frozen=True)
class Signature:
    """The agent's traits, and for each output its length and one fixed projection."""

    traits: str
    outputs: dict[str, tuple[float, float]]

    def matches(self, other: Signature) -> bool:
        """Up to the round-off of another machine."""
        alike = self.traits == other.traits and self.outputs.keys() == other.outputs.keys()
        return alike and all(
            math.dist(mine, other.outputs[name]) <= _ROUND_OFF * mine[0]
            for name, mine in self.outputs.items()
        )


def take_signature(examination: Examination) -> Signature:
    """On a few of the frames and steps that every checkpoint of the run shares."""
    sample = None
    if examination.clips is not None:
        given = vars(examination.clips).items()
        start = {name: x[:1, :_FRAMES] for name, x in given if x is not None}
        sample = ReplaySample(Clips(**start))
    brief, outputs = replace(examination, replay_sample=sample), {}
    frames = brief.inputs[evenly_spaced(len(brief.inputs), _FRAMES)].to(brief.device, torch.float32)
    calls: dict[str, Callable[[], Tensor | None]] = {
        "encode": lambda: latent_of(as_function(brief.agent)(frames))[0],
        "posterior": lambda: brief.along_clips().posterior,
        "prior": lambda: brief.along_clips().prior,
        "decoder": lambda: brief.along_clips().errors,
        "traced reward": lambda: brief.along_clips().reward,
        "imagine": brief.one_step_ahead,
        "reward": lambda: brief.checked().reward(brief.states()[0]),
        "continuation": lambda: brief.checked().continuation(brief.states()[0]),
        "value": lambda: brief.checked().value(brief.states()[0]),
        "policy": lambda: brief.checked().act(brief.states()[0], 0, _FRAMES),
    }
    with measuring_mode(brief.agent, brief.device, torch.float32, 0):
        for name, call in calls.items():
            with suppress(NotMeasurable), users_code(name):
                if (output := call()) is not None:
                    x = output.detach().cpu().double().flatten().nan_to_num(0, 0, 0)
                    outputs[name] = float(x.norm()), float(x @ torch.arange(len(x)).double().cos())
    return Signature(repr(examination.traits), outputs)
