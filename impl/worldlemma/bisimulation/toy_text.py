"""Reading the transition table of a Gymnasium toy-text environment.

The table marks transitions as terminal, and goes on to list moves and rewards for the states
that they enter: CliffWalking's goal still charges for every step. Taken at face value, it
describes a task that never ends.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.bisimulation.checks import Floats


class _Outcome(NamedTuple):
    state: int
    action: int
    probability: float
    next_state: int
    reward: float
    terminated: bool


def read_table(env: Any) -> tuple[Floats, Floats, Floats]:
    """Transitions (S, A, S), reward probabilities (S, A, K) and reward values (K,).

    A state that episodes enter only as they end becomes absorbing, with zero reward. If an
    episode can end in a state that another carries on from, one absorbing state is appended
    for those endings. A time limit is not part of the table, and is ignored.
    """
    table, states, actions = _outcomes(env.unwrapped)
    ongoing = _states_acted_in(table, getattr(env.unwrapped, "initial_state_distrib", None))
    lively = {o.state for o in table if o.next_state != o.state or o.reward != 0}
    endings = {o.next_state for o in table if o.terminated}
    shared = endings & ongoing & lively
    absorbing = (endings - shared) | ({states} if shared else set())

    table = [
        o._replace(next_state=states) if o.terminated and o.next_state in shared else o
        for o in table
        if o.state not in absorbing
    ]
    table += [_Outcome(s, a, 1.0, s, 0.0, True) for s in absorbing for a in range(actions)]
    size = states + bool(shared)
    values, which = np.unique([o.reward for o in table], return_inverse=True)
    transitions, laws = np.zeros((size, actions, size)), np.zeros((size, actions, len(values)))
    for o, value in zip(table, which, strict=True):
        transitions[o.state, o.action, o.next_state] += o.probability
        laws[o.state, o.action, value] += o.probability
    return transitions, laws, values


def _outcomes(env: Any) -> tuple[list[_Outcome], int, int]:
    """Every outcome that can occur, and the numbers of states and actions."""
    name = type(env).__name__
    if getattr(env, "fickle_passenger", False):
        raise InputError(
            f"{name}'s table leaves out the passenger's change of mind. "
            "Make it with fickle_passenger=False."
        )
    try:
        states, actions = int(env.observation_space.n), int(env.action_space.n)
        table = [
            _Outcome(s, a, float(probability), int(next_state), float(reward), bool(terminated))
            for s in range(states)
            for a in range(actions)
            for probability, next_state, reward, terminated in env.P[s][a]
            if probability != 0
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} has no table P[state][action] of (probability, next state, reward, "
            "terminated). Use an environment such as FrozenLake or Taxi, or pass arrays."
        ) from error
    for o in table:
        if not 0 <= o.next_state < states:
            raise InputError(
                f"{name}.P[{o.state}][{o.action}] leads to state {o.next_state}. "
                f"States run from 0 to {states - 1}."
            )
    return table, states, actions


def _states_acted_in(table: list[_Outcome], start_law: Any) -> set[int]:
    """The states that some episode acts in. Without a start law it may start anywhere."""
    onward: dict[int, set[int]] = {o.state: set() for o in table}
    if start_law is None:
        return set(onward)
    for o in table:
        if not o.terminated:
            onward[o.state].add(o.next_state)
    found: set[int] = set()
    frontier = set(np.flatnonzero(start_law).tolist())
    while frontier:
        found |= frontier
        frontier = {t for s in frontier for t in onward.get(s, ())} - found
    return found
