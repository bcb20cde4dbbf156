"""The DreamerV3 training loop."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import torch

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma._core.run_folder import CURVE, RETURN_KEY, RunFolder
from worldlemma._core.settings import apply_overrides
from worldlemma.dreamer.agent import Agent
from worldlemma.dreamer.config import PRESETS, DreamerConfig
from worldlemma.dreamer.experience import (
    ENVIRONMENTS,
    Player,
    ReplayBuffer,
    is_frame,
    open_env,
    stack_rows,
)

__all__ = ["Diverged", "Trainer", "configure", "train"]

_LOGS_PER_CHECKPOINT = 4
_CHUNK_TICKS = 1024
_SECONDS_BETWEEN_PLOTS = 60


class Diverged(InputError):
    """A loss or a gradient is no longer finite."""


def configure(task: str, preset: str | None = None, overrides: Sequence[str] = ()) -> DreamerConfig:
    """The settings for `task`, changed by `overrides` such as "model.deter=128".

    Args:
        task: catch, crafter, pong, pong-84, or a Gymnasium id.
        preset: By default the task's own, or else crafter for frames and cartpole for vectors.
    """
    family = task.removesuffix("-84")
    if preset is None and task in ENVIRONMENTS:
        preset = family
    elif preset is None:
        with closing(open_env(task)) as env:
            preset = "crafter" if is_frame(env.observation_space) else "cartpole"
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r} for dreamer. Use one of {', '.join(PRESETS)}.")
    # A preset made for this task keeps its own frame size.
    chosen = [] if PRESETS[preset].env.removesuffix("-84") == task else [f"env={task}"]
    return apply_overrides(PRESETS[preset], [*chosen, *overrides])


def train(config: DreamerConfig, out: str | Path, progress: Progress = silent) -> Path:
    """Train an agent in the folder `out`, keeping every checkpoint, and give that folder.

    An interrupted run continues from its last checkpoint, and on the same CPU ends with the same
    weights as if it had never stopped. A finished run is left as it is, or extended if
    `config.steps` has grown.

    Raises:
        InputError: If `out` holds anything but this run.
        Diverged: If an update is not finite. The folder then ends with that update's weights and
            losses, for the audit to read.
    """
    with closing(Trainer(config)) as trainer:
        return trainer.run(out, progress)


class Trainer:
    """The environments, the agent and the replay of one run. Replace any of them before `run`."""

    def __init__(self, config: DreamerConfig) -> None:
        self.config, size, device = config, config.model, resolve_device(config.device)
        with ExitStack() as stack:
            self.players = [
                stack.enter_context(closing(Player(config.env, (config.seed, index), size.stride)))
                for index in range(config.envs)
            ]
            architecture = size.architecture(self.players[0].shape, self.players[0].actions)
            self.agent = Agent(architecture, config, device)
            self._environments = stack.pop_all()
        self.replay = ReplayBuffer(min(config.replay_size, config.steps) // config.envs)

    def run(self, out: str | Path, progress: Progress = silent) -> Path:
        """Train, as `train` describes. Call it once."""
        with RunFolder(
            out,
            trainer="dreamer",
            task=self.config.env,
            config=self.config,
            may_change=("steps", "device"),
            details={"architecture": self.agent.world_model.architecture.to_dict()},
        ) as folder:
            if folder.step < self.config.steps:
                with _denormals_flushed():
                    _Session(self, folder).run(progress)
            elif not (folder.path / CURVE).exists():
                folder.plot()
            return folder.path

    def close(self) -> None:
        """Close the environments."""
        self._environments.close()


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

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.agent, self.players, self.replay = trainer.agent, trainer.players, trainer.replay
        self.config = config = trainer.config
        self.folder = folder
        self.random = np.random.default_rng([config.seed, config.envs, 1])
        self.actions = [0] * config.envs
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
            if is_checkpoint or len(self.replay.unsaved) == _CHUNK_TICKS:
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
            self._keep_failed_update(step, losses)
            raise Diverged(
                f"Training diverged at step {step}: train/{broken[0]} is not finite. That step's "
                f"weights and losses are kept for `worldlemma audit`, and the checkpoints up to "
                f"step {self.folder.step} are intact. Start a run with a lower learning_rate or "
                "lower weights on the losses."
            )
        self.losses.append(losses)

    def _keep_failed_update(self, step: int, losses: dict[str, float]) -> None:
        """Save all but the state to continue from, which stays at the last sound checkpoint."""
        self._log_losses(step - self.config.envs)
        self.losses.append(losses)
        self._log_losses(step)
        self._save_replay()
        self.folder.save_checkpoint(step, self.agent.state_dict())
        self.folder.plot()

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
        streams = stack_rows(self.replay.unsaved, axis=1)
        for index in range(self.config.envs):
            self.folder.add_replay({key: array[index] for key, array in streams.items()})
        self.replay.unsaved.clear()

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
            self.replay.unsaved.clear()
