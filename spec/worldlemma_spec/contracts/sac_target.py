"""The target of SAC's critics

The reward, and then the lower of two critics' values at the next state, with a bonus for entropy
(Haarnoja et al., "Soft Actor-Critic Algorithms and Applications").

    y = r + γ (1 − terminated) (min(Q₁, Q₂) − α log π)

`next_q` holds Q₁ and Q₂, the two target critics at the next observation and an action drawn
there, and `next_log_probs` that action's log π. The rows are separate transitions, and a time
limit changes nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract
from worldlemma_spec.contracts._returns import GAMMAS, agrees
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.rollouts import Flags, flags
from worldlemma_spec.subject import Subject

contract = Contract(
    "sac_target",
    "target(rewards, next_q, next_log_probs, terminated, truncated, gamma=, alpha=)"
    " -> (B,) targets, for next_q of shape (2, B) and the rest of shape (B,)",
)


class Batch(NamedTuple):
    """The function's five arrays."""

    rewards: Array
    next_q: Array
    next_log_probs: Array
    terminated: Flags
    truncated: Flags


def target(batch: Batch, *, gamma: float, alpha: float) -> Array:
    """The reference, a row at a time."""
    rows = zip(batch.rewards, batch.next_q.T, batch.next_log_probs, batch.terminated, strict=True)
    return np.array(
        [r if ended else r + gamma * (min(q) - alpha * log_pi) for r, q, log_pi, ended in rows]
    )


def _batch(ends: Any, *numbers: Any) -> Batch:
    rewards, first, second, log_probs = np.array(numbers, np.float64)
    return Batch(rewards, np.stack([first, second]), log_probs, *flags("".join(ends)))


def _cases(kinds: str, example: str) -> dict[str, Any]:
    row = st.tuples(st.sampled_from("." + kinds), *[st.integers(-4, 4)] * 4)
    numbers = np.random.default_rng(1).uniform(-4, 4, (4, len(example))).round(2)
    return {
        "batch": st.lists(row, min_size=1, max_size=4).map(
            lambda rows: _batch(*zip(*rows, strict=True))
        ),
        "gamma": GAMMAS,
        "alpha": st.sampled_from([0.5, 0.0, 1.0, 0.05]),
        "pinned": [{"batch": _batch(example, *numbers), "gamma": 0.9, "alpha": 0.3}],
        "effort": 0.5,
    }


def _judge(function: Subject, batch: Batch, gamma: float, alpha: float) -> Outcome:
    yours = function(*batch, gamma=gamma, alpha=alpha).array(batch.rewards.shape)
    return agrees("the target", yours, target(batch, gamma=gamma, alpha=alpha))


@contract.clause(**_cases("", "......"))
def soft_value(function: Subject, **case: Any) -> Outcome:
    """The next value is the lower critic's, less α log π, and all of it is discounted."""
    return _judge(function, **case)


@contract.clause(**_cases("x", "x..x.x"))
def stops_at_termination(function: Subject, **case: Any) -> Outcome:
    """Each transition that terminated gets its reward alone, with no value and no entropy."""
    return _judge(function, **case)


@contract.clause(**_cases("tb", ".t.bt."))
def bootstraps_at_truncation(function: Subject, **case: Any) -> Outcome:
    """A time limit changes nothing. If the same step also terminated, termination wins."""
    return _judge(function, **case)


@contract.mistake("ignores termination")
def _no_mask(*arrays: Any, **options: float) -> Array:
    """Multiply the whole soft value by 1 − terminated."""
    batch = Batch(*arrays)
    return target(batch._replace(terminated=batch.terminated & False), **options)


@contract.mistake("treats truncation as termination")
def _one_done_flag(*arrays: Any, **options: float) -> Array:
    """The future still had value when time ran out. Mask by `terminated` alone."""
    batch = Batch(*arrays)
    return target(batch._replace(terminated=batch.terminated | batch.truncated), **options)


@contract.mistake("lets truncation override termination")
def _time_limit_wins(*arrays: Any, **options: float) -> Array:
    """An episode can terminate on its last allowed step. Then nothing follows it."""
    batch = Batch(*arrays)
    return target(batch._replace(terminated=batch.terminated & ~batch.truncated), **options)


@contract.mistake("uses one termination flag for the whole batch")
def _shared_flag(*arrays: Any, **options: float) -> Any:
    """Each row has its own. Look for an index, or a broadcast of (B, 1) against (B,)."""
    batch = Batch(*arrays)
    flag = batch.terminated
    for shared in (flag[0], flag[-1], flag.any()):
        yield target(batch._replace(terminated=np.full_like(flag, shared)), **options)


@contract.mistake("keeps the entropy bonus after termination")
def _bonus_unmasked(*arrays: Any, gamma: float, alpha: float) -> Array:
    """No action follows a termination. Put α log π inside the mask."""
    batch = Batch(*arrays)
    return target(batch, gamma=gamma, alpha=0) - gamma * alpha * batch.next_log_probs


@contract.mistake("does not discount the entropy bonus")
def _bonus_undiscounted(*arrays: Any, gamma: float, alpha: float) -> Array:
    """The bonus belongs to the next state. Put α log π inside the bracket."""
    batch = Batch(*arrays)
    return target(batch, gamma=gamma, alpha=0) - alpha * batch.next_log_probs


@contract.mistake("has the wrong sign on the entropy bonus")
def _penalises_entropy(*arrays: Any, gamma: float, alpha: float) -> Array:
    """Entropy is −log π, so α log π is subtracted."""
    return target(Batch(*arrays), gamma=gamma, alpha=-alpha)


@contract.mistake("leaves out the entropy bonus")
def _no_entropy(*arrays: Any, gamma: float, alpha: float) -> Array:
    """That is TD3's target. Subtract α log π from the next value."""
    return target(Batch(*arrays), gamma=gamma, alpha=0)


@contract.mistake("does not take the lower of the two critics")
def _other_critic(*arrays: Any, **options: float) -> Any:
    """Their mean, their maximum or one alone lets values drift up. Take each row's minimum."""
    batch = Batch(*arrays)
    q = batch.next_q
    for value in (q.mean(axis=0), q.max(axis=0), q[0], q[1]):
        yield target(batch._replace(next_q=value[None]), **options)
