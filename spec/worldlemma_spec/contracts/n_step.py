"""n-step targets

The target of step t is n discounted rewards and then a value, with m steps in place of n where
the episode or the rollout ends sooner.

    G_t = Σ_{k<m} γ^k r_{t+k} + γ^m (1 − terminated_{t+m−1}) v′_{t+m−1}

v′_t is `next_values[t]`, the value of the observation that step t led to. Every step gets a
target, the last ones too.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract
from worldlemma_spec.contracts import _returns
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.rollouts import Flags, Rollout
from worldlemma_spec.subject import Subject

contract = Contract(
    "n_step",
    "targets(rewards, next_values, terminated, truncated, gamma=, n=)"
    " -> (T,) n-step targets, for arrays of shape (T,)",
)


def targets(run: Rollout, *, gamma: float, n: int, ends: Flags | None = None) -> Array:
    """The reference."""
    steps = range(len(run.rewards))
    return np.array([_returns.n_step_return(run, t, n, gamma, ends) for t in steps])


def _judge(function: Subject, rollout: _returns.Arrivals, gamma: float, n: int) -> Outcome:
    expected = targets(_returns.without_values(*rollout), gamma=gamma, n=n)
    yours = function(*rollout, gamma=gamma, n=n).array(expected.shape)
    return _returns.agrees("the target", yours, expected)


_returns.add_clauses(
    contract, _judge, {"gamma": 0.9, "n": 3}, gamma=_returns.GAMMAS, n=st.integers(1, 5)
)
_returns.add_mistakes(contract, targets, _returns.without_values)


def _discounting_the_value_by(factor: float, run: Rollout, gamma: float, n: int) -> Array:
    rewards = targets(run._replace(next_values=0 * run.rewards), gamma=gamma, n=n)
    return rewards + factor * targets(run._replace(rewards=0 * run.rewards), gamma=1, n=n)


@contract.mistake("discounts the value by γⁿ even when fewer steps were taken")
def _always_n(*arrays: Any, gamma: float, n: int) -> Array:
    """Where the sum stops after m < n steps, the value is discounted by γᵐ."""
    return _discounting_the_value_by(gamma**n, _returns.without_values(*arrays), gamma, n)


@contract.mistake("discounts the value by γ in place of γⁿ")
def _once(*arrays: Any, gamma: float, n: int) -> Array:
    """The value lies n steps ahead."""
    return _discounting_the_value_by(gamma, _returns.without_values(*arrays), gamma, n)


@contract.mistake("sums n + 1 rewards")
def _one_more(*arrays: Any, gamma: float, n: int) -> Array:
    """n = 1 is the ordinary one-step target."""
    return targets(_returns.without_values(*arrays), gamma=gamma, n=n + 1)


@contract.mistake("sums n − 1 rewards")
def _one_fewer(*arrays: Any, gamma: float, n: int) -> Array:
    """Steps t to t + n − 1 all count."""
    return targets(_returns.without_values(*arrays), gamma=gamma, n=n - 1)


@contract.mistake("does not discount the rewards")
def _plain_sum(*arrays: Any, gamma: float, n: int) -> Array:
    """The reward k steps ahead is weighed by γᵏ."""
    run = _returns.without_values(*arrays)
    rewards = targets(run._replace(next_values=0 * run.rewards), gamma=1, n=n)
    return rewards + targets(run._replace(rewards=0 * run.rewards), gamma=gamma, n=n)


@contract.mistake("masks the value by the first step's flag")
def _own_flag(*arrays: Any, gamma: float, n: int) -> Array:
    """The value is that of the last step summed, so that step's `terminated` decides."""
    run = _returns.without_values(*arrays)
    ends, alive = run.terminated | run.truncated, run._replace(terminated=run.terminated & False)
    return np.where(run.terminated, run.rewards, targets(alive, gamma=gamma, n=n, ends=ends))
