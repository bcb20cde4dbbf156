"""The `worldlemma` command.

Each command is a function in the module of its name. The modules import their machinery inside
that function, so `--help` answers at once.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from worldlemma import __version__
from worldlemma._errors import InputError

_COMMANDS = ("demo", "audit", "calibrate", "watch", "claims", "denoise", "train", "sweep")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in _COMMANDS:
    if find_spec(f"{__name__}.{_name}"):
        app.command()(getattr(import_module(f"{__name__}.{_name}"), _name))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"worldlemma {__version__}")
        raise typer.Exit


@app.callback()
def _worldlemma(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Audit world models, learn denoised causal states, and read the claims behind both."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. Exit status: 0 done, 2 bad input, 1 anything else."""
    try:
        app(arguments, prog_name="worldlemma")
    except InputError as error:
        print(f"worldlemma: {error}", file=sys.stderr)
        raise SystemExit(2) from None
