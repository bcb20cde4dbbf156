"""Stable-Baselines3's buffers, fed as its own algorithms feed them."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from properties.product.spec.libraries.findings import findings, matching
from worldlemma_spec.contracts.replay import FIELDS

buffers = pytest.importorskip("stable_baselines3.common.buffers")
LINE = Box(-np.inf, np.inf, (1,))


def gae(rewards, values, next_values, terminated, truncated, *, gamma, lam, as_ppo_does=True):
    """The buffer knows one flag. At a time limit, PPO adds the last value to the reward itself."""
    done = terminated | truncated
    buffer = buffers.RolloutBuffer(len(rewards), LINE, LINE, "cpu", gae_lambda=lam, gamma=gamma)
    buffer.rewards[:, 0] = rewards + as_ppo_does * gamma * next_values * (truncated & ~terminated)
    buffer.values[:, 0], buffer.episode_starts[1:, 0] = values, done[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(next_values[-1:]), done[-1:])
    return buffer.advantages[:, 0]


def fill(buffer, observations, actions, rewards, next_observations, terminated, truncated):
    """SB3's vector environments report one flag, and a time limit in `info`."""
    for t in range(len(rewards)):
        step = observations, next_observations, actions, rewards, terminated | truncated
        info = {"TimeLimit.truncated": truncated[t] and not terminated[t]}
        buffer.add(*(array[t : t + 1] for array in step), [info])
    return buffer


def replay(*steps, capacity, **options):
    batch = fill(buffers.ReplayBuffer(capacity, LINE, LINE, "cpu", **options), *steps).sample(400)
    columns = batch.observations, batch.actions, batch.rewards, batch.next_observations, batch.dones
    return {name: column[:, 0] for name, column in zip(FIELDS, columns, strict=True)}


def n_step(rewards, next_values, terminated, truncated, *, gamma, n):
    """Each observation is its step's number, and each next observation is its own value."""
    steps = np.arange(len(rewards))
    buffer = buffers.NStepReplayBuffer(len(steps), LINE, LINE, "cpu", n_steps=n, gamma=gamma)
    batch = fill(buffer, steps, steps, rewards, next_values, terminated, truncated).sample(1000)
    targets = batch.rewards + (1 - batch.dones) * batch.discounts * batch.next_observations
    return targets[np.unique(batch.observations, return_index=True)[1], 0]


@pytest.mark.parametrize("function", [gae, replay, n_step])
def test_the_buffers_conform(function):
    assert findings(function, function.__name__) == {}


def test_the_rollout_buffer_leaves_time_limits_to_its_caller():
    found = findings(partial(gae, as_ppo_does=False), "gae")
    assert found == matching(
        "treats truncation as termination", "bootstraps_at_truncation", "any_endings"
    )


def test_the_small_buffer_loses_last_observations_and_time_limits():
    small = partial(replay, optimize_memory_usage=True, handle_timeout_termination=False)
    found = findings(small, "replay")
    assert found["across_terminations"] == ["takes the reset for the next observation"]
    assert "across_truncations" in found
    assert "within_an_episode" not in found
