"""Fitting a linear-Gaussian state-space model to noisy episodes, by maximum likelihood.

    x' = A x + B [a, 1] + N(0, Q)        o = C x + d + N(0, R)        x_0 ~ N(m, P)

Canonical correlations between past and future give a first model, and EM refines it. The number
of states is chosen by BIC. Arrays are float64, time first, and of about unit scale.
Shape letters: T time, N episodes, S states, D channels, A actions.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode, pieces, stack

HORIZON = 200
"""The longest stretch that is fitted, and the number of steps for which the gain may vary."""
MAX_CHANNELS = 64
MAX_STATES = 32

_MAX_STEPS = 50_000
_MAX_CYCLES = 25
_IMPUTATIONS = 2
_TOLERANCE = 0.2  # nats of total log-likelihood, well within its sampling error
_JITTER = 1e-10


class StateSpace(NamedTuple):
    """The parameters. Covariances are held as Cholesky factors, so any values are a model."""

    dynamics: Array
    """(S, S + A + 1): [A B]."""
    readout: Array
    """(D, S + 1): [C d]."""
    process_root: Array
    sensor_root: Array
    initial_mean: Array
    initial_root: Array


class Covariances(NamedTuple):
    """The Kalman filter's matrices at each step. They do not depend on the data."""

    predicted: Array
    filtered: Array
    gains: Array
    precisions: Array
    """(T, D, D): the inverse covariance of the prediction error."""


class _Data(NamedTuple):
    observations: Array
    inputs: Array
    """(T, N, A + 1): the actions and a one."""
    present: Array
    noise_std: Array | None
    """R is at least this, squared. If None, R is diagonal and otherwise free."""


