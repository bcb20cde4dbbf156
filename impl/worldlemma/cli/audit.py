"""`worldlemma audit`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated, Literal

import typer

from worldlemma._core.errors import InputError
from worldlemma._core.wording import parse_step
from worldlemma.cli._auditing import (
    ActionRepeat,
    Assume,
    Env,
    EnvOption,
    Episodes,
    FailOn,
    FrameCount,
    Frames,
    fail_with,
    keywords,
    open_given,
)
from worldlemma.cli._terminal import Device, Seed, progress_bar
from worldlemma.cli.calibrate import Decimal, Overwrite, ReturnColumn, StepColumn, Window

Out = Annotated[Path, typer.Option(metavar="DIR", help="Where to write the report and its data.")]


def audit(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")
    ],
    out: Out,
    env: Env = None,
    env_option: EnvOption = None,
    episodes: Episodes = 10,
    action_repeat: ActionRepeat = None,
    frames: Frames = None,
    frames_key: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The array of frames, if that file has several."),
    ] = None,
    frames_channels: Annotated[
        Literal["first", "last"] | None,
        typer.Option(help="Where their colour axis is, if the shape does not show it."),
    ] = None,
    frame_count: FrameCount = 5000,
    protocol: Annotated[
        Literal["fast", "paper"], typer.Option(help="paper probes every frame; fast samples them.")
    ] = "fast",
    latent: Annotated[
        Literal["embedding", "posterior"], typer.Option(help="What to audit.")
    ] = "embedding",
    window: Window = None,
    share: Annotated[
        bool | None,
        typer.Option(
            help="Whether the runs are compared on the same experience. By default, those of one "
            "task are.",
            show_default=False,
        ),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="STEP", help="Compare the runs here, not at the last that they reach."
        ),
    ] = None,
    fail_on: FailOn = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="Load any other model with this function. RUN is then a checkpoint file, or a "
            "folder of them with steps in their names.",
        ),
    ] = None,
    assume: Assume = None,
    kept: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Where `watch --to` kept checkpoints. Once for each run."),
    ] = None,
    returns: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="TABLE",
            help="Steps and returns to use in place of the log. Once for each run, or one table "
            "that names them.",
        ),
    ] = None,
    returns_scale: Annotated[
        float | None,
        typer.Option(
            metavar="N", help="That table's steps for each of the checkpoints', if it leaves doubt."
        ),
    ] = None,
    step_column: StepColumn = None,
    return_column: ReturnColumn = None,
    decimal: Decimal = None,
    return_window: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="STEPS", help="Average returns within this many steps of a checkpoint."
        ),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Say whether an agent is healthy, and which of its parts is at fault."""
    from worldlemma.audit.calibration import parse_window
    from worldlemma.audit.findings.catalogue import parse_kinds
    from worldlemma.audit.options import Options
    from worldlemma.audit.report import terminal_summary
    from worldlemma.audit.runs import audit_runs
    from worldlemma.runs import returns_from_table

    fatal = parse_kinds(fail_on or [])
    options = Options(
        frames=frames,
        frames_key=frames_key,
        frames_channels=frames_channels,
        env=env,
        env_options=keywords("--env-option", env_option),
        episodes=episodes,
        action_repeat=action_repeat,
        share=share,
        at=None if at is None else parse_step(at),
        frame_count=frame_count,
        protocol=protocol,
        latent=latent,
        window=None if window is None else parse_window(window),
        return_window=return_window,
        seed=seed,
        device=device,
        overwrite=overwrite,
    )
    if kept and len(kept) != len(runs):
        raise InputError("Give --kept once for each run, in their order.")
    if returns and len(returns) not in (1, len(runs)):
        raise InputError("Give --returns once for each run, in their order, or one table of all.")
    if at is not None and len(runs) < 2:
        raise InputError("--at is the step to compare several runs at. Name another run.")
    opened = [
        open_given(path, model, assume, kept[n] if kept else None) for n, path in enumerate(runs)
    ]
    if returns:
        read = partial(
            returns_from_table,
            step_column=step_column,
            return_column=return_column,
            decimal=decimal,
            scale=returns_scale,
            among=opened if len(returns) < len(runs) else (),
        )
        opened = [
            replace(run, returns=read(run, file)) for run, file in zip(opened, cycle(returns))
        ]
    elif step_column or return_column or decimal or returns_scale:
        typer.echo("worldlemma: the table options are ignored without --returns.", err=True)
    with progress_bar() as progress:
        documents = audit_runs(opened, out, options, progress)
    print(terminal_summary(documents, options.at))
    print(f"\nReport: {out / 'report.html'}")

    found = {finding["kind"] for document in documents for finding in document["findings"]}
    if found & fatal:
        raise fail_with(f"found {', '.join(sorted(found & fatal))}")
    if fatal and any(entry["newest"] for document in documents for entry in document["unreadable"]):
        raise fail_with("the newest checkpoint cannot be read")
