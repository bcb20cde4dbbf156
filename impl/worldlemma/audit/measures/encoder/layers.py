"""The encoder's weight matrices, which show the layer that a fault lies in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from worldlemma.audit.measures.encoder.occupancy import effective_rank
from worldlemma.audit.measures.inputs import evenly_spaced
from worldlemma.audit.measures.modules import module_names

_MOST_FILTERS = 512
_DEAD_BELOW = 1e-3  # of the root mean square filter's length
_COPY_ABOVE = 1 - 1e-6  # the cosine between two filters


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One weight matrix or kernel. A filter is the weights of one output unit or channel."""

    name: str
    """The module's name within the model, or else its position."""
    dead: float
    """The share of filters that are zero."""
    copied: float
    """The share that are a copy of another."""
    rank: float
    """The effective rank of the remaining distinct filters."""
    full_rank: int
    """The most that it could be."""
    roughness: float | None
    """For a kernel, 1 less the correlation between neighbouring taps: near 0 for smooth filters,
    1 for random ones and 2 for a checkerboard."""


def modules_used(run_once: Callable[[], object]) -> list[nn.Module]:
    """The modules that `run_once` calls, in the order of use."""
    called: dict[nn.Module, None] = {}
    with register_module_forward_pre_hook(lambda module, _inputs: called.setdefault(module)):
        run_once()
    # Calls within TorchScript are not seen.
    scripts = (module.modules() for module in called if isinstance(module, torch.jit.ScriptModule))
    return list(called | dict.fromkeys(chain.from_iterable(scripts)))


def inspect_layers(used: Sequence[nn.Module], model: object) -> tuple[Layer, ...]:
    """Describe the finite weight matrices and kernels of some modules of a model."""
    names = module_names(model)
    weights = [(module, getattr(module, "weight", None)) for module in used]
    matrices = [(m, w) for m, w in weights if isinstance(w, Tensor) and w.ndim >= 2]
    return tuple(
        _describe(names.get(module) or f"layer {position}", weight)
        for position, (module, weight) in enumerate(matrices, start=1)
        if weight.isfinite().all()
    )


def are_frozen(used: Sequence[nn.Module]) -> bool:
    """Whether the modules have weights, and none of them asks for a gradient."""
    weights = [weight for module in used for weight in module.parameters(recurse=False)]
    return bool(weights) and not any(weight.requires_grad for weight in weights)


def _describe(name: str, weight: Tensor) -> Layer:
    filters = weight.detach()[evenly_spaced(len(weight), _MOST_FILTERS)].flatten(1).double().cpu()
    gram = filters @ filters.T
    squares = gram.diagonal()
    alive = squares > _DEAD_BELOW**2 * squares.mean()
    gram, squares = gram[alive][:, alive], squares[alive]
    same = (gram / squares.outer(squares).sqrt() > _COPY_ABOVE) & squares.isclose(squares[:, None])
    distinct = ~same.tril(-1).any(1)
    singular = torch.linalg.eigvalsh(gram[distinct][:, distinct]).clamp(min=0).sqrt()
    return Layer(
        name=name,
        dead=1 - int(alive.sum()) / len(filters),
        copied=int((same.sum(1) > 1).sum()) / len(filters),
        rank=effective_rank(singular) if len(singular) else 0.0,
        full_rank=min(len(singular), filters.shape[1]),
        roughness=_roughness(weight.detach()),
    )


def _roughness(weight: Tensor) -> float | None:
    """None unless the weight is a 2-D kernel with enough taps to tell."""
    if weight.ndim != 4 or min(weight.shape[2:]) < 3 or weight.numel() < 100 or not weight.any():
        return None
    steps = sum(float(weight.diff(dim=axis).square().mean()) for axis in (2, 3))
    return steps / (4 * float(weight.square().mean()))
