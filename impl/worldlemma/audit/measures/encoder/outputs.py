"""Finding the latent in whatever an encoder returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, distributions

from worldlemma._core.errors import InputError

# What libraries and people call a latent, with the deterministic ones before their samples.
_NAMES = (
    *("last_hidden_state", "pooler_output", "image_embeds", "mean", "mu", "loc", "probs"),
    *("embedding", "embed", "features", "latent", "latents", "latent_dist", "z"),
)
_DISCRETE = (distributions.Categorical, distributions.OneHotCategorical, distributions.Bernoulli)


def latent_of(output: object) -> tuple[Tensor, str | None]:
    """The latent in a tensor, distribution, tuple, mapping or record, with a note of any choice.

    Raises:
        InputError: If there is none, or several that their names do not rank.
    """
    if isinstance(output, Tensor):
        return output, None
    if isinstance(output, distributions.Distribution):
        return _centre(output), None
    parts = {name: part for name, part in _parts(output).items() if _may_hold_a_latent(part)}
    if len(parts) == 1:
        return latent_of(*parts.values())
    ranked = (*_NAMES, 0) if isinstance(output, tuple) else _NAMES
    if (name := next((name for name in ranked if name in parts), None)) is None:
        held = f" of {', '.join(map(repr, parts))}" if parts else ""
        raise InputError(
            f"The encoder returned a {type(output).__name__}{held}. "
            "Wrap it so that it returns the one tensor to audit, with a row for each input."
        )
    which = "the first" if name == 0 else repr(name)
    return latent_of(parts[name])[0], f"Of the encoder's outputs, {which} was audited."


def _parts(output: Any) -> Mapping[Any, object]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", ())
        named = any(name in _NAMES for name in names)
        return dict(zip(names, output, strict=True) if named else enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return getattr(output, "__dict__", {})


def _may_hold_a_latent(part: object) -> bool:
    """A loss or a count beside the latent does not."""
    if isinstance(part, Tensor):
        return part.ndim > 0
    return isinstance(part, distributions.Distribution) or bool(_parts(part))


def _centre(distribution: distributions.Distribution) -> Tensor:
    """Its probabilities if it is discrete, and otherwise its mean, before any squashing."""
    if isinstance(distribution, _DISCRETE):
        return distribution.probs
    if isinstance(distribution, distributions.Independent):
        return _centre(distribution.base_dist)
    if isinstance(distribution, distributions.TransformedDistribution):
        centre = _centre(distribution.base_dist)
        for transform in distribution.transforms:
            centre = transform(centre)
        return centre
    return distribution.mean
