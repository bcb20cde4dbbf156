"""Calibrating the bound

The protocol turns each checkpoint's return into a gap, scales the three channels to [0, 1] and
adds them into a right-hand side, and then picks the β for which gap ≤ β · RHS. A checkpoint's
score is the least β that covers it. The paper's ε in denominators is left out: it only turns an
infinite β into gap/ε.

Notation:
    J, N             a checkpoint's return, and the number of checkpoints in the window
    gap              the regret, scaled to run from 0 to 1
    RHS              the sum of the three scaled channels
    p₅, p₉₅          a channel's 5th and 95th percentiles
    β*, β_q, β_fit   the factor that covers all checkpoints, or a share q, and the fitted slope
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim

GAPS, RHS = np.array([1.0, 0.6, 0.3, 0.0]), np.array([2.0, 3.0, 1.0, 0.5])
"""Four checkpoints, whose scores are 0.5, 0.2, 0.3 and 0."""


def normalised_gaps(returns: Array) -> Array:
    """Eq. 1."""
    return np.asarray((returns.max() - returns) / (np.ptp(returns) or 1))


def scaled(values: Array) -> Array:
    """One channel, clipped to its 5th and 95th percentiles and mapped to [0, 1]; 0 if flat."""
    low, high = np.percentile(values, [5, 95])
    return np.asarray((np.clip(values, low, high) - low) / ((high - low) or 1))


def scores(gaps: Array, rhs: Array) -> Array:
    """gap/RHS; 0 where there is no gap to cover, and ∞ where only the RHS is 0."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.divide(gaps, rhs, out=np.zeros_like(gaps), where=gaps > 0))


def smallest_covering(gaps: Array, rhs: Array, share: float = 1.0) -> float:
    """The least β that covers this share of the checkpoints, by trying every score."""
    needed = scores(gaps, rhs)
    return float(min(beta for beta in needed if np.mean(needed <= beta) >= share - 1e-12))


def protocol_beta(returns: Array, channels: Array) -> float:
    """β* by the whole printed protocol, for returns (N,) and channels (3, N)."""
    rhs = np.sum([scaled(channel) for channel in channels], axis=0)
    return smallest_covering(normalised_gaps(returns), rhs)


@claim("audit.eq-1", source="Eq. 1", status=Status.AS_PRINTED, against=Against.SHIPPED)
def gap_is_normalised_regret(returns: Array, gaps: Array) -> Outcome:
    """The gap runs from 0 at the best checkpoint to 1 at the worst.

        gap = (J_max − J) / (J_max − J_min)

    The worst has gap 1 however well the run went. A held-out checkpoint can fall outside [0, 1].
    """
    return Outcome(
        hypotheses={"the returns are not all equal": np.ptp(returns) > 0},
        lhs=gaps,
        relation="==",
        rhs=normalised_gaps(returns),
    )


@gap_is_normalised_regret.example
def three_returns() -> Outcome:
    """Returns of 1, 6 and 5."""
    return gap_is_normalised_regret(np.array([1.0, 6.0, 5.0]), np.array([1.0, 0.0, 0.2]))


@claim(
    "audit.scaling", source="Section 2.3, A.6.2", status=Status.AS_PRINTED, against=Against.SHIPPED
)
def channel_is_scaled(values: Array, result: Array) -> Outcome:
    """Each channel is clipped to its 5th and 95th percentiles and scaled to [0, 1].

        scaled = (clip(x, p₅, p₉₅) − p₅) / (p₉₅ − p₅)

    The paper leaves two things open. Here percentiles are interpolated linearly, and a flat
    channel scales to 0.
    """
    return Outcome(lhs=result, relation="==", rhs=scaled(values))


@channel_is_scaled.example
def three_values() -> Outcome:
    """0, 1 and 2 have percentiles 0.1 and 1.9."""
    return channel_is_scaled(np.arange(3.0), np.array([0.0, 0.5, 1.0]))


