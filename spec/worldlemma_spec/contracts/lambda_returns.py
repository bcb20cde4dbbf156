"""λ-returns

The critic's target in TD(λ) and in Dreamer: the mean of all n-step returns, with weights that
fall by λ (Sutton and Barto, "Reinforcement Learning: An Introduction", chapter 12).

    G_t = r_t + γ (1 − terminated_t) ((1 − λ_t) v′_t + λ_t G_{t+1})

λ_t is λ, but 0 where the episode or the rollout ends at step t. v′_t is `next_values[t]`, the
value of the observation that step t led to. Dreamer files rewards and flags under the state that
they arrive with, one row later than here.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from worldlemma_spec.contract import Contract
from worldlemma_spec.contracts import _returns
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.rollouts import Flags, Rollout
from worldlemma_spec.subject import Subject

contract = Contract(
    "lambda_returns",
    "returns(rewards, next_values, terminated, truncated, gamma=, lam=)"
    " -> (T,) λ-returns, for arrays of shape (T,)",
)


def _judge(returns: Subject, rollout: _returns.Arrivals, gamma: float, lam: float) -> Outcome:
    yours = returns(*rollout, gamma=gamma, lam=lam)
    expected = _returns.lambda_return(_returns.without_values(*rollout), gamma, lam)
    return _returns.agrees("the return", yours.array(expected.shape), expected)


def _by_recursion(
    run: Rollout, *, gamma: float, lam: float, ends: Flags | None = None, start: float | None = None
) -> Array:
    """Right, unless given wrong ends, or a `start` to use for the G after the last step."""
    ends = run.terminated | run.truncated if ends is None else ends
    returns = [run.next_values[-1] if start is None else start]
    for t in reversed(range(len(ends))):
        mix = 0 if ends[t] else lam
        future = (1 - mix) * run.next_values[t] + mix * returns[-1]
        returns.append(run.rewards[t] + gamma * (not run.terminated[t]) * future)
    return np.array(returns[:0:-1])


_returns.add_clauses(
    contract, _judge, {"gamma": 0.9, "lam": 0.8}, gamma=_returns.GAMMAS, lam=_returns.LAMBDAS
)
_returns.add_mistakes(contract, _by_recursion, _returns.without_values)


@contract.mistake("swaps λ and 1 − λ")
def _swapped(*arrays: Any, gamma: float, lam: float) -> Array:
    """λ weighs the later return, and 1 − λ the value."""
    return _by_recursion(_returns.without_values(*arrays), gamma=gamma, lam=1 - lam)


@contract.mistake("starts the recursion from zero")
def _from_zero(*arrays: Any, gamma: float, lam: float) -> Array:
    """Start it from the last next value, which stands for all that follows."""
    return _by_recursion(_returns.without_values(*arrays), gamma=gamma, lam=lam, start=0)


@contract.mistake("takes each value from one step too late")
def _later_values(*arrays: Any, gamma: float, lam: float) -> Array:
    """next_values[t] already follows step t. Do not shift it again."""
    run = _returns.without_values(*arrays)
    shifted = np.append(run.next_values[1:], run.next_values[-1])
    return _by_recursion(run._replace(next_values=shifted), gamma=gamma, lam=lam)
