"""results.json: all that a sweep's tables and plots need, and small enough to commit."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from worldlemma import __version__
from worldlemma._errors import InputError
from worldlemma._storage import read_json
from worldlemma.agents import TrainConfig
from worldlemma.sweep.estimates import estimate
from worldlemma.sweep.grid import Sweep, floors_task
from worldlemma.sweep.records import Record, current_record
from worldlemma.training import config_from_json
from worldlemma.training.folder import flatten_config

FORMAT = 1
RESULTS = "results.json"
Results = dict[str, Any]
"""The content of results.json, which docs/sweeps.md describes."""

_SECTIONS = ("gates", "finished", "unfinished", "training", "denoising", "audits")
_TRACKS = {"corrected": "CSR-ADM (corrected)", "paper": "CSR-ADM (as printed)"}


class _Series(NamedTuple):
    """The seeds of one configuration."""

    label: str
    settings: dict[str, Any]
    planned: int
    runs: list[dict[str, Any]]


def read_results(path: str | Path) -> Results:
    """Read a sweep's results.json, given the file or its folder."""
    path = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    results = read_json(path, newest_format=FORMAT)
    if not all(isinstance(results.get(section), list) for section in _SECTIONS):
        raise InputError(f"{path} is not the results.json of a sweep.")
    return results


def collect_results(sweep: Sweep, out: Path, endings: Mapping[str, str]) -> Results:
    """Gather the jobs' records. `endings` says how the process of each job just run ended."""
    records = {job.name: current_record(out, job) for job in sweep.jobs}
    finished = {name: record for name, record in records.items() if record.state == "finished"}
    gates = [gate for record in finished.values() for gate in record.gates]

    def of_kind(kind: str) -> list[Record]:
        return [record for record in records.values() if record.kind == kind]

    return {
        "format": FORMAT,
        "version": __version__,
        "title": sweep.title,
        "description": sweep.description,
        "gates": [same[0] for same in _grouped(gates, repr)],
        "finished": list(finished),
        "unfinished": [
            {"name": name, "reason": record.error or endings.get(name, "It has not finished yet.")}
            for name, record in records.items()
            if name not in finished
        ],
        "training": _training(of_kind("train"), of_kind("floors")),
        "denoising": _denoising(of_kind("denoise")),
        "audits": _audits({name: r for name, r in finished.items() if r.kind == "audit"}),
    }


def _training(records: Sequence[Record], floors: Sequence[Record]) -> list[dict[str, Any]]:
    """One panel for each task and noise level."""

    def setting_of(record: Record) -> tuple[str, float, float]:
        noise, reward_noise = record.settings["noise"], record.settings["reward_noise"]
        return record.settings["task"], noise, noise if reward_noise is None else reward_noise

    blind = {record.settings["task"]: record.result for record in floors}
    panels = []
    for panel in _grouped(records, setting_of):
        task, noise, reward_noise = setting_of(panel[0])
        returns = blind[floors_task(task)]
        series = _series(panel, lambda settings: config_from_json(TrainConfig, settings).title)
        panels.append(
            {
                "task": task,
                "noise": noise,
                "reward_noise": reward_noise,
                "floors": returns and {name: _floor(returns[name]) for name in returns},
                "series": [_learning(each) for each in series],
            }
        )
    return panels


def _floor(returns: Sequence[float]) -> dict[str, Any]:
    """A run's score is a mean over episodes, so a floor is one too."""
    return {"episodes": len(returns), **estimate(returns, trim=0)}


def _learning(series: _Series) -> dict[str, Any]:
    """A run that was lengthened has one more evaluation, where it first ended. That is dropped."""
    common = set.intersection(*(set(run["steps"]) for run in series.runs)) if series.runs else set()
    runs = []
    for run in series.runs:
        at = dict(zip(run.pop("steps"), run["returns"], strict=True))
        runs.append(run | {"returns": [at[step] for step in sorted(common)]})
    final = estimate([run["returns"][-1] for run in runs]) if runs else None
    return series._asdict() | {"runs": runs, "steps": sorted(common), "final": final}


def _denoising(records: Sequence[Record]) -> list[dict[str, Any]]:
    rows = []
    for panel in _grouped(records, lambda r: (r.settings["task"], r.settings["noise"])):
        for series in _series(panel, lambda settings: _TRACKS[settings["variant"]]):
            names = ("raw", "shrinkage", "filter") if series.runs else ()
            errors = {name: estimate([run[name] for run in series.runs]) for name in names}
            rows.append(series._asdict() | {"errors": errors or None})
    return rows


def _audits(records: Mapping[str, Record]) -> list[dict[str, Any]]:
    if not records:
        return []
    root = os.path.commonpath([Path(record.settings["run"]).parent for record in records.values()])
    titles = [os.path.relpath(record.settings["run"], root) for record in records.values()]
    labels = _labels(titles, [record.settings for record in records.values()])
    return [
        {"name": name, "label": label, **(record.result or {})}
        for label, (name, record) in zip(labels, records.items(), strict=True)
    ]


def _series(records: Sequence[Record], title_of: Callable[[dict[str, Any]], str]) -> list[_Series]:
    def shared(record: Record) -> dict[str, Any]:
        return {key: value for key, value in record.settings.items() if key != "seed"}

    groups = _grouped(records, lambda record: repr(shared(record)))
    settings = [shared(group[0]) for group in groups]
    labels = _labels([title_of(each) for each in settings], settings)
    return [
        _Series(
            label,
            each,
            planned=len(group),
            runs=[{"seed": r.settings["seed"], **r.result} for r in group if r.result],
        )
        for label, each, group in zip(labels, settings, groups, strict=True)
    ]


def _labels(titles: Sequence[str], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each title, with the settings that set it apart from others of the same title."""
    flat = [flatten_config(each) for each in settings]
    labels = []
    for title, own in zip(titles, flat, strict=True):
        rivals = [other for name, other in zip(titles, flat, strict=True) if name == title]
        apart = [key for key, value in own.items() if any(r[key] != value for r in rivals)]
        words = [
            f"{key}={','.join(map(str, own[key])) if isinstance(own[key], list) else own[key]}"
            for key in apart
            if own[key] is not None
        ]
        labels.append(", ".join([title, *words]))
    return labels


def _grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    """Items with equal keys together, in order of first appearance."""
    groups: dict[Hashable, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
