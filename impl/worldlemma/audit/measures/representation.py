"""The encoder's measures, taken of an agent's embedding or of its posterior."""

from __future__ import annotations

from dataclasses import asdict, replace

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
from worldlemma.audit.measures.family import Family, Readings, on_track
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.protocols import Described, ExtrasEncoder, SequenceModel

METRICS = on_track(
    "as printed",
    kappa=("κ", "Mean ratio of the largest to the smallest of 128 random probes."),
    probe_max=("Largest probe", "The paper's estimate of σ_max: the largest of the 128 probes."),
    probe_min=("Smallest probe", "The paper's estimate of σ_min: the smallest of the 128 probes."),
    tc=("TC", "The paper's total correlation. It depends on the latent's units."),
    lee=("LEE", "Mean speed of the latent under rotation, translation and scaling."),
    lee_rotation=("LEE, rotation", "Speed of the latent, per radian."),
    lee_translation=("LEE, translation", "Speed of the latent, per pixel."),
    lee_scale=("LEE, scale", "Speed of the latent, per unit of scale."),
) | on_track(
    "corrected",
    sigma_max=("σ_max", "Mean largest singular value of the Jacobian, by Lanczos."),
    condition=("Condition number", "Of the Jacobian on the data's leading principal directions."),
    stable_rank=("Stable rank", "How many input directions the Jacobian responds to."),
    effective_rank=("Effective rank", "How many directions the latents spread over."),
    spread=("Latent spread", "Root mean square distance of the latents from their mean."),
    relative_spread=("Relative spread", "The spread over the latents' root mean square length."),
    dormant=("Dormant units", "Share of units that barely vary over the inputs."),
    duplicated=("Duplicated units", "Share of active units that have a copy."),
    tc_debiased=("TC, debiased", "Gaussian total correlation in nats, less its sampling bias."),
    tc_score=("Dependence score", "Shrunk TC per unit, above its null. A score, not nats."),
    tc_null=("Dependence null", "Shrunk TC per unit, with every unit shifted in time."),
    equivariance_residual=(
        "Equivariance residual",
        "Share of the latent's motion that a fitted linear generator misses on held-out inputs.",
    ),
    equivariance_speed=("Latent speed", "The motion that the equivariance residual is a share of."),
    aliasing=("Aliasing", "Second over first difference under one-pixel shifts: 0 is smooth."),
)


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
    return replace(readings_of(encoder, examination.agent), extras_encoder=_of_extras(examination))


def readings_of(encoder: MeasuredEncoder, agent: object) -> Readings:
    """An agent that states its traits is believed on whether its encoder is frozen."""
    frozen = agent.traits.frozen_encoder if isinstance(agent, Described) else encoder.frozen
    return Readings(
        encoder.figures,
        encoder.notes,
        {"lee_picture": asdict(encoder.picture)} if encoder.picture else {},
        encoder.units,
        encoder.layers,
        encoder.input_rank,
        frozen_encoder=frozen,
        not_finite=("the output of the encoder",) * encoder.not_finite,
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
        return Readings(unmeasured(str(error), *METRICS))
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


FAMILY = Family("encoder", METRICS, measure)
