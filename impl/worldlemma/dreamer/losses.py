"""The terms of DreamerV3's objective (Hafner et al., "Mastering Diverse Domains through World
Models"), and the auditing paper's penalty.

Shape letters: T time, B batch, E features, K bins.
"""

from __future__ import annotations

import torch
from torch import Tensor

from worldlemma.dreamer.layers import symlog

_SYMLOG_LIMIT = 20.0
_TC_EPSILON = 1e-3


def two_hot_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy (...) of logits (..., K) with the two bins on either side of each target.

    The bins are evenly spaced in symlog space, and share the mass so that their mean there is
    symlog(target).
    """
    last = logits.shape[-1] - 1
    position = ((symlog(targets.detach()) / _SYMLOG_LIMIT + 1) * last / 2).clamp(0, last)
    below = position.nan_to_num().floor().clamp(max=last - 1)  # a NaN target gives a NaN loss
    index = torch.stack([below, below + 1], -1).long()
    low, high = logits.log_softmax(-1).gather(-1, index).unbind(-1)
    return -torch.lerp(low, high, position - below)


def latent_losses(posterior: Tensor, prior: Tensor, *, free_nats: float) -> tuple[Tensor, Tensor]:
    """The dynamics and representation losses (...) of probabilities (..., groups, classes).

    Both are max(KL(posterior || prior), free_nats), with the KL summed over the groups. The first
    moves only the prior, and the second only the posterior.
    """

    def divergence(q: Tensor, p: Tensor) -> Tensor:
        return (q * (q.log() - p.log())).sum((-2, -1)).clamp(min=free_nats)

    return divergence(posterior.detach(), prior), divergence(posterior, prior.detach())


def lambda_returns(rewards: Tensor, values: Tensor, discounts: Tensor, mix: Tensor) -> Tensor:
    """The λ-returns (T - 1, B) of all states but the last, from inputs (T, B).

        R_t = r_{t+1} + γ_{t+1} ((1 - λ_{t+1}) v_{t+1} + λ_{t+1} R_{t+1}),    R_{T-1} = v_{T-1}

    Row t of `rewards`, `discounts` (γ) and `mix` (λ) belongs to the arrival in state t.
    """
    immediate, carried = rewards + discounts * (1 - mix) * values, discounts * mix
    returns = [values[-1]]
    for t in range(len(values) - 1, 0, -1):
        returns.append(immediate[t] + carried[t] * returns[-1])
    return torch.stack(returns[:0:-1])


def printed_tc_penalty(embeddings: Tensor) -> Tensor:
    """The auditing paper's TC (section 3.2) of embeddings (B, E), as appendix C.1 penalises it.

        TC = Σ_j log Var(z_j) - log det(Cov(z) + 0.001 I)

    It has no lower bound: shrinking a unit lowers it without removing any dependence.
    """
    covariance = _covariance(embeddings)
    variances = covariance.diagonal().clamp(min=torch.finfo(torch.float32).tiny)
    return (variances.log().sum() - _ridge_log_det(covariance)).to(embeddings.dtype)


def corrected_tc_penalty(embeddings: Tensor) -> Tensor:
    """Gaussian total correlation of embeddings (B, E), in nats. Rescaling a unit leaves it alone.

        TC = -1/2 log det(0.999 R + 0.001 I),    R the correlation matrix

    A constant unit counts as independent of the rest.
    """
    covariance = _covariance(embeddings)
    scale = covariance.diagonal().clamp(min=1e-12).rsqrt()
    correlation = covariance * scale * scale[:, None]
    correlation = correlation + torch.diag(1 - correlation.diagonal())
    return (-0.5 * _ridge_log_det((1 - _TC_EPSILON) * correlation)).to(embeddings.dtype)


def _covariance(embeddings: Tensor) -> Tensor:
    centred = embeddings.double() - embeddings.double().mean(0)
    return centred.T @ centred / (len(centred) - 1)


def _ridge_log_det(matrix: Tensor) -> Tensor:
    ridge = _TC_EPSILON * torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    return torch.logdet(matrix + ridge)
