"""Missing readings among independent samples, under the Gaussian mixture that EM finds.

The noise is N(0, I). Shape letters: N rows, D channels, M components.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from worldlemma._core.progress import Progress
from worldlemma.csr.checks import Array
from worldlemma.csr.diffusion.deconvolution import NoisyMixture, deconvolve
from worldlemma.csr.sensors import faults
from worldlemma.csr.sensors.survey import Channel

_ROUNDS_FROM_SCRATCH = 5
_ROWS_AT_ONCE = 2048


class Completion(nn.Module):
    """The law of the noisy rows, and which channels and values are readings of it."""

    weights: Tensor
    means: Tensor
    covariances: Tensor
    noisy: Tensor
    markers: Tensor

    def __init__(self, dim: int, components: int) -> None:
        super().__init__()
        for rank, name in enumerate(("weights", "means", "covariances")):
            self.register_buffer(name, torch.zeros(components, *[dim] * rank, dtype=torch.float64))
        self.register_buffer("noisy", torch.ones(dim, dtype=torch.bool))
        self.register_buffer("markers", torch.from_numpy(faults.marker_table([()] * dim)))

    def adopt(self, law: NoisyMixture, channels: Sequence[Channel]) -> None:
        noisy = np.array([channel.kind == "noisy" for channel in channels])
        found = *law[:3], noisy, faults.marker_table([channel.markers for channel in channels])
        for buffer, values in zip(self.buffers(), found, strict=True):
            buffer.copy_(torch.from_numpy(values))

    def posterior(self, rows: Array) -> tuple[Array, Array]:
        """The mean and variance (N, D) of the clean values, given the readings that are there."""
        weights, means, covariances, *_ = (buffer.cpu().numpy() for buffer in self.buffers())
        law = NoisyMixture(weights, means, covariances, cost=0)
        mean, variance = np.empty((2, *rows.shape))
        for chosen, shares, means, covariances in _posteriors(law, rows):
            mean[chosen] = np.einsum("nm,nmd->nd", shares, means)
            scatter = covariances.diagonal(0, 1, 2) + (means - mean[chosen, None]) ** 2
            variance[chosen] = np.einsum("nm,nmd->nd", shares, scatter)
        return mean, np.maximum(variance, 0)


def deconvolve_with_gaps(
    rows: Array, generator: np.random.Generator, progress: Progress
) -> tuple[NoisyMixture, Array]:
    """`deconvolve` for rows with NaN, and the rows with a draw for each: stochastic EM.

    It starts from the complete rows if there are enough, and otherwise from unrelated channels.
    """
    missing = np.isnan(rows)
    if not missing.any():
        return deconvolve(rows, generator, progress), rows
    filled, whole = rows.copy(), ~missing.any(1)
    enough = whole.sum() >= max(10 * rows.shape[1], len(rows) / 4)
    for column, gaps in zip(filled.T, missing.T, strict=True):
        column[gaps] = generator.choice(column[~gaps] if not gaps.all() else [0.0], gaps.sum())
    law = deconvolve(rows[whole] if enough else filled, generator, progress)
    incomplete = np.flatnonzero(~whole)
    for _ in range(1 if enough else _ROUNDS_FROM_SCRATCH):
        for chosen, shares, means, covariances in _posteriors(law, rows[incomplete]):
            places = incomplete[chosen]
            picks = (shares.cumsum(1)[:, :-1] < generator.random((len(places), 1))).sum(1)
            roots = np.linalg.cholesky(covariances + np.eye(rows.shape[1]))[picks]
            draws = (roots @ generator.standard_normal((*roots.shape[:2], 1)))[..., 0]
            draws += means[np.arange(len(picks)), picks]
            filled[places] = np.where(missing[places], draws, rows[places])
        law = deconvolve(filled, generator, progress)
    return law, filled


def _posteriors(law: NoisyMixture, rows: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
    """For groups of rows that lack the same channels: their indices, and the clean posterior.

    That is each component's share (n, M), mean (n, M, D) and covariance (M, D, D).
    """
    patterns, members = np.unique(~np.isnan(rows), axis=0, return_inverse=True)
    clean = law.covariances - np.eye(rows.shape[1])
    for index, seen in enumerate(patterns):
        observed = law.covariances[:, seen][:, :, seen]
        precisions, log_sizes = np.linalg.inv(observed), np.linalg.slogdet(observed)[1]
        cross = clean[:, :, seen]
        covariances = clean - cross @ precisions @ cross.mT
        group = np.flatnonzero(members == index)
        for chosen in np.array_split(group, -(-len(group) // _ROWS_AT_ONCE)):
            offsets = rows[chosen][:, seen] - law.means[:, None, seen]
            solved = offsets @ precisions
            energies = (offsets * solved).sum(-1).T + log_sizes
            means = law.means + (solved @ cross.mT).swapaxes(0, 1)
            yield chosen, softmax(np.log(law.weights) - energies / 2, 1), means, covariances
