"""The registry of measures. The cache, audit.json, metrics.csv and the report all follow it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

import torch

from worldlemma.audit.measures import (
    actor,
    continuation,
    critic,
    decoder,
    dynamics,
    experience,
    latent,
    numerics,
    play,
    prediction,
    representation,
    reward,
)
from worldlemma.audit.measures.estimate import Figures, NotMeasurable, unmeasured
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.measuring_mode import measuring_mode

FAMILIES = (
    representation.FAMILY,
    prediction.FAMILY,
    numerics.FAMILY,
    experience.FAMILY,
    latent.FAMILY,
    decoder.FAMILY,
    dynamics.FAMILY,
    reward.FAMILY,
    continuation.FAMILY,
    critic.FAMILY,
    actor.FAMILY,
    play.FAMILY,
)
METRICS = {name: metric for family in FAMILIES for name, metric in family.metrics.items()}

_OF_THE_MODEL = tuple(
    module.FAMILY for module in (latent, decoder, dynamics, reward, continuation, critic, actor)
)
SHAREABLE = tuple(
    name
    for family in _OF_THE_MODEL
    for name in family.metrics
    if name not in ("policy_match", "recorded_critic_error", "foreseeable_critic_error")
)
"""The parts' measures that mean the same on experience that other agents played."""


def measure_shareable(examination: Examination) -> Figures:
    """Those alone."""
    figures = measure_agent(examination, _OF_THE_MODEL).figures
    return {name: figures[name] for name in SHAREABLE}


def measure_agent(examination: Examination, families: Sequence[Family] = FAMILIES) -> Readings:
    """The families' readings. The agent is left as it was found."""
    with measuring_mode(
        examination.agent, examination.device, torch.float32, examination.method.seed
    ):
        return reduce(operator.or_, (_measure(family, examination) for family in families))


def _measure(family: Family, examination: Examination) -> Readings:
    if (place := FAMILIES.index(family)) > 0:  # the first reports its own stages
        examination.progress("parts", place, len(FAMILIES))
    try:
        return family.measure(examination)
    except NotMeasurable as error:
        return Readings(unmeasured(str(error), *family.metrics))
