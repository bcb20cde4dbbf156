"""The value gap

How much return is lost by planning in a latent model? These are the steps of Appendix A.2.

Notation:
    s, t, a                        states, and an action
    r, P, γ                        the reward, the law of the next state, and the discount
    V*, V^π                        the optimal value, and the value of the policy π
    L_r, L_P, L_V                  the Lipschitz constants of r, of P (in W₁) and of V*
    φ                          the encoder, from states to latents. A lifted policy acts on φs alone
    r̃, P̃, Ṽ*                       the latent model's rewards, moves and optimal values
    L̃                              the Lipschitz constant of Ṽ*
    δ = max |r(s, a) − r̃(φs, a)|   the reward error
    w                              the transition error: the largest W₁ from the law of φ(s′) to P̃
    e = δ + γ L̃ w                  the error of one step
    Δ = max |V*(s) − Ṽ*(φs)|       the value error
    gap = max (V*(s) − V^π(s))     what π loses, from the worst start
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.abstraction import Abstraction, steepest, wasserstein_rows
from worldlemma_spec.mdp import (
    FiniteMDP,
    Labels,
    action_values,
    deterministic_mdp,
    optimal_values,
    policy_chain,
    policy_values,
    value_range,
)
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim
from worldlemma_spec.transport import euclidean_distances

FIRST_ACTION = np.array([[1.0, 0.0], [1.0, 0.0]])
"""The policy that takes action 0 in both of two states."""


def aliased_rewards(weight: float = 0.5) -> Abstraction:
    """Two absorbing states share a latent, and each pays 1 for a different action. γ = 0.9."""
    mdp = deterministic_mdp([[0, 0], [1, 1]], [[1, 0], [0, 1]], gamma=0.9)
    return Abstraction.averaged(mdp, labels=[0, 0], points=[0], weights=[weight, 1 - weight])


def blurred_moves(scale: float = 1.0, blur: float = 0.1) -> Abstraction:
    """r = s, φ = scale · s. The actions reach state 1 with chance ½ ∓ blur; the model says ½."""
    rewards = np.array([[0.0, 0.0], [1.0, 1.0]])
    mdp = FiniteMDP(0.5 + blur * np.array([[[1, -1], [-1, 1]]] * 2), rewards, gamma=0.9)
    model = FiniteMDP(np.full((2, 2, 2), 0.5), rewards, gamma=0.9)
    return Abstraction(mdp, np.array([0, 1]), np.array([0.0, scale]), model)


def lipschitz_constants(mdp: FiniteMDP, distances: Array, among: Labels) -> tuple[float, ...]:
    """L_r, L_P and L_V: the steepest change of r, of P (in W₁) and of V* among some states."""
    rewards, moves, values = mdp.rewards[among], mdp.transitions[among], optimal_values(mdp)[among]
    changes = (
        np.abs(rewards[:, None] - rewards).max(axis=-1),
        wasserstein_rows(moves[:, None], moves, distances).max(axis=-1),
        np.abs(values[:, None] - values),
    )
    return tuple(steepest(change, distances[np.ix_(among, among)]) for change in changes)


@claim("audit.eq-2", source="Eq. 2, Section 2.1", status=Status.AS_PRINTED)
def lipschitz_values(mdp: FiniteMDP, distances: Array) -> Outcome:
    """A Lipschitz MDP has a Lipschitz optimal value.

        L_V ≤ L_r / (1 − γ L_P)    if γ L_P < 1

    L_r and L_P are taken over all states and actions.
    """
    l_r, l_p, l_v = lipschitz_constants(mdp, distances, among=np.arange(mdp.states))
    return Outcome(
        hypotheses={
            "γ L_P < 1": mdp.gamma * l_p < 1,
            "distinct states are apart": np.count_nonzero(distances == 0) == mdp.states,
        },
        lhs=l_v,
        rhs=l_r / (1 - mdp.gamma * l_p) if mdp.gamma * l_p < 1 else np.inf,
        tol=1e-8,  # the transport programme is solved to 1e-10, and a horizon multiplies that
    )


@lipschitz_values.tight
def leaking_reward() -> Outcome:
    """r = s; state 1 falls into absorbing state 0 with chance ½. Both sides are 1/0.55."""
    mdp = FiniteMDP(np.array([[[1.0, 0.0]], [[0.5, 0.5]]]), np.array([[0.0], [1.0]]), gamma=0.9)
    return lipschitz_values(mdp, euclidean_distances([0, 1]))


@claim(
    "audit.eq-2-visited",
    source="A.2, step (i)",
    status=Status.REFUTED,
    repair="audit.eq-2",
    grade=Grade.MISSING_HYPOTHESIS,
)
def lipschitz_values_where_visited(case: Abstraction, distances: Array, visited: Labels) -> Outcome:
    """Eq. 2 holds with constants taken over the visited states alone.

        L_V ≤ L_r / (1 − γ L_P),    all three over the states that π visits

    π lifts an optimal latent policy, as in the paper's proof.

    V* also depends on the states that π avoids. Section 2.1 has it right, with all states.
    """
    mdp = case.mdp
    l_r, l_p, l_v = lipschitz_constants(mdp, distances, among=visited)
    moves = policy_chain(mdp, case.optimal_lift()).transitions[visited, 0]
    return Outcome(
        hypotheses={
            "γ L_P < 1": mdp.gamma * l_p < 1,
            "π never leaves the visited states": np.allclose(moves[:, visited].sum(axis=-1), 1),
        },
        lhs=l_v,
        rhs=l_r / (1 - mdp.gamma * l_p) if mdp.gamma * l_p < 1 else np.inf,
    )


@lipschitz_values_where_visited.counterexample
def unused_exit() -> Outcome:
    """Two visited states pay 0.1 for staying, so L_r = 0. An exit that the model cannot see makes
    one of them worth 9, and the other is worth 1.
    """
    rewards = np.array([[0.1, 0], [0.1, 0], [0, 0], [1, 1]])
    mdp = deterministic_mdp([[0, 2], [1, 3], [2, 2], [3, 3]], rewards, gamma=0.9)
    blind = Abstraction.averaged(mdp, labels=[0, 0, 0, 0], points=[0])
    return lipschitz_values_where_visited(blind, euclidean_distances(range(4)), np.array([0, 1]))


@claim("audit.transition-error", source="A.2, step (iii)", status=Status.AS_PRINTED)
def transition_error(case: Abstraction) -> Outcome:
    """A wrong move costs at most its Wasserstein distance times the value's slope.

        |E Ṽ*(φ(s′)) − E Ṽ*(z′)| ≤ L̃ · W₁(law of φ(s′), P̃(· | φs,a))    for every s and a

    This is the easy half of Kantorovich duality, applied to the 1-Lipschitz function Ṽ*/L̃.
    """
    true, modelled = case.next_latents
    return Outcome(
        lhs=np.abs((true - modelled) @ case.latent_values),
        rhs=case.lipschitz * case.transition_errors,
        tol=1e-8,
    )


@transition_error.tight
def two_latents() -> Outcome:
    """On two latents every function is affine. Both sides are 0.1."""
    return transition_error(blurred_moves())


@claim(
    "audit.value-error",
    source="A.2, step (iii)",
    status=Status.AS_PRINTED,
    uses=("audit.transition-error",),
    against=Against.TRAINED,
)
def value_error(case: Abstraction) -> Outcome:
    """The model's optimal values are wrong by at most one step's error times the horizon.

        Δ ≤ e / (1 − γ)

    Comparing the two Bellman equations gives Δ ≤ e + γΔ.
    """
    return Outcome(
        lhs=case.value_error,
        rhs=case.error / (1 - case.gamma),
        trivial_rhs=value_range(case.mdp, case.model),
        tol=1e-8,
    )


@value_error.tight
def value_error_from_rewards() -> Outcome:
    """Two aliased states that want different actions: δ = ½ and Δ = 5."""
    return value_error(aliased_rewards())


@value_error.tight
def value_error_from_moves() -> Outcome:
    """A model that blurs two actions' moves: w = 0.1 and Δ = 0.9."""
    return value_error(blurred_moves())


