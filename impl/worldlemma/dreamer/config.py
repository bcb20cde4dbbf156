"""The settings of the DreamerV3 trainer, and its presets."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from worldlemma._core.errors import InputError
from worldlemma._core.settings import Share, settings
from worldlemma.dreamer.architecture import (
    Architecture,
    ImageDecoder,
    ImageEncoder,
    Recurrence,
    Stack,
    Style,
)

__all__ = ["PRESETS", "DreamerConfig", "ModelSize"]

_Several = Annotated[int, Field(ge=2)]


@settings
class ModelSize:
    """The sizes of the world model, the actor and the critic."""

    channels: Annotated[tuple[_Several, ...], Field(min_length=1)] = (8, 16, 16)
    """Of the encoder's convolutions, each of which halves the frame. The decoder mirrors them."""
    kernel: _Several = 4
    vector_layers: PositiveInt = 2
    """Hidden layers in the encoder and the decoder of vector observations."""
    activation: Literal["silu", "relu"] = "silu"
    deter: PositiveInt = 64
    """The size of the recurrent state."""
    blocks: NonNegativeInt = 0
    """If positive, the recurrent cell is block-diagonal, as in the official trainer today."""
    hidden: PositiveInt = 64
    groups: PositiveInt = 8
    classes: _Several = 8
    """The stochastic state is `groups` draws from `classes` classes."""
    head_layers: NonNegativeInt = 1
    """Hidden layers in the reward and continuation heads."""
    behaviour_hidden: PositiveInt = 64
    behaviour_layers: NonNegativeInt = 2
    """Hidden layers in the actor and the critic."""
    bins: _Several = 63
    """Bins of the reward head and the critic, evenly spaced over [-20, 20] in symlog space."""

    def __post_init__(self) -> None:
        if self.blocks and (self.deter % self.blocks or self.channels[-1] % self.blocks):
            raise InputError(f"blocks={self.blocks} must divide deter and the last of channels.")

    @property
    def stride(self) -> int:
        """The factor by which the encoder shrinks each side of a frame."""
        return 1 << len(self.channels)

    def architecture(self, shape: tuple[int, ...], actions: int) -> Architecture:
        """The world model for vectors (D,), or frames (H, W, C) whose sides `stride` divides."""
        style = Style(self.activation)
        if self.blocks:
            style = Style(self.activation, norm="rms", eps=1e-4, bias=True)
        layer, head = Stack((self.hidden,), style), Stack((self.hidden,) * self.head_layers, style)
        observing = self._vector_parts if len(shape) == 1 else self._image_parts
        return Architecture(
            actions=actions,
            recurrence=Recurrence(self.deter, self.hidden, style, self.blocks, learned_start=False),
            groups=self.groups,
            classes=self.classes,
            prior=Stack((self.hidden,) * (2 if self.blocks else 1), style),
            posterior=layer,
            reward=head,
            reward_bins=self.bins,
            continuation=head,
            **observing(shape, style),
        )

    def _vector_parts(self, shape: tuple[int, ...], style: Style) -> dict[str, Any]:
        # Without a bias, the first norm would discard the vector's length.
        stack = Stack((self.hidden,) * self.vector_layers, replace(style, bias=True))
        return {"vector": shape[0], "vector_encoder": stack, "vector_decoder": stack}

    def _image_parts(self, image: tuple[int, ...], style: Style) -> dict[str, Any]:
        decoder = ImageDecoder(
            self.channels[::-1],
            style,
            grid=(image[0] // self.stride, image[1] // self.stride),
            kernel=self.kernel,
            crop=(self.kernel - 1) // 2,
            blocks=self.blocks,
            stoch_widths=(2 * self.hidden,) if self.blocks else (),
            normed_grid=bool(self.blocks),
            sigmoid=bool(self.blocks),
        )
        encoder = ImageEncoder(self.channels, style, kernel=self.kernel)
        return {"image": image, "encoder": encoder, "decoder": decoder}


@settings
class DreamerConfig:
    """One training run. The defaults are the `catch` preset."""

    env: str = "catch"
    """catch, crafter, pong, pong-84, or a Gymnasium id with discrete actions."""
    seed: NonNegativeInt = 0
    steps: PositiveInt = 13_440
    """Frames to collect in all, counting each episode's first. Action repeat is not counted."""
    checkpoint_every: PositiveInt = 560
    envs: PositiveInt = 8
    """Environments played side by side. It must divide `steps` and `checkpoint_every`."""
    model: ModelSize = ModelSize()

    prefill: NonNegativeInt = 400
    """Steps before the first update."""
    replay_size: PositiveInt = 1_000_000
    """The most recent steps that updates draw from. The run folder keeps them all."""
    train_ratio: NonNegativeFloat = 16.0
    """Replayed steps for each step collected."""
    batch: PositiveInt = 16
    length: _Several = 8
    """An update replays `batch` clips of `length` steps."""
    decode_every: PositiveInt = 4
    """Reconstruct a random one in this many replayed frames. The gradient stays unbiased."""
    learning_rate: Share = 4e-3
    """Of the world model."""
    behaviour_learning_rate: Share = 2e-3
    """Of the actor, and of the critic unless it has its own."""
    critic_learning_rate: Share | None = None
    gradient_clip: PositiveFloat = 100.0
    """The largest norm of the world model's gradient, and of the actor's with the critic's."""

    horizon: PositiveInt = 8
    """Imagined steps from each starting state."""
    imagine_every: PositiveInt = 2
    """Start imagining from one in this many replayed states."""
    discount: Share = 0.9
    return_lambda: Share = 0.95
    entropy: NonNegativeFloat = 1e-2
    """The weight of the actor's entropy bonus."""

    decoder_weight: NonNegativeFloat = 1.0
    """The weight of the squared error, summed over pixels or over a vector's entries in symlog."""
    dynamics_weight: NonNegativeFloat = 1.0
    """The weight of the KL that moves the prior towards the posterior."""
    representation_weight: NonNegativeFloat = 0.1
    """The weight of the KL that moves the posterior towards the prior."""
    free_bits: NonNegativeFloat = 1.0
    """Neither KL is lowered below this many nats a step."""
    continuation_weight: NonNegativeFloat = 1.0
    reward_weight: NonNegativeFloat = 10.0
    reward_from: Literal["posterior", "prior"] = "posterior"
    """The state that the reward head learns from. DreamerV3 has the posterior. A small model's
    prior seldom draws the states that go with a rare reward, so it would imagine none."""

    tc_weight: NonNegativeFloat = 0.0
    """The auditing paper's λ_TC: the weight of the embeddings' total correlation in the loss."""
    tc_form: Literal["printed", "corrected"] = "printed"
    """The printed formula also falls when the embeddings shrink. The corrected one does not."""

    precision: Literal["float32", "bfloat16"] = "float32"
    """Of the convolutions during updates. Weights and checkpoints are always float32."""
    device: str | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "checkpoint_every"):
            if (value := getattr(self, name)) % self.envs:
                fitting = math.ceil(value / self.envs) * self.envs
                raise InputError(f"envs={self.envs} does not divide {name}={value}. Use {fitting}.")
        if self.replay_size < self.envs * self.length:
            raise InputError(
                f"replay_size must be envs x length = {self.envs * self.length} or more."
            )

    def updates_due(self, step: int) -> int:
        """How many updates a run has made once it has collected `step` steps."""
        waited = max(self.prefill, self.envs * self.length)
        return int(max(step - waited, 0) * self.train_ratio / (self.batch * self.length))


