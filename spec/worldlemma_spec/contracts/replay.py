"""A replay's alignment across the ends of episodes

The function stores T steps, in order, in a new buffer with room for `capacity`, and returns what a
learner would be given: every transition, or enough samples to show them all, in any order. Each
must be a step that really happened.

Every number is a label. Observation 21 is the second of the second episode, and step t has action
t + 1 and reward 100 + t. `next_observations[t]` is where step t led, even where the episode ended
there. The `terminated` that comes back is the flag that stops bootstrapping.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract, Fields
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.rollouts import Flags, endings, flags
from worldlemma_spec.subject import Subject

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminated")


def _rows(fields: Fields) -> set[tuple[float, ...]]:
    return set(zip(*(fields[name].tolist() for name in FIELDS), strict=True))


contract = Contract(
    "replay",
    "replay(observations, actions, rewards, next_observations, terminated, truncated, capacity=)"
    " -> the first five again, of shape (N,), for arrays of shape (T,)",
    alike=lambda yours, other: _rows(yours) == _rows(other),
)


class Steps(NamedTuple):
    """The function's six arrays."""

    observations: Array
    actions: Array
    rewards: Array
    next_observations: Array
    terminated: Flags
    truncated: Flags

    @classmethod
    def of(cls, ends: str) -> Steps:
        """Steps with these `flags`. An episode has at most nine."""
        observations = [10.0]
        for end in ends[:-1]:
            observations.append(
                observations[-1] + (1 if end == "." else 10 - observations[-1] % 10)
            )
        seen, t = np.array(observations), np.arange(len(ends), dtype=np.float64)
        return cls(seen, t + 1, t + 100, seen + 1, *flags(ends))

    def newest(self, count: int) -> dict[str, Array]:
        """The reference: the last `count` transitions."""
        return {name: getattr(self, name)[-count:] for name in FIELDS}


def _none_of(quantity: str, observations: Array) -> Outcome:
    listed = ", ".join(f"{observation:g}" for observation in observations)
    outcome = Outcome(lhs=len(observations), relation="==", rhs=0, tol=0, note=f"from {listed}")
    return outcome.about(f"the number of {quantity}")


def _judge(replay: Subject, steps: Steps, capacity: int, needed: int) -> Iterator[Outcome]:
    answer = replay(*steps, capacity=capacity)
    starts = answer.field("observations").array((None,))
    yours = {name: answer.field(name).array(starts.shape) for name in FIELDS}
    yield _none_of("transitions that never happened", np.setdiff1d(starts, steps.observations))
    for row in sorted(_rows(yours)):
        t = steps.observations.tolist().index(row[0])
        for name, value in zip(FIELDS[1:], row[1:], strict=True):
            outcome = Outcome(lhs=value, relation="==", rhs=getattr(steps, name)[t], tol=0, rtol=0)
            yield outcome.about(f"{name}, in the transition from observation {row[0]:g}")
    yield _none_of("steps never returned", np.setdiff1d(steps.observations[-needed:], starts))
    yield _none_of("steps kept too long", np.setdiff1d(starts, steps.observations[-capacity:]))


def _cases(kinds: str, example: str) -> dict[str, Any]:
    steps = endings(kinds).map(Steps.of)
    return {"steps": steps, "pinned": [{"steps": Steps.of(example)}], "effort": 0.5}


def _with_room(replay: Subject, steps: Steps) -> Iterator[Outcome]:
    return _judge(replay, steps, capacity=32, needed=len(steps.rewards))


@contract.clause(**_cases("", "....."))
def within_an_episode(replay: Subject, steps: Steps) -> Iterator[Outcome]:
    """An observation comes back with the action taken at it, and what that action led to."""
    return _with_room(replay, steps)


@contract.clause(**_cases("x", "..x...xx.."))
def across_terminations(replay: Subject, steps: Steps) -> Iterator[Outcome]:
    """An episode's last step comes back flagged, with its own last observation and no reset."""
    return _with_room(replay, steps)


@contract.clause(**_cases("t", "..t...tt.."))
def across_truncations(replay: Subject, steps: Steps) -> Iterator[Outcome]:
    """A step at a time limit is not flagged, and leads to its own last observation."""
    return _with_room(replay, steps)


