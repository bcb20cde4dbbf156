"""Putting the caller's model in the state to be measured, and back as it was."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.modules import modules_of
from worldlemma.audit.measures.precision import AtLeast, exact_kernels


@contextmanager
def measuring_mode(
    model: object, device: torch.device, dtype: torch.dtype, seed: int = 0
) -> Iterator[None]:
    """Within this block, every module of the model is in eval mode, on `device`, in `dtype`.

    A model may hide its modules, so they are also caught as they are called. torch's global
    generator starts from `seed`, and nothing runs in reduced precision. Afterwards each module has
    its own mode, weights and buffers back, and torch its settings and random state.
    """
    seen: set[int] = set()
    thread = threading.get_ident()

    def replace(holder: object, name: str, value: object) -> None:
        undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)

    def adopt(root: nn.Module) -> None:
        for module in root.modules():
            if id(module) in seen or _is_unbuilt(module):
                continue
            seen.add(id(module))
            if hasattr(module, "training"):  # a frozen TorchScript module has no mode
                replace(module, "training", False)
            for name, buffer in module.named_buffers(recurse=False):
                replace(module, name, buffer.clone())
            for name, weight in module.named_parameters(recurse=False):
                if weight.is_inference():  # autograd refuses those
                    replace(module, name, nn.Parameter(weight.clone(), weight.requires_grad))
            for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
                wanted = dtype if tensor.is_floating_point() else tensor.dtype
                if tensor.dtype != wanted or tensor.device != device:
                    replace(tensor, "data", tensor.data.to(device, wanted))

    def on_call(module: nn.Module, _arguments: object) -> None:
        if id(module) in seen or threading.get_ident() != thread:
            return
        if _is_unbuilt(module):
            raise InputError(f"A {type(module).__name__} has no weights yet. Load them first.")
        with torch.inference_mode(False), torch.no_grad():  # whatever the model has entered
            adopt(module)

    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        seed_generators(seed, device)
        undo.enter_context(exact_kernels())
        undo.enter_context(_uncompiled())
        undo.callback(register_module_forward_pre_hook(on_call).remove)
        for module in modules_of(model).values():
            adopt(module)
        # The mode slows every operation a little, and our own models never lower their precision.
        if not type(getattr(model, "__self__", model)).__module__.startswith("worldlemma."):
            undo.enter_context(AtLeast(dtype, device))
        yield


def _is_unbuilt(module: nn.Module) -> bool:
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()


def seed_generators(seed: int, device: torch.device) -> None:
    """Those that `measuring_mode` restores. `torch.manual_seed` also seeds other GPUs."""
    torch.default_generator.manual_seed(seed % 2**63)
    if device.type == "cuda" and torch.cuda.is_initialized():
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed % 2**63)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Run compiled code eagerly: an audit would use up its recompilations, and gain nothing."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and the import is slow
        yield
        return
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        yield
