"""Linear-Gaussian systems against their Kalman filters, and the pendulum against its sensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma.csr import CausalStateFilter, estimate_noise
from worldlemma.envs import LinearSystem, random_rollouts

Array = NDArray[Any]


def _random_system(states: int, channels: int, actions: int, radius: float) -> LinearSystem:
    """Dense in every matrix, so that channels and their errors are correlated."""
    generator = np.random.default_rng(states)
    rotation = np.linalg.qr(generator.standard_normal((states, states)))[0]
    root = 0.15 * generator.standard_normal((states, states)) / np.sqrt(states)
    return LinearSystem(
        transition=radius * rotation,
        control=0.4 * generator.standard_normal((states, actions)),
        observation=generator.standard_normal((channels, states)) / np.sqrt(states),
        process_covariance=root @ root.T,
        initial_covariance=np.eye(states),
    )


def _slow_drift() -> LinearSystem:
    one = np.ones((1, 1))
    return LinearSystem(0.995 * one, 0.05 * one, one, 0.03**2 * one, 0.2 * one)


def _double_integrator() -> LinearSystem:
    transition, control = np.array([[1, 0.1], [0, 1]]), np.array([[0], [0.1]])
    return LinearSystem(transition, control, np.eye(2)[:1], np.diag([1e-4, 1e-3]), np.eye(2))


SYSTEMS: dict[str, tuple[Callable[[], LinearSystem], Any]] = {
    "oscillators": (LinearSystem.oscillators, 0.5),
    "oscillators, noise 0.1": (LinearSystem.oscillators, 0.1),
    "oscillators, noise 2": (LinearSystem.oscillators, 2.0),
    "dense, 6 states": (lambda: _random_system(6, 3, 2, 0.95), [0.2, 0.5, 1.0]),
    "dense, 12 channels": (lambda: _random_system(4, 12, 1, 0.9), 0.5),
    "slow drift": (_slow_drift, 1.0),
    "double integrator": (_double_integrator, 0.5),
}


def rollouts(task: str, episodes: int, noise: Any, seed: int, **options: Any) -> list[Array]:
    """Noisy observations, actions, rewards and clean observations, under random actions."""
    found = random_rollouts(task, episodes=episodes, noise=noise, seed=seed, **options)
    fields = ("observations", "actions", "rewards", "clean_observations")
    return [np.stack([getattr(rollout, name) for rollout in found]) for name in fields]


def _errors(
    system: LinearSystem | None,
    episodes: int,
    noise: Any,
    seed: int,
    updates: int | None,
    options: dict[str, Any],
) -> dict[str, float]:
    """Mean squared errors on a linear system, or without one on the pendulum."""
    task = "LinearGaussian" if system else "Pendulum-P"
    setting = {"system": system, "reward_noise": 0.1} if system else {}
    observations, actions, rewards, _ = rollouts(task, episodes, noise, 2 * seed, **setting)
    sizes = observations.shape[-1], actions.shape[-1]
    model = CausalStateFilter(*sizes, noise_std=noise, seed=seed, **options)
    model.fit(observations, actions, rewards, updates=updates)
    noisy, actions, _, clean = rollouts(task, 60, noise, 2 * seed + 1, **setting)
    estimates = {"raw": noisy, "error": model.denoise(noisy, actions)}
    if system:
        estimates["kalman"] = system.kalman_filter(noisy, actions, noise_std=noise)
    return {name: float(np.mean((values - clean) ** 2)) for name, values in estimates.items()}


def measure_linear(
    name: str, seed: int, *, episodes: int = 200, updates: int | None = None, **options: Any
) -> dict[str, float]:
    """Mean squared errors on fresh episodes, and the filter's over the Kalman filter's."""
    build, noise = SYSTEMS[name]
    errors = _errors(build(), episodes, noise, seed, updates, options)
    return {**errors, "ratio": errors["error"] / errors["kalman"]}


def measure_noise(name: str, seed: int, *, episodes: int = 200) -> dict[str, float]:
    """The relative error of the estimated noise, in the worst channel."""
    build, noise = SYSTEMS[name]
    observations, actions, *_ = rollouts(
        "LinearGaussian", episodes, noise, seed, system=build(), reward_noise=0.1
    )
    return {"error": float(np.abs(estimate_noise(observations, actions) / noise - 1).max())}


def measure_pendulum(
    seed: int, *, episodes: int = 100, updates: int | None = None, **options: Any
) -> dict[str, float]:
    """Mean squared errors on fresh episodes at noise 0.5, and the sensor's over the filter's."""
    errors = _errors(None, episodes, 0.5, seed, updates, options)
    return {**errors, "gain": errors["raw"] / errors["error"]}
