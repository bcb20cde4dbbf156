"""The metric bounds the value gap

The metric is worth having because it bounds differences in value, and so bounds what is lost by
merging nearby states. The paper states these bounds for V^π, but its metric and its proofs
(Eq. 12, 27) maximise over actions, so what they establish concerns V*.

A partition gives each state a cell (`labels`). Ṽ* is the optimal value of the MDP on cells,
whose rewards and transitions are averaged with weights ξ.

Notation:
    s, t, a    states, and an action
    r, P, γ    the reward, the law of the next state, and the discount
    V*, V^π    the optimal value, and the value of the policy π
    d, d^π     the bisimulation metric, and that of the chain which π makes
    c_R, c_T   its weights on rewards and on transitions
    T, B       one backup of distances, and of optimal values
    C, ξ       a cell of states, and the weights with which its states are averaged
    R̃, P̃, Ṽ*   the rewards, moves and optimal values of the MDP on cells
    2ε         the largest distance within a cell
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.csr.instances import C_R, C_T, absorbing, drop, fork, twins
from worldlemma_spec.csr.reference import (
    EXACT,
    aggregation_gap,
    cell_diameter,
    cells_are_clusters,
    reference_metric,
    reference_operator,
)
from worldlemma_spec.mdp import (
    FiniteMDP,
    Labels,
    abstract_mdp,
    action_values,
    cell_laws,
    optimal_values,
    policy_chain,
    policy_values,
    value_range,
)
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.statement import Against, Grade, Status, claim


@claim(
    "csr.theorem-1-printed",
    source="Theorem 1",
    status=Status.REFUTED,
    repair="csr.theorem-1",
    grade=Grade.MISSING_HYPOTHESIS,
    uses=("csr.eq-18", "csr.eq-31-printed", "csr.lemma-1"),
)
def value_gap_printed(
    mdp: FiniteMDP, policy: ArrayLike, d: Array, *, c_r: float, c_t: float
) -> Outcome:
    """States close in the bisimulation metric have close values under any policy.

        c_R |V^π(s) − V^π(t)| ≤ d(s, t)

    The theorem calls Eq. 12 an on-policy metric, but no policy appears in it. Its proof treats V*.

    π must be optimal, or the metric must be π's own. Eq. 12 compares the same action in both
    states, and a policy may act differently in two bisimilar states.
    """
    v = policy_values(mdp, policy)
    return Outcome(
        hypotheses={"gamma <= c_t": mdp.gamma <= c_t, "0 < c_r < 1 - c_t": 0 < c_r < 1 - c_t},
        lhs=c_r * np.abs(v[:, None] - v),
        rhs=d,
        tol=EXACT,
    )


@value_gap_printed.counterexample
def twins_treated_differently() -> Outcome:
    """Two absorbing states offer rewards 0 and 1, and π chooses differently: V^π = (0, 10)."""
    d = reference_metric(twins(), c_r=C_R, c_t=C_T)
    return value_gap_printed(twins(), [[1, 0], [0, 1]], d, c_r=C_R, c_t=C_T)


@claim(
    "csr.theorem-1",
    source="Theorem 1",
    status=Status.REPAIRED,
    uses=("csr.eq-29", "csr.assumption-3"),
    against=Against.SHIPPED,
)
def value_gap(mdp: FiniteMDP, d: Array, *, c_r: float, c_t: float, error: float = EXACT) -> Outcome:
    """States close in the bisimulation metric have close optimal values.

        c_R |V*(s) − V*(t)| ≤ d(s, t)    for all s, t and any p ≥ 1

    Value iteration and metric iteration both start at zero, each step keeps the bound
    (csr.eq-29), and so do their limits. c_T ≥ γ is needed, since the metric must look at least
    as far ahead as the value does. c_R + c_T < 1 is not.
    """
    v = optimal_values(mdp)
    return Outcome(
        hypotheses={"gamma <= c_t < 1": mdp.gamma <= c_t < 1, "c_r > 0": c_r > 0},
        lhs=c_r * np.abs(v[:, None] - v),
        rhs=d,
        trivial_rhs=c_r * value_range(mdp) * (1 - np.eye(mdp.states)),
        tol=error,
    )


@value_gap.tight
def absorbing_states() -> Outcome:
    """Absorbing states that pay 0 and 1, with c_T = γ: both sides are c_R / (1 − γ)."""
    mdp = absorbing(0, 1)
    return value_gap(mdp, reference_metric(mdp, c_r=C_R, c_t=C_T), c_r=C_R, c_t=C_T)


@claim(
    "csr.eq-29",
    source="Eq. 27-31",
    status=Status.REPAIRED,
    uses=("csr.eq-18", "csr.eq-28"),
    against=Against.SHIPPED,
)
def induction_step(
    mdp: FiniteMDP, v: Array, x: Array, tx: Array, *, c_r: float, c_t: float
) -> Outcome:
    """One backup of values and distances keeps the value bound.

        c_R |v(s) − v(t)| ≤ x(s, t)  ⇒  c_R |B v(s) − B v(t)| ≤ (T x)(s, t)

    B is the optimality backup, and the bound is over all pairs on both sides. For each action,
    mean rewards differ by at most their W₁, and c_R v is 1-Lipschitz, so its means at the next
    step differ by at most W₁(x) (csr.eq-18). Add the two, then take one maximum.
    """
    backed_up = action_values(mdp, v).max(axis=1)
    lipschitz = (c_r * np.abs(v[:, None] - v) <= x + 1e-12).all()
    return Outcome(
        hypotheses={"gamma <= c_t": mdp.gamma <= c_t, "c_r v is 1-Lipschitz under x": lipschitz},
        lhs=c_r * np.abs(backed_up[:, None] - backed_up),
        rhs=tx,
        tol=EXACT,
    )


@induction_step.tight
def second_backup_of_absorbing_states() -> Outcome:
    """Absorbing states that pay 0 and 1, after one step: both sides become c_R (1 + γ)."""
    mdp, x = absorbing(0, 1), C_R * (1 - np.eye(2))
    tx = reference_operator(mdp, x, c_r=C_R, c_t=C_T)
    return induction_step(mdp, np.array([0.0, 1.0]), x, tx, c_r=C_R, c_t=C_T)


@claim(
    "csr.theorem-1-on-policy",
    source="Theorem 1",
    status=Status.REPAIRED,
    uses=("csr.theorem-1",),
    against=Against.SHIPPED,
)
def on_policy_value_gap(
    mdp: FiniteMDP, policy: ArrayLike, d_pi: Array, *, c_r: float, c_t: float, error: float = EXACT
) -> Outcome:
    """A policy's own metric bounds its values.

        c_R |V^π(s) − V^π(t)| ≤ d^π(s, t)

    d^π is the metric of the chain whose rewards and transitions are averaged under π. That
    chain has one action, so this is csr.theorem-1 applied to it.
    """
    v = policy_values(mdp, policy)
    return Outcome(
        hypotheses={"gamma <= c_t < 1": mdp.gamma <= c_t < 1, "c_r > 0": c_r > 0},
        lhs=c_r * np.abs(v[:, None] - v),
        rhs=d_pi,
        trivial_rhs=c_r * value_range(mdp) * (1 - np.eye(mdp.states)),
        tol=error,
    )


@on_policy_value_gap.tight
def twins_told_apart_by_the_policy() -> Outcome:
    """The counterexample to the printed theorem: d^π = ½ where d = 0."""
    policy = [[1, 0], [0, 1]]
    d_pi = reference_metric(policy_chain(twins(), policy), c_r=C_R, c_t=C_T)
    return on_policy_value_gap(twins(), policy, d_pi, c_r=C_R, c_t=C_T)


@claim(
    "csr.theorem-1-blind-policy",
    source="Theorem 1",
    status=Status.REPAIRED,
    uses=("csr.theorem-1-on-policy",),
    against=Against.SHIPPED,
)
def blind_policy_value_gap(
    mdp: FiniteMDP, policy: Array, d: Array, *, c_r: float, c_t: float, error: float = EXACT
) -> Outcome:
    """The printed bound does hold for a policy that ignores the state.

        c_R |V^π(s) − V^π(t)| ≤ d(s, t)    if π(a | s) is the same for all s

    Both states then take each action equally often, so d^π ≤ d.
    """
    v = policy_values(mdp, policy)
    return Outcome(
        hypotheses={
            "gamma <= c_t < 1": mdp.gamma <= c_t < 1,
            "the policy ignores the state": (policy == policy[0]).all(),
        },
        lhs=c_r * np.abs(v[:, None] - v),
        rhs=d,
        trivial_rhs=c_r * value_range(mdp) * (1 - np.eye(mdp.states)),
        tol=error,
    )


@blind_policy_value_gap.tight
def uniform_policy_on_absorbing_states() -> Outcome:
    """Absorbing states that pay 0 and 1 under either of two actions."""
    mdp = absorbing([0, 0], [1, 1])
    d = reference_metric(mdp, c_r=C_R, c_t=C_T)
    return blind_policy_value_gap(mdp, np.full((2, 2), 0.5), d, c_r=C_R, c_t=C_T)


@claim("csr.eq-45", source="Eq. 45, 46", status=Status.AS_PRINTED, against=Against.SHIPPED)
def averaged_mdp(
    mdp: FiniteMDP, labels: Labels, weights: ArrayLike, abstract: FiniteMDP
) -> Outcome:
    """The MDP on cells averages rewards and transitions within each cell.

        R̃(C, a) = Σ_{s ∈ C} ξ(s) R(s, a) / ξ(C)
        P̃(C′ | C, a) = Σ_{s ∈ C} ξ(s) P(C′ | s, a) / ξ(C)

    A state may have no weight, as long as its cell has some.
    """
    expected = abstract_mdp(mdp, labels, weights)
    return Outcome(
        lhs=np.dstack([abstract.rewards, abstract.transitions]),
        relation="==",
        rhs=np.dstack([expected.rewards, expected.transitions]),
    )


@averaged_mdp.example
def one_reward_becomes_a_steady_one() -> Outcome:
    """A state that pays 1 once, merged with weight ¾ into one that never pays."""
    return averaged_mdp(drop(), np.array([0, 0]), [1, 3], absorbing(0.75))


@claim(
    "csr.lemma-3-printed",
    source="Lemma 3",
    status=Status.REFUTED,
    repair="csr.lemma-3",
    grade=Grade.MISSING_HYPOTHESIS,
    uses=("csr.eq-45", "csr.theorem-1-printed", "csr.lemma-3-chained", "csr.eq-31-printed"),
)
def aggregation_error_printed(
    mdp: FiniteMDP, labels: Labels, weights: ArrayLike, d: Array, *, c_r: float, c_t: float
) -> Outcome:
    """Merging states within 2ε costs little value, for any c_R + c_T < 1.

        |V(s) − Ṽ(cell of s)| ≤ 2ε / (c_R (1 − γ))

    It omits c_T ≥ γ, which its proof uses: a short-sighted metric merges states whose futures
    differ. It fails for optimal values too.
    """
    width = cell_diameter(d, labels)
    return Outcome(
        hypotheses={
            "0 < c_r < 1 - c_t": 0 < c_r < 1 - c_t,
            "same cell iff d <= 2 eps": cells_are_clusters(d, labels),
        },
        lhs=aggregation_gap(mdp, abstract_mdp(mdp, labels, weights), labels),
        rhs=width / (c_r * (1 - mdp.gamma)),
    )


@aggregation_error_printed.counterexample
def short_sighted_metric() -> Outcome:
    """Two states pay ½, then 0 or 1 for ever. At c_T = 0.1, γ = 0.9: gap 4.5, bound 1.11."""
    d = reference_metric(fork(), c_r=0.5, c_t=0.1)
    labels = np.array([0, 0, 1, 2])
    return aggregation_error_printed(fork(), labels, np.ones(4), d, c_r=0.5, c_t=0.1)


@claim("csr.lemma-3-chained", source="Lemma 3, Theorem 2", status=Status.PREMISE)
def nearness_is_transitive(d: Array, *, threshold: float) -> Outcome:
    """Being within 2ε sorts the states into cells.

        d(s, t) ≤ 2ε  and  d(t, u) ≤ 2ε    ⇒    d(s, u) ≤ 2ε

    The lemma assumes "same cell if and only if d ≤ 2ε", which takes well separated clusters.
    Otherwise no such partition exists, and following chains of near states makes cells wider
    than 2ε. csr.lemma-3 asks only for narrow cells, which complete linkage always gives.
    """
    near = d <= threshold
    return Outcome(lhs=d[near @ near], rhs=threshold)


@nearness_is_transitive.example
def two_clusters_of_states() -> Outcome:
    """Absorbing states that pay 0, 0.1 and 1, with 2ε = 0.1."""
    d = reference_metric(absorbing(0, 0.1, 1), c_r=C_R, c_t=C_T)
    return nearness_is_transitive(d, threshold=0.1)


@nearness_is_transitive.counterexample
def three_states_in_a_chain() -> Outcome:
    """Absorbing states that pay 0, ½ and 1 are ¼ from their neighbours, and the ends ½ apart."""
    d = reference_metric(absorbing(0, 0.5, 1), c_r=C_R, c_t=C_T)
    return nearness_is_transitive(d, threshold=0.3)


@claim(
    "csr.lemma-3",
    source="Lemma 3",
    status=Status.REPAIRED,
    uses=("csr.lemma-3-weighted",),
    against=Against.TRAINED,
)
def aggregation_error(
    mdp: FiniteMDP,
    labels: Labels,
    weights: ArrayLike,
    d: Array,
    *,
    c_r: float,
    c_t: float,
    error: float = EXACT,
) -> Outcome:
    """Merging states into cells of diameter at most 2ε costs little optimal value.

        |V*(s) − Ṽ*(cell of s)| ≤ 2ε / (c_R (1 − γ))

    This holds for any partition and any weights, with 2ε the largest distance within a cell.
    One backup errs by at most 2ε / c_R, and the errors of all later steps add up as a
    geometric series in γ.
    """
    horizon = 1 / (c_r * (1 - mdp.gamma))
    return Outcome(
        hypotheses={"gamma <= c_t < 1": mdp.gamma <= c_t < 1, "c_r > 0": c_r > 0},
        lhs=aggregation_gap(mdp, abstract_mdp(mdp, labels, weights), labels),
        rhs=horizon * cell_diameter(d, labels),
        trivial_rhs=value_range(mdp),
        tol=horizon * error,
    )


@aggregation_error.tight
def one_reward_mistaken_for_many() -> Outcome:
    """A state that pays 1 once stands for the state that never pays: both sides are 10."""
    d = reference_metric(drop(), c_r=C_R, c_t=C_T)
    return aggregation_error(drop(), np.array([0, 0]), [0, 1], d, c_r=C_R, c_t=C_T)


@claim(
    "csr.lemma-3-weighted",
    source="Lemma 3, Eq. 51",
    status=Status.REPAIRED,
    uses=("csr.eq-45", "csr.theorem-1", "csr.eq-18"),
    against=Against.TRAINED,
)
def weighted_aggregation_error(
    mdp: FiniteMDP,
    labels: Labels,
    weights: ArrayLike,
    d: Array,
    *,
    c_r: float,
    c_t: float,
    error: float = EXACT,
) -> Outcome:
    """The diameter can be replaced by the mean distance to one's own cell, which is no larger.

        |V*(s) − Ṽ*(cell of s)| ≤ max_t E_{z ~ ξ in the cell of t} d(t, z) / (c_R (1 − γ))

    The paper's proof reaches this one line before it rounds the mean up to 2ε.
    """
    horizon = 1 / (c_r * (1 - mdp.gamma))
    spread = (cell_laws(labels, weights)[labels] * d).sum(axis=1)
    return Outcome(
        hypotheses={"gamma <= c_t < 1": mdp.gamma <= c_t < 1, "c_r > 0": c_r > 0},
        lhs=aggregation_gap(mdp, abstract_mdp(mdp, labels, weights), labels),
        rhs=horizon * spread.max(),
        trivial_rhs=value_range(mdp),
        tol=horizon * error,
    )


@weighted_aggregation_error.tight
def tight_for_uneven_weights() -> Outcome:
    """The same two states with weight ¾ on the one that pays: both sides are 7.5."""
    d = reference_metric(drop(), c_r=C_R, c_t=C_T)
    return weighted_aggregation_error(drop(), np.array([0, 0]), [1, 3], d, c_r=C_R, c_t=C_T)
