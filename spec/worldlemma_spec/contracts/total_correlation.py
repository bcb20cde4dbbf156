"""The Gaussian total correlation

Each sample has exactly the covariance that it is meant to have, and thousands of rows for a few
units. So plug-in, debiased and lightly shrunk estimators all agree to a fraction of a percent,
and one that is wrong by 1% stands out.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from worldlemma_spec.audit.dependence import gaussian_formula, pair, printed_tc
from worldlemma_spec.contract import Contract
from worldlemma_spec.latents import GaussianSample, gaussian_tc
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.latents import gaussian_samples
from worldlemma_spec.subject import Subject

contract = Contract(
    "total_correlation", "estimator(latents (B, D)) -> the Gaussian total correlation, in nats"
)

_SHRINKAGE = 1e-3


def _judge(estimator: Subject, sample: GaussianSample) -> Outcome:
    """Leave room for removing the bias, about D²/4B, by any method, and for a light shrinkage."""
    correlation, units = sample.correlation, len(sample.correlation)
    shrunk = (1 - _SHRINKAGE) * correlation + _SHRINKAGE * np.eye(units)
    room = 2 * units**2 / sample.count + gaussian_tc(correlation) - gaussian_tc(shrunk)
    outcome = gaussian_formula(sample.rows, estimator(sample.rows).scalar(), tol=room)
    return outcome.about("the total correlation")


@contract.clause(
    sample=gaussian_samples(standard=True),
    pinned=[{"sample": GaussianSample(pair(rho), 20_000)} for rho in (0, 0.8, -0.8, 0.99)],
)
def closed_form(estimator: Subject, sample: GaussianSample) -> Outcome:
    """On standardised units it gives −½ log det R."""
    return _judge(estimator, sample)


@contract.clause(
    sample=gaussian_samples(),
    pinned=[{"sample": GaussianSample(pair(0.8), 20_000, np.array([1 / 64, 16]), means=1)}],
)
def any_units(estimator: Subject, sample: GaussianSample) -> Outcome:
    """Shifting and rescaling each unit changes nothing."""
    return _judge(estimator, sample)


@contract.clause(
    pinned=[{"sample": GaussianSample(np.kron(np.eye(16), pair(0.8)).astype(float), 20_000)}],
)
def many_units(estimator: Subject, sample: GaussianSample) -> Outcome:
    """Sixteen independent pairs have sixteen times the TC of one."""
    return _judge(estimator, sample)


@contract.mistake("leaves out the factor ½")
def _doubled(latents: Array) -> float:
    """The total correlation is −½ log det R."""
    return 2 * gaussian_tc(np.cov(latents.T))


@contract.mistake("is the auditing paper's printed formula")
def _printed(latents: Array) -> float:
    """That lacks a factor ½, and its ridge depends on the units. Take −½ log det R."""
    return printed_tc(latents)


@contract.mistake("counts in bits")
def _bits(latents: Array) -> float:
    """Use the natural logarithm."""
    return gaussian_tc(np.cov(latents.T)) / float(np.log(2))


@contract.mistake("uses the covariance in place of the correlation")
def _unscaled(latents: Array) -> Any:
    """Standardise each unit first."""
    return -np.linalg.slogdet(np.cov(latents.T))[1] / 2


@contract.mistake("does not centre the units")
def _uncentred(latents: Array) -> float:
    """Subtract each unit's mean first."""
    return gaussian_tc(latents.T @ latents)


@contract.mistake("averages over the units")
def _per_unit(latents: Array) -> float:
    """The total correlation is a sum. Do not divide by D."""
    return gaussian_tc(np.cov(latents.T)) / len(latents.T)
