"""`worldlemma claims`."""

from __future__ import annotations

import atexit
import gc
import io
import json
import sys
from typing import Annotated

import typer

from worldlemma._core.errors import InputError

FORMAT = 1


def claims(
    name: Annotated[
        str | None,
        typer.Argument(help="A claim to show in full, or a paper to list: audit or csr."),
    ] = None,
    status: Annotated[
        str | None,
        typer.Option(help="List only these: as-printed, repaired, refuted, asymptotic or premise."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the manual's page of errata.")
    ] = False,
) -> None:
    """List the claims of both papers with their status, or show one in full."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the formulas fit in no narrower encoding
    # Reading the spec makes many objects and little garbage. Searching them, as they are made and
    # again at exit, would take a third of the command's time.
    collecting = gc.isenabled()
    gc.disable()
    atexit.register(gc.freeze)
    try:
        _show(name, status, as_json=as_json, markdown=markdown)
    finally:
        if collecting:
            gc.enable()


def _show(name: str | None, status: str | None, *, as_json: bool, markdown: bool) -> None:
    from worldlemma_spec import Status, catalogue, render

    if markdown:
        if name or status or as_json:
            raise InputError("--markdown prints the whole page. Give it nothing else.")
        print(render.manual_page(), end="")
        return

    name = name and name.lower()
    one = name is not None and name not in catalogue.PAPERS
    try:
        chosen = [catalogue.find_claim(name)] if name and one else catalogue.claims(name or None)
    except ValueError as error:
        raise InputError(str(error)) from error
    if status is not None:
        statuses = {known.replace(" ", "-"): known for known in Status}
        wanted = statuses.get(status.lower().replace(" ", "-"))
        if wanted is None:
            raise InputError(f"Unknown status {status!r}. Use one of: {', '.join(statuses)}.")
        if one:
            raise InputError("--status filters a list. Leave it out to show one claim.")
        chosen = [claim for claim in chosen if claim.status is wanted]

    if as_json:
        document = {"format": FORMAT, "claims": [render.as_data(claim) for claim in chosen]}
        print(json.dumps(document, indent=1, ensure_ascii=False))
    elif one:
        print(render.as_text(chosen[0]))
    else:
        width = max((len(claim.name) for claim in chosen), default=0)
        for claim in chosen:
            print(render.as_line(claim, name_width=width))
        print(f"\n{len(chosen)} claims. Show one in full with: worldlemma claims NAME")
