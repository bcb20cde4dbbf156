"""PyBullet's ports of the Roboschool robots, made quiet and repeatable."""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

from worldlemma._core.errors import import_extra
from worldlemma.envs.stride import CLIPPED_AT, Stride

_CLASSES = {"Hopper": "HopperBulletEnv", "Walker": "Walker2DBulletEnv", "Ant": "AntBulletEnv"}


class _PrivateSimulation:
    """PyBullet's functions, bound to a simulation of our own in this process.

    It replaces the robots' default client, which prints on stdout and first tries to join any
    simulation that the machine has in shared memory.
    """

    def __init__(self) -> None:
        self._pybullet = import_extra("pybullet", extra="bullet")
        self.id = self._pybullet.connect(self._pybullet.DIRECT)
        self.disconnect = weakref.finalize(self, self._pybullet.disconnect, self.id)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._pybullet, name)
        if callable(member):
            member = functools.partial(member, physicsClientId=self.id)
        setattr(self, name, member)
        return member


class BulletRobot(gymnasium.Env[NDArray[np.float32], NDArray[np.float32]]):
    """Hopper, Walker or Ant with its whole observation. An episode depends on its seed alone.

    A simulation cannot be pickled, so a copy builds its own and plays the episode again.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}  # noqa: RUF012

    def __init__(self, robot: str, *, render_mode: str | None = None) -> None:
        package = import_extra("pybullet_envs_gymnasium.gym_locomotion_envs", extra="bullet")
        self._robot, self.render_mode = robot, render_mode
        self._start: np.random.Generator | None = None
        self._actions: list[NDArray[np.float32]] = []
        self._task = getattr(package, _CLASSES[robot])(render_mode="rgb_array")
        self._simulation = _PrivateSimulation()
        self._simulation.setPhysicsEngineParameter(deterministicOverlappingPairs=1)
        self._task._p = self._simulation
        self._task.physicsClientId = self._simulation.id
        self._task.ownsPhysicsClient = True
        # This moves only a window's camera, and PyBullet looks for that in simulation 0.
        self._task.camera_adjust = lambda: None
        # The first reset measures the robot's position before the floor is counted among its
        # parts, and later ones after, so a first episode would differ from its own repeat.
        self._task.reset(seed=0)
        self._stride = Stride(self._task, self._simulation)
        self.action_space = self._task.action_space
        self.observation_space = Box(-CLIPPED_AT, CLIPPED_AT, self._task.observation_space.shape)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        self._start, self._actions = copy.deepcopy(self.np_random), []
        self._task.robot.np_random = self.np_random
        return self._task.reset()[0], {}

    def step(
        self, action: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        self._actions.append(np.array(action))
        if self.render_mode is None:
            return *self._stride.take(self._actions[-1]), False, {}
        observation, reward, fell, _, _ = self._task.step(self._actions[-1])  # moves the camera
        return observation, float(reward), fell, False, {}

    def render(self) -> Any:
        return self._task.render() if self.render_mode == "rgb_array" else None

    def __getstate__(self) -> dict[str, Any]:
        simulated = ("_task", "_simulation", "_stride")
        return {key: x for key, x in vars(self).items() if key not in simulated}

    def __setstate__(self, state: dict[str, Any]) -> None:
        BulletRobot.__init__(self, state["_robot"])
        if state["_start"] is not None:
            self.np_random = copy.deepcopy(state["_start"])
            self.reset()
            for action in state["_actions"]:
                self.step(action)
        vars(self).update(state)

    def close(self) -> None:
        self._simulation.disconnect()
