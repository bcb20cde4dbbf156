"""The steps that every mapping of a world model's weights is made of.

Widths and kernels are read off the weights. What shapes cannot show, a mapping supplies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from worldlemma._core.errors import InputError
from worldlemma.dreamer import Architecture
from worldlemma.dreamer.architecture import (
    ImageDecoder,
    ImageEncoder,
    Key,
    Recurrence,
    Stack,
    Style,
)
from worldlemma.dreamer.loaded import MISFITS, LoadedAgent
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.replay import Columns
from worldlemma.runs.trainers.filing import Filing, Part, Spelling

# The field of `Architecture` that describes each of the model's MLPs.
_STACK_FIELDS = {
    "rssm.prior_net": "prior",
    "rssm.posterior_net": "posterior",
    "vector_encoder": "vector_encoder",
    "vector_decoder": "vector_decoder",
    "reward_head": "reward",
    "continue_head": "continuation",
}


@contextmanager
def translating(path: Path) -> Iterator[None]:
    """Name the file in whatever a mapping finds wrong with it."""
    try:
        yield
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"Cannot load {path}. {error}") from error
    except MISFITS as error:
        raise InputError(
            f"Cannot load {path}: its weights' shapes do not fit together. Check that the "
            "checkpoint and the configuration come from one run of an unmodified trainer."
        ) from error


class Translation(Filing):
    """The filing of a world model, which builds up its `Architecture` on the way.

    Attributes:
        parts: The fields of `Architecture` that describe what has been filed so far.
        notes: What has been assumed or left out.
    """

    def __init__(
        self,
        path: Path,
        stored: Mapping[str, StoredArray],
        spelling: Spelling,
        owned: tuple[str, ...] = ("",),
    ) -> None:
        super().__init__(path, stored, spelling, owned)
        self.parts: dict[str, Any] = {}
        self.notes: list[str] = []

    def stack(self, target: str, part: Part) -> Stack:
        stack = super().stack(target, part)
        if target in _STACK_FIELDS:
            self.parts[_STACK_FIELDS[target]] = stack
        return stack

    @property
    def stoch(self) -> int:
        """The size of z, once the prior is filed and `gaussian` is set."""
        outputs = len(self.weights["rssm.prior_net.output.weight"])
        return outputs // 2 if self.parts.get("gaussian") else outputs

    @property
    def seen_deter(self) -> int:
        """The size of h in the posterior's input, once the cell is filed and `absolute` is set."""
        return 0 if self.parts.get("absolute") else int(self.parts["recurrence"].deter)

    @property
    def vector_width(self) -> int:
        """The size of the vector encoder's output; 0 until one is filed."""
        stack: Stack | None = self.parts.get("vector_encoder")
        return stack.widths[-1] if stack else 0

    def head(self, target: str, part: Part, *, stoch_first: bool) -> None:
        """File an MLP that reads (h, z), or (z, h) if `stoch_first`."""
        self.stack(target, part)
        if stoch_first:
            self.move_last(self.first(target), 0, self.stoch)

    def dense_cell(
        self,
        message: tuple[str, str],
        gates: tuple[str, str],
        style: Style,
        start: str | None,
        action_clip: float = 0.0,
    ) -> None:
        """File the cell with one dense layer of gates, and its learned start if it has one."""
        hidden = len(self.unit("rssm.cell.input", message, style))
        has_bias = style.bias and gates[0] + self.spelling.bias in self.left
        weight = self.unit("rssm.cell.gates", gates, replace(style, bias=has_bias))
        if style.bias and not has_bias:  # SheepRL's gates never have one
            self.weights["rssm.cell.gates.layer.bias"] = weight.new_zeros(len(weight))
        if start:
            self.weights["rssm.start"] = self.take(start).flatten()
        self.parts["recurrence"] = Recurrence(
            len(weight) // 3,
            hidden,
            style,
            learned_start=start is not None,
            action_clip=action_clip,
        )

    def image_encoder(
        self, part: Part, sizes: Iterable[Sequence[Any]] = (), **options: Any
    ) -> None:
        """File the convolutions of the encoder, after the cell, the posterior and any MLP encoder.

        Weights show only a frame's area, so the first of `sizes` that fits is taken, or a square.
        """
        weights = self.units("encoder", part)
        channels = tuple(len(weight) for weight in weights)
        encoder = ImageEncoder(channels, part.style, weights[0].shape[-1], **options)
        self.parts |= {"encoder": encoder, "image": self._frame_shape(encoder, sizes)}

    def _frame_shape(
        self, encoder: ImageEncoder, sizes: Iterable[Sequence[Any]]
    ) -> tuple[int, int, int]:
        seen = self.weights[self.first("rssm.posterior_net")].shape[1]
        features = seen - self.seen_deter - self.vector_width
        cells = features // encoder.channels[-1]
        factor = 2 ** (len(encoder.channels) - encoder.outer)
        colours = self.weights["encoder.units.0.layer.weight"].shape[1]
        for size in (*sizes, [math.isqrt(cells) * factor] * 2):
            sides = [n for n in size if type(n) is int and 0 < n <= 2**14]
            halves = encoder.downsample == "pool" or not any(n % factor for n in sides)
            if halves and len(sides) == 2 and (sides[0] // factor) * (sides[1] // factor) == cells:
                return sides[0], sides[1], colours
        raise InputError(
            f"Its {features} image features fit no square frame. Supply image_size, as 64x96."
        )

    def image_decoder(
        self,
        part: Part,
        kernels: Literal["torch", "flipped", "convolution"],
        *,
        outer: bool = False,
        **options: Any,
    ) -> ImageDecoder:
        """File the convolutions of the decoder.

        `kernels` says how transposed ones are stored: as torch does, so but mirrored, or as the
        kernel of the plain convolution over the zero-filled grid.
        """
        self.units("decoder", part)
        names = [f"decoder.units.{i}.layer.weight" for i in range(len(part.units))]
        names.append("decoder.output.weight")
        doubling = names[:-1] if outer else names
        transposed = options.get("upsample", "transpose") == "transpose"
        if transposed and kernels != "torch":
            for name in doubling:
                weight = self.weights[name].flip(2, 3)
                self.weights[name] = weight if kernels == "flipped" else weight.transpose(0, 1)
        channels = tuple(
            self.weights[name].shape[0 if transposed and name in doubling else 1] for name in names
        )
        image = self.parts["image"]
        decoder = self.parts["decoder"] = ImageDecoder(
            channels,
            part.style,
            grid=(image[0] >> len(doubling), image[1] >> len(doubling)),
            kernel=self.weights[names[0]].shape[-1],
            outer_kernel=self.weights[names[-1]].shape[-1] if outer else 0,
            **options,
        )
        return decoder

    def name_images(self, columns: Columns, decoded: Sequence[str] | None = None) -> None:
        """Name the frame's channels, once the encoder and any decoder are filed.

        `decoded` are the keys that the decoder draws, in its order, where they are known. It is
        made to draw the encoder's, or left out if it draws others.
        """
        colours = self.parts["image"][2]
        keys = self.parts["image_keys"] = _keys(columns.images, columns.widths, colours)
        if not (decoder := self.parts.get("decoder")):
            return
        weight, bias = "decoder.output.weight", "decoder.output.bias"
        if len(self.weights[bias]) == colours and tuple(decoded or ()) in ((), columns.images):
            return
        widths = {key.name: key.width for key in keys}
        if decoded and sorted(decoded) == sorted(widths):
            drawn = torch.arange(colours).split([widths[name] for name in decoded])
            order = torch.cat([drawn[decoded.index(name)] for name in widths])
            axis = int(decoder.upsample == "transpose" and not decoder.outer_kernel)
            self.weights[weight] = self.weights[weight].index_select(axis, order)
            self.weights[bias] = self.weights[bias][order]
            return
        del self.parts["decoder"]
        self.weights = {n: w for n, w in self.weights.items() if not n.startswith("decoder.")}
        self.notes.append("The decoder is left out. It draws other images than the encoder reads.")

    def vector_decoder(
        self,
        columns: Columns,
        part: Part,
        heads: Mapping[str, str],
        *,
        stoch_first: bool,
        integers: Mapping[str, int] | None = None,
    ) -> None:
        """Name the vector's parts, once its encoder is filed, and file what decodes any of them.

        Args:
            columns: The keys, in order, and the widths that are known.
            part: The decoder's hidden layers.
            heads: Its output layer for each key that may have one.
            stoch_first: Whether it reads (z, h).
            integers: How many integers each key holds that is made one-hot.
        """
        outputs = {key: size for key, head in heads.items() if (size := self.outputs(head))}
        total = self.weights[self.first("vector_encoder")].shape[1]
        keys, layers = [], {}
        for key in _keys(columns.vectors, outputs | dict(columns.widths), total):
            count = (integers or {}).get(key.name, 0)
            if outputs.get(key.name) in (key.width, key.width + count):  # each may be padded by one
                rows = torch.arange(outputs[key.name]).view(count or 1, -1)
                rows = rows[:, : key.width // len(rows)].flatten()
                weight, bias = self.dense(heads[key.name])
                layers[key.name] = weight[rows], bias[rows]
            keys.append(
                replace(key, classes=count and key.width // count, decoded=key.name in layers)
            )
        self.parts["vector_keys"] = tuple(keys)
        if layers:
            like, _ = next(iter(layers.values()))
            blanks = (like.new_zeros(key.width, like.shape[1]) for key in keys)
            filled = [layers.get(k.name, (w, w[:, 0])) for k, w in zip(keys, blanks, strict=True)]
            self.join("vector_decoder.output", filled)
            self.head("vector_decoder", part, stoch_first=stoch_first)

    def build(self, *, classes: int, **settings: Any) -> LoadedAgent:
        """The world model, given the `Architecture` fields that the filed weights do not show."""
        weights = self.finish()
        classes = 1 if self.parts.get("gaussian") else classes
        if classes < 1 or self.stoch % classes:
            raise InputError(
                f"Its latent of {self.stoch} entries is not made of groups of {classes} classes. "
                "Check that the checkpoint and the settings come from one run."
            )
        if self.parts["recurrence"].blocks:
            actions = self.weights["rssm.cell.inputs.2.layer.weight"].shape[1]
        else:
            actions = self.weights["rssm.cell.input.layer.weight"].shape[1] - self.stoch
        vector = self.weights.get(self.first("vector_encoder"))
        architecture = Architecture(
            actions=actions,
            groups=self.stoch // classes,
            classes=classes,
            vector=0 if vector is None else vector.shape[1],
            reward_bins=len(self.weights["reward_head.output.weight"]),
            **self.parts,
            **settings,
        )
        agent = LoadedAgent(architecture, weights)
        agent.notes = tuple(self.notes)
        return agent


def _keys(names: Sequence[str], widths: Mapping[str, int], total: int) -> tuple[Key, ...]:
    """The keys with their widths, if those add up to `total`. One of them may be unknown."""
    rest = total - sum(widths.get(name, 0) for name in names)
    keys = tuple(Key(name, widths.get(name, rest)) for name in names)
    fits = all(key.width > 0 for key in keys) and sum(key.width for key in keys) == total
    return keys if fits else ()
