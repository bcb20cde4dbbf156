"""Telling whether a learned representation has collapsed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from worldlemma.csr.checks import Array
from worldlemma.csr.units import centre_and_scale

_LEAST_SPREAD = 0.01
# Under constant rewards, training leaves the codes a jitter of up to about 0.04. Early codes under
# real rewards are as small, so this higher bar holds only where the rewards are seen not to vary.
_LEAST_UNREWARDED_SPREAD = 0.1
_ONE_DIRECTION = 1.25


class CollapseWarning(UserWarning):
    """The filter maps different histories to nearly the same state."""


@dataclass(frozen=True)
class Health:
    """How much the filter's state varies, beside the raw observations.

    A spread is the root mean square distance from the mean. A rank is the exponential of the
    entropy of the covariance's eigenvalues: 1 for points on a line, D for a round cloud.
    """

    spread: float
    """Of the memory, or of the latent ζ(o) in the paper's variant."""
    rank: float
    causal_spread: float | None
    """Of the bisimulation codes, in standard deviations of the reward. None if there are none."""
    causal_rank: float | None
    observation_rank: float
    """Of the raw observations, each channel standardised."""
    reason: str | None
    """What has collapsed, of the features in use, and what to do; or None."""

    @property
    def collapsed(self) -> bool:
        return self.reason is not None


def spread_and_rank(points: Array) -> tuple[float, float]:
    """The spread and rank, as `Health` defines them, of points (N, D). Equal points give 0, 0."""
    centred = points - points.mean(0, dtype=np.float64)
    variances = np.linalg.eigvalsh(centred.T @ centred / len(points))
    variances = variances[variances > 1e-24]
    if not len(variances):
        return 0.0, 0.0
    shares = variances / variances.sum()
    return float(np.sqrt(variances.sum())), float(np.exp(-shares @ np.log(shares)))


def assess(
    observations: Array,
    latents: Array,
    codes: Array | None,
    *,
    constant_rewards: bool = False,
    used: Collection[str] = ("memory", "causal"),
) -> Health:
    """The health of latents and codes (N, ·), given the observations (N, D) they came from.

    Only a part that is `used` counts as collapsed.
    """
    centre, scale = centre_and_scale(observations)
    _, observation_rank = spread_and_rank(np.nan_to_num((observations - centre) / scale))
    spread, rank = spread_and_rank(latents)
    causal_spread, causal_rank = (None, None) if codes is None else spread_and_rank(codes)
    flattened = rank < _ONE_DIRECTION < min(observation_rank / 1.5, latents.shape[1])
    least_causal_spread = _LEAST_UNREWARDED_SPREAD if constant_rewards else _LEAST_SPREAD
    reason, used = None, used if observation_rank else ()
    if "memory" in used and (spread < _LEAST_SPREAD or flattened):
        reason = (
            f"The encoder has collapsed: its spread is {spread:.2g} and its rank {rank:.2f}, where "
            f"the raw observations have rank {observation_rank:.2f}. Use variant='corrected' with "
            "observation denoising, and compare with an agent on the raw observations."
        )
    elif "causal" in used and causal_spread is not None and causal_spread < least_causal_spread:
        reason = (
            f"The bisimulation codes have collapsed: their spread is {causal_spread:.2g}. The "
            f"memory has spread {spread:.2g} and rank {rank:.2f}, where the raw observations have "
            f"rank {observation_rank:.2f}. States are all bisimilar while the rewards seen are "
            "constant or unpredictable. The memory and the denoised observation are unaffected."
        )
    return Health(spread, rank, causal_spread, causal_rank, observation_rank, reason)
