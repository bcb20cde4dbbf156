"""Keeping a model at full precision: a finite difference at 1e-3 drowns in anything less."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16, Tensor.float)


class AtLeast(TorchFunctionMode):
    """Within this mode, a model's own autocast blocks and casts never go below `dtype`."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._dtype, self._device_type = dtype, device.type

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        torch.set_autocast_enabled(self._device_type, False)  # its block restores it on leaving
        try:
            result = func(*args, **options)
        except RuntimeError:
            # What is no longer cast may meet a tensor that belongs to no module.
            kinds = {a.dtype for a in (*args, *options.values()) if _is_float(a)}
            if len(kinds) < 2:
                raise
            widest = max(kinds, key=lambda kind: kind.itemsize)
            args = [a.to(widest) if _is_float(a) else a for a in args]
            return func(
                *args, **{k: a.to(widest) if _is_float(a) else a for k, a in options.items()}
            )
        casts = func in _CASTS or (func is torch.as_tensor and args and torch.is_tensor(args[0]))
        if casts and _is_float(result) and result.dtype.itemsize < self._dtype.itemsize:
            return args[0].to(result.device, self._dtype)
        return result


def _is_float(thing: object) -> bool:
    return isinstance(thing, Tensor) and thing.is_floating_point()


@contextmanager
def exact_kernels() -> Iterator[None]:
    """Within this block, float32 products do not run in TF32 or bfloat16.

    torch has old switches for this and new ones, and reading an old one raises unless they agree.
    """
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    switches = [
        torch.backends.cuda.matmul,
        *(getattr(cudnn, operation) for operation in ("conv", "rnn")),
        *(getattr(mkldnn, operation) for operation in ("matmul", "conv", "rnn")),
    ]
    with ExitStack() as undo:
        for switch in switches:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):  # the caller's own settings disagree
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
