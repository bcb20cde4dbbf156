"""Withholding the figures that too few inputs would get wrong.

The limits come from measuring each figure against the number of frames, on clips of Catch, Crafter
and CartPole. Below them, values lay far outside the intervals found with many frames.
"""

from __future__ import annotations

import math

from worldlemma.audit.measures.encoder.dependence import SCORE_UNITS
from worldlemma.audit.measures.encoder.symmetry import FITTED_INPUTS
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured, unmeasured
from worldlemma.audit.measures.inputs import PRINCIPAL_DIRECTIONS, Inputs

_FEWEST = 64
_CONSECUTIVE = 0.2  # latents with more persistence follow one another in time
_FOR_INTERVALS = 96  # fewer such inputs are a clip or two
_ALIKE = 0.6  # a dependence null above this leaves the score little room
_COLLAPSED = 1e-4  # a relative spread that no choice of differing frames explains
_SPREADS = ("spread", "relative_spread", "dormant")


def withhold(
    figures: Figures, inputs: Inputs, *, width: int, units: int, persistence: float
) -> tuple[Figures, list[str]]:
    """The figures, less those that so few inputs cannot give, and a note on any lost interval.

    The keywords are as in the latents' `Scatter`.
    """
    count = len(inputs)

    def value(name: str) -> float:
        return figure.value if isinstance(figure := figures[name], Estimate) else 0.0

    if len(inputs.repeats.kept) == 1 and units == 0:
        return figures | unmeasured("All inputs are the same.", *_SPREADS), []
    by_chance = 2.5 / math.sqrt(count * max(1, value("effective_rank")))
    consecutive = persistence > max(_CONSECUTIVE, by_chance)
    collapsed = value("relative_spread") < _COLLAPSED
    for_spread = 0 if collapsed else _FEWEST if consecutive else 16
    for_dependence = max(_FEWEST, 4 * min(units, SCORE_UNITS))
    needs = {
        "spread": for_spread,
        "relative_spread": for_spread,
        "dormant": 0 if collapsed else 32,
        "duplicated": _FEWEST if consecutive else 32,
        "effective_rank": max(_FEWEST, min(512, math.ceil(16 * value("effective_rank")))),
        "condition": min(PRINCIPAL_DIRECTIONS, 1 + min(inputs.size, width)),
        "tc_debiased": max(_FEWEST, min(4096, 2 * units)),
        "tc_score": for_dependence,
        "tc_null": for_dependence,
        "equivariance_residual": min(FITTED_INPUTS, 2 * units),
    }
    kept = dict(figures)
    for name, need in needs.items():
        if count < need and isinstance(figures[name], Estimate):
            kept[name] = Unmeasured(f"It needs at least {need} inputs here, and got {count}.")
    if isinstance(kept["tc_score"], Estimate) and value("tc_null") > _ALIKE:
        kept["tc_score"] = Unmeasured(
            "The inputs are so alike that independent units would look dependent. "
            "Use more of them, from more episodes."
        )
    if count >= _FOR_INTERVALS or not consecutive:
        return kept, []
    bare = {name: Estimate(f.value) for name, f in kept.items() if isinstance(f, Estimate)}
    note = (
        f"The {count} inputs follow one another, and are too few to stand for the rest. The "
        "encoder's measures describe them alone, and have no intervals."
    )
    return kept | bare, [note]
