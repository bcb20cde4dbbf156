"""A task that can be solved on paper, and its exact agent, with parts to break or take away.

The position moves as x' = 0.9 x + 0.5 a + noise and earns −x'². Any step may be terminal, which
the observation (x, alive) shows. The policy is a = −x + noise.
"""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from torch.distributions import Normal

from worldlemma.protocols import Checkpoint, Run, Trace, Traits
from worldlemma.runs import load_frames

KEEP, PUSH, NOISE, EXPLORE, END, DISCOUNT, BLUR = 0.9, 0.5, 0.1, 0.6, 0.04, 0.9, 0.01


def experience(steps=6000, seed=0, policy=None):
    """Arrays for `load_frames`. Row t holds the action that led to observation t."""
    random, rows, x, alive = np.random.default_rng(seed), [], 0.0, False
    for _ in range(steps):
        if not alive:
            x, alive = random.normal(), True
            rows.append((x, 1, 0, 0, True, False))
            continue
        action = policy(x) if policy else -x + EXPLORE * random.normal()
        x, alive = KEEP * x + PUSH * action + NOISE * random.normal(), random.random() >= END
        rows.append((x, alive, action, -(x**2), False, not alive))
    x, alive, action, reward, first, terminal = np.array(rows, np.float32).T
    return {
        "observation": np.stack([x, alive], 1),
        "prev_action": action[:, None],
        "reward": reward,
        "is_first": first > 0,
        "is_terminal": terminal > 0,
    }


class Env(gymnasium.Env):
    """The same task, to be played."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal()
        return np.float32([self.x, 1]), {}

    def step(self, action):
        self.x = KEEP * self.x + PUSH * float(action[0]) + NOISE * self.np_random.normal()
        alive = self.np_random.random() >= END
        return np.float32([self.x, alive]), -(self.x**2), not alive, False, {}


def exact_value(state):
    """V = −(p x² + c) while alive, from V(x) = E[−x'² + γ (1 − END) V(x')]."""
    shrink, added = (KEEP - PUSH) ** 2, (PUSH * EXPLORE) ** 2 + NOISE**2
    lasting = DISCOUNT * (1 - END)
    p = shrink / (1 - lasting * shrink)
    c = added * (1 + lasting * p) / (1 - lasting)
    return -(p * state[:, 0] ** 2 + c) * state[:, 1]


def exact_step(state, action):
    x = KEEP * state[:, 0] + PUSH * action[:, 0] + NOISE * torch.randn_like(state[:, 0])
    return torch.stack([x, (torch.rand_like(x) >= END).float()], 1)


def agent(**changes):
    """The exact agent, whose state is the observation. A change to None takes that part away."""
    parts = {
        "encode": lambda inputs: inputs,
        "posterior": lambda inputs, _context: inputs,
        "imagine": exact_step,
        "decode": lambda state: state,
        "predict_reward": lambda state: -(state[:, 0] ** 2),
        "predict_continuation": lambda state: state[:, 1].clamp(0, 1),
        "policy": lambda state: Normal(-state[:, :1], EXPLORE),
        "value": exact_value,
        "traits": Traits(discount=DISCOUNT),
        "blur": BLUR,
    } | changes
    made = SimpleNamespace(**{name: part for name, part in parts.items() if part is not None})

    def trace(inputs, actions, _rewards, _is_first):
        state = made.encode(inputs.flatten(0, 1)).view_as(inputs)
        mean, guess = state[..., :1], KEEP * state[..., :1].roll(1, 1) + PUSH * actions
        decoded = made.decode(state.flatten(0, 1)).view_as(inputs) if parts["decode"] else None
        beliefs = (
            Normal(x, s, validate_args=False)
            for x, s in ((mean, made.blur), (guess, max(NOISE, made.blur)))
        )
        return Trace(state, mean, guess, decoded, state=state, beliefs=tuple(beliefs))

    made.trace = trace
    return made


def run_of(folder, *agents, arrays=None, updates=None, **fields):
    """A run with a checkpoint for each agent, at steps 1,000, 2,000 and so on."""
    np.savez(folder / "replay.npz", **(experience() if arrays is None else arrays))
    checkpoints = []
    for place, made in enumerate(agents, start=1):
        (file := folder / f"weights-{place}").write_text(str(place))
        checkpoints.append(Checkpoint(1000 * place, file, lambda made=made: made, updates))
    return Run(folder, "drift", tuple(checkpoints), load_frames(folder / "replay.npz"), **fields)
