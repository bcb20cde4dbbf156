"""Symlog and symexp

DreamerV3 squashes targets of any size and sign, and undoes that on its predictions (Hafner et
al., "Mastering Diverse Domains through World Models").

    symlog(x) = sign(x) ln(1 + |x|)
    symexp(x) = sign(x) (exp(|x|) − 1)

The function applies both to the same x. Errors are relative, so a small reward must keep its
digits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract, within
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.subject import Subject

contract = Contract(
    "symlog", "code(x (B,)) -> symlog and symexp, each of shape (B,)", alike=within(0, 1e-5)
)

_RTOL = 1e-5  # float32, whose rounding of x = 20 moves exp(x) by 1e-6


def code(x: Array) -> dict[str, Array]:
    """The reference."""
    return {
        "symlog": np.array([math.copysign(math.log1p(abs(item)), item) for item in x]),
        "symexp": np.array([math.copysign(math.expm1(abs(item)), item) for item in x]),
    }


def _judge(function: Subject, x: Array) -> Iterator[Outcome]:
    answer = function(x)
    for name, expected in code(x).items():
        yours = answer.field(name).array(x.shape)
        yield Outcome(lhs=yours, relation="==", rhs=expected, tol=0, rtol=_RTOL).about(name)


@contract.clause(
    x=st.lists(st.integers(-80, 80), min_size=1, max_size=3).map(lambda x: np.array(x) / 4),
    pinned=[{"x": np.array([0.0, 0.5, -0.5, 3.0, -7.0, 20.0, -20.0])}],
    effort=0.5,
)
def follows_the_formulas(function: Subject, x: Array) -> Iterator[Outcome]:
    """Both are odd, pass through zero and use the natural logarithm."""
    return _judge(function, x)


@contract.clause(pinned=[{"x": np.array([1e-3, -1e-4, 1e-6, -1e-8])}])
def keeps_small_values(function: Subject, x: Array) -> Iterator[Outcome]:
    """Near zero both are the identity, to five digits."""
    return _judge(function, x)


@contract.mistake("drops the sign")
def _even(x: Array) -> Iterator[dict[str, Array]]:
    """Transform |x|, and multiply by sign(x)."""
    right, even = code(x), code(np.abs(x))
    yield even
    for name in right:
        yield right | {name: even[name]}


@contract.mistake("takes the logarithm to base 10 or 2")
def _other_base(x: Array) -> Iterator[dict[str, Array]]:
    """Both functions use base e."""
    for base in (10, 2):
        squashed = {"symlog": code(x)["symlog"] / math.log(base)}
        yield code(x) | squashed
        yield code(x * math.log(base)) | squashed


@contract.mistake("leaves the − 1 out of symexp")
def _no_offset(x: Array) -> dict[str, Array]:
    """Without it symexp does not undo symlog."""
    return code(x) | {"symexp": np.sign(x) * np.exp(np.abs(x))}


@contract.mistake("puts the − 1 of symexp outside the sign")
def _offset_outside(x: Array) -> dict[str, Array]:
    """It is sign(x) (exp |x| − 1), with the bracket."""
    return code(x) | {"symexp": np.sign(x) * np.exp(np.abs(x)) - 1}


@contract.mistake("swaps symlog and symexp")
def _swapped(x: Array) -> dict[str, Array]:
    """symlog is the one that shrinks."""
    return dict(zip(("symexp", "symlog"), code(x).values(), strict=True))


@contract.mistake("adds 1 to a small number in float32")
def _rounded(x: Array) -> Iterator[dict[str, Array]]:
    """Values below 1e-7 then vanish. Use log1p and expm1."""
    size = np.abs(x).astype(np.float32)
    plain = {"symlog": np.sign(x) * np.log(1 + size)}
    plain["symexp"] = np.sign(x) * (np.exp(size.astype(np.float64)).astype(np.float32) - 1)
    yield plain
    for name in plain:
        yield code(x) | {name: plain[name]}
