"""One world model for every DreamerV3 layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import Architecture, RewardCoding
from worldlemma.dreamer.layers import MLP, Dense, Layer, symexp, symlog
from worldlemma.dreamer.rssm import RSSM, State, quantile_one_hot
from worldlemma.dreamer.vision import ConvDecoder, ConvEncoder
from worldlemma.protocols import Trace, Traits

_FRAMES_AT_ONCE = 64  # bounds the memory of `trace` and `embed`


class WorldModel(nn.Module):
    """Encoder, RSSM, decoder and heads. Satisfies `protocols.SequenceModel`.

    Args:
        architecture: The sizes and the layout.
        seed: Of the initial weights. None leaves them unset, for a load to fill.
    """

    stored_dtype: str = "float32"
    """The precision of the weights in their file. They are float32 here whatever it was."""

    def __init__(self, architecture: Architecture, *, seed: int | None = 0) -> None:
        super().__init__()
        self.architecture = a = architecture
        features = a.state_features
        self.encoder = ConvEncoder(a.image, a.encoder) if a.image and a.encoder else None
        self.vector_encoder = MLP(a.vector, a.vector_encoder) if a.vector_encoder else None
        self.rssm = RSSM(a)
        self.decoder = None
        if a.image and a.decoder:
            stoch = a.groups * a.classes
            self.decoder = ConvDecoder(a.recurrence.deter, stoch, a.image[2], a.decoder)
        self.vector_decoder = a.vector_decoder and MLP(features, a.vector_decoder, a.vector)
        self.reward_head = a.reward and MLP(features, a.reward, a.reward_bins)
        self.continue_head = a.continuation and MLP(features, a.continuation, 1)
        if seed is not None:
            self._initialise(torch.Generator().manual_seed(seed))

    def _initialise(self, generator: torch.Generator) -> None:
        for module in self.modules():
            if isinstance(module, Layer):
                module.initialise(generator)
        if self.reward_head and isinstance(self.reward_head.output, Dense):
            nn.init.zeros_(self.reward_head.output.weight)  # start by predicting no reward

    @classmethod
    def from_weights(cls, architecture: Architecture, weights: Mapping[str, Tensor]) -> WorldModel:
        """A frozen float32 model in eval mode that shares the memory of float32 `weights`.

        Raises:
            InputError: If a weight is missing, left over, of the wrong shape or not finite.
        """
        with torch.device("meta"):
            model = cls(architecture, seed=None)
        wanted = {name: tuple(value.shape) for name, value in model.named_parameters()}
        for name in sorted(wanted.keys() | weights.keys()):
            found = tuple(weights[name].shape) if name in weights else None
            if found != wanted.get(name):
                raise InputError(
                    f"The weights do not fit the model: {name} is {found or 'missing'}, "
                    f"and should be {wanted.get(name, 'absent')}."
                )
        floats = {name: value.detach().float() for name, value in weights.items()}
        for name, value in floats.items():
            if not value.sum().isfinite():
                raise InputError(f"The weight {name} is not finite: training had diverged.")
            if value.ndim == 4:
                floats[name] = value.contiguous(memory_format=torch.channels_last)
        model.load_state_dict(floats, assign=True)
        dtypes = {str(value.dtype).removeprefix("torch.") for value in weights.values()}
        model.stored_dtype = "+".join(sorted(dtypes))
        return model.requires_grad_(False).eval()

    @property
    def traits(self) -> Traits:
        """What the model's outputs do not show."""
        return Traits(unit_pixels=True, stored_dtype=self.stored_dtype)

    def encode(self, inputs: Tensor) -> Tensor:
        """Images (B, C, H, W) in [0, 1] to image features (B, E), flattened as the trainer does.

        A model without images takes its vector observations (B, D) instead.
        """
        a = self.architecture
        shape = (a.image[2], *a.image[:2]) if a.image else (a.vector,)
        if tuple(inputs.shape[1:]) != shape:
            raise InputError(
                f"This model takes inputs of shape {shape}, not {tuple(inputs.shape[1:])}. "
                "Use frames of the size and colours that it was trained on."
            )
        features: Tensor = self.encoder(inputs) if self.encoder else self._encode_vector(inputs)
        return features

    def forward(self, inputs: Tensor) -> Tensor:
        """The same as `encode`."""
        return self.encode(inputs)

    def _encode_vector(self, vectors: Tensor) -> Tensor:
        assert self.vector_encoder is not None
        squashed = symlog(vectors) if self.architecture.symlog_inputs else vectors
        features: Tensor = self.vector_encoder(squashed)
        return features

    @torch.no_grad()
    def embed(self, frames: NDArray[Any] | Tensor) -> Any:
        """Frames (B, H, W, C) to image features (B, E): an array for an array, else a tensor.

        Frames are integers or whole floats in 0-255, or floats in [0, 1]. Grey frames may leave
        out the last axis. A model without images takes vectors (B, D).
        """
        given = frames if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))
        image, like = self.architecture.image, next(self.parameters())
        top = 1.0
        if image:
            given = given[..., None] if given.ndim == 3 and image[2] == 1 else given
            if tuple(given.shape[1:]) != image:
                raise InputError(
                    f"The frames have shape {tuple(given.shape)}. This model takes "
                    f"(B, {image[0]}, {image[1]}, {image[2]}): a batch, with channels last."
                )
            given, top = given.permute(0, 3, 1, 2), _white_level(given)
        features = _in_pieces(lambda piece: self.encode(piece.to(like) / top), given)
        return features if isinstance(frames, Tensor) else features.cpu().numpy()

    def decode(self, state: State) -> Tensor | None:
        """The observation that states (B, ·) stand for, shaped and scaled as `encode` takes it."""
        if self.decoder:
            images: Tensor = self.decoder(*state)
            return images
        if self.vector_decoder and not self.encoder:
            vectors: Tensor = self.vector_decoder(state.features)
            return symexp(vectors) if self.architecture.symlog_outputs else vectors
        return None

    def predict_reward(self, state: State) -> Tensor | None:
        """The expected reward on arriving in each state. None without a reward head."""
        if not self.reward_head:
            return None
        return decode_reward(self.reward_head(state.features), self.architecture.reward_coding)

    @torch.no_grad()
    def trace(
        self,
        inputs: Tensor,
        actions: Tensor,
        rewards: Tensor,
        is_first: Tensor,
        extras: Tensor | None = None,
    ) -> Trace:
        """Filter N clips of T steps. `extras` (N, T, V) are vectors observed beside the frames.

        z is sampled, as in training, but from fixed noise that all clips share. So the result
        is repeatable, and does not depend on how the clips are batched.
        """
        clips, steps = is_first.shape
        actions = self._fit_actions(actions, is_first)
        side = self._side_features(rewards, extras)
        features = _in_pieces(self.encode, inputs.flatten(0, 1)).unflatten(0, (clips, steps))
        embeddings = torch.cat([features, side], -1)
        noise = torch.Generator().manual_seed(0)
        levels = torch.rand(steps, self.architecture.groups, generator=noise, device="cpu")
        state, rows = self.rssm.initial(clips), []
        for t, level in enumerate(levels.to(features.device)):
            deter = self.rssm.advance(state, actions[:, t], is_first[:, t])
            posterior = self.rssm.posterior(deter, embeddings[:, t])
            state = State(deter, quantile_one_hot(posterior, level).flatten(1))
            rows.append((*state, posterior.flatten(1)))
        deter, stoch, posterior = (torch.stack(column, 1) for column in zip(*rows, strict=True))
        return Trace(
            context=torch.cat([deter, side], -1),
            posterior=posterior,
            prior=self.rssm.prior(deter).flatten(2),
            reconstruction=self._decode_clips(State(deter, stoch)),
            reward=self.predict_reward(State(deter, stoch)),
        )

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        """The flattened probabilities of z for each input, given its row of `Trace.context`."""
        deter, side = context.tensor_split([self.architecture.recurrence.deter], -1)
        return self.rssm.posterior(deter, torch.cat([self.encode(inputs), side], -1)).flatten(1)

    def _fit_actions(self, actions: Tensor, is_first: Tensor) -> Tensor:
        """Pad one-hot actions of which the last few were never taken, or none was needed."""
        missing = self.architecture.actions - actions.shape[-1]
        one_hot = bool(((actions == 0) | (actions == 1)).all() and (actions.sum(-1) <= 1).all())
        paddable = one_hot if actions.shape[-1] else bool(is_first.all())
        if missing < 0 or (missing and not paddable):
            raise InputError(
                f"This model takes {self.architecture.actions} action values a step, and the "
                f"experience has {actions.shape[-1]}. Use episodes from the same environment."
            )
        return nn.functional.pad(actions, (0, missing))

    def _side_features(self, rewards: Tensor, extras: Tensor | None) -> Tensor:
        """(N, T, ·): the part of the embedding that `encode` leaves out."""
        a = self.architecture
        if not (self.encoder and self.vector_encoder):
            return rewards.new_zeros(*rewards.shape, 0)
        if extras is None and a.observes_reward and rewards.isfinite().all():
            extras = rewards[..., None]
        if extras is None or extras.shape[-1] != a.vector:
            raise InputError(
                f"This model observes {a.vector} numbers beside each frame, and the experience "
                f"has {0 if extras is None else extras.shape[-1]}. Use the run's own replay."
            )
        return self._encode_vector(extras)

    def _decode_clips(self, states: State) -> Tensor | None:
        pieces = zip(*(part.flatten(0, 1).split(_FRAMES_AT_ONCE) for part in states), strict=True)
        decoded = [out for piece in pieces if (out := self.decode(State(*piece))) is not None]
        return torch.cat(decoded).unflatten(0, states.deter.shape[:2]) if decoded else None


