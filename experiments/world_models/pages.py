"""Turning result files into a report, and into the generated blocks of the manual's page."""

from __future__ import annotations

from pathlib import Path

from experiments.publishing import DOCS, filled
from experiments.world_models import figures, tables
from experiments.world_models.results import Results
from worldlemma._core.plot_style import save_figure
from worldlemma._core.storage import write_file

COMMITTED = Path(__file__).resolve().parent / "results"
PAGE = DOCS / "studies/world-models.md"
PAGE_FIGURES = "images/world-models"

_TABLES = {
    "runs": tables.runs,
    "answer": tables.answer,
    "prediction": tables.prediction,
    "bound": tables.bound,
    "correlations": tables.correlations,
    "ablations": tables.ablations,
    "windows": tables.windows,
    "penalty": tables.penalty,
}
FIGURES = {
    "learning": ("Return at each checkpoint", figures.learning),
    "bound": ("The gap against the bound's right-hand side", figures.bound),
    "penalty": ("The TC-penalty control", figures.penalty),
    "lee": ("Where a rotation moves the latents", figures.lee),
}


def blocks(results: Results, figure_folder: str) -> dict[str, str]:
    """Markdown by block name. A figure's block names the results that it was drawn from."""
    return {name: make(results) for name, make in _TABLES.items()} | {
        f"{name}-figure": f"![{caption}]({figure_folder}/{name}.svg) <!-- {results.digest} -->"
        for name, (caption, _) in FIGURES.items()
    }


def filled_page(results: Results) -> str:
    """The manual's page, with the text between each pair of markers made afresh."""
    return filled(PAGE, blocks(results, PAGE_FIGURES))


def write_page(results: Results) -> None:
    """Bring the manual's page and its figures up to date."""
    page = filled_page(results)
    _draw(results, PAGE.parent / PAGE_FIGURES)
    write_file(PAGE, page)


def write_report(results: Results, out: Path) -> Path:
    """Write report.md, with every table and figure, and give its path."""
    _draw(results, out / "figures")
    parts = [f"## {name}\n\n{text}\n" for name, text in blocks(results, "figures").items()]
    heading = "# The world-model study\n\ndocs/studies/world-models.md explains each table.\n"
    write_file(out / "report.md", "\n".join([heading, *parts]))
    return out / "report.md"


def _draw(results: Results, folder: Path) -> None:
    for name, (_, draw) in FIGURES.items():
        save_figure(draw(results), folder / f"{name}.svg")
