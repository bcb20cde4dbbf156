"""Whether the replay is something that an agent could learn from. No model is involved."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np
import torch

from worldlemma.audit.measures import alignment, estimate
from worldlemma.audit.measures.estimate import (
    Estimate,
    Figures,
    NotMeasurable,
    attempt,
    attempt_each,
)
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.sample import ReplaySample
from worldlemma.audit.measures.skill import mean_over
from worldlemma.protocols import Clips

METRICS = {
    "nonfinite_steps": Metric("Steps not finite", "Share of steps that hold NaN or infinity."),
    "frames_changed": Metric("Frames that change", "Share of steps whose observation is new.", 0),
    "largest_reward": Metric("Largest reward", "The largest magnitude of a sampled reward."),
    "reward_range": Metric("Range of rewards", "The highest sampled reward less the lowest.", 0),
    "rewarded_resets": Metric(
        "Rewarded resets", "Share of episodes whose first frame has a reward, before any action."
    ),
    "flag_conflicts": Metric(
        "Conflicting flags", "Share of episode ends at which first, last and terminal disagree."
    ),
    "terminal_share": Metric("Terminal ends", "Share of episode ends that are marked terminal."),
    "episode_lengths": Metric("Episode lengths", "How many lengths the whole episodes have."),
    **alignment.METRICS,
}

_KNOWN: WeakKeyDictionary[ReplaySample, Readings] = WeakKeyDictionary()


def measure_sample(sample: ReplaySample) -> Readings:
    """They are the same for every checkpoint, and so are taken once."""
    if sample not in _KNOWN:
        figures = _not_finite(sample.clips)
        figures |= attempt(["frames_changed"], lambda: _frames(sample.clips))
        figures |= attempt(["largest_reward", "reward_range"], lambda: _rewards(sample))
        figures |= attempt_each(
            rewarded_resets=lambda: _rewarded(sample),
            flag_conflicts=lambda: _conflicts(sample),
            terminal_share=lambda: _terminal(sample),
        )
        figures |= attempt(["episode_lengths"], lambda: _lengths(sample))
        _KNOWN[sample] = Readings(figures) | alignment.measure(sample.clips)
    return _KNOWN[sample]


def _not_finite(clips: Clips) -> Figures:
    arrays = [clips.observations, clips.actions, clips.extras]
    if not np.isnan(clips.rewards).all():  # which stands for no rewards
        arrays.append(clips.rewards)
    spoilt = np.zeros(clips.is_first.shape, bool)
    for array in arrays:
        if array is not None and array.dtype.kind == "f":
            spoilt |= ~np.isfinite(array).reshape(*spoilt.shape, -1).all(-1)
    return {"nonfinite_steps": Estimate(float(spoilt.mean()))}


def _frames(clips: Clips) -> Figures:
    changed = np.zeros(clips.is_first.shape, bool)
    for seen in (clips.observations, clips.extras):
        for n, frames in enumerate(() if seen is None else seen):
            changed[n, 1:] |= (frames[1:] != frames[:-1]).any(tuple(range(1, frames.ndim)))
    share = mean_over(torch.tensor(changed).double(), torch.tensor(~clips.is_first))
    return {"frames_changed": share.clipped(0, 1)}


def _rewards(sample: ReplaySample) -> Figures:
    rewards = np.concatenate([clips.rewards[~clips.is_first] for clips in sample.draws])
    if not (rewards := rewards[np.isfinite(rewards)]).size:
        raise NotMeasurable("The frames came without their rewards.")
    return {
        "largest_reward": Estimate(float(np.abs(rewards).max())),
        "reward_range": Estimate(float(np.ptp(rewards))),
    }


def _longest(sample: ReplaySample) -> Clips:
    """The draw that shows most of the episodes' ends."""
    draws = [sample.clips, sample.outline or sample.clips]
    return max(draws, key=lambda clips: int(clips.is_first[:, 1:].sum()))


def _share(hits: np.ndarray, among: np.ndarray) -> Estimate:
    if not among.any():
        raise NotMeasurable("No episode ends within the sampled clips.")
    return estimate.proportion(int(hits[among].sum()), int(among.sum()))


def _rewarded(sample: ReplaySample) -> Estimate:
    clips = _longest(sample)
    if np.isnan(clips.rewards).all():
        raise NotMeasurable("The frames came without their rewards.")
    return _share(clips.rewards[:, 1:] != 0, clips.is_first[:, 1:])


def _conflicts(sample: ReplaySample) -> Estimate:
    """Between two steps, a reset must follow a last frame.

    A terminal frame may lie within an episode, as a lost life does, but not one step off its end.
    """
    clips = _longest(sample)
    if clips.is_terminal is None and clips.is_last is None:
        raise NotMeasurable("The replay does not say where episodes end.")
    reset = clips.is_first[:, 1:]
    last = reset if clips.is_last is None else clips.is_last[:, :-1]
    terminal = np.zeros_like(reset) if clips.is_terminal is None else clips.is_terminal[:, :-1]
    near = np.pad(last, ((0, 0), (1, 1)))
    astray = terminal & ~last & (near[:, :-2] | near[:, 2:])
    return _share((reset != last) | astray, reset | last | astray)


def _terminal(sample: ReplaySample) -> Estimate:
    clips = _longest(sample)
    if clips.is_terminal is None:
        raise NotMeasurable("The replay does not say which frames are terminal.")
    return _share(clips.is_terminal[:, :-1], clips.is_first[:, 1:] | clips.is_terminal[:, :-1])


def _lengths(sample: ReplaySample) -> Figures:
    """Of the episodes that start within a clip and were played to their end there."""
    lengths: set[int] = set()
    for clips in sample.draws:
        for n, first in enumerate(clips.is_first):
            starts = np.flatnonzero(first[1:]) + 1
            ended = np.ones_like(first) if clips.is_last is None else clips.is_last[n]
            lengths |= set(np.diff(starts)[ended[starts[1:] - 1]].tolist())
    if not lengths:
        raise NotMeasurable("No whole episode lies within the sampled clips.")
    return {"episode_lengths": Estimate(len(lengths))}


FAMILY = Family("experience", METRICS, lambda examination: measure_sample(examination.sample()))
