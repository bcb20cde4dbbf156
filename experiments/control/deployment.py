"""A policy trained on clean observations and deployed on noisy ones, which is DMBP's own setting.

One policy meets each sensor through each denoiser. DMBP as published learns from the policy's clean
training episodes. The others learn from as many noisy steps of the deployed policy, and see no
clean value.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from worldlemma import agents, envs
from worldlemma._core.wording import markdown_table, number
from worldlemma.agents.agent import Agent
from worldlemma.agents.baselines.dmbp import DMBP, CleanDMBP
from worldlemma.agents.experience import Array, from_rows
from worldlemma.agents.front_end import FrontEnd
from worldlemma.agents.interaction import Interaction, held
from worldlemma.csr import CausalStateFilter, Episode
from worldlemma.csr.episodes import parts
from worldlemma.sweep.estimates import estimate
from worldlemma.sweep.tables import gate_sentence

TASK, STEPS, EPISODES, UPDATES = "Pendulum", 6000, 30, 1000
SEEDS = (11, 12, 13)
SENSORS: tuple[dict[str, float], ...] = (
    {"noise": 0.5},
    {"noise": 0.1, "spikes": 0.05, "gaps": 0.2},
)
_CPU = torch.device("cpu")


class Deployed:
    """`policy`, acting on what `denoiser` makes of the readings.

    Where there is no filter, a missing reading is the last that came.

    Attributes:
        actions: The latest, in [-1, 1].
    """

    def __init__(self, policy: Agent, denoiser: CausalStateFilter | FrontEnd | None) -> None:
        self._policy, self._denoiser = policy, denoiser

    def reset(self, count: int) -> None:
        self._policy.reset(count)
        self._memory: Any = None
        self._readings = np.zeros((count, self._policy.spaces.observation_dim), np.float32)
        self.actions = np.zeros((count, self._policy.spaces.action_dim), np.float32)

    def act(self, observations: Array) -> Array:
        denoiser = self._denoiser
        seen = self._readings = held(observations, self._readings)
        if isinstance(denoiser, CausalStateFilter):
            state = denoiser.initial_state(len(seen)) if self._memory is None else self._memory
            _, seen, self._memory = denoiser.step(state, observations, self.actions)
        elif denoiser is not None:
            seen, self._memory = denoiser.step(self._memory, seen, self.actions)
        self.actions = self._policy.choose(self._policy.standardised(seen), explore=False)
        return self._policy.spaces.scale(self.actions)


def trial(seed: int, folder: Path, **fields: Any) -> dict[str, Any]:
    """One policy's mean clean return: on clean observations, and by sensor and denoiser.

    `fields` change the settings of the policy's training.
    """
    fields = {"steps": STEPS, "final_episodes": EPISODES} | fields
    clean = agents.configure(TASK, method="raw", noise=0.0, seed=seed, **fields)
    ceiling = agents.train(clean, folder, device="cpu").returns[-1]
    policy, returns = agents.load_policy(folder), {}
    chunks = sorted(folder.glob("replay/*.npz"))
    lessons = [episode for chunk in chunks for episode in from_rows(dict(np.load(chunk)))]
    starts = {"episodes": clean.final_episodes, "seed": clean.seed_for("evaluation")}
    for sensors in SENSORS:
        noisy = replace(clean, **sensors)  # type: ignore[arg-type]
        returns[noisy.conditions] = {
            name: envs.evaluate(Deployed(policy, each), TASK, **starts, **noisy.sensors).mean()
            for name, each in _denoisers(policy, noisy, lessons)
        }
    return {"seed": seed, "clean": ceiling, "returns": returns}


def _denoisers(
    policy: Agent, config: agents.TrainConfig, clean: list[Episode]
) -> Iterator[tuple[str, CausalStateFilter | FrontEnd | None]]:
    sizes = policy.spaces.observation_dim, policy.spaces.action_dim
    config = replace(config, dmbp=replace(config.dmbp, first_updates=UPDATES))
    yield "None", None
    for method, kind in (("dmbp-clean", CleanDMBP), ("dmbp", DMBP)):
        dmbp = kind(*sizes, config, _CPU)
        dmbp.learn(clean if kind is CleanDMBP else _experience(policy, config, method), None)
        yield agents.METHODS[method].title, dmbp
    causal = CausalStateFilter(
        *sizes, noise_std=config.noise, bisimulation=False, seed=config.seed, device="cpu"
    )
    causal.fit(*parts(_experience(policy, config, "csr-adm")), updates=UPDATES // 2)
    yield "CSR-ADM's filter (corrected)", causal


def _experience(policy: Agent, config: agents.TrainConfig, method: str) -> list[Episode]:
    """Episodes of the unaided policy, with gaps as `method` is shown them."""
    world = Interaction(replace(config, method=method, environments=1, seed=config.seed + 1000))
    (environment,), unaided = world.environments, Deployed(policy, None)
    while sum(episode.steps for episode in environment.finished) < config.steps:
        environment.begin()
        unaided.reset(1)
        seen, ended = environment.first_observation, False
        while not ended:
            unaided.act(seen[None])
            seen, _, _, ended = environment.step(unaided.actions[0])
    world.close()
    return environment.finished


def table(results: dict[str, Any]) -> str:
    """A row for each denoiser, and a column for each sensor."""
    trials = results["trials"]

    def cell(scores: list[float]) -> str:
        found = estimate(scores)
        low, high = map(number, found["interval"])
        return f"{number(found['value'])} ({low} to {high})"

    sensors = trials[0]["returns"]
    rows = [
        (name, *(cell([each["returns"][sensor][name] for each in trials]) for sensor in sensors))
        for name in next(iter(sensors.values()))
    ]
    ceiling = f"On clean observations these policies earn {cell([t['clean'] for t in trials])}."
    return "\n\n".join(
        [markdown_table(("Denoiser", *sensors), rows), f"{ceiling} {gate_sentence(results)}"]
    )
