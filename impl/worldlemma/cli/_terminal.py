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

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 1.0, 15.0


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
    if not sys.stderr.isatty():
        yield _Lines()
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda label, done, total: bar.update(
            task, description=label, completed=done, total=total
        )


class _Lines:
    """Progress for a log. The time remaining assumes the mean pace since the first report."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None
        self._next_line = 0.0

    def __call__(self, label: str, done: float, total: float) -> None:
        now = time.monotonic()
        if self._first is None or done < self._first[1]:
            self._first, self._next_line = (now, done), now + _SECONDS_TO_FIRST_LINE
        started, done_before = self._first
        if now >= self._next_line and done > done_before:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            left = timedelta(seconds=round((now - started) * (total - done) / (done - done_before)))
            print(f"{label}: {done / total:.0%}, {left} remaining", file=sys.stderr, flush=True)
