"""`worldlemma denoise`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from worldlemma._core.errors import InputError
from worldlemma.cli._terminal import Device, Seed, progress_bar
from worldlemma.cli.calibrate import Decimal

_PICTURES = (".png", ".svg", ".pdf")


def denoise(
    source: Annotated[
        Path, typer.Argument(metavar="FILE", help="Noisy data: .npy, .npz, or a table such as CSV.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="Where to write.  [default: beside FILE, as NAME-denoised]")
    ] = None,
    noise_std: Annotated[
        str | None,
        typer.Option(
            metavar="S[,S...]",
            help="The noise's standard deviation, in the data's units: one value, or one for each "
            "channel, 0 if it is exact. Estimated for sequences if left out.",
        ),
    ] = None,
    sequence: Annotated[
        bool,
        typer.Option(
            "--sequence",
            help="Rows are consecutive steps. Implied by --episode-column, --time-column, "
            "--actions, a shape (episodes, steps, channels), and terminals or timeouts in an .npz.",
        ),
    ] = False,
    columns: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME...]",
            help="The columns, or the .npz array, to denoise.  [default: all numbers; clocks, "
            "flags and labels come through unchanged]",
        ),
    ] = None,
    actions: Annotated[
        str | None,
        typer.Option(metavar="NAME[,NAME...]", help="Noise-free inputs that drive the next step."),
    ] = None,
    episode_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Tells a table's sequences apart.")
    ] = None,
    time_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="When each row was taken.  [default: a table's clock]"),
    ] = None,
    std: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write each estimate's standard deviation here."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw before and after: .png, .svg or .pdf.")
    ] = None,
    score: Annotated[
        Literal["mixture", "mlp", "unet"] | None,
        typer.Option(help="The score network.  [default: mixture; the paper's is unet]"),
    ] = None,
    variant: Annotated[
        Literal["corrected", "paper"], typer.Option(help="Corrected, or as printed.")
    ] = "corrected",
    updates: Annotated[
        int | None, typer.Option(min=1, help="Gradient steps, where a network is trained.")
    ] = None,
    decimal: Decimal = None,
    seed: Seed = 0,
    device: Device = "cpu",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace existing results.")
    ] = False,
) -> None:
    """Remove noise, spikes and gaps from sensor data, learning from the noisy data alone."""
    from worldlemma.cli import _denoising
    from worldlemma.cli._arrayfiles import from_arrays
    from worldlemma.cli._datafiles import ARRAY_SUFFIXES, Selection
    from worldlemma.cli._tablefiles import from_table
    from worldlemma.tables import read_table

    levels = None if noise_std is None else _levels(noise_std)
    sequence = sequence or any(each is not None for each in (actions, episode_column, time_column))
    wanted = Selection(columns, actions, episode_column, time_column, sequence)
    if source.suffix.lower() in ARRAY_SUFFIXES:
        data = from_arrays(source, wanted)
    else:
        data = from_table(read_table(source, decimal=decimal), wanted)
    out = out or source.with_name(f"{source.stem}-denoised{data.suffix}")
    results = {
        key: path for key, path in (("--out", out), ("--std", std), ("--plot", plot)) if path
    }
    for option, path in results.items():
        _check_destination(source, path, option, overwrite=overwrite)
        if option != "--plot":
            data.check_destination(path, option)
    if len({path.resolve() for path in results.values()}) < len(results):
        raise InputError(f"Give each of {', '.join(results)} a file of its own.")
    if plot and plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot is {plot}. End its name with one of {', '.join(_PICTURES)}.")
    if std and variant == "paper":
        raise InputError("The method as printed gives no standard deviations. Leave out --std.")
    if levels is None and not data.sequential:
        raise InputError(
            "Give --noise-std: in independent rows, noise cannot be told from spread. "
            "If the rows are consecutive steps, pass --sequence and it is estimated."
        )

    levels = _denoising.noise_levels(data, levels)
    options = {
        "noise_std": levels,
        "seed": seed,
        "device": device,
        "variant": variant,
        "score": score,
    }
    with progress_bar() as progress:
        if data.sequential:
            result = _denoising.filter_sequences(data, options, updates, progress)
        else:
            result = _denoising.denoise_rows(data, options, updates, progress, std=bool(std))
    data.write(out, result.estimates)
    if std and result.std is not None:
        data.write(std, result.std)
    if plot:
        _denoising.draw(data, result, plot)

    for note in data.notes:
        print(note)
    if data.copied:
        print(f"Copied unchanged: {', '.join(data.copied)}.")
    taken = f"{len(data.episodes)} sequence(s)" if data.sequential else "independent samples"
    method = "as printed" if variant == "paper" else "corrected"
    written = ", ".join(map(str, results.values()))
    print(f"Denoised {len(data.values)} rows as {taken} (CSR-ADM, {method}) and wrote {written}.")
    print(*_denoising.summary(data, result, levels), sep="\n")


def _levels(text: str) -> list[float]:
    try:
        levels = [float(part) for part in text.split(",")]
    except ValueError:
        levels = []
    if not levels or not all(0 <= level < float("inf") for level in levels):
        raise InputError(
            f"--noise-std is {text!r}. Give positive numbers, such as 0.5 or 0.5,2, with 0 for "
            "any channel that is exact."
        )
    return levels


def _check_destination(source: Path, path: Path, option: str, *, overwrite: bool) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give {option} the name of a file.")
    if path.exists() and path.samefile(source):
        raise InputError(f"{path} is the noisy data itself. Choose another {option}.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another {option}, or pass --overwrite.")
