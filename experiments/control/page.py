"""The generated blocks of docs/control-study.md."""

from __future__ import annotations

from pathlib import Path

from experiments.publishing import DOCS
from worldlemma import sweep

COMMITTED = Path(__file__).resolve().parent / "results"
PAGE = DOCS / "control-study.md"


def figure_path(results_file: Path) -> str:
    """Where a sweep's learning curves go, relative to the page."""
    return f"images/control/{results_file.stem}.svg"


def blocks() -> dict[str, str]:
    """Each committed sweep's tables and curves, by the name of its preset."""
    texts = {}
    for file in sorted(COMMITTED.glob("*.json")):
        results = sweep.read_results(file)
        curves = f"![Learning curves]({figure_path(file)})\n\n" if results["training"] else ""
        texts[file.stem] = curves + sweep.markdown_tables(results).strip()
    return texts
