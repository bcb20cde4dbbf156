"""Runs side by side: seeds grouped, at one step, with what sets the better ones apart.

It reads only the runs' documents, so audits that were made apart can be compared too.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.wording import counted, joined, number, step_text
from worldlemma.audit.grouping import (
    Document,
    by_configuration,
    by_task,
    count_apart,
    frames_per_step,
    settings_of,
    stem,
)
from worldlemma.audit.measures.estimate import Estimate, signed_mean

_ERROR, _R2, _FREE = (0, math.inf), (-math.inf, 1), (-math.inf, math.inf)
MEASURES: dict[str, tuple[float, float]] = {
    "effective_rank": (0, math.inf),
    "information": (0, math.inf),
    "state_r2": _R2,
    "decoder_error": _ERROR,
    "open_loop_error": _ERROR,
    "held_state_error": _ERROR,
    "reward_r2": _R2,
    "continuation_r2": _R2,
    "critic_error": _FREE,
    "state_dependence": (0, 1),
    "actor_edge": _FREE,
}
"""Those that are compared, in the order in which a fault flows, with the range of each."""

_NEAR = 0.1  # of the common step
_FEWEST_SEEDS = 3


@dataclass(frozen=True)
class Entry:
    """One run at the common step."""

    document: Document
    row: Document
    """Its checkpoint that is nearest to that step."""
    on_time: bool
    earned: Estimate | None

    @property
    def name(self) -> str:
        return str(self.document["name"])

    @property
    def settings(self) -> Mapping[str, object]:
        return settings_of(self.document)

    @property
    def causes(self) -> list[str]:
        """The faults at that checkpoint that no other explains."""
        return [
            f"{finding.get('part', 'encoder')}: {finding['kind'].replace('_', ' ')}"
            for finding in self.document.get("findings") or ()
            if finding["step"] == self.row["step"] and not finding.get("consequence_of")
        ]


@dataclass(frozen=True)
class Group:
    """The seeds of one configuration."""

    label: str
    runs: list[str]
    steps: list[int]
    """Of the checkpoints that were compared."""
    settings: dict[str, object]
    """Its values of those that differ between the groups."""
    figures: dict[str, dict[str, Any]]
    """For `return` and each measure: the mean `value`, its 95% `interval`, and the `seeds`' own
    values. One run has its own interval, and two have none."""
    findings: dict[str, int]
    """How many of its runs have each cause."""


@dataclass(frozen=True)
class Comparison:
    """The runs of one task."""

    task: str | None
    step: int
    shared: bool
    """Whether they were all measured on the same experience. If not, no measure is compared."""
    measures: list[str]
    """Those that are compared."""
    lead: list[str]
    """What separates the better runs from the worse."""
    notes: list[str]
    groups: list[Group]
    """The best first."""


def compare(documents: Sequence[Document], at: int | None = None) -> list[Comparison]:
    """One comparison for each task, at the step `at` or else the latest that the runs reach."""
    return [_compare(peers, at) for peers in by_task(documents)]


def require_reached(at: int | None, last_steps: Sequence[int]) -> None:
    """Refuse a step to compare at that lies beyond every run."""
    if at is not None and at * (1 - _NEAR) > max(last_steps):
        raise InputError(f"--at is {at:,}, and the runs end by step {max(last_steps):,}.")


def read_out(names: Iterable[str], rows: Sequence[Document]) -> list[str]:
    """The measures, each giving way to its read-out form if any checkpoint needed that."""
    measured = {name for row in rows for name, value in row.items() if value is not None}
    return [read if (read := f"readout_{name}") in measured else name for name in names]


def _compare(documents: Sequence[Document], at: int | None) -> Comparison:
    ends = [document["checkpoints"][-1]["step"] for document in documents]
    # A run that died young must not hold the others back.
    step = min(end for end in ends if 2 * end >= statistics.median(ends)) if at is None else at
    entries = _entries(documents, step)
    provenance = [document.get("provenance", {}) for document in documents]
    frames = {record.get("frames", {}).get("sha256") for record in provenance}
    shared = len(frames) == 1 and None not in frames
    names = list(dict.fromkeys(read_out([*MEASURES], [entry.row for entry in entries])))
    names = [n for n in names if shared and any(_figure(e.row, n) for e in entries)]
    groups = [_group(label, seeds, entries, names) for label, seeds in _seeds(entries).items()]
    groups.sort(key=lambda group: -group.figures.get("return", {}).get("value", -math.inf))
    task = next(filter(None, (record.get("task") for record in provenance)), None)
    lead = list(_lead(entries, step, names)) if entries[1:] else []
    return Comparison(task, step, shared, names, lead, list(_notes(entries, step, shared)), groups)


def _figure(row: Document, name: str) -> Estimate | None:
    if row.get(name) is None or not math.isfinite(value := float(row[name])):
        return None
    ends = row.get("intervals", {}).get(name)
    return Estimate(value, (float(ends[0]), float(ends[1])) if ends and None not in ends else None)


def _entries(documents: Sequence[Document], step: int) -> list[Entry]:
    """All their returns are of one kind: played if every run's is, and otherwise logged."""
    rows = [min(d["checkpoints"], key=lambda row: abs(row["step"] - step)) for d in documents]
    on_time = [abs(row["step"] - step) <= _NEAR * step for row in rows]
    played = all(on_time) and all(_figure(row, "real_return") for row in rows)
    return [
        Entry(
            document,
            row,
            near,
            (_figure(row, "real_return" if played else "return") if near else None)
            or _from_log(document, step),
        )
        for document, row, near in zip(documents, rows, on_time, strict=True)
    ]


