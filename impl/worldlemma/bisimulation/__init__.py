"""Exact bisimulation metrics of finite MDPs, state aggregation, and bounds on what it costs.

Shape letters: S states, A actions, C cells of a partition, K reward values.
"""

from worldlemma.bisimulation.abstraction import abstract_mdp, aggregate
from worldlemma.bisimulation.bounds import (
    AggregationBound,
    LearnedAggregationBound,
    ModelErrors,
    PolicyGapBound,
    aggregation_bound,
    learned_aggregation_bound,
    metric_error_bound,
    model_errors,
    policy_gap_bound,
)
from worldlemma.bisimulation.certificate import ValueCertificate, certify_values
from worldlemma.bisimulation.couplings import ConvergenceError
from worldlemma.bisimulation.mdp import MDP, RewardLaws, as_mdp
from worldlemma.bisimulation.metric import (
    Solution,
    bisimulation_metric,
    bisimulation_operator,
    solve_bisimulation,
)
from worldlemma.bisimulation.transport import wasserstein
from worldlemma.bisimulation.values import optimal_policy, optimal_values, policy_values

__all__ = [
    "MDP",
    "AggregationBound",
    "ConvergenceError",
    "LearnedAggregationBound",
    "ModelErrors",
    "PolicyGapBound",
    "RewardLaws",
    "Solution",
    "ValueCertificate",
    "abstract_mdp",
    "aggregate",
    "aggregation_bound",
    "as_mdp",
    "bisimulation_metric",
    "bisimulation_operator",
    "certify_values",
    "learned_aggregation_bound",
    "metric_error_bound",
    "model_errors",
    "optimal_policy",
    "optimal_values",
    "policy_gap_bound",
    "policy_values",
    "solve_bisimulation",
    "wasserstein",
]
