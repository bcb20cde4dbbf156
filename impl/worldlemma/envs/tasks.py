"""The table of tasks, and their registration with Gymnasium."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from worldlemma._core.errors import InputError
from worldlemma.envs.bullet import BulletRobot
from worldlemma.envs.distractors import Distractors, DistractorsLike, with_distractors
from worldlemma.envs.linear import LinearGaussianEnv
from worldlemma.envs.pendulum import PendulumEnv
from worldlemma.envs.wrappers import (
    Env,
    FaultyObservation,
    KeepChannels,
    NoisyObservation,
    NoisyReward,
)


@dataclass(frozen=True)
class Task:
    """A body, what is seen of it, and the time limit."""

    body: str
    channels: tuple[int, ...] | None
    """The observed channels of the body's own observation. None keeps all of them."""
    max_steps: int
    size: int | None = None
    """The length of the body's own observation, where the channels depend on its layout."""


def _views(body: str, size: int, velocities: tuple[int, ...], max_steps: int) -> dict[str, Task]:
    """The whole observation, all but the velocities (-P), and the velocities alone (-V)."""
    positions = tuple(channel for channel in range(size) if channel not in velocities)
    return {
        body: Task(body, None, max_steps, size),
        f"{body}-P": Task(body, positions, max_steps, size),
        f"{body}-V": Task(body, velocities, max_steps, size),
    }


def _robot_views(body: str, *, joints: int, feet: int) -> dict[str, Task]:
    """A robot shows height, heading (2), velocity (3), roll and pitch; then each joint's angle
    and speed; then each foot's contact."""
    velocities = (3, 4, 5, *range(9, 8 + 2 * joints, 2))
    return _views(body, 8 + 2 * joints + feet, velocities, max_steps=1000)


_TASKS = {
    **_views("Pendulum", 3, velocities=(2,), max_steps=200),
    **_robot_views("Hopper", joints=3, feet=1),
    **_robot_views("Walker", joints=6, feet=2),
    **_robot_views("Ant", joints=8, feet=4),
    "LinearGaussian": Task("LinearGaussian", None, max_steps=100),
}

CONTROL_TASKS = tuple(_TASKS)
"""The names of the tasks with vector observations and continuous actions."""

PIXEL_TASKS = ("Catch", "Crafter", "Pong")
"""The names of the tasks with frames and discrete actions, for world models."""

_BULLET_ADVICE = (
    " PyBullet's own pybullet_envs needs the old Gym. Its robots are the tasks Hopper, Walker and"
    " Ant here, through pybullet_envs_gymnasium, which comes with the 'bullet' extra."
)


def body_of(task: str) -> str | None:
    """What a control task is a view of, such as "Hopper"; None for any other environment."""
    return _TASKS[task].body if task in _TASKS else None


def make_env(
    task: str,
    *,
    noise: ArrayLike = 0.0,
    reward_noise: float | None = None,
    distractors: DistractorsLike = None,
    spikes: float = 0.0,
    gaps: float = 0.0,
    **options: Any,
) -> Env:
    """A task with its time limit and noise.

    Args:
        task: One of `CONTROL_TASKS`, such as "Hopper-P"; or the id of any Gymnasium environment
            with vector observations and a time limit. "module:id" imports the module first.
        noise: Standard deviation of the observation noise: one value or one per channel.
        reward_noise: That of the reward noise. By default `noise`, as in the CSR-ADM paper,
            or 0 when `noise` is given per channel.
        distractors: Channels to add that do not matter: a `Distractors`, or a dictionary of its
            fields. They get the observation noise too.
        spikes: The chance that a reading is off by 2 to 8.
        gaps: The chance that it is missing, and so NaN.
        options: For `gymnasium.make`: `render_mode`, `max_episode_steps`, or LinearGaussian's
            `system`.
    """
    if task in _TASKS:
        options |= {"noise": noise, "reward_noise": reward_noise, "spikes": spikes, "gaps": gaps}
        if distractors is not None:
            # As a dictionary, so that Gymnasium can write the spec as JSON.
            options["distractors"] = (
                asdict(distractors) if isinstance(distractors, Distractors) else distractors
            )
        return gymnasium.make(f"worldlemma/{task}-v0", **options)
    advice = _BULLET_ADVICE if "BulletEnv" in task else ""
    if task.capitalize() in PIXEL_TASKS:
        raise InputError(f"{task} shows frames, and takes no noise. Use gymnasium.make for it.")
    if task not in gymnasium.registry and task.count(":") != 1:
        raise InputError(
            f"Unknown task {task!r}. Use a Gymnasium id, or one of {', '.join(CONTROL_TASKS)}; "
            f"or, for a world model, {', '.join(PIXEL_TASKS)}.{advice}"
        )
    try:
        env = gymnasium.make(task, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {task}: {error}{advice}") from error
    noisy = _spoiled(with_distractors(env, distractors), noise, reward_noise, spikes, gaps)
    if env.spec is None or env.spec.max_episode_steps is None:
        raise InputError(f"{task} has no time limit. Register it with max_episode_steps.")
    return noisy


def _spoiled(env: Env, noise: ArrayLike, reward_noise: Any, spikes: float, gaps: float) -> Env:
    if reward_noise is None:
        reward_noise = 0.0 if np.iterable(noise) else noise
    env = NoisyObservation(env, noise)
    return NoisyReward(
        FaultyObservation(env, spikes, gaps) if spikes or gaps else env, reward_noise
    )


def _build(
    task: str,
    noise: Any = 0.0,
    reward_noise: float | None = None,
    distractors: DistractorsLike = None,
    spikes: float = 0.0,
    gaps: float = 0.0,
    **options: Any,
) -> Env:
    """Gymnasium's entry point to every control task."""
    entry = _TASKS[task]
    env: Env
    if entry.body == "Pendulum":
        env = PendulumEnv(**options)
    elif entry.body == "LinearGaussian":
        env = LinearGaussianEnv(**options)
    else:
        env = BulletRobot(entry.body, **options)
        if (shape := env.observation_space.shape or (0,)) != (entry.size,):
            env.close()
            raise InputError(
                f"This {entry.body} shows {shape[0]} channels, where {entry.size} were expected. "
                "Install the version of pybullet_envs_gymnasium that the 'bullet' extra asks for."
            )
    if entry.channels is not None:
        env = KeepChannels(env, entry.channels)
    return _spoiled(with_distractors(env, distractors), noise, reward_noise, spikes, gaps)


# Gymnasium reads this from the entry point, and then provides "rgb_array_list" and "human" itself.
_build.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]


def register_tasks() -> None:
    """Register each task as `worldlemma/NAME-v0`."""
    for name, task in _TASKS.items():
        gymnasium.register(
            f"worldlemma/{name}-v0",
            entry_point=f"{__name__}:{_build.__name__}",
            max_episode_steps=task.max_steps,
            kwargs={"task": name},
        )
    for name in PIXEL_TASKS:
        entry_point = f"worldlemma.envs.{name.lower()}:{name}Env"
        gymnasium.register(f"worldlemma/{name}-v0", entry_point=entry_point)
