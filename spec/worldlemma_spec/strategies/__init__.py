"""Hypothesis strategies for the cases that the claims speak of."""

from worldlemma_spec.strategies.laws import (
    discrete_laws,
    gaussian_mixtures,
    gaussians,
    masses,
    pseudometrics,
    rippled_gaussians,
)
from worldlemma_spec.strategies.mdps import (
    deterministic_mdps,
    duplicated_mdps,
    finite_mdps,
    garnet_mdps,
    partitions,
    perturbed_models,
    policies,
    reward_law_mdps,
    sparse_reward_mdps,
    state_weights,
)

__all__ = [
    "deterministic_mdps",
    "discrete_laws",
    "duplicated_mdps",
    "finite_mdps",
    "garnet_mdps",
    "gaussian_mixtures",
    "gaussians",
    "masses",
    "partitions",
    "perturbed_models",
    "policies",
    "pseudometrics",
    "reward_law_mdps",
    "rippled_gaussians",
    "sparse_reward_mdps",
    "state_weights",
]
