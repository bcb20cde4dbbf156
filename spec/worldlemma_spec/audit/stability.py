"""The main theorem

Theorem 2.5 replaces the errors δ and w of the previous chapter with three proxies that can be
measured. The exchange rests on two premises, Eqs. 3 and 5.

Notation:
    gap, γ        what the lifted policy π loses from the worst start, and the discount
    δ, w, e       the model's errors in reward, in transition, and in one whole step
    L̃             the Lipschitz constant of the model's optimal values
    κ             the encoder's geometric distortion
    TC            the total correlation of the latent's units
    LEE, L_F      the local equivariance error, and the global equivariance defect
    A_TC, A_LEE   the constants of Eq. 3
    C_κ, C_F      the constants of Eq. 5
    β, β_nat      all the constants folded into one: corrected, and as printed
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from worldlemma_spec.abstraction import Abstraction
from worldlemma_spec.audit.value import FIRST_ACTION, aliased_rewards, blurred_moves
from worldlemma_spec.mdp import deterministic_mdp, value_range
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Status, claim


@dataclass(frozen=True)
class Proxies:
    """κ, TC, LEE and L_F. The theorem asks nothing of them but its premises."""

    kappa: float = 0.0
    tc: float = 0.0
    lee: float = 0.0
    defect: float = 0.0

    @property
    def total(self) -> float:
        return self.kappa + self.tc + self.lee


@dataclass(frozen=True)
class Bridges:
    """The constants of Eq. 3 (A_TC, A_LEE) and of Eq. 5 (C_κ, C_F)."""

    a_tc: float = 0.0
    a_lee: float = 0.0
    c_kappa: float = 0.0
    c_f: float = 0.0

    def beta(self, case: Abstraction) -> float:
        """β = 2 max(γ L̃ C_κ, A_TC, γ L̃ C_F A_LEE). The paper's β_nat is this over 1 − γ."""
        slope = case.gamma * case.lipschitz
        return 2 * max(slope * self.c_kappa, self.a_tc, slope * self.c_f * self.a_lee)


@claim(
    "audit.eq-3",
    source="Eq. 3",
    status=Status.PREMISE,
    uses=("audit.lemma-a.2-printed", "audit.lemma-a.4-printed"),
)
def proxies_bound_the_errors(case: Abstraction, proxies: Proxies, bridges: Bridges) -> Outcome:
    """TC bounds the reward error, and LEE the equivariance defect.

        δ ≤ A_TC · TC    and    L_F ≤ A_LEE · LEE

    Lemmas A.2 and A.4 are meant to deliver these and do not. Even as printed, Lemma A.2 has
    √(TC + ε_I), which no multiple of TC bounds near zero.
    """
    return Outcome(
        lhs=[case.reward_error, proxies.defect],
        rhs=[bridges.a_tc * proxies.tc, bridges.a_lee * proxies.lee],
    )


@proxies_bound_the_errors.example
def injective_encoder() -> Outcome:
    """An encoder that merges no states has δ = 0, whatever its TC."""
    return proxies_bound_the_errors(blurred_moves(), Proxies(kappa=1), Bridges())


@proxies_bound_the_errors.counterexample
def constant_encoder() -> Outcome:
    """A constant encoder has TC = 0 and δ = ½, so no A_TC will do."""
    return proxies_bound_the_errors(aliased_rewards(), Proxies(), Bridges(a_tc=1e9))


@claim("audit.eq-5", source="Eq. 5", status=Status.PREMISE)
def proxies_bound_the_moves(case: Abstraction, proxies: Proxies, bridges: Bridges) -> Outcome:
    """Distortion and the equivariance defect bound the transition error.

        w ≤ C_κ κ + C_F L_F

    The proof assumes this and the theorem's statement leaves it out. w depends on the learned
    P̃, which the proxies never look at. If κ is a ratio, and so at least 1, then C_κ = diam Z
    always satisfies it and says nothing.
    """
    return Outcome(
        lhs=case.transition_error,
        rhs=bridges.c_kappa * proxies.kappa + bridges.c_f * proxies.defect,
        tol=1e-9,
    )


@proxies_bound_the_moves.example
def constant_fitted_to_the_model() -> Outcome:
    """φ = s has κ = 1. A model with w = 0.1 needs C_κ = 0.1."""
    return proxies_bound_the_moves(blurred_moves(), Proxies(kappa=1), Bridges(c_kappa=0.1))


@proxies_bound_the_moves.counterexample
def same_encoder_worse_model() -> Outcome:
    """The same encoder, proxies and constants, with a model that always predicts state 0."""
    good = blurred_moves()
    model = deterministic_mdp([[0, 0], [0, 0]], good.model.rewards, good.gamma)
    worse = Abstraction(good.mdp, good.labels, good.points, model)
    return proxies_bound_the_moves(worse, Proxies(kappa=1), Bridges(c_kappa=0.1))


