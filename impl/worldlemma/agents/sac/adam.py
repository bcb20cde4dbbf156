"""Adam on one vector of weights."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor


class Adam:
    """`torch.optim.Adam` with its defaults, less the bookkeeping, which outweighs a small step.

    The last `tail` entries take steps that may be larger.
    """

    def __init__(self, weights: Tensor, gradient: Tensor, rate: float, tail: int = 0) -> None:
        self._rate = rate
        self.state = {
            "step": weights.new_zeros(()),
            "exp_avg": torch.zeros_like(weights),
            "exp_avg_sq": torch.zeros_like(weights),
        }
        vectors = weights, gradient, self.state["exp_avg"], self.state["exp_avg_sq"]
        cut = weights.numel() - tail
        parts = [slice(cut), *[slice(cut, None)] * (tail > 0)]
        self._parts = [[[vector.view(-1)[part]] for vector in vectors] for part in parts]

    def step(self, boost: float = 1.0) -> None:
        """Descend the gradient, with the tail's rate multiplied by `boost`."""
        self.state["step"] += 1
        for vectors, rate in zip(self._parts, (self._rate, boost * self._rate), strict=False):
            weights, gradient, mean, square = vectors
            torch._fused_adam_(
                weights,
                gradient,
                mean,
                square,
                [],
                [self.state["step"]],
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Continue from another's `state`."""
        for name, ours in self.state.items():
            ours.copy_(state[name])
