"""The bisimulation metric

Two states are close if every action gives them close rewards and leads them to close states.
The metric d is the fixed point of the operator

    (T x)(s, t) = max_a [ c_R W_p(|·|)(r_sa, r_ta) + c_T W_p(x)(P_sa, P_ta) ]

where r_sa is the law of the reward and P_sa the law of the next state. A claim that takes a
computed d also takes `error`, the most by which that d may miss the fixed point.

Notation:
    s, t, a        states, and an action
    r_sa, P_sa     the laws of the reward and of the next state
    W_p(x)         the Wasserstein distance of order p, with x as the distance between points
    c_R, c_T       the weights on rewards and on transitions
    T, d           the operator, and its fixed point
    d̂              the metric of a learned model
    r_min, r_max   the least and the greatest reward
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.csr.instances import C_R, C_T, absorbing, drop
from worldlemma_spec.csr.reference import (
    EXACT,
    bisimilar,
    law_gaps,
    reference_metric,
    reference_operator,
    reward_gaps,
)
from worldlemma_spec.mdp import FiniteMDP, deterministic_mdp
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.statement import Against, Grade, Status, claim


@claim("csr.definition-1-printed", source="Definition 1", status=Status.AS_PRINTED)
def equal_laws_printed(mdp: FiniteMDP) -> Outcome:
    """States with the same laws of reward and of the next state are bisimilar.

        r_sa = r_ta  and  P_sa = P_ta  for all a    ⇒    s is bisimilar to t

    The paper compares a state with F⁻¹(o), the state behind an observation; a noisy F has no
    inverse, so this compares two states.

    The definition is stricter than a distance of zero. Two absorbing states with the same reward
    are bisimilar, yet each leads only to itself.
    """
    laws = np.concatenate([mdp.reward_laws[1], mdp.transitions], axis=-1)
    alike = (laws[:, None] == laws).all(axis=(2, 3))
    return Outcome(lhs=bisimilar(mdp)[alike], relation="==", rhs=1)


@equal_laws_printed.example
def two_ways_into_one_state() -> Outcome:
    """Two states pay 1, and both move to a third that pays nothing."""
    return equal_laws_printed(deterministic_mdp([[2], [2], [2]], [[1], [1], [0]], 0.9))


@claim(
    "csr.definition-1",
    source="Definitions 1, 2",
    status=Status.REPAIRED,
    uses=("csr.definition-2",),
    against=Against.SHIPPED,
)
def bisimilar_states_coincide(mdp: FiniteMDP, d: Array, *, error: float = EXACT) -> Outcome:
    """Bisimilar states are at distance zero.

        s bisimilar to t  ⇒  d(s, t) = 0

    Bisimilar: under every action they have the same law of reward, and the same chance of
    entering each class of bisimilar states. The converse is csr.definition-2-separation.
    """
    return Outcome(lhs=d * bisimilar(mdp), relation="==", rhs=0, tol=error)


@bisimilar_states_coincide.example
def two_of_three_are_bisimilar() -> Outcome:
    """Absorbing states that pay 1, 1 and 0."""
    mdp = absorbing(1, 1, 0)
    return bisimilar_states_coincide(mdp, reference_metric(mdp, c_r=C_R, c_t=C_T))


@claim(
    "csr.definition-2-printed",
    source="Definition 2, Eq. 9, 12",
    status=Status.REFUTED,
    repair="csr.definition-2",
    grade=Grade.SLIP,
)
def separation_printed(mdp: FiniteMDP, d: Array, *, c_r: float, c_t: float) -> Outcome:
    """With rewards measured by d itself, a distance of zero means bisimilarity.

        d(s, t) = max_a [ c_R W_p(d)(r_sa, r_ta) + c_T W_p(d)(P_sa, P_ta) ]

    For d to apply to rewards they must be states; here the reward i is the state i.

    With d in both terms the equation is homogeneous, so its unique solution is d = 0 for every
    MDP. Rewards need a distance of their own, |r − r′|.
    """
    reward_laws = (mdp.rewards[..., None] == np.arange(mdp.states)).astype(np.float64)
    rewards_are_states = bool(reward_laws.any(axis=-1).all())
    solves = rewards_are_states and np.allclose(
        d, (c_r * law_gaps(reward_laws, d) + c_t * law_gaps(mdp.transitions, d)).max(axis=-1)
    )
    return Outcome(
        hypotheses={"rewards are states": rewards_are_states, "d solves the equation": solves},
        lhs=(d == 0).sum(),
        relation="==",
        rhs=bisimilar(mdp).sum(),
        note="pairs at distance zero, and bisimilar pairs",
    )


@separation_printed.counterexample
def zero_solves_it() -> Outcome:
    """Absorbing states that pay 0 and 1 are not bisimilar, and d = 0 solves the equation."""
    return separation_printed(absorbing(0, 1), np.zeros((2, 2)), c_r=C_R, c_t=C_T)


@claim(
    "csr.definition-2",
    source="Definition 2, Eq. 9, 12",
    status=Status.REPAIRED,
    uses=("csr.definition-3",),
    against=Against.SHIPPED,
)
def fixed_point(
    mdp: FiniteMDP, d: Array, *, c_r: float, c_t: float, p: float = 1, error: float = EXACT
) -> Outcome:
    """The bisimulation metric is a fixed point of T, with rewards measured by |r − r′|.

        d(s, t) = max_a [ c_R W_p(|·|)(r_sa, r_ta) + c_T W_p(d)(P_sa, P_ta) ]

    For certain rewards the first term is c_R |R(s, a) − R(t, a)|. A doubled metric satisfies
    every upper bound on values; it is this equality that rules it out.
    """
    return Outcome(
        hypotheses={"c_r >= 0": c_r >= 0, "0 <= c_t < 1": 0 <= c_t < 1, "p >= 1": p >= 1},
        lhs=d,
        relation="==",
        rhs=reference_operator(mdp, np.abs(d), c_r=c_r, c_t=c_t, p=p),
        tol=(1 + c_t) * error,  # d is off by `error`, and T d by c_T times that
    )


@fixed_point.example
def equal_means_different_laws() -> Outcome:
    """A sure ½ and a fair coin on {0, 1} are ½ apart in W₁, so d = c_R ½ / (1 − c_T) = ¼."""
    stay = absorbing(0, 0).transitions
    mdp = FiniteMDP.with_reward_laws(stay, [0, 0.5, 1], [[[0, 1.0, 0]], [[0.5, 0, 0.5]]], 0.9)
    return fixed_point(mdp, np.array([[0, 0.25], [0.25, 0]]), c_r=C_R, c_t=C_T)


@claim(
    "csr.definition-2-separation",
    source="Definition 2",
    status=Status.REPAIRED,
    uses=("csr.definition-2",),
    against=Against.SHIPPED,
)
def separation(mdp: FiniteMDP, d: Array, *, c_r: float, c_t: float) -> Outcome:
    """Only bisimilar states are at distance zero.

        s not bisimilar to t  ⇒  d(s, t) > 0

    A difference that first shows after n steps is discounted by c_Tⁿ, so d may be very small.
    """
    return Outcome(
        hypotheses={"c_r > 0": c_r > 0, "c_t > 0": c_t > 0},
        lhs=d[bisimilar(mdp) == 0] > 0,
        relation="==",
        rhs=True,
    )


@separation.example
def a_single_reward_separates() -> Outcome:
    """A state that pays 1 once is c_R from a state that never pays."""
    return separation(drop(), reference_metric(drop(), c_r=C_R, c_t=C_T), c_r=C_R, c_t=C_T)


@claim(
    "csr.definition-2-pseudometric",
    source="Definition 2",
    status=Status.REPAIRED,
    uses=("csr.definition-2", "csr.eq-37"),
    against=Against.SHIPPED,
)
def pseudometric(d: Array, *, error: float = EXACT) -> Outcome:
    """d is a pseudometric: distinct states may be at distance zero.

        |d(s, u) − d(t, u)| ≤ d(s, t)    for all s, t, u

    This is the triangle inequality. With a zero diagonal, u = s makes d symmetric.
    """
    return Outcome(lhs=np.abs(d[:, None] - d), rhs=d[..., None], tol=3 * error)


@pseudometric.tight
def three_rewards_in_a_row() -> Outcome:
    """Absorbing states that pay 0, ¼ and 1 lie on a line."""
    return pseudometric(reference_metric(absorbing(0, 0.25, 1), c_r=C_R, c_t=C_T))


@claim(
    "csr.definition-2-scale",
    source="Definition 2",
    status=Status.REPAIRED,
    uses=("csr.definition-2",),
    against=Against.SHIPPED,
)
def linear_in_reward(d: Array, scaled: Array, *, factor: float, error: float = EXACT) -> Outcome:
    """c_R only sets the unit of distance.

        multiplying c_R, or all rewards, by λ multiplies d by |λ|

    Adding a constant to all rewards changes nothing. So the paper's condition c_R + c_T < 1
    restricts nothing but the unit.
    """
    return Outcome(lhs=scaled, relation="==", rhs=abs(factor) * d, tol=(1 + abs(factor)) * error)


@linear_in_reward.example
def weights_that_sum_past_one() -> Outcome:
    """c_R = 3 gives sixty times the metric of c_R = 0.05."""
    d, scaled = (reference_metric(absorbing(0, 1), c_r=c_r, c_t=C_T) for c_r in (C_R, 3))
    return linear_in_reward(d, scaled, factor=3 / C_R)


@claim(
    "csr.definition-2-order",
    source="Definition 2, Lemma 1",
    status=Status.REPAIRED,
    uses=("csr.definition-2", "csr.lemma-1"),
    against=Against.SHIPPED,
)
def grows_with_order(
    d_p: Array, d_q: Array, *, p: float, q: float, error: float = EXACT
) -> Outcome:
    """The metric grows with p, so p = 1 gives the best bounds on values.

        d_p(s, t) ≤ d_q(s, t)    for 1 ≤ p ≤ q

    By Lemma 1 each step of T keeps the order, and so does the limit.
    """
    return Outcome(hypotheses={"1 <= p <= q": 1 <= p <= q}, lhs=d_p, rhs=d_q, tol=2 * error)


@grows_with_order.tight
def certain_moves_ignore_the_order() -> Outcome:
    """In a deterministic MDP, every p gives the same metric."""
    d_1, d_3 = (reference_metric(absorbing(0, 1), c_r=C_R, c_t=C_T, p=p) for p in (1, 3))
    return grows_with_order(d_1, d_3, p=1, q=3)


@claim(
    "csr.lemma-8",
    source="Lemma 8",
    status=Status.AS_PRINTED,
    uses=("csr.definition-2", "csr.lemma-2"),
    against=Against.SHIPPED,
)
def bounded_diameter(
    mdp: FiniteMDP, d: Array, *, c_r: float, c_t: float, error: float = EXACT
) -> Outcome:
    """No two states are further apart than the best and the worst reward, kept up for ever.

        d(s, t) ≤ c_R (r_max − r_min) / (1 − c_T)

    Here and in all later claims, d is the metric of csr.definition-2.
    """
    return Outcome(
        hypotheses={"0 <= c_t < 1": 0 <= c_t < 1},
        lhs=d,
        rhs=c_r * mdp.reward_span / (1 - c_t),
        tol=error,
    )


@bounded_diameter.tight
def best_and_worst_for_ever() -> Outcome:
    """Absorbing states that pay 0 and 1."""
    mdp = absorbing(0, 1)
    return bounded_diameter(mdp, reference_metric(mdp, c_r=C_R, c_t=C_T), c_r=C_R, c_t=C_T)


@claim(
    "csr.lemma-4",
    source="Lemma 4",
    status=Status.REPAIRED,
    uses=("csr.lemma-8",),
    against=Against.SHIPPED,
)
def bounded_model_diameter(
    model: FiniteMDP,
    d_model: Array,
    *,
    reward_range: tuple[float, float],
    c_r: float,
    c_t: float,
    error: float = EXACT,
) -> Outcome:
    """The metric of a learned model obeys the same bound, if its rewards stay in range.

        d̂(s, t) ≤ c_R (r_max − r_min) / (1 − c_T)

    The paper restricts only where the model moves. A learned reward can leave [r_min, r_max]
    and take d̂ with it, so it must be clipped.
    """
    low, high = reward_range
    values, probs = model.reward_laws
    in_range = not probs[..., (values < low) | (values > high)].any()
    return Outcome(
        hypotheses={"0 <= c_t < 1": 0 <= c_t < 1, "the model's rewards are in range": in_range},
        lhs=d_model,
        rhs=c_r * (high - low) / (1 - c_t),
        tol=error,
    )


@bounded_model_diameter.tight
def model_uses_the_whole_range() -> Outcome:
    """A model of absorbing states that pay 0 and 1."""
    model = absorbing(0, 1)
    d_model = reference_metric(model, c_r=C_R, c_t=C_T)
    return bounded_model_diameter(model, d_model, reward_range=(0, 1), c_r=C_R, c_t=C_T)


@claim(
    "csr.eq-61-printed",
    source="Eq. 61",
    status=Status.REFUTED,
    repair="csr.eq-61",
    grade=Grade.SLIP,
)
def reward_gap_printed(mdp: FiniteMDP, d: Array, *, p: float = 1) -> Outcome:
    """Reward laws are no further apart than the diameter of the states.

        W_p(r_sa, r_ta) ≤ diam(S; d)

    Rewards are |r − r′| apart here, as the proof of Lemma 8 takes them. Measured by d itself
    they would meet the bound, but then d = 0 (csr.definition-2-printed).

    The diameter is proportional to c_R, and distances between rewards are not. Only p > 1 uses
    this line, and the theorems take p = 1.
    """
    return Outcome(lhs=reward_gaps(mdp, p), rhs=d.max())


@reward_gap_printed.counterexample
def rewards_wider_than_the_diameter() -> Outcome:
    """Absorbing states that pay 0 and 1: the rewards are 1 apart, and the diameter is ½."""
    mdp = absorbing(0, 1)
    return reward_gap_printed(mdp, reference_metric(mdp, c_r=C_R, c_t=C_T))


@claim("csr.eq-61", source="Eq. 61", status=Status.REPAIRED, against=Against.SHIPPED)
def reward_gap(mdp: FiniteMDP, gaps: Array) -> Outcome:
    """Reward laws are no further apart than the range of rewards.

        W_p(r_sa, r_ta) ≤ r_max − r_min

    The repaired Lemma 5 needs neither form.
    """
    return Outcome(lhs=gaps, rhs=mdp.reward_span)


@reward_gap.tight
def extreme_rewards() -> Outcome:
    """Sure rewards of 0 and 1."""
    return reward_gap(absorbing(0, 1), reward_gaps(absorbing(0, 1)))
