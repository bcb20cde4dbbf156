"""The DreamerV3 training loop."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import torch

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma._core.run_folder import CURVE, RETURN_KEY, RunFolder
from worldlemma.dreamer.agent import Agent
from worldlemma.dreamer.config import DreamerConfig
from worldlemma.dreamer.experience import Player, ReplayBuffer, Rows, stack_rows

__all__ = ["train"]

_LOGS_PER_CHECKPOINT = 4
_CHUNK_TICKS = 1024
_SECONDS_BETWEEN_PLOTS = 60


def train(config: DreamerConfig, out: str | Path, progress: Progress = silent) -> Path:
    """Train an agent in the folder `out`, keeping every checkpoint, and give that folder.

    An interrupted run continues from its last checkpoint, and on the same CPU ends with the same
    weights as if it had never stopped. A finished run is left as it is, or extended if
    `config.steps` has grown.

    Raises:
        InputError: If `out` holds anything but this run, or if training diverges.
    """
    device = resolve_device(config.device)
    with ExitStack() as stack:
        players = [
            stack.enter_context(closing(Player(config.env, (config.seed, i), config.model.stride)))
            for i in range(config.envs)
        ]
        architecture = config.model.architecture(players[0].image, players[0].actions)
        folder = RunFolder(
            out,
            trainer="dreamer",
            task=config.env,
            config=config,
            may_change=("steps", "device"),
            details={"architecture": architecture.to_dict()},
        )
        stack.enter_context(folder)
        if folder.step < config.steps:
            with _denormals_flushed():
                _Session(Agent(architecture, config, device), players, folder).run(progress)
        elif not (folder.path / CURVE).exists():
            folder.plot()
        return folder.path


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Unlikely bins underflow to denormal numbers, on which a CPU is slow."""
    already = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(already)


class _Session:
    """A stretch of training, from the folder's saved state to the end of the run."""

    def __init__(self, agent: Agent, players: list[Player], folder: RunFolder) -> None:
        self.agent, self.players, self.folder = agent, players, folder
        self.config = config = agent.config
        self.replay = ReplayBuffer(min(config.replay_size, config.steps) // config.envs)
        self.random = np.random.default_rng([config.seed, config.envs, 1])
        self.actions = [0] * config.envs
        self.unsaved: list[Rows] = []
        self.losses: list[dict[str, float]] = []
        self.clock_offset = -time.process_time()

    def run(self, progress: Progress) -> None:
        config, folder = self.config, self.folder
        if folder.state is None:
            folder.save_checkpoint(0, self.agent.state_dict())
        else:
            self._restore()
        log_every = math.ceil(config.checkpoint_every / _LOGS_PER_CHECKPOINT)
        next_plot = time.monotonic() + _SECONDS_BETWEEN_PLOTS
        for step in range(folder.step + config.envs, config.steps + 1, config.envs):
            self._collect(step)
            for _ in range(config.updates_due(step - config.envs), config.updates_due(step)):
                self._update(step)
            is_checkpoint = step % config.checkpoint_every == 0 or step == config.steps
            if is_checkpoint or step % config.checkpoint_every % log_every < config.envs:
                self._log_losses(step)
            if is_checkpoint or len(self.unsaved) == _CHUNK_TICKS:
                self._save_replay()
            if is_checkpoint:
                self._save(step)
            if step == config.steps or (is_checkpoint and time.monotonic() > next_plot):
                folder.plot()
                next_plot = time.monotonic() + _SECONDS_BETWEEN_PLOTS
            progress(f"training on {config.env}", step, config.steps)

    def _collect(self, step: int) -> None:
        """Advance every environment by one row, and choose the next actions."""
        pairs = zip(self.players, self.actions, strict=True)
        rows = stack_rows([player.advance(action) for player, action in pairs])
        self.replay.add(rows)
        self.unsaved.append(rows)
        self.actions = self.agent.act(rows)
        for player in self.players:
            if player.row["is_last"]:
                earned = player.info.get("achievements", {})
                episode = {RETURN_KEY: player.score, "episode/length": player.length}
                self.folder.log(step, episode | {f"achievement/{k}": n for k, n in earned.items()})

    def _update(self, step: int) -> None:
        clips = self.replay.sample(self.config.batch, self.config.length, self.random)
        losses = self.agent.update(clips)
        if broken := [name for name, value in losses.items() if not math.isfinite(value)]:
            raise InputError(
                f"Training diverged at step {step}: train/{broken[0]} is not finite. The "
                f"checkpoints up to step {self.folder.step} are intact. Start a run with a lower "
                "learning_rate or lower weights on the losses."
            )
        self.losses.append(losses)

    def _log_losses(self, step: int) -> None:
        if self.losses:
            means = {
                f"train/{name}": float(np.mean([losses[name] for losses in self.losses]))
                for name in self.losses[0]
            }
            self.folder.log(step, means | {"train/cpu_seconds": self._cpu_seconds()})
            self.losses.clear()

    def _cpu_seconds(self) -> float:
        return self.clock_offset + time.process_time()

    def _save_replay(self) -> None:
        """Write one chunk for each environment, in order."""
        streams = stack_rows(self.unsaved, axis=1)
        for index in range(self.config.envs):
            self.folder.add_replay({key: array[index] for key, array in streams.items()})
        self.unsaved.clear()

    def _save(self, step: int) -> None:
        self.folder.save_checkpoint(step, self.agent.state_dict())
        state = {
            "agent": self.agent.snapshot(),
            "players": [player.snapshot() for player in self.players],
            "random": self.random.bit_generator.state,
            "actions": self.actions,
            "cpu_seconds": self._cpu_seconds(),
        }
        self.folder.save_state(step, state)

    def _restore(self) -> None:
        state = self.folder.state
        try:
            self.agent.restore(state["agent"])
            self.random.bit_generator.state = state["random"]
            self.actions = state["actions"]
            self.clock_offset += state["cpu_seconds"]
            episodes = list(zip(self.players, state["players"], strict=True))
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"The saved state in {self.folder.path} does not fit this run. Restore it from a "
                "copy, or choose another folder."
            ) from error
        for player, snapshot in episodes:
            player.restore(snapshot)
        for chunks in zip(*[self.folder.replay()] * self.config.envs, strict=True):
            ticks = stack_rows(chunks, axis=1)
            for tick in range(len(ticks["reward"])):
                self.replay.add({key: array[tick] for key, array in ticks.items()})
