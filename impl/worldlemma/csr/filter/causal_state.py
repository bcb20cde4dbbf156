"""The causal state of a noisy, partly observed process.

Action t follows observation t, and reward t follows action t. Wherever episodes are passed, an
(N, T, ·) array and a list of (T, ·) arrays of any lengths both do, and results take the same form.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma._core.storage import write_file
from worldlemma.csr import checks, saving
from worldlemma.csr.checks import Array
from worldlemma.csr.diffusion.networks import seeded_weights
from worldlemma.csr.episodes import Episode, Windows, action_vectors, as_episodes, checked
from worldlemma.csr.filter.corrected import CorrectedModel
from worldlemma.csr.filter.experience import Experience, FilterWarning
from worldlemma.csr.filter.focus import Focus
from worldlemma.csr.filter.health import CollapseWarning, Health, assess
from worldlemma.csr.filter.model import Model, Quick
from worldlemma.csr.filter.printed import PrintedModel
from worldlemma.csr.filter.relevance import Relevance, relevance_of
from worldlemma.csr.filter.replaying import Replayed, replay_episodes, representation
from worldlemma.csr.filter.settings import Settings
from worldlemma.csr.filter.spaces import Layout
from worldlemma.csr.sensors.survey import Channel, warn_of_unclear
from worldlemma.csr.training import learning

_UPDATES_BEFORE_JUDGING = 100  # the codes begin near zero, which is not a collapse
_BEFORE_THE_SETTING = {"guarded": False, "drop_distractors": False, "recall_cues": False}
"""How a filter behaved whose file is older than these settings."""


class Step(NamedTuple):
    """The filter's answer to one observation from each of B environments."""

    features: Array
    """(B, feature_dim), float32: what the agent acts on."""
    denoised: Array
    """(B, obs_dim), in the observations' units."""
    state: Tensor
    """(B, state_dim): pass it to the next call."""


