"""What an audit found, in plain words, for the report and for the terminal."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from worldlemma._core.wording import correlation, counted, number, percent, step_text, steps_text
from worldlemma.audit.measures.paper import PAPER_METRICS
from worldlemma.audit.report.wording import TRACKS, Document, label

_TIGHTER = 0.995  # a width that does not round to the constant's 1.00
_CHANCE = 0.05


@dataclass(frozen=True)
class Fault:
    """All the findings of one kind in one run, in step order."""

    title: str
    findings: list[Document]
    when: str
    consequences: list[Fault]
    """The faults that it explains at the newest checkpoint."""


def faults(document: Document) -> list[Fault]:
    """The causes: those at the newest checkpoint first, and of those the root cause first."""
    by_kind: dict[str, list[Document]] = {}
    for finding in sorted(document.get("findings") or [], key=lambda found: -found["step"]):
        by_kind.setdefault(finding["kind"], []).insert(0, finding)
    rows, causes = document["checkpoints"], dict[str, Fault]()
    for kind, findings in by_kind.items():
        steps = sorted({finding["step"] for finding in findings})
        when = f"at {steps_text(steps)}"
        if len(rows) > 1:
            lasting = steps[-1] == rows[-1]["step"]
            when += f"; {'present at' if lasting else 'not found at'} the last checkpoint"
        part, name = findings[-1].get("part", "encoder"), kind.replace("_", " ")
        fault = Fault(f"{part.capitalize()}: {name}", findings, when, [])
        if cause := causes.get(findings[-1].get("consequence_of") or ""):
            cause.consequences.append(fault)
        else:
            causes[kind] = fault
    return list(causes.values())


def verdict(document: Document) -> str:
    """One sentence on the faults that were looked for."""
    return str(
        document.get("verdict")
        or "This calibrates figures from a table. Looking for faults takes `worldlemma audit`."
    )


def run_sentence(document: Document) -> str:
    """Which checkpoints there are, what the return did, and how many logged values it rests on."""
    rows = document["checkpoints"]
    text = _course(rows)
    if counts := sorted({row["episodes"] for row in rows if row.get("episodes")}):
        fewest = f"{counts[0]:,} to " if len(counts) > 1 else ""
        text += f" Each return is the mean of {fewest}{counted(counts[-1], 'logged value')}."
    return text


def as_judged(row: Document) -> Document:
    """A checkpoint with the values that its findings rest on, those of its own experience."""
    if not (own := row.get("own")):
        return row
    rest = {
        key: {name: x for name, x in row[key].items() if name not in own} | own[key]
        for key in ("intervals", "unmeasured")
    }
    return {**row, **own, **rest}


def play_sentence(document: Document) -> str | None:
    """What the newest checkpoint earned in its environment, beside what it imagined and logged."""
    row, env = document["checkpoints"][-1], document.get("provenance", {}).get("environment")
    if not env:
        return None

    from worldlemma.audit.measures.imagination import HORIZON  # which loads torch

    def figure(name: str) -> str:
        low, high = map(number, row["intervals"].get(name) or [row[name]] * 2)
        return number(row[name]) + f" ({low} to {high})" * (low != high)

    if row["real_return"] is None:
        return (
            f"Only random actions were played in {env['name']}. {row['unmeasured']['real_return']}"
        )
    text = (
        f"In {env['name']} it earns {figure('real_return')}, and random actions "
        f"{figure('real_random_return')}."
    )
    if row["optimism"] is not None:
        text += (
            f" Over the next {HORIZON} steps, it imagines {figure('imagined_ahead')} and gets "
            f"{figure('real_ahead')}."
        )
    if row["return"] is not None and document["provenance"]["returns"]:
        text += f" The run logged {figure('return')} near this step."
    return text


def _course(rows: Sequence[Document]) -> str:
    first, last = step_text(rows[0]["step"]), step_text(rows[-1]["step"])
    span = f"from step {first} to {last}" if len(rows) > 1 else f"at step {last}"
    text = f"{counted(len(rows), 'checkpoint')}, {span}."
    scored = [row for row in rows if row.get("return") is not None]
    if not scored:
        played = any(row.get("real_return") is not None for row in rows)
        return f"{text} No return is {'logged nearby' if played else 'known'}."
    best = max(scored, key=lambda row: row["return"])
    start, end = number(scored[0]["return"]), number(scored[-1]["return"])
    if len(scored) == 1:
        where = f" at step {step_text(best['step'])}, and unknown elsewhere" if rows[1:] else ""
        return f"{text} The return is {end}{where}."
    if len({number(row["return"]) for row in scored}) == 1:
        return f"{text} The return stayed at {end}."
    text += f" The return went from {start} to {end}"
    if best["return"] == scored[-1]["return"]:
        return f"{text}, its best."
    return f"{text}; its best was {number(best['return'])}, at step {step_text(best['step'])}."


def bound_sentences(
    document: Document, *, describe: Callable[[Document], str] | None = None
) -> list[tuple[str | None, str]]:
    """What each calibration says, with its track. A reason that both share is given once."""
    reasons = document.get("uncalibrated") or {}
    sentences: list[tuple[str | None, str]] = [
        (track, (describe or _bound_sentence)(document[key]))
        if document.get(key)
        else (track, f"Not calibrated. {reasons.get(key, '')}".strip())
        for key, track in TRACKS.items()
    ]
    if not any(document.get(key) for key in TRACKS) and sentences[0][1] == sentences[1][1]:
        return [(None, sentences[0][1])]
    return sentences


def _bound_sentence(calibration: Document) -> str:
    star, width = float(calibration["beta_star"]), calibration["width"]["mean"]
    first, last = (step_text(step) for step in calibration["window"])
    where = f"the {calibration['count']} checkpoints from step {first} to {last}"
    if math.isinf(star):
        return (
            f"It says nothing here: no finite scale covers {where} (β* = ∞). That is a common "
            "result of the paper's scaling, and not a fault in the model."
        )
    tighter = "Tighter than" if width < _TIGHTER else "No tighter than"
    text = (
        f"{tighter} a constant: on {where} it averages {number(width)} (β* = {number(star)}), "
        "where a constant gives 1."
    )
    if width < _TIGHTER and (p := calibration["permutation"]["p"]) > _CHANCE:
        text += f" That may be chance: {percent(p)} of shuffled pairings do as well."
    if not (held_out := calibration["held_out"]):
        return f"{text} It was fitted to these same checkpoints, with none held out."
    count = held_out["count"]
    ours, constant = (
        round(count * share)
        for share in (
            held_out["coverage_star"],
            calibration["constant_baseline"]["held_out_coverage"],
        )
    )
    text += (
        f" It covers {ours} of {counted(count, 'held-out checkpoint')}; the constant, {constant}."
    )
    if easy := count - held_out["positive_gaps"]:
        text += f" Any bound would cover the {easy} that matched or beat the window's best return."
    return text


def correlation_sentence(document: Document) -> str | None:
    """Whether any measure follows the return more closely than the step number does."""
    values = {
        name: entry["levels"]["value"]
        for name, entry in (document.get("correlations") or {}).items()
        if entry["levels"]["interval"] is not None
    }
    clock = values.pop("step", None)
    if clock is None or not values:
        return None
    best = max(values, key=lambda name: abs(values[name]))
    named = f"{label(best)} ({PAPER_METRICS[best].track}, ρ = {correlation(values[best])})"
    if round(abs(values[best]), 2) <= round(abs(clock), 2):
        return (
            "No measure follows the return more closely than the step number does "
            f"(ρ = {correlation(clock)}). The closest is {named}."
        )
    return (
        f"{named} follows the return most closely; the step number alone has "
        f"ρ = {correlation(clock)}. The best of {counted(len(values), 'measure')} is "
        "flattered by chance."
    )


def all_notes(document: Document) -> dict[str, str | None]:
    """The run's notes and the calibrations', each with its track if it concerns only one."""
    notes: dict[str, str | None] = dict.fromkeys(document.get("notes") or [])
    for key, track in TRACKS.items():
        for note in document[key]["notes"] if document.get(key) else []:
            notes[note] = None if note in notes else track
    return notes
