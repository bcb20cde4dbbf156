"""CSR-ADM and its ablations, as front ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from worldlemma._core.settings import settings
from worldlemma.agents.experience import Array, Encoded
from worldlemma.agents.front_end import FrontEnd
from worldlemma.csr import CausalStateFilter, Episode
from worldlemma.csr.diffusion.asynchronous import PAPER_DELTA
from worldlemma.csr.episodes import parts
from worldlemma.csr.filter.health import Health
from worldlemma.csr.filter.online import lesson
from worldlemma.csr.filter.settings import DEFAULT_FEATURES, Features, LearningRate, Width

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


@settings
class FilterSettings:
    """CSR-ADM and its ablations. None leaves a choice to `CausalStateFilter`."""

    variant: Literal["corrected", "paper"] = "corrected"
    """With "paper", runs an ablation as printed. The method csr-adm-paper implies it."""
    features: Features = DEFAULT_FEATURES
    """What csr-adm shows the policy. "causal" is the bisimulation code."""
    guarded: bool | None = None
    """False leaves out the sensor model and the guard. A resumed run keeps its own filter."""
    drop_distractors: bool = True
    recall_cues: bool = True
    metric_loss: bool = False
    """Whether csr-adm learns the bisimulation code even if the policy is not shown it."""
    score: Literal["mixture", "mlp", "unet"] | None = None
    memory_dim: Width = 64
    hidden_dim: Width = 64
    learning_rate: LearningRate | None = None
    first_updates: PositiveInt = 400
    updates_per_step: NonNegativeFloat = 0.075


# The filter's options that each ablation changes. Each lacks both ways of leaving out what does not
# matter: the statistical selection of channels, which is ours, and the paper's metric loss. That
# loss is off by default, so "no-bisimulation" then differs from "csr-adm" by the selection alone.
# "memory" still trains the observation denoiser, whose loss is what teaches the memory, but the
# policy is not shown its output.
_NO_BISIMULATION = {"bisimulation": False, "drop_distractors": False}
_ABLATIONS: dict[str, dict[str, Any]] = {
    "no-bisimulation": _NO_BISIMULATION,
    "reward-denoising": {
        **_NO_BISIMULATION,
        "denoise_observations": False,
        "features": ("observation",),
    },
    "observation-denoising": {**_NO_BISIMULATION, "features": ("observation",)},
    "memory": {**_NO_BISIMULATION, "features": ("memory",)},
}
_KEEP_NOISY_REWARDS = ("observation-denoising", "memory")


def _filter_options(config: TrainConfig) -> dict[str, Any]:
    settings = config.filter
    denoises_rewards = config.method not in _KEEP_NOISY_REWARDS and config.reward_noise_std > 0
    options = {
        "noise_std": config.noise or None,
        "reward_noise_std": config.reward_noise_std if denoises_rewards else None,
        "delta": config.delta,
        "seed": config.seed_for("front end"),
        "features": settings.features,
        "guarded": settings.guarded is not False,
        "bisimulation": settings.metric_loss or "causal" in settings.features or config.as_printed,
        "drop_distractors": settings.drop_distractors,
        "denoise_dropped": False,  # the policy never sees it
        "recall_cues": settings.recall_cues,
        "score": settings.score,
        "memory_dim": settings.memory_dim,
        "hidden_dim": settings.hidden_dim,
        "learning_rate": settings.learning_rate,
        **_ABLATIONS.get(config.method, {}),
    }
    if config.method == "no-bisimulation":
        options["features"] = tuple(name for name in settings.features if name != "causal")
    if config.as_printed:
        # The paper's only feature is its latent: "memory" is that latent before denoising.
        del options["features"]
        options |= {"variant": "paper", "delta": config.delta or PAPER_DELTA}
        if config.method == "memory":
            options["denoise_observations"] = False
    return options


class CausalFrontEnd(FrontEnd):
    """A `CausalStateFilter` that learns on the replay: lines 7 to 10 of Algorithm 1."""

    is_refitted = True

    def __init__(
        self, observation_dim: int, action_dim: int, config: TrainConfig, device: torch.device
    ) -> None:
        options = _filter_options(config)
        self._settings = config.filter
        self.filter = CausalStateFilter(observation_dim, action_dim, device=device, **options)
        self.feature_dim, self.network = self.filter.feature_dim, self.filter.active
        self.anticipates, self.learns_state = True, config.method != "reward-denoising"

    def step(
        self, memory: Array | None, observations: Array, actions: Array
    ) -> tuple[Array, Array]:
        if memory is None:
            state = self.filter.initial_state(len(observations))
        else:
            state = torch.from_numpy(memory).to(self.filter.device)
        features, _, state = self.filter.step(state, observations, actions)
        return features, state.cpu().numpy()

    def rewards(self, memory: Array, actions: Array, rewards: Array) -> Array:
        if self.filter.settings.reward_noise_std is None:
            return rewards
        state = torch.from_numpy(memory).to(self.filter.device)
        return self.filter.step_reward(state, actions, rewards)

    def advance(
        self, memory: Tensor | None, observations: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if memory is None:
            memory = self.filter.initial_state(len(observations)).to(observations.device)
        features, _, state = self.filter.advance(memory, observations, actions)
        return features, state

    def anticipate(self, memory: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self.filter.anticipate(memory, actions)

    def health(self, episodes: Sequence[Episode]) -> Health:
        return self.filter.health(*parts(episodes)[:2])

    def encode(self, episodes: Sequence[Episode]) -> list[Encoded]:
        keeps_rewards = self.filter.settings.reward_noise_std is None
        replayed = self.filter.replay(episodes)
        return [
            Encoded(
                each.features,
                episode.rewards if keeps_rewards else each.rewards,
                each.state[None].cpu().numpy(),
            )
            for episode, each in zip(episodes, replayed, strict=True)
        ]

    def learn(self, episodes: Sequence[Episode], new_steps: int | None) -> dict[str, float]:
        losses = lesson(
            self.filter,
            episodes,
            new_steps or 0,
            first_updates=self._settings.first_updates,
            updates_per_step=self._settings.updates_per_step,
        )
        self.network = self.filter.active
        return {f"filter/{name}_loss": loss for name, loss in losses.items()}

    def tensors(self) -> dict[str, Tensor]:
        return {"filter": torch.frombuffer(bytearray(self.filter.to_bytes()), dtype=torch.uint8)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        content = tensors["filter"].numpy().tobytes()
        self.filter = CausalStateFilter.from_bytes(content, device=self.filter.device, strict=False)
        self.network = self.filter.active
