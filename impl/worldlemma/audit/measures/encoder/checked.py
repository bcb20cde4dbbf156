"""The representation under audit, as a checked function of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.measures.encoder.outputs import latent_of
from worldlemma.audit.measures.inputs import Inputs

RowEncoder = Callable[[Tensor, Tensor], Tensor]
"""Encodes a batch, told which input each of its rows stands in for."""

# Input entries a batch. On a CPU, activations that fit the cache outrun large batches.
_BATCH_ENTRIES = {"cpu": 64 * 64 * 64 * 3, "cuda": 128 * 64 * 64 * 3}
_REPEATS = 1024  # encodings to compare, for an encoder that draws random numbers
_LARGEST = 1e15  # beyond it, sums of squares overflow float32


class EncoderError(InputError):
    """The encoder's own code failed on some input."""


class NotFiniteError(EncoderError):
    """The encoder returned NaN, infinity, or values that overflow when squared."""


class CheckedEncoder:
    """An encoder that has been shown to be a function of each input alone.

    Args:
        uses_rows: Whether equal inputs may have different latents, on account of their rows.

    Raises:
        InputError: If it fails on the inputs, is random, or mixes the rows of a batch.
    """

    def __init__(
        self,
        encode: RowEncoder,
        inputs: Inputs,
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress = silent,
        *,
        uses_rows: bool = True,
    ) -> None:
        self._encode, self._uses_rows = encode, uses_rows
        self.notes: set[str] = set()
        self.inputs, self.device, self.dtype, self.progress = inputs, device, dtype, progress
        self.batch = max(1, min(4096, _BATCH_ENTRIES[device.type] // inputs.size))
        self.layout = torch.contiguous_format
        rows = torch.arange(min(len(inputs), 8))
        reference = self(self.take(rows), rows)
        self._refuse_unless_a_function(rows, reference)
        if inputs.are_images:
            self._prefer_channels_last(rows, reference)

    def take(self, rows: Tensor) -> Tensor:
        """Those inputs, ready for the encoder."""
        return self.inputs[rows].to(self.device, self.dtype).contiguous(memory_format=self.layout)

    def __call__(self, x: Tensor, rows: Tensor) -> Tensor:
        """The latents (B, E) of x, which stands in for those rows. x is used up."""
        if len(x) > self.batch:
            pieces = zip(x.split(self.batch), rows.split(self.batch), strict=True)
            return torch.cat([self(*piece) for piece in pieces])
        z = self._answer(x, rows)
        if z.ndim == 0 or len(z) != len(x) or z.numel() == 0:
            raise InputError(
                f"The encoder returned shape {tuple(z.shape)} for {len(x)} inputs. "
                "Wrap it so that it returns one tensor with a row for each input."
            )
        if z.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"The encoder returned {z.dtype}, which has no derivative to measure. Return its "
                "features in float32, from before any cast, argmax or quantisation."
            )
        largest = z.abs().max().item()
        if not math.isfinite(largest):
            raise NotFiniteError(
                "The encoder returned NaN or infinity. Check its weights and the inputs' scale."
            )
        if largest > _LARGEST and z.dtype == torch.float32:
            raise NotFiniteError(
                f"The encoder returned {largest:.1e}, too large to square in float32. "
                "Check whether training had diverged, and the inputs' scale."
            )
        # A copy, since an encoder may write each answer into the same buffer.
        return z.clone(memory_format=torch.contiguous_format).view(len(x), -1)

    @cached_property
    def latents(self) -> Tensor:
        """The latents of all inputs: (B, E)."""
        count, latents = len(self.inputs), None
        every = torch.arange(count)
        source = every if self._uses_rows else self.inputs.repeats.kept[self.inputs.repeats.groups]
        for rows in every[source == every].split(self.batch):
            self.progress("latents", int(rows[0]), count)
            z = self(self.take(rows), rows)
            latents = z.new_empty(count, z.shape[1]) if latents is None else latents
            latents[rows] = z
        assert latents is not None
        for rows in every[source != every].split(self.batch):
            latents[rows] = latents[source[rows]]
        return latents

    def _laid_out(self, x: Tensor) -> Tensor:
        """An encoder may work in place, which autograd forbids on the tensor that it follows."""
        if x.requires_grad:
            return x.clone(memory_format=self.layout)
        return x.contiguous(memory_format=self.layout)

    def _answer(self, x: Tensor, rows: Tensor) -> Tensor:
        try:
            z, note = latent_of(self._encode(self._laid_out(x), rows))
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise EncoderError(
                f"The encoder fails on inputs of shape {tuple(x.shape)}, as {x.dtype} on "
                f"{x.device}: {type(error).__name__}: {reason}. Give inputs of the shape and type "
                "that it was trained on, channels first, and name the device that holds its "
                "tensors. It must take any batch size, and values a little outside the inputs'."
            ) from error
        self.notes.update([note] if note else [])
        # `squeeze()` also takes the batch axis from a batch of one.
        return z[None] if len(x) == 1 and z.shape[:1] != (1,) else z

    def _refuse_unless_a_function(self, rows: Tensor, reference: Tensor) -> None:
        # GPU kernels may add in any order. Noise beyond that would pass for a derivative.
        rounding = 0.0 if self.device.type == "cpu" else 1e-6
        before = _random_state(self.device)
        repeats = all(agree(self(self.take(rows), rows), reference, rounding) for _ in range(3))
        if repeats and not torch.equal(_random_state(self.device), before):
            # It may discard its draws, or sample from probabilities so sharp that a few agree.
            count = len(self.inputs)
            many = torch.arange(_REPEATS) * count // _REPEATS
            repeats = all(
                agree(self(self.take(some), some), self(self.take(some), some), rounding)
                for some in many.split(self.batch)
            )
        if not repeats:
            raise InputError(
                "The encoder gave two different answers for the same inputs in eval mode. "
                "Audit a deterministic part of it: return the mean or the probabilities "
                "in place of a sample, and turn off dropout, noise and augmentation."
            )
        half = rows[: max(2, len(rows) // 2)]
        if not agree(self(self.take(half), half), reference[: len(half)], 1e-3):
            raise InputError(
                "The encoder's answer for an input depends on the rest of its batch. "
                "Use running statistics in its normalisation layers."
            )

    def _prefer_channels_last(self, rows: Tensor, reference: Tensor) -> None:
        """Convolutions are faster channels-last, but an encoder that calls `view` fails there."""
        self.layout = torch.channels_last
        try:
            works = agree(self(self.take(rows), rows), reference, 1e-4)
        except EncoderError:
            works = False
        if not works:
            self.layout = torch.contiguous_format


def _random_state(device: torch.device) -> Tensor:
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_device])


def agree(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether a is b, to that share of b's largest entry."""
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance * b.abs().max())
