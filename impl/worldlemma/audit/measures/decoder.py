"""Whether the decoder does better than the mean frame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from worldlemma.audit.measures.agent import Absent, NotFinite, absence
from worldlemma.audit.measures.estimate import (
    Estimate,
    Figures,
    NotMeasurable,
    Unmeasured,
    attempt,
    attempt_each,
)
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.sample import scored_steps
from worldlemma.audit.measures.skill import deviations, over_baseline

_ALL = ""

METRICS = {
    "decoder_error": Metric(
        "Reconstruction error", "Squared error of the decoded input, over the mean frame's.", 1
    ),
    "extras_error": Metric("Error of the vectors", "The same for all those beside the frames.", 1),
    "moving_error": Metric(
        "Error where it moves", "The same on the pixels that have just moved.", 1
    ),
}


def measure(examination: Examination) -> Readings:
    """Over the whole observation, on its moving pixels, and for each of its keys."""
    clips, traits = examination.sample().clips, examination.traits
    counted, errors = scored_steps(clips), examination.along_clips().errors
    if errors is None:
        raise Absent(absence("decoder"))
    if errors.isinf().any():
        raise NotFinite("decoder")
    decoded, mean, moved, moved_mean = errors.cpu().unbind(2)
    still = "No pixel moves." if clips.observations.ndim == 5 else "It needs images."
    figures = _score("decoder_error", decoded, mean, counted)
    figures |= _score("moving_error", moved, moved_mean, counted, still)

    keys: Figures = {}
    for name, columns in _columns(traits.input_keys, decoded.shape[-1], "observation"):
        keys |= _score(name, decoded[..., columns], mean[..., columns], counted)
    figures["extras_error"] = Unmeasured("No vectors are observed beside the frames.")
    if clips.extras is not None:
        extras = torch.tensor(clips.extras)
        named = dict(_columns(traits.extra_keys, extras.shape[-1], "extras"))
        named[_ALL] = slice(None)
        keys |= attempt(named, lambda: _score_extras(examination, extras, named, counted))
        figures["extras_error"] = keys.pop(_ALL)
    return Readings(figures, decoder_keys=keys)


def _score_extras(
    examination: Examination, extras: Tensor, named: dict[str, slice], counted: Tensor
) -> Figures:
    decoded = examination.checked().decode_extras(
        examination.states().flatten(0, 1), extras.shape[-1]
    )
    squares = (decoded.cpu().view_as(extras) - extras).square()
    figures: Figures = {}
    for name, columns in named.items():
        baseline = deviations(extras[..., columns], counted).square()
        figures |= _score(name, squares[..., columns], baseline, counted)
    return figures


def _score(
    name: str, errors: Tensor, baseline: Tensor, counted: Tensor, flat: str = "It never changes."
) -> Figures:
    """From squared errors (N, T, columns). Those that are not decoded are NaN, and left out."""

    def score() -> Estimate:
        if not (decoded := ~errors.isnan().all(1).all(0)).any():
            raise NotMeasurable("The decoder leaves it out.")
        return over_baseline(
            errors[..., decoded].sum(-1), baseline[..., decoded].sum(-1), counted, flat
        )

    return attempt_each(**{name: score})


def _columns(
    keys: Sequence[tuple[str, int]], total: int, whole: str
) -> Iterator[tuple[str, slice]]:
    start = 0
    for name, width in keys if sum(width for _, width in keys) == total else [(whole, total)]:
        yield name, slice(start, start + width)
        start += width


FAMILY = Family("decoder", METRICS, measure)
