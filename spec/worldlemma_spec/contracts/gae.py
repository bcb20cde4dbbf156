"""Generalised advantage estimation

The advantage of step t adds up the errors δ of the steps that remain in its episode (Schulman et
al., "High-Dimensional Continuous Control Using Generalized Advantage Estimation").

    δ_t = r_t + γ (1 − terminated_t) v′_t − v_t
    A_t = δ_t + γ λ (1 − terminated_t) (1 − truncated_t) A_{t+1},    A_T = 0

v′_t is `next_values[t]`, the value of the observation that step t led to, even where the episode
ended there. The reference takes another route: A_t is the λ-return less v_t.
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
    "gae",
    "gae(rewards, values, next_values, terminated, truncated, gamma=, lam=)"
    " -> (T,) advantages, for arrays of shape (T,)",
)


def advantages(run: Rollout, *, gamma: float, lam: float, ends: Flags | None = None) -> Array:
    """The reference."""
    return _returns.lambda_return(run, gamma, lam, ends) - run.values


def _judge(gae: Subject, rollout: Rollout, **options: float) -> Outcome:
    yours = gae(*rollout, **options).array(rollout.rewards.shape)
    return _returns.agrees("the advantage", yours, advantages(rollout, ends=None, **options))


def _summed(run: Rollout, *, gamma: float, decay: float, ends: Flags | None = None) -> Array:
    """The recursion, with any decay and any ends."""
    ends = run.terminated | run.truncated if ends is None else ends
    sums = run.rewards + gamma * ~run.terminated * run.next_values - run.values
    for t in reversed(range(len(sums) - 1)):
        sums[t] += decay * (not ends[t]) * sums[t + 1]
    return sums


def _by_recursion(run: Rollout, *, gamma: float, lam: float, ends: Flags | None = None) -> Array:
    """Right, and equal to `advantages`. Given wrong ends, it errs as real code does."""
    return _summed(run, gamma=gamma, decay=gamma * lam, ends=ends)


_returns.add_clauses(
    contract,
    _judge,
    {"gamma": 0.9, "lam": 0.8},
    Rollout._make,
    gamma=_returns.GAMMAS,
    lam=_returns.LAMBDAS,
)
_returns.add_mistakes(contract, _by_recursion, Rollout)


@contract.mistake("bootstraps from the next episode's first value")
def _uses_the_reset(*arrays: Any, **options: Any) -> Array:
    """After a time limit, values[t + 1] belongs to the reset. Use next_values[t]."""
    run = Rollout(*arrays)
    following = np.append(run.values[1:], run.next_values[-1])
    return _by_recursion(run._replace(next_values=following), **options)


@contract.mistake("runs on through a time limit into the next episode")
def _never_sees_the_limit(*arrays: Any, **options: Any) -> Array:
    """At a truncation, bootstrap from next_values[t] and stop the sum."""
    *rest, truncated = arrays
    return _uses_the_reset(*rest, truncated & False, **options)


@contract.mistake("returns the λ-returns")
def _adds_the_values(*arrays: Any, **options: Any) -> Array:
    """Subtract the values to get advantages."""
    run = Rollout(*arrays)
    return _by_recursion(run, **options) + run.values


@contract.mistake("decays by λ in place of γλ")
def _no_gamma(*arrays: Any, gamma: float, lam: float) -> Array:
    """Later errors are discounted as well as mixed."""
    return _summed(Rollout(*arrays), gamma=gamma, decay=lam)


@contract.mistake("decays by γ in place of γλ")
def _no_lambda(*arrays: Any, gamma: float, lam: float) -> Array:
    """That is λ = 1, whatever is asked for."""
    return _summed(Rollout(*arrays), gamma=gamma, decay=gamma)


@contract.mistake("returns the one-step errors")
def _no_sum(*arrays: Any, gamma: float, lam: float) -> Array:
    """Add the later errors, running backwards from the last step."""
    return _summed(Rollout(*arrays), gamma=gamma, decay=0)


@contract.mistake("standardises the advantages")
def _standardised(*arrays: Any, **options: Any) -> Any:
    """That is a later step, and the critic's targets need the raw ones. Check those."""
    raw = _by_recursion(Rollout(*arrays), **options)
    for ddof in range(min(2, len(raw))):
        yield (raw - raw.mean()) / (raw.std(ddof=ddof) + 1e-8)
