"""Models built around the corrected one: to ignore distractors, and to recall cues.

As in `stepping`, each is written once for NumPy and torch.
Shape letters: B batch, T time, D channels, K kept sources, C cues.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from worldlemma.csr.arrays import Values, cast, library
from worldlemma.csr.checks import Array
from worldlemma.csr.filter.corrected import CorrectedModel
from worldlemma.csr.filter.model import Model, Pass, Quick
from worldlemma.csr.relevance.cues import Cue
from worldlemma.csr.sensors.faults import usable


def mixing_unit(whole: CorrectedModel) -> Array:
    """(D,): channels are unmixed in units of their stated noise, which then stays white."""
    stated = whole.settings.noise_std
    if stated is not None and np.all(stated):
        return np.array(stated, np.float64)
    return np.array(whole.observation_units.scale.cpu().numpy())


class Projection:
    """Between float64 observations (·, D) and the kept sources (·, K) of a `FocusedModel`."""

    def __init__(self, model: FocusedModel, *, as_numpy: bool = False) -> None:
        units, sensors = model.whole.observation_units, model.whole.sensors
        self._centre, self._scale, self._unit, self._basis = (
            each.numpy() if as_numpy else each
            for each in (units.centre, units.scale, model.unit, model.basis)
        )
        self._markers = sensors and (sensors.markers.numpy() if as_numpy else sensors.markers)
        self._chosen = None if model.mixed else self._basis.argmax(1)

    def present(self, observations: Values) -> Values:
        return usable(observations, self._markers)

    def sources(self, observations: Values) -> Values:
        """NaN where a reading that they need is missing."""
        if self._chosen is not None:
            return observations[..., self._chosen]
        xp, present = library(observations), self.present(observations)
        offsets = xp.where(present, observations - self._centre, 0) / self._unit
        lacking = (~present & (self._basis != 0).any(0)).any(-1)[..., None]
        return xp.where(lacking, xp.nan, offsets @ self._basis.T)

    def channels(self, sources: Values) -> Values:
        """The observations that have these sources, and are otherwise at their mean."""
        if self._chosen is not None:
            return self._centre + (sources - self._centre[self._chosen]) @ self._basis
        return self._centre + sources @ self._basis * self._unit

    def corrected(self, observations: Values, estimates: Values) -> Values:
        """The observations, with their sources replaced by `estimates` and the rest as read."""
        kept = self.channels(estimates)
        readings = library(kept).where(self.present(observations), observations, kept)
        return readings - self.channels(self.sources(readings)) + kept

    def standardised(self, sources: Values) -> Values:
        return (self.channels(sources) - self._centre) / self._scale


class Around(Model):
    """A model whose state begins with that of an `inner` one, which does the remembering."""

    def __init__(self, whole: CorrectedModel, inner: Model, extra: int) -> None:
        super().__init__(whole.settings)
        self.whole, self.inner, self.feature_names = whole, inner, whole.feature_names
        self.state_sizes = [sum(inner.state_sizes), extra]

    def latent(self, state: Tensor) -> Tensor:
        return self.inner.latent(self._split(state)[0])

    def codes(self, latents: Tensor) -> Tensor:
        return self.inner.codes(latents)

    def denoise_rewards(self, latents: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        return self.inner.denoise_rewards(latents, actions, rewards)

    def gaps(self, elapsed: Array) -> Array:
        return self.whole.gaps(elapsed)

    def screened(self, observations: Array) -> Array:
        return self.whole.screened(observations)

    def with_evidence(self, state: Tensor, source: Tensor) -> Tensor:
        ours, rest = self._split(state)
        return torch.cat([self.inner.with_evidence(ours, self._split(source)[0]), rest], -1)

    def _split(self, state: Values) -> tuple[Values, Values]:
        return state[:, : self.state_sizes[0]], state[:, self.state_sizes[0] :]


class FocusedModel(Around):
    """The features come from an ordinary model of the kept sources alone.

    Args:
        whole: The model of every channel. Where it `denoises`, it gives the estimates, and fills
            in faulty readings before they are unmixed. Otherwise it only lends its units.
        inner: The model of K sources.
        basis: (K, D), with orthonormal rows. Unless `mixed` they are rows of the identity, and
            the sources are those channels as they come.
    """

    basis: Tensor
    unit: Tensor

    def __init__(
        self, whole: CorrectedModel, inner: Model, basis: Array, *, mixed: bool, denoises: bool
    ) -> None:
        super().__init__(whole, inner, sum(whole.state_sizes) * denoises)
        self.mixed, self.denoises = mixed, denoises
        for name, values in (("basis", basis), ("unit", mixing_unit(whole))):
            self.register_buffer(name, torch.tensor(values, device=whole.ready.device))

    def forward(
        self, state: Tensor, observations: Tensor, previous_actions: Tensor, gaps: Tensor
    ) -> Pass:
        given = state, observations, previous_actions, gaps
        result, part = self._through(self.whole, self.inner, Projection(self), *given)
        std = result.std if self.denoises else result.std[..., :0]
        return Pass(*result._replace(latents=part.latents, std=std))

    def quick(self) -> Quick | None:
        whole, inner = self.whole.quick(), self.inner.quick()
        if whole is None or inner is None:
            return None
        projection = Projection(self, as_numpy=True)
        return Quick(
            lambda *given: self._through(whole.step, inner.step, projection, *given)[0],
            inner.step_reward,
        )

    def anticipate(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.inner, CorrectedModel)
        features, rewards = self.inner.anticipate(self._split(state)[0], actions)
        seen = features[:, np.equal(self.inner.feature_names, "observation")]
        if seen.shape[1]:
            sources = self.inner.observation_units.restore(seen[:, : len(self.basis)])
            features = self._widened(features, Projection(self).standardised(sources))
        return features, rewards

    def std(self, state: Tensor) -> Tensor:
        return self.whole.std(self._split(state)[1])

    def with_evidence(self, state: Tensor, source: Tensor) -> Tensor:
        ours, theirs = self._split(super().with_evidence(state, source))
        if self.denoises:
            theirs = self.whole.with_evidence(theirs, self._split(source)[1])
        return torch.cat([ours, theirs], -1)

    def second_start(self, states: Tensor) -> Tensor | None:
        start = self.whole.second_start(self._split(states)[1]) if self.denoises else None
        return None if start is None else functional.pad(start, (self.state_sizes[0], 0))

    def _through(
        self,
        whole: Callable[..., Any],
        inner: Callable[..., Any],
        projection: Projection,
        state: Values,
        observations: Values,
        *given: Values,
    ) -> tuple[Any, Any]:
        """Run both models, by the step or by the pass. Gives the joint result, and the inner's."""
        xp, (ours, theirs) = library(state), self._split(state)
        full = whole(theirs, observations, *given) if self.denoises else None
        if full and self.mixed:
            observations = xp.where(full.accepted, observations, full.denoised)
        part = inner(ours, projection.sources(observations), *given)
        features = self._widened(part.features, projection.standardised(part.denoised))
        if full:
            state = xp.concatenate([part.state, full.state], -1)
            return full._replace(features=features, state=state), part
        denoised = projection.corrected(observations, part.denoised)
        accepted = projection.present(observations)
        return part._replace(features=features, denoised=denoised, accepted=accepted), part

    def _widened(self, features: Values, seen: Values) -> Values:
        """The inner features, with `seen` (·, D) in place of the sources."""
        names, shown, parts, start = self.inner.feature_names, self.settings.features, [], 0
        for name in shown:
            own = slice(start, start := start + names.count(name) // shown.count(name))
            parts.append(cast(seen, features) if name == "observation" else features[..., own])
        return library(features).concatenate(parts, -1)


class RecallingModel(Around):
    """The memory's last features give way to delay lines: one for each cue, from the end.

    Each shows its channel's standardised estimate of `delay` steps ago, or 0 before there is one.
    """

    def __init__(self, whole: CorrectedModel, inner: Model, cues: Sequence[Cue]) -> None:
        self._channels, self._delays = (list(each) for each in zip(*cues, strict=True))
        super().__init__(whole, inner, len(cues) * max(self._delays))
        memory = np.flatnonzero(np.equal(self.feature_names, "memory"))
        self._columns = memory[::-1][: len(cues)].tolist()

    def forward(
        self, state: Tensor, observations: Tensor, previous_actions: Tensor, gaps: Tensor
    ) -> Pass:
        ours, line = self._split(state)
        part = self.inner.forward(ours, observations, previous_actions, gaps)
        seen = self.whole.observation_units(part.denoised)
        features, line = self._recalled(part.features, line, seen)
        return part._replace(features=features, state=torch.cat([part.state, line], -1))

    def quick(self) -> Quick | None:
        if (inner := self.inner.quick()) is None:
            return None
        units = self.whole.observation_units
        centre, scale = units.centre.numpy(), units.scale.numpy()

        def step(state: Array, *given: Array) -> Any:
            ours, line = self._split(state)
            part = inner.step(ours, *given)
            seen = cast((part.denoised - centre) / scale, line)
            features, line = self._recalled(part.features[:, None], line, seen[:, None])
            return part._replace(features=features[:, 0], state=np.hstack([part.state, line]))

        return Quick(step, inner.step_reward)

    def anticipate(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        ours, line = self._split(state)
        features, rewards = self.inner.anticipate(ours, actions)
        unknown = line.new_zeros(len(line), 1, self.settings.obs_dim)  # no delay is 0
        return self._recalled(features[:, None], line, unknown)[0][:, 0], rewards

    def std(self, state: Tensor) -> Tensor:
        return self.inner.std(self._split(state)[0])

    def second_start(self, states: Tensor) -> Tensor | None:
        start = self.inner.second_start(self._split(states)[0])
        return None if start is None else functional.pad(start, (0, self.state_sizes[1]))

    def _recalled(self, features: Values, line: Values, seen: Values) -> tuple[Values, Values]:
        """The features (B, T, ·) with the cues in, and the line after T more readings `seen`."""
        longest, steps = max(self._delays), seen.shape[1]
        earlier = line.reshape(len(line), longest, len(self._delays))
        line = library(line).concatenate([earlier, seen[..., self._channels]], 1)
        features = features * 1  # a copy, in either library
        for cue, (column, delay) in enumerate(zip(self._columns, self._delays, strict=True)):
            features[..., column] = line[:, longest - delay : longest - delay + steps, cue]
        return features, line[:, steps:].reshape(len(line), self.state_sizes[1])
