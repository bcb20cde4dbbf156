"""Whether the agent knows where episodes end, after seeing the frame and before."""

from __future__ import annotations

import torch
from torch import Tensor

from worldlemma.audit.measures.estimate import (
    Estimate,
    NotMeasurable,
    attempt_each,
)
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.sample import scored_steps
from worldlemma.audit.measures.skill import (
    FEWEST_CLIPS,
    complement,
    deviations,
    mean_over,
    over_baseline,
)

METRICS = {
    "false_endings": Metric(
        "False endings", "Mean chance that it gives an end where there is none."
    ),
    "continuation_r2": Metric(
        "Continuation R²", "Of the chance of an end, after seeing the frame.", 0
    ),
    "imagined_continuation_r2": Metric("Imagined continuation R²", "The same one step ahead.", 0),
    "terminal_recall": Metric(
        "Ends recalled", "The chance of an end at terminal frames, less that elsewhere.", 0
    ),
    "imagined_terminal_recall": Metric("Ends imagined", "The same one step ahead, unseen.", 0),
}


def measure(examination: Examination) -> Readings:
    """On the evenly spread clips, and on those that end on a terminal frame."""
    sample = examination.sample()
    seen, counted = _ending(examination, imagined=False, events=False), scored_steps(sample.clips)
    if sample.clips.is_terminal is None:
        raise NotMeasurable("The replay does not say which frames are terminal.")
    terminal = torch.tensor(sample.clips.is_terminal)

    def r_squared(imagined: bool) -> Estimate:
        if (count := int((terminal & counted).sum())) < FEWEST_CLIPS:
            raise NotMeasurable(
                f"It takes {FEWEST_CLIPS} terminal frames, and the clips have {count}."
            )
        errors = (
            _ending(examination, imagined=imagined, events=False) - terminal.double()
        ).square()
        baseline = deviations(terminal, counted).square()
        return complement(over_baseline(errors, baseline, counted, "Every frame is terminal."))

    def recall(imagined: bool) -> Estimate:
        chance = _ending(examination, imagined=imagined, events=True)[:, -1:]
        assert sample.events is not None
        assert sample.events.is_terminal is not None
        ends = torch.tensor((sample.events.is_terminal & ~sample.events.is_first)[:, -1:])
        if (count := int(ends.sum())) < FEWEST_CLIPS:
            raise NotMeasurable(f"It takes {FEWEST_CLIPS} terminal frames, and there are {count}.")
        elsewhere = _ending(examination, imagined=imagined, events=False)[counted & ~terminal]
        return mean_over(chance - elsewhere.mean(), ends)

    figures = attempt_each(
        false_endings=lambda: mean_over(seen, counted & ~terminal).clipped(0, 1),
        continuation_r2=lambda: r_squared(False),
        imagined_continuation_r2=lambda: r_squared(True),
        terminal_recall=lambda: recall(False),
        imagined_terminal_recall=lambda: recall(True),
    )
    return Readings(figures)


def _ending(examination: Examination, *, imagined: bool, events: bool) -> Tensor:
    """(N, T): the chance that the episode ends, in float64 on the CPU."""
    states = (examination.one_step_ahead if imagined else examination.states)(events=events)
    going_on = examination.checked().continuation(states.flatten(0, 1))
    return 1 - going_on.view(states.shape[:2]).cpu().double()


FAMILY = Family("continuation", METRICS, measure)
