"""A Kalman filter with missing readings

The state moves linearly and is read linearly, both with Gaussian noise.

    x₀ ~ N(m, P),    x_{t+1} = A x_t + N(0, Q),    y_t = C x_t + N(0, R)

The function returns the mean and covariance of x_t given the readings up to and including y_t.
The first reading is of x₀, with no move before it. NaN marks a missing reading, in one channel or
in all. The reference uses no recursion: it conditions the joint Gaussian of all steps at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.laws import lattice
from worldlemma_spec.subject import Subject

contract = Contract(
    "kalman",
    "kalman(readings (T, D), A, Q, C, R, m, P) -> means (T, N) and covariances (T, N, N)",
)

_TOL = 1e-4  # float32, through a dozen inverses of matrices whose condition is about 100


class System(NamedTuple):
    """The function's arguments."""

    readings: Array
    A: Array
    Q: Array
    C: Array
    R: Array
    m: Array
    P: Array


def posteriors(system: System, *, ahead: int = 0) -> dict[str, Array]:
    """The reference. With `ahead`, x_t is conditioned on the readings up to t + ahead."""
    readings, a, q, c, r, m, p = system
    steps, size = len(readings), len(m)
    power = np.linalg.matrix_power
    # Every state is a linear function of x₀ and of the noise in each move.
    spread = np.block(
        [[power(a, t - k) if k <= t else 0 * a for k in range(steps)] for t in range(steps)]
    )
    sources = np.kron(np.eye(steps), q)
    sources[:size, :size] = p
    mean, covariance = spread[:, :size] @ m, spread @ sources @ spread.T
    read, noise, y = np.kron(np.eye(steps), c), np.kron(np.eye(steps), r), readings.ravel()
    means, covariances = [], []
    for t in range(steps):
        seen = ~np.isnan(y) & (np.arange(len(y)) < (t + 1 + ahead) * len(c))
        state, h = slice(t * size, (t + 1) * size), read[seen]
        cross = covariance[state] @ h.T
        gain = np.linalg.solve(h @ covariance @ h.T + noise[np.ix_(seen, seen)], cross.T).T
        means.append(mean[state] + gain @ (y[seen] - h @ mean))
        covariances.append(covariance[state, state] - gain @ cross.T)
    return {"means": np.array(means), "covariances": np.array(covariances)}


def _judge(kalman: Subject, system: System) -> Iterator[Outcome]:
    answer, expected = kalman(*system), posteriors(system)
    yours = {name: answer.field(name).array(due.shape) for name, due in expected.items()}
    for name, due in expected.items():
        yield Outcome(lhs=yours[name], relation="==", rhs=due, tol=_TOL, rtol=_TOL).about(name)


@st.composite
def _systems(draw: st.DrawFn, gaps: str) -> System:
    """`gaps` is "none", "steps" or "channels". Each channel's noise is its own."""
    size, channels = draw(st.integers(1, 2)), draw(st.integers(1 + (gaps == "channels"), 2))
    steps = draw(st.integers(1, 4))
    readings = draw(lattice((steps, channels), -4, 4))
    if gaps != "none":
        missing = draw(lattice((steps, channels if gaps == "channels" else 1), 0, 1))
        readings = np.where(missing, np.nan, readings)
    a = (np.eye(size) + draw(lattice((size, size), -1, 1))) / 2
    c = np.eye(channels, size) + draw(lattice((channels, size), -1, 1))
    q, r, p = (np.diag(4 ** draw(lattice((n,), -1, 1))) for n in (size, channels, size))
    return System(readings, a, q, c, r, draw(lattice((size,), -2, 2)), p)


def _example(*missing: Any, correlated: bool = False) -> dict[str, System]:
    """Two states and three channels, with no symmetry for a slip to hide behind."""
    readings = np.random.default_rng(0).uniform(-3, 3, (8, 3)).round(1)
    for where in missing:
        readings[where] = np.nan
    a, c = np.array([[0.9, 0.4], [-0.3, 0.7]]), np.array([[1.0, 0.0], [0.5, -1.0], [0.3, 2.0]])
    q, p = np.array([[0.3, 0.1], [0.1, 0.2]]), np.array([[2.0, -0.5], [-0.5, 1.5]])
    r = np.diag([0.25, 2.0, 0.6]) + 0.2 * correlated * (1 - np.eye(3))
    return {"system": System(readings, a, q, c, r, np.array([1.0, -2.0]), p)}


_CHANNELS = (0, 1), (2, 0), (3, slice(2)), 5, (6, 2)


@contract.clause(system=_systems("none"), pinned=[_example()], effort=0.5)
def with_every_reading(kalman: Subject, system: System) -> Iterator[Outcome]:
    """With nothing missing, it gives the posterior of each state given the readings so far."""
    return _judge(kalman, system)


@contract.clause(system=_systems("steps"), pinned=[_example(0, 3, 4, 7)], effort=0.5)
def across_missing_steps(kalman: Subject, system: System) -> Iterator[Outcome]:
    """Where a whole reading is missing, the state still moves and its covariance still grows."""
    return _judge(kalman, system)


