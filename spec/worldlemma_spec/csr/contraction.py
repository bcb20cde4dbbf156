"""The contraction

T shrinks every disagreement about distances by the factor c_T. By Banach's theorem the metric
therefore exists and is unique, iteration finds it, and one more step of T tells how far any
guess is from it. Below, x and y are guesses of shape (S, S), and `tx` is T x.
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
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Status, claim


@claim("csr.eq-31-printed", source="Eq. 30, 31, 47", status=Status.REFUTED, repair="csr.eq-28")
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


@claim("csr.eq-28", source="Eq. 28", status=Status.REPAIRED)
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


@claim("csr.remark-1", source="Remark 1", status=Status.REPAIRED)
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


@claim("csr.assumption-3", source="Assumption 3, Remark 1", status=Status.REPAIRED)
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


@claim("csr.remark-1-certificate", source="Remark 1", status=Status.REPAIRED)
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
    source="Eq. 7-10, Algorithm 1",
    status=Status.REFUTED,
    repair="csr.remark-1-certificate",
)
def losses_learn_the_metric_printed(
    scale: float, *, decay: float, noise_std: float, alpha_bar: float, c_r: float, c_t: float
) -> Outcome:
    """Minimising the four losses makes code distances a bisimulation metric.

        loss(the encoder whose distances are d) ≤ loss(any other encoder)

    Take s′ = a s + q z with reward s, seen without noise. Then d(s, t) = c* |s − t| with
    c* = c_R / (1 − c_T |a|). Give the encoder ζ(s) = c s its best heads, at one diffusion step.
    Eq. 8 and 10b do not depend on c ≠ 0, and the other two are

        Eq. 7 = 1/(1 − ᾱ) − 1/(ᾱ c² q² + 1 − ᾱ)        Eq. 10a = ½ E|c q z| = c q / √(2π)

    No loss compares two states, and shrinking the code always lowers the total, so its
    distances mean nothing. Regress |ζ(s) − ζ(t)| on a detached T x instead.
    """

    def loss(c: float) -> float:
        spread = abs(c) * noise_std
        score_matching = 1 / (1 - alpha_bar) - 1 / (alpha_bar * spread**2 + 1 - alpha_bar)
        return float(score_matching + spread / np.sqrt(2 * np.pi))

    return Outcome(
        hypotheses={"scale != 0": scale != 0, "c_t |a| < 1": c_t * abs(decay) < 1},
        lhs=loss(c_r / (1 - c_t * abs(decay))),
        rhs=loss(scale),
    )


@losses_learn_the_metric_printed.counterexample
def a_nearly_constant_code_wins() -> Outcome:
    """The metric needs c = 0.18, and c = 0.001 has a far smaller loss."""
    return losses_learn_the_metric_printed(
        0.001, decay=0.8, noise_std=1, alpha_bar=0.8, c_r=C_R, c_t=C_T
    )


@losses_learn_the_metric_printed.proof
def closed_forms_of_the_linear_system() -> Outcome:
    """c* |s − t| is the fixed point, and Eq. 7 is a least-squares residual."""
    import sympy as sp

    c_r, c_t, a, gap, signal, noise = sp.symbols("c_r c_t a gap signal noise", positive=True)
    d = c_r / (1 - c_t * a) * gap
    # Regress the target −z / √noise on x = √signal u + √noise z, for independent u, z ~ N(0, 1).
    slope = sp.Symbol("slope")
    risk = slope**2 * signal + (slope * sp.sqrt(noise) + 1 / sp.sqrt(noise)) ** 2
    (best,) = sp.solve(risk.diff(slope), slope)
    return identities(
        {
            "the next laws are translates by a · gap": (c_r * gap + c_t * d.subs(gap, a * gap), d),
            "Eq. 7": (risk.subs(slope, best), 1 / noise - 1 / (signal + noise)),
        }
    )
