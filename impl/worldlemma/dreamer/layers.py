"""The layers that DreamerV3's variants are made of. Images are (B, H, W, C) throughout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import Gaussian, Stack, Style

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "celu": functional.celu,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "leaky_relu": functional.leaky_relu,
    "mish": functional.mish,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "relu6": functional.relu6,
    "selu": functional.selu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
}

_SQUASHES = ACTIVATIONS | {"abs": torch.abs, "exp": torch.exp}

Resize = Literal["keep", "stride", "pool", "nearest", "transpose"]


def symlog(x: Tensor) -> Tensor:
    """sign(x) ln(1 + |x|), written so that its derivative at zero is 1."""
    sign = torch.where(x < 0, -1.0, 1.0)
    return sign * torch.log1p(sign * x)


def symexp(x: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    sign = torch.where(x < 0, -1.0, 1.0)
    return sign * torch.expm1(sign * x)


def mixed_softmax(logits: Tensor, unimix: float) -> Tensor:
    """Probabilities along the last axis, of which the share `unimix` is spread evenly."""
    return (1 - unimix) * logits.softmax(-1) + unimix / logits.shape[-1]


def normal_parameters(outputs: Tensor, form: Gaussian) -> tuple[Tensor, Tensor]:
    """The means and the standard deviations (..., n) that a layer's outputs (..., 2n) stand for."""
    mean, raw = outputs.chunk(2, -1)
    if form.mean_limit:
        mean = form.mean_limit * torch.tanh(mean / form.mean_limit)
    return mean, form.gain * _SQUASHES[form.squash](form.rate * raw + form.shift) + form.floor


class Layer(nn.Module):
    """A weight and perhaps a bias, left unset until `initialise` or a load."""

    def __init__(self, shape: tuple[int, ...], outputs: int, fan_in: int, *, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.fan_in = fan_in

    def initialise(self, generator: torch.Generator) -> None:
        """Draw weights of variance 1 / fan-in from a normal cut at two deviations."""
        std = self.fan_in**-0.5 / 0.8796  # the cut leaves this share of the deviation
        nn.init.trunc_normal_(self.weight, std=std, a=-2 * std, b=2 * std, generator=generator)


class Dense(Layer):
    """An affine map. The weight is (outputs, inputs)."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__((outputs, inputs), outputs, inputs, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class BlockDense(Layer):
    """A block-diagonal affine map. The weight is (blocks, inputs / blocks, outputs / blocks)."""

    def __init__(self, inputs: int, outputs: int, blocks: int, *, bias: bool = True) -> None:
        if inputs % blocks or outputs % blocks:
            raise InputError(f"{blocks} blocks do not divide sizes {inputs} and {outputs}.")
        shape = (blocks, inputs // blocks, outputs // blocks)
        super().__init__(shape, outputs, inputs // blocks, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        slices = x.unflatten(-1, (len(self.weight), -1))
        y = torch.einsum("...gi,gio->...go", slices, self.weight).flatten(-2)
        return y if self.bias is None else y + self.bias


class Conv(Layer):
    """A convolution that keeps, halves or doubles the image. The weight is in torch's layout."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        resize: Resize,
        *,
        bias: bool = True,
        crop: int = 0,
    ) -> None:
        channels = (inputs, outputs) if resize == "transpose" else (outputs, inputs)
        super().__init__((*channels, kernel, kernel), outputs, inputs * kernel**2, bias=bias)
        self.kernel, self.resize, self.crop = kernel, resize, crop

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2)  # a view, which torch treats as channels-last
        if self.resize == "nearest":
            x = functional.interpolate(x, scale_factor=2)
        y = self._transposed(x) if self.resize == "transpose" else self._same(x)
        y = y.permute(0, 2, 3, 1)
        return _max_pool(y) if self.resize == "pool" else y

    def _same(self, x: Tensor) -> Tensor:
        """SAME padding: any odd row or column of zeros goes at the bottom or right."""
        stride = 2 if self.resize == "stride" else 1
        rows, columns = (max(self.kernel - (n - 1) % stride - 1, 0) for n in x.shape[2:])
        if rows % 2 or columns % 2:
            x = functional.pad(x, (0, columns % 2, 0, rows % 2))
        return functional.conv2d(x, self.weight, self.bias, stride, (rows // 2, columns // 2))

    def _transposed(self, x: Tensor) -> Tensor:
        shortfall = max(2 + 2 * self.crop - self.kernel, 0)
        y = functional.conv_transpose2d(x, self.weight, self.bias, 2, self.crop, shortfall)
        height, width = 2 * x.shape[2], 2 * x.shape[3]
        return y if y.shape[2:] == (height, width) else y[:, :, :height, :width]


def _max_pool(x: Tensor) -> Tensor:
    """The maximum of each 2x2 window. Tied entries share the derivative equally, as in JAX.

    An odd last row or column is dropped.
    """
    x = x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2]
    if x.requires_grad or forward_ad.unpack_dual(x).tangent is not None:
        return torch.amax(x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)), (2, 4))
    rows = torch.maximum(x[:, ::2], x[:, 1::2])  # the same values, ten times as fast
    return torch.maximum(rows[:, :, ::2], rows[:, :, 1::2])


class Norm(nn.Module):
    """A norm over the last axis, then the activation."""

    def __init__(self, width: int, style: Style) -> None:
        super().__init__()
        if style.activation not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise InputError(f"Unknown activation {style.activation!r}. Use one of {known}.")
        self.style = style
        self.scale = nn.Parameter(torch.ones(width)) if style.norm != "none" else None
        self.shift = nn.Parameter(torch.zeros(width)) if style.norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        if self.style.norm == "layer":
            x = functional.layer_norm(x, x.shape[-1:], self.scale, self.shift, self.style.eps)
        elif self.style.norm == "rms":
            x = functional.rms_norm(x, x.shape[-1:], self.scale, self.style.eps)
        return ACTIVATIONS[self.style.activation](x)


class Unit(nn.Module):
    """A layer, its norm and its activation."""

    def __init__(self, layer: Layer, width: int, style: Style) -> None:
        super().__init__()
        self.layer = layer
        self.norm = Norm(width, style)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.layer(x))
        return y


def dense_unit(inputs: int, outputs: int, style: Style) -> Unit:
    """A unit whose layer is dense."""
    return Unit(Dense(inputs, outputs, bias=style.bias), outputs, style)


class MLP(nn.Module):
    """Dense units, then an affine layer if `outputs` is given."""

    def __init__(self, inputs: int, stack: Stack, outputs: int | None = None) -> None:
        super().__init__()
        sizes = (inputs, *stack.widths)
        self.units = nn.Sequential(
            *(dense_unit(sizes[i], width, stack.style) for i, width in enumerate(stack.widths))
        )
        self.output = nn.Identity() if outputs is None else Dense(sizes[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.output(self.units(x))
        return y