class CausalStateFilter:
    """Learns, from noisy experience alone, a state that an RL algorithm can act on.

    Args:
        obs_dim: Channels of an observation.
        action_dim: Length of an action, or the number of discrete actions. May be 0.
        device: Where to compute: the CPU by default, even beside a GPU, since a single step is
            quickest there. None picks CUDA when present.
        options: Any of `Settings`, which documents them: most often `noise_std` and `seed`.
    """

    def __init__(
        self,
        obs_dim: int,
        action_dim: int,
        *,
        device: str | torch.device | None = "cpu",
        **options: Any,
    ) -> None:
        self.settings = Settings(obs_dim=obs_dim, action_dim=action_dim, **options)
        self.obs_dim, self.action_dim = self.settings.obs_dim, self.settings.action_dim
        printed = self.settings.variant == "paper"
        self.device = resolve_device(device)
        generator = torch.Generator().manual_seed(self.settings.seed)
        with learning(), seeded_weights(self.settings.seed):
            self.model = (
                PrintedModel(self.settings, generator) if printed else CorrectedModel(self.settings)
            ).to(self.device)
        self.feature_names = np.array(self.model.feature_names)
        """Which of the `features` each column is part of."""
        self.feature_dim = len(self.feature_names)
        self.experience = Experience()
        """What the wrappers have gathered for it to learn from."""
        self.last_health: Health | None = None
        """As measured at the end of the latest `fit` or `learn`, from 100 updates on."""
        self._flat_codes: str | None = None  # why not to trust `causal_states`
        self._focus = Focus(self.model, generator)
        self._quick: tuple[int, Quick | None] = -1, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_quick": (-1, None)}  # a copy's would view the original's weights

    @classmethod
    def for_env(cls, env: Any, **options: Any) -> Self:
        """A filter sized for an environment, single or vector."""
        return cls(*Layout.of(env).sizes, **options)

    @property
    def active(self) -> Model:
        """What gives the features: `model`, or one around it that drops or recalls channels."""
        return self._focus.model

    @property
    def state_dim(self) -> int:
        """The length of a state. It changes when training drops a channel or finds a cue."""
        return sum(self.active.state_sizes)

    @property
    def revision(self) -> int:
        """The number of updates so far. Features are comparable only within one revision."""
        return self._focus.updates

    @property
    def fitted(self) -> bool:
        """Whether there has been any training."""
        return self.revision > 0

    @property
    def noise_std(self) -> Array | None:
        """The sensor noise (obs_dim,) in use: 0 where a channel is exact. None before `fit`."""
        denoiser = self.model.observation_denoiser
        if denoiser is None or not self.fitted:
            return None
        if self.channels:
            return np.array([channel.noise_std for channel in self.channels])
        return np.resize(denoiser.noise_std.cpu().numpy(), self.obs_dim)

    @property
    def channels(self) -> tuple[Channel, ...]:
        """What `fit` found of each channel. Empty before that, and without the guard."""
        if isinstance(self.model, CorrectedModel) and self.model.sensors and self.fitted:
            return self.model.sensors.channels
        return ()

    def fit(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        *,
        times: Any = None,
        updates: int | None = None,
        progress: Progress = silent,
    ) -> Self:
        """Learn offline. The first call fixes the units and the noise; later calls train on.

        `updates` defaults to a number that grows with the data, up to 1,500. `times` says when
        each observation was taken, if they are unevenly spaced.
        """
        episodes, first = self._episodes(observations, actions, rewards, times), not self.fitted
        self._focus.fit(episodes, updates, progress)
        if first:
            warn_of_unclear(self.channels)
        self._watch(episodes)
        return self

    def learn(
        self, episodes: Sequence[Episode], *, updates: int = 15, fresh: int = 0
    ) -> dict[str, float]:
        """Lines 7-10 of Algorithm 1: `updates` steps on a replay. Returns the mean losses.

        The last `fresh` episodes must be new to the filter. They are first used to weigh its
        linear path against its network.
        """
        losses, sample = self._focus.learn(episodes, updates, fresh)
        self._watch(sample)
        return losses

    def update(self, windows: Windows) -> dict[str, float]:
        """One gradient step on a batch of your own choosing. Returns the losses."""
        return self._focus.update(windows)

    def initial_state(self, count: int = 1) -> Tensor:
        """The state (count, state_dim) before an episode: zeros. Zero a row to restart it."""
        count = checks.whole_number(count, "count", 0)
        return torch.zeros(count, self.state_dim, dtype=torch.float32, device=self.device)

    def restart(self, state: Tensor) -> Tensor:
        """`initial_state` for the episodes that follow `state`'s, on the same sensors.

        Unlike zeros, it keeps any evidence that the noise has fallen since `fit`.
        """
        state = self._current(state)
        return self.active.with_evidence(torch.zeros_like(state), state)

    def step(
        self, state: Tensor, observations: Any, previous_actions: Any, *, elapsed: Any = None
    ) -> Step:
        """Take in observations (B, obs_dim), NaN where missing, and the actions that led to them.

        `elapsed`, one value or (B,), is the time since the last observation, in the unit of the
        `times` given to `fit`. It and the action are ignored in rows where an episode starts.
        """
        seen = checks.real_array(observations, "observations")
        state = self._current(state)
        done = self._actions(state, previous_actions)
        if seen.shape != (len(state), self.obs_dim):
            raise InputError(
                f"observations has shape {seen.shape}; this state needs {len(state), self.obs_dim}."
            )
        gaps = np.ones((len(state), 1))
        if elapsed is not None:
            passed = checks.finite_array(elapsed, "elapsed")
            if passed.shape not in ((), (len(state),)) or (passed < 0).any():
                raise InputError(
                    f"elapsed is {elapsed}. Give one time, or one to a row, from 0 up."
                )
            gaps[:, 0] = self.model.gaps(passed)
        if quick := self._quick_step():
            found, clean, _, rows, *_ = quick.step(
                state.detach().numpy(), seen.astype(float), done, gaps
            )
            state = torch.from_numpy(rows)
        else:
            with torch.no_grad():
                given = (self._tensor(each)[:, None] for each in (seen, done, gaps[:, 0]))
                result = self.active(state, *given)
            found, clean = (each[:, 0].cpu().numpy() for each in (result.features, result.denoised))
            state = result.state
        checks.no_overflow(found, clean)
        return Step(found, checks.float_like(clean, seen), state)

    def std(self, state: Tensor) -> Array:
        """The standard deviation (B, obs_dim) of the estimates that `step` gave with `state`."""
        return self._guarded_model().std(self._current(state)).cpu().numpy()

    def step_reward(self, state: Tensor, actions: Any, rewards: Any) -> Array:
        """Denoise the rewards (B,) of actions that were chosen in `state`."""
        state = self._current(state)
        paid, done = checks.finite_array(rewards, "rewards"), self._actions(state, actions)
        if paid.shape != (len(state),):
            raise InputError(f"rewards has shape {paid.shape}; this state needs ({len(state)},).")
        if quick := self._quick_step():
            clean = quick.step_reward(state.detach().numpy(), done, paid)
        else:
            with torch.no_grad():
                given = self.active.latent(state), self._tensor(done), self._tensor(paid)
                clean = self.active.denoise_rewards(*given).cpu().numpy()
        checks.no_overflow(clean)
        return checks.float_like(clean, paid)

    def advance(
        self, state: Tensor, observations: Tensor, previous_actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`step` on tensors, differentiable and unchecked: features, denoised and state."""
        gaps = torch.ones_like(observations[:, :1])
        result = self.active(
            self._current(state), observations.double()[:, None], previous_actions[:, None], gaps
        )
        return result.features[:, 0], result.denoised[:, 0], result.state

    def anticipate(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The features and rewards expected to follow `actions`, on tensors and unchecked."""
        return self.active.anticipate(self._current(state), actions)

    def replay(self, episodes: Sequence[Episode]) -> list[Replayed]:
        """Everything about each stored episode under the present weights, in one batched pass."""
        return replay_episodes(
            self.active, checked(episodes, self.obs_dim, self.action_dim) if episodes else []
        )

    def denoise(self, observations: Any, actions: Any = None, *, times: Any = None) -> Any:
        """Estimates of the clean observations. Step t uses no reading later than observation t.

        Only whether the noise has fallen since `fit` is judged on all that is given.
        """
        replayed = self.estimate(observations, actions, times=times)
        return _like(observations, [each.denoised for each in replayed])

    def estimate(
        self, observations: Any, actions: Any = None, *, times: Any = None
    ) -> list[Replayed]:
        """All that `denoise` finds of each episode, such as which readings it set aside."""
        episodes = self._episodes(observations, actions, None, times)
        replayed = self._replayed(episodes)
        start = self.active.second_start(torch.stack([each.state for each in replayed]))
        return replayed if start is None else replay_episodes(self.active, episodes, start)

    def denoise_with_std(
        self, observations: Any, actions: Any = None, *, times: Any = None
    ) -> tuple[Any, Any]:
        """What `denoise` gives, and the standard deviation of each estimate."""
        self._guarded_model()
        replayed = self.estimate(observations, actions, times=times)
        stds = [each.std for each in replayed if each.std is not None]
        return _like(observations, [each.denoised for each in replayed]), _like(observations, stds)

    def denoise_rewards(self, observations: Any, actions: Any, rewards: Any) -> Any:
        """Estimates of the clean rewards. Reward t uses nothing later than itself."""
        replayed = self._run(observations, actions, rewards)
        return _like(observations, [each.rewards for each in replayed])

    def encode(self, observations: Any, actions: Any = None, *, times: Any = None) -> Any:
        """The features (N, T, feature_dim) that an agent would have been given."""
        replayed = self._run(observations, actions, times=times)
        return _like(observations, [each.features for each in replayed])

    def causal_states(self, observations: Any, actions: Any = None) -> Any:
        """Codes (N, T, causal_dim) whose Euclidean distances estimate the metric of Eq. 12."""
        if not self.settings.bisimulation:
            raise InputError("This filter has bisimulation=False, so it has learned no distances.")
        replayed = self._run(observations, actions)
        if self._flat_codes:
            warnings.warn(self._flat_codes, CollapseWarning, stacklevel=2)
        with torch.no_grad():
            latents = (torch.from_numpy(each.latents).to(self.device) for each in replayed)
            codes = [self.active.codes(each).cpu().numpy() for each in latents]
        return _like(observations, codes)

    def relevance(self, observations: Any = None, actions: Any = None) -> Relevance:
        """Which channels the features depend on, and why.

        Influences are measured on these episodes, or else on any that it has gathered online.
        """
        if not self.fitted:
            raise InputError("The filter has not learned anything yet. Call fit first.")
        if observations is None:
            return relevance_of(self._focus, list(self.experience.episodes))
        return relevance_of(self._focus, self._episodes(observations, actions, None))

    def health(self, observations: Any, actions: Any = None) -> Health:
        """The spread and rank of the state on these episodes, and whether it has collapsed."""
        return assess(
            *representation(
                self.active, self._focus.remembering, self._episodes(observations, actions, None)
            ),
            used=self.settings.features,
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, from which training continues exactly."""
        write_file(Path(path), self.to_bytes())
        self.warn_if_untrained()

    def warn_if_untrained(self) -> None:
        """For whatever saves the filter."""
        if not self.fitted:
            warnings.warn(
                "The filter that was saved has learned nothing yet. Online, it first trains once "
                f"it has `warmup` steps of finished episodes, and it has {self.experience.steps}.",
                FilterWarning,
                stacklevel=3,
            )

    @classmethod
    def load(cls, path: str | PathLike[str], *, device: str | torch.device | None = "cpu") -> Self:
        """Read a file that `save` wrote."""
        return cls._unpack(saving.read(Path(path)), str(path), device)

    def to_bytes(self) -> bytes:
        """What `save` writes."""
        description = {
            "settings": asdict(self.settings),
            "updates": self.revision,
            "findings": asdict(self._focus.findings),
        }
        recent = saving.prefixed("experience.", self.experience.tensors())
        return saving.pack("CausalStateFilter", description, self._focus.tensors() | recent)

    @classmethod
    def from_bytes(
        cls, content: bytes, *, device: str | torch.device | None = "cpu", strict: bool = True
    ) -> Self:
        """The inverse of `to_bytes`. Unless `strict`, weights that have diverged are accepted."""
        return cls._unpack(content, "the given bytes", device, strict)

    @classmethod
    def _unpack(
        cls, content: bytes, source: str, device: str | torch.device | None, strict: bool = True
    ) -> Self:
        device = resolve_device(device)
        with saving.unpacked(content, "CausalStateFilter", source) as (description, tensors):
            options = _BEFORE_THE_SETTING | description["settings"]
            loaded = cls(**options, device=device)
            if strict:  # the stored experience has NaN for missing readings
                saving.require_finite({k: v for k, v in tensors.items() if "experience." not in k})
            loaded._focus.restore(tensors, description)
            loaded.experience.restore(saving.under("experience.", tensors))
        return loaded

    def _episodes(
        self, observations: Any, actions: Any, rewards: Any, times: Any = None
    ) -> list[Episode]:
        return as_episodes(
            observations, actions, rewards, self.obs_dim, self.action_dim, times=times
        )

    def _guarded_model(self) -> Model:
        if not (self.channels and self._focus.findings.denoises):
            remedy = "Fit a new one with the defaults" if self.fitted else "Call fit first"
            raise InputError(f"Standard deviations need a fitted filter with the guard. {remedy}.")
        return self.active

    def _run(
        self, observations: Any, actions: Any, rewards: Any = None, times: Any = None
    ) -> list[Replayed]:
        return self._replayed(self._episodes(observations, actions, rewards, times))

    def _replayed(self, episodes: Sequence[Episode]) -> list[Replayed]:
        if not self.fitted:
            raise InputError("The filter has not learned anything yet. Call fit first.")
        return replay_episodes(self.active, episodes)

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(np.array(values, np.float64)).to(self.device)

    def _current(self, state: Tensor) -> Tensor:
        """`state`, or a new start if it dates from before the model was rebuilt."""
        if not isinstance(state, Tensor) or state.shape[1:] not in self._focus.state_shapes:
            raise InputError("`state` must come from this filter's initial_state or step.")
        return state if state.shape[1] == self.state_dim else self.initial_state(len(state))

    def _actions(self, state: Tensor, actions: Any) -> Array:
        vectors = action_vectors(actions, 1, self.action_dim)
        if len(vectors) != len(state):
            raise InputError(f"There are {len(vectors)} actions for {len(state)} rows of state.")
        return vectors

    def _quick_step(self) -> Quick | None:
        if self._quick[0] != self.revision:
            self._quick = self.revision, self.active.quick()
        return self._quick[1]

    def _watch(self, episodes: Sequence[Episode]) -> None:
        """Measure health on a sample, and warn when a collapse begins."""
        if self.revision < _UPDATES_BEFORE_JUDGING:
            return
        constant = len(np.unique(np.concatenate([each.rewards for each in episodes]))) == 1
        sample = representation(self.active, self._focus.remembering, self._focus.sample(episodes))
        health = assess(*sample, constant_rewards=constant, used=self.settings.features)
        self._flat_codes = assess(*sample, constant_rewards=constant, used=("causal",)).reason
        before, self.last_health = self.last_health, health
        if self.last_health.reason and not (before and before.collapsed):
            warnings.warn(self.last_health.reason, CollapseWarning, stacklevel=3)


def _like(episodes: Any, results: list[Array]) -> Any:
    """A list for a list of episodes, and an array for an array."""
    rectangular = len(getattr(episodes, "shape", ())) > 1
    return np.stack(results) if rectangular else results
