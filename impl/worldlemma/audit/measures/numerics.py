"""Whether the agent's weights and outputs are finite, and how large they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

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
from worldlemma.audit.measures.imagination import HORIZON
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.modules import modules_of

_IMAGINED = 8

METRICS = {
    "nonfinite_weights": Metric("Weights not finite", "Share of weights that are NaN or infinite."),
    "largest_weight": Metric("Largest weight", "The largest magnitude of a finite weight."),
    "largest_state": Metric("Largest state", "The largest magnitude in a state, seen or imagined."),
}


def measure(examination: Examination) -> Readings:
    """Of all the weights, and of each part's outputs on the replay's states."""
    weights = _weights(examination.agent)
    counts, largest = {}, 0.0
    for name, weight in weights.items():
        size = weight.abs().max()
        if not size.isfinite():
            counts[name] = int((~weight.isfinite()).sum())
            size = weight.abs().nan_to_num(0, 0).max()
        largest = max(largest, float(size))
    figures: Figures = dict.fromkeys(METRICS, Unmeasured("The agent holds no torch module."))
    if weights:
        share = sum(counts.values()) / sum(weight.numel() for weight in weights.values())
        figures["nonfinite_weights"] = Estimate(share)
        figures["largest_weight"] = (
            Estimate(largest) if share < 1 else Unmeasured("None is finite.")
        )
    figures |= attempt_each(largest_state=lambda: _largest_state(examination))
    outputs = [f"the output of the {part}" for part in dict.fromkeys(_not_finite(examination))]
    return Readings(figures, examination.traits.notes, not_finite=(*counts, *outputs))


def _largest_state(examination: Examination) -> Estimate:
    """Along the clips, and along a few of them imagined from their first step."""
    states, actions = (
        examination.states(),
        torch.tensor(examination.sample().clips.actions[:_IMAGINED]),
    )
    largest, state = float(states.abs().max()), states[:_IMAGINED, 0]
    with suppress(NotMeasurable):
        for step in range(1, min(states.shape[1], HORIZON)):
            state = examination.checked().imagine(state, actions[:, step].to(state), step)
            largest = max(largest, float(state.abs().max()))
    return Estimate(largest)


def _weights(agent: object) -> dict[str, Tensor]:
    """By name. Buffers are left out, since masks and bounds hold infinities by design."""
    named = {}
    for prefix, module in modules_of(agent).items():
        for name, weight in module.named_parameters(prefix):
            if weight.is_floating_point() and weight.numel():
                named[id(weight)] = name, weight.detach()
    return dict(named.values())


def _not_finite(examination: Examination) -> Iterator[str]:
    """The parts whose outputs are not finite, though the experience is."""
    if examination.replay_sample is None:
        return
    clips, agent = examination.replay_sample.clips, examination.checked()
    given = (clips.observations, clips.extras)
    if any(x is not None and x.dtype.kind == "f" and not np.isfinite(x).all() for x in given):
        return
    with suppress(NotMeasurable):  # a trace that fails on NaN is caught with the calls below
        along = examination.along_clips()
        traced = {"posterior": along.posterior, "prior": along.prior, "reward head": along.reward}
        yield from (name for name, x in traced.items() if x is not None and not x.isfinite().all())
        if along.errors is not None and along.errors.isinf().any():
            yield "decoder"
    calls: list[Callable[[Tensor], object]] = [agent.reward, agent.continuation, agent.value]
    calls += [lambda state: agent.act(state, 0), lambda _: examination.one_step_ahead()]
    for call in calls:
        try:
            call(examination.starts())
        except NotFinite as error:
            yield error.part
        except NotMeasurable:
            continue


FAMILY = Family("numerics", METRICS, measure)
