"""From measurements to named faults.

A checkpoint is judged against nulls, which need no history, and against the earlier healthy
checkpoints of its run. docs/reference/findings.md says how the thresholds were fixed and how
often they are right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worldlemma._core.errors import InputError

Row = Mapping[str, Any]
"""One checkpoint's entry in audit.json."""

# Against the run's history.
SPREAD_FALL = 5.0
RANK_FALL = 3.0
LAYER_RANK_FALL = 2.5
CONDITION_RISE, CONDITION_FLOOR = 10.0, 1e3
SIGMA_RISE = 6.0
DORMANT_RISE = 0.15
DUPLICATED_RISE = 0.15
SCORE_RISE = 0.5
ALIASING_RISE, ALIASING_FLOOR = 1.6, 0.7
# Against nulls.
CONDITION_NULL = 3e4
RANK_NULL = 2.0
LAYER_RANK_NULL = 0.1
DORMANT_NULL = 0.45
DUPLICATED_NULL = 0.5
ALIASING_NULL = 2.2
ROUGHNESS_NULL = 1.5


@dataclass(frozen=True)
class Finding:
    """A fault at one checkpoint: what it is, what shows it, and what to try."""

    step: int
    kind: str
    message: str
    evidence: tuple[str, ...]
    remedy: str


@dataclass(frozen=True)
class _Case:
    """A checkpoint, the healthy ones before it, and whether nulls apply to its latent."""

    row: Row
    history: Sequence[Row]
    nulls: bool

    def exceeds(self, name: str, null: float) -> bool:
        value = self.row[name]
        return self.nulls and value is not None and bool(value >= null)

    def layers(self) -> Iterator[tuple[str, _Case]]:
        """Each layer as a case of its own, with `rank_share` among its figures."""

        def by_name(row: Row) -> dict[str, Row]:
            return {
                layer["name"]: layer | {"step": row["step"], "rank_share": _rank_share(layer)}
                for layer in row["layers"]
            }

        earlier = [by_name(row) for row in self.history]
        for name, layer in by_name(self.row).items():
            yield name, _Case(layer, [row[name] for row in earlier if name in row], nulls=True)

    def since(self, name: str, pick: Callable[..., Row] | None = None) -> _Change:
        """The change from the last healthy checkpoint, or from the one that `pick` selects."""
        earlier = [row for row in self.history if row[name] is not None]
        if not earlier or self.row[name] is None:
            return _Change(math.nan, math.nan, None)
        reference = pick(earlier, key=lambda row: row[name]) if pick else earlier[-1]
        return _Change(reference[name], self.row[name], reference["step"])


@dataclass(frozen=True)
class _Change:
    """A figure then and now. With nothing to compare, both are NaN and every test is false."""

    then: float
    now: float
    step: int | None

    def rose(self, factor: float) -> bool:
        return self.now >= factor * self.then and self.now > self.then

    def fell(self, factor: float) -> bool:
        return self.now * factor <= self.then and self.now < self.then

    def __format__(self, spec: str) -> str:
        return f"from {self.then:{spec}} at step {self.step:,} to {self.now:{spec}}"


def _rank_share(layer: Row) -> float | None:
    """How much of the rank beyond the first a layer has. None for one too small to tell."""
    return (layer["rank"] - 1) / (layer["full_rank"] - 1) if layer["full_rank"] >= 4 else None


def _collapse(case: _Case) -> Iterator[str]:
    row = case.row
    wide = row["units"] >= 32  # a narrow latent may drop directions by design
    if row["spread"] == 0:
        yield "Every frame has the same latent."
        return
    if (spread := case.since("spread", max)).fell(SPREAD_FALL):
        yield f"The latents' spread fell {spread:.3g}."
    condition = case.since("condition")
    if condition.rose(CONDITION_RISE) and condition.now >= CONDITION_FLOOR:
        yield f"The condition number on the frames' principal directions rose {condition:.3g}."
    elif wide and case.exceeds("condition", CONDITION_NULL):
        yield f"The condition number on the frames' principal directions is {row['condition']:.3g}."
    # Early learning also lowers the rank, but by magnifying a few directions.
    rank = case.since("effective_rank")
    if rank.fell(RANK_FALL) and not case.since("spread").rose(2):
        yield f"The effective rank fell {rank:.3g}."
    elif wide and case.nulls and row["effective_rank"] < RANK_NULL:
        yield f"The {row['units']:,} units span {row['effective_rank']:.2g} effective directions."
    for name, layer in case.layers():
        share = layer.row["rank_share"]
        low = share is not None and share <= LAYER_RANK_NULL
        fell = low or layer.since("rank_share", max).fell(LAYER_RANK_FALL)
        if fell and not layer.exceeds("roughness", ROUGHNESS_NULL):  # which is named as such
            rank, full = layer.row["rank"], layer.row["full_rank"]
            yield f"The weights of {name} have an effective rank of {rank:.3g} out of {full}."


def _share(case: _Case, name: str, what: str, rise: float, null: float) -> Iterator[str]:
    change = case.since(name, min)
    if change.now - change.then >= rise:
        yield f"The share of {what} rose {change:.0%}."
    elif case.exceeds(name, null):
        yield f"The share of {what} is {case.row[name]:.0%}."


def _dead_units(case: _Case) -> Iterator[str]:
    yield from _share(case, "dormant", "units that barely vary", DORMANT_RISE, DORMANT_NULL)
    for name, layer in case.layers():
        yield from _share(layer, "dead", f"zero filters in {name}", DORMANT_RISE, DORMANT_NULL)