@claim(
    "audit.theorem-2.5-printed",
    source="Theorem 2.5",
    status=Status.AS_PRINTED,
    uses=("audit.assumption-2.4", "audit.value-gap-printed", "audit.eq-3", "audit.eq-5"),
    against=Against.TRAINED,
)
def printed_stability_bound(
    case: Abstraction, policy: Array, proxies: Proxies, bridges: Bridges
) -> Outcome:
    """With the constant that its proof defines, the proxies bound the gap.

        gap ≤ β_nat (κ + TC + LEE) / (1 − γ)
        β_nat = 2 max(γ L̃ C_κ, A_TC, γ L̃ C_F A_LEE) / (1 − γ)

    β_nat is made of Eq. 5's constants, so Eq. 5 is a hypothesis, though only the proof names it.
    The proof goes through the false Eq. 4, but the result follows from audit.theorem-2.5. It is
    loose by a factor of 1/(1 − γ).
    """
    sharp = stability_bound(case, policy, proxies, bridges)
    return Outcome(
        hypotheses={
            "π lifts an optimal latent policy": case.is_optimal_lift(policy),
            "Eqs. 3 and 5": not {"Eq. 3", "Eq. 5"} & set(sharp.unmet),
        },
        lhs=case.gap(policy),
        rhs=bridges.beta(case) * proxies.total / (1 - case.gamma) ** 2,
        trivial_rhs=value_range(case.mdp),
        tol=1e-8,
    )


@printed_stability_bound.example
def shrunken_latent() -> Outcome:
    """φ = s/1000 makes κ a thousand times smaller and L̃ as much larger: gap 0.18, bound 1.8."""
    case = blurred_moves(scale=1e-3, blur=0.01)
    return printed_stability_bound(case, FIRST_ACTION, Proxies(1e-3), Bridges(c_kappa=0.01))


@claim(
    "audit.fixed-beta",
    source="Sections 2.3, 3.3 and 5",
    status=Status.PREMISE,
    uses=("audit.theorem-2.5-printed",),
)
def one_beta_for_all_checkpoints(
    case: Abstraction, policy: Array, proxies: Proxies, *, beta: float
) -> Outcome:
    """One β, calibrated once, serves every checkpoint.

        gap ≤ β (κ + TC + LEE) / (1 − γ),    with β held fixed

    The protocol assumes this, and so does "small proxies imply a small gap". Theorem 2.5 does not
    give it: its β depends on the encoder through L̃, and on the model through Eq. 5.
    """
    return Outcome(
        hypotheses={"π lifts an optimal latent policy": case.is_optimal_lift(policy)},
        lhs=case.gap(policy),
        rhs=beta * proxies.total / (1 - case.gamma),
    )


@one_beta_for_all_checkpoints.example
def where_it_was_calibrated() -> Outcome:
    """φ = s, and a model that is wrong by 0.01. The proof's β_nat is 0.18."""
    case = blurred_moves(blur=0.01)
    return one_beta_for_all_checkpoints(case, FIRST_ACTION, Proxies(kappa=1), beta=0.18)


@one_beta_for_all_checkpoints.counterexample
def after_the_latent_shrinks() -> Outcome:
    """At that β, φ = s/100 has the same gap of 0.18, and a bound of 0.018."""
    case = blurred_moves(scale=0.01, blur=0.01)
    return one_beta_for_all_checkpoints(case, FIRST_ACTION, Proxies(kappa=0.01), beta=0.18)


@claim(
    "audit.theorem-2.5",
    source="Theorem 2.5",
    status=Status.REPAIRED,
    uses=("audit.value-gap", "audit.eq-3", "audit.eq-5"),
    against=Against.TRAINED,
)
def stability_bound(
    case: Abstraction, policy: Array, proxies: Proxies, bridges: Bridges
) -> Outcome:
    """Given both premises, the proxies bound the gap, with a β that belongs to the checkpoint.

        gap ≤ β (κ + TC + LEE) / (1 − γ),    β = 2 max(γ L̃ C_κ, A_TC, γ L̃ C_F A_LEE)

    This is audit.value-gap with Eqs. 3 and 5 substituted. The β_nat of the paper's proof is
    larger by 1/(1 − γ), so under these hypotheses its bound holds too.
    """
    return Outcome(
        hypotheses={
            "π lifts an optimal latent policy": case.is_optimal_lift(policy),
            "Eq. 3": proxies_bound_the_errors(case, proxies, bridges).holds,
            "Eq. 5": proxies_bound_the_moves(case, proxies, bridges).holds,
        },
        lhs=case.gap(policy),
        rhs=bridges.beta(case) * proxies.total / (1 - case.gamma),
        trivial_rhs=value_range(case.mdp),
        tol=1e-8,
    )


