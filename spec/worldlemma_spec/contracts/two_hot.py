"""Two-hot coding

A number x between neighbouring bins is coded as weights on those two whose mean is x (Hafner et
al., "Mastering Diverse Domains through World Models").

    w_k = (b_{k+1} − x) / (b_{k+1} − b_k),    w_{k+1} = 1 − w_k,    for b_k ≤ x ≤ b_{k+1}

Beyond the first or last bin, all the weight goes to it. The values arrive in the bins' own units,
so apply no symlog. A function that can only space its bins evenly leaves out `uneven_bins`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.subject import Subject

contract = Contract("two_hot", "encode(values (B,), bins (K,)) -> (B, K) weights")

_TOL = 1e-4  # float32 places a value among 255 bins to 2e-5 of a bin
_DREAMER_BINS = np.linspace(-20, 20, 255)


def encode(values: Array, bins: Array) -> Array:
    """The reference: bin k's weight is the piecewise linear function that is 1 at b_k alone."""
    return np.stack([np.interp(values, bins, peak) for peak in np.eye(len(bins))], axis=1)


def _judge(function: Subject, values: Array, bins: Array) -> Outcome:
    expected = encode(values, bins)
    yours = function(values, bins).array(expected.shape)
    return Outcome(lhs=yours, relation="==", rhs=expected, tol=_TOL).about("the weight")


def _cases(values: st.SearchStrategy[float], *examples: float) -> dict[str, Any]:
    five = np.linspace(-4, 4, 5)
    return {
        "values": st.lists(values, min_size=1, max_size=3).map(lambda x: np.array(x, np.float64)),
        "bins": st.sampled_from([3, 5, 9]).map(lambda count: np.linspace(-4, 4, count)),
        "pinned": [
            {"values": np.array(examples), "bins": five},
            {"values": 5 * np.array(examples), "bins": _DREAMER_BINS},
        ],
        "effort": 0.5,
    }


@contract.clause(**_cases(st.integers(-16, 15).map(lambda k: (k + 0.5) / 4), 0.3, -2.9, 1.7, 3.9))
def between_bins(function: Subject, **case: Array) -> Outcome:
    """The two neighbouring bins share the weight, and the nearer gets more."""
    return _judge(function, **case)


@contract.clause(**_cases(st.sampled_from([0.0, 4.0, -4.0]), 0.0, 4.0, -4.0))
def on_a_bin(function: Subject, **case: Array) -> Outcome:
    """A value that lies on a bin, as a reward of zero does, gives it all the weight."""
    return _judge(function, **case)


@contract.clause(**_cases(st.sampled_from([5.0, -5.0, 4.25, -100.0]), 4.7, -4.3, 50.0))
def beyond_the_ends(function: Subject, **case: Array) -> Outcome:
    """A value out of range gives all the weight to the nearer end."""
    return _judge(function, **case)


@contract.clause(
    pinned=[
        {"values": np.array([0.3, -2.5, 6.0]), "bins": np.array([-7.0, -1.0, 0.0, 1.0, 7.0])},
        {
            "values": np.array([0.05, -3.0, 1e4]),
            "bins": np.sign(_DREAMER_BINS) * np.expm1(np.abs(_DREAMER_BINS)),
        },
    ]
)
def uneven_bins(function: Subject, **case: Array) -> Outcome:
    """Bins may be spaced in any way, as the exponential ones of later DreamerV3 are."""
    return _judge(function, **case)


def _neighbours(values: Array, bins: Array) -> tuple[Array, Array, Array]:
    """One-hot rows for the bins below and above, and the share due above, not clipped."""
    below = (np.searchsorted(bins, values, side="right") - 1).clip(0, len(bins) - 2)
    share = (values - bins[below]) / (bins[below + 1] - bins[below])
    return np.eye(len(bins))[below], np.eye(len(bins))[below + 1], share[:, None]


@contract.mistake("gives the larger weight to the further bin")
def _swapped(values: Array, bins: Array) -> Array:
    """Each bin's weight is the distance to the other one."""
    below, above, share = _neighbours(values.clip(bins[0], bins[-1]), bins)
    return share * below + (1 - share) * above


@contract.mistake("rounds to one bin")
def _one_hot(values: Array, bins: Array) -> Any:
    """That loses all detail finer than a bin. Share the weight between both neighbours."""
    below, above, share = _neighbours(values, bins)
    yield np.where(share < 0.5, below, above)
    yield np.where(share < 1, below, above)


@contract.mistake("loses the weight of a value that lies on a bin")
def _floor_and_ceiling(values: Array, bins: Array) -> Array:
    """There floor and ceiling are one bin, and both distances are 0. Use floor and floor + 1."""
    weights = encode(values, bins)
    return weights * (weights < 1 - 1e-9)


@contract.mistake("does not clip values to the range of the bins")
def _extrapolates(values: Array, bins: Array) -> Any:
    """Weights then leave [0, 1], or vanish. Clip the value first."""
    below, above, share = _neighbours(values, bins)
    yield (1 - share) * below + share * above
    yield (1 - np.abs(values[:, None] - bins) / (bins[1] - bins[0])).clip(min=0)


@contract.mistake("spaces K bins by a K-th of the range")
def _fence_posts(values: Array, bins: Array) -> Array:
    """K bins have K − 1 gaps."""
    return encode(values, np.linspace(bins[0], bins[-1], len(bins), endpoint=False))


@contract.mistake("assumes evenly spaced bins")
def _even(values: Array, bins: Array) -> Array:
    """Find the neighbours by searching the bins, or leave out the clause `uneven_bins`."""
    return encode(values, np.linspace(bins[0], bins[-1], len(bins)))


@contract.mistake("applies symlog to the values")
def _squashed(values: Array, bins: Array) -> Array:
    """They are in the bins' units already. If your function squashes, pass it symexp(values)."""
    return encode(np.sign(values) * np.log1p(np.abs(values)), bins)