@claim(
    "audit.scaled-bound",
    source="Section 2.3, A.6.2",
    status=Status.PREMISE,
    uses=("audit.scaling", "audit.fixed-beta"),
)
def scaling_keeps_the_bound(returns: Array, channels: Array, *, beta: float) -> Outcome:
    """After the scaling, some finite β still covers every checkpoint.

        β* < ∞

    The protocol needs this, and Theorem 2.5 does not give it. A checkpoint that is lowest in all
    three channels gets RHS = 0, which is common when the proxies rise with training. The paper's
    guard then makes β* finite, but no β covers that checkpoint.
    """
    return Outcome(
        hypotheses={"the proxies are positive": np.all(channels > 0)},
        lhs=protocol_beta(returns, channels),
        rhs=beta,
    )


@scaling_keeps_the_bound.example
def proxies_fall() -> Outcome:
    """The return rises as the proxies fall, so the checkpoint with RHS 0 has no gap."""
    rising = np.array([1.0, 2.0])
    return scaling_keeps_the_bound(rising, np.tile(rising[::-1], (3, 1)), beta=1)


@scaling_keeps_the_bound.counterexample
def everything_rises() -> Outcome:
    """Return and proxies all rise. The first checkpoint has gap 1 and RHS 0."""
    rising = np.array([1.0, 2.0])
    return scaling_keeps_the_bound(rising, np.tile(rising, (3, 1)), beta=1e9)


@claim(
    "audit.beta-star",
    source="Section 2.3, Table 2",
    status=Status.AS_PRINTED,
    against=Against.SHIPPED,
)
def beta_star(gaps: Array, rhs: Array, beta: float) -> Outcome:
    """β* is the least β that covers every checkpoint in the window.

        β* = max (gap / RHS),    which is finite if the RHS is positive wherever the gap is

    It covers the window by construction, for any positive RHS. A constant RHS does as well, so
    coverage of the window is no evidence for the proxies.
    """
    return Outcome(lhs=beta, relation="==", rhs=smallest_covering(gaps, rhs), rtol=1e-6)


@beta_star.example
def largest_score() -> Outcome:
    """Scores of 0.5, 0.2, 0.3 and 0."""
    return beta_star(GAPS, RHS, 0.5)


@claim("audit.beta-quantile", source="Table 2", status=Status.AS_PRINTED, against=Against.SHIPPED)
def beta_quantile(gaps: Array, rhs: Array, share: float, beta: float) -> Outcome:
    """β_q is the least β that covers a share q of the window.

        β_q = the ⌈qN⌉-th smallest score

    An interpolated percentile is a different number: it covers too few, or is not the least.
    """
    return Outcome(
        hypotheses={"0 < q ≤ 1": 0 < share <= 1},
        lhs=beta,
        relation="==",
        rhs=smallest_covering(gaps, rhs, min(share, 1)),
        rtol=1e-6,
    )


@beta_quantile.example
def median_score() -> Outcome:
    """Half of the scores 0.5, 0.2, 0.3 and 0 are covered at 0.2."""
    return beta_quantile(GAPS, RHS, 0.5, 0.2)


@claim("audit.beta-fit", source="Table 2", status=Status.AS_PRINTED, against=Against.SHIPPED)
def beta_fit(gaps: Array, rhs: Array, beta: float) -> Outcome:
    """β_fit is the least-squares slope through the origin.

        β_fit = Σ gap · RHS / Σ RHS²

    It describes the trend, and covers nothing in particular.
    """
    return Outcome(
        hypotheses={"some RHS is positive": rhs.any()},
        lhs=beta,
        relation="==",
        rhs=np.linalg.lstsq(rhs[:, None], gaps)[0][0],
        rtol=1e-6,
    )


@beta_fit.proof("for three checkpoints")
def normal_equation() -> Outcome:
    """For three checkpoints: the squared error is stationary at the formula."""
    import sympy

    gaps, rhs = (sympy.Matrix(sympy.symbols(f"{name}:3", positive=True)) for name in "gr")
    beta = sympy.Symbol("beta")
    slope = (gaps - beta * rhs).dot(gaps - beta * rhs).diff(beta)
    return identities({"stationary": (slope.subs(beta, gaps.dot(rhs) / rhs.dot(rhs)), 0)})


