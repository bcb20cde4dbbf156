"""The auditing paper's measures and their corrections, by name.

They stand apart from the code that takes them, so that calibrating a table does not load torch.
"""

from __future__ import annotations

from worldlemma.audit.measures.metric import Metric, Track


def _on_track(track: Track, **entries: tuple[str, str]) -> dict[str, Metric]:
    """Metrics from the label and the meaning of each."""
    return {name: Metric(*words, track=track) for name, words in entries.items()}


ENCODER_METRICS = _on_track(
    "as printed",
    kappa=("κ", "Mean ratio of the largest to the smallest of 128 random probes."),
    probe_max=("Largest probe", "The paper's estimate of σ_max: the largest of the 128 probes."),
    probe_min=("Smallest probe", "The paper's estimate of σ_min: the smallest of the 128 probes."),
    tc=("TC", "The paper's total correlation. It depends on the latent's units."),
    lee=("LEE", "Mean speed of the latent under rotation, translation and scaling."),
    lee_rotation=("LEE, rotation", "Speed of the latent, per radian."),
    lee_translation=("LEE, translation", "Speed of the latent, per pixel."),
    lee_scale=("LEE, scale", "Speed of the latent, per unit of scale."),
) | _on_track(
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
PREDICTION_METRICS = _on_track(
    "as printed",
    one_step_mse=("One-step MSE", "Mean squared difference between prior and posterior latents."),
    reconstruction_mse=("Reconstruction MSE", "Mean squared error of the decoded input."),
    reward_mae=("Reward MAE", "Mean absolute error of the predicted reward."),
)
PAPER_METRICS = dict(
    sorted(
        (ENCODER_METRICS | PREDICTION_METRICS).items(),
        key=lambda item: item[1].track == "corrected",
    )
)

PRINTED_CHANNELS = ("kappa", "tc", "lee")
CORRECTED_CHANNELS = ("condition", "tc_score", "equivariance_residual")
