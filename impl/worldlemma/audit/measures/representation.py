"""The encoder's measures, taken of an agent's embedding or of its posterior."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.agent import Absent, users_code
from worldlemma.audit.measures.encoder import MeasuredEncoder, measure_encoder
from worldlemma.audit.measures.encoder.checked import RowEncoder
from worldlemma.audit.measures.encoder.given import as_function
from worldlemma.audit.measures.estimate import NotMeasurable, unmeasured
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.paper import ENCODER_METRICS
from worldlemma.protocols import Described, ExtrasEncoder, SequenceModel

_SINGULAR = "Each group of the latent sums to 1, so its covariance is singular by design."


def measure(examination: Examination) -> Readings:
    """The geometry, dependence and symmetry of the audited latent."""
    method = examination.method
    if examination.traits.unit_pixels:
        examination.inputs.require_pixels()
    encoder = measure_encoder(
        _audited_latent(examination),
        examination.inputs,
        examination.device,
        protocol=method.protocol,
        seed=method.seed,
        region=method.region,
        root=examination.agent,
        uses_rows=method.latent == "posterior",
        progress=examination.progress,
    )
    extras = _of_extras(examination)
    spoilt = ("the output of the encoder of vectors",) if extras and extras.not_finite else ()
    return readings_of(encoder, examination.agent) | Readings(
        {}, extras_encoder=extras, not_finite=spoilt
    )


def readings_of(encoder: MeasuredEncoder, agent: object) -> Readings:
    """An agent that states its traits is believed on whether its encoder is frozen."""
    frozen = agent.traits.frozen_encoder if isinstance(agent, Described) else encoder.frozen
    simplex = isinstance(agent, Described) and agent.traits.simplex_latent
    return Readings(
        encoder.figures | (unmeasured(_SINGULAR, "tc_debiased") if simplex else {}),
        encoder.notes,
        {"lee_picture": asdict(encoder.picture)} if encoder.picture else {},
        encoder.units,
        encoder.layers,
        encoder.input_rank,
        frozen_encoder=frozen,
        not_finite=("the output of the encoder",) * encoder.not_finite,
        simplex_latent=simplex,
    )


def _of_extras(examination: Examination) -> Readings | None:
    """The same measures of the encoder of the vectors beside the frames, if there is one."""
    agent, extras, method = examination.agent, examination.extras, examination.method
    if extras is None and examination.clips is not None and examination.clips.extras is not None:
        extras = np.concatenate(examination.clips.extras)
    if extras is None or not isinstance(agent, ExtrasEncoder):
        return None

    def encode(x: Tensor, _rows: Tensor) -> Tensor:
        if (features := agent.encode_extras(x)) is None:
            raise Absent
        return features

    try:
        with users_code("encode_extras fails"):
            rows = torch.tensor(extras)
            encode(rows[:2].to(examination.device), rows)
            measured = measure_encoder(
                encode,
                Inputs(rows),
                examination.device,
                protocol=method.protocol,
                seed=method.seed,
                root=agent,
                uses_rows=False,
            )
    except Absent:
        return None
    except NotMeasurable as error:
        return Readings(unmeasured(str(error), *ENCODER_METRICS))
    return readings_of(measured, agent)


def _audited_latent(examination: Examination) -> RowEncoder:
    agent, encode = examination.agent, as_function(examination.agent)
    if examination.method.latent == "embedding":
        return lambda x, _rows: encode(x)
    try:
        context = examination.along_paper_clips().context
    except NotMeasurable as error:
        raise InputError(f"{error} Use --latent embedding.") from error
    assert isinstance(agent, SequenceModel)
    assert context is not None
    contexts = context.flatten(0, 1)

    def posterior(x: Tensor, rows: Tensor) -> Tensor:
        return agent.posterior(x, contexts[rows])

    return posterior


FAMILY = Family("encoder", ENCODER_METRICS, measure)
