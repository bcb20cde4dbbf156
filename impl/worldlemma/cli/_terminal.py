"""What the commands share: common options and the progress bar."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated

import typer

from worldlemma._progress import Progress

Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N.  [default: CUDA when present]")
]
Seed = Annotated[int, typer.Option(min=0, help="Seed of every random choice.")]

_SECONDS_BETWEEN_LINES = 15.0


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