@claim(
    "audit.reported-beta",
    source="Table 2",
    status=Status.REFUTED,
    repair="audit.beta-floor",
    grade=Grade.SLIP,
    uses=("audit.eq-1", "audit.scaling", "audit.beta-star"),
)
def reported_beta_is_possible(returns: Array, channels: Array) -> Outcome:
    """The printed protocol can give the β* of 0.11 that is reported on Crafter.

        β* ≤ 0.11,    for some run

    On Crafter, Eq. 1 and the calibration use the same ten checkpoints. Pong's 0.0108 is out of
    reach too, unless its worst checkpoint came after the window, which the paper does not say.

    The worst checkpoint has gap 1 and the scaled RHS is at most 3, so β* ≥ 1/3. The table must
    come from another scaling than the one described.
    """
    return Outcome(lhs=protocol_beta(returns, channels), rhs=0.11)


def _most_favourable_run() -> tuple[Array, Array]:
    returns = np.array([0.0, 1.0])
    return returns, np.tile(1 - returns, (3, 1))


@reported_beta_is_possible.counterexample
def best_case() -> Outcome:
    """The most favourable run there is: the worst checkpoint is highest in every channel."""
    return reported_beta_is_possible(*_most_favourable_run())


@claim(
    "audit.beta-floor",
    source="Eq. 1, A.6.2",
    status=Status.REPAIRED,
    uses=("audit.eq-1", "audit.scaling", "audit.beta-star"),
    against=Against.SHIPPED,
)
def beta_floor(returns: Array, beta: float) -> Outcome:
    """Under the printed protocol β* is at least a third.

        1/3 ≤ β*,    when the gaps are normalised on the window

    Each of the three channels is at most 1, and some gap is 1.
    """
    return Outcome(
        hypotheses={"the returns are not all equal": np.ptp(returns) > 0}, lhs=1 / 3, rhs=beta
    )


@beta_floor.tight
def worst_is_highest() -> Outcome:
    """The worst checkpoint is highest in every channel."""
    returns, channels = _most_favourable_run()
    return beta_floor(returns, protocol_beta(returns, channels))


@claim(
    "audit.figure-8",
    source="Table 4, Figure 8",
    status=Status.REFUTED,
    repair="audit.beta-units",
    grade=Grade.SLIP,
)
def same_lines_on_other_axes(natural: Array, percent: Array) -> Outcome:
    """The slopes in Figure 8 are those of Table 4, on percent axes.

        percent slope / natural slope is one factor, here within 5% for rounding

    The three factors are 14.0, 9.0 and 9.1, so one of the two numbers for β₅₀ is misprinted.
    """
    factors = percent / natural
    return Outcome(lhs=factors, relation="==", rhs=np.median(factors), rtol=0.05)


@same_lines_on_other_axes.counterexample
def pong_slopes() -> Outcome:
    """β₅₀, β₉₀ and β* as the caption gives them."""
    natural, percent = np.array([0.0047, 0.0103, 0.0108]), np.array([0.0660, 0.0928, 0.0981])
    return same_lines_on_other_axes(natural, percent)


@claim(
    "audit.beta-units", source="Figures 5 and 8", status=Status.REPAIRED, against=Against.SHIPPED
)
def beta_has_units(
    gaps: Array,
    rhs: Array,
    *,
    gap_unit: float,
    rhs_unit: float,
    beta: Callable[[Array, Array], float] = smallest_covering,
) -> Outcome:
    """Rescaling the axes multiplies every β by one factor.

        β(a · gap, b · RHS) = (a/b) β(gap, RHS)

    So one β cannot serve both scaled and raw data, as it does in Figure 5.
    """
    return Outcome(
        hypotheses={"the units are positive": gap_unit > 0 and rhs_unit > 0},
        lhs=beta(gap_unit * gaps, rhs_unit * rhs),
        relation="==",
        rhs=gap_unit / rhs_unit * beta(gaps, rhs),
        rtol=1e-6,
    )


@beta_has_units.example
def percent_axes() -> Outcome:
    """Dividing an RHS of at most 3 by its maximum triples β*."""
    return beta_has_units(GAPS, RHS, gap_unit=1, rhs_unit=1 / 3)
