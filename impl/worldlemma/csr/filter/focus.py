"""Deciding, again and again as experience grows, what the state is built from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from scipy.linalg import orthogonal_procrustes
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma._core.settings import config_from_json, settings
from worldlemma.csr import checks, saving
from worldlemma.csr.checks import Array
from worldlemma.csr.diffusion.networks import seeded_weights
from worldlemma.csr.episodes import Episode, Windows, checked
from worldlemma.csr.filter.corrected import CorrectedModel
from worldlemma.csr.filter.focused import FocusedModel, Projection, RecallingModel, mixing_unit
from worldlemma.csr.filter.learner import Learner
from worldlemma.csr.filter.model import Model
from worldlemma.csr.filter.replaying import replay_episodes
from worldlemma.csr.relevance.cues import LONGEST_DELAY, Cue, find_cues
from worldlemma.csr.relevance.selection import Reason, select
from worldlemma.csr.relevance.series import Series, ridge
from worldlemma.csr.training import learning

_FEWEST_ROWS, _MOST_ROWS, _STRETCH = 1000, 10_000, 1000
_MOST_CHANNELS = 512
_GROWTH, _LEAST_WAIT, _LONGEST_WAIT = 0.4, 100, 2000  # between reviews, in updates
_MOST_CATCHING_UP = 400  # updates
_MEMORY_PER_CUE = 4


@settings
class Findings:
    """What the latest review found."""

    reasons: tuple[Reason, ...] = ()
    """For each channel. Empty before there has been enough experience."""
    cues: tuple[tuple[NonNegativeInt, Annotated[int, Field(ge=1, le=LONGEST_DELAY)]], ...] = ()
    mixed: bool = False
    denoises: bool = True
    """Whether the model of every channel goes on running."""
    due: NonNegativeInt = 0
    """The number of updates at which the next review is."""
    first_updates: NonNegativeInt = 0


class Focus:
    """Trains the model of every channel and, once something is dropped, that of the rest.

    Attributes:
        model: What gives the features now. It is the whole model until a review finds something.
        state_shapes: Of one row of state, under each `model` so far.
        updates: In all. It rises whenever `model` changes.
    """

    def __init__(self, whole: Model, generator: torch.Generator) -> None:
        self.model, self.settings, self.updates = whole, whole.settings, 0
        self.findings, self._basis = Findings(), np.zeros((0, 0))
        self._whole = Learner(whole, generator, self._checked)
        self._core: Learner | None = None
        self._focused: FocusedModel | None = None
        self.state_shapes = {(sum(whole.state_sizes),)}

    @property
    def basis(self) -> Array:
        """(K, D): orthonormal rows that span what is kept."""
        return self._basis if self._core else np.eye(self.settings.obs_dim)

    @property
    def remembering(self) -> Model:
        """The model whose memory the features show."""
        return (self._core or self._whole).model

    def fit(self, episodes: Sequence[Episode], updates: int | None, progress: Progress) -> None:
        """Review the checked episodes, and train on them."""
        steps = sum(len(episode.observations) for episode in episodes)
        if steps == len(episodes):
            raise InputError("Every episode has one step. Use Denoiser for independent samples.")
        if updates is None:
            updates = int(np.clip(steps // 12, 100, 1500))
        updates = checks.whole_number(updates, "updates", 1)
        progress("Examining the channels", 0, updates)
        if not self.updates:
            self._whole.model.calibrate(episodes)
            self.findings = Findings(first_updates=updates)
        self._review(episodes, self.updates + updates)
        self._fit(self._learners, episodes, updates, progress)

    def learn(
        self, episodes: Sequence[Episode], updates: int, fresh: int
    ) -> tuple[dict[str, float], list[Episode]]:
        """Train on a replay, after a review if one is due. Returns mean losses and a sample."""
        self._require_fit()
        updates = checks.whole_number(updates, "updates", 1)
        fresh = checks.whole_number(fresh, "fresh", 0, len(episodes))
        if self.updates >= self.findings.due and self._reviews and len(episodes):
            before, sample = self._learners, self._checked(spread(episodes))
            self._review(sample, self.updates)
            if new := [learner for learner in self._learners if learner not in before]:
                self._fit(new, sample, min(self.findings.first_updates, _MOST_CATCHING_UP), silent)
                fresh = 0
        for learner in self._learners:
            losses, sample = learner.learn(episodes, updates, fresh)
        self.updates += updates
        return losses, self._checked(sample)

    def update(self, windows: Windows) -> dict[str, float]:
        """One step at the full learning rate."""
        self._require_fit()
        losses = self._whole.update(windows)
        if self._core is not None:
            sources = self._sources(windows.observations)
            losses = self._core.update(windows._replace(observations=sources))
        self.updates += 1
        return losses

    def sample(self, episodes: Sequence[Episode]) -> list[Episode]:
        """One batch's worth of stretches."""
        return self._whole.sample(episodes)

    def tensors(self) -> dict[str, Tensor]:
        """With `findings` and `updates`, all that continuing needs."""
        if self._core is None:
            return self._whole.tensors()
        core = self._core.tensors() | {"basis": torch.from_numpy(np.ascontiguousarray(self.basis))}
        return self._whole.tensors() | saving.prefixed("core.", core)

    def restore(self, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
        """Take up what `tensors` gave, and the stored `findings` and `updates`."""
        self._whole.restore(tensors)
        self.updates = checks.whole_number(description["updates"], "updates", 0)
        self.findings = config_from_json(Findings, description.get("findings", {}))
        size = self.settings.obs_dim
        if len(self.findings.reasons) not in (0, size):
            raise InputError("its findings are of another number of channels")
        if any(channel >= size for channel, _ in self.findings.cues):
            raise InputError("a cue is in a channel that it does not have")
        if core := saving.under("core.", tensors):
            self._basis = core["basis"].double().numpy()
            if self._basis.shape[1:] != (size,) or len(self._basis) >= size:
                raise InputError(f"its basis has shape {self._basis.shape}")
            self._core = self._new_core()
            self._core.restore(core)
        self._assemble()

    @property
    def _learners(self) -> list[Learner]:
        """Those in use, ending with the one behind the features."""
        return [self._whole] * self.findings.denoises + ([self._core] if self._core else [])

    @property
    def _reviews(self) -> bool:
        options = self.settings
        wanted = options.drop_distractors or options.recall_cues
        return wanted and options.variant != "paper" and options.obs_dim <= _MOST_CHANNELS

    @property
    def _whole_model(self) -> CorrectedModel:
        return _corrected(self._whole.model)

    def _require_fit(self) -> None:
        if not self.updates:
            raise InputError("Call fit once first, on some early episodes: it fixes the units.")

    def _fit(
        self, learners: list[Learner], episodes: Sequence[Episode], updates: int, progress: Progress
    ) -> None:
        for learner in learners:
            learner.fit(
                self._viewed(episodes) if learner is self._core else episodes, updates, progress
            )
        self.updates += updates

    def _review(self, episodes: Sequence[Episode], now: int) -> None:
        """Test afresh what matters, and rebuild `model` to suit. A new core is left untrained."""
        wait = int(np.clip(_GROWTH * now, _LEAST_WAIT, _LONGEST_WAIT))
        self.findings = replace(self.findings, due=now + wait)
        episodes = spread(episodes)
        if not self._reviews or not any(each.rewards.any() for each in episodes):
            return
        whole, unit = self._whole_model, mixing_unit(self._whole_model)
        screened = [
            each._replace(observations=whole.screened(each.observations)) for each in episodes
        ]
        series = Series.of(screened)
        if series.continues.sum() < _FEWEST_ROWS:
            return
        if self.settings.drop_distractors:
            faulty = any(np.isnan(each.observations).any() for each in screened)
            series = replace(series, observations=series.observations / unit)
            self._choose(series, episodes, faulty=faulty)
        if self.settings.recall_cues and "memory" in self.settings.features:
            # A cue is never given up: under a policy that has mastered it, rewards stop varying.
            kept = np.flatnonzero(np.square(self.basis).sum(0) > 0.99)
            found = find_cues(replace(series, observations=series.observations[:, kept]))
            cues = dict.fromkeys([*self.findings.cues, *((int(kept[c]), d) for c, d in found)])
            room = self.settings.memory_dim // _MEMORY_PER_CUE
            self.findings = replace(self.findings, cues=tuple(cues)[:room])
        self._assemble()

    def _choose(self, series: Series, episodes: Sequence[Episode], *, faulty: bool) -> None:
        whole, was_mixed, old_basis = self._whole_model, self.findings.mixed, self.basis
        noise = np.array(self.settings.noise_std or np.zeros(self.settings.obs_dim))
        if whole.sensors is not None:
            noise = np.array([channel.noise_std for channel in whole.sensors.channels])
        basis, reasons, mixed = select(series, noise / mixing_unit(whole), old_basis)
        everything = len(basis) == self.settings.obs_dim
        denoises = everything or self.settings.denoise_dropped or (mixed and faulty)
        self.findings = replace(self.findings, reasons=reasons, mixed=mixed, denoises=denoises)
        if mixed and was_mixed and len(basis) == len(old_basis):  # the same sources, more exactly
            self._basis = orthogonal_procrustes(basis.T, old_basis.T)[0].T @ basis
        elif everything:
            self._core = None
        elif not np.array_equal(basis, old_basis):
            teacher = _corrected(self.remembering)
            old = _inputs(teacher, self._viewed(episodes))
            self._basis = basis
            self._core = self._new_core()
            self._assemble()
            heir, sources = _corrected(self.remembering), self._viewed(episodes)
            heir.calibrate(sources)
            if self.updates:
                inherit(heir, _inputs(heir, sources), teacher, old)

    def _new_core(self) -> Learner:
        stated, whole = self.settings.noise_std, self._whole_model
        if stated is not None:
            unit = mixing_unit(whole) if self.findings.mixed else 1
            stated = tuple(np.linalg.norm(self._basis * stated / unit, axis=1).tolist())
        options = replace(self.settings, obs_dim=len(self._basis), noise_std=stated)
        with learning(), seeded_weights(options.seed):
            model = CorrectedModel(options).to(whole.ready.device)
        return Learner(model, self._whole.generator, self._checked_sources)

    def _assemble(self) -> None:
        self.model, self._focused, found = self._whole.model, None, self.findings
        with learning():
            if self._core is not None:
                self.model = self._focused = FocusedModel(
                    self._whole_model,
                    self._core.model,
                    self.basis,
                    mixed=found.mixed,
                    denoises=found.denoises,
                )
            if found.cues:
                self.model = RecallingModel(
                    self._whole_model, self.model, [Cue(*c) for c in found.cues]
                )
        self.state_shapes.add((sum(self.model.state_sizes),))

    def _checked(self, episodes: Sequence[Episode]) -> list[Episode]:
        return checked(episodes, self.settings.obs_dim, self.settings.action_dim)

    def _checked_sources(self, episodes: Sequence[Episode]) -> list[Episode]:
        return self._viewed(self._checked(episodes))

    def _sources(self, observations: Array) -> Array:
        assert self._focused is not None
        seen = torch.from_numpy(np.array(observations, np.float64)).to(self._focused.basis.device)
        return np.asarray(Projection(self._focused).sources(seen).cpu().numpy())

    def _viewed(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Checked episodes as the remembering model sees them."""
        if self._focused is None:
            return list(episodes)
        seen, whole = [each.observations for each in episodes], self._whole.model
        if self._focused.mixed:
            seen = [whole.screened(each) for each in seen]
            if self._focused.denoises and any(np.isnan(each).any() for each in seen):
                pairs = zip(seen, replay_episodes(whole, episodes), strict=True)
                seen = [np.where(np.isnan(rows), full.denoised, rows) for rows, full in pairs]
        return [
            e._replace(observations=self._sources(x)) for e, x in zip(episodes, seen, strict=True)
        ]


def spread(episodes: Sequence[Episode], most: int = _MOST_ROWS) -> list[Episode]:
    """About `most` rows at most, in stretches from all over the episodes, the last included."""
    stretches = [
        (episode, start)
        for episode in episodes
        for start in range(0, max(episode.steps, 1), _STRETCH)
    ]
    rows = sum(len(episode.observations) for episode in episodes)
    count = min(len(stretches), -(-len(stretches) * most // rows))
    chosen = (stretches[round(i)] for i in np.linspace(len(stretches) - 1, 0, count)[::-1])
    return [
        episode if episode.steps <= _STRETCH else episode.cut(start, start + _STRETCH)
        for episode, start in chosen
    ]


def _corrected(model: Model) -> CorrectedModel:
    assert isinstance(model, CorrectedModel), "The method as printed is never reviewed."
    return model


def _inputs(model: CorrectedModel, episodes: Sequence[Episode]) -> Array:
    """The standardised readings (N, ·) that the model's memory is given, 0 for faulty ones."""
    seen = np.concatenate([model.screened(each.observations) for each in episodes], dtype=float)
    standard = model.observation_units(torch.from_numpy(seen).to(model.ready.device))
    return np.asarray(standard.nan_to_num().cpu().numpy(), float)


@torch.no_grad()
def inherit(heir: CorrectedModel, new: Array, teacher: CorrectedModel, old: Array) -> None:
    """Start from the teacher's memory, so that a policy finds its features much as they were.

    Each of the teacher's inputs `old` (N, ·) is replaced by its regression on the `new` (N, ·).
    """
    weights, size = teacher.lstm.state_dict(), old.shape[1]
    inputs = weights["weight_ih_l0"]
    mapping = torch.from_numpy(ridge(new, old)[0]).to(inputs)
    weights["weight_ih_l0"] = torch.cat([inputs[:, :size] @ mapping.T, inputs[:, size:]], 1)
    heir.lstm.load_state_dict(weights)
    heir.reward_model.load_state_dict(teacher.reward_model.state_dict())
