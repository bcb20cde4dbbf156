"""From total correlation to reward error

Lemma A.2 is meant to turn a small total correlation into a small reward error. The paper never
defines its information loss ε_I. These claims read it as H(F | Z).

Notation:
    F, Z                      a state's true factors, and its code
    r, r̃ = E[r | Z]           the reward of one action, and its best prediction from the code
    δ = max |r − r̃|           the largest reward error
    RMMSE = √(E[(r − r̃)²])    the root mean square reward error
    MMSE = E‖F − E[F | Z]‖²   the error of the best estimate of the factors
    H, H(F | Z)               entropy, and the information that the code loses
    TC                        the total correlation of the code's units
    p                         the smallest chance of a state
    d, L_r                  the diameter of the factors, and the reward's Lipschitz constant in them
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.latents import Coding, entropy, total_correlation
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Grade, Status, claim

TWO_BITS = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])


def hidden_coin(chance: float = 0.5, *, stake: float = 1.0) -> Coding:
    """F is 2 with this chance and otherwise 0. The reward is `stake` · F; the code is constant."""
    return Coding([1 - chance, chance], factors=[0, 2], codes=[0, 0], rewards=[0, 2 * stake])


def forgets_a_rare_pair(n: int) -> Coding:
    """The n-th of a series of encoders of one process, each losing less than the one before.

    State k has chance 2⁻ᵏ and the factor F = (k mod 2) + 1/k, and pays F. The code has one unit,
    so TC = 0. It tells all states apart but n and n + 1, whose rewards differ by about 1.
    """
    k = np.arange(1, 41)
    masses, factors = 0.5 ** np.minimum(k, 39), k % 2 + 1 / k
    return Coding(masses, factors, codes=np.where(k == n + 1, n, k), rewards=factors)


@claim("audit.definition-2.2", source="Definition 2.2", status=Status.AS_PRINTED)
def tc_by_entropies(codes: Array, masses: Array) -> Outcome:
    """Total correlation is the entropy that the units have apart and lack together.

        TC(Z) = KL(p(Z) ‖ Π p(Z_i)) = Σ H(Z_i) − H(Z)

    So relabelling one unit's values changes nothing, and a constant or one-unit code has TC = 0.
    """
    return Outcome(
        lhs=total_correlation(codes, masses),
        relation="==",
        rhs=sum(entropy(unit, masses) for unit in codes.T) - entropy(codes, masses),
    )


@tc_by_entropies.example
def one_hot_coin() -> Outcome:
    """A single fair coin, coded one-hot as Dreamer's latents are, has TC = ln 2."""
    return tc_by_entropies(np.eye(2), np.full(2, 0.5))


@claim(
    "audit.tc-non-negative",
    source="Definition 2.2",
    status=Status.AS_PRINTED,
    uses=("audit.definition-2.2",),
)
def tc_is_not_negative(codes: Array, masses: Array) -> Outcome:
    """Total correlation is never negative, and is zero for independent units.

        H(Z) ≤ Σ H(Z_i)

    An estimate below zero therefore shows a fault or noise in the estimator.
    """
    return Outcome(lhs=entropy(codes, masses), rhs=sum(entropy(unit, masses) for unit in codes.T))


@tc_is_not_negative.tight
def independent_bits() -> Outcome:
    """Two independent bits. Both sides are 2 ln 2."""
    return tc_is_not_negative(TWO_BITS, np.full(4, 0.25))


@claim("audit.assumption-a.1", source="Assumption A.1", status=Status.PREMISE)
def factors_are_independent(factors: Array, masses: Array) -> Outcome:
    """The true factors are independent.

        p(F) = Π p(F_i),    that is, TC(F) = 0

    Part 2, a Lipschitz reward, holds on any finite set. Part 3, that the "necessary conditions"
    for identifiability are met, names none and cannot be checked.
    """
    return Outcome(lhs=total_correlation(factors, masses), relation="==", rhs=0)


@factors_are_independent.example
def two_coins() -> Outcome:
    """Two fair coins."""
    return factors_are_independent(TWO_BITS, np.full(4, 0.25))


@factors_are_independent.counterexample
def key_and_door() -> Outcome:
    """A door that is open only if the key has been found."""
    return factors_are_independent(TWO_BITS[[0, 2, 3]], np.full(3, 1 / 3))


@claim(
    "audit.eq-6-printed",
    source="Eq. 6",
    status=Status.REFUTED,
    repair="audit.eq-6",
    grade=Grade.MISSING_HYPOTHESIS,
)
def sup_error_by_range(coding: Coding, *, c_sup: float) -> Outcome:
    """On a bounded domain, the largest error is within a constant of the RMS error.

        δ ≤ C_sup · RMMSE,    with C_sup set by the range

    A rare state adds little to the RMS error and all of its error to the maximum. No state may be
    rarer than some p, and the constant depends on that.
    """
    return Outcome(lhs=coding.reward_error, rhs=c_sup * coding.rms_error)


@sup_error_by_range.counterexample
def rare_reward() -> Outcome:
    """One process has states of chance 2⁻ᵏ. Merging the 20th and 21st makes δ over 1000 times
    RMMSE, and rarer pairs defeat any C_sup, here 100.
    """
    return sup_error_by_range(forgets_a_rare_pair(20), c_sup=100)


@claim("audit.eq-6", source="Eq. 6", status=Status.REPAIRED)
def sup_error_by_mass(coding: Coding) -> Outcome:
    """The constant between the two errors is set by the rarest state.

        δ ≤ √((1 − p)/p) · RMMSE

    It needs r̃ to be the conditional mean, so that the errors average to zero.
    """
    p = coding.masses.min()
    return Outcome(lhs=coding.reward_error, rhs=np.sqrt((1 - p) / p) * coding.rms_error)


