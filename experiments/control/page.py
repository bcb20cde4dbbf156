"""The generated blocks of docs/studies/control-study.md."""

from __future__ import annotations

from pathlib import Path

from experiments.control import deployment
from experiments.control.tuning import tuning_table
from experiments.publishing import DOCS
from worldlemma import sweep
from worldlemma._core.storage import read_json
from worldlemma.sweep.results import Results

COMMITTED = Path(__file__).resolve().parent / "results"
DEPLOYMENT = COMMITTED / "deployment.json"
PAGE = DOCS / "studies/control-study.md"
_TUNING = "tuning-"


def committed() -> dict[str, Results]:
    """Each committed sweep's results, by the name of its preset."""
    files = sorted(set(COMMITTED.glob("*.json")) - {DEPLOYMENT})
    return {file.stem: sweep.read_results(file) for file in files}


def figure_path(name: str, results: Results) -> str | None:
    """Where a sweep's learning curves go, relative to the page. None if the page shows none."""
    has_curves = results["training"] and not name.startswith(_TUNING)
    return f"images/control/{name}.svg" if has_curves else None


def blocks() -> dict[str, str]:
    """Each committed sweep's tables and curves, by its preset's name, and the deployment's."""
    texts = {}
    if DEPLOYMENT.exists():
        texts["deployment"] = deployment.table(read_json(DEPLOYMENT, newest_format=1))
    for name, results in committed().items():
        figure = figure_path(name, results)
        curves = f"![Learning curves]({figure})\n\n" if figure else ""
        tables = tuning_table if name.startswith(_TUNING) else sweep.markdown_tables
        texts[name] = curves + tables(results).strip()
    return texts
