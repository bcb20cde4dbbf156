"""The paper's geometric distortion κ, from random finite differences (Section 3.2)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder.checked import CheckedEncoder
from worldlemma.audit.measures.estimate import Figures

NAMES = ("kappa", "probe_max", "probe_min")
PROBES = 128
STEP = 1e-3
GUARD = 1e-8

_ROTATIONS = 16
_PRECISION = 0.015
_FEWEST = 8  # inputs that the fast protocol probes
_BUDGET = 1 / 80  # of the inputs, or 16 if that is more


@dataclass(frozen=True)
class Probed:
    """What the probes found."""

    figures: Figures
    mean_squares: NDArray[np.float64]
    """The mean of ‖Jv‖² over unit probes v, for each input probed, in order."""


def probe(
    encoder: CheckedEncoder, order: Tensor, generator: torch.Generator, *, fast: bool
) -> Probed:
    """Measure κ = E_x[max_k ‖J v_k‖ / (min_k ‖J v_k‖ + 1e-8)] over 128 unit probes v_k.

    The ratio is a lower bound on the Jacobian's condition number, often by orders of magnitude.

    The paper's protocol probes every input. The fast one takes inputs in `order` until κ is
    known to 1.5% or its budget is spent, and draws more from each: see `_Prober.rotated`.
    """
    prober = _Prober(encoder, generator)
    rows = order[: max(2 * _FEWEST, round(_BUDGET * len(order)))] if fast else order
    direct, rotated, mean_squares = [], [], []
    for done, row in enumerate(rows):
        encoder.progress("probes", done, len(rows))
        gaussians, lengths, responses = prober.respond(row)
        gains = responses.norm(dim=1).double()
        mean_squares.append(float(gains.square().mean()))
        direct.append(_extremes(gains[None]))
        samples = np.array(direct) if fast or done == len(rows) - 1 else np.empty(0)
        if fast:
            rotated.append(_extremes(prober.rotated(gaussians, lengths[:, None] * responses)))
            if _consistent(samples[:, 0], np.array(rotated)[:, 0]):
                samples = np.array(rotated)
            if done + 1 >= _FEWEST and estimate.mean(samples[:, 0]).is_within(_PRECISION):
                break
    figures: Figures = dict(zip(NAMES, map(estimate.mean, samples.T), strict=True))
    return Probed(figures, np.array(mean_squares))


def _extremes(gains: Tensor) -> list[float]:
    """The ratio, the largest and the smallest of each set of gains (sets, 128), averaged."""
    smallest, largest = gains.aminmax(dim=1)
    return [float(x.mean()) for x in (largest / (smallest + GUARD), largest, smallest)]


def _consistent(direct: NDArray[np.float64], rotated: NDArray[np.float64]) -> bool:
    """Whether the rotated ratios may stand in for the direct ones.

    They have one mean if the encoder is linear over the step. A step function is not.
    """
    if len(direct) < 2:
        return False
    difference = np.log1p(direct) - np.log1p(rotated)
    error = difference.std(ddof=1) / np.sqrt(len(direct))
    return bool(abs(difference.mean()) <= min(4 * error, 0.25) + 1e-4)


class _Prober:
    def __init__(self, encoder: CheckedEncoder, generator: torch.Generator) -> None:
        self._encoder, self._generator = encoder, generator
        # Drawing afresh for each image would cost a tenth of its forward passes. Each input
        # takes a window of one long draw instead, at an offset of its own.
        self._window = PROBES * encoder.inputs.size
        pool = torch.randn(self._window + 2**18, generator=generator)
        self._pool = pool.to(encoder.device, encoder.dtype)

    def respond(self, row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gaussian vectors g (128, n), their lengths, and (φ(x + εv) − φ(x))/ε for v = g/‖g‖."""
        encoder = self._encoder
        start = int(torch.randint(len(self._pool) - self._window, (), generator=self._generator))
        gaussians = self._pool[start : start + self._window].view(PROBES, -1)
        lengths = gaussians.norm(dim=1)
        x = encoder.take(row[None])
        if x.ndim == 4:  # channels last in memory, whatever layout the encoder takes
            channels, height, width = x.shape[1:]
            shaped = gaussians.view(PROBES, height, width, channels).permute(0, 3, 1, 2)
            steps = (STEP / lengths)[:, None, None, None]
        else:
            shaped, steps = gaussians, (STEP / lengths)[:, None]
        pieces = zip(shaped.split(encoder.batch), steps.split(encoder.batch), strict=True)
        moved = torch.cat([encoder(x.addcmul(g, h), row.expand(len(g))) for g, h in pieces])
        return gaussians, lengths, moved.sub_(encoder.latents[row]).div_(STEP)

    def rotated(self, gaussians: Tensor, responses: Tensor) -> Tensor:
        """The gains (16, 128) of 16 more sets of probes, without calling the encoder.

        If G holds independent Gaussian rows and Q is orthogonal, so does QG, and its responses
        are Q times those of G. Averaging over Q keeps the ratio's mean and removes most of its
        variance, which comes from the probes and not from the input.
        """
        rotations = _rotations().to(gaussians.device)

        def lengths(rows: Tensor) -> Tensor:
            if rows.shape[1] < PROBES:
                return (rotations @ rows.double()).square().sum(-1).sqrt()
            gram = (rows @ rows.T).double()
            return ((rotations @ gram) * rotations).sum(-1).clamp(min=0).sqrt()

        return lengths(responses.double()) / lengths(gaussians).clamp(min=1e-30)


@cache
def _rotations() -> Tensor:
    """Random orthogonal matrices that fix (1, …, 1). Any such set will do, so it is drawn once.

    At a kink, such as a tie in a max pool, all responses share an offset. These keep it.
    """
    draws = torch.randn(_ROTATIONS + 1, PROBES, PROBES, generator=torch.Generator().manual_seed(0))
    draws[:, :, 0] = 1
    q, r = torch.linalg.qr(draws.double())
    bases: Tensor = q * r.diagonal(dim1=1, dim2=2).sign()[:, None]
    return bases[1:] @ bases[0].T
