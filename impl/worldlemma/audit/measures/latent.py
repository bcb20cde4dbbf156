"""How much the latent holds of what the agent sees, and how far its prior is from it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from worldlemma.audit.measures import regression
from worldlemma.audit.measures.agent import NotFinite
from worldlemma.audit.measures.estimate import (
    Estimate,
    Figures,
    NotMeasurable,
    Unmeasured,
    attempt_each,
)
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.readout import without_carried
from worldlemma.audit.measures.sample import scored_steps
from worldlemma.audit.measures.skill import (
    complement,
    deviations,
    mean_over,
    over_baseline,
    require_clips,
)

_ACTIVE = 0.02  # nats
_PROBE_INPUTS = 96

METRICS = {
    "information": Metric(
        "Posterior information", "Mean KL of the posterior from the average posterior, in nats.", 0
    ),
    "capacity": Metric("Latent capacity", "The most nats that a categorical latent can hold."),
    "active_groups": Metric(
        "Active groups", f"Groups or dimensions of the latent that carry {_ACTIVE} nats or more.", 0
    ),
    "kl": Metric("KL from the prior", "Mean KL of the posterior from the prior, in nats."),
    "prior_error": Metric(
        "Prior error", "The prior's distance from the posterior, over the average posterior's.", 1
    ),
    "state_r2": Metric("State R²", "Of the observation, by a linear map from the state.", 0),
}


def measure(examination: Examination) -> Readings:
    """A deterministic latent has no information in nats, and its distances are squared errors."""
    along, counted = examination.along_clips(), scored_steps(examination.sample().clips)
    require_clips(counted)
    if along.posterior is None or along.prior is None:
        raise NotMeasurable("The agent has no latent that it predicts.")
    if not (along.posterior.isfinite().all() and along.prior.isfinite().all()):
        raise NotFinite("latent")
    figures: Figures = dict.fromkeys(METRICS, Unmeasured("The agent's Trace has no beliefs."))
    if along.probabilities is not None:
        _, _, _, groups, classes = along.probabilities.shape
        figures["capacity"] = Estimate(groups * math.log(classes))
        divergences = categorical_divergences(along.probabilities.cpu(), counted)
    elif along.moments is not None:
        figures["capacity"] = Unmeasured("A Gaussian latent has no such limit.")
        divergences = gaussian_divergences(along.moments.cpu(), counted)
    else:
        squares = (along.posterior - along.prior).square()
        divergences = deviations(along.posterior, counted).square(), squares
    from_average, from_prior = (divergence.sum(-1) for divergence in divergences)
    if along.probabilities is not None or along.moments is not None:
        figures["information"] = mean_over(from_average, counted)
        figures["kl"] = mean_over(from_prior, counted)
        figures["active_groups"] = Estimate(int((divergences[0][counted].mean(0) >= _ACTIVE).sum()))
    flat = "The posterior is the same for every frame."
    figures |= attempt_each(
        prior_error=lambda: over_baseline(from_prior, from_average, counted, flat)
    )
    state = along.posterior
    if along.state is not None:
        state = without_carried(examination.states(), examination.traits)
    figures |= attempt_each(state_r2=lambda: _probe(examination, state, counted))
    return Readings(figures)


def categorical_divergences(probabilities: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """KL (N, T, groups) of each posterior from the average of the counted ones, and from its prior.

    The mean of the first is the mutual information between a group and the agent's history.
    """
    posterior, prior = probabilities.unbind(2)
    negentropy = torch.special.xlogy(posterior, posterior)

    def divergence(other: Tensor) -> Tensor:
        cross = posterior * other.clamp(min=torch.finfo(other.dtype).tiny).log()
        terms: Tensor = negentropy - cross
        return terms.sum(-1, dtype=torch.float64).clamp(min=0)

    return divergence(posterior[counted].mean(0)), divergence(prior)


def gaussian_divergences(moments: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The same (N, T, Z). The average is the Gaussian with the mean and variance of them all."""
    (mean, scale), prior = (x.unbind(2) for x in moments.double().unbind(2))

    def divergence(centre: Tensor, width: Tensor) -> Tensor:
        share = (scale / width).square()
        twice: Tensor = share + ((mean - centre) / width).square() - 1 - share.log()
        return twice.clamp(min=0) / 2

    variance = mean[counted].var(0, correction=0) + scale[counted].square().mean(0)
    return divergence(mean[counted].mean(0), variance.sqrt()), divergence(*prior)


def _probe(examination: Examination, state: Tensor, counted: Tensor) -> Estimate:
    """Held-out R² of the observations' leading components. It needs no decoder."""
    targets = examination.sample().components
    inputs = regression.leading_components(
        state.cpu()[counted], min(_PROBE_INPUTS, len(targets) // 8)
    )
    errors, baseline = torch.zeros(2, *counted.shape, dtype=torch.float64)
    residuals = regression.held_out_residuals(inputs, targets, counted.nonzero()[:, 0])
    errors[counted], baseline[counted] = residuals.square().sum(1), targets.square().sum(1)
    return complement(over_baseline(errors, baseline, counted, "Every observation is the same."))


FAMILY = Family("latent", METRICS, measure)
