"""Stretches of experience from one environment that resets itself, as a learner meets them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from worldlemma_spec.outcome import Array

__all__ = ["Flags", "Rollout", "endings", "flags", "rollouts"]

Flags = NDArray[np.bool_]


class Rollout(NamedTuple):
    """T steps, each array of shape (T,). Step t leaves an observation whose value is `values[t]`.

    `next_values[t]` is the value of the observation that step t led to. That is `values[t + 1]`,
    unless the episode ended at t: step t + 1 then starts from a reset.
    """

    rewards: Array
    values: Array
    next_values: Array
    terminated: Flags
    truncated: Flags

    @classmethod
    def of(cls, ends: str, numbers: Array | None = None) -> Rollout:
        """A rollout with these `flags`, from numbers (3, T), or from some with no coincidences."""
        if numbers is None:
            numbers = np.random.default_rng(len(ends)).uniform(-4, 4, (3, len(ends))).round(2)
        rewards, values, next_values = np.array(numbers, np.float64)
        terminated, truncated = flags(ends)
        going_on = np.flatnonzero(~(terminated | truncated)[:-1])
        values[going_on + 1] = next_values[going_on]
        return cls(rewards, values, next_values, terminated, truncated)


def flags(ends: str) -> tuple[Flags, Flags]:
    """`terminated` and `truncated`, from a letter for each step.

    At "." the episode goes on, at "x" it terminates, at "t" its time runs out, and at "b" both.
    """
    return np.array([end in "xb" for end in ends]), np.array([end in "tb" for end in ends])


def endings(kinds: str, *, max_steps: int = 8) -> st.SearchStrategy[str]:
    """Letters for `flags`. About half the steps end an episode, in one of the ways in `kinds`."""
    letters = st.sampled_from("." * max(1, len(kinds)) + kinds)
    return st.lists(letters, min_size=1, max_size=max_steps).map("".join)


def rollouts(kinds: str = "xtb", *, max_steps: int = 8) -> st.SearchStrategy[Rollout]:
    """Rollouts of small whole numbers, whose episodes end in the ways in `kinds` (see `flags`)."""
    number = st.integers(-4, 4)
    step = st.tuples(st.sampled_from("." * max(1, len(kinds)) + kinds), number, number, number)

    def joined(steps: list[tuple[str, int, int, int]]) -> Rollout:
        ends, *numbers = zip(*steps, strict=True)
        return Rollout.of("".join(ends), np.array(numbers))

    return st.lists(step, min_size=1, max_size=max_steps).map(joined)
