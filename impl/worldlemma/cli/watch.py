"""`worldlemma watch`."""

from __future__ import annotations

import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from worldlemma._core.errors import InputError
from worldlemma.cli._auditing import (
    ActionRepeat,
    Assume,
    Env,
    EnvOption,
    Episodes,
    FailOn,
    FrameCount,
    Frames,
    keywords,
    open_given,
)
from worldlemma.cli._terminal import Seed

if TYPE_CHECKING:
    from worldlemma.runs.keeping import Keeper

_SAVING_SECONDS = 120
"""An incomplete file that changed this recently may be a save in progress."""


def watch(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder the trainer logs to.")],
    to: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the copies here, outside the run.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Keep what is there now, and stop.")] = False,
    interval: Annotated[float, typer.Option(help="Seconds between looks.")] = 2.0,
    audit: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Audit each new checkpoint, and keep the report here."),
    ] = None,
    fail_on: FailOn = None,
    patience: Annotated[
        int, typer.Option(min=1, metavar="N", help="Fail once N checkpoints in a row have it.")
    ] = 1,
    env: Env = None,
    env_option: EnvOption = None,
    episodes: Episodes = 10,
    action_repeat: ActionRepeat = None,
    frames: Frames = None,
    frame_count: FrameCount = 5000,
    assume: Assume = None,
    seed: Seed = 0,
    device: Annotated[
        str, typer.Option(help="cpu, cuda or cuda:N. The default leaves the GPU to the trainer.")
    ] = "cpu",
) -> None:
    """Keep each complete checkpoint of a run, and with --audit say how the agent is doing.

    Trainers delete or overwrite their checkpoints. The copies go in a folder named worldlemma-kept
    inside the run, or in the one given with --to. `audit` finds them in either. Stop with Ctrl-C.
    """
    from worldlemma.runs.keeping import Keeper
    from worldlemma.runs.trainers import run_folder

    if not 0 < interval <= 86400:
        raise InputError(f"--interval is {interval}. Give seconds, above 0 and within a day.")
    if audit is None and (fail_on or env or env_option or action_repeat or frames or assume):
        raise InputError("Some of those options are for auditing. Name a folder with --audit.")
    folder = run_folder(run)
    look = partial(_look, folder, Keeper(folder, to), set(), once=once, auditing=bool(audit))
    try:
        if audit is None:
            while look() and not once:
                time.sleep(interval)
            return
        from worldlemma.audit.options import Options
        from worldlemma.cli._following import Vigil

        options = Options(
            frames=frames,
            env=env,
            env_options=keywords("--env-option", env_option),
            episodes=episodes,
            action_repeat=action_repeat,
            frame_count=frame_count,
            seed=seed,
            device=device,
        )
        keywords("--assume", assume)  # a slip is refused now, and not at the first checkpoint
        opener = partial(open_given, folder, None, assume, to)
        vigil = Vigil(folder, opener, audit, options, fail_on or [], patience)
        if once:
            look()
            vigil.audit()
            vigil.end_on_a_fault()
        else:
            vigil.keep(look, interval)
    except KeyboardInterrupt:
        print("Stopped watching.")
    except Exception as error:
        if not fail_on or isinstance(error, InputError | typer.Exit):
            raise
        traceback.print_exc()
        raise typer.Exit(3) from None  # Python's own 1 would have a job script stop the trainer


def _look(folder: Path, keeper: Keeper, said: set[str], *, once: bool, auditing: bool) -> bool:
    """Keep what is new, and tell whether to look again. Each other remark is made once."""
    from worldlemma.runs.formats.limits import reading
    from worldlemma.runs.trainers import NotARunError, detect

    def say(remark: str) -> None:
        if remark not in said:
            said.add(remark)
            print(remark, flush=True)

    try:
        with reading(folder):
            trainer = detect(folder, {})
            if trainer.keeps_all:
                remark = f"{folder} is a run of {trainer.title}, which keeps every checkpoint"
                if not auditing:
                    say(f"{remark} already.")
                return False
            if not once:
                say(f"Watching the {trainer.name} run in {trainer.folder}. Stop with Ctrl-C.")
                if trainer.saves_once:
                    say(f"{trainer.title} saves only when it ends, unless you have changed that.")
            if not keeper.leave_pointer(trainer):
                say(f"{folder} cannot record where its copies are. Give `audit` them with --kept.")
            kept = 0
            for saved in keeper.keep_new(trainer):
                kept += 1
                print(f"Kept step {saved.step} as {saved.path}", flush=True)
    except InputError as error:
        # A trainer that is starting, or restarting, may not have written its settings yet.
        if once or not (said or isinstance(error, NotARunError)):
            raise
        say(f"Waiting. {error}")
        return True
    for _, reason in trainer.unreadable:
        say(f"Not kept: {reason}")
    if not once:
        for reason in keeper.unwritten:
            say(f"Not kept yet, and tried again at every look: {reason}")
        return True
    damaged = [why for path, why in trainer.unreadable if not (keeper.safe and _is_recent(path))]
    if failed := keeper.unwritten + damaged:
        raise InputError(f"{len(failed)} checkpoint(s) could not be kept. {failed[0]}")
    if not kept:
        say("No new checkpoint to keep.")
    return True


def _is_recent(path: Path) -> bool:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime < _SAVING_SECONDS
    return True  # the trainer has just removed it
