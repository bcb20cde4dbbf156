"""`python -m experiments.choice`, from the root of the checkout."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer

from experiments.choice import page
from experiments.choice.pools import Pool, Store, across_pools, actor_pools, planner_pools
from experiments.choice.public import public_pool
from experiments.choice.results import Measured, measure, write_results
from experiments.publishing import filled
from worldlemma._core.errors import InputError
from worldlemma._core.storage import write_file, write_json
from worldlemma.cli._terminal import SkipProperties, new_app, progress_bar, run_app
from worldlemma.gate import require_properties

app = new_app("Test whether an audit can choose a checkpoint.")
Repository = Annotated[Path, typer.Argument(help="A clone of nsmoly/LunarLander_RSSM.")]
Out = Annotated[Path, typer.Option(help="For the results, and measurements to resume from.")]


@app.command()
def run(
    repository: Repository,
    out: Out,
    runs: Annotated[
        Path | None,
        typer.Option(help="Where the fault study's runs are, to repeat the work on our own runs."),
    ] = None,
    skip_properties: SkipProperties = False,
) -> None:
    """Score the public run's checkpoints, and print the study's tables."""
    gate = require_properties("cpu", override=skip_properties)
    torch.set_num_threads(1)
    store, public = Store(out / "measurements"), public_pool(repository, out)
    if runs is not None:
        for name, held_out in ((page.FITTING, False), (page.HELD_OUT, True)):
            pools = chain(
                actor_pools(runs, store, held_out),
                across_pools(runs, held_out),
                planner_pools(out, store, held_out),
            )
            write_results(out / name, _measured(pools, store))
    write_results(out / page.PUBLIC, _measured([public], store))
    write_json(out / "study.json", {"format": 1, "gate": gate})
    print(*page.blocks(out).values(), sep="\n\n")


@app.command()
def prepare(repository: Repository, out: Out) -> None:
    """Write the public run's episodes.npz and returns.csv, for `worldlemma audit`."""
    public_pool(repository, out)


@app.command()
def publish(
    out: Annotated[Path | None, typer.Option(help="A study whose results to adopt.")] = None,
) -> None:
    """Regenerate the manual's tables and plot from the committed result files."""
    if out is not None:
        if not (out / "study.json").is_file():
            raise InputError(f"{out} holds no results. Finish a study with `run`.")
        for name in (page.FITTING, page.HELD_OUT, page.PUBLIC, "study.json"):
            if (out / name).is_file():
                write_file(page.COMMITTED / name, (out / name).read_bytes())
    write_file(page.PAGE, filled(page.PAGE, page.blocks()))
    page.draw()


def _measured(pools: Iterable[Pool], store: Store) -> list[Measured]:
    with progress_bar() as progress:
        return [measure(pool, store, progress) for pool in pools]


if __name__ == "__main__":
    run_app(app, "python -m experiments.choice")
