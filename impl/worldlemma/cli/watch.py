"""`worldlemma watch`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from worldlemma._core.errors import InputError


def watch(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder the trainer logs to.")],
    once: Annotated[bool, typer.Option("--once", help="Keep what is there now, and stop.")] = False,
    interval: Annotated[float, typer.Option(help="Seconds between looks.")] = 2.0,
) -> None:
    """Keep each complete checkpoint of a run, before its trainer deletes or overwrites it.

    The copies go in a folder named worldlemma-kept inside the run, where `audit` finds them.
    Stop with Ctrl-C.
    """
    from worldlemma.runs.trainers import run_folder

    if not 0 < interval <= 86400:
        raise InputError(f"--interval is {interval}. Give seconds, above 0 and within a day.")
    folder = run_folder(run)
    said: set[str] = set()
    try:
        while _look(folder, said, once=once) and not once:
            time.sleep(interval)
    except KeyboardInterrupt:
        print("Stopped watching.")


def _look(folder: Path, said: set[str], *, once: bool) -> bool:
    """Keep what is new, and tell whether to look again. Each other remark is made once."""
    from worldlemma.runs.kept import keep_new
    from worldlemma.runs.trainers import NotARunError, detect

    def say(remark: str) -> None:
        if remark not in said:
            said.add(remark)
            print(remark, flush=True)

    try:
        trainer = detect(folder, {})
    except InputError as error:
        # A trainer that is starting, or restarting, may not have written its settings yet.
        if once or not (said or isinstance(error, NotARunError)):
            raise
        say(f"Waiting. {error}")
        return True
    if trainer.keeps_all:
        say(f"{folder} is a run of {trainer.title}, which keeps every checkpoint already.")
        return False
    if not once:
        say(f"Watching the {trainer.name} run in {trainer.folder}. Stop with Ctrl-C.")
    kept = 0
    for saved in keep_new(trainer):
        kept += 1
        print(f"Kept step {saved.step} as {saved.path}", flush=True)
    for _, reason in trainer.unreadable:
        say(f"Not kept: {reason}")
    if once and not kept:
        say("No new checkpoint to keep.")
    return True
