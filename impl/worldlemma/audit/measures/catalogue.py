"""The registry of measures. The cache, audit.json, metrics.csv and the report all follow it."""

from __future__ import annotations

import operator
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
    prediction,
    representation,
    reward,
)
from worldlemma.audit.measures.estimate import NotMeasurable, unmeasured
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
)
METRICS = {name: metric for family in FAMILIES for name, metric in family.metrics.items()}


def measure_agent(examination: Examination) -> Readings:
    """Every family's readings. The agent is left as it was found."""
    with measuring_mode(
        examination.agent, examination.device, torch.float32, examination.method.seed
    ):
        return reduce(operator.or_, (_measure(family, examination) for family in FAMILIES))


def _measure(family: Family, examination: Examination) -> Readings:
    if (place := FAMILIES.index(family)) > 0:  # the first reports its own stages
        examination.progress("parts", place, len(FAMILIES))
    try:
        return family.measure(examination)
    except NotMeasurable as error:
        return Readings(unmeasured(str(error), *family.metrics))
