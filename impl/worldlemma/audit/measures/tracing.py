"""Running an agent along clips of experience."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Independent, Normal, OneHotCategorical

from worldlemma.audit.measures.agent import NotFinite, checked_decoding, users_code
from worldlemma.audit.measures.encoder.given import as_function
from worldlemma.audit.measures.encoder.outputs import latent_of
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.sample import inputs_of
from worldlemma.protocols import Clips, SequenceModel, Trace

_FRAMES_AT_ONCE = 192
_MOVED = 0.1  # of the range of a pixel


@dataclass(frozen=True)
class Pass:
    """What is kept of an agent's pass over N clips of T steps. Each part is (N, T, ...).

    A part is None where the agent gives none.
    """

    state: Tensor | None = None
    context: Tensor | None = None
    posterior: Tensor | None = None
    prior: Tensor | None = None
    probabilities: Tensor | None = None
    """(N, T, 2, groups, classes): the posterior and the prior of a categorical latent."""
    moments: Tensor | None = None
    """(N, T, 2, 2, Z): the mean and the deviation of a Gaussian's posterior and of its prior."""
    reward: Tensor | None = None
    errors: Tensor | None = None
    """(N, T, 4, C): squared errors, summed within each channel or column. They are of the
    reconstruction and of the mean frame, and then of both on the pixels that have just moved.
    Without a mean frame there is only the first."""


def run_along(
    agent: object,
    clips: Clips,
    device: torch.device,
    *,
    reconstruct: bool = True,
    mean: Tensor | None = None,
) -> Pass:
    """Filter the clips. Reconstructions are scored against the `mean` frame, if there is one.

    Raises:
        NotMeasurable: If the agent fails on them, or the actions are not finite.
    """
    pieces = list(_pieces(agent, clips, device, reconstruct, mean))
    columns = {f.name: [getattr(piece, f.name) for piece in pieces] for f in fields(Pass)}
    return Pass(**{name: torch.cat(c) for name, c in columns.items() if c[0] is not None})


def encode_along(agent: object, clips: Clips, device: torch.device) -> Tensor:
    """(N, T, E): the encoder's features of each frame."""
    return torch.cat([_encode(agent, inputs) for _, inputs in _batches(clips, device)])


def _batches(clips: Clips, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Some clips at a time, with their inputs."""
    count, length = clips.is_first.shape
    images = clips.observations.ndim == 5
    at_once = max(1, _FRAMES_AT_ONCE // length) if images else count
    for start in range(0, count, at_once):
        part = slice(start, start + at_once)
        yield part, inputs_of(clips, part).to(device)


def _pieces(
    agent: object, clips: Clips, device: torch.device, reconstruct: bool, mean: Tensor | None
) -> Iterator[Pass]:
    for part, inputs in _batches(clips, device):
        if not isinstance(agent, SequenceModel):  # then the state is the encoder's output
            yield Pass(state=_encode(agent, inputs))
            continue
        arrays = clips.actions, clips.rewards, clips.is_first
        given = [torch.tensor(array[part], device=device) for array in arrays]
        extras: dict[str, Any] = {}
        if clips.extras is not None:
            extras["extras"] = torch.tensor(clips.extras[part], device=device)
        shapes = f"clips of shape {tuple(inputs.shape)} with actions {tuple(given[0].shape)}"
        with users_code(f"trace fails on {shapes}", "trace"):
            if not reconstruct and "reconstruct" in inspect.signature(agent.trace).parameters:
                extras["reconstruct"] = False
            trace = agent.trace(inputs.clone(), *given, **extras)
        _check_trace(trace, inputs)
        yield Pass(
            state=trace.state,
            context=trace.context,
            posterior=trace.posterior,
            prior=trace.prior,
            reward=trace.reward,
            errors=_errors(trace.reconstruction, inputs, mean) if reconstruct else None,
            **_beliefs(trace),
        )


def _encode(agent: object, inputs: Tensor) -> Tensor:
    with users_code(f"encode fails on inputs of shape {tuple(inputs.shape[2:])}"):
        features = latent_of(as_function(agent)(inputs.flatten(0, 1).clone()))[0]
        return features.reshape(*inputs.shape[:2], -1)


def _errors(reconstruction: Tensor | None, inputs: Tensor, mean: Tensor | None) -> Tensor | None:
    if reconstruction is None:
        return None
    flat = reconstruction.flatten(0, 1)
    try:
        checked_decoding(flat, tuple(flat.shape))
    except NotFinite:
        return inputs.new_full((*inputs.shape[:2], 4, inputs.shape[2]), np.inf)
    rows = []
    for decoded, real in zip(reconstruction, inputs, strict=True):  # a clip fits the cache
        squares = [(guess - real).square_() for guess in (decoded, mean) if guess is not None]
        if real.ndim == 2:
            sums = squares + [torch.zeros_like(real)] * 2
        else:
            sums = [x.sum((2, 3)) for x in squares]
            if mean is not None:
                moved = ((real - real.roll(1, 0)).abs_() > _MOVED).any(1, keepdim=True)
                sums += [x.mul_(moved).sum((2, 3)) for x in squares]
        rows.append(torch.stack(sums, 1))
    return torch.stack(rows)


def _beliefs(trace: Trace) -> dict[str, Tensor]:
    if trace.beliefs is None:
        return {}
    steps = trace.posterior.shape[:2]
    pair = [x.base_dist if isinstance(x, Independent) else x for x in trace.beliefs]
    discrete = [x.probs for x in pair if isinstance(x, Categorical | OneHotCategorical)]
    gaussian = [torch.stack([x.loc, x.scale], 2) for x in pair if isinstance(x, Normal)]
    for name, found in (("probabilities", discrete), ("moments", gaussian)):
        if len(found) == 2 and found[0].shape == found[1].shape and found[0].shape[:2] == steps:
            both = torch.stack(found, 2).float()
            return {name: both if both.ndim == 5 else both[:, :, :, None]}
    raise NotMeasurable(
        "Trace.beliefs must be two Categoricals with batch shape (N, T, groups), or two Normals "
        "with batch shape (N, T, Z)."
    )


def _check_trace(trace: Trace, inputs: Tensor) -> None:
    """Refuse shapes that would fail, or broadcast into a wrong error."""
    steps = inputs.shape[:2]
    try:
        latent = (*steps, trace.posterior.shape[-1])
        wanted = {
            "context": (*steps, *trace.context.shape[2:]),
            "posterior": latent,
            "prior": latent,
            "reconstruction": inputs.shape,
            "reward": steps,
            "state": None if trace.state is None else (*steps, trace.state.shape[-1]),
        }
        parts = {name: getattr(trace, name) for name in wanted}
        absent = {
            name for name in ("prior", "reconstruction", "reward", "state") if parts[name] is None
        }
        found = {name: tuple(part.shape) for name, part in parts.items() if name not in absent}
    except AttributeError as error:
        raise NotMeasurable(f"The agent's trace must return a protocols.Trace: {error}.") from error
    for name, shape in found.items():
        if shape != wanted[name]:
            right = tuple(wanted[name] or ())
            raise NotMeasurable(f"The agent's trace gives a {name} of shape {shape}, not {right}.")
