"""What the commands share: exit statuses, common options and the progress bar."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated

import typer

from worldlemma._errors import InputError
from worldlemma._progress import Progress

Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.  [default: CUDA when present]")
]
Seed = Annotated[int, typer.Option(min=0, help="Seed of every random choice.")]
SkipProperties = Annotated[
    bool,
    typer.Option("--skip-properties", help="Start without a pass of the properties. Recorded."),
]

_SECONDS_BETWEEN_LINES = 15.0


def new_app(description: str | None = None) -> typer.Typer:
    """A command with plain help and plain tracebacks."""
    return typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer, name: str, arguments: Sequence[str] | None = None) -> None:
    """Run a command. Exit status: 0 done, 2 bad input, 1 anything else."""
    try:
        app(arguments, prog_name=name)
    except InputError as error:
        print(f"{name}: {error}", file=sys.stderr)
        raise SystemExit(2) from None


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Progress with time remaining, on stderr: a bar on a terminal, spaced lines in a log."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
    task = bar.add_task("starting", total=None)
    last_line = -_SECONDS_BETWEEN_LINES

    def report(label: str, done: float, total: float) -> None:
        nonlocal last_line
        bar.update(task, description=label, completed=done, total=total)
        left = bar.tasks[0].time_remaining
        due = time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES
        if not console.is_terminal and left and due:
            last_line = time.monotonic()
            line = f"{label}: {done / total:.0%}, {timedelta(seconds=left)} remaining"
            console.print(line, soft_wrap=True)

    if console.is_terminal:
        with bar:
            yield report
    else:
        yield report
