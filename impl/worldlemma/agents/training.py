"""A training run: the learning loop with its evaluations, logs and saves."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch

from worldlemma._core.devices import resolve_device
from worldlemma._core.progress import Progress, silent
from worldlemma._core.run_folder import EVALUATION_KEY, RunFolder
from worldlemma.agents.agent import DivergenceError
from worldlemma.agents.checkpoints import TRAINER
from worldlemma.agents.continuing import as_begun
from worldlemma.agents.experience import from_rows, to_rows
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning
from worldlemma.agents.results import Evaluation, TrainResult, write_result
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr import Episode
from worldlemma.envs import evaluate

_SECONDS_BETWEEN_SAVES = 30.0
_STEPS_BETWEEN_REPORTS = 50
_HEALTH_STEPS = 1000


def train(
    config: TrainConfig,
    out: str | Path,
    progress: Progress = silent,
    *,
    device: str | torch.device | None = None,
) -> TrainResult:
    """Train SAC behind the configured method, and write the run folder `out`.

    An interrupted run continues when called again, and on the same machine ends exactly as it
    would have. A finished one returns at once, or goes on if given more steps.

    Raises:
        InputError: Before anything is written, if the task cannot be used or `out` holds
            anything but this run.
    """
    target = resolve_device(device)
    config, details = as_begun(config, Path(out))
    with _torch_threads(config.threads), closing(Interaction(config)) as world:
        learning = OnlineLearning(config, world, target)
        with RunFolder(
            out,
            trainer=TRAINER,
            task=config.task,
            config=config,
            may_change=("steps", "threads"),
            details=details | {"method": config.title, "spaces": dataclasses.asdict(world.spaces)},
        ) as folder:
            run = _Run(config, learning, folder)
            try:
                return run.finish(progress)
            except DivergenceError as error:
                run.keep_evidence()
                raise DivergenceError(
                    f"{error} `worldlemma audit {out}` shows which part failed by step "
                    f"{learning.step}. Start a new run with a lower learning rate."
                ) from None


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Run:
    """The bookkeeping around an `OnlineLearning`."""

    def __init__(self, config: TrainConfig, learning: OnlineLearning, folder: RunFolder) -> None:
        self._config, self._learning, self._folder = config, learning, folder
        self._evaluations: list[Evaluation] = []
        self._cpu_seconds, self._stored = 0.0, [0] * config.environments
        if folder.state is not None:
            self._evaluations = [Evaluation(**stored) for stored in folder.state["evaluations"]]
            self._cpu_seconds = folder.state["cpu_seconds"]
        if folder.state is not None and folder.step < config.steps:
            finished: list[list[Episode]] = [[] for _ in self._stored]
            for rows in folder.replay():
                sources = rows.get("environment", np.zeros(len(rows["is_first"]), int))
                for source, episode in zip(sources[rows["is_first"]], from_rows(rows), strict=True):
                    finished[source].append(episode)
            self._stored = [len(episodes) for episodes in finished]
            learning.load_state_dict(folder.state["learning"], finished)
        self._saved_at, self._cpu_at_save = time.monotonic(), time.process_time()

    def finish(self, progress: Progress) -> TrainResult:
        config, folder = self._config, self._folder
        for step in range(folder.step + 1, config.steps + 1):
            if logged := self._learning.advance():
                folder.log(step, logged)
            is_due = step % config.evaluate_every == 0 and step >= config.warmup
            if is_due or step == config.steps:
                self._evaluate(step)
                self._save(step)
            elif time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
                self._save(step)
            if step % _STEPS_BETWEEN_REPORTS == 0 or step == config.steps:
                progress(self._label(), step, config.steps)
        folder.plot(f"{config.title} on {config.conditions}")
        result = TrainResult(config, tuple(self._evaluations), self._cpu_seconds)
        write_result(folder.path, result)
        return result

    def keep_evidence(self) -> None:
        """Store a diverged agent with its losses and experience, but no state to resume."""
        step, agent = self._learning.step, self._learning.agent
        self._folder.log(step, agent.learner.metrics())
        self._folder.save_checkpoint(step, agent.tensors())
        self._store_episodes()

    def _label(self) -> str:
        latest = f", return {self._evaluations[-1].mean:.0f}" if self._evaluations else ""
        return f"{self._config.method} on {self._config.task}{latest}"

    def _evaluate(self, step: int) -> None:
        config, agent = self._config, self._learning.agent
        episodes = config.final_episodes if step == config.steps else config.evaluation_episodes
        seed = config.seed_for("evaluation")
        returns = evaluate(agent, config.task, episodes=episodes, seed=seed, **config.sensors)
        logged, collapse = {EVALUATION_KEY: returns.mean()}, None
        if health := agent.health(self._learning.episodes(step, _HEALTH_STEPS)):
            collapse = health.reason
            names = ("spread", "rank", "observation_rank", "collapsed")
            logged |= {f"representation/{name}": getattr(health, name) for name in names}
        self._evaluations.append(Evaluation(step, tuple(returns.tolist()), collapse))
        self._folder.log(step, logged)
        self._folder.save_checkpoint(step, agent.tensors())

    def _store_episodes(self) -> None:
        finished = [each.finished for each in self._learning.world.environments]
        new = [(i, each) for i, count in enumerate(self._stored) for each in finished[i][count:]]
        if new:
            sources = np.concatenate([np.full(each.steps + 1, i, np.uint8) for i, each in new])
            self._folder.add_replay(to_rows([each for _, each in new]) | {"environment": sources})
        self._stored = [len(episodes) for episodes in finished]

    def _save(self, step: int) -> None:
        self._store_episodes()
        self._cpu_seconds += time.process_time() - self._cpu_at_save
        state = {
            "learning": self._learning.state_dict(),
            "evaluations": [dataclasses.asdict(evaluation) for evaluation in self._evaluations],
            "cpu_seconds": self._cpu_seconds,
        }
        self._cpu_at_save = time.process_time()
        self._folder.save_state(step, state)
        self._saved_at = time.monotonic()
