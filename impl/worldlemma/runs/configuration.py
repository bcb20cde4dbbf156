"""The settings that make one training differ from another, as opposed to one seed from another."""

from __future__ import annotations

import re

from worldlemma._core.errors import InputError
from worldlemma.protocols import Value
from worldlemma.runs.settings import Settings

_INCIDENTAL = re.compile(
    r"""
    (logger|metric|checkpoint|model_manager|_wandb|run\.usage)(\..+)? | filter | report
    | (.+\.)?(
        seed | \w*dir | (exp|run)_name | task_title | from_checkpoint
        | \w*devices? | platform | accelerator | prealloc | compile | \w*threads | replicas?
        | \w+_(addr|address|port) | remote_\w+ | memmap\w* | debug | \w*wandb\w* | \w+_videos?
        | log_(every|grads|zeros|keys_\w+|video_\w+) | \w+_log(_every)? | (save|report|eval)_\w+
    )
    """,
    re.VERBOSE,
)
"""Seeds, paths, names, hardware, and what is saved, logged or evaluated."""
_UNSET = "???"  # Hydra's mark for a value that the trainer fills in later


def configuration(saved: Settings) -> dict[str, Value]:
    """Those of the settings that bear on what is learned. Empty if they cannot be listed."""
    try:
        values = saved.flattened()
    except InputError:
        return {}
    return {k: v for k, v in values.items() if v != _UNSET and not _INCIDENTAL.fullmatch(k)}


def seed(saved: Settings) -> int | None:
    """The training's seed, which every trainer calls so."""
    try:
        return saved.get("seed", int)
    except InputError:
        return None
