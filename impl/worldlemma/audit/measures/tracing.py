"""Running an agent along clips of experience."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured
from worldlemma.audit.measures.inputs import as_float, as_tensor
from worldlemma.protocols import Clips, SequenceModel, Trace

ERRORS = ("one_step_mse", "reconstruction_mse", "reward_mae")
_CLIPS_AT_ONCE = 16


@dataclass(frozen=True)
class Filtered:
    """A model's pass over some clips."""

    figures: Figures
    context: Tensor
    """(N·T, ·): each frame's row of `Trace.context`."""


def filter_clips(model: SequenceModel, clips: Clips, device: torch.device) -> Filtered:
    """Run the model along the clips and score its predictions.

    Steps where the state resets have no history, and count for the reconstruction alone.
    """
    contexts: list[Tensor] = []
    errors: dict[str, list[Tensor]] = {name: [] for name in ERRORS}
    for start in range(0, len(clips.is_first), _CLIPS_AT_ONCE):
        part = slice(start, start + _CLIPS_AT_ONCE)
        observations = clips.observations[part]
        flat = as_tensor(observations.reshape(-1, *observations.shape[2:]))
        inputs = as_float(flat.to(device)).unflatten(0, observations.shape[:2])
        actions, rewards, is_first = (
            torch.tensor(array[part], device=device)
            for array in (clips.actions, clips.rewards, clips.is_first)
        )
        extras = (
            {} if clips.extras is None else {"extras": torch.tensor(clips.extras[part]).to(device)}
        )
        given = inputs.clone(), actions, rewards.clone(), is_first.clone()
        try:
            trace = model.trace(*given, **extras)
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"The model's trace fails on clips of shape {tuple(inputs.shape)} with actions "
                f"{tuple(actions.shape)}: {type(error).__name__}: {error}."
            ) from error
        _check_trace(trace, inputs)
        contexts.append(trace.context.flatten(0, 1))
        if trace.prior is not None:
            errors["one_step_mse"].append((trace.posterior - trace.prior).square().mean(-1))
        if trace.reconstruction is not None:
            squares = (trace.reconstruction - inputs).square()
            errors["reconstruction_mse"].append(squares.flatten(2).mean(-1))
        if trace.reward is not None:
            errors["reward_mae"].append((trace.reward - rewards).abs())

    continued = torch.tensor(~clips.is_first)
    figures: Figures = {
        "one_step_mse": _over_clips(errors["one_step_mse"], continued, "prior"),
        "reconstruction_mse": _over_clips(
            errors["reconstruction_mse"], torch.ones_like(continued), "decoder"
        ),
        "reward_mae": _over_clips(errors["reward_mae"], continued, "reward head"),
    }
    if not np.isfinite(clips.actions).all():  # then the model is not at fault
        spoilt = [name for name in ERRORS if errors[name] and isinstance(figures[name], Unmeasured)]
        figures |= estimate.unmeasured("The actions hold NaN or infinity.", *spoilt)
    if np.isnan(clips.rewards).any():
        figures["reward_mae"] = Unmeasured("The frames came without their rewards.")
    elif np.isinf(clips.rewards[~clips.is_first]).any():
        figures["reward_mae"] = Unmeasured("The rewards hold infinite values.")
    return Filtered(figures, torch.cat(contexts))


def _check_trace(trace: Trace, inputs: Tensor) -> None:
    """Refuse shapes that would fail, or broadcast into a wrong error."""
    try:
        steps = inputs.shape[:2]
        latent = (*steps, trace.posterior.shape[-1])
        wanted = {
            "context": (*steps, *trace.context.shape[2:]),
            "posterior": latent,
            "prior": latent,
            "reconstruction": inputs.shape,
            "reward": steps,
        }
        parts = {name: getattr(trace, name) for name in wanted}
        absent = {name for name in ("reconstruction", "reward") if parts[name] is None}
        found = {name: tuple(part.shape) for name, part in parts.items() if name not in absent}
    except AttributeError as error:
        raise InputError(f"The model's trace must return a protocols.Trace: {error}.") from error
    for name, shape in found.items():
        if shape != wanted[name]:
            raise InputError(
                f"The model's trace gives a {name} of shape {shape}, not {tuple(wanted[name])}."
            )


def _over_clips(parts: list[Tensor], counted: Tensor, source: str) -> Estimate | Unmeasured:
    """The mean error over the counted steps, with clips as the independent samples."""
    if not parts:
        return Unmeasured(f"The model has no {source}.")
    if not counted.any():
        return Unmeasured("The experience holds no two consecutive steps.")
    totals = torch.where(counted, torch.cat(parts).cpu().double(), 0).sum(1)
    if not totals.isfinite().all():
        return Unmeasured(f"The model's {source} returned NaN or infinity.")
    return estimate.ratio(totals, counted.sum(1))
