"""The few operations that NumPy and torch spell differently.

The filter's step is written once, for both. At one observation a call torch spends nearly all its
time dispatching, so NumPy runs it wherever no gradient or GPU is needed.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn

Values: TypeAlias = Any
"""An array or a tensor."""


def library(values: Values) -> Any:
    """The module whose functions take these values."""
    return torch if isinstance(values, Tensor) else np


def cast(values: Values, like: Values) -> Values:
    """`values` in the precision of `like`."""
    return values.to(like.dtype) if isinstance(values, Tensor) else values.astype(like.dtype)


def sigmoid(values: Values) -> Values:
    return values.sigmoid() if isinstance(values, Tensor) else expit(values)


def within(values: Values, limit: float) -> Values:
    """`values`, clipped to ±limit."""
    if isinstance(values, Tensor):
        return values.clamp(-limit, limit)
    return np.minimum(np.maximum(values, -limit), limit)


def at_least(values: Values, low: float) -> Values:
    return values.clamp(min=low) if isinstance(values, Tensor) else np.maximum(values, low)


def weights_of(module: nn.Module, *, as_numpy: bool) -> SimpleNamespace:
    """A module's parameters, buffers and children as attributes. Arrays are views, not copies."""
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    return SimpleNamespace(
        **{name: value.detach().numpy() if as_numpy else value for name, value in own.items()},
        **{name: weights_of(child, as_numpy=as_numpy) for name, child in module.named_children()},
    )