def _entanglement(case: _Case) -> Iterator[str]:
    limits = DUPLICATED_RISE, DUPLICATED_NULL
    yield from _share(case, "duplicated", "units that have a copy", *limits)
    for name, layer in case.layers():
        yield from _share(layer, "copied", f"copied filters in {name}", *limits)
    score = case.since("tc_score")
    if score.step and score.now - score.then >= SCORE_RISE:  # all training raises it from step 0
        yield f"The dependence score rose {score:.2f}."


def _symmetry(case: _Case) -> Iterator[str]:
    scale = "where unrelated neighbours would give 1.7"
    if (aliasing := case.since("aliasing")).rose(ALIASING_RISE) and aliasing.now >= ALIASING_FLOOR:
        yield f"Aliasing rose {aliasing:.2f}, {scale}."
    elif case.exceeds("aliasing", ALIASING_NULL):
        yield f"Aliasing is {case.row['aliasing']:.2f}, {scale}."
    for name, layer in case.layers():
        if layer.exceeds("roughness", ROUGHNESS_NULL):
            yield (
                f"The filters of {name} have a roughness of {layer.row['roughness']:.2f}, "
                "where random ones have 1 and a checkerboard 2."
            )


def _stretch(case: _Case) -> Iterator[str]:
    if (sigma := case.since("sigma_max")).rose(SIGMA_RISE):
        yield f"The largest gain σ_max rose {sigma:.3g}."


@dataclass(frozen=True)
class _Kind:
    evidence: Callable[[_Case], Iterator[str]]
    message: str
    remedy: str
    follows_collapse: bool = False
    """Whether a collapsed encoder shows this too, so that it is no finding of its own there."""


# In the order in which they lead: the earlier can cause the later.
_KINDS = {
    "collapse": _Kind(
        _collapse,
        "The representation has collapsed: frames that differ get nearly the same latent.",
        "Go back to the last healthy checkpoint. Check that the decoder's loss reaches the "
        "encoder, then lower weight decay, the learning rate or the weight of the KL terms.",
    ),
    "dead_units": _Kind(
        _dead_units,
        "Many units have stopped responding to the input.",
        "Lower the learning rate or warm it up, prefer SiLU to ReLU, or re-initialise the dead "
        "units. If much of every frame is static, some dormant units are to be expected.",
    ),
    "entanglement": _Kind(
        _entanglement,
        "Many units carry the same information, so the latent holds less than its size suggests.",
        "Look for tied or copied initial weights, and for one factor, such as brightness, that "
        "dominates the frames. A small decorrelation penalty or a narrower layer may help.",
    ),
    "symmetry": _Kind(
        _symmetry,
        "The encoder aliases: a one-pixel shift can change the latent erratically.",
        "Look for high-frequency patterns in the first filters. Blur or pool before each stride, "
        "or train with random shifts.",
        follows_collapse=True,
    ),
    "stretch": _Kind(
        _stretch,
        "The encoder has become far more sensitive: small changes of a frame move the latent far.",
        "Look for a spike in the loss or the gradient norm before this step. Clip gradients, "
        "lower the learning rate, or decay the gains of the normalisation layers.",
        follows_collapse=True,
    ),
}
KINDS = tuple(_KINDS)


def judge(row: Row, history: Sequence[Row], *, nulls: bool = True) -> list[Finding]:
    """The faults of one checkpoint, given the healthy ones before it. The likeliest cause leads."""
    case = _Case(row, [other for other in history if other["units"] == row["units"]], nulls)
    findings: list[Finding] = []
    for name, kind in _KINDS.items():
        explained = kind.follows_collapse and any(f.kind == "collapse" for f in findings)
        if not explained and (evidence := tuple(kind.evidence(case))):
            findings.append(Finding(row["step"], name, kind.message, evidence, kind.remedy))
    if case.since("spread").rose(SIGMA_RISE):  # a magnified latent also saturates its units
        findings.sort(key=lambda finding: finding.kind != "stretch")
    return findings


def diagnose(rows: Sequence[Row], *, nulls: bool = True) -> list[Finding]:
    """The faults of a run whose rows are sorted by step.

    A faulty checkpoint is no reference for later ones, so a lasting fault is found at each
    checkpoint. The exception is a fault other than collapse that the run has had from its start.

    Args:
        nulls: Whether to apply the nulls. They suit an embedding. Probabilities over classes
            leave many units idle or alike by design.
    """
    history: list[Row] = []
    findings: list[Finding] = []
    innate: set[str] = set()
    for row in rows:
        found = judge(row, history, nulls=nulls)
        kinds = {finding.kind for finding in found}
        innate = innate if history else kinds - {"collapse"}
        if kinds <= innate:
            history.append(row)
        findings += found
    return findings


def verdict(rows: Sequence[Row], findings: Sequence[Finding]) -> str:
    """One sentence on what was found."""
    if findings:
        faulty = {finding.step for finding in findings}
        kinds = ", ".join(dict.fromkeys(f.kind.replace("_", " ") for f in findings))
        latest = "including" if rows[-1]["step"] in faulty else "but not"
        if len(rows) == 1:
            return f"The checkpoint shows {kinds}."
        return f"Found {kinds} at {len(faulty)} of {len(rows)} checkpoints, {latest} the last."
    if len(rows) == 1:
        return "No fault was found, but a single checkpoint can show only gross ones."
    return f"No fault was found at any of the {len(rows)} checkpoints."


def parse_kinds(texts: Iterable[str]) -> set[str]:
    """The kinds that `--fail-on` names."""
    names = {name.strip().replace("-", "_") for text in texts for name in text.split(",")}
    if unknown := names - {*KINDS, "any"}:
        raise InputError(f"Unknown kind {min(unknown)!r}. Use any, or some of {', '.join(KINDS)}.")
    return set(KINDS) if "any" in names else names
