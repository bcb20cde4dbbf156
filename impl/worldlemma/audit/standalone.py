"""Auditing one encoder, outside any run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from worldlemma.audit.findings.diagnosis import diagnose
from worldlemma.audit.findings.rule import Finding, Snapshot
from worldlemma.audit.measures.encoder import ProtocolName
from worldlemma.audit.measures.encoder.given import Transforms, measure_given_encoder
from worldlemma.audit.measures.encoder.observations import Observations
from worldlemma.audit.measures.estimate import as_columns
from worldlemma.audit.measures.representation import readings_of
from worldlemma.protocols import Encoder


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The figures of one representation, defined in docs/reference/measurements.md.

    A figure that could not be measured is None, with its reason in `unmeasured`.
    """

    # As printed.
    kappa: float | None
    probe_max: float | None
    probe_min: float | None
    tc: float | None
    lee: float | None
    lee_rotation: float | None
    lee_translation: float | None
    lee_scale: float | None
    # Corrected.
    sigma_max: float | None
    condition: float | None
    stable_rank: float | None
    effective_rank: float | None
    spread: float | None
    relative_spread: float | None
    dormant: float | None
    duplicated: float | None
    tc_debiased: float | None
    tc_score: float | None
    tc_null: float | None
    equivariance_residual: float | None
    equivariance_speed: float | None
    aliasing: float | None

    intervals: Mapping[str, tuple[float, float]]
    """95% intervals, by figure."""
    unmeasured: Mapping[str, str]
    """Why each figure that is None could not be measured."""
    notes: tuple[str, ...]
    """Where the method had to differ from the usual one."""
    findings: tuple[Finding, ...]
    """The faults that need no history, the likeliest cause first. Their step is 0."""

    def _repr_html_(self) -> str:
        from worldlemma.audit.report.page import render_encoder

        return render_encoder(vars(self))


def audit_encoder(
    encoder: Callable[[Tensor], Tensor] | Encoder,
    inputs: Observations,
    protocol: ProtocolName = "fast",
    seed: int = 0,
    *,
    transforms: Transforms | None = None,
    region: tuple[int, int] | None = None,
    device: str | torch.device | None = None,
) -> Measurements:
    """Measure a representation, as printed and corrected, and name its faults.

    The encoder runs in eval mode and in float32 (float64 if it or the inputs are). It and the
    inputs are left as they were found.

    Args:
        encoder: Any torch callable, or an object with an `encode` method. Its output, or the
            latent in a dictionary, tuple or distribution, is flattened to (B, E).
        inputs: As the encoder expects them: images (B, C, H, W), vectors (B, D), integer codes,
            or a dictionary of these. If they come from episodes, keep them in time order. A world
            model from `open_run` expects images in [0, 1], and refuses those in 0-255 or
            [-0.5, 0.5].
        protocol: "paper" probes and transforms every input. "fast" samples inputs until κ and
            LEE are known to 1.5%, within a budget. TC uses every input in both.
        seed: Seeds the probes and the sampling.
        transforms: Symmetries to test in place of rotation, translation and scale:
            {name: (apply(inputs, t), step in t)}.
        region: The top-left (height, width) of each image that the corrected symmetry figures
            transform, such as (49, 63) to leave out Crafter's inventory bar.
        device: Where to compute. By default, where the encoder's weights or else the inputs are.

    Raises:
        InputError: If the inputs are malformed, or the encoder fails on them, is random in
            eval mode, or returns NaN.

    Example:
        >>> stretch = lambda x: x * torch.tensor([3.0, 1.0])
        >>> inputs = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        >>> round(audit_encoder(stretch, inputs).condition, 3)
        3.0
    """
    measured = measure_given_encoder(
        encoder, inputs, protocol, seed, transforms=transforms, region=region, device=device
    )
    diagnosis = diagnose([Snapshot(readings_of(measured, encoder))])
    findings = tuple(diagnosis.findings)
    return Measurements(**as_columns(measured.figures), notes=measured.notes, findings=findings)
