"""One step of a PyBullet robot, in a few calls of the simulator.

The robots' own `step` asks for every link and joint by itself, and spends several times as long in
Python as in physics. This one gives the same numbers, to which a test holds it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError

CLIPPED_AT = 5.0
_BODY_SPEED, _JOINT_SPEED, _AT_LIMIT = 0.3, 0.1, np.float32(0.99)


class Stride:
    """Steps `task`, a locomotion task of pybullet_envs_gymnasium that has been reset."""

    def __init__(self, task: Any, simulation: Any) -> None:
        self._task, self._robot, self._simulation = task, task.robot, simulation
        robot, torso = task.robot, task.robot.robot_body
        self._body, self._torso = torso.bodies[torso.bodyIndex], torso.bodyPartIndex
        self._joints = [joint.jointIndex for joint in robot.ordered_joints]
        self._torques = [robot.power * joint.power_coef for joint in robot.ordered_joints]
        self._limits = [(joint.lowerLimit, joint.upperLimit) for joint in robot.ordered_joints]
        self._feet = [foot.bodyPartIndex for foot in robot.feet]
        # The robot's position is a mean over its parts, among which the floor is counted.
        parts = [(part.bodies[part.bodyIndex], part.bodyPartIndex) for part in robot.parts.values()]
        self._links = [link for body, link in parts if body == self._body and link >= 0]
        self._bases = [body for body, link in parts if link < 0]

    def take(self, action: NDArray[np.float32]) -> tuple[NDArray[np.float32], float, bool]:
        """The observation, the reward, and whether the robot has fallen."""
        task, robot, simulation = self._task, self._robot, self._simulation
        wanted = action.tolist()
        if len(wanted) != len(self._joints) or not math.isfinite(sum(wanted)):
            raise InputError(f"The action is {action}. Give {len(self._joints)} finite numbers.")
        forces = [most * min(max(x, -1), 1) for most, x in zip(self._torques, wanted, strict=True)]
        simulation.setJointMotorControlArray(
            self._body, self._joints, simulation.TORQUE_CONTROL, forces=forces
        )
        simulation.stepSimulation()

        height, (roll, pitch, yaw), (along, across, up) = self._torso_state()
        ahead, aside = self._to_target()
        bearing, cos, sin = math.atan2(aside, ahead) - yaw, math.cos(yaw), math.sin(yaw)
        speeds = cos * along + sin * across, cos * across - sin * along, up
        values = [height - robot.initial_z, math.sin(bearing), math.cos(bearing)]
        values += [*(_BODY_SPEED * speed for speed in speeds), roll, pitch]
        states = simulation.getJointStates(self._body, self._joints)
        for (low, high), (angle, speed, _, _) in zip(self._limits, states, strict=True):
            values += [2 * (angle - low) / (high - low) - 1, _JOINT_SPEED * speed]
        # The feet's contacts are shown one step late.
        state = np.array([*values, *robot.feet_contact.tolist()], np.float32)
        contacts = simulation.getContactPoints(self._body)
        grounded = {point[3] for point in contacts if (point[2], point[4]) in task.ground_ids}
        robot.feet_contact[:] = [foot in grounded for foot in self._feet]

        joints, count = state[8 : len(values)], len(wanted)
        before, task.potential = task.potential, -math.hypot(ahead, aside) / task.scene.dt
        alive = robot.alive_bonus(state[0] + robot.initial_z, pitch)
        reward = (
            alive
            + (task.potential - before)
            + task.electricity_cost * float(np.abs(action * joints[1::2]).sum()) / count
            + task.stall_torque_cost * sum(x * x for x in wanted) / count
            + task.joints_at_limit_cost * np.count_nonzero(np.abs(joints[::2]) > _AT_LIMIT)
        )
        fell = alive < 0 or math.isnan(sum(values))
        return np.minimum(np.maximum(state, -CLIPPED_AT), CLIPPED_AT), float(reward), fell

    def _torso_state(self) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
        """Its height, its roll, pitch and yaw, and its velocity."""
        simulation = self._simulation
        if self._torso < 0:
            position, orientation = simulation.getBasePositionAndOrientation(self._body)
            velocity = simulation.getBaseVelocity(self._body)[0]
        else:
            state = simulation.getLinkState(self._body, self._torso, computeLinkVelocity=1)
            position, orientation, velocity = state[0], state[1], state[6]
        return position[2], simulation.getEulerFromQuaternion(orientation), velocity

    def _to_target(self) -> tuple[float, float]:
        simulation, robot = self._simulation, self._robot
        places = [state[0] for state in simulation.getLinkStates(self._body, self._links)]
        places += [simulation.getBasePositionAndOrientation(body)[0] for body in self._bases]
        x, y, _ = (sum(column) / len(places) for column in zip(*places, strict=True))
        return robot.walk_target_x - x, robot.walk_target_y - y
