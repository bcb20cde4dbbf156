"""Certified bounds on the value lost to an abstraction or an imperfect model.

Each bound is a paper's statement in corrected form, computed from measured errors. Arguments
named `true`, `model` and `abstract` are `MDP`s or Gymnasium toy-text environments.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.bisimulation import checks
from worldlemma.bisimulation.abstraction import cell_shares
from worldlemma.bisimulation.checks import Floats, Integers
from worldlemma.bisimulation.couplings import transport_distances
from worldlemma.bisimulation.mdp import MDP, as_mdp
from worldlemma.bisimulation.memory import explaining_memory
from worldlemma.bisimulation.metric import solve_bisimulation
from worldlemma.bisimulation.values import solve_mdp


@dataclass(frozen=True)
class AggregationBound:
    """Two bounds on max_s |V*(s) - V~*(cell(s))|, where V~* is optimal in the abstract MDP."""

    diameter: float
    """The largest distance within a cell: the paper's 2 epsilon."""
    by_diameter: float
    """diameter / (c_r (1 - gamma))."""
    by_spread: float
    """Never larger: a state's weighted mean distance to its cell replaces the diameter."""


@dataclass(frozen=True)
class ModelErrors:
    """A model's largest errors over all states and actions."""

    reward: float
    """W_p between true and modelled rewards: the paper's E_phi."""
    transition: float
    """W_p(d) between true and modelled next states: the paper's E_theta."""


@dataclass(frozen=True)
class LearnedAggregationBound:
    """A bound on max_s |V*(s) - V~*(cell(s))| for cells drawn from a learned metric."""

    bound: float
    diameter: float
    """The largest learned distance within a cell: the paper's 2 epsilon-hat."""
    learning_error: float
    """The largest gap between the learned distances and the model's metric: E_zeta."""
    errors: ModelErrors


@dataclass(frozen=True, eq=False)
class PolicyGapBound:
    """What is lost by acting in the true MDP with the abstract MDP's optimal policy."""

    policy: Integers
    """(S,): the action that policy takes in each true state."""
    reward_error: float
    """delta: the largest |r(s, a) - r~(cell(s), a)|."""
    transition_error: float
    """w: the largest W_1 between the true and the modelled law of the next cell."""
    lipschitz: float
    """L: the Lipschitz constant of the abstract optimal values."""
    error: float
    """e = delta + gamma L w."""
    value_bound: float
    """e / (1 - gamma), which bounds max_s |V*(s) - V~*(cell(s))|."""
    bound: float
    """2 e / (1 - gamma), which bounds max_s (V*(s) - V^policy(s))."""
    printed_bound: float
    """2 e / (1 - gamma)^2: the auditing paper's looser form of `bound`."""


@explaining_memory()
def aggregation_bound(
    d: Any,
    labels: Any,
    *,
    gamma: float,
    c_r: float = 0.1,
    c_t: float = 0.9,
    weights: Any = None,
    metric_error: float = 0.0,
) -> AggregationBound:
    """Bound the error in optimal values from merging states (CSR-ADM Lemma 3, corrected).

    The lemma omits the condition c_t >= gamma, without which it is false.

    Args:
        d: The max-over-actions metric (S, S), of any order p, computed with `c_r` and `c_t`.
        labels, weights: As given to `abstract_mdp`.
        metric_error: How far `d` may be from the true metric: `Solution.error_bound`.
    """
    scale = _value_scale(gamma, c_r, c_t)
    d = checks.distance_matrix(d, "d")
    labels = checks.indices(labels, "labels", len(d))
    slack = checks.at_least(metric_error, "metric_error", 0)
    diameter = _diameter(d, labels)
    spread = float((cell_shares(labels, weights)[labels] * d).sum(axis=1).max())
    return AggregationBound(diameter, (diameter + slack) / scale, (spread + slack) / scale)


@explaining_memory()
def model_errors(true: Any, model: Any, d: Any, p: float = 1) -> ModelErrors:
    """Measure a model on the same states and actions, with `d` the true MDP's metric (S, S).

    The CSR-ADM paper defines both errors with W_1, but its Lemma 5 needs them of order p.
    """
    true, model = _same_shape(true, model)
    d, p = checks.distance_matrix(d, "d", len(true.rewards)), checks.at_least(p, "p", 1)
    return ModelErrors(
        reward=_reward_error(true, model, p),
        transition=_largest_distance(true.transitions, model.transitions, d, p),
    )


def metric_error_bound(errors: ModelErrors, *, c_r: float = 0.1, c_t: float = 0.9) -> float:
    """Bound the gap between the true and the model's metric (CSR-ADM Lemma 5, corrected):

    |d - d^|_inf <= (2 c_r E_phi + 2 c_t E_theta) / (1 - c_t),  for every p.
    """
    c_r, c_t = checks.at_least(c_r, "c_r", 0), checks.discount(c_t, "c_t")
    return 2 * (c_r * errors.reward + c_t * errors.transition) / (1 - c_t)


