"""The contraction

T shrinks every disagreement about distances by the factor c_T. By Banach's theorem the metric
therefore exists and is unique, iteration finds it, and one more step of T tells how far any
guess is from it. Below, x and y are guesses of shape (S, S), and `tx` is T x.

Notation:
    T, d         the bisimulation operator, and its fixed point
    x, y         guesses at the distances between all pairs of states
    r_sa, P_sa   the laws of the reward and of the next state
    W_p(x)       the Wasserstein distance of order p, with x as the distance between points
    c_R, c_T     the weights on rewards and on transitions
    ‖x‖∞         the largest entry's size
    ζ            the encoder
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.csr.instances import C_R, C_T, absorbing
from worldlemma_spec.csr.reference import (
    EXACT,
    law_gaps,
    reference_metric,
    reference_operator,
    reward_gaps,
)
from worldlemma_spec.mdp import FiniteMDP, deterministic_mdp
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.statement import Against, Grade, Status, claim
from worldlemma_spec.transport import euclidean_distances


@claim(
    "csr.eq-31-printed",
    source="Eq. 30, 31, 47",
    status=Status.REFUTED,
    repair="csr.eq-28",
    grade=Grade.SLIP,
)
def separate_maxima_printed(mdp: FiniteMDP, x: Array, *, c_r: float, c_t: float) -> Outcome:
    """Each term of T may be maximised over actions on its own.

        c_R max_a W₁(r_sa, r_ta) + c_T max_a W₁(x)(P_sa, P_ta) = (T x)(s, t)

    A sum of maxima exceeds the maximum of the sum when different actions attain them. The
    proofs of Theorem 1 and Lemma 3 go through with a single maximum kept outside.
    """
    return Outcome(
        lhs=c_r * reward_gaps(mdp).max(axis=-1) + c_t * law_gaps(mdp.transitions, x).max(axis=-1),
        relation="==",
        rhs=reference_operator(mdp, x, c_r=c_r, c_t=c_t),
    )


@separate_maxima_printed.counterexample
def each_action_shows_one_difference() -> Outcome:
    """Action 0 differs only in its reward, and action 1 only in where it leads."""
    mdp = deterministic_mdp([[0, 0], [0, 1]], [[0, 0], [1, 0]], 0.5)
    d = reference_metric(mdp, c_r=0.25, c_t=0.5)
    return separate_maxima_printed(mdp, d, c_r=0.25, c_t=0.5)


@claim("csr.eq-28", source="Eq. 28", status=Status.REPAIRED, against=Against.SHIPPED)
def one_step(
    mdp: FiniteMDP, x: Array, tx: Array, *, c_r: float, c_t: float, p: float = 1
) -> Outcome:
    """One step of T takes a single maximum, over the sum of both terms.

        (T x)(s, t) = max_a [ c_R W_p(|·|)(r_sa, r_ta) + c_T W_p(x)(P_sa, P_ta) ]

    Both states take the same action. As in csr.definition-2, rewards have their own distance.
    """
    return Outcome(
        hypotheses={"p >= 1": p >= 1},
        lhs=tx,
        relation="==",
        rhs=reference_operator(mdp, x, c_r=c_r, c_t=c_t, p=p),
        tol=EXACT,
    )


@one_step.example
def absorbing_states_keep_their_distance() -> Outcome:
    """Absorbing states that pay 0 and 1, guessed to be 2 apart: T x = c_R + 2 c_T."""
    apart = 1 - np.eye(2)
    return one_step(absorbing(0, 1), 2 * apart, (C_R + 2 * C_T) * apart, c_r=C_R, c_t=C_T)


@claim(
    "csr.remark-1",
    source="Remark 1",
    status=Status.REPAIRED,
    uses=("csr.eq-28",),
    against=Against.SHIPPED,
)
def contraction(x: Array, y: Array, tx: Array, ty: Array, *, c_t: float, p: float = 1) -> Outcome:
    """T is a contraction with modulus c_T, for every p ≥ 1.

        ‖T x − T y‖∞ ≤ c_T ‖x − y‖∞

    The reward terms cancel. With e = ‖x − y‖∞, take the coupling that is optimal for y: by
    Minkowski's inequality W_p(x) ≤ W_p(y + e) ≤ W_p(y) + e. A maximum over actions moves by no
    more than its terms do.

    The paper has the modulus c_R + c_T, and only for p = 1 or deterministic dynamics. That is
    true, but at γ = 0.99 it forces c_R < 0.01 for no reason.
    """
    return Outcome(
        hypotheses={"p >= 1": p >= 1, "x, y >= 0": min(x.min(), y.min()) >= 0},
        lhs=np.abs(tx - ty),
        rhs=c_t * np.abs(x - y).max(),
        tol=EXACT,
    )


@contraction.tight
def absorbing_states_contract_slowest() -> Outcome:
    """Between absorbing states, T x = c_R |r − r′| + c_T x, whatever p."""
    x, y = 3 * (1 - np.eye(2)), 1 - np.eye(2)
    tx, ty = (reference_operator(absorbing(0, 1), z, c_r=C_R, c_t=C_T, p=2) for z in (x, y))
    return contraction(x, y, tx, ty, c_t=C_T, p=2)


@claim(
    "csr.assumption-3",
    source="Assumption 3, Remark 1",
    status=Status.REPAIRED,
    uses=("csr.remark-1",),
    against=Against.SHIPPED,
)
def unique_metric(
    mdp: FiniteMDP, d: Array, *, c_r: float, c_t: float, p: float = 1, error: float = EXACT
) -> Outcome:
    """The metric exists and is unique: on a finite MDP this is a theorem, not an assumption.

        d = lim Tⁿ x    from any start x

    So any two correct solvers agree, and a computed d must equal the reference's.
    """
    valid = c_r >= 0 and 0 <= c_t < 1 and p >= 1
    return Outcome(
        hypotheses={"c_r >= 0, 0 <= c_t < 1, p >= 1": valid},
        lhs=d,
        relation="==",
        rhs=reference_metric(mdp, c_r=c_r, c_t=c_t, p=p) if valid else np.nan,
        tol=error + EXACT,
    )


@unique_metric.example
def closed_form_for_absorbing_states() -> Outcome:
    """Absorbing states that pay 0 and 1 are c_R / (1 − c_T) apart."""
    return unique_metric(absorbing(0, 1), C_R / (1 - C_T) * (1 - np.eye(2)), c_r=C_R, c_t=C_T)


@claim(
    "csr.remark-1-certificate",
    source="Remark 1",
    status=Status.REPAIRED,
    uses=("csr.remark-1",),
    against=Against.SHIPPED,
)
def error_certificate(
    x: Array, tx: Array, d: Array, *, c_t: float, error: float = EXACT
) -> Outcome:
    """One step of T bounds the error of any guess.

        ‖x − d‖∞ ≤ ‖T x − x‖∞ / (1 − c_T)

    It follows from ‖x − d‖ ≤ ‖x − T x‖ + ‖T x − T d‖. A solver must stop on the right side,
    not on the step alone, which at c_T = 0.99 is a hundred times smaller. An encoder whose
    distances x are regressed on T x is held near d by the same bound.
    """
    return Outcome(
        hypotheses={"0 <= c_t < 1": 0 <= c_t < 1},
        lhs=np.abs(x - d),
        rhs=np.abs(tx - x).max() / (1 - c_t),
        tol=error,
    )


@error_certificate.tight
def first_step_from_zero() -> Outcome:
    """Absorbing states that pay 0 and 1: the step from x = 0 is c_R, the error c_R / (1 − c_T)."""
    mdp, x = absorbing(0, 1), np.zeros((2, 2))
    tx = reference_operator(mdp, x, c_r=C_R, c_t=C_T)
    return error_certificate(x, tx, reference_metric(mdp, c_r=C_R, c_t=C_T), c_t=C_T)


@claim(
    "csr.eq-10-printed",
    source="Eq. 10, Algorithm 1",
    status=Status.REFUTED,
    repair="csr.remark-1-certificate",
    grade=Grade.FALSE_RESULT,
)
def losses_learn_the_metric_printed(
    mdp: FiniteMDP, codes: Array, *, c_r: float, c_t: float
) -> Outcome:
    """An encoder that minimises the losses has the bisimulation metric for its distances.

        Eq. 10 is zero    ⇒    |ζ(s) − ζ(t)| = d(s, t)

    Theorem 4 needs this, for E_ζ to vanish. In a deterministic MDP, the next code and the reward
    are functions of any code that tells the states apart. Exact heads then make both parts of
    Eq. 10 zero, however its distance is read, and bring Eqs. 7 and 8 to their least too.

    No loss compares two states, so the codes' distances can be anything. Regress |ζ(s) − ζ(t)|
    on a detached T x instead.
    """
    return Outcome(
        hypotheses={
            "the MDP is deterministic": mdp.reward_probs is None
            and mdp.transitions.max(-1).min() == 1,
            "the codes tell the states apart": len(np.unique(codes, axis=0)) == mdp.states,
            "rewards in [0, 1]": 0 <= mdp.rewards.min() <= mdp.rewards.max() <= 1,
        },
        lhs=euclidean_distances(codes),
        relation="==",
        rhs=reference_metric(mdp, c_r=c_r, c_t=c_t),
    )


@losses_learn_the_metric_printed.counterexample
def distances_in_the_wrong_order() -> Outcome:
    """Absorbing states pay 0, 0 and 1. The codes 0, 1 and 0.001 leave no loss, yet they part the
    two bisimilar states and all but merge the best with the worst.
    """
    codes = np.array([0, 1, 0.001])
    return losses_learn_the_metric_printed(absorbing(0, 0, 1), codes, c_r=C_R, c_t=C_T)
