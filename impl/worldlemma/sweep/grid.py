"""From a preset or a TOML file to a list of jobs, each checked before any runs."""

from __future__ import annotations

import dataclasses
import glob
import hashlib
import itertools
import math
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.settings import flatten_config, split_setting
from worldlemma._core.storage import require_format, strict_json
from worldlemma.agents import TrainConfig
from worldlemma.envs.tasks import body_of, make_env
from worldlemma.sweep.kinds import KINDS

FORMAT = 1
_BLOCKS = ("train", "denoise", "audit")
_MOST_JOBS = 20_000
_LONGEST_NAME = 120
_LIST_SETTINGS = {
    key
    for key, value in flatten_config(dataclasses.asdict(TrainConfig(task=""))).items()
    if isinstance(value, tuple)
}
"""Settings whose single value is a list, such as sac.hidden."""


@dataclass(frozen=True)
class Job:
    """One point of a grid."""

    kind: str
    """One of train, denoise, audit and floors."""
    name: str
    """Its kind, a slash, and a file name made from its settings."""
    settings: Mapping[str, Any]
    """All of them, defaults included, as JSON data."""


@dataclass(frozen=True)
class Sweep:
    """What `load_sweep` returns."""

    title: str
    description: str
    jobs: tuple[Job, ...]
    slurm: Mapping[str, Any]
    """Options for sbatch, from the file's [slurm] table."""


def list_presets() -> dict[str, Path]:
    """Each preset's name and TOML file. A wheel carries a copy of the checkout's."""
    package = Path(__file__).resolve().parent
    folder = package / "presets"
    if not folder.is_dir():
        folder = package.parents[2] / "experiments" / "control" / "presets"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_sweep(source: str | Path, overrides: Iterable[str] = ()) -> Sweep:
    """Read a preset or a TOML file, in the format of docs/guide/sweeps.md.

    Args:
        overrides: `key=value` or `key=[value, ...]`. Each replaces that setting in every block
            whose kind has it.

    Raises:
        InputError: If any job's settings are wrong.
    """
    path = _locate(source)
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as TOML, in UTF-8: {error}.") from error
    try:
        _check_layout(document)
        jobs = _jobs(_blocks(document, overrides), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    title, description = document.get("title", path.stem), document.get("description", "")
    return Sweep(title, " ".join(description.split()), jobs, document.get("slurm", {}))


def split_axis(text: str) -> tuple[str, Any]:
    """The key and value of `key=value`. The value is a list if in brackets, and else text."""
    key, value = split_setting(text)
    if not (value.startswith("[") and value.endswith("]")):
        return key, value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:  # the shell has eaten the quotes
        return key, [item.strip() for item in value[1:-1].split(",")]


def _locate(source: str | Path) -> Path:
    presets = list_presets()
    if Path(source).is_file():
        return Path(source)
    if str(source) not in presets:
        raise InputError(
            f"{source} is neither a file nor a preset. The presets, which are the files in "
            f"experiments/control/presets of the checkout: {', '.join(presets) or 'none found'}."
        )
    return presets[str(source)]


def _check_layout(document: Mapping[str, Any]) -> None:
    shapes = {"format": int, "title": str, "description": str, "slurm": dict}
    for key, value in document.items():
        if key in _BLOCKS:
            if not (isinstance(value, list) and all(isinstance(block, dict) for block in value)):
                raise InputError(f"Write each {key} block under [[{key}]], in double brackets.")
        elif not isinstance(value, shapes.get(key, ())):
            raise InputError(
                f"Cannot use {key} at the top level. That holds title and description (text), "
                "format, [slurm], and settings under [[train]], [[denoise]] or [[audit]]."
            )
    require_format(document.get("format", FORMAT), FORMAT, "It")
    if not any(document.get(kind) for kind in _BLOCKS):
        raise InputError(
            "There is nothing to run. Add a [[train]], [[denoise]] or [[audit]] block."
        )


def _blocks(
    document: Mapping[str, Any], overrides: Iterable[str]
) -> list[tuple[str, dict[str, Any]]]:
    blocks = [(kind, flatten_config(block)) for kind in _BLOCKS for block in document.get(kind, [])]
    for key, value in map(split_axis, overrides):
        takers = [block for kind, block in blocks if _has_setting(kind, key)]
        for block in takers or [blocks[0][1]]:  # if none has it, the first block explains why
            block[key] = value
    return [
        (kind, {key.replace("-", "_"): value for key, value in block.items()})
        for kind, block in blocks
    ]


def _has_setting(kind: str, key: str) -> bool:
    names = {field.name for field in dataclasses.fields(KINDS[kind].settings)}
    return key.partition(".")[0] in names or (kind, key) == ("train", "preset")


def _jobs(blocks: list[tuple[str, dict[str, Any]]], folder: Path) -> tuple[Job, ...]:
    """Floors first, then seed by seed, so that a sweep cut short has tried everything once."""
    jobs: dict[str, Job] = {}
    names: dict[str, Job] = {}
    for kind, block in blocks:
        for given in _points(kind, block, folder, room=_MOST_JOBS - len(jobs)):
            job = _job(kind, given)
            job = jobs.setdefault(repr((kind, job.settings)), job)
            if names.setdefault(job.name, job) is not job:
                raise InputError(
                    f"Two jobs {job.name} differ only in {' or '.join(KINDS[kind].may_change)}. "
                    "Keep the longest: its learning curve passes through the others."
                )
    for task in {job.settings["task"] for job in jobs.values() if "task" in job.settings}:
        make_env(task).close()
    trained = [floors_task(job.settings["task"]) for job in jobs.values() if job.kind == "train"]
    floors = [_job("floors", {"task": task}) for task in dict.fromkeys(trained)]
    return (*floors, *sorted(jobs.values(), key=lambda job: job.settings["seed"]))


def floors_task(task: str) -> str:
    """The task whose floors apply: a blind policy earns the same on every view of a body."""
    return body_of(task) or task


def _points(
    kind: str, block: Mapping[str, Any], folder: Path, room: int
) -> Iterator[dict[str, str]]:
    """Every combination of the block's values, as text."""
    if (required := KINDS[kind].named_by[0]) not in block:
        raise InputError(f"A [[{kind}]] block has no {required}. Give it one, or a list.")
    if "preset" in block and kind != "train":
        raise InputError(f"A [[{kind}]] block takes no preset. Remove it.")
    axes = {key: _axis(key, value) for key, value in block.items()}
    for key in {"run", "frames"} & axes.keys() if kind == "audit" else ():
        axes[key] = [path for pattern in axes[key] for path in _matches(key, pattern, folder)]
    if math.prod(map(len, axes.values())) > room:
        raise InputError(f"The grid has more than {_MOST_JOBS:,} jobs. Split it.")
    return (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))


