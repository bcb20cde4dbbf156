"""Known ways to damage a world model's encoder, each at three strengths.

Every convolution is followed by a norm, which undoes a change of its scale. So a layer is
amplified at the gain of the last norm, the one place where that changes the representation.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worldlemma.dreamer import WorldModel

STRENGTHS = ("weak", "medium", "strong")


@dataclass(frozen=True)
class Fault:
    """A kind of damage, the finding that names it rightly, and its amount at each strength."""

    kind: str
    damage: Callable[[Any, float], None]
    amounts: tuple[float, float, float]
    unit: str


def plant(model: WorldModel, fault: str, strength: str) -> WorldModel:
    """A damaged copy of the model."""
    damaged, how = copy.deepcopy(model), FAULTS[fault]
    assert damaged.encoder is not None
    with torch.no_grad():
        how.damage(damaged.encoder.units, how.amounts[STRENGTHS.index(strength)])
    return damaged


def _truncate(weight: Tensor, share: float) -> None:
    left, values, right = torch.linalg.svd(weight.flatten(1), full_matrices=False)
    rank = max(1, round(share * len(values)))
    weight.copy_((left[:, :rank] * values[:rank] @ right[:rank]).view(weight.shape))


def _low_rank_last(stages: Any, share: float) -> None:
    _truncate(stages[-1].layer.weight, share)


def _low_rank_inner(stages: Any, share: float) -> None:
    _truncate(stages[-2].layer.weight, share)


def _scale_output(stages: Any, gain: float) -> None:
    for parameter in stages[-1].norm.parameters():
        parameter *= gain


def _mute_inner(stages: Any, gain: float) -> None:
    for parameter in stages[-2].norm.parameters():
        parameter *= gain


def _channels(stage: Any, share: float) -> tuple[Tensor, Tensor]:
    """That share of a stage's channels, and as many others."""
    order = torch.randperm(len(stage.layer.weight), generator=torch.Generator().manual_seed(0))
    count = max(1, round(share * len(order)))
    return order[:count], order[count : 2 * count]


def _kill(stages: Any, share: float) -> None:
    dead, _ = _channels(stages[-1], share)
    for parameter in stages[-1].norm.parameters():
        parameter[dead] = 0


def _duplicate(stages: Any, share: float) -> None:
    copies, originals = _channels(stages[-1], share)
    for parameter in stages[-1].parameters():
        parameter[copies] = parameter[originals]


def _alias(stages: Any, amplitude: float) -> None:
    """Add to the first filters a checkerboard, which the downsampling then folds."""
    weight = stages[0].layer.weight
    taps = torch.arange(weight.shape[-1])
    board = 1.0 - 2 * ((taps[:, None] + taps) % 2)
    signs = torch.randn(*weight.shape[:2], 1, 1, generator=torch.Generator().manual_seed(0)).sign()
    weight += amplitude * weight.square().mean().sqrt() * signs * (board - board.mean())


FAULTS = {
    "low-rank last layer": Fault("collapse", _low_rank_last, (1 / 2, 1 / 4, 1 / 32), "rank kept"),
    "low-rank inner layer": Fault("collapse", _low_rank_inner, (1 / 2, 1 / 4, 1 / 32), "rank kept"),
    "muted last layer": Fault("collapse", _scale_output, (0.5, 0.1, 0.01), "gain"),
    "muted inner layer": Fault("collapse", _mute_inner, (0.1, 0.01, 0.001), "gain"),
    "amplified last layer": Fault("stretch", _scale_output, (2, 10, 50), "gain"),
    "dead channels": Fault("dead_units", _kill, (0.1, 0.25, 0.5), "share"),
    "duplicated channels": Fault("entanglement", _duplicate, (0.1, 0.25, 0.5), "share"),
    "aliasing": Fault("symmetry", _alias, (1, 3, 10), "checkerboard amplitude"),
}
