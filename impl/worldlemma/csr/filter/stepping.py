"""One step of the corrected model, written once for NumPy and torch.

Running it in NumPy takes about half off the CPU time of a whole PPO run behind a frozen filter on
Pendulum-P. Training uses the same weights through torch's modules, many steps at a time; a property
test holds the two equal.

Shape letters: B batch, T time, D channels.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import torch

from worldlemma.csr.arrays import Values, cast, library, sigmoid, weights_of, within
from worldlemma.csr.filter.priors import FreeFormPrior, MixturePrior, run_perceptron
from worldlemma.csr.linear.kalman import LinearStep
from worldlemma.csr.linear.statespace import HORIZON
from worldlemma.csr.sensors.faults import usable
from worldlemma.csr.sensors.guard import Belief, Weighing
from worldlemma.csr.sensors.survey import KINDS

if TYPE_CHECKING:
    from worldlemma.csr.filter.corrected import CorrectedModel

FARTHEST = 1e6
"""In standard deviations of the data. Nothing overflows float32 within this."""


class Stepped(NamedTuple):
    """Every field has shape (B, ·)."""

    features: Values
    denoised: Values
    memory: Values
    state: Values
    variance: Values
    """Of the estimate, over that of the noise. Empty without the guard."""
    accepted: Values
    """False where the reading is missing or a spike."""
    beliefs: tuple[Belief, ...]
    """The network's, and the Kalman filter's if there is one."""


class Stepper:
    """Steps a model. Build another once the model has been trained further."""

    def __init__(self, model: CorrectedModel, *, as_numpy: bool) -> None:
        self._model, self._settings = model, model.settings
        self._weights = weights = weights_of(model, as_numpy=as_numpy)
        self._parts = [slice(*ends) for ends in pairwise(accumulate(model.state_sizes, initial=0))]
        self._like = weights.lstm.bias_ih_l0
        self._denoises = model.observation_denoiser is not None and bool(model.ready)
        self._guarded = model.sensors is not None and self._denoises
        if self._denoises:
            diffusion = weights.observation_denoiser
            self._noise = diffusion.scale * cast(diffusion.level, diffusion.scale)
            self._unit = cast(self._noise / weights.observation_units.scale, self._like)
            self._share = cast(weights.linear_share, self._like)
        if self._guarded:
            kinds = weights.sensors.kinds
            self._noisy, self._held = kinds == 0, kinds == list(KINDS).index("discrete")
            self._spiky = bool((weights.sensors.spike_rate > 0).any())

    def step(self, state: Values, observations: Values, actions: Values, gaps: Values) -> Stepped:
        """Take in float64 observations (B, D), the actions before them, and `gaps` (B, 1)."""
        xp, weights, units = library(state), self._weights, self._weights.observation_units
        hidden, cell, last_seen, mean, age, variance, guard = (
            state[:, part] for part in self._parts
        )
        age = within(age, HORIZON - 1)
        present = usable(observations, weights.sensors.markers if self._guarded else None)
        observations = xp.where(present, observations, units.centre + last_seen * units.scale)
        seen, actions = (
            self._standard(units, observations),
            self._standard(weights.action_units, actions),
        )
        actions, gaps = actions * (age > 0), xp.where(age > 0, cast(gaps, age), 1)

        denoised, accepted = observations, present
        beliefs: tuple[Belief, ...] = ()
        if self._denoises:
            network, linear = self._priors(hidden, last_seen, seen, mean, actions, gaps, age)
            readings = seen / self._unit
            if self._guarded:
                forecast = self._forecast(network, linear, age)
                weighing = Weighing(
                    weights.guard, weights.sensors, guard, age == 0, gaps, *forecast
                )
                if self._spiky:
                    accepted = present & ~weighing.spikes(readings, present)
            modelled = accepted & self._noisy if self._guarded else accepted
            beliefs, mean = self._beliefs(network, linear, seen, modelled, mean, age)
            belief = Belief(*(self._blend(*each) for each in zip(*beliefs, strict=True)))
            change = belief.change
            if self._guarded:
                readings = readings * accepted
                belief = self._where_noisy(belief, readings, accepted)
                change, variance, guard = weighing.conclude(readings, accepted, belief, self._share)
                estimated = self._noisy | ~accepted
                change, variance = change * estimated, variance * estimated
            denoised = xp.where(accepted, observations, units.centre) + change * self._noise
            if not accepted.all():
                denoised, seen = self._filled(denoised, observations, seen, accepted)

        hidden, cell = self._lstm(self._model.memory_input(seen, actions, gaps), hidden, cell)
        features = [self._feature(name, denoised, hidden) for name in self._settings.features]
        state = xp.concatenate([hidden, cell, seen, mean, age + 1, variance, guard], 1)
        return Stepped(
            xp.concatenate(features, 1), denoised, hidden, state, variance, accepted, beliefs
        )

    def expected(self, state: Values, actions: Values) -> Values:
        """The observations (B, D) expected to follow `actions`."""
        xp, units = library(state), self._weights.observation_units
        hidden, _, seen, mean, age, _, _ = (state[:, part] for part in self._parts)
        if self._denoises:
            taken, age = (
                self._standard(self._weights.action_units, actions),
                within(age, HORIZON - 1),
            )
            network, linear = self._priors(hidden, seen, seen, mean, taken, xp.ones_like(age), age)
            predictions = [
                network.forecast()[0] * self._unit,
                *([linear.prediction] if linear else []),
            ]
            predicted = self._blend(*predictions)
            if self._guarded:
                moved = run_perceptron(
                    self._weights.exact_model, xp.concatenate([hidden, taken], 1)
                )
                predicted = xp.where(self._noisy, predicted, seen + moved)
            seen = predicted
        return units.centre + seen * units.scale

    def step_reward(self, state: Values, actions: Values, rewards: Values) -> Values:
        """Denoised rewards (B,), for a model whose score is the mixture."""
        if self._model.reward_denoiser is None or not self._weights.ready:
            return rewards
        xp, diffusion = library(state), self._weights.reward_denoiser
        taken = self._standard(self._weights.action_units, actions)
        prior = MixturePrior(diffusion, xp.concatenate([state[:, self._parts[0]], taken], 1))
        noise = diffusion.scale * diffusion.level
        readings = cast((rewards[:, None] - diffusion.centre) / noise, state)
        return rewards + (prior.given(readings, readings == readings).change * noise)[:, 0]

    def completed(self, seen: Values, present: Values, actions: Values) -> Values:
        """Standardised windows (B, T, D) with their gaps filled causally, for training on.

        The linear path fills them, where there is one, at a fraction of the network's cost.
        """
        xp, rows = library(seen), []
        last, ages = xp.zeros_like(seen[:, 0]), xp.zeros_like(seen[:, 0, :1])
        mean = xp.tile(ages, (1, self._model.kalman.state_size)) if self._model.kalman else None
        for t in range(seen.shape[1]):
            row = xp.where(present[:, t], seen[:, t], last)
            if mean is not None and self._denoises:
                linear = self._linear(last, row, mean, actions[:, t], ages + min(t, HORIZON - 1))
                skipped = ~present[:, t] & self._noisy if self._guarded else ~present[:, t]
                change, _, mean = linear.update(row, ~skipped)
                row = xp.where(skipped, change, row)
            rows.append(last := row)
        return xp.stack(rows, 1)

    def _priors(
        self,
        hidden: Values,
        last_seen: Values,
        seen: Values,
        mean: Values,
        actions: Values,
        gaps: Values,
        age: Values,
    ) -> tuple[MixturePrior | FreeFormPrior, LinearStep | None]:
        noisy = self._noisy if self._guarded else None
        context = self._model.context(hidden, last_seen, seen, actions, gaps, noisy)
        linear = self._linear(last_seen, seen, mean, actions, age) if self._model.kalman else None
        if self._settings.network == "mixture":
            return MixturePrior(self._weights.observation_denoiser, context), linear
        assert self._model.observation_denoiser is not None
        return FreeFormPrior(self._model.observation_denoiser, context), linear

    def _linear(
        self, last_seen: Values, seen: Values, mean: Values, actions: Values, age: Values
    ) -> LinearStep:
        # The path's weights on the noisy channels, as inputs, are zero.
        inputs = (
            library(seen).concatenate([actions, last_seen, seen], 1) if self._guarded else actions
        )
        return LinearStep(self._weights.kalman, mean, inputs, self._index(age), self._unit)

    def _index(self, age: Values) -> Values:
        return age[:, 0].long() if isinstance(age, torch.Tensor) else age[:, 0].astype(int)

    def _forecast(
        self, network: MixturePrior | FreeFormPrior, linear: LinearStep | None, age: Values
    ) -> tuple[Values, Values]:
        """The blended prediction and its variance. Of an exact channel, its usual range."""
        prediction, variance = network.forecast()
        if linear:
            prediction = self._blend(prediction, linear.prediction / self._unit)
            variance = self._blend(variance, linear.variance)
        spread = self._weights.sensors.spread
        return prediction * self._noisy, library(age).where(self._noisy, variance, spread**2)

    def _beliefs(
        self,
        network: MixturePrior | FreeFormPrior,
        linear: LinearStep | None,
        seen: Values,
        present: Values,
        mean: Values,
        age: Values,
    ) -> tuple[tuple[Belief, ...], Values]:
        own = network.given(seen / self._unit, present)
        if not linear:
            return (own,), mean
        change, shrinkage, mean = linear.update(seen, present)
        variance = 1 - shrinkage
        if self._guarded and not present.all():
            variance = library(seen).where(present, variance, linear.variance)
        return (own, Belief(change / self._unit, shrinkage, variance)), mean

    def _blend(self, network: Values, linear: Values | None = None) -> Values:
        return network if linear is None else network + self._share * (linear - network)

    def _where_noisy(self, belief: Belief, readings: Values, present: Values) -> Belief:
        """The model's belief of the noisy channels, and of the others only their usual range."""
        if self._noisy.all():
            return belief
        xp, prior = library(readings), self._weights.sensors.spread**2
        plain = -readings / (prior + 1), 1 / (prior + 1), xp.where(present, 1, prior)
        return Belief(*(xp.where(self._noisy, *pair) for pair in zip(belief, plain, strict=True)))

    def _filled(
        self, denoised: Values, observations: Values, seen: Values, accepted: Values
    ) -> tuple[Values, Values]:
        """The estimates, in which a discrete channel holds its value; and the memory's input."""
        xp = library(seen)
        if self._guarded:
            last = xp.where(self._weights.sensors.whole, observations.round(), observations)
            denoised = xp.where(self._held & ~accepted, last, denoised)
            accepted = accepted | ~self._noisy
        estimates = self._standard(self._weights.observation_units, denoised)
        return denoised, xp.where(accepted, seen, estimates)

    def _standard(self, units: SimpleNamespace, values: Values) -> Values:
        return cast(within((values - units.centre) / units.scale, FARTHEST), self._like)

    def _lstm(self, inputs: Values, hidden: Values, cell: Values) -> tuple[Values, Values]:
        xp, lstm = library(inputs), self._weights.lstm
        gates = inputs @ lstm.weight_ih_l0.T + hidden @ lstm.weight_hh_l0.T
        gates = (gates + lstm.bias_ih_l0 + lstm.bias_hh_l0).reshape(-1, 4, hidden.shape[1])
        opened = sigmoid(gates)
        cell = opened[:, 1] * cell + opened[:, 0] * xp.tanh(gates[:, 2])
        return opened[:, 3] * xp.tanh(cell), cell

    def _feature(self, name: str, denoised: Values, memory: Values) -> Values:
        if name == "observation":
            return self._standard(self._weights.observation_units, denoised)
        return memory if name == "memory" else run_perceptron(self._weights.metric.embed, memory)
