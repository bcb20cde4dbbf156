"""A linear-Gaussian system, whose Kalman filter is the best that any denoiser can do.

Shape letters: N episodes, T time, S states, A actions, D observed channels.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError
from worldlemma.envs.wrappers import checked_noise

Matrix = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class LinearSystem:
    """s' = F s + G a + w and x = H s, with w ~ N(0, Q) and the first state ~ N(0, P)."""

    transition: Matrix
    """F, (S, S)."""
    control: Matrix
    """G, (S, A)."""
    observation: Matrix
    """H, (D, S)."""
    process_covariance: Matrix
    """Q, (S, S)."""
    initial_covariance: Matrix
    """P, (S, S)."""

    def __post_init__(self) -> None:
        for field in fields(self):
            matrix = np.array(getattr(self, field.name), dtype=np.float64)
            if matrix.ndim != 2 or not np.isfinite(matrix).all():
                raise InputError(f"{field.name} must be a matrix of finite numbers.")
            object.__setattr__(self, field.name, matrix)
        states = len(self.transition)
        squares = (self.transition, self.process_covariance, self.initial_covariance)
        sides = {len(self.control), self.observation.shape[1]}.union(*(m.shape for m in squares))
        if sides != {states}:
            shapes = ", ".join(f"{f.name} {getattr(self, f.name).shape}" for f in fields(self))
            raise InputError(f"Got {shapes}. They must be (S, S), (S, A), (D, S), (S, S), (S, S).")
        for covariance in squares[1:]:
            if not np.allclose(covariance, covariance.T) or _is_indefinite(covariance):
                raise InputError("Both covariances must be symmetric and positive semidefinite.")

    @classmethod
    def oscillators(cls) -> LinearSystem:
        """Two damped oscillators, each pushed by one action, whose velocities are hidden."""
        transition = np.zeros((4, 4))
        for start, radians_per_step in ((0, 0.2), (2, 0.35)):
            cos, sin = np.cos(radians_per_step), np.sin(radians_per_step)
            transition[start : start + 2, start : start + 2] = [[cos, sin], [-sin, cos]]
        positions, velocities = np.eye(4)[0::2], np.eye(4)[1::2]
        return cls(
            transition=0.97 * transition,
            control=0.3 * velocities.T,
            observation=positions,
            process_covariance=0.1**2 * np.eye(4),
            initial_covariance=0.65**2 * np.eye(4),  # close to stationary under random actions
        )

    def kalman_filter(
        self, observations: ArrayLike, actions: ArrayLike, *, noise_std: ArrayLike
    ) -> NDArray[np.float64]:
        """E[x_t | o_0..o_t, a_0..a_{t-1}] for o = x + noise: the least-squares denoiser.

        Args:
            observations: Noisy, (N, T, D), each episode from its first step.
            actions: (N, T, A). Action t follows observation t.
            noise_std: Of the observation noise: one value or one per channel.

        Returns:
            Shape (N, T, D).
        """
        F, G, H = self.transition, self.control, self.observation
        seen, taken = np.asarray(observations, np.float64), np.asarray(actions, np.float64)
        if seen.shape[2:] != (len(H),) or taken.shape != (*seen.shape[:2], G.shape[1]):
            raise InputError(
                f"Got observations {seen.shape} and actions {taken.shape}. "
                f"They must be (N, T, {len(H)}) and (N, T, {G.shape[1]})."
            )
        if not (np.isfinite(seen).all() and np.isfinite(taken).all()):
            raise InputError("The observations and actions must be finite.")
        R = np.diag(checked_noise(noise_std, len(H)) ** 2)
        mean, P = np.zeros((len(seen), len(F))), self.initial_covariance
        denoised = np.empty_like(seen)
        for t in range(seen.shape[1]):
            gain = P @ H.T @ np.linalg.pinv(H @ P @ H.T + R, hermitian=True)
            mean = mean + (seen[:, t] - mean @ H.T) @ gain.T
            denoised[:, t] = mean @ H.T
            mean = mean @ F.T + taken[:, t] @ G.T
            P = F @ (P - gain @ H @ P) @ F.T + self.process_covariance
        return denoised


def _is_indefinite(covariance: Matrix) -> bool:
    values = np.linalg.eigvalsh(covariance)
    return bool(values[0] < -1e-10 * abs(values[-1]))


def _square_root(covariance: Matrix) -> Matrix:
    """L with L Lᵀ = covariance. Unlike Cholesky's, it exists for a singular one."""
    values, vectors = np.linalg.eigh(covariance)
    return np.asarray(vectors * np.sqrt(values.clip(min=0)))


class LinearGaussianEnv(gymnasium.Env[NDArray[np.float32], NDArray[np.float32]]):
    """Hold a `LinearSystem` at the origin: the reward is -|x|² - 0.01 |a|², for a in [-1, 1]."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(
        self, system: LinearSystem | None = None, *, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode
        if not isinstance(system, LinearSystem | None):
            raise InputError(f"system is a {type(system).__name__}. Pass a LinearSystem.")
        self.system = system or LinearSystem.oscillators()
        self.observation_space = Box(-np.inf, np.inf, (len(self.system.observation),))
        self.action_space = Box(-1.0, 1.0, (self.system.control.shape[1],))
        self._initial_scale = _square_root(self.system.initial_covariance)
        self._process_scale = _square_root(self.system.process_covariance)
        self._state = np.zeros(len(self.system.transition))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._draw(self._initial_scale)
        return self._observe(), {}

    def step(
        self, action: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        push, position = np.clip(action, -1, 1), self._observe()
        reward = -float(position @ position + 0.01 * push @ push)
        drift = self.system.transition @ self._state + self.system.control @ push
        self._state = drift + self._draw(self._process_scale)
        return self._observe(), reward, False, False, {}

    def render(self) -> Any:
        """A bar from the middle for each observed channel. The picture spans -3 to 3."""
        if self.render_mode is None:
            return None
        x, ends = np.linspace(-3, 3, 192), self._observe().repeat(16)[:, None]
        inside = (np.minimum(ends, 0) <= x) & (x <= np.maximum(ends, 0))
        return np.where(inside[..., None], (0, 114, 178), 255).astype(np.uint8)

    def _draw(self, scale: Matrix) -> NDArray[np.float64]:
        return scale @ self.np_random.standard_normal(len(scale))

    def _observe(self) -> NDArray[np.float32]:
        return (self.system.observation @ self._state).astype(np.float32)
