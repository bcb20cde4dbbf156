"""Recording an encoder's forward pass so that autograd gives its whole Jacobian, and quickly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

Map = Callable[[Tensor], Tensor]

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_DETACHING = (Tensor.detach, torch.detach, vars(torch._C.TensorBase)["data"].__get__)


@contextmanager
def recording() -> Iterator[None]:
    """Record a forward pass that `torch.autograd.grad` can go back through.

    It cannot with cuDNN's recurrent layers in eval mode, nor through a reentrant checkpoint,
    and fused attention has no second derivative.
    """
    # `cudnn.flags` would also reset the precision that `measuring_mode` has set.
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    checkpoint: Any = CheckpointFunction
    checkpoint.apply = staticmethod(lambda function, _keep_random_state, *args: function(*args))
    try:
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = enabled
        del checkpoint.apply  # it is inherited


class WholeGraph(TorchFunctionMode):
    """Within this mode, `detach`, `no_grad` and `inference_mode` hide nothing from autograd.

    They steer training, and leave the function as it is. Besides, Jv comes from differentiating
    the backward pass, where torch also works out terms for the weights that nothing uses. For the
    commonest layers the mode supplies Jv itself, which more than halves its cost.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if func is torch._C._set_grad_enabled:
            return func(*args)
        with torch.inference_mode(False), torch.enable_grad():
            if func in _DETACHING:
                return args[0].view_as(args[0])
            if func in _CONVOLUTIONS and len(args) > 2 and _only_the_first_varies(args):
                x, weight, bias, *rest = args
                return _layer(
                    x,
                    lambda x: func(x, weight, bias, *rest, **options),
                    lambda v: func(v, weight, None, *rest, **options),
                )
            # These two have a symmetric Jacobian, once the norm's gain is taken out.
            if func is functional.silu and not options["inplace"]:
                return _layer(args[0], func, None)
            if func is functional.layer_norm:
                gain, bias = options.pop("weight"), options.pop("bias")
                y = _layer(args[0], lambda x: func(x, *args[1:], **options), None)
                y = y if gain is None else y * gain
                return y if bias is None else y + bias
            return func(*args, **options)


def _only_the_first_varies(args: Sequence[Any]) -> bool:
    return all(other.is_leaf for other in args[1:] if isinstance(other, Tensor))


class _Layer(torch.autograd.Function):
    """`function(x)`, whose Jacobian's product is `push`, or is symmetric if that is None."""

    @staticmethod
    def forward(context: Any, x: Tensor, function: Map, push: Map | None) -> Tensor:
        with torch.enable_grad():
            inner = x.detach().requires_grad_()
            y = function(inner)

        def pull(u: Tensor) -> Tensor:
            return torch.autograd.grad(y, inner, u, retain_graph=True)[0]

        context.products = pull, push or pull
        return y.detach().clone()  # the next layer may work in place

    @staticmethod
    def backward(context: Any, u: Tensor) -> tuple[Tensor, None, None]:
        return _linear(u, *context.products), None, None


class _Linear(torch.autograd.Function):
    """A linear map, given with its transpose."""

    @staticmethod
    def forward(context: Any, u: Tensor, product: Map, transposed: Map) -> Tensor:
        context.transposed = transposed
        return product(u)

    @staticmethod
    def backward(context: Any, v: Tensor) -> tuple[Tensor, None, None]:
        return context.transposed(v), None, None


_layer: Callable[[Tensor, Map, Map | None], Tensor] = _Layer.apply
_linear: Callable[[Tensor, Map, Map], Tensor] = _Linear.apply
