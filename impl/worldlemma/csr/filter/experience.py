"""The raw experience from which a filter learns online, and who may add to it."""

from __future__ import annotations

import multiprocessing
import os
import traceback
import warnings
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.csr.episodes import Episode, parts

_STEPS_SAVED = 10_000
_WORKERS = ("gymnasium.vector.async_vector_env", "stable_baselines3.common.vec_env.subproc_vec_env")
_ONE_FILTER = (
    "Keep one filter in the main process, around the whole vector environment: "
    "VectorCausalStateWrapper, or worldlemma.sb3.VecCausalState."
)


class FilterWarning(UserWarning):
    """A filter is being used in a way that is probably not meant."""


class Experience:
    """One replay for all the wrappers that teach a filter. Its recent part is saved with it.

    Attributes:
        online: Whether a wrapper has taken the filter on.
        reloaded: Whether it comes from a file that was saved while that was so.
        unseen: How many of the latest steps the filter has yet to learn from.
    """

    def __init__(self) -> None:
        self.episodes: deque[Episode] = deque()
        self.online = self.reloaded = False
        self.steps = self.unseen = 0
        self._process = os.getpid()

    def add(self, episode: Episode) -> None:
        self.episodes.append(episode)
        self.steps += episode.steps
        self.unseen += episode.steps

    def trim(self, capacity: int) -> None:
        """Forget the oldest episodes, down to `capacity` steps."""
        while self.steps > capacity:
            self.steps -= self.episodes.popleft().steps

    def check_use(self, *, learn: bool, fitted: bool) -> None:
        """Speak up if a wrapper's features are about to differ from those that its user expects."""
        copied = os.getpid() != self._process and multiprocessing.parent_process() is not None
        if learn and _in_a_worker():
            raise InputError(
                "This environment runs in a worker process, where its filter would learn apart "
                f"from the other workers' and from yours. {_ONE_FILTER} To use a trained filter in "
                "each worker, pass learn=False."
            )
        if copied and (learn or (self.online and not self.reloaded)):
            problem = (
                "This filter is a copy of one in another process, and what either learns does "
                f"not reach the other. Save it in the process that trains it. {_ONE_FILTER}"
            )
        elif not (learn or fitted or (self.online and not self.reloaded)):
            problem = (
                "This filter is frozen, but has learned nothing: its features are the raw readings "
                "and a random memory. Fit it first, load a trained one, or let it learn."
            )
        else:
            return
        warnings.warn(problem, FilterWarning, stacklevel=4)

    def tensors(self) -> dict[str, Tensor]:
        """The latest episodes, end to end. Nothing for a filter that never learned online."""
        if not self.online:
            return {}
        lengths = np.array([episode.steps for episode in self.episodes], np.int64)
        kept = np.count_nonzero(np.cumsum(lengths[::-1]) - lengths[::-1] < _STEPS_SAVED)
        stored = {"lengths": lengths[len(lengths) - kept :], "unseen": np.array(self.unseen)}
        if kept:
            columns = map(np.concatenate, parts(list(self.episodes)[-kept:]))
            stored |= dict(zip(Episode._fields, columns, strict=False))
        return {name: torch.from_numpy(values) for name, values in stored.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Take up what `tensors` gave."""
        if not tensors:
            return
        self.online = self.reloaded = True
        if len(lengths := tensors["lengths"].tolist()):
            sizes = [length + 1 for length in lengths], lengths, lengths
            columns = (
                tensors[name].split(n) for name, n in zip(Episode._fields, sizes, strict=False)
            )
            for observations, actions, rewards in zip(*columns, strict=True):
                self.add(Episode(observations.numpy(), actions.numpy(), rewards.numpy()))
        self.unseen = min(int(tensors["unseen"]), self.steps)


def _in_a_worker() -> bool:
    """Whether this is a vector environment's worker. A process that runs a whole agent is not."""
    return multiprocessing.parent_process() is not None and any(
        frame.f_globals.get("__name__") in _WORKERS and frame.f_code.co_name.endswith("_worker")
        for frame, _ in traceback.walk_stack(None)
    )
