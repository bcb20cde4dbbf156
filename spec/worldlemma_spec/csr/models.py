"""The value gap under a learned model

In practice the metric comes from a learned model, and an encoder only approximates that. Three
errors enter, each the largest over states and actions.

Notation:
    d, d̂, d̂_ζ                     the true metric, the model's, and the distances of the encoder ζ
    c_R, c_T, γ                 the metric's weights on rewards and on transitions, and the discount
    E_φ = max W_p(|·|)(r_sa, r̂_sa)   the error of the model's rewards
    E_θ = max W_p(d)(P_sa, P̂_sa)     the error of its transitions, in the true metric
    E_ζ = ‖d̂_ζ − d̂‖∞              the error of the encoder's distances, against the model's metric
    2ε̂                               the largest learned distance within a cell
    s, ŝ                             a state, and the estimate of it
    V*, Ṽ*                           the optimal values of the true MDP, and of the MDP on cells
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.csr.instances import C_R, C_T, absorbing, drop, fork
from worldlemma_spec.csr.reference import (
    EXACT,
    ModelErrors,
    aggregation_gap,
    cell_diameter,
    cells_are_clusters,
    model_errors,
    reference_metric,
)
from worldlemma_spec.mdp import (
    FiniteMDP,
    Labels,
    abstract_mdp,
    action_values,
    deterministic_mdp,
    optimal_values,
    policy_values,
    value_range,
)
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.statement import Against, Grade, Status, claim


@claim(
    "csr.lemma-5-printed",
    source="Lemma 5",
    status=Status.REFUTED,
    repair="csr.lemma-5",
    grade=Grade.SLIP,
    uses=("csr.eq-37", "csr.eq-61-printed", "csr.lemma-4"),
)
def metric_error_printed(
    mdp: FiniteMDP, model: FiniteMDP, d: Array, d_model: Array, *, c_r: float, c_t: float, p: float
) -> Outcome:
    """Model errors measured in W₁ bound the error of the metric of any order p.

        ‖d − d̂‖∞ ≤ [ 2 c_R E_φ + 2 c_T E_θ + (c_R + c_T)(a_p − 1) diam(d) ] / (1 − (c_R + c_T) a_p)
        a_p = 2^(1 − 1/p)

    The errors are defined with W₁, and Eq. 56 and 57 need them in W_p. A rare large mistake is
    small in the first and large in the second. The theorems use only p = 1, where the two agree.
    """
    errors, a_p = model_errors(mdp, model, d, p=1), 2 ** (1 - 1 / p)
    one_step = 2 * c_r * errors.reward + 2 * c_t * errors.transition
    return Outcome(
        hypotheses={"(c_r + c_t) a_p < 1": (c_r + c_t) * a_p < 1},
        lhs=np.abs(d - d_model),
        rhs=(one_step + (c_r + c_t) * (a_p - 1) * d.max()) / (1 - (c_r + c_t) * a_p),
        tol=2 * EXACT,
    )


@metric_error_printed.counterexample
def a_rare_reward() -> Outcome:
    """No reward is ever paid, but the model pays 1 in one state, one time in 100; p = 2."""
    mdp = absorbing(0, 0)
    model = FiniteMDP.with_reward_laws(mdp.transitions, [0, 1], [[[1.0, 0]], [[0.99, 0.01]]], 0.9)
    d, d_model = (reference_metric(m, c_r=0.05, c_t=0.05, p=2) for m in (mdp, model))
    return metric_error_printed(mdp, model, d, d_model, c_r=0.05, c_t=0.05, p=2)


def metric_error_bound(errors: ModelErrors, *, c_r: float, c_t: float) -> float:
    """(2 c_R E_φ + 2 c_T E_θ) / (1 − c_T): the right side of Lemma 5, and a term of Theorem 2."""
    return (2 * c_r * errors.reward + 2 * c_t * errors.transition) / (1 - c_t)


def _widest(*mdps: FiniteMDP, c_r: float, c_t: float) -> float:
    """The trivial bound on the gap between two metrics: the larger diameter that Lemma 8 allows."""
    return c_r * max(mdp.reward_span for mdp in mdps) / (1 - c_t)


@claim(
    "csr.lemma-5",
    source="Lemma 5",
    status=Status.REPAIRED,
    uses=("csr.eq-37", "csr.remark-1-certificate"),
    against=Against.SHIPPED,
)
def metric_error(
    mdp: FiniteMDP,
    model: FiniteMDP,
    d: Array,
    d_model: Array,
    *,
    c_r: float,
    c_t: float,
    p: float = 1,
    error: float = EXACT,
) -> Outcome:
    """A good model has nearly the true metric.

        ‖d − d̂‖∞ ≤ (2 c_R E_φ + 2 c_T E_θ) / (1 − c_T)    for every p, with errors of order p

    By the triangle inequality, the model's operator moves d by at most the numerator, and
    csr.remark-1-certificate does the rest. The paper's a_p and diameter term are not needed.
    """
    return Outcome(
        hypotheses={"0 <= c_t < 1": 0 <= c_t < 1, "p >= 1": p >= 1},
        lhs=np.abs(d - d_model),
        rhs=metric_error_bound(model_errors(mdp, model, d, p), c_r=c_r, c_t=c_t),
        trivial_rhs=_widest(mdp, model, c_r=c_r, c_t=c_t),
        tol=2 * error / (1 - c_t),  # the error of d also enters E_θ
    )


@metric_error.tight
def rewards_pulled_apart() -> Outcome:
    """Two absorbing states pay ½, and the model says 0.4 and 0.6: both sides are 0.1."""
    mdp, model = absorbing(0.5, 0.5), absorbing(0.4, 0.6)
    d, d_model = (reference_metric(m, c_r=C_R, c_t=C_T) for m in (mdp, model))
    return metric_error(mdp, model, d, d_model, c_r=C_R, c_t=C_T)


@metric_error.tight
def a_fork_that_the_model_misses() -> Outcome:
    """Two states pay ½, then 0 or 1 for ever; the model keeps them in place. Both are 0.45."""
    mdp, model = fork(), absorbing(0.5, 0.5, 0, 1)
    d, d_model = (reference_metric(m, c_r=C_R, c_t=C_T) for m in (mdp, model))
    return metric_error(mdp, model, d, d_model, c_r=C_R, c_t=C_T)


@claim(
    "csr.corollary-1",
    source="Corollary 1",
    status=Status.AS_PRINTED,
    uses=("csr.lemma-5",),
    against=Against.SHIPPED,
)
def first_order_metric_error(
    mdp: FiniteMDP,
    model: FiniteMDP,
    d: Array,
    d_model: Array,
    *,
    c_r: float,
    c_t: float,
    error: float = EXACT,
) -> Outcome:
    """For p = 1, the model's errors bound the error of the metric.

        ‖d − d̂‖∞ ≤ (2 c_R E_φ + 2 c_T E_θ) / (1 − c_R − c_T)

    It is loose: csr.lemma-5 is smaller by the factor (1 − c_R − c_T) / (1 − c_T).
    """
    errors = model_errors(mdp, model, d)
    horizon = 1 / (1 - c_r - c_t) if c_r + c_t < 1 else np.nan
    return Outcome(
        hypotheses={"c_r + c_t < 1": c_r + c_t < 1},
        lhs=np.abs(d - d_model),
        rhs=horizon * (2 * c_r * errors.reward + 2 * c_t * errors.transition),
        trivial_rhs=_widest(mdp, model, c_r=c_r, c_t=c_t),
        tol=horizon * 2 * error,
    )


@first_order_metric_error.example
def twice_the_true_error() -> Outcome:
    """Absorbing states pay ½, ½ and 1, and the model says 0.4, 0.6 and 1: 0.1 against 0.2."""
    mdp, model = absorbing(0.5, 0.5, 1), absorbing(0.4, 0.6, 1)
    d, d_model = (reference_metric(m, c_r=C_R, c_t=C_T) for m in (mdp, model))
    return first_order_metric_error(mdp, model, d, d_model, c_r=C_R, c_t=C_T)


@claim(
    "csr.theorem-2-printed",
    source="Theorem 2",
    status=Status.REFUTED,
    repair="csr.theorem-2",
    grade=Grade.MISSING_HYPOTHESIS,
    uses=("csr.lemma-3-printed", "csr.corollary-1"),
)
def learned_value_gap_printed(
    mdp: FiniteMDP, policy: Array, labels: Labels, d: Array, *, c_r: float, c_t: float
) -> Outcome:
    """Under any policy, the value of a state is close to the value of its learned cell.

        |V^π(s) − Ṽ^π(ζ(ŝ))|
            ≤ [ 2ε̂ + E_ζ + (2 c_R E_φ + 2 c_T E_θ) / (1 − c_R − c_T) ] / (c_R (1 − γ))

    This checks the case of an exact model and encoder. However Ṽ^π is defined, it gives a cell
    one number, which misses some state by half the range of V^π in the cell.

    π must be optimal, as the proof and the text before the theorem take it. Acting alike within
    each cell is not enough, since π may act differently in the nearby cells that come next.
    """
    v, first_of_cell = policy_values(mdp, policy), (labels[:, None] == labels).argmax(axis=1)
    return Outcome(
        hypotheses={
            "gamma <= c_t": mdp.gamma <= c_t,
            "0 < c_r < 1 - c_t": 0 < c_r < 1 - c_t,
            "rewards in [0, 1]": 0 <= mdp.rewards.min() <= mdp.rewards.max() <= 1,
            "same cell iff d <= 2 eps": cells_are_clusters(d, labels),
            "π depends only on the cell": np.array_equal(policy, policy[first_of_cell]),
        },
        lhs=cell_diameter(np.abs(v[:, None] - v), labels) / 2,
        rhs=cell_diameter(d, labels) / (c_r * (1 - mdp.gamma)),
    )


@learned_value_gap_printed.counterexample
def one_cell_two_futures() -> Outcome:
    """Two states share a cell, and lead to two nearly bisimilar states that do not. π takes the
    bad action in one of those and the good one in the other: a gap of 4.5, and a bound of 0.9.
    """
    rewards = np.array([[0.5, 0.5], [0.5, 0.5], [0, 1], [0.01, 1]])
    mdp = deterministic_mdp([[2, 2], [3, 3], [2, 2], [3, 3]], rewards, 0.9)
    d = reference_metric(mdp, c_r=C_R, c_t=C_T)
    policy, labels = np.eye(2)[[0, 0, 0, 1]], np.array([0, 0, 1, 2])
    return learned_value_gap_printed(mdp, policy, labels, d, c_r=C_R, c_t=C_T)


@claim(
    "csr.theorem-2",
    source="Theorem 2, Eq. 36",
    status=Status.REPAIRED,
    uses=("csr.lemma-3", "csr.lemma-5"),
    against=Against.TRAINED,
)
def learned_value_gap(
    mdp: FiniteMDP,
    model: FiniteMDP,
    labels: Labels,
    weights: ArrayLike,
    *,
    d: Array,
    d_model: Array,
    d_encoder: Array,
    c_r: float,
    c_t: float,
    error: float = EXACT,
) -> Outcome:
    """Cells that are small in a learned metric lose little optimal value.

        |V*(s) − Ṽ*(cell of s)|
            ≤ [ 2ε̂ + E_ζ + (2 c_R E_φ + 2 c_T E_θ) / (1 − c_T) ] / (c_R (1 − γ))

    Here p = 1, and 2ε̂ is the largest distance within a cell under the encoder's d̂_ζ. The
    bracket bounds the true diameter of a cell, by csr.lemma-5, and csr.lemma-3 does the rest.
    It holds whether Ṽ* averages the true MDP or the model; both are checked.

    The encoder and the partition are separate things. The paper's "ζ(s) = ζ(t) iff
    |ζ(s) − ζ(t)| ≤ 2ε̂" asks one map to be both.
    """
    horizon = 1 / (c_r * (1 - mdp.gamma))
    encoder_error = np.abs(d_encoder - d_model).max()
    model_error = metric_error_bound(model_errors(mdp, model, d), c_r=c_r, c_t=c_t)
    abstracts = [abstract_mdp(source, labels, weights) for source in (mdp, model)]
    return Outcome(
        hypotheses={"gamma <= c_t < 1": mdp.gamma <= c_t < 1, "c_r > 0": c_r > 0},
        lhs=[aggregation_gap(mdp, abstract, labels) for abstract in abstracts],
        rhs=horizon * (cell_diameter(d_encoder, labels) + encoder_error + model_error),
        trivial_rhs=value_range(mdp, model),
        tol=horizon * 2 * error / (1 - c_t),
    )


def _merge_drop(encoder_scale: float) -> Outcome:
    """Both states of `drop` in one cell, an exact model, and d̂_ζ a multiple of d."""
    mdp, labels = drop(), np.array([0, 0])
    d = reference_metric(mdp, c_r=C_R, c_t=C_T)
    return learned_value_gap(
        mdp, mdp, labels, [0, 1], d=d, d_model=d, d_encoder=encoder_scale * d, c_r=C_R, c_t=C_T
    )


@learned_value_gap.tight
def exact_encoder() -> Outcome:
    """The tight case of csr.lemma-3, with no error: the whole bound is the term in 2ε̂."""
    return _merge_drop(encoder_scale=1)


@learned_value_gap.tight
def collapsed_encoder() -> Outcome:
    """The same, with an encoder that maps both states to one point: the whole bound is E_ζ."""
    return _merge_drop(encoder_scale=0)


@claim(
    "csr.theorem-2-estimate",
    source="Theorem 2",
    status=Status.REPAIRED,
    uses=("csr.theorem-1", "csr.theorem-2"),
    against=Against.SHIPPED,
)
def estimated_state_gap(
    mdp: FiniteMDP, cell_values: Array, d: Array, *, c_r: float, c_t: float, error: float = EXACT
) -> Outcome:
    """Mistaking the state s for ŝ adds d(s, ŝ) / c_R to the gap.

        |V*(s) − Ṽ*(cell of ŝ)| ≤ d(s, ŝ) / c_R + max_t |V*(t) − Ṽ*(cell of t)|

    `cell_values[t]` is Ṽ*(cell of t), and csr.theorem-2 bounds the last term. The paper's proof
    takes s to lie in the cell of its estimate. Its statement instead counts the mistake as part
    of E_φ and E_θ, but then Theorem 3 cannot drive those to zero: no amount of training data
    removes the noise from a single observation.
    """
    v = optimal_values(mdp)
    return Outcome(
        hypotheses={"gamma <= c_t < 1": mdp.gamma <= c_t < 1, "c_r > 0": c_r > 0},
        lhs=np.abs(v[:, None] - cell_values),
        rhs=d / c_r + np.abs(v - cell_values).max(),
        tol=error / c_r,
    )


@estimated_state_gap.tight
def exact_model_wrong_state() -> Outcome:
    """Absorbing states that pay 0 and 1, each its own cell: taking one for the other costs 10."""
    mdp = absorbing(0, 1)
    d = reference_metric(mdp, c_r=C_R, c_t=C_T)
    return estimated_state_gap(mdp, optimal_values(mdp), d, c_r=C_R, c_t=C_T)


@claim(
    "csr.theorem-2-residual", source="Theorem 2", status=Status.REPAIRED, against=Against.TRAINED
)
def residual_certificate(mdp: FiniteMDP, values: Array) -> Outcome:
    """One backup in the true MDP bounds the error of any values, with no metric at all.

        u + γ min(u − v) / (1 − γ) ≤ V* ≤ u + γ max(u − v) / (1 − γ),    u = B v

    v is Ṽ*(cell of s), and B the optimality backup. B keeps order, and B(v + c) = Bv + γc. So the
    k-th further backup moves every value by between γᵏ min(u − v) and γᵏ max(u − v).

    Theorem 2 adds up the worst errors of three parts, each magnified by a horizon or two. This
    sees only the errors that reach the values, and only one horizon.
    """
    backed_up = action_values(mdp, values).max(axis=1)
    later = mdp.gamma / (1 - mdp.gamma) * (backed_up - values)
    ends = backed_up + np.array([[later.min()], [later.max()]])
    return Outcome(
        lhs=np.abs(optimal_values(mdp) - ends.mean(axis=0)),
        rhs=np.ptp(later) / 2,
        trivial_rhs=value_range(mdp) / 2,
        tol=1e-9,
        note="the distance from the middle of the interval",
    )


@residual_certificate.tight
def one_value_for_two_absorbing_states() -> Outcome:
    """Absorbing states pay 0 and 1, and v = 5 for both. V* lies at either end of its interval."""
    return residual_certificate(absorbing(0, 1), np.full(2, 5.0))


@claim(
    "csr.theorem-4-printed",
    source="Theorem 4",
    status=Status.REFUTED,
    repair="csr.theorem-2",
    grade=Grade.SLIP,
    uses=("csr.theorem-2-printed", "csr.theorem-3-printed", "csr.theorem-4-encoder"),
)
def limiting_value_gap_printed(
    mdp: FiniteMDP, labels: Labels, weights: ArrayLike, d: Array, *, c_r: float, c_t: float
) -> Outcome:
    """Once the errors of Theorem 2 vanish, the value gap is at most 2ε̂.

        |V*(s) − Ṽ*(cell of s)| ≤ 2ε̂ + (terms that vanish as n → ∞) / (c_R (1 − γ))

    No case meets all of Theorem 4's hypotheses: Theorem 2 needs rewards in [0, 1], and
    Assumption 2 gives them full support. That assumption serves only to make the errors vanish.
    So the check grants an exact model and encoder, and keeps every hypothesis of Theorem 2.

    In copying Theorem 2, it moves 2ε̂ outside the factor 1 / (c_R (1 − γ)).
    """
    return Outcome(
        hypotheses={
            "gamma <= c_t": mdp.gamma <= c_t,
            "0 < c_r < 1 - c_t": 0 < c_r < 1 - c_t,
            "rewards in [0, 1]": 0 <= mdp.rewards.min() <= mdp.rewards.max() <= 1,
            "same cell iff d <= 2 eps": cells_are_clusters(d, labels),
        },
        lhs=aggregation_gap(mdp, abstract_mdp(mdp, labels, weights), labels),
        rhs=cell_diameter(d, labels),
    )


@limiting_value_gap_printed.counterexample
def a_hundred_times_the_bound() -> Outcome:
    """A state that pays 1 once, merged evenly with one that never pays: gap 5, bound 0.05."""
    d = reference_metric(drop(), c_r=C_R, c_t=C_T)
    return limiting_value_gap_printed(drop(), np.array([0, 0]), [1, 1], d, c_r=C_R, c_t=C_T)
