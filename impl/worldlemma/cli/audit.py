"""`worldlemma audit`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from worldlemma._core.errors import InputError
from worldlemma.cli._terminal import Device, Seed, progress_bar
from worldlemma.cli.calibrate import Decimal, Overwrite, ReturnColumn, StepColumn, Window

if TYPE_CHECKING:
    from worldlemma.protocols import Run


Out = Annotated[Path, typer.Option(metavar="DIR", help="Where to write the report and its data.")]


def audit(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")
    ],
    out: Out,
    frames: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An .npy or .npz file to use in place of the replay."),
    ] = None,
    frames_key: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The array of frames, if that file has several."),
    ] = None,
    frames_channels: Annotated[
        Literal["first", "last"] | None,
        typer.Option(help="Where their colour axis is, if the shape does not show it."),
    ] = None,
    frame_count: Annotated[int, typer.Option(min=2, help="How many frames to sample.")] = 5000,
    protocol: Annotated[
        Literal["fast", "paper"], typer.Option(help="paper probes every frame; fast samples them.")
    ] = "fast",
    latent: Annotated[
        Literal["embedding", "posterior"], typer.Option(help="What to audit.")
    ] = "embedding",
    window: Window = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PARTS",
            help="Exit with status 1 on a finding of these parts or kinds, separated by commas: "
            "numerics, experience, encoder, latent, decoder, dynamics, reward, continuation, "
            "critic, actor, a kind such as collapse, or any.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="Load any other model with this function. RUN is then a checkpoint file, or a "
            "folder of them with steps in their names.",
        ),
    ] = None,
    assume: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A setting that the trainer did not save."),
    ] = None,
    kept: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where `watch --to` kept the run's checkpoints."),
    ] = None,
    returns: Annotated[
        Path | None,
        typer.Option(metavar="TABLE", help="Steps and returns to use in place of the run's log."),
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
    import dataclasses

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
        frame_count=frame_count,
        protocol=protocol,
        latent=latent,
        window=None if window is None else parse_window(window),
        return_window=return_window,
        seed=seed,
        device=device,
        overwrite=overwrite,
    )
    if kept is not None and len(runs) > 1:
        raise InputError("--kept gives the checkpoints of one run. Audit each run on its own.")
    opened = [_open(path, model, assume or [], kept) for path in runs]
    if returns is not None:
        if len(opened) > 1:
            raise InputError("--returns gives the returns of one run. Audit each run on its own.")
        logged = returns_from_table(
            opened[0],
            returns,
            step_column=step_column,
            return_column=return_column,
            decimal=decimal,
            scale=returns_scale,
        )
        opened = [dataclasses.replace(opened[0], returns=logged)]
    elif step_column or return_column or decimal or returns_scale:
        typer.echo("worldlemma: the table options are ignored without --returns.", err=True)
    with progress_bar() as progress:
        documents = audit_runs(opened, out, options, progress)
    print(terminal_summary(documents))
    print(f"\nReport: {out / 'report.html'}")

    found = {finding["kind"] for document in documents for finding in document["findings"]}
    if found & fatal:
        typer.echo(f"worldlemma: found {', '.join(sorted(found & fatal))} (--fail-on)", err=True)
        raise typer.Exit(1)
    if fatal and any(entry["newest"] for document in documents for entry in document["unreadable"]):
        typer.echo("worldlemma: the newest checkpoint cannot be read (--fail-on)", err=True)
        raise typer.Exit(1)


def _open(path: Path, model: str | None, assume: list[str], kept: Path | None) -> Run:
    import yaml

    from worldlemma.audit.custom import open_custom
    from worldlemma.runs import open_run

    if model is not None:
        if assume or kept:
            flag = "--assume" if assume else "--kept"
            raise InputError(f"{flag} is for the built-in readers. Leave it out with --model.")
        return open_custom(path, model)
    settings = {}
    for setting in assume:
        key, _, value = setting.partition("=")
        try:
            settings[key] = yaml.safe_load(value)
        except (yaml.YAMLError, ValueError, RecursionError):  # ValueError: an impossible date
            settings[key] = None
        if settings[key] is None:
            raise InputError(f"--assume is {setting!r}. Write it as KEY=VALUE.")
    return open_run(path, assume=settings, kept=kept)