@sup_error_by_mass.tight
def one_in_a_hundred() -> Outcome:
    """A reward of chance 0.01 that the code misses."""
    return sup_error_by_mass(hidden_coin(0.01))


@sup_error_by_mass.proof("only that its tight instance is tight")
def tight_for_every_chance() -> Outcome:
    """An indicator of chance p has δ = 1 − p and RMMSE² = p(1 − p)."""
    import sympy

    p = sympy.Symbol("p", positive=True)
    mean_square = p * (1 - p) ** 2 + (1 - p) * p**2
    return identities({"δ² = (1 − p)/p · RMMSE²": ((1 - p) ** 2, (1 - p) / p * mean_square)})


@claim("audit.reward-variance", source="Lemma A.2, step 2", status=Status.AS_PRINTED)
def rms_error_by_mmse(coding: Coding) -> Outcome:
    """A Lipschitz reward is predicted as well as the factors are.

        RMMSE² ≤ L_r² · MMSE

    Given Z, a variance is half the mean squared distance between two independent draws.
    """
    return Outcome(lhs=coding.rms_error**2, rhs=coding.lipschitz**2 * coding.mmse)


@rms_error_by_mmse.tight
def linear_reward() -> Outcome:
    """r = 3F. Both sides are 9."""
    return rms_error_by_mmse(hidden_coin(stake=3))


@claim("audit.eq-7-printed", source="Eq. 7", status=Status.PREMISE)
def mmse_by_tc(coding: Coding, *, c_align: float, information_loss: float) -> Outcome:
    """Total correlation and an information loss bound the error in the factors.

        MMSE ≤ C_Align (TC + ε_I)

    The paper assumes this. Where it holds, it is ε_I that does the work: see audit.eq-7.
    """
    return Outcome(lhs=coding.mmse, rhs=c_align * (coding.tc + information_loss))


@mmse_by_tc.example
def loss_counted() -> Outcome:
    """A hidden coin, with ε_I = ln 2 for the bit that is lost."""
    return mmse_by_tc(hidden_coin(), c_align=2, information_loss=np.log(2))


@mmse_by_tc.counterexample
def loss_ignored() -> Outcome:
    """The same coin with ε_I = 0, as Eq. 3 takes it. TC = 0, so no constant will do."""
    return mmse_by_tc(hidden_coin(), c_align=1e9, information_loss=0)


@claim("audit.eq-7", source="Eq. 7", status=Status.REPAIRED)
def mmse_by_information(coding: Coding) -> Outcome:
    """The information lost bounds the error in the factors, with no help from TC.

        MMSE ≤ d² H(F | Z) / (4 ln 2)

    Given Z, two independent draws of F differ with chance at most H/(2 ln 2), and by at most d.
    """
    return Outcome(
        lhs=coding.mmse, rhs=coding.diameter**2 * coding.information_loss / (4 * np.log(2))
    )


@mmse_by_information.tight
def one_bit_lost() -> Outcome:
    """A hidden fair coin. Both sides are 1."""
    return mmse_by_information(hidden_coin())


@claim(
    "audit.lemma-a.2-printed",
    source="Lemma A.2",
    status=Status.REFUTED,
    repair="audit.lemma-a.2",
    grade=Grade.MISSING_HYPOTHESIS,
    uses=(
        "audit.assumption-a.1",
        "audit.eq-6-printed",
        "audit.reward-variance",
        "audit.eq-7-printed",
    ),
)
def reward_error_by_tc(coding: Coding, *, a_tc: float) -> Outcome:
    """Total correlation controls the reward error.

        δ ≤ A_TC √(TC + ε_I),    with one A_TC for all encoders

    A_TC may depend on the process in any way. The check grants Eq. 7, which the proof assumes.

    It rests on Eq. 6, so it needs a bound on how rare a state can be. Given one it is true, but
    ε_I does all the work: an injective encoder has δ = 0 whatever its TC.
    """
    return Outcome(
        hypotheses={
            "the factors are independent": factors_are_independent(
                coding.factors, coding.masses
            ).holds,
            "Eq. 7, with C_Align = d² / (4 ln 2)": mmse_by_information(coding).holds,
        },
        lhs=coding.reward_error,
        rhs=a_tc * np.sqrt(max(0.0, coding.tc) + coding.information_loss),
    )


@reward_error_by_tc.counterexample
def little_information_large_error() -> Outcome:
    """One process has states of chance 2⁻ᵏ. Merging two rare ones keeps δ near ⅔ and TC at 0,
    while ε_I falls to 0. That defeats any A_TC, here 100.
    """
    return reward_error_by_tc(forgets_a_rare_pair(20), a_tc=100)


@claim(
    "audit.lemma-a.2",
    source="Lemma A.2",
    status=Status.REPAIRED,
    uses=("audit.eq-6", "audit.reward-variance", "audit.eq-7"),
)
def reward_error_by_information(coding: Coding) -> Outcome:
    """On finitely many states, the information lost controls the reward error.

        δ ≤ √((1 − p)/p) · L_r · d · √(H(F | Z) / (4 ln 2))

    This chains audit.eq-6, audit.reward-variance and audit.eq-7. TC does not appear.
    """
    p, spread = coding.masses.min(), coding.lipschitz * coding.diameter
    return Outcome(
        lhs=coding.reward_error,
        rhs=np.sqrt((1 - p) / p) * spread * np.sqrt(coding.information_loss / (4 * np.log(2))),
        trivial_rhs=np.ptp(coding.rewards),
    )


@reward_error_by_information.tight
def fair_coin() -> Outcome:
    """A hidden fair coin with r = 3F. Both sides are 3."""
    return reward_error_by_information(hidden_coin(stake=3))
