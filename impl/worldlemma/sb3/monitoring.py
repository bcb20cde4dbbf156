"""Auditing a Stable-Baselines3 model while it learns."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback

from worldlemma._core.errors import InputError
from worldlemma.audit.findings.catalogue import parse_kinds
from worldlemma.audit.measures.modules import unwrapped
from worldlemma.audit.monitor import Check, Monitor
from worldlemma.audit.report.terminal import finding_lines, wrapped
from worldlemma.sb3.audited import Audited

_TEXT = ("stdout", "log")  # formats that a hundred values would swamp


class AuditCallback(BaseCallback):
    """Checks the model with a `worldlemma.Monitor`, on the steps that it collects.

    The scalars go to the model's logger, and each new finding is printed once. The model learns
    exactly as it would without, so a check that cannot be made is a warning and no error.

    Args:
        every: Steps between checks. There is one more when learning ends.
        fail_on: Parts or kinds of finding that end learning, or "any".
        verbose: 0 prints nothing.
        options: For the monitor, such as `out`, a folder for the report.

    Attributes:
        check: The newest.
    """

    def __init__(
        self,
        every: int = 10_000,
        *,
        fail_on: str | Iterable[str] = (),
        verbose: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(verbose)
        if every < 1:
            raise InputError(f"`every` is {every}. Give a number of steps above 0.")
        self._every, self._options = every, options
        self._fatal = parse_kinds([fail_on] if isinstance(fail_on, str) else fail_on)
        self._audited: Audited | None = None
        self.check: Check | None = None

    def _on_training_start(self) -> None:
        """A model that goes on learning keeps its monitor, also when its steps count from 0."""
        if self._audited is None or self._audited.net is not unwrapped(self.model.policy):
            self._audited, self.check = Audited(self.model), None
            peak = max(self.model.lr_schedule(n / 100) for n in range(100, 0, -1))  # of a warm-up
            options = {"learning_rate": peak, **self._options}
            self._monitor = Monitor(self._audited, self.model.action_space, **options)
        self._due = self.model.num_timesteps + self._every
        self._offset = max(0, self.check.step - self.model.num_timesteps) if self.check else 0

    def _on_step(self) -> bool:
        assert self._audited is not None
        step, before = self.locals, self.model._last_obs
        # An off-policy critic learns from actions in [-1, 1], and an on-policy one from unclipped.
        actions = step.get("buffer_actions", step["actions"])
        for n, (done, info) in enumerate(zip(step["dones"], step["infos"], strict=True)):
            after = info["terminal_observation"] if done else _row(step["new_obs"], n)
            cut = bool(info.get("TimeLimit.truncated"))
            self._monitor.add(
                self._audited.inputs(_row(before, n)),
                actions[n],
                step["rewards"][n],
                self._audited.inputs(after),
                done and not cut,
                done and cut,
                env=n,
                episode_return=info.get("episode", {}).get("r"),
            )
        if self.num_timesteps < self._due:
            return True
        self._due += self._every * (1 + (self.num_timesteps - self._due) // self._every)
        return not self._fatal & self._run_check()

    def _on_training_end(self) -> None:
        if self.check is None or self.check.step < self.num_timesteps + self._offset:
            self._run_check()

    def _run_check(self) -> set[str]:
        """The kinds that it finds."""
        step = self.num_timesteps + self._offset
        try:
            self.check = check = self._monitor.check(step, updates=self._updates())
        except InputError as error:
            logging.getLogger("worldlemma").warning("Step %d is not audited. %s", step, error)
            return set()
        for name, value in check.scalars.items():
            self.logger.record(name, value, exclude=() if name == "audit/findings" else _TEXT)
        self.logger.dump(self.num_timesteps)  # the model's own next one may never come
        for finding in check.new if self.verbose else ():
            heading = f"Step {step:,}, {finding.part}: {finding.kind.replace('_', ' ')}"
            print(wrapped(finding_lines(heading, asdict(finding))), flush=True)
        return {finding.kind for finding in check.findings}

    def _updates(self) -> int:
        """PPO's own count is of epochs, so ask the optimisers."""
        modules = self.model.policy.modules()
        optimisers = [getattr(module, "optimizer", None) for module in modules]
        states = [
            s for o in optimisers if isinstance(o, torch.optim.Optimizer) for s in o.state.values()
        ]
        return max([self.model._n_updates, *(int(state.get("step", 0)) for state in states)])


def _row(observations: Any, n: int) -> Any:
    if isinstance(observations, dict):
        return {key: values[n] for key, values in observations.items()}
    return observations[n]