def decode_reward(outputs: Tensor, coding: RewardCoding) -> Tensor:
    """The expected reward (...) from a head's outputs (..., bins).

    Bins are evenly spaced over [-20, 20] in symlog space. "symlog_bins" averages there, and
    "symexp_bins" in reward space. Those bins reach 5e8, so mirrored ones are subtracted first.
    """
    if coding in ("symlog", "linear"):
        return symexp(outputs[..., 0]) if coding == "symlog" else outputs[..., 0]
    bins = outputs.shape[-1]
    half = bins // 2
    probabilities = outputs.double().softmax(-1)
    excess = probabilities.flip(-1)[..., :half] - probabilities[..., :half]
    spacing = 20 / max((bins - 1) // 2, 1) if coding == "symexp_bins" else 40 / (bins - 1)
    levels = 20 - spacing * torch.arange(half).to(excess)
    mean = excess @ symexp(levels) if coding == "symexp_bins" else symexp(excess @ levels)
    return mean.to(outputs.dtype)


def _white_level(frames: Tensor) -> float:
    """255 or 1, whichever the frames' values are measured against."""
    if frames.dtype == torch.uint8 or not frames.numel():
        return 255.0
    low, high = frames.min().item(), frames.max().item()
    if frames.is_floating_point() and low >= 0 and high <= 1:
        return 1.0
    if low >= 0 and high <= 255 and torch.equal(frames, frames.round()):
        return 255.0
    raise InputError(
        f"The frames range from {low:g} to {high:g}. Pass whole numbers in 0-255 or floats "
        "in [0, 1], without centring them: the model does that itself."
    )


def _in_pieces(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    return torch.cat([function(piece) for piece in batch.split(_FRAMES_AT_ONCE)])
