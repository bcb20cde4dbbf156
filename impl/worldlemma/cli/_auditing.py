"""The options that `audit` and `watch --audit` share, and opening a run by them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from worldlemma._core.errors import InputError

if TYPE_CHECKING:
    from worldlemma.protocols import Run

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # PyYAML takes 1e-3 for text

Frames = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="An .npy or .npz file to use in place of the replay."),
]
FrameCount = Annotated[int, typer.Option(min=2, help="How many frames to sample.")]
Env = Annotated[
    str | None,
    typer.Option(
        metavar="ID",
        help="Play each checkpoint in this Gymnasium environment, and audit it on that "
        "experience. MODULE:ID imports a module first, and FILE.py:FUNCTION makes your own.",
    ),
]
EnvOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A keyword for making that environment."),
]
Episodes = Annotated[int, typer.Option(min=2, help="The fewest that each checkpoint plays there.")]
ActionRepeat = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Its steps for each action, if not the trainer's."),
]
FailOn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PARTS",
        help="Exit with status 1 on a finding of these parts or kinds, separated by commas: "
        "numerics, experience, encoder, latent, decoder, dynamics, reward, continuation, "
        "critic, actor, a kind such as collapse, or any.",
    ),
]
Assume = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A setting that the trainer did not save."),
]


def keywords(option: str, pairs: Iterable[str] | None) -> dict[str, Any]:
    """From KEY=VALUE, with each value read as YAML."""
    import yaml

    found = {}
    for pair in pairs or ():
        key, _, value = pair.partition("=")
        try:
            found[key] = float(value) if _EXPONENT.fullmatch(value) else yaml.safe_load(value)
        except (yaml.YAMLError, ValueError, RecursionError):  # ValueError: an impossible date
            found[key] = None
        if found[key] is None:
            raise InputError(f"{option} is {pair!r}. Write it as KEY=VALUE.")
    return found


def open_given(path: Path, model: str | None, assume: list[str] | None, kept: Path | None) -> Run:
    """A trainer's folder, or with `model` the user's own checkpoints."""
    from worldlemma.audit.custom import open_custom
    from worldlemma.runs import open_run

    if model is None:
        return open_run(path, assume=keywords("--assume", assume), kept=kept)
    if assume or kept:
        flag = "--assume" if assume else "--kept"
        raise InputError(f"{flag} is for the built-in readers. Leave it out with --model.")
    return open_custom(path, model)


def fail_with(reason: str) -> typer.Exit:
    """Say why `--fail-on` ends the command."""
    typer.echo(f"worldlemma: {reason} (--fail-on)", err=True)
    return typer.Exit(1)
