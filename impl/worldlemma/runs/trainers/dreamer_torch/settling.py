"""Telling the settings that dreamerv3-torch does not save from how well its weights work.

Training made the model's loss on its replay small under the true settings. Under another
activation the same weights do worse, so the setting with clearly the least loss is the run's.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from worldlemma._core.errors import InputError
from worldlemma._core.wording import joined
from worldlemma.dreamer import Architecture, WorldModel
from worldlemma.dreamer.layers import symlog
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.protocols import Clips, Replay
from worldlemma.runs.trainers.filing import TORCH_ACTIVATIONS

Choice = dict[str, Any]


class _Margin(NamedTuple):
    """By how much one loss must exceed another: a share of it, and standard errors."""

    share: float
    errors: float


_NOTICEABLE = _Margin(0.03, 3)
_CLEAR = _Margin(0.1, 4)
# One part alone can do a tenth better under a wrong activation, early in training.
_BEYOND_DOUBT = _Margin(0.25, 5)

_ACTIVATIONS = ("SiLU", "ReLU", "ELU", "GELU", "Mish", "Tanh")
_DEFAULTS = {"cnn_sigmoid": False, "symlog_inputs": True}
_SETTING_OF = {
    "encoder": "encoder_activation",
    "vector_encoder": "encoder_activation",
    "decoder": "decoder_activation",
    "vector_decoder": "decoder_activation",
}
_KL_WEIGHT = 0.6  # the trainer's dyn_scale and rep_scale together
_UNTRAINED = 0.6
"""A model whose error is above this share of that of an output of zeros has learned too little."""


def settle(model: WorldModel, replay: Replay, supplied: Container[str]) -> tuple[Choice, list[str]]:
    """The settings, other than those `supplied`, that fit the replay best, and notes on them.

    A default gives way only to a value whose loss is clearly lower.

    Args:
        model: Loaded with the defaults.

    Raises:
        InputError: If the model or the replay cannot show them.
    """
    shape = model.architecture
    parts = ("activation", "encoder_activation", "decoder_activation")
    parts_open = [name for name in parts if name not in supplied and "activation" not in supplied]
    has = {"cnn_sigmoid": shape.decoder, "symlog_inputs": shape.vector_encoder}
    flags = {name: value for name, value in _DEFAULTS.items() if has[name] and name not in supplied}
    if not (parts_open or flags):
        return {}, []
    fit = _Fit(model, replay.sample(4 if shape.image else 16, 8, 0))
    defaults = best = dict.fromkeys(parts_open, "SiLU") | flags

    def flipped(choice: Choice) -> Choice:
        for name in flags:
            other = choice | {name: not choice[name]}
            choice = other if fit.beats(other, choice, _CLEAR) else choice
        return choice

    best = flipped(best)  # first too, because a wrong output layer drowns all else
    alike = [best | dict.fromkeys(parts_open, name) for name in _ACTIVATIONS]
    if fit.beats(winner := min(alike, key=fit.mean), best, _CLEAR):
        best = winner
    rivals = [c for c in alike if c != best and not fit.beats(best, c, _NOTICEABLE)]
    for name in parts_open:  # the trainer sets the three apart
        other = min((best | {name: value} for value in _ACTIVATIONS[:3]), key=fit.mean)
        if fit.beats(other, best, _NOTICEABLE if other[name] == "SiLU" else _BEYOND_DOUBT):
            best = other
    best = flipped(best)
    fit.require_trained(best)
    shown = ", ".join(f"{name}={value}" for name, value in best.items())
    if best != defaults:
        worse = fit.mean(defaults) / fit.mean(best)
        notes = [
            f"The replay shows {shown}: under the defaults the loss is {worse:.2f} times as high."
        ]
    else:
        notes = [f"The replay fits no other setting clearly better than {shown}."]
    if rivals:
        names = joined([str(choice[parts_open[0]]) for choice in rivals])
        notes.append(
            f"The replay fits {names} about as well. Supply activation if the run had that."
        )
    unsure = []
    for name in parts_open:
        alone = (best | {name: value} for value in _ACTIVATIONS[:3] if value != best[name])
        if not all(fit.beats(best, other, _NOTICEABLE) for other in alone):
            unsure.append(name)
    if unsure:
        notes.append(f"The replay does not rule out another value of {' or '.join(unsure)} alone.")
    return best, notes


class _Fit:
    """The trainer's loss on some clips, for one model's weights under any settings."""

    def __init__(self, model: WorldModel, clips: Clips) -> None:
        self._architecture = model.architecture
        behaviour = ("actor.", "critic.")
        self._weights = {k: w for k, w in model.state_dict().items() if not k.startswith(behaviour)}
        inputs = torch.from_numpy(clips.observations).float()
        self._inputs = inputs.permute(0, 1, 4, 2, 3) / 255 if model.architecture.image else inputs
        self._history = [
            torch.from_numpy(a) for a in (clips.actions, clips.rewards, clips.is_first)
        ]
        self._history += [] if clips.extras is None else [torch.from_numpy(clips.extras)]
        self._losses: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def mean(self, choice: Choice) -> float:
        value = float(self._loss(choice).mean())
        return value if math.isfinite(value) else math.inf

    def beats(self, one: Choice, other: Choice, margin: _Margin) -> bool:
        gain = self._loss(other) - self._loss(one)
        noise = margin.errors * float(gain.std()) / math.sqrt(len(gain))
        return float(gain.mean()) > max(noise, margin.share * self.mean(one))

    def require_trained(self, choice: Choice) -> None:
        blank = torch.full_like(self._inputs, 0.5 if self._architecture.image else 0)
        if not self._terms(choice)[0].mean() < _UNTRAINED * self._error(blank).mean():
            raise InputError("The model reconstructs too little of it under any setting.")

    def _loss(self, choice: Choice) -> Tensor:
        error, divergence = self._terms(choice)
        return error + _KL_WEIGHT * divergence

    def _terms(self, choice: Choice) -> tuple[Tensor, Tensor]:
        """Each frame's reconstruction error and KL divergence."""
        if (key := tuple(choice.values())) not in self._losses:
            model = LoadedAgent(_with(self._architecture, choice), self._weights)
            trace = model.trace(self._inputs, *self._history)
            if trace.reconstruction is None or trace.beliefs is None:
                raise InputError("The model has no decoder of all its inputs.")
            divergence = kl_divergence(*trace.beliefs).sum(-1).flatten()
            self._losses[key] = self._error(trace.reconstruction), divergence
        return self._losses[key]

    def _error(self, decoded: Tensor) -> Tensor:
        inputs = self._inputs
        error = decoded - inputs if self._architecture.image else symlog(decoded) - symlog(inputs)
        return error.square().flatten(2).sum(-1).flatten()


def _with(architecture: Architecture, choice: Choice) -> Architecture:
    changes: dict[str, Any] = {}
    for name, part in vars(architecture).items():
        activation = choice.get(_SETTING_OF.get(name, "activation"))
        if activation and "style" in getattr(part, "__dict__", ()):
            style = replace(part.style, activation=TORCH_ACTIVATIONS[activation])
            changes[name] = replace(part, style=style)
    if "cnn_sigmoid" in choice:
        decoder: Any = changes.get("decoder", architecture.decoder)
        changes["decoder"] = replace(decoder, sigmoid=choice["cnn_sigmoid"])
    changes["symlog_inputs"] = choice.get("symlog_inputs", architecture.symlog_inputs)
    return replace(architecture, **changes)
