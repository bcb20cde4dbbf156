"""What the commands share: exit statuses, common options and the progress bar."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, ProgressLines

Device = Annotated[
    str | None,
    typer.Option(help="cpu, cuda or cuda:N. Where no default is shown: CUDA when present."),
]
Seed = Annotated[int, typer.Option(min=0, help="Seed of every random choice.")]
SkipProperties = Annotated[
    bool,
    typer.Option("--skip-properties", help="Start without a pass of the properties. Recorded."),
]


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
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may fit no encoding
    try:
        try:
            app(arguments, prog_name=name)
        finally:
            _flush_output()
    except BrokenPipeError:  # the reader has seen enough
        raise SystemExit(1) from None
    except InputError as error:
        message = str(error)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        target = error.filename or "the output"
        message = f"Cannot write {target}: {error.strerror}. Free some space and run again."
    else:
        return
    print(f"{name}: {message}", file=sys.stderr)
    raise SystemExit(2)


def _flush_output() -> None:
    """Fail now, if at all. What cannot be written is dropped, or Python would try again at exit."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Progress with time remaining, on stderr: a bar on a terminal, spaced lines in a log."""
    if not sys.stderr.isatty():
        yield ProgressLines()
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
