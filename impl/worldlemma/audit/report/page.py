"""report.html: one file with no script and no link to anything outside it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import matplotlib.style
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from worldlemma._core import plot_style, wording
from worldlemma.audit.comparison import Comparison, compare, read_out, setting_text
from worldlemma.audit.grouping import by_task
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.paper import (
    CORRECTED_CHANNELS,
    ENCODER_METRICS,
    PRINTED_CHANNELS,
)
from worldlemma.audit.report import agent_plots, plots, summary
from worldlemma.audit.report.axes import to_svg
from worldlemma.audit.report.wording import (
    TRACKS,
    Document,
    Stored,
    label,
    metrics_by_part,
    reason_missing,
)

_COLOURS = {
    "as printed": plot_style.PRINTED,
    "corrected": plot_style.CORRECTED,
    None: plot_style.INK,
}
_SKILLS = (
    "real_return",
    "information",
    "decoder_error",
    "open_loop_error",
    "reward_r2",
    "critic_error",
    "actor_edge",
)
"""The measures of the parts that are drawn through training."""


@dataclass(frozen=True)
class Measure:
    """A metric, or the return, across all the runs."""

    name: str
    label: str
    track: str | None
    meaning: str
    no_skill: float | None
    measured: bool
    """Whether any checkpoint has a value."""
    missing: list[str]
    """Where it was not measured, and why."""


def render_page(runs: Sequence[Document], at: int | None = None) -> str:
    """The report on these documents, in strict JSON. Several are compared `at` a step."""
    comparisons = compare(runs, at) if runs[1:] else []
    strokes = _strokes(runs, comparisons)
    families = metrics_by_part(runs)
    metrics = {name: metric for own in families.values() for name, metric in own.items()}
    measures = _measures(runs, metrics)
    pairs = zip(PRINTED_CHANNELS, CORRECTED_CHANNELS, strict=True)
    identifiers = itertools.count()

    def svg(figure: Figure) -> Markup:
        return Markup(to_svg(figure, f"p{next(identifiers)}"))

    def profile(measure: Measure) -> Figure:
        if len(runs) > 1:
            each = [strokes[run["name"]] for run in runs]
            return plots.profile(runs, measure.name, each, [], measure.no_skill)
        flagged = sorted({finding["step"] for finding in runs[0].get("findings") or []})
        return plots.profile(
            runs, measure.name, [plots.Stroke(_COLOURS[measure.track])], flagged, measure.no_skill
        )

    environment = _environment()
    environment.globals.update(
        svg=svg, profile=profile, families=families, metrics=metrics, strokes=strokes
    )
    skills = read_out(_SKILLS, [run["checkpoints"][-1] for run in runs])
    with matplotlib.style.context(["default", {"svg.fonttype": "none", "svg.hashsalt": "report"}]):
        return environment.get_template("page.html").render(
            runs=runs,
            comparisons=comparisons,
            tasks=by_task(runs),
            measures={name: m for name, m in measures.items() if m.track or name == "return"},
            skills=[measures[n] for n in skills if n in measures and measures[n].measured],
            channels=[name for pair in pairs for name in pair if name in measures],
            has_history=any(len(run["checkpoints"]) > 1 for run in runs),
        )


def render_encoder(measurements: Document) -> str:
    """A fragment of HTML on the fields of one encoder's `Measurements`."""
    template = _environment().get_template("encoder.html")
    return template.render(
        row=measurements, findings=measurements["findings"], metrics=ENCODER_METRICS
    )


def _strokes(runs: Sequence[Document], comparisons: list[Comparison]) -> dict[str, plots.Stroke]:
    """By the runs' names. Seeds of one configuration share a stroke, if there is a second."""
    groups = [group.runs for comparison in comparisons for group in comparison.groups]
    groups = groups if groups[1:] else [[run["name"]] for run in runs]
    return {name: plots.run_stroke(n) for n, names in enumerate(groups) for name in names}


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("worldlemma.audit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=wording.number,
        percent=wording.percent,
        correlation=wording.correlation,
        step=wording.step_text,
        steps=wording.steps_text,
        setting=setting_text,
        counted=wording.counted,
        joined=lambda words: wording.joined(list(words)),
        label=label,
        reason_in=lambda name, row: reason_missing(row, name),
        prose=_prose,
        flattened=_flattened,
        largest_finite=_largest_finite,
    )
    environment.tests["infinite"] = lambda value: value in ("inf", "-inf")
    environment.globals.update(
        plots=plots,
        agent_plots=agent_plots,
        style=plot_style,
        summary=summary,
        colours=_COLOURS,
        tracks=TRACKS,
        counts=("episode_lengths", "action_shift", "reward_shift", "active_groups"),
        reason_missing=reason_missing,
    )
    return environment


def _measures(runs: Sequence[Document], metrics: Mapping[str, Metric]) -> dict[str, Measure]:
    """The return and the metrics that these runs record. A table gives only a few."""
    rows = [row for run in runs for row in run["checkpoints"]]
    earned = Metric("Return", "The agent's return at each checkpoint. Gaps are measured on it.")
    recorded = {
        name: metric for name, metric in metrics.items() if any(name in row for row in rows)
    }
    return {
        name: Measure(
            name=name,
            **vars(metric),
            measured=any(row.get(name) is not None for row in rows),
            missing=list(_missing(runs, name)),
        )
        for name, metric in ({"return": earned} | recorded).items()
    }


def _missing(runs: Sequence[Document], name: str) -> Iterator[str]:
    places: dict[str, list[str]] = {}
    for run in runs:
        steps: dict[str, list[int]] = {}
        for row in run["checkpoints"]:
            if row.get(name) is None:
                steps.setdefault(reason_missing(row, name), []).append(row["step"])
        for reason, lacking in steps.items():
            place = f"in {run['name']} " if len(runs) > 1 else ""
            if len(lacking) < len(run["checkpoints"]):
                place += f"at {wording.steps_text(lacking)}"
            places.setdefault(reason, []).append(place.strip())
    for reason, where in places.items():
        yield f"Not measured {wording.joined(where)}".strip() + f". {reason}"


def _prose(text: str) -> Markup:
    """Escaped text, with what stands between backticks set as code, and σ_max as a subscript."""
    html = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text)))
    html = html.replace(" = ", "&nbsp;=&nbsp;")
    return Markup(re.sub(r"σ_(max|min)", r"σ<sub>\1</sub>", html))


def _flattened(entries: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested provenance as pairs of a name and a value."""
    for key, value in entries.items():
        name = prefix + key.replace("_", " ")
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}: ")
        elif isinstance(value, list):
            yield name, ", ".join(map(str, value))
        elif value is not None:
            yield name, str(value)


def _largest_finite(values: Iterable[Stored | None]) -> float:
    """The scale for a column of bars."""
    numbers = [float(value) for value in values if value is not None]
    return max([number for number in numbers if math.isfinite(number)], default=0.0) or 1.0
