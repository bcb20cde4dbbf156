"""What the noisy data says of each channel: whether it has noise, how much, and how it fails."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma._core.errors import InputError
from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode, as_episodes, pieces, stack
from worldlemma.csr.linear.noise import MIN_TRANSITIONS, fit_noise
from worldlemma.csr.sensors import exact, faults
from worldlemma.csr.sensors.trends import TrendFit, fit_trends
from worldlemma.csr.units import centre_and_scale

Kind = Literal["noisy", "discrete", "counter", "noise-free", "unclear"]
KINDS: dict[Kind, str] = {
    "noisy": "it is noisy",
    "discrete": "it takes a few values or holds them, as a flag, a label or a set-point does",
    "counter": "it runs one way, as a clock or a counter does",
    "noise-free": "it has no noise to speak of",
    "unclear": "its noise cannot be told from its signal",
}

EVEN = -1.0
"""In place of a period: times are given, but the readings count as evenly spaced."""

_NOMINAL_NOISE = 0.01  # of a channel that has none, over its spread: the guard needs a unit
_LEAST_SHARE = 0.1
_STANDARD_ERRORS = 3.5
_MOST_STEPS = 20_000


class UnclearNoiseWarning(UserWarning):
    """Some channels are left as they are, since their noise cannot be told from their signal."""


@dataclass(frozen=True)
class Channel:
    """What was found of one channel. Only a "noisy" one is ever changed, except to fill gaps."""

    kind: Kind
    noise_std: float = 0.0
    markers: tuple[float, ...] = ()
    """Values that stand for a missing reading."""
    spike_rate: float = 0.0
    """The share of readings that are spikes."""

    @property
    def reason(self) -> str:
        """The kind, in words."""
        return KINDS[self.kind]


class Sensors(nn.Module):
    """The survey's findings, one value to a channel. Sizes are in units of the noise."""

    kinds: Tensor
    noise: Tensor
    """In the data's units; nominal where the channel is not noisy."""
    spread: Tensor
    markers: Tensor
    whole: Tensor
    roughness: Tensor
    spike_rate: Tensor
    spike_size: Tensor
    spike_width: Tensor
    """With `spike_size`, the mean and standard deviation of a spike's log height."""
    jump_rate: Tensor
    signal_roughness: Tensor
    """What the signal adds to the variance that high differences of the readings show."""
    resolution: Tensor
    """The least such variance that can be told from 0."""
    optimism: Tensor
    """How much larger than it expects a model's error may be, for want of data."""
    period: Tensor
    """The typical time between readings; `EVEN`; or 0 if no times were given."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("kinds", torch.zeros(channels, dtype=torch.int64))
        self.register_buffer("whole", torch.zeros(channels, dtype=torch.bool))
        self.register_buffer("period", torch.zeros((), dtype=torch.float64))
        self.register_buffer("markers", torch.from_numpy(faults.marker_table([()] * channels)))
        for name in ("noise", "roughness"):
            self.register_buffer(name, torch.ones(channels, dtype=torch.float64))
        for name in ("spread", "spike_width", "jump_rate", "resolution", "optimism"):
            self.register_buffer(name, torch.ones(channels, dtype=torch.float32))
        for name in ("spike_rate", "spike_size", "signal_roughness"):
            self.register_buffer(name, torch.zeros(channels, dtype=torch.float32))

    @property
    def noisy(self) -> Array:
        return np.asarray(self.kinds.cpu().numpy() == 0)

    @property
    def channels(self) -> tuple[Channel, ...]:
        columns = (self.kinds, self.noise * (self.kinds == 0), self.markers, self.spike_rate)
        return tuple(
            Channel(list(KINDS)[kind], noise, tuple(m for m in marks if m < faults.BEYOND), rate)
            for kind, noise, marks, rate in zip(*(each.tolist() for each in columns), strict=True)
        )

    def screened(self, readings: Array) -> Array:
        """A copy of consecutive readings (T, D), with NaN for markers and spikes.

        It looks ahead, so it serves for training only.
        """
        kept = np.where(faults.usable(readings, self.markers.cpu().numpy()), readings, np.nan)
        for channel in np.flatnonzero(self.spike_rate.cpu().numpy()):
            rows = np.flatnonzero(~np.isnan(kept[:, channel]))
            heights, _ = faults.excursions(kept[rows, channel], float(self.roughness[channel]))
            kept[rows[heights != 0], channel] = np.nan
        return kept

    def survey(self, episodes: Sequence[Episode], noise_std: Array | None) -> None:
        """Examine checked episodes. The data overrules a `noise_std` (D,) that it contradicts."""
        log = _Log(episodes)
        stated = np.full(log.rows.shape[1], np.nan) if noise_std is None else noise_std
        channels = [log.first_look(index, level) for index, level in enumerate(stated)]
        heights = [log.remove_spikes(index, channels) for index in range(len(channels))]
        self.period.fill_(log.settle_clock(channels))
        channels = log.with_noise(channels)

        scale = centre_and_scale(log.rows)[1]
        noise = np.array([channel.noise_std for channel in channels])
        noise = np.where(noise > 0, noise, _NOMINAL_NOISE * scale)
        counts = np.maximum(np.sum(~np.isnan(log.rows), 0), 1)
        whole = ~np.any(np.abs(log.rows - np.round(log.rows)) > 0, 0)
        found = {
            "kinds": [list(KINDS).index(channel.kind) for channel in channels],
            "noise": noise,
            "markers": faults.marker_table([channel.markers for channel in channels]),
            "spread": np.maximum(scale / noise, 1),
            "whole": whole,
            "optimism": 1 + 4 / np.sqrt(counts),
            "resolution": 1e-4 + whole / (500 * noise**2),
            "signal_roughness": np.maximum((log.roughness / noise) ** 2 - 1, 0),
            "roughness": log.roughness,
            "jump_rate": (log.jumps + 0.5) / counts,
        }
        for name, values in found.items():
            self.get_buffer(name).copy_(torch.from_numpy(np.asarray(values)))
        for index, (channel, spikes) in enumerate(zip(channels, heights, strict=True)):
            if len(spikes) and channel.kind == "noisy":
                sizes = np.log(spikes / noise[index])
                self.spike_rate[index] = len(spikes) / int(counts[index] + len(spikes))
                self.spike_size[index], self.spike_width[index] = (
                    sizes.mean(),
                    max(sizes.std(), 0.4),
                )


class _Log:
    """All episodes end to end. Each stage leaves NaN in `rows` for the readings it rules out."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.episodes = episodes
        rows = np.concatenate([each.observations for each in episodes], dtype=np.float64)
        self.rows = np.where(faults.usable(rows), rows, np.nan)
        self.lengths = np.array([len(each.observations) for each in episodes])
        self.owners = np.repeat(np.arange(len(episodes)), self.lengths)
        self.roughness, self.jumps = np.zeros((2, rows.shape[1]))
        self.leaps = np.zeros(rows.shape)  # the height of each jump
        self.period = 0.0

    def readings(self, channel: int) -> tuple[Array, Array, Array]:
        """The rows with a reading, the readings, and which follow another of their episode."""
        rows = np.flatnonzero(~np.isnan(self.rows[:, channel]))
        return rows, self.rows[rows, channel], np.diff(self.owners[rows], prepend=-1) == 0

    def first_look(self, channel: int, stated: float) -> Channel:
        """What the values show at once. A noisy channel's noise is NaN if it is yet to be found."""
        _, values, _ = self.readings(channel)
        markers = tuple(faults.find_markers(values)) if stated else ()
        column = self.rows[:, channel].copy()
        self.rows[np.isin(column, markers), channel] = np.nan
        _, values, linked = self.readings(channel)
        steps = np.diff(values)[linked[1:]]
        if (counts := exact.is_counter(steps)) or exact.is_label(values) or exact.is_held(steps):
            self.rows[:, channel] = column  # here a value that stands apart is just another value
            return Channel("counter" if counts else "discrete")
        rough = self.roughness[channel] = exact.roughness(values)
        if not stated or not rough or exact.is_only_rounded(values, stated, rough):
            return Channel("noise-free", markers=markers)
        contradicted = rough < stated / 4 and len(values) > 20
        return Channel("noisy", np.nan if contradicted else stated, markers)

    def remove_spikes(self, channel: int, channels: Sequence[Channel]) -> Array:
        """The heights of the channel's spikes."""
        if channels[channel].kind != "noisy":
            return np.zeros(0)
        rows, values, linked = self.readings(channel)
        heights, jumps = faults.excursions(values, self.roughness[channel])
        heights *= self.lengths[self.owners[rows]] > 4  # a brief episode is itself an excursion
        self.jumps[channel] = np.sum(jumps & linked)
        steps = np.diff(values, prepend=values[0])
        self.leaps[rows, channel] = steps * (
            jumps & linked & (np.convolve(heights != 0, [1, 1])[:-1] == 0)
        )
        if not heights.any():
            return np.zeros(0)
        flags = [each.kind == "discrete" for each in channels]
        before = [each.actions[: len(each.observations) - 1] for each in self.episodes]
        actions = np.concatenate([np.pad(each, ((1, 0), (0, 0))) for each in before])
        known = np.nan_to_num(self.rows[:, flags])
        causes = np.column_stack([actions, known, np.roll(known, 1, 0)])[rows]
        if not faults.are_spikes(values, heights, self.roughness[channel], causes):
            return np.zeros(0)
        self.rows[rows[heights != 0], channel] = np.nan
        self.roughness[channel] = exact.roughness(values[heights == 0]) or self.roughness[channel]
        return np.asarray(np.abs(heights[heights != 0]))

    def settle_clock(self, channels: Sequence[Channel]) -> float:
        """The typical time between readings, or `EVEN` if that explains them clearly better.

        That is so when the times say when a reading was logged, and not when it was taken.
        """
        gaps = np.concatenate(
            [[], *(np.diff(e.times) for e in self.episodes if e.times is not None)]
        )
        if not np.any(gaps > 0):
            return 0.0
        self.period = float(np.median(gaps[gaps > 0]))
        noisy = np.flatnonzero([each.kind == "noisy" for each in channels])
        if len(noisy) and self.uneven:
            timed, even = (self.trends(noisy, timed=each).log_likelihood for each in (True, False))
            if even.sum() > timed.sum() + 3:
                self.period = EVEN
        return self.period

    @property
    def uneven(self) -> bool:
        return self.period > 0 and any(
            np.any(np.abs(np.diff(each.times) / self.period - 1) > 0.1)
            for each in self.episodes
            if each.times is not None
        )

    def cleaned(self) -> list[Episode]:
        """The episodes without their jumps either, such as an angle's wraps, which hide noise."""
        ends = np.cumsum(self.lengths)[:-1]
        pairs = zip(np.split(self.rows, ends), np.split(self.leaps, ends), strict=True)
        split = [rows - leaps.cumsum(0) for rows, leaps in pairs]
        return [e._replace(observations=rows) for e, rows in zip(self.episodes, split, strict=True)]

    def trends(self, chosen: Array, *, timed: bool) -> TrendFit:
        stretches = pieces(self.cleaned(), 400)
        windows = stack(stretches[:: -(-len(self.rows) // _MOST_STEPS)])
        readings = np.where(windows.observed[..., None], windows.observations[..., chosen], np.nan)
        gaps = relative_gaps(windows.elapsed, self.period * timed)
        centre = centre_and_scale(self.rows[:, chosen])[0]
        return fit_trends(readings - centre, gaps, self.roughness[chosen])

    def with_noise(self, channels: Sequence[Channel]) -> list[Channel]:
        """The channels, with any unknown noise estimated or found to be none or unclear."""
        counts = np.sum(~np.isnan(self.rows), 0) - len(self.episodes)
        channels = [
            Channel("unclear", markers=each.markers)
            if np.isnan(each.noise_std) and count < MIN_TRANSITIONS / 2
            else each
            for each, count in zip(channels, counts, strict=True)
        ]
        if not any(np.isnan(each.noise_std) for each in channels):
            return channels
        noisy = np.array([each.kind == "noisy" for each in channels])
        chosen = np.flatnonzero(noisy)
        noise, shares, errors = fit_noise(self.cleaned(), noisy)
        # The linear model takes steps as even, and has to imagine the readings that are missing.
        sparse = np.isnan(self.rows[:, chosen]).mean(0) > 0.4
        if sparse.any() or self.uneven:
            by_trend, trend_shares, _ = self.trends(chosen, timed=True)
            better = sparse | (self.uneven & (by_trend < errors))
            errors = np.where(better, by_trend / np.sqrt(trend_shares + 1e-12), errors)
            noise, shares = np.where(better, [by_trend, trend_shares], [noise, shares])
        for index, *fit in zip(chosen.tolist(), noise, shares, errors, strict=True):
            if np.isnan(channels[index].noise_std):
                kind = self._judged(index, *fit)
                # One spike that was missed inflates the estimate, and not this bound.
                most = self.roughness[index] * (1 + 2 / np.sqrt(counts[index]))
                level = float(min(fit[0], most)) * (kind == "noisy")
                channels[index] = replace(channels[index], kind=kind, noise_std=level)
        return channels

    def _judged(self, channel: int, noise: float, share: float, error: float) -> Kind:
        """Whether to believe in `noise`, which is a `share` of prediction errors of this size.

        Noise shows only against a predictable signal. If the past explains R² of the variance,
        the share is known to about 1 / (R² √n): for a signal that is new at every step, not at all.
        """
        _, values, _ = self.readings(channel)
        rough, spread = self.roughness[channel], values.std()
        if noise > 2 * rough or noise < 1e-4 * spread or exact.is_only_rounded(values, noise, 0):
            return "noise-free"
        explained = max(1 - (error / spread) ** 2, 1e-9)
        doubt = _STANDARD_ERRORS / (explained * np.sqrt(min(len(values), _MOST_STEPS)))
        if share > max(doubt, _LEAST_SHARE):
            return "noisy"
        return "noise-free" if doubt < 0.5 else "unclear"


def relative_gaps(elapsed: Array, period: float) -> Array:
    """Times between readings in typical steps. 1 where unknown, or if there is no period."""
    if period <= 0:
        return np.ones(elapsed.shape)
    return np.asarray(np.where(np.isnan(elapsed), 1, np.clip(elapsed / period, 0, 1000)))


def estimate_noise(observations: Any, actions: Any = None, *, times: Any = None) -> Array:
    """The standard deviation (D,) of the sensor noise on each channel of some sequences.

    This is the white part of a linear state-space model, fitted by maximum likelihood once markers
    and spikes are set aside. It is 0 for an exact channel, and for one whose noise cannot be told
    from its signal, which an `UnclearNoiseWarning` names.

    Args:
        observations: (N, T, D), or a list of (T, D) episodes of any lengths. NaN is missing.
        actions: Likewise, if the system is driven; action t follows observation t.
        times: Likewise, if the observations are unevenly spaced.
    """
    episodes = as_episodes(observations, actions, None, times=times)
    transitions = sum(len(episode.observations) - 1 for episode in episodes)
    if transitions < MIN_TRANSITIONS:
        raise InputError(
            f"The noise cannot be estimated from {transitions} transitions. "
            f"Give at least {MIN_TRANSITIONS}, or give the noise's standard deviation."
        )
    sensors = Sensors(episodes[0].observations.shape[1])
    sensors.survey(episodes, None)
    warn_of_unclear(sensors.channels)
    return np.array([channel.noise_std for channel in sensors.channels])


def warn_of_unclear(channels: Sequence[Channel]) -> None:
    """Tell the caller's caller which channels are left alone for want of evidence."""
    if unclear := [index for index, channel in enumerate(channels) if channel.kind == "unclear"]:
        warnings.warn(
            f"Noise cannot be told from signal in channels {unclear}, so they are left as they "
            "are. Give more data, or state noise_std: 0 for a channel that is exact.",
            UnclearNoiseWarning,
            stacklevel=3,
        )