@contract.clause(**_cases("xtb", ".x.t.b..tx."))
def any_endings(replay: Subject, steps: Steps) -> Iterator[Outcome]:
    """Both kinds of end may follow each other. If they share a step, it is flagged."""
    return _with_room(replay, steps)


@contract.clause(
    steps=endings("x", max_steps=9).map(Steps.of),
    capacity=st.integers(4, 6),
    pinned=[{"steps": Steps.of("...x.....x....."), "capacity": size} for size in (4, 6)],
    effort=0.5,
)
def when_full(replay: Subject, steps: Steps, capacity: int) -> Iterator[Outcome]:
    """The oldest steps go, and nothing joins the newest to the oldest.

    A buffer may spend a row on each episode's last observation, so only the newest half of
    `capacity` steps must come back.
    """
    return _judge(replay, steps, capacity, needed=capacity // 2)


def _stores(name: str) -> Callable[[Callable[[Steps], dict[str, Any]]], None]:
    """Decorator: a mistake that replaces some of the arrays."""

    def decorate(changes: Callable[[Steps], dict[str, Any]]) -> None:
        def wrong(*arrays: Any, capacity: int) -> dict[str, Array]:
            return Steps(*arrays)._replace(**changes(Steps(*arrays))).newest(capacity)

        wrong.__doc__ = changes.__doc__
        contract.mistake(name)(wrong)

    return decorate


def _from_the_step_before(values: Any) -> Any:
    return np.append(values[:1] * 0, values[:-1])


@_stores("treats truncation as termination")
def _one_done_flag(steps: Steps) -> dict[str, Any]:
    """Store the two flags apart, and stop bootstrapping at `terminated` alone."""
    return {"terminated": steps.terminated | steps.truncated}


@_stores("lets truncation override termination")
def _time_limit_wins(steps: Steps) -> dict[str, Any]:
    """An episode can terminate on its last allowed step. Then nothing follows it."""
    return {"terminated": steps.terminated & ~steps.truncated}


@_stores("takes the reset for the next observation")
def _joins_episodes(steps: Steps) -> dict[str, Any]:
    """The next row belongs to another episode. Store each episode's last observation too."""
    return {"next_observations": np.append(steps.observations[1:], steps.next_observations[-1])}


@_stores("pairs each observation with the action that led to it")
def _earlier_action(steps: Steps) -> dict[str, Any]:
    """If rows hold what arrived with an observation, the action taken at it is in the next row."""
    return {"actions": _from_the_step_before(steps.actions)}


@_stores("pairs each action with the reward before it")
def _earlier_reward(steps: Steps) -> dict[str, Any]:
    """If rows hold what arrived with an observation, an action's reward is in the next row."""
    return {"rewards": _from_the_step_before(steps.rewards)}


@_stores("flags termination one step late")
def _late_flag(steps: Steps) -> dict[str, Any]:
    """The flag belongs to the step that ended the episode, and not to the first of the next."""
    return {"terminated": _from_the_step_before(steps.terminated)}


@contract.mistake("drops the last step of each episode")
def _no_last_steps(*arrays: Any, capacity: int) -> dict[str, Array]:
    """Those steps carry the terminations, and often the only reward."""
    steps = Steps(*arrays)
    going_on = ~(steps.terminated | steps.truncated)
    return Steps._make(array[going_on] for array in steps).newest(capacity)


@contract.mistake("makes a transition of the reset")
def _steps_over_the_reset(*arrays: Any, capacity: int) -> dict[str, Array]:
    """No step is taken from an episode's last observation. Skip the rows that start an episode."""
    steps = Steps(*arrays)
    ends = np.flatnonzero((steps.terminated | steps.truncated)[:-1])
    resets = {"observations": steps.next_observations[ends]}
    resets["next_observations"] = steps.observations[ends + 1]
    kept = steps.newest(capacity)
    return {name: np.append(kept[name], resets.get(name, 0 * ends)) for name in FIELDS}


@contract.mistake("joins the newest step to the oldest")
def _wraps(*arrays: Any, capacity: int) -> dict[str, Array]:
    """In a full ring, the row after the newest is the oldest. Never sample across that seam."""
    kept = Steps(*arrays).newest(capacity)
    if len(arrays[0]) >= capacity:
        kept["next_observations"] = np.append(
            kept["next_observations"][:-1], kept["observations"][0]
        )
    return kept
