"""Which runs belong together: those of one task, and the seeds of one configuration."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

Document = Mapping[str, Any]

_LAUNCH = re.compile(
    r"(?<!\d)(20\d\d-?\d\d-?\d\d([-_T/ ]\d\d([-:_]?\d\d){1,2})?|1\d{9})(?!\d)|(?<![^/])version_\d+"
)
"""The time at which a run was started, or the number that Lightning gave it."""
_SAID_SEED = r"seed[-_= ]?\d+|(?<![a-z])(run|trial|rep)[-_= ]?\d+"
_ALONE = r"(?<!\de-)(?<![^-_/= ])"  # where a number is no exponent, and no part of a word
_SEPARATORS = "-_./ "


def by_task(documents: Sequence[Document]) -> list[list[Document]]:
    """The runs of each task. Where their steps count differently, they are turned into frames."""
    tasks: dict[object, list[Document]] = {}
    for document in documents:
        provenance = document.get("provenance", {})
        peers = provenance.get("compared_with")
        tasks.setdefault(min(peers) if peers else provenance.get("task"), []).append(document)
    return [list(map(_in_frames, runs)) if count_apart(runs) else runs for runs in tasks.values()]


def frames_per_step(document: Document) -> int | None:
    """How many of the environment's frames one of the run's steps is, if that is known."""
    frames: int | None = document.get("provenance", {}).get("frames_per_step")
    return frames


def count_apart(documents: Sequence[Document]) -> bool:
    """Whether one step is known to be more frames in some of the runs than in others."""
    return len(set(map(frames_per_step, documents)) - {None}) > 1


def _in_frames(document: Document) -> Document:
    scale, exhibits = frames_per_step(document) or 1, document.get("exhibits", {})
    rows = {
        key: [{**row, "step": row["step"] * scale} for row in document.get(key) or ()]
        for key in ("checkpoints", "findings")
    }
    if curve := exhibits.get("returns"):
        exhibits = {**exhibits, "returns": {**curve, "steps": [x * scale for x in curve["steps"]]}}
    return {**document, **rows, "exhibits": exhibits}


def settings_of(document: Document) -> dict[str, object]:
    """Its configuration, of which the trainer is the first part."""
    trainer = document.get("provenance", {}).get("trainer")
    return ({"trainer": trainer} if trainer else {}) | dict(document.get("configuration") or {})


def stem(document: Document) -> str:
    """Its name, less its launch and the one number that is likeliest to be its seed.

    >>> [stem({"name": name, "seed": 7}) for name in ("s4_seed1", "7/depth-2", "b7", "lr_1e-3")]
    ['s4', 'depth-2', 'b', 'lr_1e-3']
    """
    name, seed = _LAUNCH.sub("", document["name"]).strip(_SEPARATORS), document.get("seed")
    saved = "(?!)" if seed is None else rf"0*{seed}(?![^-_/ ])"
    for pattern in (
        _SAID_SEED,
        rf"{_ALONE}(s[-_= ]?)?{saved}",
        rf"(?<![a-z])s[-_= ]?\d+|(?<![^/])\d+(?=/)|{_ALONE}\d+$",
        rf"(?<=[a-z]){saved}",
    ):
        if found := list(re.finditer(pattern, name, re.IGNORECASE)):
            start, end = found[-1].span()
            return (name[:start].rstrip(_SEPARATORS) + name[end:]).strip(_SEPARATORS)
    return name


def by_configuration(documents: Sequence[Document]) -> dict[str, list[str]]:
    """The names of each one's seeds, under its label.

    Runs with the same settings are seeds, unless their names or seeds say otherwise. A change to
    the code shows in no setting, but people name their runs after it.
    """
    alike: dict[str, list[Document]] = {}
    for document in documents:
        alike.setdefault(repr(sorted(settings_of(document).items())), []).append(document)
    groups: dict[str, list[str]] = {}
    everyone = {document["name"] for document in documents}
    for runs in alike.values():
        by_name: dict[str, list[Document]] = {}
        for run in runs:
            by_name.setdefault(stem(run), []).append(run)
        if len(by_name) == len(runs) == len({run.get("seed") for run in runs} - {None}):
            by_name = {"": runs}  # each has a name and a seed of its own
        for label, some in by_name.items():
            names = [run["name"] for run in some]
            if _numbered_for_another_reason(some):
                groups |= {name: [name] for name in names}
            else:
                free = label not in groups and label not in everyone.difference(names)
                groups[label if label and names[1:] and free else ", ".join(names)] = names
    return groups


def _numbered_for_another_reason(runs: Sequence[Document]) -> bool:
    """As depth-2 and depth-4 are, if they have one seed. Not so run-1 and run-2, or two dates."""
    seeds = {run.get("seed") for run in runs}
    names = {_LAUNCH.sub("", run["name"]) for run in runs}
    said = any(re.search(_SAID_SEED, name, re.IGNORECASE) for name in names)
    return len(seeds) == 1 < len(names) and None not in seeds and not said
