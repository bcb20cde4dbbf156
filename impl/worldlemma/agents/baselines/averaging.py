"""Running averages of a module's weights."""

from __future__ import annotations

import torch
from torch import nn


@torch.no_grad()
def follow(average: nn.Module, leader: nn.Module, rate: float) -> None:
    """Move the weights of `average` the share `rate` of the way to those of `leader`."""
    torch._foreach_lerp_(list(average.parameters()), list(leader.parameters()), rate)
