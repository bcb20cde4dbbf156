"""What the contracts for GAE, λ-returns and n-step targets share.

All three are made of the n-step return, and go wrong in the same ways at the ends of episodes.
So each of those mistakes is written once, as a misreading of the rollout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.rollouts import Flags, Rollout, rollouts
from worldlemma_spec.subject import Subject

FLOAT32 = 2e-5
"""Room for float32, absolute and relative, over sums of a few dozen terms of size 4."""
GAMMAS = st.sampled_from([0.5, 0.9, 0.99, 1.0])
LAMBDAS = st.sampled_from([0.5, 0.95, 1.0, 0.0])


def agrees(quantity: str, yours: Array, expected: Array) -> Outcome:
    """An equality that a float32 implementation can meet."""
    outcome = Outcome(lhs=yours, relation="==", rhs=expected, tol=FLOAT32, rtol=FLOAT32)
    return outcome.about(quantity)


def n_step_return(run: Rollout, t: int, n: int, gamma: float, ends: Flags | None = None) -> float:
    """n rewards from step t and then a value; fewer if the episode or the rollout ends first."""
    ends = run.terminated | run.truncated if ends is None else ends
    last = t
    while last < min(t + n, len(ends)) - 1 and not ends[last]:
        last += 1
    rewards = sum(gamma ** (k - t) * run.rewards[k] for k in range(t, last + 1))
    future = 0.0 if run.terminated[last] else run.next_values[last]
    return float(rewards + gamma ** (last + 1 - t) * future)


def lambda_return(run: Rollout, gamma: float, lam: float, ends: Flags | None = None) -> Array:
    """The mean of the n-step returns with weights (1 − λ) λⁿ⁻¹. The longest takes what is left."""
    steps, returns = len(run.rewards), []
    for t in range(steps):
        weights = [(1 - lam) * lam**k for k in range(steps - t - 1)] + [lam ** (steps - t - 1)]
        terms = (w * n_step_return(run, t, k + 1, gamma, ends) for k, w in enumerate(weights))
        returns.append(sum(terms))
    return np.array(returns)


class Arrivals(NamedTuple):
    """The arguments of a function that needs no values for the observations that steps leave."""

    rewards: Array
    next_values: Array
    terminated: Flags
    truncated: Flags

    @classmethod
    def of(cls, run: Rollout) -> Arrivals:
        return cls(run.rewards, run.next_values, run.terminated, run.truncated)


def without_values(rewards: Array, next_values: Array, *ends: Any) -> Rollout:
    """`Arrivals` as a rollout."""
    return Rollout(rewards, np.zeros_like(rewards), next_values, *ends)


def add_clauses(
    contract: Contract,
    judge: Callable[..., Outcome],
    pinned: dict[str, Any],
    arguments: Callable[[Rollout], Any] = Arrivals.of,
    **options: Any,
) -> None:
    """One clause for each way in which an episode can end, so that a failure points at one."""

    def within_an_episode(function: Subject, **case: Any) -> Outcome:
        """Inside one episode it follows the formula, and bootstraps where the rollout stops."""
        return judge(function, **case)

    def stops_at_termination(function: Subject, **case: Any) -> Outcome:
        """After a termination nothing counts: neither the last value nor the next episode."""
        return judge(function, **case)

    def bootstraps_at_truncation(function: Subject, **case: Any) -> Outcome:
        """At a time limit the last observation's value counts, and the next episode does not."""
        return judge(function, **case)

    def any_endings(function: Subject, **case: Any) -> Outcome:
        """Both kinds of end may share a rollout. If they share a step, termination wins."""
        return judge(function, **case)

    for clause, kinds, examples in (
        (within_an_episode, "", [".....", "." * 24]),
        (stops_at_termination, "x", ["..x...xx..", "...x"]),
        (bootstraps_at_truncation, "t", ["..t...tt..", "...t"]),
        (any_endings, "xtb", [".x..t..b.tx..", "..b"]),
    ):
        cases = [{"rollout": arguments(Rollout.of(ends)), **pinned} for ends in examples]
        contract.clause(
            pinned=cases, effort=0.5, rollout=rollouts(kinds).map(arguments), **options
        )(clause)


def add_mistakes(
    contract: Contract, right: Callable[..., Array], unpack: Callable[..., Rollout]
) -> None:
    """Add the mistakes about ends. `right(rollout, ends=, **options)` is the right function."""

    def misreads(name: str) -> Callable[[Callable[[Rollout], dict[str, Any]]], None]:
        def decorate(misreading: Callable[[Rollout], dict[str, Any]]) -> None:
            def wrong(*arrays: Array, **options: Any) -> Array:
                run = unpack(*arrays)
                changes = misreading(run)
                ends = changes.pop("ends", None)
                return right(run._replace(**changes), ends=ends, **options)

            wrong.__doc__ = misreading.__doc__
            contract.mistake(name)(wrong)

        return decorate

    @misreads("treats truncation as termination")
    def one_done_flag(run: Rollout) -> dict[str, Any]:
        """Only `terminated` may zero the next value. A time limit ends the sum, and no more."""
        return {"terminated": run.terminated | run.truncated}

    @misreads("bootstraps after termination")
    def never_masks(run: Rollout) -> dict[str, Any]:
        """Multiply the next value by 1 − terminated."""
        return {"terminated": run.terminated & False, "ends": run.terminated | run.truncated}

    @misreads("carries the sum across a truncation")
    def ignores_truncation(run: Rollout) -> dict[str, Any]:
        """The step after a time limit belongs to another episode. Stop the sum at either flag."""
        return {"ends": run.terminated}

    @misreads("carries the sum across the end of an episode")
    def never_cuts(run: Rollout) -> dict[str, Any]:
        """Masking the next value is not enough. Stop the sum at either flag too."""
        return {"ends": run.terminated & False}

    @misreads("ignores the ends of episodes")
    def ignores_both(run: Rollout) -> dict[str, Any]:
        """Stop the sum at either flag, and zero the next value where `terminated`."""
        return {"terminated": run.terminated & False, "truncated": run.truncated & False}

    @misreads("lets truncation override termination")
    def time_limit_wins(run: Rollout) -> dict[str, Any]:
        """An episode can terminate on its last allowed step. Then nothing follows it."""
        return {"terminated": run.terminated & ~run.truncated}

    @misreads("reads the flags one step late")
    def late(run: Rollout) -> dict[str, Any]:
        """Flag t says that step t ended the episode, and not that step t began a new one."""
        return {
            name: np.append(False, getattr(run, name)[:-1]) for name in ("terminated", "truncated")
        }

    @misreads("reads the flags one step early")
    def early(run: Rollout) -> dict[str, Any]:
        """Flag t belongs to step t. Code that indexes by t + 1 expects flags of episode starts."""
        return {
            name: np.append(getattr(run, name)[1:], False) for name in ("terminated", "truncated")
        }

    @misreads("does not bootstrap where the rollout stops")
    def drops_the_last_value(run: Rollout) -> dict[str, Any]:
        """The episode goes on after the last step, so the last next value counts."""
        return {"next_values": np.append(run.next_values[:-1], 0)}

    @misreads("takes each reward from the step after")
    def shifts_rewards(run: Rollout) -> dict[str, Any]:
        """Reward t is what step t earned. Code that indexes by t + 1 files rewards by arrival."""
        return {"rewards": np.append(run.rewards[1:], 0)}
