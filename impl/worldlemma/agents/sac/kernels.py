"""The element-wise parts of SAC's forward and backward passes, as loops for numba.

Arrays are float32, and results are written in place.
Shape letters: C networks, B batch, U units, A actions.
"""

from __future__ import annotations

import math

import numpy as np

from worldlemma._core.compilation import vectorised
from worldlemma.agents.experience import Array

_ZERO, _EPSILON = np.float32(0), np.float32(1e-5)  # that of torch's layer_norm
_LOG_DENSITY = -math.log(4 * math.sqrt(2 * math.pi))


@vectorised
def activate(sums: Array, bias: Array, normalised: bool, gains: Array, units: Array) -> None:
    """units = relu(n), where n is sums + bias (C, B, U), layer-normalised if asked.

    `sums` becomes n, and `gains` (C, B) what each row was multiplied by.
    """
    count, rows, width = sums.shape
    share = np.float32(1 / width)
    for c in range(count):
        for b in range(rows):
            mean, gain = _ZERO, np.float32(1)
            if normalised:
                square = _ZERO
                for u in range(width):
                    mean += sums[c, b, u] + bias[c, 0, u]
                mean *= share
                for u in range(width):
                    centred = sums[c, b, u] + bias[c, 0, u] - mean
                    square += centred * centred
                gain /= np.sqrt(square * share + _EPSILON)
            gains[c, b] = gain
            for u in range(width):
                value = (sums[c, b, u] + bias[c, 0, u] - mean) * gain
                sums[c, b, u] = value
                units[c, b, u] = _ZERO if value < _ZERO else value


@vectorised
def deactivate(slope: Array, sums: Array, normalised: bool, gains: Array, total: Array) -> None:
    """Carry `slope` (C, B, U) back through `activate`. `total` (C, 1, U) gets its sum over rows.

    Through the normalisation, a slope g becomes gain (g - mean g - n mean(g n)).
    """
    count, rows, width = slope.shape
    share = np.float32(1 / width) if normalised else _ZERO
    for c in range(count):
        for u in range(width):
            total[c, 0, u] = _ZERO
        for b in range(rows):
            mean, overlap, gain = _ZERO, _ZERO, gains[c, b]
            for u in range(width):
                passed = slope[c, b, u] * np.float32(sums[c, b, u] > _ZERO)
                slope[c, b, u] = passed
                mean += passed
                overlap += passed * sums[c, b, u]
            mean, overlap = mean * share, overlap * share
            for u in range(width):
                passed = gain * (slope[c, b, u] - mean - sums[c, b, u] * overlap)
                slope[c, b, u] = passed
                total[c, 0, u] += passed


@vectorised
def draw(
    outputs: Array, noise: Array, limits: tuple[float, float], pairs: Array, log_density: Array
) -> None:
    """`losses.draw`. The actions go in the last A columns of `pairs`, the critics' inputs."""
    rows, width = noise.shape
    first = pairs.shape[1] - width
    for b in range(rows):
        total = width * _LOG_DENSITY
        for a in range(width):
            log_std = min(max(outputs[b, width + a], limits[0]), limits[1])
            raw = outputs[b, a] + math.exp(log_std) * noise[b, a]
            tail = math.exp(-2 * abs(raw))
            pairs[b, first + a] = math.copysign((1 - tail) / (1 + tail), raw)
            total -= 0.5 * noise[b, a] ** 2 + log_std - 2 * (abs(raw) + math.log(1 + tail))
        log_density[b] = total


@vectorised
def undraw(
    outputs: Array,
    noise: Array,
    limits: tuple[float, float],
    pairs: Array,
    at_actions: Array,
    weight: float,
    slope: Array,
) -> None:
    """Carry the critics' slopes `at_actions` (C, B, A), plus `weight` ∇ log π, back through `draw`.

    With a = tanh u and u = mean + std ε: da/du = 1 - a², and at fixed ε, log π changes by 2a
    with u and by -1 with log std.
    """
    rows, width = noise.shape
    first = pairs.shape[1] - width
    for b in range(rows):
        for a in range(width):
            action, log_std = pairs[b, first + a], outputs[b, width + a]
            pull = at_actions[0, b, a] + at_actions[1, b, a]
            slope[b, a] = pull * (1 - action * action) + 2 * weight * action
            slope[b, width + a] = 0
            if limits[0] <= log_std <= limits[1]:
                slope[b, width + a] = slope[b, a] * math.exp(log_std) * noise[b, a] - weight


@vectorised
def read_out(units: Array, matrix: Array, bias: Array, values: Array) -> None:
    """values (C, B) = units (C, B, U) · matrix (C, U) + bias (C,). BLAS is slow at one column."""
    count, rows, width = units.shape
    for c in range(count):
        for b in range(rows):
            total = bias[c]
            for u in range(width):
                total += units[c, b, u] * matrix[c, u]
            values[c, b] = total


@vectorised
def unread(slope: Array, units: Array, matrix: Array, at_units: Array, at_matrix: Array) -> None:
    """Carry `slope` (C, B) back through `read_out`."""
    count, rows, width = units.shape
    for c in range(count):
        for u in range(width):
            at_matrix[c, u] = _ZERO
        for b in range(rows):
            pull = slope[c, b]
            for u in range(width):
                at_units[c, b, u] = pull * matrix[c, u]
                at_matrix[c, u] += pull * units[c, b, u]
