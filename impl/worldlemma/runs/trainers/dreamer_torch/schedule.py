"""The step of a dreamerv3-torch checkpoint, from its optimiser's count of updates and the log.

The trainer repeats a cycle: log a row that holds only the step, evaluate, train for a fixed
interval, save. Each launch counts its logged updates from zero, while the optimiser's count goes
on from the last save. No row marks the save that ends a finished launch.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

import numpy as np

from worldlemma._core.json_lines import is_number
from worldlemma.runs.logs import Row

_DOUBTS_TRIED = 8


@dataclass
class _Launch:
    """One process's rows."""

    cycles: list[int] = field(default_factory=list)
    """The steps at which its cycles began. A save came just before each but the first."""
    steps: list[int] = field(default_factory=list)
    counts: list[float] = field(default_factory=list)
    """The updates that it had made by `steps`."""
    last: int = 0
    silence: int = 0
    """The most steps between two of its rows."""


class Schedule:
    """When the saves happened, and after how many updates.

    Args:
        rows: Those of metrics.jsonl.
        newest: The optimiser's count in latest.pt, which shows which launches ended on a save.
        logged_since: Whether the log was written after latest.pt, so that this is no final save.

    Attributes:
        last_save: The step of the newest save as far as the log alone tells, if it has rows.
        interval: The steps between saves, or 0 if the log shows none.
    """

    def __init__(self, rows: Iterable[Row], newest: int | None, *, logged_since: bool) -> None:
        self._launches = launches = _launches(rows)
        gaps = [b - a for launch in launches for a, b in pairwise(launch.cycles) if b > a]
        self.interval = statistics.mode(gaps) if gaps else 0
        paces = [
            (launch.counts[-1] - launch.counts[0]) / (launch.steps[-1] - launch.steps[0])
            for launch in launches
            if launch.steps and launch.steps[-1] > launch.steps[0]
        ]
        self._pace = statistics.median(paces) if paces else 0.0
        self._saves: list[tuple[float, int]] = []
        self.last_save: int | None = None
        if not launches:
            return
        last = launches[-1]
        ended = not logged_since and last.last > max(last.cycles, default=-1)
        self.last_save = self._end(last) if ended or len(last.cycles) < 2 else last.cycles[-1]
        if self._pace > 0:
            readings = [self._reading(ends) for ends in self._possible_ends()]
            fitting = (
                saves
                for place in ((-1, -2) if ended else (-2, -1))
                for saves in readings
                if newest is not None and self._save_at(saves[place:][:1], newest) is not None
            )
            self._saves = next(fitting, readings[0])

    def save_after(self, updates: int) -> int | None:
        """The step of the save that followed so many updates, if the log shows one."""
        return self._save_at(self._saves, updates)

    def step_after(self, updates: int) -> int | None:
        """The same, or else the step by which the log says that they had been made."""
        if not self._saves:
            return None
        if (step := self.save_after(updates)) is not None:
            return step
        count, step = min(self._saves, key=lambda save: abs(save[0] - updates))
        estimate = step + (updates - count) / self._pace
        return round(estimate) if 0 <= estimate < 2**62 else None

    def _save_at(self, saves: Sequence[tuple[float, int]], updates: int) -> int | None:
        """Mixed precision skips some updates, so the counts agree only roughly."""
        count, step = min(saves, key=lambda save: abs(save[0] - updates), default=(np.inf, 0))
        return step if abs(count - updates) <= max(self._pace * self.interval / 4, 2) else None

    def _end(self, launch: _Launch) -> int:
        """The step at which the launch's last cycle was due to end."""
        if self.interval and launch.cycles:
            return max(launch.cycles[-1] + self.interval, launch.last)
        return launch.last

    def _possible_ends(self) -> list[tuple[bool, ...]]:
        """Whether each launch but the last ended on a save: every reading, the likeliest first."""
        options: list[tuple[bool, ...]] = []
        for launch in reversed(self._launches[:-1]):
            short = self._end(launch) - launch.last
            doubts = sum(len(option) > 1 for option in options)
            if short > launch.silence:
                options.append((False,))
            else:
                options.append((not short, bool(short))[: 1 + (doubts < _DOUBTS_TRIED)])
        return list(product(*reversed(options)))

    def _reading(self, ends: tuple[bool, ...]) -> list[tuple[float, int]]:
        """The saves as (updates, step). The last is the one that the last launch is to end on."""
        saves: list[tuple[float, int]] = []
        pretraining = self._launches[0].counts[0]
        for launch, ended in zip(self._launches, (*ends, True), strict=True):
            if launch.counts[0] == pretraining > 1:  # only a new model is pretrained
                saves = []
            before = saves[-1][0] if saves else 0
            for step in launch.cycles[1:] + [self._end(launch)] * ended:
                logged = float(np.interp(step, launch.steps, launch.counts))
                saves.append((before + logged + self._pace * max(step - launch.steps[-1], 0), step))
        return saves


def _launches(rows: Iterable[Row]) -> list[_Launch]:
    """A launch shows in its first count of updates, which is no higher or comes with no speed."""
    launches: list[_Launch] = []
    waiting: list[tuple[int, bool]] = []  # the rows since the last count: step, begins a cycle

    def hand_over(launch: _Launch, count: int) -> None:
        for step, begins in waiting[:count]:
            if launch.cycles:
                launch.silence = max(launch.silence, step - launch.last)
            if begins and step not in launch.cycles[-1:]:
                launch.cycles.append(step)
            launch.last = step
        del waiting[:count]

    for row in rows:
        step, count = int(row["step"]), row.get("update_count")
        waiting.append((step, "eval_return" in row or len(row) == 1))
        if not (isinstance(count, int | float) and is_number(count)):
            continue
        if launches and (count <= launches[-1].counts[-1] or row.get("fps") == 0):
            start = next((row for row in reversed(waiting) if row[1]), waiting[-1])
            hand_over(launches[-1], waiting.index(start))
            launches.append(_Launch())
        launches = launches or [_Launch()]
        hand_over(launches[-1], len(waiting))
        launches[-1].cycles = launches[-1].cycles or [step]
        launches[-1].steps.append(step)
        launches[-1].counts.append(count)
    if waiting:
        launches = launches or [_Launch()]
        hand_over(launches[-1], len(waiting))
    return launches
