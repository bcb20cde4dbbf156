"""`python -m experiments.choice`, from the root of the checkout."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer

from experiments.choice import page
from experiments.choice.decision import split_half
from experiments.choice.fitting import best_contender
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
RUNS = "The folder that the fault study's runs were trained in."


@app.command()
def fit(
    runs: Annotated[Path, typer.Argument(help=RUNS)],
    out: Out,
    skip_properties: SkipProperties = False,
) -> None:
    """Measure the fitting runs, and print the score that they pick."""
    require_properties("cpu", override=skip_properties)
    pools = _measure(_own_pools(runs, out, held_out=False), out, page.FITTING)
    print("The mean rank under", " and ".join(best_contender(pools)))


@app.command()
def run(
    repository: Repository,
    out: Out,
    runs: Annotated[
        Path | None, typer.Option(help=f"{RUNS} Without it, the committed results stand in.")
    ] = None,
    skip_properties: SkipProperties = False,
) -> None:
    """Test the score on the held-out runs and the public run, and print the study's tables."""
    gate = require_properties("cpu", override=skip_properties)
    public = public_pool(repository, out)
    if runs is not None:
        _measure(_own_pools(runs, out, held_out=True), out, page.HELD_OUT)
    _measure([public], out, page.PUBLIC)
    halves = round(split_half(public.returns), 6)
    write_json(out / page.STUDY, {"format": 1, "gate": gate, "halves": halves})
    print(*page.blocks(out).values(), sep="\n\n")


@app.command()
def prepare(repository: Repository, out: Out) -> None:
    """Write the public run's episodes.npz and returns.csv, for `worldlemma audit`."""
    public_pool(repository, out)


@app.command()
def publish(
    out: Annotated[Path | None, typer.Option(help="A study whose results to adopt.")] = None,
) -> None:
    """Regenerate the study's tables and plot, and the guide's listing of the adapter."""
    if out is not None:
        if not (out / page.STUDY).is_file():
            raise InputError(f"{out} holds no results. Finish a study with `run`.")
        for name in (page.FITTING, page.HELD_OUT, page.PUBLIC, page.STUDY):
            if (out / name).is_file():
                write_file(page.COMMITTED / name, (out / name).read_bytes())
    write_file(page.PAGE, filled(page.PAGE, page.blocks()))
    write_file(page.GUIDE, filled(page.GUIDE, page.listings()))
    page.draw()


def _own_pools(runs: Path, out: Path, held_out: bool) -> Iterator[Pool]:
    store = Store(out / "measurements")
    yield from actor_pools(runs, store, held_out)
    yield from across_pools(runs, held_out)
    yield from planner_pools(out, store, held_out)


def _measure(pools: Iterable[Pool], out: Path, name: str) -> list[Measured]:
    torch.set_num_threads(1)
    with progress_bar() as progress:
        measured = [measure(pool, Store(out / "measurements"), progress) for pool in pools]
    write_results(out / name, measured)
    return measured


if __name__ == "__main__":
    run_app(app, "python -m experiments.choice")
