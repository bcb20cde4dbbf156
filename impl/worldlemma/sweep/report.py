"""A sweep's report: report.html, tables.md and curves.svg, made from its results alone."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
from markupsafe import Markup

from worldlemma._core import plot_style
from worldlemma._core.storage import read_json, write_file
from worldlemma._core.wording import counted
from worldlemma.audit.report import outputs
from worldlemma.audit.report.axes import to_svg
from worldlemma.audit.report.outputs import FORMAT as AUDIT_FORMAT
from worldlemma.sweep import plots, tables
from worldlemma.sweep.results import Results

_COMPARISON = "comparison"


def write_report(results: Results, out: str | Path) -> None:
    """Write report.html and tables.md in `out`, and curves.svg if anything was trained."""
    out = Path(out)
    compared = (out / _COMPARISON / "report.html").exists() and bool(results["audits"])
    page = _render(results, f"{_COMPARISON}/report.html" if compared else None)
    write_file(out / "report.html", page.encode(errors="replace"))
    write_file(out / "tables.md", tables.markdown_tables(results).encode(errors="replace"))
    if results["training"]:
        with matplotlib.style.context("default"):
            plot_style.save_figure(plots.plot_curves(results), out / "curves.svg")


def compare_audits(results: Results, out: Path) -> None:
    """Put the finished audits side by side, as `worldlemma audit` does for several runs."""
    documents = [
        read_json(path, newest_format=AUDIT_FORMAT) | {"name": audit["label"]}
        for audit in results["audits"]
        if (path := out / audit["name"] / "audit.json").exists()
    ]
    if documents:
        outputs.write_outputs(documents, out / _COMPARISON)


def _render(results: Results, comparison: str | None) -> str:
    chosen, identifiers = plots.strokes(results), itertools.count()

    def curves(panel: Mapping[str, Any]) -> Markup:
        figure, axes = plot_style.new_figure(width=8.0, height=3.4)
        plots.draw_panel(axes, panel, chosen)
        return Markup(to_svg(figure, f"p{next(identifiers)}"))

    loaders = [jinja2.PackageLoader(f"worldlemma.{name}") for name in ("sweep", "audit.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(style=plot_style, tables=tables, curves=curves, counted=counted)
    with matplotlib.style.context(["default", {"svg.fonttype": "none", "svg.hashsalt": "report"}]):
        template = environment.get_template("sweep.html")
        return template.render(results=results, strokes=chosen, comparison=comparison)