_CRAFTER = DreamerConfig(
    env="crafter",
    steps=120_000,
    checkpoint_every=5_000,
    model=ModelSize(channels=(8, 16, 24, 24), deter=64, groups=12, classes=8, behaviour_hidden=128),
    prefill=2_000,
    train_ratio=24.0,
    batch=12,
    length=16,
    learning_rate=1.5e-3,
    behaviour_learning_rate=5e-4,
    horizon=5,
    imagine_every=1,
    discount=0.97,
    entropy=3e-3,
    reward_weight=100.0,
    reward_from="prior",
)

# The auditing paper's Table 3 and appendix A.6, and the official defaults where it is silent.
_CRAFTER_PAPER = DreamerConfig(
    env="crafter",
    steps=3_500_000,
    checkpoint_every=50_000,
    envs=1,
    model=ModelSize(
        channels=(128, 192, 256, 256),
        kernel=5,
        activation="relu",
        deter=8192,
        blocks=8,
        hidden=1024,
        groups=32,
        classes=64,
        behaviour_hidden=1024,
        behaviour_layers=3,
        bins=255,
    ),
    prefill=1_024,
    train_ratio=512.0,
    batch=16,
    length=64,
    learning_rate=3e-4,
    behaviour_learning_rate=3e-4,
    decode_every=1,
    horizon=15,
    imagine_every=1,
    discount=0.997,
    entropy=3e-4,
    reward_weight=1.0,
    precision="bfloat16",
)

PRESETS: dict[str, DreamerConfig] = {
    "debug": DreamerConfig(
        steps=192,
        checkpoint_every=64,
        envs=2,
        model=ModelSize(channels=(4, 4, 4), deter=8, hidden=8, groups=2, behaviour_hidden=8),
        prefill=32,
        train_ratio=0.5,
        batch=2,
        length=4,
        horizon=2,
    ),
    "catch": DreamerConfig(),
    "cartpole": DreamerConfig(
        env="CartPole-v1",
        steps=3_600,
        checkpoint_every=400,
        train_ratio=12.0,
        decode_every=1,
        discount=0.97,
        entropy=2e-2,
        decoder_weight=100.0,  # else readings of about 0.1 count for little beside the KL
        reward_weight=1.0,
        continuation_weight=10.0,
    ),
    "crafter": _CRAFTER,
    "pong": replace(
        _CRAFTER,
        env="pong",
        steps=12_000,
        checkpoint_every=1_000,
        envs=1,
        horizon=10,
        imagine_every=2,
        reward_weight=10.0,
        reward_from="posterior",
    ),
    "crafter-paper": _CRAFTER_PAPER,
    "pong-paper": replace(
        _CRAFTER_PAPER, env="pong-84", steps=1_100_000, envs=16, train_ratio=32.0
    ),
}
