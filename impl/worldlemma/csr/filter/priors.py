"""The network's law of the clean value at one step, and what it makes of a reading.

Values are in units of the noise, about the data's mean.
Shape letters: B batch, D channels, M mixture components.
"""

from __future__ import annotations

from types import SimpleNamespace

import torch

from worldlemma.csr.arrays import Values, at_least, library, sigmoid
from worldlemma.csr.diffusion.asynchronous import AsynchronousDiffusion
from worldlemma.csr.sensors.guard import Belief

_PROBES = 8


class MixturePrior:
    """`MixtureScore.law` and its posterior, for NumPy or torch."""

    def __init__(self, diffusion: SimpleNamespace, condition: Values) -> None:
        network, xp = diffusion.network, library(condition)
        dim, spread = len(network.spread), network.spread / diffusion.level
        values = run_perceptron(network.head, condition).reshape(-1, *network.base.shape)
        values = values + network.base
        drift = condition @ network.drift.weight.T
        self._logits, self._means = (
            values[..., 0],
            (values[..., 1 : 1 + dim] + drift[:, None]) * spread,
        )
        self._variances = (xp.exp(-at_least(-values[..., 1 + dim : 1 + 2 * dim], -8)) * spread) ** 2
        self._factors = values[..., 1 + 2 * dim :] * spread

    def forecast(self) -> tuple[Values, Values]:
        """The mean and variance (B, D) of the clean value."""
        return _moments(self._logits, self._means, self._variances + self._factors**2)

    def given(self, readings: Values, present: Values) -> Belief:
        """The Tweedie step, with the channels that are not `present` integrated out."""
        xp, seen, totals = library(readings), present[:, None], self._variances + 1
        offsets, precisions = readings[:, None] - self._means, seen / totals
        scaled = self._factors * precisions
        stretch = 1 + (scaled * self._factors).sum(-1)[..., None]
        along = self._factors * ((scaled * offsets).sum(-1)[..., None] / stretch)
        solved = precisions * (offsets - along)
        energy = (offsets * solved + seen * xp.log(totals)).sum(-1) + xp.log(stretch[..., 0])
        shrinkages = precisions - scaled * scaled / stretch
        changes = xp.where(seen, -solved, self._means + along)
        variances = xp.where(seen, 1 - shrinkages, self._variances + self._factors**2 / stretch)
        shares = _softmax(self._logits - energy / 2)[:, None]
        change = (shares @ changes)[:, 0]
        variance = (shares @ (variances + (changes - change[:, None]) ** 2))[:, 0]
        return Belief(change, (shares @ shrinkages)[:, 0], variance)


class FreeFormPrior:
    """`MixturePrior` for the MLP and the UNet, whose posterior is known only by their score."""

    def __init__(self, diffusion: AsynchronousDiffusion, condition: torch.Tensor) -> None:
        self._diffusion, self._condition = diffusion, condition
        self._variance = (diffusion.network.spread / diffusion.level).square()
        self._mean = (
            (diffusion.predict(condition) - diffusion.centre) / diffusion.noise_std
        ).float()

    def forecast(self) -> tuple[Values, Values]:
        return self._mean, self._variance.expand_as(self._mean)

    def given(self, readings: Values, present: Values) -> Belief:
        """The score's slope is found by nudging the channels, in a few groups."""
        level, dim = self._diffusion.level, readings.shape[1]
        groups = torch.arange(dim, device=readings.device) % _PROBES
        nudges = 0.05 * (
            groups == torch.arange(-1, min(dim, _PROBES), device=groups.device)[:, None]
        )
        points = (torch.where(present, readings, self._mean) + nudges[:, None]).flatten(0, 1)
        scores = self._diffusion.network(
            points * level, level, self._condition.repeat(len(nudges), 1)
        )
        changes = (scores * level).view(len(nudges), *readings.shape)
        slope = ((changes - changes[0]) * nudges[:, None]).sum(0) / 0.05**2
        change = torch.where(present, changes[0], self._mean + changes[0])
        variance = torch.where(present, (1 + slope).clamp(min=0), self._variance)
        return Belief(change, (-slope).clamp(1e-3, 1), variance)


def run_perceptron(layers: SimpleNamespace, values: Values) -> Values:
    """Apply a `perceptron` that has these weights."""
    for index in "024":
        if index != "0":
            values = values * sigmoid(values)
        layer = getattr(layers, index)
        values = values @ layer.weight.T + layer.bias
    return values


def _softmax(logits: Values) -> Values:
    xp = library(logits)
    shares = xp.exp(at_least(logits - xp.amax(logits, axis=-1, keepdims=True), -60))
    return shares / shares.sum(-1)[..., None]


def _moments(logits: Values, means: Values, variances: Values) -> tuple[Values, Values]:
    shares = _softmax(logits)[:, None]
    mean = shares @ means
    return mean[:, 0], (shares @ (variances + (means - mean) ** 2))[:, 0]
