"""Faults of an encoder's geometry.

A checkpoint is judged against nulls, which need no history, and against the earlier healthy
checkpoints of its run. The encoder of the vectors beside the frames is judged in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

from worldlemma.audit.findings.rule import Case, Rule, Snapshot, downstream
from worldlemma.audit.measures.estimate import Estimate, Figures
from worldlemma.audit.measures.family import Readings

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
UNTRAINED_SHARE_RISE, UNTRAINED_SIGMA_RISE = 0.35, 30.0
# Against nulls.
SPREAD_NULL = 1e-4  # of the latents' length
CONDITION_NULL = 3e4
RANK_NULL = 2.0
LAYER_RANK_NULL = 0.1
DORMANT_NULL = 0.45
DUPLICATED_NULL = 0.5
ALIASING_NULL = 2.2
ROUGHNESS_NULL = 1.5
FEWEST_UNITS = 8  # for a share of them to mean anything

Evidence = Callable[[Case], Iterator[str]]


def _layers(case: Case) -> Iterator[tuple[str, Case]]:
    """Each layer as a case of its own."""
    earlier = [_by_layer(snapshot) for snapshot in case.history]
    for name, layer in _by_layer(case.now).items():
        yield name, Case(layer, [layers[name] for layers in earlier if name in layers])


def _by_layer(snapshot: Snapshot) -> dict[str, Snapshot]:
    """With `rank_share`: how much of the rank beyond the first a wide enough layer has."""
    snapshots = {}
    for layer in snapshot.readings.layers:
        values = asdict(layer) | {"name": None}
        if layer.full_rank >= 4:
            values["rank_share"] = (layer.rank - 1) / (layer.full_rank - 1)
        figures: Figures = {k: Estimate(v) for k, v in values.items() if v is not None}
        snapshots[layer.name] = replace(snapshot, readings=Readings(figures))
    return snapshots


def _of_each_encoder(evidence: Evidence) -> Evidence:
    def both(case: Case) -> Iterator[str]:
        yield from evidence(case)
        snapshots = [
            replace(snapshot, readings=snapshot.readings.extras_encoder)
            for snapshot in (*case.history, case.now)
            if snapshot.readings.extras_encoder
        ]
        if case.now.readings.extras_encoder:
            signs = evidence(Case(snapshots[-1], snapshots[:-1]))
            yield from (f"In the encoder of the vectors beside the frames: {s}" for s in signs)

    return both


def _collapse(case: Case) -> Iterator[str]:
    units = case.now.readings.units or 0
    wide = units >= 32  # a narrow latent may drop directions by design
    if not (input_rank := case.now.readings.input_rank):
        return  # the inputs are all the same
    if (relative := case["relative_spread"].value) <= SPREAD_NULL:
        within = f", to {relative:.0e} of its length" if relative else ""
        yield f"Every input has the same latent{within}."
        return
    if (spread := case.since("spread", max)).fell(SPREAD_FALL):
        yield f"The latents' spread fell {spread:.3g}."
    condition, words = case.since("condition"), "The condition number on the principal directions"
    if condition.rose(CONDITION_RISE) and condition.now >= CONDITION_FLOOR:
        yield f"{words} rose {condition:.3g}."
    elif wide and case.now.training.updates != 0 and case.exceeds("condition", CONDITION_NULL):
        yield f"{words} is {case['condition'].value:.3g}."
    # Early learning also lowers the rank, but by magnifying a few directions.
    rank = case.since("effective_rank")
    if rank.fell(RANK_FALL) and not case.since("spread").rose(2):
        yield f"The effective rank fell {rank:.3g}."
    elif (
        wide
        and case.nulls
        and input_rank >= 2 * RANK_NULL
        and case["effective_rank"].value < RANK_NULL
    ):
        yield f"The {units:,} units span {case['effective_rank'].value:.2g} effective directions."
    for name, layer in _layers(case):
        low = layer["rank_share"].value <= LAYER_RANK_NULL
        fell = low or layer.since("rank_share", max).fell(LAYER_RANK_FALL)
        if fell and not layer.exceeds("roughness", ROUGHNESS_NULL):  # which is named as such
            left, full = layer["rank"].value, layer["full_rank"].value
            yield f"The weights of {name} have an effective rank of {left:.3g} out of {full:.0f}."


def _share(case: Case, name: str, what: str, rise: float, null: float) -> Iterator[str]:
    change = case.since(name, min)
    if change.now - change.then >= (UNTRAINED_SHARE_RISE if change.untrained else rise):
        yield f"The share of {what} rose {change:.0%}."
    elif case.exceeds(name, null):
        yield f"The share of {what} is {case[name].value:.0%}."


def _units_count(case: Case) -> bool:
    """Whether shares of units mean anything. A softmax leaves many idle or alike by design."""
    readings = case.now.readings
    return (readings.units or 0) >= FEWEST_UNITS and not readings.simplex_latent


def _dead_units(case: Case) -> Iterator[str]:
    if _units_count(case):
        yield from _share(case, "dormant", "units that barely vary", DORMANT_RISE, DORMANT_NULL)
    for name, layer in _layers(case):
        yield from _share(layer, "dead", f"zero filters in {name}", DORMANT_RISE, DORMANT_NULL)


def _entanglement(case: Case) -> Iterator[str]:
    limits = DUPLICATED_RISE, DUPLICATED_NULL
    if _units_count(case):
        yield from _share(case, "duplicated", "units that have a copy", *limits)
    for name, layer in _layers(case):
        yield from _share(layer, "copied", f"copied filters in {name}", *limits)
    score = case.since("tc_score")
    if not score.untrained and score.now - score.then >= SCORE_RISE:
        yield f"The dependence score rose {score:.2f}."


def _symmetry(case: Case) -> Iterator[str]:
    scale = "where unrelated neighbours would give 1.7"
    if (aliasing := case.since("aliasing")).rose(ALIASING_RISE) and aliasing.now >= ALIASING_FLOOR:
        yield f"Aliasing rose {aliasing:.2f}, {scale}."
    elif case.exceeds("aliasing", ALIASING_NULL):
        yield f"Aliasing is {case['aliasing'].value:.2f}, {scale}."
    for name, layer in _layers(case):
        if layer.exceeds("roughness", ROUGHNESS_NULL):
            yield (
                f"The filters of {name} have a roughness of {layer['roughness'].value:.2f}, "
                "where random ones have 1 and a checkerboard 2."
            )


def _stretch(case: Case) -> Iterator[str]:
    sigma = case.since("sigma_max")
    if sigma.rose(UNTRAINED_SIGMA_RISE if sigma.untrained else SIGMA_RISE):
        yield f"The largest gain σ_max rose {sigma:.3g}."


def is_magnified(case: Case) -> bool:
    """Whether the whole latent has grown, which also saturates its units."""
    return case.since("spread").rose(SIGMA_RISE)


# In the order in which they lead: the earlier can cause the later.
RULES = (
    Rule(
        part="encoder",
        kind="collapse",
        evidence=_of_each_encoder(_collapse),
        message="The representation has collapsed: inputs that differ get nearly the same latent.",
        remedy="Check that the inputs are scaled as the encoder expects, and that the right "
        "weights were loaded.",
        training_remedy="Go back to the last healthy checkpoint, and check that a loss that needs "
        "the inputs, such as the decoder's, reaches the encoder.",
        settings={
            "learning_rate": "lower",
            "representation_weight": "lower",
            "weight_decay": "lower",
            "decoder_weight": "raise",
        },
        spoils=downstream("encoder"),
    ),
    Rule(
        part="encoder",
        kind="dead_units",
        evidence=_of_each_encoder(_dead_units),
        message="Many units do not respond to the input.",
        remedy="Some are to be expected if much of every frame is static, or if the encoder was "
        "made for richer scenes. Check that the inputs are scaled as it expects.",
        training_remedy="A warm-up, SiLU in place of ReLU, or re-initialising them may help.",
        settings={"learning_rate": "lower"},
        spoils=downstream("encoder"),
    ),
    Rule(
        part="encoder",
        kind="entanglement",
        evidence=_of_each_encoder(_entanglement),
        message="Many units carry the same information, so the latent holds less than its size "
        "suggests.",
        remedy="Look for tied or copied weights, and for one factor, such as brightness, that "
        "dominates the inputs.",
        training_remedy="A small decorrelation penalty or a narrower layer may help.",
        spoils=downstream("encoder"),
    ),
    Rule(
        part="encoder",
        kind="symmetry",
        evidence=_symmetry,
        message="The encoder aliases: a one-pixel shift can change the latent erratically.",
        remedy="Look for high-frequency patterns in the first filters. Blur or pool before each "
        "stride.",
        training_remedy="Random shifts of the frames may help.",
        spoils=downstream("encoder"),
        hidden_by=("collapse",),
    ),
    Rule(
        part="encoder",
        kind="stretch",
        evidence=_of_each_encoder(_stretch),
        message="The encoder has become far more sensitive: small changes of an input move the "
        "latent far.",
        remedy="Look for a layer whose gain has grown.",
        training_remedy="Look for a spike in the loss or the gradient norm before this step, and "
        "decay the gains of the normalisation layers.",
        settings={"gradient_clip": "lower", "learning_rate": "lower"},
        spoils=downstream("encoder"),
        hidden_by=("collapse",),
    ),
)
