"""Open-loop prediction: the agent sees a few frames, and then only the actions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from torch import Tensor

from worldlemma.audit.measures.agent import Absent
from worldlemma.audit.measures.estimate import (
    Estimate,
    Figures,
    NotMeasurable,
    Unmeasured,
    unmeasured,
)
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.film import film
from worldlemma.audit.measures.imagination import random_actions
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.readout import Readout, without_carried
from worldlemma.audit.measures.sample import WARM_UP, inputs_of, scored_steps
from worldlemma.audit.measures.skill import FEWEST_CLIPS, mean_over, over_baseline
from worldlemma.audit.measures.tracing import Pass, encode_along

HORIZONS = (1, 2, 4, 8)
_IMAGE_STARTS, _VECTOR_STARTS = 2, 8  # in each clip

METRICS = {
    "open_loop_error": Metric(
        "Open-loop error",
        "At its best horizon, over that of the last frame or the mean frame, whichever is less.",
        1,
    ),
    "held_state_error": Metric(
        "Error against standing still",
        "The same over the error of the state that it started from. The decoder's share cancels.",
        1,
    ),
    "wrong_action_error": Metric(
        "Error under wrong actions", "Over that under the true ones, where they differ most.", 1
    ),
}
READ_OUT = {name: f"readout_{name}" for name in METRICS}
"""The same three, for a recurrent agent without a decoder."""
METRICS |= {
    READ_OUT[name]: Metric(
        f"{metric.label}, read out", "The same among the encoder's features, for lack of frames.", 1
    )
    for name, metric in METRICS.items()
}


@dataclass(frozen=True)
class _Space:
    """Where predictions are compared: among observations, or else as `readout` says."""

    name: str
    show: Callable[[Tensor], Tensor]
    real: Callable[[int], Tensor]
    mean: Tensor


def measure(examination: Examination) -> Readings:
    """Squared errors by horizon, beside those of four predictors without dynamics."""
    space = _space(examination)
    readings = _judge(examination, space)
    try:
        if space.name == "observation" or not _is_recurrent(examination.along_clips()):
            raise NotMeasurable("It is for a recurrent, stochastic agent without a decoder.")
        read = _judge(examination, _read_out(examination))
    except NotMeasurable as error:
        return readings | Readings(unmeasured(str(error), *READ_OUT.values()))
    return readings | replace(read, figures={READ_OUT[n]: x for n, x in read.figures.items()})


def _is_recurrent(along: Pass) -> bool:
    """Whether it has beliefs, and its state holds more than the latent that they are of."""
    if along.probabilities is None and along.moments is None:
        return False
    assert along.state is not None
    assert along.posterior is not None
    return along.state.shape[-1] > along.posterior.shape[-1]


def _judge(examination: Examination, space: _Space) -> Readings:
    errors, counted = open_loop_errors(examination, space)
    usable = [h for h in HORIZONS if counted[h].any(1).sum() >= FEWEST_CLIPS]
    if not usable:
        raise NotMeasurable(f"It takes {FEWEST_CLIPS} clips of {WARM_UP + 2} consecutive steps.")
    curves = {name: [mean_over(e[h], counted[h]) for h in usable] for name, e in errors.items()}

    def best(above: str, belows: list[str], pick: Callable[..., Estimate]) -> Estimate | Unmeasured:
        try:
            ratios = [
                over_baseline(errors[above][h], errors[below][h], counted[h], "Nothing changes.")
                for h, below in zip(usable, belows, strict=True)
            ]
        except NotMeasurable as error:
            return Unmeasured(str(error))
        return pick(ratios, key=lambda ratio: ratio.value)

    naive = [
        "last" if last.value < mean.value else "mean"
        for last, mean in zip(curves["last"], curves["mean"], strict=True)
    ]
    figures: Figures = {
        "open_loop_error": best("model", naive, min),
        "held_state_error": best("model", ["held"] * len(usable), min),
        "wrong_action_error": best("wrong_actions", ["model"] * len(usable), max),
    }
    drawn = {name: [asdict(point) for point in curve] for name, curve in curves.items()}
    exhibits = {"horizons": {"horizons": usable, "space": space.name, **drawn}}
    if space.name == "observation" and (strips := film(examination)):
        exhibits["film"] = strips
    return Readings(figures, exhibits=exhibits)


def open_loop_errors(
    examination: Examination, space: _Space
) -> tuple[dict[str, dict[int, Tensor]], dict[int, Tensor]]:
    """Each predictor's errors (N, starts) by horizon, and which of them count."""
    clips, states, agent = examination.sample().clips, examination.states(), examination.checked()
    count, length = clips.is_first.shape
    if length < WARM_UP + 2:
        raise NotMeasurable(f"It takes clips of {WARM_UP + 2} consecutive steps.")
    seed = examination.method.seed
    actions = torch.tensor(clips.actions)
    recorded, generator = (
        actions[torch.tensor(~clips.is_first)],
        torch.Generator().manual_seed(seed),
    )
    wanted = _IMAGE_STARTS if space.mean.ndim == 3 else _VECTOR_STARTS
    latest = max(WARM_UP, length - 1 - max(HORIZONS))
    names = ("model", "wrong_actions", "held", "last", "mean")
    found: dict[str, dict[int, list[Tensor]]] = {name: {h: [] for h in HORIZONS} for name in names}
    alive: dict[int, list[Tensor]] = {h: [] for h in HORIZONS}
    for start in torch.linspace(latest, WARM_UP, wanted).long().unique().tolist():
        true = wrong = states[:, start]
        fixed = {"held": space.show(true), "last": space.real(start), "mean": space.mean}
        going = torch.ones(count, dtype=torch.bool)
        for h in range(1, min(max(HORIZONS), length - 1 - start) + 1):
            going = going & torch.tensor(~clips.is_first[:, start + h])
            other = random_actions(recorded, count, generator).to(states)
            true = agent.imagine(true, actions[:, start + h].to(states), seed + start + 100 * h)
            wrong = agent.imagine(wrong, other, seed + start + 100 * h)
            if h in HORIZONS:
                shown = {"model": space.show(true), "wrong_actions": space.show(wrong)} | fixed
                real = space.real(start + h)
                omitted = shown["model"][:1].isnan()
                for name, guess in shown.items():
                    misses = guess - real
                    misses = misses.masked_fill_(omitted, 0) if omitted.any() else misses
                    found[name][h].append(misses.square_().mean(tuple(range(1, real.ndim))).cpu())
                alive[h].append(going)

    def stacked(columns: list[Tensor], dtype: torch.dtype) -> Tensor:
        return torch.stack(columns, 1) if columns else torch.zeros(count, 0, dtype=dtype)

    errors = {n: {h: stacked(c, torch.float32) for h, c in by.items()} for n, by in found.items()}
    return errors, {h: stacked(c, torch.bool) for h, c in alive.items()}


def _space(examination: Examination) -> _Space:
    sample, states, agent = examination.sample(), examination.states(), examination.checked()
    shape = tuple(sample.mean_input.shape)
    try:
        agent.decode(states[:2, 0], shape)
    except Absent:
        show = partial(without_carried, traits=examination.traits)
        return _Space("state", show, lambda t: show(states[:, t]), show(states).mean((0, 1)))

    def real(step: int) -> Tensor:
        return inputs_of(sample.clips, slice(None), slice(step, step + 1))[:, 0].to(states.device)

    mean = sample.mean_input.to(states.device)
    return _Space("observation", lambda x: agent.decode(x, shape), real, mean)


def _read_out(examination: Examination) -> _Space:
    clips = examination.sample().clips
    features = encode_along(examination.agent, clips, examination.device)
    readout = Readout.fit(examination.states(), features, scored_steps(clips))
    return _Space("feature", readout, lambda t: readout.targets[:, t], readout.targets.mean((0, 1)))


FAMILY = Family("dynamics", METRICS, measure)