def _axis(key: str, value: Any) -> list[str]:
    if value == []:
        raise InputError(f"{key} is an empty list, which leaves no job. Give it a value.")
    if not isinstance(value, list):
        return [_text(value)]
    is_one = key in _LIST_SETTINGS and not isinstance(value[0], list)
    return [_text(item) for item in ([value] if is_one else value)]


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _matches(key: str, pattern: str, folder: Path) -> list[str]:
    """The run folders or frame files that `pattern` names, relative to the TOML file."""
    wanted = str(Path(pattern).expanduser())
    found = glob.glob(wanted, root_dir=folder)  # noqa: PTH207 (Path.glob refuses absolute patterns)
    found = [wanted] if (folder / wanted).exists() else sorted(found)
    paths = [(folder / path).resolve() for path in found]
    paths = [path for path in paths if path.is_dir() == (key == "run")]
    if not paths:
        thing = "folder" if key == "run" else "file"
        raise InputError(
            f"{key} = {pattern!r} matches no {thing}. Paths start at {folder.resolve()}."
        )
    return [str(path) for path in paths]


def _job(kind: str, given: Mapping[str, str]) -> Job:
    settings = strict_json(dataclasses.asdict(KINDS[kind].configure(given)))
    values = {**given, **flatten_config(settings)}
    always, unnamed = KINDS[kind].named_by, KINDS[kind].may_change
    keys = [*always, *sorted(given.keys() - {*always, *unnamed})]
    bare = ("task", "method", "variant", "run")
    words = {
        key: _text(values[key]) if key in bare else f"{key}={_text(values[key])}" for key in keys
    }
    full = "_".join(words.values())
    if kind == "audit":
        words["run"] = Path(words["run"]).name
    name = re.sub(r"[^A-Za-z0-9.,=_-]+", "-", "_".join(words.values())).lstrip(".")[:_LONGEST_NAME]
    if name != full:
        name += "_" + hashlib.sha256(full.encode(errors="replace")).hexdigest()[:8]
    return Job(kind, f"{kind}/{name}", settings)
