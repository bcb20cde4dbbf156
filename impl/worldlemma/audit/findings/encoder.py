"""Faults of the encoder's geometry.

A checkpoint is judged against nulls, which need no history, and against the earlier healthy
checkpoints of its run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict

from worldlemma.audit.findings.rule import Case, Rule, Snapshot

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


def _layers(case: Case) -> Iterator[tuple[str, Case]]:
    """Each layer as a case of its own."""
    earlier = [_by_layer(snapshot) for snapshot in case.history]
    for name, layer in _by_layer(case.now).items():
        yield name, Case(layer, [layers[name] for layers in earlier if name in layers], nulls=True)


def _by_layer(snapshot: Snapshot) -> dict[str, Snapshot]:
    """With `rank_share`: how much of the rank beyond the first a wide enough layer has."""
    snapshots = {}
    for layer in snapshot.layers:
        values = {k: math.nan if v is None else v for k, v in asdict(layer).items() if k != "name"}
        share = (layer.rank - 1) / (layer.full_rank - 1) if layer.full_rank >= 4 else math.nan
        snapshots[layer.name] = Snapshot(snapshot.step, values | {"rank_share": share})
    return snapshots


def _collapse(case: Case) -> Iterator[str]:
    row = case.values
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
        yield f"The {row['units']:,.0f} units span only {row['effective_rank']:.2g} directions."
    for name, layer in _layers(case):
        low = layer.values["rank_share"] <= LAYER_RANK_NULL
        fell = low or layer.since("rank_share", max).fell(LAYER_RANK_FALL)
        if fell and not layer.exceeds("roughness", ROUGHNESS_NULL):  # which is named as such
            rank, full = layer.values["rank"], layer.values["full_rank"]
            yield f"The weights of {name} have an effective rank of {rank:.3g} out of {full:.0f}."


def _share(case: Case, name: str, what: str, rise: float, null: float) -> Iterator[str]:
    change = case.since(name, min)
    if change.now - change.then >= rise:
        yield f"The share of {what} rose {change:.0%}."
    elif case.exceeds(name, null):
        yield f"The share of {what} is {case.values[name]:.0%}."


def _dead_units(case: Case) -> Iterator[str]:
    yield from _share(case, "dormant", "units that barely vary", DORMANT_RISE, DORMANT_NULL)
    for name, layer in _layers(case):
        yield from _share(layer, "dead", f"zero filters in {name}", DORMANT_RISE, DORMANT_NULL)


def _entanglement(case: Case) -> Iterator[str]:
    limits = DUPLICATED_RISE, DUPLICATED_NULL
    yield from _share(case, "duplicated", "units that have a copy", *limits)
    for name, layer in _layers(case):
        yield from _share(layer, "copied", f"copied filters in {name}", *limits)
    score = case.since("tc_score")
    if score.step and score.now - score.then >= SCORE_RISE:  # all training raises it from step 0
        yield f"The dependence score rose {score:.2f}."


def _symmetry(case: Case) -> Iterator[str]:
    scale = "where unrelated neighbours would give 1.7"
    if (aliasing := case.since("aliasing")).rose(ALIASING_RISE) and aliasing.now >= ALIASING_FLOOR:
        yield f"Aliasing rose {aliasing:.2f}, {scale}."
    elif case.exceeds("aliasing", ALIASING_NULL):
        yield f"Aliasing is {case.values['aliasing']:.2f}, {scale}."
    for name, layer in _layers(case):
        if layer.exceeds("roughness", ROUGHNESS_NULL):
            yield (
                f"The filters of {name} have a roughness of {layer.values['roughness']:.2f}, "
                "where random ones have 1 and a checkerboard 2."
            )


def _stretch(case: Case) -> Iterator[str]:
    if (sigma := case.since("sigma_max")).rose(SIGMA_RISE):
        yield f"The largest gain σ_max rose {sigma:.3g}."


# In the order in which they lead: the earlier can cause the later.
RULES = (
    Rule(
        "collapse",
        _collapse,
        "The representation has collapsed: frames that differ get nearly the same latent.",
        "Go back to the last healthy checkpoint. Check that the decoder's loss reaches the "
        "encoder, then lower weight decay, the learning rate or the weight of the KL terms.",
    ),
    Rule(
        "dead_units",
        _dead_units,
        "Many units have stopped responding to the input.",
        "Lower the learning rate or warm it up, prefer SiLU to ReLU, or re-initialise the dead "
        "units. If much of every frame is static, some dormant units are to be expected.",
    ),
    Rule(
        "entanglement",
        _entanglement,
        "Many units carry the same information, so the latent holds less than its size suggests.",
        "Look for tied or copied initial weights, and for one factor, such as brightness, that "
        "dominates the frames. A small decorrelation penalty or a narrower layer may help.",
    ),
    Rule(
        "symmetry",
        _symmetry,
        "The encoder aliases: a one-pixel shift can change the latent erratically.",
        "Look for high-frequency patterns in the first filters. Blur or pool before each stride, "
        "or train with random shifts.",
        hidden_by="collapse",
    ),
    Rule(
        "stretch",
        _stretch,
        "The encoder has become far more sensitive: small changes of a frame move the latent far.",
        "Look for a spike in the loss or the gradient norm before this step. Clip gradients, "
        "lower the learning rate, or decay the gains of the normalisation layers.",
        hidden_by="collapse",
    ),
)
