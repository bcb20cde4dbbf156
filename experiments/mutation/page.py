"""The manual's tables of the committed result."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scipy import stats

from experiments.publishing import DOCS, filled
from worldlemma._core.storage import read_json
from worldlemma._core.wording import markdown_table

PAGE = DOCS / "studies/mutation.md"
COMMITTED = Path(__file__).with_name("result.json")
SURVIVORS = Path(__file__).with_name("survivors.toml")

CAUGHT = ("wrong value", "error", "timeout")

Row = Mapping[str, Any]


def judgements() -> dict[str, dict[str, str]]:
    """By a survivor's id: whether it is `equivalent` or `missed`, as the key to the reason."""
    return tomllib.loads(SURVIVORS.read_text("utf-8"))


def tables(result: Row) -> dict[str, str]:
    """A survivor that has not been judged counts as missed."""
    rows, judged = result["mutants"], judgements()
    survivors = [row for row in rows if row["outcome"] not in CAUGHT]
    equivalent = [row for row in survivors if "equivalent" in judged.get(row["id"], {})]
    changed = [row for row in rows if row not in equivalent]
    groups = {
        "All that change behaviour": changed,
        "Those of them that raise no error": [r for r in changed if r["outcome"] != "error"],
        "All, equivalent ones included": rows,
    }

    def listed(some: Sequence[Row], verdict: str) -> str:
        cells = (
            [
                f"`{row['module']}`, `{row['function']}`",
                f"`{row['new']}`".replace("|", "\\|"),
                judged.get(row["id"], {}).get(verdict, "Not judged."),
            ]
            for row in sorted(some, key=lambda row: (row["module"], row["line"]))
        )
        return markdown_table(["Where", "The line as mutated", "Why"], cells)

    def by_area(area: str) -> list[object]:
        drawn, same = ([row for row in some if row["area"] == area] for some in (rows, equivalent))
        counts = len(drawn), len(same), _caught(drawn), len(drawn) - len(same) - _caught(drawn)
        return [area, f"{result['population'][area]:,}", *counts]

    suite, minutes = result["suite"], sum(row["seconds"] for row in rows) / 60
    return {
        "summary": markdown_table(
            ["Mutants", "Drawn", "Caught", "Share", "95% interval"],
            ([name, *_share(some)] for name, some in groups.items() if some),
        ),
        "areas": markdown_table(
            ["Area", "Mutants", "Drawn", "Equivalent", "Caught", "Missed"],
            map(by_area, result["population"]),
        ),
        "cost": f"Seed {result['seed']}, mutmut {result['libraries']['mutmut']}. The gate's "
        f"{suite['tests']:,} tests took {suite['cpu_seconds']} CPU-seconds, and the mutants "
        f"{minutes:.0f} CPU-minutes. The functions left out have {result['left_out']:,} mutants.",
        "faults": markdown_table(
            ["Fault", "Outcome", "First caught by"],
            ([f["name"], f["outcome"], _short(f["test"])] for f in result["faults"]),
        ),
        "missed": listed([row for row in survivors if row not in equivalent], "missed"),
        "equivalent": listed(equivalent, "equivalent"),
    }


def filled_page() -> str:
    """The page, with its tables taken from result.json and survivors.toml."""
    return filled(PAGE, tables(read_json(COMMITTED, newest_format=1)))


def _caught(rows: Sequence[Row]) -> int:
    return sum(row["outcome"] in CAUGHT for row in rows)


def _share(rows: Sequence[Row]) -> list[object]:
    """With Clopper and Pearson's interval."""
    low, high = stats.binomtest(_caught(rows), len(rows)).proportion_ci()
    return [
        len(rows),
        _caught(rows),
        f"{_caught(rows) / len(rows):.1%}",
        f"{low:.1%} to {high:.1%}",
    ]


def _short(test: str | None) -> str:
    return f"`{test.partition('::')[0].removeprefix('properties/mathematics/')}`" if test else ""
