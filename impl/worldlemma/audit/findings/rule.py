"""What a rule is given, and what it finds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from worldlemma._core.wording import number
from worldlemma.audit.findings.training import Training
from worldlemma.audit.measures.estimate import Estimate
from worldlemma.audit.measures.family import Readings
from worldlemma.audit.measures.metric import PARTS, Part
from worldlemma.protocols import Role

# The `Training.maturity` by which a healthy part has shown its skill.
WORLD_MODEL_LEARNS, HEADS_LEARN, BEHAVIOUR_LEARNS = 0.6, 0.9, 1.2
ACTOR_SETTLES = 2.0
"""Until then a healthy actor may favour one action, and even do worse than random ones."""


@dataclass(frozen=True)
class Finding:
    """A fault at one checkpoint: what it is, what shows it, and what to try."""

    step: int
    part: Part
    kind: str
    message: str
    evidence: tuple[str, ...]
    remedy: str
    consequence_of: str | None = None
    """The kind of an earlier finding at this step that is enough to explain it."""


@dataclass(frozen=True)
class Score:
    """A value with its interval. If it was not measured, all are NaN and every test is false."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def known(self) -> bool:
        """Whether it was measured."""
        return not math.isnan(self.value)

    def __str__(self) -> str:
        ends = f" ({number(self.low, 2)} to {number(self.high, 2)})" if self.low < self.high else ""
        return number(self.value, 2) + ends


@dataclass(frozen=True)
class Snapshot:
    """One checkpoint, as the rules see it. `snapshot[name]` is a measure's `Score`."""

    readings: Readings
    training: Training = field(default_factory=Training)
    frames: str = ""
    """A digest of the frames that its encoder was measured on."""

    @property
    def step(self) -> int:
        """The checkpoint's."""
        return self.training.step

    @property
    def planner_gains(self) -> bool:
        """Whether it acts by planning, and its logged return has risen or beats random play."""
        training = self.training
        if not training.plans or training.returns is None:
            return False
        latest = training.returns.values[training.returns.steps <= self.step][-1:]
        risen = training.trend is not None and training.trend.risen
        return risen or bool((latest > self["real_random_return"].high).any())

    def __getitem__(self, name: str) -> Score:
        figure = self.readings.figures.get(name)
        if not isinstance(figure, Estimate):
            return Score()
        return Score(figure.value, *(figure.interval or (figure.value, figure.value)))


@dataclass(frozen=True)
class Change:
    """A value then and now. With nothing to compare, both are NaN and every test is false."""

    then: float
    now: float
    step: int | None
    untrained: bool = False
    """Whether `then` is from before the first update. Learning itself changes much."""

    def rose(self, factor: float) -> bool:
        return self.now >= factor * self.then and self.now > self.then

    def fell(self, factor: float) -> bool:
        return self.now * factor <= self.then and self.now < self.then

    def __format__(self, spec: str) -> str:
        return f"from {self.then:{spec}} at step {self.step:,} to {self.now:{spec}}"


@dataclass(frozen=True)
class Case:
    """A checkpoint, the earlier ones whose encoder was healthy, and whether nulls apply to it."""

    now: Snapshot
    history: Sequence[Snapshot] = ()
    nulls: bool = True

    def __getitem__(self, name: str) -> Score:
        return self.now[name]

    def exceeds(self, name: str, null: float) -> bool:
        """Whether nulls apply, and the value reaches this one."""
        return self.nulls and self[name].value >= null

    def since(self, name: str, pick: Callable[..., Snapshot] | None = None) -> Change:
        """The change from the last healthy checkpoint, or from the one that `pick` selects.

        An untrained one is the reference only if there is no other.
        """
        earlier = [other for other in self.history if other[name].known]
        earlier = [other for other in earlier if other.training.maturity] or earlier
        if not earlier:
            return Change(math.nan, math.nan, None)
        reference = pick(earlier, key=lambda other: other[name].value) if pick else earlier[-1]
        return Change(
            reference[name].value, self[name].value, reference.step, not reference.training.maturity
        )


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One kind of finding."""

    part: Part
    kind: str
    evidence: Callable[[Case], Iterator[str]]
    """A sentence for each sign of the fault. One is enough."""
    message: str
    remedy: str
    """What to look at, whatever the trainer."""
    training_remedy: str = ""
    """For an encoder: further advice, given only if it is known to be learning."""
    settings: Mapping[Role, Literal["raise", "lower", "check"]] = field(default_factory=dict)
    """The trainer's settings that may cure it."""
    spoils: tuple[Part, ...] = ()
    """The parts that may fail because of it."""
    needs_maturity: float = 0.0
    """For a lack of skill: the maturity before which it is too early to call that a fault."""
    given: tuple[Part, ...] = ()
    """The parts that it learns from. It is not blamed while one of them is in doubt."""
    hidden_by: tuple[str, ...] = ()
    """Kinds that show the same signs, beside which this is no finding of its own."""


def downstream(part: Part) -> tuple[Part, ...]:
    """Every part that depends on this one."""
    return PARTS[PARTS.index(part) + 1 :]