def _from_log(document: Document, step: int) -> Estimate | None:
    curve = document.get("exhibits", {}).get("returns")
    if not curve or not (1 - _NEAR) * curve["steps"][0] <= step <= (1 + _NEAR) * curve["steps"][-1]:
        return None
    return Estimate(float(np.interp(step, curve["steps"], curve["values"])))


def _seeds(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    named = {entry.name: entry for entry in entries}
    groups = by_configuration([entry.document for entry in entries])
    return {label: [named[name] for name in names] for label, names in groups.items()}


def _differing(entries: Sequence[Entry]) -> list[str]:
    """The settings that have two values among the runs that have them at all."""
    values: dict[str, set[str]] = {}
    for entry in entries:
        for name, value in entry.settings.items():
            values.setdefault(name, set()).add(repr(value))
    return [name for name in values if len(values[name]) > 1]


def _group(label: str, seeds: list[Entry], everyone: Sequence[Entry], names: list[str]) -> Group:
    columns = {"return": [entry.earned for entry in seeds]}
    columns |= {name: [_figure(entry.row, name) for entry in seeds] for name in names}
    own = seeds[0].settings
    return Group(
        label=label,
        runs=[entry.name for entry in seeds],
        steps=sorted({entry.row["step"] for entry in seeds}),
        settings={name: own[name] for name in _differing(everyone) if name in own},
        figures={
            name: _across_seeds(known, MEASURES.get(name.removeprefix("readout_"), _FREE))
            for name, column in columns.items()
            if (known := [figure for figure in column if figure])
        },
        findings=dict(Counter(cause for entry in seeds for cause in entry.causes)),
    )


def _across_seeds(figures: Sequence[Estimate], possible: tuple[float, float]) -> dict[str, Any]:
    values = [figure.value for figure in figures]
    mean = signed_mean(values) if figures[1:] else figures[0]
    interval = None
    if mean.interval and not 1 < len(values) < _FEWEST_SEEDS:
        interval = np.clip(mean.interval, *possible).tolist()
    return {"value": mean.value, "interval": interval, "seeds": values}


def _lead(entries: Sequence[Entry], step: int, names: list[str]) -> Iterator[str]:
    ranked = sorted((e for e in entries if e.earned), key=lambda e: -_earned([e])[0].value)
    if cut := _clear_cut(ranked, step):
        better, worse = ranked[:cut], ranked[cut:]
        yield (
            f"At step {step_text(step)}, {_named(better)} {'earn' if better[1:] else 'earns'} "
            f"{_span(_earned(better))}, and {_named(worse)} {_span(_earned(worse))}."
        )
    else:
        yield (
            f"At step {step_text(step)}, no run earns clearly more than another: "
            f"{_span(_earned(ranked))}."
            if ranked[1:]
            else f"The returns at step {step_text(step)} are not known. Give them with --returns."
        )
        better, worse = [e for e in entries if not e.causes], [e for e in entries if e.causes]
    if better and worse:
        yield from _differences(better, worse, names, ranked=bool(cut))


def _earned(entries: Sequence[Entry]) -> list[Estimate]:
    return [entry.earned for entry in entries if entry.earned]


def _clear_cut(ranked: Sequence[Entry], step: int) -> int | None:
    """How many runs lie above the cut that leaves least variance on its two sides.

    One that keeps each configuration's seeds together comes first. A cut counts only if the sides'
    means differ by more than the returns' own error, and than a tenth of the range that the runs
    have logged by this step.
    """
    if len(ranked) < 2:
        return None
    values = np.array([figure.value for figure in _earned(ranked)])
    group = {entry.name: label for label, seeds in _seeds(ranked).items() for entry in seeds}
    labels = [group[entry.name] for entry in ranked]

    def cost(k: int) -> tuple[bool, float]:
        spread = k * values[:k].var() + (len(values) - k) * values[k:].var()
        return bool(set(labels[:k]) & set(labels[k:])), spread

    widths = [np.ptp(figure.interval or (0,)) for figure in _earned(ranked)]
    curves = filter(None, (entry.document.get("exhibits", {}).get("returns") for entry in ranked))
    points = (point for c in curves for point in zip(c["steps"], c["values"], strict=True))
    logged = [*values, *(value for when, value in points if when <= step)]
    doubt = max(math.sqrt(np.square(widths).mean() / 2), float(np.ptp(logged)) / 10)
    clear = [k for k in range(1, len(values)) if values[:k].mean() - values[k:].mean() > doubt]
    return min(clear, key=cost, default=None)


def _differences(
    better: list[Entry], worse: list[Entry], names: list[str], *, ranked: bool
) -> Iterator[str]:
    elsewhere = {cause for entry in better for cause in entry.causes}
    roots: dict[str, list[Entry]] = {}
    for entry in worse:
        if own := [cause for cause in entry.causes if cause not in elsewhere]:
            roots.setdefault(own[0], []).append(entry)
    good, bad = ("better", "worse") if ranked else ("sound", "faulty")
    if roots:
        each = "; ".join(f"“{cause}” in {_named(runs)}" for cause, runs in roots.items())
        yield f"{'Faults' if len(roots) > 1 else 'The fault'} that the {good} lack: {each}."
    found = [*_settings_apart(better, worse, good, bad), *_measures_apart(better, worse, names)]
    yield from found
    if not (roots or found):
        yield "No finding, setting or measure tells them apart."
    elif found and math.comb(len(better) + len(worse), len(worse)) < 20:
        yield "With so few runs, a difference in a setting or a measure may be chance."


def _settings_apart(better: list[Entry], worse: list[Entry], good: str, bad: str) -> Iterator[str]:
    apart = []
    for name in _differing(better + worse):
        if all(name in entry.settings for entry in better + worse):
            a, b = (sorted({setting_text(e.settings[name]) for e in x}) for x in (better, worse))
            if not set(a) & set(b):
                apart.append(f"`{name}` is {' or '.join(a)} in the {good} and {' or '.join(b)}")
    if apart:
        more = f", as do {counted(len(apart) - 3, 'other')} below" if apart[3:] else ""
        listed = "; ".join(f"{words} in the {bad}" for words in apart[:3])
        yield f"The settings differ{more}: {listed}."


def _measures_apart(better: list[Entry], worse: list[Entry], names: list[str]) -> Iterator[str]:
    """Those whose intervals keep the sides apart, by a fifth of their size. The first three."""
    from worldlemma.audit.measures.catalogue import METRICS  # which loads torch

    apart = []
    for name in names if all(entry.on_time for entry in better + worse) else ():
        a, b = ([f for e in side if (f := _figure(e.row, name))] for side in (better, worse))
        if len(a) + len(b) < len(better) + len(worse):
            continue
        low, high = sorted((a, b), key=lambda side: side[0].value)
        gap = min(f.value for f in high) - max(f.value for f in low)
        size = max(0.25, *(abs(figure.value) for figure in a + b))
        clear = max(_ends(f)[1] for f in low) < min(_ends(f)[0] for f in high)
        if clear and gap > size / 5:
            apart.append(f"{METRICS[name].label} is {_span(a)} against {_span(b)}")
    if apart:
        yield f"On the same experience: {'; '.join(apart[:3])}."


def _ends(figure: Estimate) -> tuple[float, float]:
    return figure.interval or (figure.value, figure.value)


def _notes(entries: Sequence[Entry], step: int, shared: bool) -> Iterator[str]:
    if count_apart([entry.document for entry in entries]):
        longer: dict[int, list[Entry]] = {}
        for entry in entries:
            if (frames := frames_per_step(entry.document) or 1) > 1:
                longer.setdefault(frames, []).append(entry)
        each = joined([f"{frames} in {_named(runs)}" for frames, runs in longer.items()])
        yield (
            "The runs count their steps differently, so this comparison counts the environment's "
            f"frames. A step elsewhere in the report is {each}."
        )
    if late := [f"{e.name} ({step_text(e.row['step'])})" for e in entries if not e.on_time]:
        yield (
            f"No checkpoint near step {step_text(step)} is left of {joined(late)}, so the nearest "
            "is shown. Its findings and measures may differ by age alone."
        )
    if entries[1:] and not shared:
        yield (
            "Each run was measured on its own experience, where an agent that sees less scores "
            "better. So only returns and findings are compared."
        )


def _named(entries: Sequence[Entry]) -> str:
    names = [entry.name for entry in entries]
    stems = {stem(entry.document) for entry in entries}
    if names[1:] and len(stems) == 1 and all(stems):
        return f"{len(names)} runs of {stems.pop()}"
    return joined(names) if len(names) <= 3 else counted(len(names), "run")


def _span(figures: Sequence[Estimate]) -> str:
    low, high = (number(pick(figure.value for figure in figures)) for pick in (min, max))
    return low if low == high else f"{low} to {high}"


def setting_text(value: object) -> str:
    """A setting's value as a user would type it."""
    return f"{value:g}" if isinstance(value, float) else str(value)