def fit_state_space(
    episodes: Sequence[Episode], noise_std: Array | None, max_states: int = MAX_STATES
) -> StateSpace:
    """The model of standardised episodes whose noise is `noise_std` (D,), or unknown.

    NaN is a missing reading. Those are imagined, noise included: at first by interpolation, and
    then from the model so far.
    """
    stretches = pieces(episodes, HORIZON)
    steps = sum(len(stretch.observations) for stretch in stretches)
    windows = stack(stretches[:: -(-steps // _MAX_STEPS)])
    inputs = _with_one(windows.actions.astype(np.float64))
    data = _Data(
        windows.observations.astype(np.float64).swapaxes(0, 1).copy(),
        inputs.swapaxes(0, 1).copy(),
        windows.observed.T.copy(),
        noise_std,
    )
    missing = np.isnan(data.observations)
    if not missing.any():
        return _best_order(data, max_states)
    noise = np.random.default_rng(0).standard_normal(missing.shape)
    _interpolate(data, noise)
    model = _best_order(data, max_states)
    for _ in range(_IMPUTATIONS):
        for _ in range(3):  # each pass leans less on what was imagined before
            means = _smooth(model, data)[1]
            data.observations[missing] = (_with_one(means) @ model.readout.T)[missing]
        data.observations[missing] += (noise @ model.sensor_root.T)[missing]
        model = _maximise(model, data)[1]
    return model


def _interpolate(data: _Data, noise: Array) -> None:
    """Fill each gap with a straight line, plus `noise` at the level of the channel's own."""
    for channel, values in enumerate(data.observations.T):
        flat = values[data.present.T]
        known = ~np.isnan(flat)
        if known.sum() < 3:
            values[np.isnan(values)] = 0
            continue
        level = np.median(np.abs(np.diff(flat[known], 2))) / 1.652  # the quartile of N(0, 6)
        level = level if data.noise_std is None else data.noise_std[channel]
        line = np.interp(np.arange(len(flat)), np.flatnonzero(known), flat[known])
        values[data.present.T] = line + ~known * level * noise[..., channel].T[data.present.T]


def _best_order(data: _Data, max_states: int) -> StateSpace:
    states, suggested = _canonical_states(data)
    most = min(max_states, states.shape[-1])
    per_state = 2 * data.observations.shape[-1] + data.inputs.shape[-1] + 1
    penalty = per_state * np.log(data.present.sum()) / 2
    fits: dict[int, tuple[float, StateSpace]] = {}

    def merit(order: int) -> float:
        if order not in fits:
            fits[order] = _maximise(_first_model(data, states[..., :order]), data)
        return float(fits[order][0] - penalty * order)

    order = int(np.clip(suggested, 1, most))
    for direction in (1, -1):
        for _ in range(4):
            if not 1 <= order + direction <= most or merit(order + direction) <= merit(order):
                break
            order += direction
    merit(order)
    return fits[order][1]


def covariances(model: StateSpace, steps: int) -> Covariances:
    """Run the Riccati recursion for `steps` steps."""
    order = len(model.dynamics)
    a, c = model.dynamics[:, :order], model.readout[:, :order]
    roots = (model.process_root, model.sensor_root, model.initial_root)
    process, sensor, predicted = (root @ root.T for root in roots)
    rows = []
    for _ in range(steps):
        cross = predicted @ c.T
        precision = np.linalg.inv(c @ cross + sensor)
        gain = cross @ precision
        filtered = predicted - gain @ cross.T
        filtered = (filtered + filtered.T) / 2
        rows.append((predicted, filtered, gain, precision))
        previous, predicted = predicted, a @ filtered @ a.T + process
        if np.abs(predicted - previous).max() < 1e-7 * np.abs(previous).max():
            break
    settled = np.minimum(np.arange(steps), len(rows) - 1)
    return Covariances(*(np.array(column)[settled] for column in zip(*rows, strict=True)))


def _with_one(values: Array) -> Array:
    return np.concatenate([values, np.ones((*values.shape[:-1], 1))], -1)


def _root(covariance: Array) -> Array:
    """The Cholesky factor, after lifting eigenvalues that rounding has left at or below zero."""
    values, axes = np.linalg.eigh(covariance)
    return np.linalg.cholesky((axes * np.maximum(values, _JITTER * max(1, values[-1]))) @ axes.T)


def _regress(cross: Array, gram: Array) -> Array:
    """cross gram⁻¹, with a ridge just large enough for collinear inputs such as one-hot actions."""
    ridge = np.diag(_JITTER * (1 + np.diag(gram)))
    return np.asarray(np.linalg.solve(gram + ridge, cross.T).T)


def _sensor_root(residual: Array, noise_std: Array | None) -> Array:
    """The most likely R, as a Cholesky factor, for this residual covariance."""
    if noise_std is None:
        return np.diag(np.sqrt(np.maximum(np.diag(residual), _JITTER)))
    values, axes = np.linalg.eigh(residual / np.outer(noise_std, noise_std))
    return np.asarray(noise_std[:, None] * _root((axes * np.maximum(values, 1)) @ axes.T))


def _canonical_states(data: _Data) -> tuple[Array, int]:
    """The functions (T, N, ·) of the past that best predict the future, best first.

    Also counts those whose correlation with the future stands out from chance.
    """
    observations, inputs, present, _ = data
    both = np.concatenate([observations, inputs[..., :-1]], -1)
    typical = int(np.median(np.repeat(present.sum(0), present.sum(0))))
    lags = min(20, typical // 3, max(2, min(160, present.sum() // 20) // both.shape[-1]))
    if lags < 1:
        return observations, 1

    def lagged(values: Array) -> Array:
        """Row t holds the `lags` steps before t."""
        padded = np.concatenate([np.zeros((lags, *values.shape[1:])), values])
        return sliding_window_view(padded, lags, axis=0)

    past = lagged(both)[:-1].reshape(*present.shape, -1)
    times, episodes = np.nonzero(present[2 * lags - 1 :])
    count = len(times)
    ahead = times + 2 * lags, episodes
    planned = _with_one(lagged(inputs[..., :-1])[ahead].reshape(count, -1))
    gram = planned.T @ planned

    def whitened(values: Array) -> tuple[Array, Array]:
        """What the coming actions leave unexplained, at unit covariance, and the whitening."""
        values = values - planned @ _regress(values.T @ planned, gram).T
        variances, axes = np.linalg.eigh(values.T @ values / count)
        whitening = axes / np.sqrt(np.maximum(variances, 0) + _JITTER)
        return values @ whitening, whitening

    before, whitening = whitened(past[times + lags, episodes])
    after, _ = whitened(lagged(observations)[ahead].reshape(count, -1))
    directions, correlations, _ = np.linalg.svd(before.T @ after / count, full_matrices=False)
    chance = (np.sqrt(before.shape[1]) + np.sqrt(after.shape[1])) / np.sqrt(count)
    states = past @ (whitening @ directions[:, :MAX_STATES])
    states[:lags] = np.nan  # their past is incomplete
    return states, int((correlations > 1.3 * chance).sum())


def _first_model(data: _Data, states: Array) -> StateSpace:
    """Least squares on estimated states (T, N, S), which are NaN where unknown."""
    known = data.present & ~np.isnan(states[..., 0])
    linked = known[:-1] & known[1:]

    def least_squares(inputs: Array, outputs: Array) -> tuple[Array, Array]:
        weights = _regress(outputs.T @ inputs, inputs.T @ inputs)
        residuals = outputs - inputs @ weights.T
        return weights, residuals.T @ residuals / max(len(inputs), 1)

    causes = np.concatenate([states, data.inputs], -1)[:-1][linked]
    dynamics, process = least_squares(causes, states[1:][linked])
    readout, sensor = least_squares(_with_one(states[known]), data.observations[known])
    order = states.shape[-1]
    process += 0.05 * np.diag(np.diag(process))  # EM cannot raise the rank of Q
    spread = np.sqrt(1 + np.mean(states[known] ** 2, 0))
    sensor_root = _sensor_root(0.7 * sensor, data.noise_std)
    return StateSpace(
        dynamics, readout, _root(process), sensor_root, np.zeros(order), np.diag(spread)
    )


def _maximise(model: StateSpace, data: _Data) -> tuple[float, StateSpace]:
    """EM with squared extrapolation (SQUAREM). Returns a log-likelihood and its model."""
    best = (-np.inf, model)
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        for _ in range(_MAX_CYCLES):
            _, once = _em_step(model, data)
            likelihood, twice = _em_step(once, data)
            if not likelihood > best[0]:
                break
            gain, best = likelihood - best[0], (likelihood, once)
            if gain < _TOLERANCE:
                break
            model = _leap(model, once, twice, likelihood, data)
    return best


def _leap(
    start: StateSpace, once: StateSpace, twice: StateSpace, to_beat: float, data: _Data
) -> StateSpace:
    """Continue the path of two EM steps as far as the likelihood allows."""
    first = [b - a for a, b in zip(start, once, strict=True)]
    bend = [c - b - step for b, c, step in zip(once, twice, first, strict=True)]
    reach = np.sqrt(sum(np.sum(x**2) for x in first) / sum(np.sum(x**2) for x in bend))
    while 1.5 < reach < np.inf:
        parts = zip(start, first, bend, strict=True)
        trial = StateSpace(*(a + 2 * reach * r + reach**2 * v for a, r, v in parts))
        sensor_root = _sensor_root(trial.sensor_root @ trial.sensor_root.T, data.noise_std)
        with suppress(np.linalg.LinAlgError):
            likelihood, improved = _em_step(trial._replace(sensor_root=sensor_root), data)
            if likelihood > to_beat:
                return improved
        reach /= 3
    return twice


def _filter(model: StateSpace, data: _Data, spreads: Covariances) -> tuple[float, Array, Array]:
    """The log-likelihood up to a constant, and the predicted and filtered means (T, N, S)."""
    order = len(model.dynamics)
    a, c = model.dynamics[:, :order], model.readout[:, :order]
    drives = data.inputs @ model.dynamics[:, order:].T
    errors = data.observations - model.readout[:, order]
    predicted, filtered = np.empty_like(drives), np.empty_like(drives)
    mean = np.broadcast_to(model.initial_mean, drives.shape[1:])
    for t, present in enumerate(data.present):
        predicted[t] = mean
        errors[t] = (errors[t] - mean @ c.T) * present[:, None]
        filtered[t] = mean + errors[t] @ spreads.gains[t].T
        mean = filtered[t] @ a.T + drives[t]
    signs, log_precisions = np.linalg.slogdet(spreads.precisions)
    likelihood = data.present.sum(1) @ log_precisions - np.vdot(errors @ spreads.precisions, errors)
    return float(likelihood / 2 if (signs > 0).all() else -np.inf), predicted, filtered


def _smooth(model: StateSpace, data: _Data) -> tuple[float, Array, Covariances, Array]:
    """The log-likelihood, the smoothed means, the filter's matrices and the smoother's gains."""
    spreads = covariances(model, len(data.present))
    likelihood, predicted, means = _filter(model, data, spreads)
    pushed = model.dynamics[:, : len(model.dynamics)] @ spreads.filtered[:-1]
    backward = np.linalg.solve(spreads.predicted[1:], pushed)  # transposed
    for t in reversed(range(len(backward))):
        means[t] += (means[t + 1] - predicted[t + 1]) @ backward[t]
    return likelihood, means, spreads, backward


def _em_step(model: StateSpace, data: _Data) -> tuple[float, StateSpace]:
    """The log-likelihood of `model`, and a better model.

    The smoother's covariances depend on an episode's length, but their recursion is linear, so it
    is run once on their sum over the episodes still going.
    """
    order, alive = len(model.dynamics), data.present.sum(1)[:, None, None]
    likelihood, means, spreads, backward = _smooth(model, data)
    sums, expected = alive * spreads.filtered, alive * spreads.predicted
    for t in reversed(range(len(backward))):
        sums[t] += backward[t].T @ (sums[t + 1] - expected[t + 1]) @ backward[t]

    linked = data.present[1:]
    continuing = (sums[:-1] - (alive[:-1] - alive[1:]) * spreads.filtered[:-1]).sum(0)
    dynamics, process = _expected_regression(
        np.concatenate([means, data.inputs], -1)[:-1][linked],
        means[1:][linked],
        (continuing, (sums[1:] @ backward).sum(0), sums[1:].sum(0)),
    )
    readout, sensor = _expected_regression(
        _with_one(means[data.present]), data.observations[data.present], (sums.sum(0), 0.0, 0.0)
    )
    start = means[0] - means[0].mean(0)
    # One pseudo-episode of unit spread keeps a few episodes from fixing where all others start.
    initial = (sums[0] + start.T @ start + np.eye(order)) / (len(start) + 1)
    sensor_root = _sensor_root(sensor, data.noise_std)
    return likelihood, StateSpace(
        dynamics, readout, _root(process), sensor_root, means[0].mean(0), _root(initial)
    )


def _expected_regression(
    inputs: Array, outputs: Array, doubt: tuple[Array, Array | float, Array | float]
) -> tuple[Array, Array]:
    """Weights and residual covariance of a regression whose first inputs are uncertain states.

    `doubt` holds summed covariances: of the states, of outputs with states, and of the outputs.
    """
    order = len(doubt[0])
    gram, cross = inputs.T @ inputs, outputs.T @ inputs
    gram[:order, :order] += doubt[0]
    cross[:, :order] += doubt[1]
    weights = _regress(cross, gram)
    explained = weights @ cross.T
    residual = outputs.T @ outputs + doubt[2] - explained - explained.T + weights @ gram @ weights.T
    return weights, residual / max(len(inputs), 1)
