"""What a run says of a checkpoint besides its weights: its age, its logs and its settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from worldlemma._core.wording import number, step_text
from worldlemma.protocols import Returns, Role, Series, Setting

_FEWEST_RETURNS = 5  # at each end of the log
_CLEAR = 2.0  # standard errors
_SLOWEST = 1 / 20  # of the default learning rate; below it, a run is slow by mistake
_USUAL_RATE = 3e-4


@dataclass(frozen=True)
class Trend:
    """The mean return of the log's first tenth, and of its last fifth."""

    first: float
    last: float
    since: int | None
    """The log's first step, if it misses the start of training."""
    risen: bool

    def __str__(self) -> str:
        since = (
            "" if self.since is None else f" since its log starts at step {step_text(self.since)}"
        )
        how = "risen" if self.risen else "not risen" + " beyond chance" * (self.last > self.first)
        return f"The return has {how}{since}: from {number(self.first)} to {number(self.last)}."


@dataclass(frozen=True, kw_only=True)
class Training:
    """Each field is empty where the run does not tell."""

    step: int = 0
    updates: int | None = None
    settings: Mapping[Role, Setting] = field(default_factory=dict)
    losses: Mapping[str, Series] = field(default_factory=dict)
    returns: Returns | None = None
    played_newest: bool = False
    """Whether this is the newest checkpoint, and the experience is the run's own replay."""
    plans: bool = False
    """Whether a planner earned the returns, and not the policy."""

    @property
    def maturity(self) -> float:
        """Updates times the learning rate: about the farthest that Adam can have moved a weight.

        It is infinite if the updates are not known.
        """
        if self.updates is None:
            return math.inf
        setting = self.settings.get("learning_rate", Setting(""))
        rate, usual = (
            x if isinstance(x, int | float) else None for x in (setting.value, setting.default)
        )
        usual = usual or _USUAL_RATE
        return self.updates * (rate if rate is not None and rate >= _SLOWEST * usual else usual)

    @property
    def trend(self) -> Trend | None:
        """None if too few returns had been logged by this step."""
        if self.returns is None:
            return None
        known = self.returns.steps <= self.step
        values = self.returns.values[known]
        if len(values) < 2 * _FEWEST_RETURNS:
            return None
        first = values[: max(_FEWEST_RETURNS, len(values) // 10)]
        last = values[-max(_FEWEST_RETURNS, len(values) // 5) :]
        error = math.sqrt(first.var(ddof=1) / len(first) + last.var(ddof=1) / len(last))
        risen = bool(last.mean() - first.mean() > _CLEAR * error)
        start = int(self.returns.steps[0])
        return Trend(
            float(first.mean()), float(last.mean()), start if 4 * start > self.step else None, risen
        )

    def logged(self) -> dict[str, np.ndarray]:
        """Each loss's values up to this step."""
        return {name: log.values[log.steps <= self.step] for name, log in self.losses.items()}
