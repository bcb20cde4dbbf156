"""Putting the caller's model in the state to be measured, and back as it was."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook

from worldlemma._core.errors import InputError


def module_behind(encoder: object) -> nn.Module | None:
    """The module that an encoder is, or is a method of."""
    while isinstance(encoder, partial):
        encoder = encoder.func
    candidate = getattr(encoder, "__self__", encoder)
    return candidate if isinstance(candidate, nn.Module) else None


@contextmanager
def measuring_mode(encoder: object, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Within this block, every module that runs is in eval mode, on `device`, in `dtype`.

    An encoder may be a closure that hides its modules, so they are caught as they are called.
    Afterwards each has its own mode, weights and buffers back, and torch its random state.
    Reduced-precision kernels are off meanwhile: a finite difference at 1e-3 drowns in them.
    """
    seen: set[int] = set()
    thread = threading.get_ident()

    def is_new(thing: object) -> bool:
        new = id(thing) not in seen
        seen.add(id(thing))
        return new

    def replace(holder: object, name: str, value: object) -> None:
        undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)

    def adopt(root: nn.Module, _arguments: object = None) -> None:
        if id(root) in seen or threading.get_ident() != thread:
            return
        for module in filter(is_new, root.modules()):
            if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
                raise InputError(f"A {type(module).__name__} has no weights yet. Load them first.")
            if hasattr(module, "training"):  # a frozen TorchScript module has no mode
                replace(module, "training", False)
            for name, buffer in module.named_buffers(recurse=False):
                replace(module, name, buffer.clone())
            tensors = chain(module.parameters(recurse=False), module.buffers(recurse=False))
            for tensor in tensors:
                wanted = dtype if tensor.is_floating_point() else tensor.dtype
                if tensor.dtype != wanted or tensor.device != device:
                    replace(tensor, "data", tensor.data.to(device, wanted))

    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        for kernels in _kernel_settings(device):
            replace(kernels, "fp32_precision", "ieee")
        undo.enter_context(_uncompiled())
        undo.callback(register_module_forward_pre_hook(adopt).remove)
        if (module := module_behind(encoder)) is not None:
            adopt(module)
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Use torch's own CUDA kernels: cuDNN's recurrent ones have no backward pass in eval mode."""
    # `cudnn.flags` would also reset the precision that `measuring_mode` has set.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Run compiled code eagerly: an audit would use up its recompilations, and gain nothing."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and the import is slow
        yield
        return
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        yield


def _kernel_settings(device: torch.device) -> list[object]:
    """The switches by which float32 products may run in TF32 or bfloat16."""
    if device.type == "cuda":
        cudnn = torch.backends.cudnn
        return [torch.backends.cuda.matmul, *(getattr(cudnn, op) for op in ("conv", "rnn"))]
    return [getattr(torch.backends.mkldnn, op) for op in ("matmul", "conv", "rnn")]
