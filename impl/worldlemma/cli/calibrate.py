"""`worldlemma calibrate`, and the table and window options that other commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from worldlemma._core.errors import InputError
from worldlemma.cli._terminal import Seed

Window = Annotated[
    str | None,
    typer.Option(
        metavar="FIRST:LAST",
        help="Steps to calibrate on, ends included, such as 50k:500k. The other checkpoints are "
        "held out.  [default: all]",
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a result that came from other inputs.")
]
Decimal = Annotated[
    str | None,
    typer.Option(metavar=".|,", help="The table's decimal mark, if its cells do not show it."),
]
StepColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column of steps.")]
ReturnColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column of returns.")]


def calibrate(
    table: Annotated[
        Path,
        typer.Argument(
            metavar="TABLE",
            help="CSV, .xlsx, JSON or JSON Lines with the columns step, return, kappa, tc and lee.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="Folder for report.html, metrics.csv and audit.json."),
    ],
    window: Window = None,
    step_column: StepColumn = None,
    return_column: ReturnColumn = None,
    kappa_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of κ.")
    ] = None,
    tc_column: Annotated[str | None, typer.Option(metavar="NAME", help="The column of TC.")] = None,
    lee_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of LEE.")
    ] = None,
    decimal: Decimal = None,
    repeats: Annotated[
        Literal["refuse", "first", "last", "mean"],
        typer.Option(help="What to do where one step has different values."),
    ] = "refuse",
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Calibrate the bound on a table of checkpoints, and write the report.

    Other columns of metrics.csv, such as the corrected channels, are used when present. A column
    called run divides the table into runs, which are compared.
    """
    from worldlemma.audit.calibration import parse_window
    from worldlemma.audit.calibration.from_table import calibrate_table
    from worldlemma.audit.report import guard_results, terminal_summary, write_outputs
    from worldlemma.audit.report.outputs import FILES
    from worldlemma.tables import read_table

    columns = {
        "step": step_column,
        "return": return_column,
        "kappa": kappa_column,
        "tc": tc_column,
        "lee": lee_column,
    }
    documents = calibrate_table(
        read_table(table, decimal=decimal),
        columns=columns,
        repeats=repeats,
        window=None if window is None else parse_window(window),
        seed=seed,
    )
    if table.resolve() in [(out / name).resolve() for name in FILES]:
        raise InputError(f"The results would replace {table} itself. Choose another --out.")
    inputs = [document["provenance"]["inputs"] for document in documents]
    replacing = guard_results(out, inputs, overwrite=overwrite)
    write_outputs(documents, out)
    print(terminal_summary(documents))
    print(f"\nReport: {out / 'report.html'}{' (replaces the earlier one)' if replacing else ''}")
