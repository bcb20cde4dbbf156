"""The study's findings as Markdown. Each public function gives one block of the manual."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from experiments.world_models.contest import BASELINES, LEVEL, MEASURES, Contest, hold_contests
from experiments.world_models.prediction import Array, mean_and_margin
from experiments.world_models.results import TRACKS, ArmResult, Results
from worldlemma._core.wording import markdown_table
from worldlemma.audit.calibration import Calibration, rank_correlation
from worldlemma.audit.measures.paper import PAPER_METRICS

_MISSING = "–"
_CORRELATED = (
    *(name for channels in TRACKS.values() for name in channels),
    *("one_step_mse", "reconstruction_mse", "reward_mae"),
)
_LAST_CHECKPOINTS = 3


def runs(results: Results) -> str:
    """What was trained, how well it did, and under which gate."""
    rows, scores = [], []
    for arm in results.main_arms:
        first = arm.runs[0].training
        minutes = np.mean([run.training["cpu_seconds"] for run in arm.runs]) / 60
        size = [f"{arm.config['steps']:,}", f"{first['parameters']:,}", f"{minutes:.1f}"]
        rows.append([arm.title, len(arm.runs), *size, _pair(*arm.floor["return"]), _final(arm)])
        if first["score"] is not None:
            scores.append(
                f"{arm.title}'s achievement score over all its training episodes is "
                f"{first['score']:.1f}%, and the random policy's is {arm.floor['score']:.1f}%."
            )
    header = ["Task", "Seeds", "Steps", "World-model weights", "CPU-minutes a run"]
    table = markdown_table([*header, "Random return", "Final return"], rows)
    statuses = Counter(
        " and ".join(sorted({gate["status"] for gate in run.training["gates"]})) or "not recorded"
        for arm in results.arms
        for run in arm.runs
    )
    training = ", ".join(f"{status} ({count} runs)" for status, count in statuses.items())
    gate = results.summary["gate"]["status"]
    made = f"Gate during training: {training}. Gate during the audit: {gate}."
    return f"{table}\n\n{' '.join([*scores, made])}"


def answer(results: Results) -> str:
    """For each task and split, whether any measure beats the baselines."""
    lines = []
    for arm in results.main_arms:
        contests = hold_contests(arm.runs)
        lines += [f"- **{arm.title}, {c.split}.** {_verdict(c)}" for c in contests]
        if not contests:
            lines.append(f"- **{arm.title}.** The returns give no gap to predict.")
    return "\n".join(lines)


def _verdict(contest: Contest) -> str:
    baselines = [name for name in BASELINES if name in contest.errors]
    errors = ", ".join(f"{_mean(contest.errors[name])} for {BASELINES[name]}" for name in baselines)
    best = f"{_mean(contest.errors[contest.best])} for the best measure ({MEASURES[contest.best]})"
    sentences = [f"The error is {errors}, and {best}."]
    if not contest.p_values:
        return f"{sentences[0]} There are too few runs for a test."
    for name in baselines:
        count, least = len(contest.winners(name)), np.nanmin([*contest.p_values[name].values()])
        who = {0: "No measure beats", 1: "One measure beats"}.get(count, f"{count} measures beat")
        sentences.append(f"{who} {BASELINES[name]} (smallest p = {least:.3f}).")
    return " ".join(sentences)


def prediction(results: Results) -> str:
    """Each measure's held-out error."""
    contests = {
        f"{arm.title}, {contest.split}": contest
        for arm in results.main_arms
        for contest in hold_contests(arm.runs)
    }

    def cell(contest: Contest, name: str) -> str:
        marks = "".join(baseline[0] for baseline in BASELINES if name in contest.winners(baseline))
        return _mean(contest.errors.get(name, np.array([]))) + (f" **{marks}**" if marks else "")

    labels = {name: f"*{text.capitalize()}*" for name, text in BASELINES.items()} | MEASURES
    rows = [[label, *(cell(c, name) for c in contests.values())] for name, label in labels.items()]
    key = ", ".join(f"**{name[0]}** {text}" for name, text in BASELINES.items())
    return (
        f"{markdown_table(['Predictor', *contests], rows)}\n\nBeats at adjusted p ≤ {LEVEL}: {key}."
    )


def bound(results: Results) -> str:
    """The calibrated bound beside the constant bound."""
    rows = []
    for label, found in _calibrations(results):
        later = [c.held_out for c in found if c.held_out]
        constant = [c.constant_baseline.held_out_coverage for c in found if c.held_out]
        rows.append(
            [
                *label,
                _median(c.beta_star for c in found),
                _count(math.isinf(c.beta_star) for c in found),
                _share(held.coverage_star for held in later),
                _share(constant),
                _share(1 - held.positive_gaps / held.count for held in later),
                _median(held.mean_bound for held in later),
                _median(c.permutation.p for c in found),
                _median(c.permutation.p_step_only for c in found),
            ]
        )
    held_out = ["Held out: covered", "by the constant 1", "by the constant 0", "Mean bound"]
    header = ["Task", "Channels", "β*", "β* = ∞", *held_out, "Permutation p", "for the step"]
    return markdown_table(header, rows)


