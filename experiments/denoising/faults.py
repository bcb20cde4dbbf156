"""Faulty sensors and unseen states: the filter with its defaults, against two peers.

No method is told the noise. Each is fitted on one kind of experience, and may then meet another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

from experiments.denoising import peers
from worldlemma.csr import CausalStateFilter
from worldlemma.tables import read_table

Array = NDArray[Any]

_PEER_STEPS = 1500  # pykalman's EM takes one unbroken episode, and about 10 ms a step
_NINETY_PERCENT = 1.645


class Clean(NamedTuple):
    """Episodes without noise."""

    observations: list[Array]
    actions: list[Array]
    times: list[Array] | None = None


@dataclass(frozen=True)
class Sensor:
    """Gaussian noise; a share of readings off by 13 to 53 times as much; and a share missing."""

    noise_std: tuple[float, ...]
    spikes: float = 0.0
    missing: float = 0.0

    def read(self, clean: Array, random: np.random.Generator) -> Array:
        heights = random.choice([-1, 1], clean.shape) * random.uniform(2, 8, clean.shape) / 0.15
        errors = random.normal(size=clean.shape) + heights * (
            random.random(clean.shape) < self.spikes
        )
        readings = clean + errors * self.noise_std
        return np.where(random.random(clean.shape) < self.missing, np.nan, readings)


def play(task: str, episodes: int, steps: int, seed: int, *, pumping: bool = False) -> Clean:
    """Random actions, or full force along the velocity, which reaches states that those do not."""
    env, played = gymnasium.make(task, max_episode_steps=steps), Clean([], [])
    env.action_space.seed(seed)
    for episode in range(episodes):
        observation, ended, rows = env.reset(seed=1000 * seed + episode)[0], False, []
        while not ended:
            action = env.action_space.sample()
            if pumping:
                action = np.full_like(action, 2 if observation[-1] >= 0 else -2)
                action = action.clip(env.action_space.low, env.action_space.high)  # type: ignore[attr-defined]
            rows.append((observation, action))
            observation, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
        played.observations.append(np.array([row[0] for row in rows], float))
        played.actions.append(np.array([row[1] for row in rows], float))
    return played


def recording(path: Path) -> Clean:
    """A real pendulum's position and velocity, under its measured torque."""
    table = read_table(path)
    names = ("time", "position", "velocity", "torque")
    time, *state, torque = (table.numbers(table.find(name), finite=True) for name in names)
    return Clean([np.stack(state, 1)], [torque[:, None]], [time])


def compare(
    seen: Clean,
    unbroken: Array,
    sensor: Sensor,
    trials: dict[str, tuple[Clean, Sensor]],
    seed: int,
    updates: int | None = None,
) -> Iterator[tuple[str, dict[str, float]]]:
    """Fit every method once, and score it on each trial.

    Errors are mean squared, over the Gaussian noise's variance, and averaged over the channels.
    The raw error counts only the readings that exist.
    """
    random = np.random.default_rng(seed)
    readings = [sensor.read(each, random) for each in seen.observations]
    causal = CausalStateFilter(len(sensor.noise_std), 1, seed=seed)
    causal.fit(readings, seen.actions, None, times=seen.times, updates=updates)
    episode = sensor.read(unbroken, random)
    rivals = {
        "pykalman": peers.kalman_by_em(episode, dynamics=True),
        "pykalman_trend": peers.kalman_by_em(episode, dynamics=False),
        "hampel": peers.hampel_and_average(readings[:10], seen.observations[:10]),
    }
    for name, (trial, used) in trials.items():
        readings, clean = (
            [used.read(each, random) for each in trial.observations],
            np.vstack(trial.observations),
        )
        estimates, std = causal.denoise_with_std(readings, trial.actions, times=trial.times)
        found = {"raw": readings, "error": estimates}
        found |= {peer: [run(each) for each in readings] for peer, run in rivals.items()}
        errors = {
            key: np.nanmean(((np.vstack(values) - clean) / used.noise_std) ** 2, 0)
            for key, values in found.items()
        }
        covered = np.abs(np.vstack(estimates) - clean) < _NINETY_PERCENT * np.vstack(std)
        extras = {"worst": errors["error"].max(), "coverage": covered.mean()}
        yield name, {key: float(np.mean(value)) for key, value in (errors | extras).items()}


Comparison = Callable[[int], Iterator[tuple[str, dict[str, float]]]]
"""Gives the rows of one seed."""


def _pendulum(name: str, sensor: Sensor) -> Comparison:
    def run(seed: int) -> Iterator[tuple[str, dict[str, float]]]:
        task, first = "Pendulum-v1", 10 * seed + 10
        fresh, trials = play(task, 20, 200, first + 1), {}
        trials[f"Pendulum, {name}"] = fresh, sensor
        if not sensor.spikes and not sensor.missing:
            trials |= {
                "the same, then spinning": (play(task, 10, 200, first + 2, pumping=True), sensor),
                "the same, then noise ÷ 3": (fresh, Sensor((0.05,) * 3)),
                "the same, then noise × 3": (fresh, Sensor((0.45,) * 3)),
                "the same, then 15% missing": (fresh, replace(sensor, missing=0.15)),
            }
        unbroken = play(task, 1, _PEER_STEPS, first + 3).observations[0]
        return compare(play(task, 50, 200, first), unbroken, sensor, trials, seed)

    return run


def _mountain_car(seed: int) -> Iterator[tuple[str, dict[str, float]]]:
    task, first, sensor = "MountainCarContinuous-v0", 10 * seed + 10, Sensor((0.02, 0.002))
    seen, solved = play(task, 10, 999, first), play(task, 20, 999, first + 1, pumping=True)
    trials = {"MountainCar, random play, then solved": (solved, sensor)}
    return compare(seen, max(seen.observations, key=len), sensor, trials, seed)


def simulated() -> list[Comparison]:
    plain = Sensor((0.15,) * 3)
    sensors = {
        "noise 0.15": plain,
        "3% spikes": replace(plain, spikes=0.03),
        "15% missing": replace(plain, missing=0.15),
        "3% spikes, 10% missing": replace(plain, spikes=0.03, missing=0.1),
    }
    return [*(_pendulum(*each) for each in sensors.items()), _mountain_car]


def recorded(folder: Path) -> list[Comparison]:
    """Fitted on the recording of one controller, and used on that of the other."""
    files = {"energy shaping": "pendulum-energy-shaping.csv", "SAC": "pendulum-sac.csv"}
    logs = {name: recording(folder / file) for name, file in files.items()}
    plain = Sensor((0.05, 0.5))

    def comparison(first: str, second: str, sensor: Sensor, note: str) -> Comparison:
        trials = {f"{first} → {second}{note}": (logs[second], sensor)}
        unbroken = logs[first].observations[0][:_PEER_STEPS]
        return lambda seed: compare(logs[first], unbroken, sensor, trials, seed)

    sensors = {"": plain, ", 3% spikes, 10% missing": replace(plain, spikes=0.03, missing=0.1)}
    return [
        comparison(first, second, sensor, note)
        for note, sensor in sensors.items()
        for first, second in (tuple(files), tuple(files)[::-1])
    ]
