"""Equivariance: the paper's LEE (Section 3.2), and the residual of a fitted latent action."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder.checked import CheckedEncoder
from worldlemma.audit.measures.encoder.transforms import IMAGE_TRANSFORMS, Transform, within
from worldlemma.audit.measures.estimate import Figures, Unmeasured, unmeasured

_FOLDS = 4
_FEWEST_TO_FIT = 12
FITTED_INPUTS = 96
_EXACTLY_FITTED_UNITS = 128
_PRECISION = 0.015
_BUDGET = 1 / 4  # of the inputs, or 256 if that is more, in the fast protocol
_GROUPS = {
    "lee_rotation": ("rotation",),
    "lee_translation": ("translation_x", "translation_y"),
    "lee_scale": ("scale",),
}
NAMES = ("lee", *_GROUPS, "equivariance_residual", "equivariance_speed", "aliasing")


def measure_symmetry(
    encoder: CheckedEncoder,
    order: Tensor,
    *,
    fast: bool,
    transforms: Mapping[str, Transform] | None,
    region: tuple[int, int] | None,
) -> Figures:
    """LEE on whole inputs, and the corrected figures on `region` if there is one."""
    if transforms is None and not encoder.inputs.are_images:
        reason = "Vectors have no built-in symmetries. Pass transforms to audit_encoder."
        return unmeasured(reason, *NAMES)
    family = IMAGE_TRANSFORMS if transforms is None else transforms
    groups = _GROUPS if transforms is None else {name: (name,) for name in transforms}

    units = encoder.latents.shape[1]
    # A narrow latent gets enough rows to determine A. For a wide one no affordable number would.
    wanted = max(FITTED_INPUTS, 2 * units if units <= _EXACTLY_FITTED_UNITS else 0)
    fitted = order[:wanted].sort().values
    motions = {name: _Motion(encoder, fitted, transform) for name, transform in family.items()}

    def lee(speeds: Mapping[str, Tensor]) -> dict[str, estimate.Estimate]:
        parts = {key: torch.stack([speeds[n] for n in ns]).mean(0) for key, ns in groups.items()}
        total = torch.stack(list(parts.values())).mean(0)
        shown = parts if transforms is None else {}
        return {key: estimate.mean(x) for key, x in {"lee": total, **shown}.items()}

    speeds = {name: motion.speeds for name, motion in motions.items()}
    rest = order[len(fitted) : max(256, round(_BUDGET * len(order))) if fast else None]
    for done in range(0, len(rest), 32):
        if fast and lee(speeds)["lee"].is_within(_PRECISION):
            break
        encoder.progress("symmetry", done, len(rest))
        for name, transform in family.items():
            more = _Motion(encoder, rest[done : done + 32], transform).speeds
            speeds[name] = torch.cat([speeds[name], more])

    if region is not None:
        motions = {name: _Motion(encoder, fitted, within(t, region)) for name, t in family.items()}
    figures = unmeasured("The audit used the caller's own transforms.", *_GROUPS) | lee(speeds)
    return figures | _corrected(encoder.latents[fitted].double(), motions, groups)


class _Motion:
    """Central differences of the latents of some inputs along one transform."""

    def __init__(self, encoder: CheckedEncoder, rows: Tensor, transform: Transform) -> None:

        def moved(amount: float) -> Tensor:
            pieces = rows.split(encoder.batch)
            return torch.cat([encoder(transform.apply(encoder.take(r), amount), r) for r in pieces])

        ahead, behind = moved(transform.epsilon), moved(-transform.epsilon)
        first, second = ahead - behind, ahead + behind - 2 * encoder.latents[rows]
        self.velocities = first / (2 * transform.epsilon)
        self.speeds = self.velocities.norm(dim=1).double().cpu()
        self.first_squares = first.square().sum(1).double().cpu()
        self.second_squares = second.square().sum(1).double().cpu()


def _corrected(
    z: Tensor, motions: Mapping[str, _Motion], groups: Mapping[str, tuple[str, ...]]
) -> Figures:
    """The residual with every group of transforms weighing the same, whatever its units."""
    weights = {name: 1 / (len(groups) * len(ns)) for ns in groups.values() for name in ns}
    squares = sum(weights[name] * motion.speeds.square() for name, motion in motions.items())
    figures: Figures = {"equivariance_speed": estimate.mean(squares).through(math.sqrt)}

    rounding = (16 * torch.finfo(next(iter(motions.values())).velocities.dtype).eps) ** 2
    noise = rounding * float(z.square().sum(1).mean())
    moving = {name: m for name, m in motions.items() if m.first_squares.mean() > noise}
    if not moving:
        reason = "The latent does not move under the transforms: the encoder is invariant."
        return figures | unmeasured(reason, "equivariance_residual", "aliasing")

    shifts = [moving[name] for name in groups.get("lee_translation", ()) if name in moving]
    figures["aliasing"] = Unmeasured("The latent was not seen to move under one-pixel shifts.")
    if shifts:
        figures["aliasing"] = estimate.ratio(
            sum(m.second_squares for m in shifts), sum(m.first_squares for m in shifts)
        ).through(math.sqrt)

    if len(z) < _FEWEST_TO_FIT:
        reason = f"Fitting and holding out needs at least {_FEWEST_TO_FIT} inputs."
        return figures | unmeasured(reason, "equivariance_residual")
    errors = _held_out_errors(z, [motion.velocities.double() for motion in moving.values()])
    shares = [weights[name] / motion.speeds.square().mean() for name, motion in moving.items()]
    figures["equivariance_residual"] = estimate.ratio(
        sum(share * error for share, error in zip(shares, errors, strict=True)),
        sum(share * m.speeds.square() for share, m in zip(shares, moving.values(), strict=True)),
    ).through(math.sqrt)
    return figures


def _held_out_errors(z: Tensor, targets: list[Tensor]) -> list[Tensor]:
    """‖ż − Az − b‖² for each row of each target, with (A, b) fitted on the other folds.

    Folds are stretches of consecutive rows, so that a frame's neighbours do not give it away.
    The ridge is the one with the least leave-one-out error on the fitting rows.
    """
    fold_of = torch.arange(len(z), device=z.device) * _FOLDS // len(z)
    errors = [z.new_empty(len(z)) for _ in targets]
    for fold in range(_FOLDS):
        held, fit = fold_of == fold, fold_of != fold
        centred = z - z[fit].mean(0)
        spectrum, basis = torch.linalg.eigh(centred[fit] @ centred[fit].T)
        real = spectrum > 1e-12 * spectrum[-1]
        spectrum, basis = spectrum[real], basis[:, real]
        reach = centred[held] @ centred[fit].T @ basis
        ridges = spectrum.sum() * torch.logspace(-11, 2, 14).to(z)
        # I − H for each ridge, where H maps the fitting rows' targets to their fitted values.
        smoothers = basis * (spectrum / (spectrum + ridges[:, None]))[:, None] @ basis.T
        leftovers = torch.eye(len(basis)).to(z) - 1 / len(basis) - smoothers
        left_out = leftovers / leftovers.diagonal(dim1=1, dim2=2)[..., None]
        for target, error in zip(targets, errors, strict=True):
            y = target - target[fit].mean(0)
            risks = ((left_out @ (y[fit] @ y[fit].T)) * left_out).sum((1, 2))
            ridge = ridges[risks.nan_to_num(torch.inf).abs().argmin()]
            predicted = (reach / (spectrum + ridge)) @ basis.T @ y[fit]
            error[held] = (y[held] - predicted).square().sum(1)
    return [error.cpu() for error in errors]
