"""results.json: all that a sweep's tables and plots need, and small enough to commit."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from worldlemma import __version__
from worldlemma._core.errors import InputError
from worldlemma._core.settings import config_from_json, flatten_config
from worldlemma._core.storage import read_json
from worldlemma.agents import TrainConfig
from worldlemma.sweep.estimates import estimate
from worldlemma.sweep.grid import Sweep, floors_task
from worldlemma.sweep.records import Record, current_record

FORMAT = 3
RESULTS = "results.json"
Results = dict[str, Any]
"""The content of results.json, which docs/guide/sweeps.md describes."""

_SECTIONS = ("gates", "finished", "unfinished", "training", "denoising", "audits")
_TRACKS = {"corrected": "CSR-ADM (corrected)", "paper": "CSR-ADM (as printed)"}
_Settings = dict[str, Any]


class _Series(NamedTuple):
    """The seeds of one configuration."""

    label: str
    settings: _Settings
    planned: int
    runs: list[dict[str, Any]]


def read_results(path: str | Path) -> Results:
    """Read a sweep's results.json, given the file or its folder."""
    path = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    results = read_json(path, newest_format=FORMAT)
    if not all(isinstance(results.get(section), list) for section in _SECTIONS):
        raise InputError(f"{path} is not the results.json of a sweep.")
    if results["format"] == 1:  # its intervals over seeds were bootstraps, and too narrow
        for series in (series for panel in results["training"] for series in panel["series"]):
            series["final"] = _final(series["runs"])
        for series in results["denoising"]:
            series["errors"] = _errors(series["runs"])
    for panel in results["training"] if results["format"] < 3 else ():
        noises = {key: panel[key] for key in ("task", "noise", "reward_noise")}
        panel["title"] = TrainConfig(method="raw", **noises).conditions
    return results | {"format": FORMAT}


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
    """One panel for each task, with its noise, distractors and faults."""

    def config_of(settings: _Settings) -> TrainConfig:
        return config_from_json(TrainConfig, settings)

    blind = {record.settings["task"]: record.result for record in floors}
    panels = []
    for series in _panels(records, lambda s: config_of(s).conditions, lambda s: config_of(s).title):
        config = config_of(series[0].settings)
        returns = blind[floors_task(config.task)]
        panels.append(
            {
                "title": config.conditions,
                "task": config.task,
                "noise": config.noise,
                "reward_noise": config.reward_noise_std,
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
    return series._asdict() | {"runs": runs, "steps": sorted(common), "final": _final(runs)}


def _final(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    return estimate([run["returns"][-1] for run in runs]) if runs else None


def _denoising(records: Sequence[Record]) -> list[dict[str, Any]]:
    panels = _panels(records, itemgetter("task", "noise"), lambda s: _TRACKS[s["variant"]])
    return [each._asdict() | {"errors": _errors(each.runs)} for panel in panels for each in panel]


def _errors(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    names = ("raw", "shrinkage", "filter")
    return {name: estimate([run[name] for run in runs]) for name in names} if runs else None


def _audits(records: Mapping[str, Record]) -> list[dict[str, Any]]:
    if not records:
        return []
    root = os.path.commonpath([Path(record.settings["run"]).parent for record in records.values()])
    settings = [record.settings for record in records.values()]
    label_of = _labeller([settings], lambda each: os.path.relpath(each["run"], root))
    return [
        {"name": name, "label": label_of(record.settings), **(record.result or {})}
        for name, record in records.items()
    ]


def _panels(
    records: Sequence[Record],
    panel_of: Callable[[_Settings], Hashable],
    title_of: Callable[[_Settings], str],
) -> list[list[_Series]]:
    """The records grouped into panels, and within each into the seeds of one configuration."""

    def shared(record: Record) -> _Settings:
        """All but the seeds: a run's, and that which draws its distractors."""
        settings = {key: value for key, value in record.settings.items() if key != "seed"}
        if distractors := settings.get("distractors"):
            settings["distractors"] = {k: v for k, v in distractors.items() if k != "seed"}
        return settings

    def series(seeds: list[Record]) -> _Series:
        runs = [{"seed": r.settings["seed"], **r.result} for r in seeds if r.result]
        return _Series(label_of(shared(seeds[0])), shared(seeds[0]), len(seeds), runs)

    panels = [
        _grouped(panel, lambda record: repr(shared(record)))
        for panel in _grouped(records, lambda record: panel_of(record.settings))
    ]
    label_of = _labeller([[shared(seeds[0]) for seeds in panel] for panel in panels], title_of)
    return [[series(seeds) for seeds in panel] for panel in panels]


def _labeller(
    panels: Sequence[Sequence[_Settings]], title_of: Callable[[_Settings], str]
) -> Callable[[_Settings], str]:
    """Labels as a title, with the settings that tell others of that title apart in any panel.

    A configuration so has one label, and one colour, whatever stands beside it in a panel.
    """
    varied: set[tuple[str, str]] = set()
    for panel in panels:
        for rivals in _grouped(panel, title_of):
            title, (first, *others) = title_of(rivals[0]), map(flatten_config, rivals)
            for other in others:  # a job of format 1 lacks the later settings
                varied.update((title, k) for k in first | other if other.get(k) != first.get(k))

    def label_of(settings: _Settings) -> str:
        title = title_of(settings)
        words = [
            f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
            for key, value in flatten_config(settings).items()
            if (title, key) in varied and value is not None
        ]
        return ", ".join([title, *words])

    return label_of


def _grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    """Items with equal keys together, in order of first appearance."""
    groups: dict[Hashable, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
