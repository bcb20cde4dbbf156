"""Training a filter's model: offline on a data set, or a few updates at a time on a replay."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress
from worldlemma.csr import checks, saving
from worldlemma.csr.episodes import (
    Episode,
    Windows,
    action_vectors,
    pieces,
    sample_stretches,
    stack,
)
from worldlemma.csr.filter.model import Batch, Model
from worldlemma.csr.linear.statespace import HORIZON
from worldlemma.csr.training import Descent, annealed, learning

_WINDOWS = 16
_WINDOW_LENGTH = 40
_MAX_HELD_OUT = 100  # stretches


class Learner:
    """Owns everything that training changes besides the weights.

    `view` checks some episodes of a replay, and gives them as the calibrated `model` takes them.
    """

    def __init__(
        self,
        model: Model,
        generator: torch.Generator,
        view: Callable[[Sequence[Episode]], list[Episode]],
    ) -> None:
        self.model, self.generator, self.descent = model, generator, Descent(model)
        self.settings, self._view = model.settings, view

    def fit(self, episodes: Sequence[Episode], updates: int, progress: Progress) -> None:
        """Train on nine tenths of the checked episodes, and weigh the two paths on the rest."""
        steps = sum(len(episode.observations) for episode in episodes)
        stretches = pieces(
            self._screened(episodes), int(np.clip(steps // 20, _WINDOW_LENGTH, HORIZON))
        )
        stretches = [stretches[i] for i in self._numpy_generator().permutation(len(stretches))]
        count = min(len(stretches) // 10, _MAX_HELD_OUT)
        if self.settings.has_guard:  # on a short log the network is surest where it has overfitted
            count = max(count, min(2, len(stretches) // 3))
        held_out, seen = stretches[:count] or stretches, stretches[count:]

        progress("Fitting the linear path", 0, updates)
        self.model.identify(seen)
        for update, windows in enumerate(self._batches(seen, updates)):
            rate = self.settings.rate
            if self.settings.variant != "paper":
                rate = annealed(rate, update, updates)
            self._descend(self._batch(stack(windows)), rate)
            progress("Training the filter", update + 1, updates)
        self.model.reweigh(self._batch(stack(held_out)), forget=True)

    def learn(
        self, episodes: Sequence[Episode], updates: int, fresh: int
    ) -> tuple[dict[str, float], list[Episode]]:
        """Train on a replay, checking only what is drawn. Returns mean losses and a sample."""
        if fresh:
            unseen = pieces(self._view(episodes[-fresh:]), HORIZON)[-_MAX_HELD_OUT:]
            self.model.reweigh(self._batch(stack(unseen)), forget=False)
        history: dict[str, list[float]] = {}
        for drawn in self._batches(episodes, updates):
            for name, value in self.update(stack(self._view(drawn))).items():
                history.setdefault(name, []).append(value)
        return {name: float(np.mean(values)) for name, values in history.items()}, drawn

    def update(self, windows: Windows) -> dict[str, float]:
        """One step at the full learning rate."""
        if not isinstance(windows, Windows):
            raise InputError(f"Got a {type(windows).__name__}. Pass what sample_windows returns.")
        batch = self._batch(windows, screen=True)
        return self._descend(batch, self.settings.rate)

    def sample(self, episodes: Sequence[Episode]) -> list[Episode]:
        """One batch's worth of stretches."""
        return self._batches(episodes, 1)[0]

    def tensors(self) -> dict[str, Tensor]:
        """The weights, the optimiser's moments and the generator's state."""
        return {
            **saving.prefixed("model.", self.model.state_dict()),
            **saving.prefixed("optimiser.", self.descent.moments()),
            "generator": self.generator.get_state(),
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Take up what `tensors` gave."""
        saving.restore(self.model, saving.under("model.", tensors))
        self.descent.restore(saving.under("optimiser.", tensors))
        self.generator.set_state(tensors["generator"].clone())

    def _screened(self, episodes: Sequence[Episode]) -> list[Episode]:
        return [
            each._replace(observations=self.model.screened(each.observations)) for each in episodes
        ]

    def _numpy_generator(self) -> np.random.Generator:
        return np.random.default_rng(int(torch.randint(2**62, (), generator=self.generator)))

    def _batches(self, episodes: Sequence[Episode], count: int) -> list[list[Episode]]:
        """`count` batches, drawn together so that the replay is gone through once."""
        total = count * _WINDOWS
        drawn = sample_stretches(episodes, total, _WINDOW_LENGTH, self._numpy_generator())
        return [drawn[first : first + _WINDOWS] for first in range(0, total, _WINDOWS)]

    def _batch(self, windows: Windows, *, screen: bool = False) -> Batch:
        values = [
            checks.real_array(windows.observations, "observations"),
            action_vectors(windows.actions, 2, self.settings.action_dim),
            checks.finite_array(windows.rewards, "rewards"),
        ]
        masks = [np.array(mask, bool) for mask in (windows.observed, windows.acted)]
        shapes = [part.shape for part in (*values, *masks)]
        steps = shapes[3]
        needed = [(*steps, self.settings.obs_dim), (*steps, self.settings.action_dim), *[steps] * 3]
        if shapes != needed or not masks[0].any():
            raise InputError(f"The windows have shapes {shapes}. They need {needed}, and a step.")
        device = next(self.model.parameters()).device
        gaps = self.model.gaps(windows.elapsed)
        gaps[:, 0] = 1
        arrays = [*(np.array(part, np.float64) for part in values), *masks, gaps]
        if screen:
            for rows, observed in zip(arrays[0], masks[0], strict=True):
                rows[observed] = self.model.screened(rows[observed])
        with learning():
            return Batch(*(torch.from_numpy(array).to(device) for array in arrays))

    def _descend(self, batch: Batch, learning_rate: float) -> dict[str, float]:
        with learning():
            terms = self.model.losses(batch, self.generator)
            if terms:
                total = torch.stack([term.float() for term in terms.values()]).sum()
                self.descent.step(total, learning_rate)
        return {name: term.item() for name, term in terms.items()}
