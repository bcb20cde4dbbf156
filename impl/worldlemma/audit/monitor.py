"""Auditing an agent from inside the loop that trains it."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.progress import silent
from worldlemma.audit.assembly import judge
from worldlemma.audit.findings.rule import Finding
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.history import History
from worldlemma.audit.measures.examination import Method
from worldlemma.audit.measures.modules import modules_of
from worldlemma.audit.measuring import Conditions
from worldlemma.audit.news import scalars
from worldlemma.audit.options import Options, StrPath
from worldlemma.audit.report.notebook import Result, report_html
from worldlemma.audit.report.outputs import OtherResultError, guard_results, write_outputs
from worldlemma.audit.results import Measured, Source
from worldlemma.audit.steps import Steps
from worldlemma.protocols import Checkpoint, Replay, Returns, Run, Setting


@dataclass(frozen=True)
class Check:
    """What a monitor found at one step. A notebook shows it as the report."""

    step: int
    verdict: str
    findings: tuple[Finding, ...]
    """The root cause comes first."""
    new: tuple[Finding, ...]
    """Those of them that the last check did not have."""
    scalars: Mapping[str, float] = field(repr=False)
    """For any logger: `audit/findings`, `audit/faulty/PART` and `audit/PART/MEASURE`. What was
    not measured is left out."""
    result: Result = field(repr=False)
    """Every check so far, as `audit_run` would return it."""

    def _repr_html_(self) -> str:
        return report_html(self.result)


class Monitor:
    """Judges an agent as it trains, on steps that it is shown or on a replay.

    A check leaves the agent's weights, gradients, modes and buffers as they were, and so the
    global generators of torch, NumPy and Python.

    Args:
        agent: A torch callable, or any object with some of the methods of `worldlemma.protocols`.
        action_space: Needed to code discrete actions.
        replay: A `protocols.Replay` to sample, in place of the steps given to `add`.
        learning_rate: With the number of updates, it tells too early from broken.
        out: A folder in which to keep report.html, metrics.csv and audit.json current.
        frame_count: How many frames the encoder is measured on.
        capacity: About how many of the added steps are kept: the newest, and a sample of the rest.
        device: By default, where the agent's weights are.
        overwrite: Replace a report that `out` already holds.
    """

    def __init__(
        self,
        agent: object,
        action_space: spaces.Space[Any] | None = None,
        *,
        replay: Replay | None = None,
        learning_rate: float = 3e-4,
        out: StrPath | None = None,
        frame_count: int = 1000,
        capacity: int = 20_000,
        seed: int = 0,
        device: str | None = None,
        overwrite: bool = False,
    ) -> None:
        self._options = Options(frame_count=frame_count, seed=seed, device=device)
        if not learning_rate > 0:
            raise InputError(f"The learning rate is {learning_rate}. Give a number above 0.")
        self._agent, self._replay, self._rate = agent, replay, learning_rate
        self._out = None if out is None else Path(out).expanduser()
        if self._out is not None:
            try:
                guard_results(self._out, [], overwrite=overwrite)
            except OtherResultError:
                raise InputError(
                    f"{out} already holds a report. Choose another folder, or pass overwrite=True."
                ) from None
        self._steps = Steps(action_space, capacity, seed)
        self._frames: FrameSet | None = None
        self._measured: list[Measured] = []
        self._returns: list[tuple[int, float]] = []
        self._unplaced: list[tuple[int, float]] = []
        self._counted, self._standing, self._doubts = 0, set[str](), set[str]()

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        *,
        env: Hashable = 0,
        episode_return: float | None = None,
    ) -> None:
        """Copy one step of one environment, in the units that the agent takes and gives.

        Images of bytes are the exception: the agent is given them as floats in [0, 1].

        Args:
            next_observation: Where the step led. At an episode's end that is its last, and not
                the first of the next.
            env: Which of several environments took it.
            episode_return: At an episode's end, its true return if the rewards are rescaled.
        """
        transition = observation, action, reward, next_observation
        score = self._steps.add(env, transition, terminated, truncated)
        if score is not None:
            score = score if episode_return is None else float(episode_return)
            if math.isfinite(score):  # any other is a finding of the experience
                self._unplaced.append((self._steps.count, score))

    def check(self, step: int, *, updates: int | None) -> Check:
        """Measure the agent as it is now.

        Args:
            step: Later than that of the last check, in whatever unit the loop logs.
            updates: The gradient steps so far. None judges the agent as fully trained.

        Raises:
            InputError: If there is no experience yet, or the agent's encoder fails on it.
        """
        step = int(step)
        if self._measured and step <= (last := self._measured[-1].step):
            raise InputError(
                f"The last check was at step {last:,}. Give a later one than {step:,}."
            )
        checkpoint = Checkpoint(step, Path(), lambda: self._agent, updates)
        with _global_generators_kept():
            frames, method = self._experience(), Method(seed=self._options.seed)
            conditions = Conditions(frames, method, self._device())
            source = Source("", "", None, frames.sha256)
            measured = conditions.measure(checkpoint, source, silent, sign=False)
        self._place_returns(step)
        self._measured.append(measured)
        history = History(self._measured)
        audit = judge(self._run(checkpoint), "training", history, conditions, self._options)
        result = Result(audit.to_json())
        if self._out is not None:
            write_outputs([result], self._out)
        findings = tuple(finding for finding in audit.diagnosis.findings if finding.step == step)
        new = tuple(finding for finding in findings if finding.kind not in self._standing)
        self._standing = {finding.kind for finding in findings}
        logged = scalars(result, result["checkpoints"][-1])
        return Check(step, audit.verdict, findings, new, logged, result)

    def _experience(self) -> FrameSet:
        """The encoder's frames stay once there are enough, so that its values compare."""
        count, seed = self._options.frame_count, self._options.seed
        if self._replay is None and self._steps.recording.rows < 2:
            raise InputError(
                "The monitor has no experience. Call `add` at each step, or give `replay`."
            )
        replay = self._steps.recording.replay() if self._replay is None else self._replay
        if self._frames is None or len(self._frames.observations) < count:
            self._frames = _finite(FrameSet.draw(replay, count, seed, scattered=True))
        doubts = tuple(self._steps.doubts())
        for doubt in sorted(set(doubts) - self._doubts):
            logging.getLogger("worldlemma").warning(doubt)
        self._doubts.update(doubts)
        return replace(self._frames.with_sample(replay, count, seed), notes=doubts)

    def _device(self) -> torch.device:
        if self._options.device is not None:
            return resolve_device(self._options.device)
        weights = chain.from_iterable(m.parameters() for m in modules_of(self._agent).values())
        return next((weight.device for weight in weights), torch.device("cpu"))

    def _place_returns(self, step: int) -> None:
        """Those since the last check, at steps that count as the loop's do."""
        counts = self._counted, self._steps.count
        steps = self._measured[-1].step if self._measured else 0, step
        self._returns += [(round(np.interp(n, counts, steps)), x) for n, x in self._unplaced]
        self._unplaced, self._counted = [], counts[1]

    def _run(self, checkpoint: Checkpoint) -> Run:
        returns = None
        if self._returns:
            steps, values = map(np.array, zip(*self._returns, strict=True))
            returns = Returns(steps, values, "the monitor's steps; one entry is one episode")
        rate = Setting("learning_rate", self._rate)
        return Run(
            Path(), "monitor", (checkpoint,), returns=returns, settings={"learning_rate": rate}
        )


def _finite(drawn: FrameSet) -> FrameSet:
    """Without the encoder's frames that hold NaN. The sample keeps them, and makes a finding."""
    frames = drawn.observations
    kept = np.isfinite(frames.reshape(len(frames), -1)).all(1)
    if kept.sum() < min(2, len(kept)):
        raise InputError("The observations hold NaN or infinity, at nearly every step.")
    extras = None if drawn.extras is None else drawn.extras[kept]
    return replace(drawn, frames=frames[kept], extras=extras)


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """A user's agent or replay may draw from any. Measuring itself keeps those of a GPU."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