@value_error.proof("only the last step, which solves the recursion")
def recursion() -> Outcome:
    """e/(1 − γ) is the fixed point of Δ = e + γΔ, which the iterates approach as γⁿ."""
    import sympy

    e, gamma, start = sympy.symbols("e gamma start", positive=True)
    limit = e / (1 - gamma)
    return identities(
        {
            "fixed point": (e + gamma * limit, limit),
            "contraction": (e + gamma * start - limit, gamma * (start - limit)),
        }
    )


@claim(
    "audit.eq-4-printed",
    source="Eq. 4",
    status=Status.REFUTED,
    repair="audit.eq-4",
    grade=Grade.FALSE_RESULT,
)
def gap_by_value_error(case: Abstraction, policy: Array, *, c_0: float = 2.0) -> Outcome:
    """The lifted policy's gap is bounded by the value error.

        gap ≤ C₀ Δ / (1 − γ)

    The cited result needs a policy that is greedy in the true MDP. The lifted policy is greedy in
    the model, and no C₀ covers it. The theorem survives by another route, audit.value-gap.
    """
    return Outcome(
        hypotheses={"π lifts an optimal latent policy": case.is_optimal_lift(policy)},
        lhs=case.gap(policy),
        rhs=c_0 * case.value_error / (1 - case.gamma),
    )


@gap_by_value_error.counterexample
def rare_state() -> Outcome:
    """A state of weight 0.001 is aliased with one that wants the other action: 10 against 0.2."""
    return gap_by_value_error(aliased_rewards(weight=0.999), FIRST_ACTION)