def correlations(results: Results) -> str:
    """Spearman's ρ with the return, of levels and of successive changes."""
    labels = {"step": "*Step*"} | {name: PAPER_METRICS[name].label for name in _CORRELATED}
    arms = results.main_arms
    rows = [
        [label, *(_spearman(arm, name, order) for arm in arms for order in (0, 1))]
        for name, label in labels.items()
    ]
    header = [f"{arm.title}: {kind}" for arm in arms for kind in ("levels", "changes")]
    return markdown_table(["Measure", *header], rows)


def _spearman(arm: ArmResult, name: str, order: int) -> str:
    found = [
        rank_correlation(np.diff(run[name], order), np.diff(run["return"], order))
        for run in arm.runs
        if len(run["step"]) > order
        and np.isfinite(run[name]).all()
        and (name, order) != ("step", 1)
    ]
    values = [each.value for each in found if each.value is not None]
    if len(found) == 1 and found[0].interval:
        return f"{values[0]:.2f} [{found[0].interval[0]:.2f}, {found[0].interval[1]:.2f}]"
    return _mean(np.array(values))


def ablations(results: Results) -> str:
    """The window's coverage and the bound's width without each channel."""
    rows = []
    for label, found in _calibrations(results):
        for name in TRACKS[label[1]]:
            without = [c.leave_one_out[name] for c in found if name in c.leave_one_out]
            widths = _median(c.width.mean for c in found), _median(a.mean_bound for a in without)
            rows.append(
                [*label, PAPER_METRICS[name].label, _share(a.coverage for a in without), *widths]
            )
    header = ["Left out", "Coverage at the same β*", "Mean bound with it", "without it, refitted"]
    return markdown_table(["Task", "Channels", *header], rows)


def windows(results: Results) -> str:
    """β₉₀ and β* on parts of the window."""
    parts = ["First 60%", "Whole window", "Last 90%", "First half", "Second half"]
    rows = []
    for label, found in _calibrations(results):
        refits = zip(*(c.window_stability for c in found), strict=True)
        cells = [
            f"{_median(r.beta_90 for r in part)} / {_median(r.beta_star for r in part)}"
            for part in refits
        ]
        rows.append([*label, *cells])
    return markdown_table(["Task", "Channels", *parts], rows)


def penalty(results: Results) -> str:
    """The TC control: returns, and what the penalty did to the last checkpoints' embeddings."""
    shown = ("tc", "tc_score", "spread", "effective_rank")
    rows = []
    for arm in results.control_arms:
        finals = ", ".join(_number(run.training["final_return"][0], ".1f") for run in arm.runs)
        ends = [
            _median((run[name][-_LAST_CHECKPOINTS:].mean() for run in arm.runs), ".4g")
            for name in shown
        ]
        rows.append([penalty_label(arm), finals, *ends])
    header = [
        "Penalty",
        "Final return of each seed",
        *(PAPER_METRICS[name].label for name in shown),
    ]
    return markdown_table(header, rows)


def penalty_label(arm: ArmResult) -> str:
    """The penalty that an arm was trained with."""
    form = "as printed" if arm.config["tc_form"] == "printed" else "corrected"
    return f"λ = {arm.config['tc_weight']:g}, {form}" if arm.config["tc_weight"] else "none"


def _calibrations(results: Results) -> list[tuple[tuple[str, str], list[Calibration]]]:
    return [
        ((arm.title, track), found)
        for arm in results.main_arms
        for track in TRACKS
        if (found := arm.calibrations(track))
    ]


def _final(arm: ArmResult) -> str:
    finals = [run.training["final_return"] for run in arm.runs]
    return _pair(*finals[0]) if len(finals) == 1 else _mean(np.array(finals, float)[:, 0])


def _number(value: float | None, style: str = ".2f") -> str:
    if value is None or math.isnan(value):
        return _MISSING
    text = format(value, style)
    return f"{float(text):.0f}" if "e+" in text else text.replace("inf", "∞")


def _pair(mean: float | None, margin: float | None) -> str:
    return f"{_number(mean)} ± {_number(margin)}".removesuffix(f" ± {_MISSING}")


def _mean(values: Array) -> str:
    return _pair(*mean_and_margin(values))


def _median(values: Iterable[float | None], style: str = ".2g") -> str:
    known = [value for value in values if value is not None]
    return _number(float(np.median(known)), style) if known else _MISSING


def _share(values: Iterable[float | None]) -> str:
    return _number(mean_and_margin([value for value in values if value is not None])[0], ".0%")


def _count(flags: Iterable[bool]) -> str:
    listed = list(flags)
    return f"{sum(listed)} of {len(listed)}"
