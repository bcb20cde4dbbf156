"""Gradient descent, as the denoiser and the filter both do it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from worldlemma._core.errors import InputError

_MAX_GRADIENT_NORM = 5.0
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def annealed(learning_rate: float, update: int, updates: int) -> float:
    """A cosine from `learning_rate` down to a fiftieth of it."""
    return learning_rate * (0.51 + 0.49 * math.cos(math.pi * update / updates))


@contextmanager
def learning() -> Iterator[None]:
    """Record gradients, even if the caller, such as an RL library's rollout, has them off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Descent:
    """Adam with clipped gradients, whose state can be stored as plain tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._moments: dict[str, Tensor] = {}

    @cached_property
    def _optimiser(self) -> torch.optim.Adam:
        """Built at the first step: building one takes over a second of imports."""
        optimiser = torch.optim.Adam(self._parameters.values(), betas=(0.9, 0.99), fused=True)
        for name, parameter in self._parameters.items():
            if f"{name}.step" in self._moments:
                optimiser.state[parameter] = {
                    key: self._moments[f"{name}.{key}"].to(parameter, copy=True) for key in _MOMENTS
                }
        return optimiser

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """Descend `loss`. If its gradient is not finite, raise and leave the weights alone."""
        self._optimiser.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM, foreach=True)
        if not torch.isfinite(norm):
            raise InputError(
                "Training met a gradient that is not finite. Check the noise level against the "
                "data's scale, look for extreme values, or lower the learning rate."
            )
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._optimiser.step()

    def moments(self) -> dict[str, Tensor]:
        """Adam's state, by parameter name."""
        if "_optimiser" not in vars(self):
            return self._moments
        return {
            f"{name}.{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimiser.state.get(parameter, {}).items()
        }

    def restore(self, moments: Mapping[str, Tensor]) -> None:
        """Take up the state that `moments` gave, before any step."""
        for name in {key.rpartition(".")[0] for key in moments}:
            shape = self._parameters[name].shape
            if [moments[f"{name}.{key}"].shape for key in _MOMENTS] != [(), shape, shape]:
                raise InputError(f"the optimiser's state for {name} has the wrong shape")
        self._moments = dict(moments)
