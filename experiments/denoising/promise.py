"""The filter's promise, on generated systems: no channel is worse than its raw reading.

A seed draws a driven system, its units, its noise, some exact channels and a fault of the sensor.
The filter is told none of this. It is fitted once, and then meets conditions that it has not seen.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma.csr import CausalStateFilter, UnclearNoiseWarning

Array = NDArray[Any]

LIMIT = 1.05
FAULTS = ("none", "spikes", "gaps", "markers", "counts", "short log")
CONDITIONS: dict[str, dict[str, float]] = {
    "as fitted": {},
    "unseen states": {"drive": 4, "offset": 6},
    "burst": {"burst": 8},
    "quieter": {"noise": 0.3},
    "much quieter": {"noise": 0.1},
    "louder": {"noise": 3},
}
_STEPS = 150


@dataclass(frozen=True)
class System:
    """Two oscillators with sine springs, pushed by an action, a set-point and chance."""

    frequencies: Array
    dampings: Array
    disturbance: float
    readout: Array
    """(3, 4), to channels of about unit spread."""
    noise_std: Array
    units: Array
    origins: Array
    fault: str

    @classmethod
    def drawn(cls, seed: int) -> System:
        random = np.random.default_rng(seed)
        readout = random.normal(size=(3, 4)) * (random.random((3, 4)) < 0.5) + np.eye(3, 4)
        return cls(
            frequencies=np.exp(random.uniform(np.log(0.04), np.log(0.6), 2)),
            dampings=random.uniform(0.02, 0.2, 2),
            disturbance=float(random.choice([0, 0.2, 1])),
            readout=readout / np.linalg.norm(readout, axis=1, keepdims=True),
            noise_std=np.exp(random.uniform(np.log(0.05), np.log(0.7), 3)),
            units=10 ** random.uniform(-3, 3, 3),
            origins=random.normal(0, 20, 3),
            fault=FAULTS[seed % len(FAULTS)],
        )

    def episodes(
        self,
        count: int,
        random: np.random.Generator,
        drive: float = 1,
        offset: float = 0,
        burst: float = 0,
        noise: float = 1,
    ) -> tuple[Array, Array, Array]:
        """Readings, actions and clean values. The three sensors come first, then exact channels.

        Those are a set-point, a cue that is new at every step, a smooth command, a clock with
        jitter, and a flag that is set only away from the usual states.
        """
        shape, steps = (count, _STEPS), np.arange(_STEPS)
        actions = drive * random.uniform(-1, 1, (*shape, 1))
        set_point = random.integers(3, size=(count, _STEPS // 25)).repeat(25, 1)
        cue = random.integers(2, size=shape)
        pushes = actions + (set_point + cue)[..., None] / 2 - 0.75
        pushes = pushes + self.disturbance * random.normal(size=(*shape, 2))
        states, gain = np.zeros((*shape, 4)), np.sqrt(2 * self.dampings * self.frequencies)
        place, speed = random.normal(0, 0.5, (2, count, 2))
        for t in steps:
            states[:, t] = np.concatenate([place, speed], -1)
            force = np.sin(place) + 0.3 * place + self.dampings * speed
            speed = speed - self.frequencies * force + gain * pushes[:, t]
            place = place + self.frequencies * speed
        shaking = burst * np.sin(1.3 * steps) * (np.abs(steps - 40) < 8)
        clean = states @ self.readout.T + offset + shaking[:, None] * self.noise_std
        readings = self._read(clean, self.noise_std * noise, random)
        command = np.sin(steps / 9 + random.uniform(0, 7, (count, 1)))
        clock = random.integers(9, 12, shape).cumsum(1)
        exact = np.stack(
            [set_point, cue, command, clock, 50.0 * (steps > 60) * (offset > 0) + 0 * cue], -1
        )
        units = self.units if self.fault != "counts" else 3 / self.noise_std
        readings, clean = ((each + self.origins) * units for each in (readings, clean))
        if self.fault == "counts":
            readings = readings.round()
        if self.fault == "markers":
            readings = np.where(random.random(clean.shape) < 0.01, -999 * units, readings)
        return np.concatenate([readings, exact], -1), actions, np.concatenate([clean, exact], -1)

    def _read(self, clean: Array, noise_std: Array, random: np.random.Generator) -> Array:
        readings, struck = random.normal(clean, noise_std), random.random(clean.shape)
        if self.fault == "spikes":
            heights = random.choice([-1, 1], clean.shape) * random.uniform(4, 12, clean.shape)
            readings += heights * (struck < 0.02)
        return np.where((struck < 0.15) & (self.fault == "gaps"), np.nan, readings)


def measure(seed: int, *, episodes: int = 20, updates: int | None = None) -> dict[str, float]:
    """The worst sensor's squared error over its raw error, in each condition.

    `best` is the best sensor's as fitted, and `changed` counts the exact values that were changed.
    Only readings that exist are scored, and markers do not count as readings.
    """
    system, random = System.drawn(seed), np.random.default_rng([seed, 1])
    readings, actions, _ = system.episodes(1 if system.fault == "short log" else episodes, random)
    causal = CausalStateFilter(readings.shape[-1], 1, seed=seed, bisimulation=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnclearNoiseWarning)
        causal.fit(readings, actions, None, updates=updates)
    found = {"changed": 0.0}
    for name, condition in CONDITIONS.items():
        readings, actions, clean = system.episodes(12, random, **condition)
        estimates = causal.denoise(readings, actions)
        found["changed"] += float(np.sum(estimates[..., 3:] != clean[..., 3:]))
        raw = (readings - clean)[..., :3] ** 2
        scored = raw < (100 * system.units) ** 2 if system.fault == "markers" else ~np.isnan(raw)
        ratios = ((estimates - clean)[..., :3] ** 2).sum((0, 1), where=scored)
        ratios /= raw.sum((0, 1), where=scored)
        found[name] = float(ratios.max())
        found.setdefault("best", float(ratios.min()))
    return found
