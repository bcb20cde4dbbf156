"""The `worldlemma` command.

Each command is a function in the module of its name. The modules import their machinery inside
that function, so `--help` answers at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

from worldlemma import __version__
from worldlemma.cli import audit, calibrate, channels, claims, demo, denoise, sweep, train, watch
from worldlemma.cli._terminal import new_app, run_app

_COMMANDS = (
    *(demo.demo, audit.audit, calibrate.calibrate, watch.watch),
    *(claims.claims, denoise.denoise, train.train, channels.channels, sweep.sweep),
)

app = new_app()
for _command in _COMMANDS:
    app.command()(_command)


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
    """Run the command."""
    run_app(app, "worldlemma", arguments)
