"""The image encoder and decoder."""

from __future__ import annotations

import math

from torch import Tensor, cat, nn

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import ImageDecoder, ImageEncoder, Stack, Style
from worldlemma.dreamer.layers import ACTIVATIONS, MLP, BlockDense, Conv, Dense, Norm, Unit

# On a CPU, a batch goes through in pieces whose first activation is about this large. Larger
# ones are slower: they leave the cache, and the allocator maps them afresh on every call.
_PIECE_BYTES = 2**23


class _Residual(nn.Module):
    """A pre-activation residual block of two 3x3 convolutions."""

    def __init__(self, width: int, style: Style) -> None:
        super().__init__()
        self.norms = nn.ModuleList(Norm(width, style) for _ in range(2))
        self.layers = nn.ModuleList(Conv(width, width, 3, "keep") for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for norm, layer in zip(self.norms, self.layers, strict=True):
            y = layer(norm(y))
        return x + y


def _residuals(widths: tuple[int, ...], count: int, style: Style) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(*(_Residual(width, style) for _ in range(count))) for width in widths
    )


class ConvEncoder(nn.Module):
    """Images (B, C, H, W) in [0, 1] to features (B, E)."""

    def __init__(self, image: tuple[int, int, int], shape: ImageEncoder) -> None:
        super().__init__()
        factor = 2 ** (len(shape.channels) - shape.outer)
        if shape.downsample == "pool" and min(image[:2]) < factor:
            raise InputError(f"A pooling encoder needs sides of {factor} or more, not {image}.")
        self.shape = shape
        self.units = nn.ModuleList()
        inputs = image[2]
        for stage, width in enumerate(shape.channels):
            keep = shape.outer and stage == 0
            resize = "keep" if keep else shape.downsample
            layer = Conv(inputs, width, shape.kernel, resize, bias=shape.style.bias)
            self.units.append(Unit(layer, width, shape.style))
            inputs = width
        self.residuals = _residuals(shape.channels, shape.residual_blocks, shape.style)
        strided = shape.downsample == "stride" and not shape.outer
        self._bytes_per_image = 4 * image[0] * image[1] * shape.channels[0] // (4 if strided else 1)

    def forward(self, images: Tensor) -> Tensor:
        pieces = math.ceil(len(images) * self._bytes_per_image / _PIECE_BYTES)
        if pieces < 2 or images.device.type != "cpu" or self.training:
            return self._encode(images)
        return cat([self._encode(piece) for piece in images.chunk(pieces)])

    def _encode(self, images: Tensor) -> Tensor:
        x = (images - 0.5).permute(0, 2, 3, 1).contiguous()
        for unit, residuals in zip(self.units, self.residuals, strict=True):
            x = residuals(unit(x))
        if self.shape.residual_blocks:
            x = ACTIVATIONS[self.shape.style.activation](x)
        return (x.permute(0, 3, 1, 2) if self.shape.flatten == "chw" else x).flatten(1)


class ConvDecoder(nn.Module):
    """States h (B, ·) and z (B, ·) to images (B, C, H, W) on the scale [0, 1], unclipped."""

    def __init__(self, deter: int, stoch: int, colours: int, shape: ImageDecoder) -> None:
        super().__init__()
        self.shape = shape
        style, channels = shape.style, shape.channels
        cells = math.prod(shape.grid) * channels[0]
        if shape.blocks:
            self.from_deter = BlockDense(deter, cells, shape.blocks)
            self.from_stoch = MLP(stoch, Stack(shape.stoch_widths, style), cells)
        else:
            self.from_state = Dense(deter + stoch, cells)
        self.grid_norm = Norm(channels[0], style) if shape.normed_grid else nn.Identity()
        self.residuals = _residuals(channels, shape.residual_blocks, style)
        self.units = nn.ModuleList(
            Unit(self._doubling(channels[stage], width, bias=style.bias), width, style)
            for stage, width in enumerate(channels[1:])
        )
        self.output = (
            Conv(channels[-1], colours, shape.outer_kernel, "keep")
            if shape.outer_kernel
            else self._doubling(channels[-1], colours, bias=True)
        )

    def _doubling(self, inputs: int, outputs: int, *, bias: bool) -> Conv:
        shape = self.shape
        return Conv(inputs, outputs, shape.kernel, shape.upsample, bias=bias, crop=shape.crop)

    def _grid(self, deter: Tensor, stoch: Tensor) -> Tensor:
        if not self.shape.blocks:
            cells: Tensor = self.from_state(cat([deter, stoch], -1))
            return cells.view(len(cells), *self.shape.grid, self.shape.channels[0])
        by_block = self.from_deter(deter).unflatten(1, (self.shape.blocks, *self.shape.grid, -1))
        grid: Tensor = by_block.movedim(1, 3).flatten(3)  # each block fills its own channels
        from_stoch: Tensor = self.from_stoch(stoch)
        return grid + from_stoch.view_as(grid)

    def forward(self, deter: Tensor, stoch: Tensor) -> Tensor:
        x: Tensor = self.grid_norm(self._grid(deter, stoch))
        for residuals, layer in zip(self.residuals, (*self.units, self.output), strict=True):
            x = layer(residuals(x))
        return (x.sigmoid() if self.shape.sigmoid else x + 0.5).permute(0, 3, 1, 2)
