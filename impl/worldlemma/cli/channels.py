"""`worldlemma channels`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from worldlemma._core.errors import InputError

if TYPE_CHECKING:
    from worldlemma.csr import Relevance

_PICTURES = (".png", ".svg", ".pdf")


def channels(
    source: Annotated[
        Path, typer.Argument(help="A run folder of `worldlemma train`, or a saved filter.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="Also draw the graph, as a .png, .svg or .pdf file.")
    ] = None,
    step: Annotated[
        str | None, typer.Option(help="A run's checkpoint, such as 8k. By default its last.")
    ] = None,
    names: Annotated[
        str | None, typer.Option(help="The channels' names, with commas between them.")
    ] = None,
) -> None:
    """Show which channels a causal state depends on, which it has dropped, and why."""
    from worldlemma._core.plot_style import save_figure
    from worldlemma.csr import CausalStateFilter

    if out is not None and out.suffix.lower() not in _PICTURES:
        raise InputError(f"--out is {out}. Name a file that ends in {', '.join(_PICTURES)}.")
    if source.is_dir():
        relevance = _of_run(source, step)
    elif step is not None:
        raise InputError(f"{source} is not a run folder, so it has no steps. Leave out --step.")
    else:
        relevance = CausalStateFilter.load(source).relevance()
    labels = None if names is None else [name.strip() for name in names.split(",")]
    print(relevance.table(labels))
    if out is not None:
        save_figure(relevance.plot(labels), out)
        print(f"Drawn in {out}")


def _of_run(folder: Path, step: str | None) -> Relevance:
    from worldlemma._core.run_folder import list_chunks, read_chunk
    from worldlemma._core.wording import parse_step
    from worldlemma.agents import load_policy
    from worldlemma.agents.causal import CausalFrontEnd
    from worldlemma.agents.experience import from_rows
    from worldlemma.csr.episodes import parts

    agent = load_policy(folder, step=None if step is None else parse_step(step))
    if not isinstance(agent.front_end, CausalFrontEnd):
        raise InputError(
            f"{folder} was trained with {agent.config.method}, which has no causal state. "
            "Give a run of csr-adm or of one of its ablations."
        )
    chunks = list_chunks(folder).values()
    episodes = [episode for path in chunks for episode in from_rows(read_chunk(path))]
    return agent.front_end.filter.relevance(*parts(episodes)[:2] if episodes else ())