@stability_bound.tight
def through_kappa() -> Outcome:
    """All the error is in the moves, and κ carries it."""
    return stability_bound(blurred_moves(), FIRST_ACTION, Proxies(kappa=1), Bridges(c_kappa=0.1))


@stability_bound.tight
def through_tc() -> Outcome:
    """All the error is in the rewards, and TC carries it."""
    return stability_bound(aliased_rewards(), FIRST_ACTION, Proxies(tc=2), Bridges(a_tc=0.25))


@stability_bound.tight
def through_lee() -> Outcome:
    """All the error is in the moves, and LEE carries it."""
    proxies, bridges = Proxies(lee=2, defect=0.5), Bridges(a_lee=0.25, c_f=0.2)
    return stability_bound(blurred_moves(), FIRST_ACTION, proxies, bridges)


@stability_bound.proof("only the folding of the constants")
def folding_the_constants() -> Outcome:
    """Substituting the premises gives one coefficient for each proxy; β is the largest."""
    import sympy

    gamma, slope, a_tc, a_lee, c_kappa, c_f, kappa, tc, lee = sympy.symbols(
        "gamma L A_TC A_LEE C_kappa C_F kappa TC LEE", positive=True
    )
    twice_e = 2 * (a_tc * tc + gamma * slope * (c_kappa * kappa + c_f * a_lee * lee))
    return identities(
        {
            "κ": (twice_e.diff(kappa), 2 * gamma * slope * c_kappa),
            "TC": (twice_e.diff(tc), 2 * a_tc),
            "LEE": (twice_e.diff(lee), 2 * gamma * slope * c_f * a_lee),
            "no constant term": (twice_e.subs({kappa: 0, tc: 0, lee: 0}), 0),
        }
    )


@claim(
    "audit.bisimulation-limit-printed",
    source="Sections 2.5 and 4",
    status=Status.PREMISE,
)
def undistorted_is_optimal(case: Abstraction, policy: Array, proxies: Proxies) -> Outcome:
    """With no distortion and no equivariance defect, the bound recovers bisimulation.

        κ = 1 and L_F = 0  ⇒  gap = 0

    This holds for the abstract MDP that an isometric encoder induces, which is the paper's. It
    is a premise of applying the bound to a learned model, which can be wrong under any encoder.
    """
    return Outcome(
        hypotheses={
            "π lifts an optimal latent policy": case.is_optimal_lift(policy),
            "κ = 1 and L_F = 0": proxies.kappa == 1 and proxies.defect == 0,
        },
        lhs=case.gap(policy),
        relation="==",
        rhs=0,
    )


@undistorted_is_optimal.example
def induced_model() -> Outcome:
    """φ is the identity, the group is trivial, and the model is the MDP itself."""
    exact = Abstraction.averaged(blurred_moves().mdp, labels=[0, 1], points=[0, 1])
    return undistorted_is_optimal(exact, exact.optimal_lift(), Proxies(kappa=1))


@undistorted_is_optimal.counterexample
def learned_model() -> Outcome:
    """The same encoder, under a model that blurs the two actions. That costs 1.8."""
    return undistorted_is_optimal(blurred_moves(), FIRST_ACTION, Proxies(kappa=1))


@claim(
    "audit.bisimulation-limit",
    source="Sections 2.5 and 4",
    status=Status.REPAIRED,
    uses=("audit.value-gap",),
    against=Against.SHIPPED,
)
def exact_is_optimal(case: Abstraction, policy: Array) -> Outcome:
    """A model with no reward error and no transition error loses nothing.

        e = 0  ⇒  gap = 0

    This is audit.value-gap for an exact homomorphism. The encoder's distortion plays no part.
    """
    return Outcome(
        hypotheses={
            "π lifts an optimal latent policy": case.is_optimal_lift(policy),
            "e = 0": case.error < 1e-11,
        },
        lhs=case.gap(policy),
        relation="==",
        rhs=0,
        tol=1e-8,
    )


@exact_is_optimal.example
def merged_twins() -> Outcome:
    """Two states that swap places and pay alike can share a latent."""
    twins = Abstraction.averaged(
        deterministic_mdp([[1, 0], [0, 1]], [[0, 1]] * 2, 0.9), [0, 0], [0]
    )
    return exact_is_optimal(twins, np.array([[0.0, 1.0], [0.0, 1.0]]))
