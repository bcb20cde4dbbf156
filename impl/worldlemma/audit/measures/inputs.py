"""The inputs that a representation is measured on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma._core.errors import InputError

PRINCIPAL_DIRECTIONS = 16
_PRINCIPAL_ENTRIES = 256 * 64 * 64 * 3  # what the directions are fitted on: 256 Crafter frames
_COMPARED_ENTRIES = 2**17
_OVERSHOOT = 1e-5  # rounding in a resize


def as_tensor(observations: NDArray[Any]) -> Tensor:
    """Stored observations, (B, H, W, C) or (B, D), in the axis order that encoders take."""
    tensor = torch.from_numpy(np.require(observations, requirements=["C", "W"]))
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def as_float(stored: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Stored inputs as an encoder sees them: bytes become pixels in [0, 1]."""
    return stored.to(dtype).div_(255) if stored.dtype == torch.uint8 else stored.to(dtype)


@dataclass(frozen=True)
class Repeats:
    """Which of B rows are equal."""

    kept: Tensor
    """(G,): the first row of each group of equal ones, in order."""
    groups: Tensor
    """(B,): each row's group."""
    counts: Tensor
    """(G,): each group's size."""

    @classmethod
    def of(cls, rows: Tensor) -> Repeats:
        """A random projection nominates the first equal of each row; the whole rows decide."""
        index = torch.arange(len(rows), device=rows.device)
        at_once = max(1, _COMPARED_ENTRIES // max(1, rows[0].numel()))
        draw = torch.randn(rows.shape[1:], generator=torch.Generator().manual_seed(0))
        weights, axes = draw.to(rows.device), list(range(1, rows.ndim))
        # Unlike a matrix product, this adds every row's terms in the same order.
        # Written in place: a list of small results would pin each large temporary in memory.
        keys = rows.new_empty(len(rows), dtype=torch.result_type(rows, weights))
        for part, sums in zip(rows.split(at_once), keys.split(at_once), strict=True):
            sums.copy_((part * weights).sum(axes))
        nominated = keys.nan_to_num().unique(return_inverse=True)[1]
        first = index.scatter_reduce(0, nominated, index, "amin", include_self=False)[nominated]
        later = index[first != index]
        differs = torch.empty_like(later, dtype=torch.bool)
        for i, found in zip(later.split(at_once), differs.split(at_once), strict=True):
            found.copy_((rows[i] != rows[first[i]]).flatten(1).any(1))
        if len(odd := later[differs]):  # too close for the projection to tell apart
            among = rows[odd].flatten(1).unique(dim=0, return_inverse=True)[1]
            first[odd] = odd.scatter_reduce(0, among, odd, "amin", include_self=False)[among]
        return cls(*first.unique(return_inverse=True, return_counts=True))


class Inputs:
    """B images (B, C, H, W) or vectors (B, D), shared by every checkpoint of a run.

    Images may be stored as bytes, which take a quarter of the memory.
    """

    def __init__(self, stored: Tensor) -> None:
        if stored.ndim not in (2, 4) or 0 in stored.shape[1:]:
            raise InputError(
                f"Inputs have shape {tuple(stored.shape)}. "
                "Give images as (B, C, H, W) or vectors as (B, D)."
            )
        if len(stored) < 2:
            raise InputError(f"An audit needs at least two inputs, and got {len(stored)}.")
        if stored.is_floating_point() and not all(map(math.isfinite, stored.detach().aminmax())):
            raise InputError("The inputs hold NaN or infinity. Remove those rows.")
        self._stored = stored.detach()
        self.shape = tuple(stored.shape[1:])
        self.size = math.prod(self.shape)
        self.dtype = torch.float64 if stored.dtype.itemsize == 8 else torch.float32
        self.are_images = stored.ndim == 4

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """A copy of those rows, as floats."""
        return as_float(self._stored.index_select(0, rows.to(self._stored.device)), self.dtype)

    def require_pixels(self) -> None:
        """Refuse images on another scale than [0, 1]. Added noise may stray outside it."""
        if not self.are_images or self._stored.dtype == torch.uint8:
            return
        low, high = map(float, self._stored.aminmax())
        centred = low < -_OVERSHOOT and high <= 0.5 + _OVERSHOOT
        if centred or not -_OVERSHOOT <= float(self._stored.mean()) <= 1 + _OVERSHOOT:
            raise InputError(
                f"The frames range from {low:g} to {high:g}. Scale them to [0, 1], without "
                "centring them: the model does that itself."
            )

    @cached_property
    def repeats(self) -> Repeats:
        """Which inputs are the same."""
        found = Repeats.of(self._stored)
        return Repeats(found.kept.cpu(), found.groups.cpu(), found.counts.cpu())

    @property
    def principal_directions(self) -> Tensor:
        """Up to 16 orthonormal directions along which the inputs vary most: (k, *shape).

        Directions with under a millionth of the leading variance are left out.
        """
        return self._principal[0]

    @property
    def principal_deviations(self) -> Tensor:
        """The inputs' standard deviation along each of those directions: (k,)."""
        return self._principal[1]

    @cached_property
    def _principal(self) -> tuple[Tensor, Tensor]:
        rows = evenly_spaced(len(self), max(256, _PRINCIPAL_ENTRIES // self.size))
        x = self[rows].flatten(1).cpu().double()
        x -= x[0].clone()  # makes a constant coordinate exactly zero
        x -= x.mean(0)
        wide = len(x) < self.size
        variances, vectors = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
        count = min(PRINCIPAL_DIRECTIONS, int((variances > 1e-6 * variances[-1]).sum()))
        leading = vectors.T.flip(0)[:count]
        directions: Tensor = leading @ x if wide else leading
        directions = directions / directions.norm(dim=1, keepdim=True)
        return directions.reshape(count, *self.shape), (variances.flip(0)[:count] / len(x)).sqrt()


def evenly_spaced(total: int, count: int) -> Tensor:
    """At most `count` of the indices below `total`, spread evenly."""
    count = min(count, total)
    return torch.arange(count) * total // count