@contract.clause(system=_systems("channels"), pinned=[_example(*_CHANNELS)], effort=0.5)
def with_missing_channels(kalman: Subject, system: System) -> Iterator[Outcome]:
    """Where some channels are missing, the others are still used."""
    return _judge(kalman, system)


@contract.clause(pinned=[_example(*_CHANNELS, correlated=True), _example(correlated=True)])
def with_correlated_noise(kalman: Subject, system: System) -> Iterator[Outcome]:
    """R may be full. The channels that remain keep their own block of it."""
    return _judge(kalman, system)


def _misreads(name: str) -> Callable[[Callable[[System], dict[str, Array]]], None]:
    """Decorator: a mistake that amounts to filtering, rightly, with some arguments changed."""

    def decorate(changes: Callable[[System], dict[str, Array]]) -> None:
        def wrong(*arrays: Array) -> dict[str, Array]:
            return posteriors(System(*arrays)._replace(**changes(System(*arrays))))

        wrong.__doc__ = changes.__doc__
        contract.mistake(name)(wrong)

    return decorate


@_misreads("takes a missing reading for zero")
def _zero_filled(system: System) -> dict[str, Array]:
    """Leave its row out of C, of R and of the innovation."""
    return {"readings": np.nan_to_num(system.readings)}


@_misreads("repeats the last reading where one is missing")
def _held(system: System) -> dict[str, Array]:
    """The old reading then counts twice. Leave the missing one out."""
    readings = system.readings.copy()
    for t in range(1, len(readings)):
        readings[t] = np.where(np.isnan(readings[t]), readings[t - 1], readings[t])
    return {"readings": readings}


@_misreads("skips the whole reading when one channel is missing")
def _all_or_nothing(system: System) -> dict[str, Array]:
    """Update with the rows of C and the block of R that belong to the other channels."""
    return {"readings": system.readings + 0 * system.readings.sum(axis=1, keepdims=True)}


@_misreads("uses σ in place of σ² for the readings' noise")
def _deviation(system: System) -> dict[str, Array]:
    """R is a covariance."""
    return {"R": np.diag(np.sqrt(np.diag(system.R)))}


@_misreads("squares the readings' noise")
def _squared(system: System) -> dict[str, Array]:
    """R is a covariance already."""
    return {"R": system.R**2}


@_misreads("ignores correlations in the readings' noise")
def _diagonal(system: System) -> dict[str, Array]:
    """Use all of R, or leave out the clause `with_correlated_noise`."""
    return {"R": np.diag(np.diag(system.R))}


@_misreads("moves the state before the first reading")
def _predicts_first(system: System) -> dict[str, Array]:
    """Here m and P describe the state that the first reading is of. Update, and then predict."""
    return {"m": system.A @ system.m, "P": system.A @ system.P @ system.A.T + system.Q}


@_misreads("transposes A")
def _transposed(system: System) -> dict[str, Array]:
    """States are columns: the next is A x."""
    return {"A": system.A.T}


@_misreads("adds no noise to the moves")
def _overconfident(system: System) -> dict[str, Array]:
    """The predicted covariance is A P Aᵀ + Q."""
    return {"Q": 0 * system.Q}


@contract.mistake("returns the predictions")
def _before_the_update(*arrays: Array) -> dict[str, Array]:
    """Record the mean and covariance after step t's reading has been used."""
    return posteriors(System(*arrays), ahead=-1)


@contract.mistake("smooths")
def _sees_the_future(*arrays: Array) -> dict[str, Array]:
    """A filter's estimate at step t uses no later reading."""
    return posteriors(System(*arrays), ahead=len(arrays[0]))


def _recursion(system: System, *, freeze: bool) -> dict[str, Array]:
    """Either stand still on an empty step, or put the prediction for what is missing."""
    readings, a, q, c, r, mean, covariance = system
    means, covariances = [], []
    for t, y in enumerate(readings):
        if not (freeze and np.isnan(y).all()):
            if t:
                mean, covariance = a @ mean, a @ covariance @ a.T + q
            gain = np.linalg.solve(c @ covariance @ c.T + r, c @ covariance).T
            mean = mean + gain @ np.nan_to_num(y - c @ mean)
            covariance = covariance - gain @ c @ covariance
        means.append(mean)
        covariances.append(covariance)
    return {"means": np.array(means), "covariances": np.array(covariances)}


@contract.mistake("grows surer on a missing reading")
def _imputed(*arrays: Array) -> dict[str, Array]:
    """Zeroing the innovation is not enough: the gain and the covariance must lose that row too."""
    return _recursion(System(*arrays), freeze=False)


@contract.mistake("stops time on a missing reading")
def _frozen(*arrays: Array) -> dict[str, Array]:
    """Skip the update, but still predict."""
    return _recursion(System(*arrays), freeze=True)