@explaining_memory()
def learned_aggregation_bound(
    true: Any,
    model: Any,
    labels: Any,
    *,
    gamma: float,
    c_r: float = 0.1,
    c_t: float = 0.9,
    learned_distances: Any = None,
) -> LearnedAggregationBound:
    """Bound the value error of cells drawn from a learned model (CSR-ADM Theorem 2, corrected):

        [2 epsilon^ + E_zeta + (2 c_r E_phi + 2 c_t E_theta) / (1 - c_t)] / (c_r (1 - gamma))

    It holds whether the true MDP or the model is then aggregated, with any weights. The
    solver's own certified errors are added. The state is taken as known: mistaking s for s'
    adds d(s, s') / c_r.

    Args:
        learned_distances: An encoder's distances (S, S). By default, the model's exact metric.
    """
    scale = _value_scale(gamma, c_r, c_t)
    true, model = _same_shape(true, model)
    labels = checks.indices(labels, "labels", len(true.rewards))
    if learned_distances is not None:
        learned_distances = checks.distance_matrix(
            learned_distances, "learned_distances", len(labels)
        )
    exact = solve_bisimulation(true, c_r=c_r, c_t=c_t)
    modelled = solve_bisimulation(model, c_r=c_r, c_t=c_t)
    learned = modelled.distances if learned_distances is None else learned_distances

    errors = model_errors(true, model, exact.distances)
    moved = float(np.abs(true.transitions - model.transitions).sum(axis=-1).max()) / 2
    at_most = ModelErrors(errors.reward, errors.transition + moved * 2 * exact.error_bound)
    diameter = _diameter(learned, labels)
    learning_error = float(np.abs(learned - modelled.distances).max())
    total = diameter + learning_error + modelled.error_bound
    total += metric_error_bound(at_most, c_r=c_r, c_t=c_t)
    return LearnedAggregationBound(total / scale, diameter, learning_error, errors)


@explaining_memory()
def policy_gap_bound(
    true: Any, abstract: Any, labels: Any, *, gamma: float, latent_distances: Any = None
) -> PolicyGapBound:
    """Bound the return lost by planning in an abstract model (auditing paper, Theorem 2.5).

    This is the theorem's last step, from measured errors and with the sharp factor
    1 / (1 - gamma). It needs no bisimulation metric, and the abstract model can be any MDP.

    Args:
        labels: The abstract state (S,) of each true state.
        latent_distances: Distances (C, C) between abstract states. By default they are the
            gaps between abstract optimal values, which gives the smallest bound of any choice.
    """
    true, abstract, gamma = as_mdp(true), as_mdp(abstract), checks.discount(gamma, "gamma")
    (states, actions), (cells, abstract_actions) = true.rewards.shape, abstract.rewards.shape
    labels = checks.indices(labels, "labels", states)
    if labels.max() >= cells or actions != abstract_actions:
        raise InputError(
            f"The abstract MDP has {cells} states and {abstract_actions} actions. It needs a "
            f"state for every label up to {labels.max()}, and the true MDP's {actions} actions."
        )
    values, policy = solve_mdp(abstract, gamma)
    ground = np.abs(values[:, None] - values)
    if latent_distances is not None:
        ground = checks.distance_matrix(latent_distances, "latent_distances", cells)

    next_cells = true.transitions @ np.eye(cells)[labels]
    delta = float(np.abs(true.rewards - abstract.rewards[labels]).max())
    w = _largest_distance(next_cells, abstract.transitions[labels], ground, 1.0)
    lipschitz = _lipschitz(values, ground)
    error = delta + gamma * lipschitz * w if math.isfinite(lipschitz) else math.inf
    return PolicyGapBound(
        policy=policy[labels],
        reward_error=delta,
        transition_error=w,
        lipschitz=lipschitz,
        error=error,
        value_bound=error / (1 - gamma),
        bound=2 * error / (1 - gamma),
        printed_bound=2 * error / (1 - gamma) ** 2,
    )


def _value_scale(gamma: float, c_r: float, c_t: float) -> float:
    gamma, c_t = checks.discount(gamma, "gamma"), checks.discount(c_t, "c_t")
    if c_t < gamma or checks.at_least(c_r, "c_r", 0) == 0:
        raise InputError(
            f"A metric with c_r = {c_r} and c_t = {c_t} does not bound values at gamma = {gamma}. "
            "Compute it with c_r > 0 and c_t >= gamma."
        )
    return c_r * (1 - gamma)


def _diameter(d: Floats, labels: Integers) -> float:
    return float(d[labels[:, None] == labels].max())


def _same_shape(true: Any, model: Any) -> tuple[MDP, MDP]:
    true, model = as_mdp(true), as_mdp(model)
    shape = true.transitions.shape
    checks.require_shape(model.transitions, "The model's P", shape, "that of the true MDP")
    return true, model


def _largest_distance(these: Floats, those: Floats, ground: Floats, p: float) -> float:
    """The largest W_p between matching laws, which lie along the last axis."""
    laws = np.stack([these, those]).reshape(-1, these.shape[-1])
    rows = np.arange(len(laws) // 2)
    return float(transport_distances(laws, rows, rows + len(rows), ground, p).max())


def _reward_error(true: MDP, model: MDP, p: float) -> float:
    if true.reward_laws is None and model.reward_laws is None:
        return float(np.abs(true.rewards - model.rewards).max())
    largest = 0.0
    for where in np.ndindex(true.rewards.shape):
        (x, a), (y, b) = _reward_law(true, where), _reward_law(model, where)
        these, those = np.concatenate([a, 0 * b]), np.concatenate([0 * a, b])
        values = np.concatenate([x, y])
        ground = np.abs(values[:, None] - values)
        largest = max(largest, _largest_distance(these, those, ground, p))
    return largest


def _reward_law(mdp: MDP, where: tuple[int, ...]) -> tuple[Floats, Floats]:
    """The rewards that one state and action can give, and their probabilities."""
    if mdp.reward_laws is None:
        return np.array([mdp.rewards[where]]), np.ones(1)
    law = mdp.reward_laws.probabilities[where]
    return mdp.reward_laws.values[law > 0], law[law > 0]


def _lipschitz(values: Floats, ground: Floats) -> float:
    """Infinite when states at no distance differ in value by more than rounding."""
    gaps = np.abs(values[:, None] - values)
    if (gaps[ground == 0] > 1e-12 * np.abs(values).max()).any():
        return math.inf
    return float((gaps[ground > 0] / ground[ground > 0]).max(initial=0.0))
