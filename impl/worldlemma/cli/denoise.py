"""`worldlemma denoise`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress
from worldlemma.cli._terminal import Device, Seed, progress_bar
from worldlemma.cli.calibrate import Decimal

if TYPE_CHECKING:
    from worldlemma.cli._datafiles import Array, DataFile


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
            "channel. Estimated for sequences if left out.",
        ),
    ] = None,
    sequence: Annotated[
        bool,
        typer.Option(
            "--sequence",
            help="Rows are consecutive steps. Implied by --episode-column, --actions, and an array "
            "of shape (episodes, steps, channels).",
        ),
    ] = False,
    columns: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[,NAME...]",
            help="The columns, or the .npz array, to denoise.  [default: all numbers except "
            "counters such as time or id]",
        ),
    ] = None,
    actions: Annotated[
        str | None,
        typer.Option(metavar="NAME[,NAME...]", help="Noise-free inputs that drive the next step."),
    ] = None,
    episode_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Tells a table's sequences apart.")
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
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT.")] = False,
) -> None:
    """Remove Gaussian noise from samples or sequences, learning from the noisy data alone."""
    import numpy as np

    from worldlemma.cli._datafiles import open_data

    levels = None if noise_std is None else _levels(noise_std)
    data = open_data(source, columns, actions, episode_column, decimal, sequence=sequence)
    out = _destination(source, out or source.with_name(f"{source.stem}-denoised{data.suffix}"))
    data.check_destination(out)
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    if levels is None and not data.sequential:
        raise InputError(
            "Give --noise-std: in independent rows, noise cannot be told from spread. "
            "If the rows are consecutive steps, pass --sequence and it is estimated."
        )
    if levels is not None and len(levels) not in (1, len(data.names)):
        raise InputError(
            f"--noise-std has {len(levels)} values for {len(data.names)} channels "
            f"({', '.join(data.names[:20])}). Give one, or one for each, with decimal points."
        )

    options = {"seed": seed, "device": device, "variant": variant, "score": score}
    with progress_bar() as progress:
        run = _filter_sequences if data.sequential else _denoise_rows
        clean, used = run(data, {"noise_std": levels, **options}, updates, progress)
    data.write(out, clean)

    for note in data.notes:
        print(note)
    taken = f"{len(data.episodes)} sequence(s)" if data.sequential else "independent samples"
    method = "as printed" if variant == "paper" else "corrected"
    print(f"Denoised {len(clean)} rows as {taken} (CSR-ADM, {method}) and wrote {out}.")
    origin = "estimated" if levels is None and variant != "paper" else "used"
    removed = np.sqrt(np.mean((data.values - clean) ** 2, 0))
    for name, level, change in zip(data.names, used, removed, strict=True):
        print(f"  {name}: noise {level:.4g} {origin}, root mean square change {change:.4g}")


def _levels(text: str) -> list[float]:
    try:
        levels = [float(part) for part in text.split(",")]
    except ValueError:
        levels = []
    if not levels or not all(0 < level < float("inf") for level in levels):
        raise InputError(f"--noise-std is {text!r}. Give positive numbers, such as 0.5 or 0.5,2.")
    return levels


def _destination(source: Path, out: Path) -> Path:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists() and out.samefile(source):
        raise InputError(f"{out} is the noisy data itself. Choose another --out.")
    return out


def _denoise_rows(
    data: DataFile, options: dict[str, Any], updates: int | None, progress: Progress
) -> tuple[Array, Array]:
    from worldlemma.csr import Denoiser

    if updates is not None:
        options = {**options, "updates": updates}
    denoiser = Denoiser(**options)
    return denoiser.fit(data.values, progress=progress).denoise(data.values), denoiser.noise_std


def _filter_sequences(
    data: DataFile, options: dict[str, Any], updates: int | None, progress: Progress
) -> tuple[Array, Array]:
    import numpy as np

    from worldlemma.csr import CausalStateFilter

    observations = [data.values[rows] for rows in data.episodes]
    actions = [data.actions[rows] for rows in data.episodes]
    sizes = data.values.shape[1], data.actions.shape[1]
    model = CausalStateFilter(*sizes, bisimulation=False, **options)
    model.fit(observations, actions, None, updates=updates, progress=progress)
    clean = np.empty_like(data.values)
    clean[np.concatenate(data.episodes)] = np.concatenate(model.denoise(observations, actions))
    assert model.noise_std is not None
    return clean, model.noise_std
