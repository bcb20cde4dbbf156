"""One world model for every DreamerV3 layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import Architecture, Key, RewardCoding
from worldlemma.dreamer.layers import MLP, Dense, Layer, symexp, symlog
from worldlemma.dreamer.rssm import RSSM, State
from worldlemma.dreamer.vision import ConvDecoder, ConvEncoder
from worldlemma.protocols import Trace, Traits

_FRAMES_AT_ONCE = 64  # bounds the memory of `trace` and `embed`


class WorldModel(nn.Module):
    """Encoder, RSSM, decoder and heads, which are the parts that `protocols` describes.

    Methods that take a `state` take (h, z) joined, as in `State.features`.

    Args:
        architecture: The sizes and the layout.
        seed: Of the initial weights. None leaves them unset, for a load to fill.
    """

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

    @property
    def traits(self) -> Traits:
        """What the model's outputs do not show."""
        a = self.architecture
        images, vectors = (
            tuple((key.name, key.width) for key in keys) for keys in (a.image_keys, a.vector_keys)
        )
        return Traits(
            input_keys=images if a.image else vectors,
            extra_keys=vectors if a.image else (),
            unit_pixels=True,
        )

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

    def encode_extras(self, extras: Tensor) -> Tensor | None:
        """The features of vectors (..., V) observed beside the frames. None if there are none."""
        if not (self.encoder and self.vector_encoder):
            return None
        if extras.shape[-1] != self.architecture.vector:
            raise InputError(
                f"This model observes {self.architecture.vector} numbers beside each frame, and "
                f"the experience has {extras.shape[-1]}. Use the run's own replay."
            )
        return self._encode_vector(extras)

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

    def observe(
        self, memory: Tensor | None, action: Tensor, inputs: Tensor, extras: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The state (B, S) after `inputs`, drawn with torch's global generator. It is the memory.

        `memory` is None where episodes begin.
        """
        features = self.encode(inputs)
        if self.encoder and self.vector_encoder:
            side = self.encode_extras(features[:, :0] if extras is None else extras)
            assert side is not None
            features = torch.cat([features, side], -1)
        first = torch.full((len(inputs),), memory is None, device=inputs.device)
        before = self.rssm.initial(len(inputs)) if memory is None else self._split(memory)
        action = self._fit_actions(action, needed=memory is not None)
        state, _ = self.rssm.observe(before, action, features, first, torch.default_generator)
        return state.features, state.features

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        """The state (B, S) that follows `action` (B, A), drawn with torch's global generator."""
        action = self._fit_actions(action, needed=True)
        return self.rssm.imagine(self._split(state), action, torch.default_generator).features

    def decode(self, state: Tensor) -> Tensor | None:
        """The observation that states (B, S) stand for, shaped and scaled as `encode` takes it."""
        if not self.encoder:
            return self._decode_vector(state)
        if not (decoder := self.decoder):
            return None
        return _in_pieces(lambda piece: decoder(*self._split(piece)), state)

    def decode_extras(self, state: Tensor) -> Tensor | None:
        """The vectors (B, V) beside the frames that states stand for."""
        return self._decode_vector(state) if self.encoder else None

    def _decode_vector(self, state: Tensor) -> Tensor | None:
        """One-hot keys give their probabilities, and keys that are not decoded give NaN."""
        if not self.vector_decoder:
            return None
        a = self.architecture
        keys = a.vector_keys or (Key("", a.vector),)
        outputs = self.vector_decoder(state).split([key.width for key in keys], -1)
        columns = []
        for key, output in zip(keys, outputs, strict=True):
            if not key.decoded:
                columns.append(torch.full_like(output, torch.nan))
            elif key.classes:
                columns.append(output.unflatten(-1, (-1, key.classes)).softmax(-1).flatten(-2))
            else:
                columns.append(symexp(output) if a.symlog_outputs else output)
        return torch.cat(columns, -1)

    def predict_reward(self, state: Tensor) -> Tensor | None:
        """The expected reward on arriving in each state. None without a reward head."""
        if not self.reward_head:
            return None
        return expectation(self.reward_head, state, self.architecture.reward_coding)

    def predict_continuation(self, state: Tensor) -> Tensor | None:
        """The probability that each state is not terminal. None without a continuation head."""
        if not self.continue_head:
            return None
        discounted: Tensor = self.continue_head(state)[..., 0].sigmoid()
        return (discounted / self.architecture.folded_discount).clamp(max=1)

    def _split(self, state: Tensor) -> State:
        return State(*state.tensor_split([self.architecture.recurrence.deter], -1))

    @torch.no_grad()
    def trace(
        self,
        inputs: Tensor,
        actions: Tensor,
        rewards: Tensor,
        is_first: Tensor,
        extras: Tensor | None = None,
        *,
        reconstruct: bool = True,
    ) -> Trace:
        """Filter N clips of T steps. `extras` (N, T, V) are vectors observed beside the frames.

        z is sampled, as in training, but from fixed noise that all clips share. So the result
        is repeatable, and does not depend on how the clips are batched.
        """
        clips, steps = is_first.shape
        actions = self._fit_actions(actions, needed=not is_first.all())
        side = self._side_features(rewards, extras)
        features = _in_pieces(self.encode, inputs.flatten(0, 1)).unflatten(0, (clips, steps))
        embeddings = torch.cat([features, side], -1)
        noise = torch.Generator().manual_seed(0)
        levels = torch.rand(steps, self.architecture.groups, generator=noise, device="cpu")
        state, rows = self.rssm.initial(clips), []
        for t, level in enumerate(levels.to(features.device)):
            deter = self.rssm.advance(state, actions[:, t], is_first[:, t])
            posterior = self.rssm.posterior(deter, embeddings[:, t])
            state = State(deter, self.rssm.quantile(posterior, level))
            rows.append((state.features, posterior))
        states, posterior = (torch.stack(column, 1) for column in zip(*rows, strict=True))
        deter = self._split(states).deter
        prior = self.rssm.prior(deter)
        decoded = self.decode(states.flatten(0, 1)) if reconstruct else None
        return Trace(
            context=torch.cat([deter, side], -1),
            posterior=self.rssm.mean(posterior),
            prior=self.rssm.mean(prior),
            reconstruction=None if decoded is None else decoded.unflatten(0, (clips, steps)),
            reward=self.predict_reward(states),
            state=states,
            beliefs=(self.rssm.distribution(posterior), self.rssm.distribution(prior)),
        )

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        """The expected z for each input, given its row of `Trace.context`."""
        deter, side = context.tensor_split([self.architecture.recurrence.deter], -1)
        return self.rssm.mean(
            self.rssm.posterior(deter, torch.cat([self.encode(inputs), side], -1))
        )

    def _fit_actions(self, actions: Tensor, *, needed: bool) -> Tensor:
        """Pad one-hot actions of which the last few were never taken, or none was needed."""
        missing = self.architecture.actions - actions.shape[-1]
        if not missing:
            return actions
        one_hot = bool(((actions == 0) | (actions == 1)).all() and (actions.sum(-1) <= 1).all())
        paddable = one_hot if actions.shape[-1] else not needed
        if missing < 0 or not paddable:
            raise InputError(
                f"This model takes {self.architecture.actions} action values a step, and the "
                f"experience has {actions.shape[-1]}. Use episodes from the same environment."
            )
        return nn.functional.pad(actions, (0, missing))

    def _side_features(self, rewards: Tensor, extras: Tensor | None) -> Tensor:
        """(N, T, ·): the part of the embedding that `encode` leaves out."""
        nothing = rewards.new_zeros(*rewards.shape, 0)
        if extras is None:
            known = self.architecture.observes_reward and rewards.isfinite().all()
            extras = rewards[..., None] if known else nothing
        features = self.encode_extras(extras)
        return nothing if features is None else features


def expectation(head: MLP, state: Tensor, coding: RewardCoding) -> Tensor:
    """The reward or the value (...) that a head predicts for states (..., S).

    Early in training, mirrored "symexp_bins" of ±5e8 have equal weights and much of the mass. In
    float32 a matrix product rounds their logits differently, which moves the mean by 0.02 or so.
    """
    layer = head.output
    if coding != "symexp_bins" or not isinstance(layer, Dense) or layer.bias is None:
        return decode_reward(head(state), coding)
    precise = (part.double() for part in (head.units(state), layer.weight, layer.bias))
    return decode_reward(nn.functional.linear(*precise), coding).to(state.dtype)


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
