"""What stands in for the frames of an agent that has no decoder.

Its states do, unless they hold a memory. A recurrent state follows from the state before and the
action alone, so that even a scrambled model foresees its own. Such states are read out instead,
by a linear map to the encoder's features, which depend on nothing but the frame.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from worldlemma.audit.measures import regression
from worldlemma.protocols import Traits

_INPUTS, _TARGETS = 96, 32  # leading components


def without_carried(states: Tensor, traits: Traits) -> Tensor:
    """States (..., S) without the entries that only carry an output."""
    return states[..., : states.shape[-1] - traits.carried]


@dataclass(frozen=True)
class Readout:
    """For each of N clips, an affine map from its states that was fitted on other clips.

    Attributes:
        targets: (N, T, K): the leading components of each frame's features.
    """

    targets: Tensor
    _centre: Tensor
    _basis: Tensor
    _weights: Tensor

    @classmethod
    def fit(cls, states: Tensor, features: Tensor, counted: Tensor) -> Readout:
        """From states (N, T, S) to features (N, T, E), on the `counted` steps (N, T)."""
        targets = regression.leading_components(features.flatten(0, 1), _TARGETS)
        targets, rows = targets.unflatten(0, counted.shape), states.cpu()[counted].double()
        centre = rows.mean(0)
        count = min(_INPUTS, rows.shape[1], max(len(rows) // 8, 1))
        basis = regression.leading_directions(rows - centre, count)
        # One scale for all: a direction that hardly varies here may do so in imagination.
        basis = basis / ((rows - centre) @ basis).square().mean().sqrt().clamp(min=1e-30)
        inputs = functional.pad((rows - centre) @ basis, (0, 1), value=1.0)
        weights = regression.held_out_weights(inputs, targets[counted], counted.nonzero()[:, 0])
        return cls(targets, centre, basis, weights[torch.arange(len(states)) % regression.FOLDS])

    def __call__(self, state: Tensor) -> Tensor:
        """(N, K), of one state (N, S) for each clip."""
        inputs = (state.cpu().double() - self._centre) @ self._basis
        return torch.einsum("nd,ndk->nk", functional.pad(inputs, (0, 1), value=1.0), self._weights)
