"""Small world models that learn offline and act by planning, so that their returns rise and fall.

The task is Gymnasium's LunarLander, with each action held for `REPEAT` frames. It needs
`pip install "gymnasium[box2d]"`. The experience is our own: a noisy copy of Gymnasium's pilot.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor
from torch.distributions import kl_divergence
from torch.nn import functional

from experiments.choice.experience import Array, Episode, as_rows, save_rows
from experiments.choice.lander import ACTIONS, MOTION, Lander, gaussian
from experiments.choice.rehearsal import random_plans
from worldlemma._core.storage import atomic_path

REPEAT, LONGEST = 4, 100
WIDTH, LATENT = 48, 8
BATCH, LENGTH, RATE = 32, 8, 8e-3
SAVED = range(250, 1201, 50)
"""The updates after which a checkpoint is saved."""
EPISODES, PLANS, HORIZON = 16, 32, 5
_REWARD_UNIT = 10.0


class Flight:
    """One episode, from its seed."""

    def __init__(self, seed: int) -> None:
        self.env: Any = gymnasium.make("LunarLander-v3", disable_env_checker=True).unwrapped
        self.seen = [self.env.reset(seed=seed)[0]]
        self.actions: list[int] = []
        self.rewards: list[float] = []
        self.terminal = False

    @property
    def over(self) -> bool:
        return self.terminal or len(self.actions) == LONGEST

    def act(self, action: int) -> None:
        earned = 0.0
        for _ in range(REPEAT):
            seen, reward, self.terminal, _, _ = self.env.step(action)
            earned += reward
            if self.terminal:
                break
        self.seen.append(seen)
        self.actions.append(action)
        self.rewards.append(earned)


def _piloted(count: int, random: np.random.Generator) -> list[Episode]:
    """Episodes in which up to 60% of the pilot's actions are replaced by random ones."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    episodes = []
    for noise in np.linspace(0, 0.6, count):
        flight = Flight(int(random.integers(EPISODES, 2**31)))
        while not flight.over:
            piloted = heuristic(flight.env, flight.seen[-1])  # type: ignore[no-untyped-call]
            flight.act(int(random.integers(ACTIONS)) if random.random() < noise else piloted)
        rewards = np.array(flight.rewards) / _REWARD_UNIT
        episodes.append(
            Episode(np.array(flight.seen), np.array(flight.actions), rewards, flight.terminal)
        )
    return episodes


def _loss(model: Lander, clips: dict[str, Tensor], spread: Tensor) -> Tensor:
    """The negative evidence lower bound, up to the weights of its terms."""
    seen, first = clips["observation"], clips["is_first"].clone()
    first[:, 0] = True
    trace = model.trace(seen, clips["prev_action"], clips["reward"], first)
    assert trace.reconstruction is not None
    assert trace.state is not None
    assert trace.reward is not None
    assert trace.beliefs is not None
    alive = 1 - clips["is_terminal"].float()
    later = (
        functional.smooth_l1_loss(trace.reward, clips["reward"], reduction="none", beta=0.3) * 20
        + functional.binary_cross_entropy(
            model.predict_continuation(trace.state), alive, reduction="none"
        )
        + 0.3 * kl_divergence(*trace.beliefs).sum(-1)
    )
    errors = ((trace.reconstruction - seen) / spread).square().sum(-1)
    return (3 * errors + later * ~first).mean()


def train(folder: Path, seed: int) -> None:
    """Write the checkpoints, and last the validation episodes, episodes.npz."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    rows = {name: torch.tensor(x) for name, x in as_rows(_piloted(60, random), ACTIONS).items()}
    spread = rows["observation"].std(0)
    spread[MOTION:] = 1
    model = Lander(WIDTH, LATENT)
    optimiser = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for update in range(1, SAVED[-1] + 1):
        index = torch.randint(len(rows["reward"]) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)
        optimiser.zero_grad()
        _loss(model, {name: x[index] for name, x in rows.items()}, spread).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0, foreach=True)
        optimiser.step()
        if update in SAVED:
            with atomic_path(folder / f"step_{update:05}.pt") as path:
                torch.save(model.state_dict(), path)
    save_rows(folder / "episodes.npz", as_rows(_piloted(90, random), ACTIONS))


@torch.no_grad()
def planned_returns(model: Lander) -> Array:
    """Of `EPISODES` fixed episodes. Each action starts the best of `PLANS` random plans."""
    torch.manual_seed(0)
    flights = [Flight(seed) for seed in range(EPISODES)]
    state, action = torch.zeros(EPISODES, sum(model.sizes)), torch.zeros(EPISODES, ACTIONS)
    while going := [index for index, flight in enumerate(flights) if not flight.over]:
        seen = torch.tensor(np.array([flights[index].seen[-1] for index in going]))
        h = model.remember(state[going], action[going])
        state[going] = torch.cat([h, model.posterior(seen, h)], -1)
        plans = random_plans(PLANS * len(going), HORIZON, ACTIONS, torch.default_generator)
        imagined, worth = state[going].repeat(PLANS, 1), torch.zeros(len(plans))
        for step in plans.unbind(1):
            h = model.remember(imagined, step)
            imagined = torch.cat([h, gaussian(model.prior_net(h)).mean], -1)
            worth += model.predict_reward(imagined)
        best = worth.view(PLANS, -1).argmax(0)
        action[going] = plans[:, 0].view(PLANS, -1, ACTIONS)[best, torch.arange(len(going))]
        for index in going:
            flights[index].act(int(action[index].argmax()))
    return np.array([sum(flight.rewards) for flight in flights])
