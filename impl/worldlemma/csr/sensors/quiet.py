"""Noticing that a sensor has become quieter than when the filter was fitted.

Let r be the noise's variance over the fitted one. By Stein's lemma, a correction c of slope -λ does
best when scaled by r λ / E[c²]. Two measures show that r has fallen:

- Fourth differences of the readings, which smooth motion hardly reaches. They need no model.
- Where the signal is itself rough, the model's squared prediction error over what it expects. That
  averages at most u = 1 - λ + λ r, since the noise makes up at least the share λ of it.

Evidence can come slowly, so the record of it outlives an episode. It has shape (B, D, 7, 2): the
sums of `Evidence`, each over a short and a long past.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from worldlemma.csr.arrays import Values, at_least, library, within

SPANS = 60.0, 2000.0  # steps
ORDER = 4

_MEAN_LOG, _LOG_VARIANCE = -1.2704, 7.0  # of a squared normal; the variance allows for overlap
_OUTLIER = 9.0
_EVIDENCE = 9.0
"""The squared z-score at which doubt begins. It is complete at twice this."""
_CLEAR_FALL = 0.75
_ROUGH = 0.25
_SETTLING = 16  # readings of an episode, over which the model's first guesses wear off
_LEAST_GAIN = 0.3
"""A rough signal adds up to a quarter of the prediction error to the differences. So a correction
that they say removes under this share of the noise may remove none. From twice this it is safe."""


class Evidence(NamedTuple):
    """What one step adds to the record. Every field has shape (B, D)."""

    count: Values
    surprise: Values
    model_shrinkage: Values
    squared_change: Values
    shrinkage: Values
    """With `squared_change`, of the guard's own correction."""
    differences: Values
    """1 once there are enough readings for a fourth difference."""
    log_difference: Values
    """In logarithms, which a jump hardly moves and a large fall moves at once."""


RECORD_SHAPE = len(Evidence._fields), len(SPANS)


def differenced(history: Values, reading: Values, present: Values) -> tuple[Values, Values, Values]:
    """The next `history` (B, D, 5); the fourth difference, at the noise's size; and if it exists.

    A history holds the latest differences of orders 0 to 3, and the number of readings.
    """
    xp, latest = library(reading), [reading]
    for order in range(ORDER):
        latest.append(latest[-1] - history[..., order])
    following = xp.stack([*latest[:-1], within(history[..., -1] + 1, _SETTLING)], -1)
    difference = latest[-1] / math.sqrt(math.comb(2 * ORDER, ORDER))
    return xp.where(present[..., None], following, history), difference, history[..., -1] >= ORDER


def evidence(
    surprise: Values,
    model_shrinkage: Values,
    change: Values,
    shrinkage: Values,
    difference: Values,
    exists: Values,
    least: Values,
) -> Evidence:
    """`least` (D,) is added to a squared difference, which rounding can make exactly 0."""
    xp, one = library(change), library(change).ones_like(change)
    model = within(surprise, _OUTLIER), model_shrinkage
    own = within(change * change, _OUTLIER), shrinkage
    logarithm = xp.log(difference * difference + least) - _MEAN_LOG
    return Evidence(one, *model, *own, one * exists, logarithm * exists)


def recorded(record: Values, spans: Values, news: Evidence, present: Values) -> Values:
    """The record, with the `news` of the channels where a reading is `present`."""
    stacked = library(record).stack(news, -1)[..., None]
    return record + present[..., None, None] * (stacked - record / spans)


def allowance(record: Values, signal_roughness: Values, readings: Values) -> Values:
    """The factor (B, D), from 0 to 1, on each channel's correction.

    `Sensors` has the roughness, and `readings` (B, D, 1) counts those of the episode so far. At
    first the model leans on its prior, whose error does not fall with the noise.
    """
    xp, sums = library(record), Evidence(*(record[..., i, :] for i in range(RECORD_SHAPE[0])))
    count, rough = sums.count + 1e-3, signal_roughness[:, None]

    surprise, share = within((sums.surprise + 1e-3) / count, 1), sums.model_shrinkage / count + 1e-6
    sure = _ramp(count * (surprise - 1 - xp.log(surprise)) / _EVIDENCE)
    scale = at_least(1 - (1 - surprise) / share, 0) / surprise
    by_model = 1 - sure * (1 - scale) * (rough > _ROUGH)

    log_level = sums.log_difference / (sums.differences + 1e-3)
    fall = at_least(xp.log(_CLEAR_FALL * (1 + rough)) - log_level, 0)
    sure = _ramp(sums.differences * fall * fall / _LOG_VARIANCE / _EVIDENCE)
    noise = at_least(xp.exp(within(log_level, 30)) - rough, 0)
    scale = within(noise * sums.shrinkage / (sums.squared_change + 1e-9), 1)
    scale = scale * _ramp(scale * sums.shrinkage / count / _LEAST_GAIN)
    scale = scale * (readings / _SETTLING) ** 2
    return xp.amin(xp.minimum(by_model, 1 - sure * (1 - scale)), axis=-1)


def _ramp(values: Values) -> Values:
    """0 up to 1, and 1 from 2 on."""
    return within(at_least(values - 1, 0), 1)