@claim("audit.eq-4", source="Eq. 4", status=Status.REPAIRED, against=Against.SHIPPED)
def greedy_gap(mdp: FiniteMDP, estimate: Array, policy: Array) -> Outcome:
    """Acting greedily on nearly right values, with the true P and r, loses little.

        gap ≤ 2γ max |V* − V̂| / (1 − γ)

    This is the standard result that Eq. 4 cites. The lifted policy does not meet its hypothesis.
    """
    q, best = action_values(mdp, estimate), optimal_values(mdp)
    chosen = (q * policy).sum(axis=1)
    return Outcome(
        hypotheses={"π is greedy for V̂ in the true MDP": np.all(chosen >= q.max(axis=1) - 1e-12)},
        lhs=(best - policy_values(mdp, policy)).max(),
        rhs=2 * mdp.gamma * np.abs(best - estimate).max() / (1 - mdp.gamma),
        trivial_rhs=value_range(mdp),
        tol=1e-8,
    )


@greedy_gap.tight
def tie_goes_to_staying() -> Outcome:
    """V̂ = V* + (1, −1) makes staying for nothing look as good as earning 1.8 for ever: gap 18."""
    mdp = deterministic_mdp([[0, 1], [1, 1]], [[0, 1.8], [1.8, 1.8]], gamma=0.9)
    return greedy_gap(mdp, optimal_values(mdp) + np.array([1, -1]), FIRST_ACTION)


@claim(
    "audit.assumption-2.4",
    source="Assumption 2.4",
    status=Status.REFUTED,
    repair="audit.value-gap",
    grade=Grade.MISSING_HYPOTHESIS,
)
def gap_of_any_lift(case: Abstraction, policy: Array) -> Outcome:
    """The bound covers the lift of any latent policy.

        gap ≤ 2e / (1 − γ)²    for every π(a | s) = π̃(a | φs)

    This is the step of the proof that Theorem 2.5 rests on. With one state, κ, TC and LEE are 0
    too, so the theorem's own bound is 0 whatever β.

    The latent policy must be optimal in the model. The assumption omits that, and the appendix
    adds it.
    """
    return Outcome(
        hypotheses={"π lifts a latent policy": case.is_lift(policy)},
        lhs=case.gap(policy),
        rhs=2 * case.error / (1 - case.gamma) ** 2,
    )


@gap_of_any_lift.counterexample
def exact_model_bad_policy() -> Outcome:
    """One state, an exact model, and the action that pays 0 instead of 1: gap 10, bound 0."""
    exact = Abstraction.averaged(deterministic_mdp([[0, 0]], [[0, 1]], 0.9), [0], [0])
    return gap_of_any_lift(exact, np.array([[1.0, 0.0]]))


@claim(
    "audit.value-gap-printed",
    source="A.2, step (iv)",
    status=Status.AS_PRINTED,
    uses=("audit.eq-4-printed", "audit.value-error"),
    against=Against.SHIPPED,
)
def printed_value_gap(case: Abstraction, policy: Array) -> Outcome:
    """The gap is at most twice one step's error times the horizon squared.

        gap ≤ 2e / (1 − γ)²

    The paper's proof goes through Eq. 4, which is false, but the result follows from
    audit.value-gap. It is loose by a factor of 1/(1 − γ).
    """
    return Outcome(
        hypotheses={"π lifts an optimal latent policy": case.is_optimal_lift(policy)},
        lhs=case.gap(policy),
        rhs=2 * case.error / (1 - case.gamma) ** 2,
        trivial_rhs=value_range(case.mdp),
        tol=1e-8,
    )


@printed_value_gap.example
def ten_times_too_large() -> Outcome:
    """The model cannot tell a chance of 0.49 from 0.51: the gap is 0.18, and this bound 1.8."""
    return printed_value_gap(blurred_moves(blur=0.01), FIRST_ACTION)


@claim(
    "audit.value-gap",
    source="A.2, step (iv)",
    status=Status.REPAIRED,
    uses=("audit.value-error",),
    against=Against.TRAINED,
)
def value_gap(case: Abstraction, policy: Array) -> Outcome:
    """The gap is at most twice one step's error times the horizon.

        gap ≤ 2e / (1 − γ)

    Proof. π is optimal in the model, so its value there is Ṽ*. The recursion of
    audit.value-error therefore bounds |V^π − Ṽ*∘φ| by e/(1 − γ), as it does |V* − Ṽ*∘φ|. Add
    the two. L̃, inside e, may itself grow with the horizon.
    """
    return Outcome(
        hypotheses={"π lifts an optimal latent policy": case.is_optimal_lift(policy)},
        lhs=case.gap(policy),
        rhs=2 * case.error / (1 - case.gamma),
        trivial_rhs=value_range(case.mdp),
        tol=1e-8,
    )


@value_gap.tight
def gap_from_rewards() -> Outcome:
    """Two aliased states want different actions, so one of them earns nothing: gap 10."""
    return value_gap(aliased_rewards(), FIRST_ACTION)


@value_gap.tight
def gap_from_moves() -> Outcome:
    """The model cannot tell a chance of 0.4 from 0.6, and the tie goes to 0.4: gap 1.8."""
    return value_gap(blurred_moves(), FIRST_ACTION)
