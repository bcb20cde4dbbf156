"""Hypothesis strategies for the cases that the claims speak of."""

from worldlemma_spec.strategies.actions import (
    fields,
    linear_actions,
    permutation_actions,
    symmetries,
)
from worldlemma_spec.strategies.encoders import (
    bump_encoders,
    injective_matrices,
    networks,
    rotations,
    wide_matrices,
)
from worldlemma_spec.strategies.latent_models import (
    abstractions,
    close_abstractions,
    distinct_points,
    exact_abstractions,
    lipschitz_mdps,
)
from worldlemma_spec.strategies.latents import codings, correlation_matrices, gaussian_samples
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
from worldlemma_spec.strategies.rollouts import rollouts
from worldlemma_spec.strategies.runs import calibration_windows, training_runs

__all__ = [
    "abstractions",
    "bump_encoders",
    "calibration_windows",
    "close_abstractions",
    "codings",
    "correlation_matrices",
    "deterministic_mdps",
    "discrete_laws",
    "distinct_points",
    "duplicated_mdps",
    "exact_abstractions",
    "fields",
    "finite_mdps",
    "garnet_mdps",
    "gaussian_mixtures",
    "gaussian_samples",
    "gaussians",
    "injective_matrices",
    "linear_actions",
    "lipschitz_mdps",
    "masses",
    "networks",
    "partitions",
    "permutation_actions",
    "perturbed_models",
    "policies",
    "pseudometrics",
    "reward_law_mdps",
    "rippled_gaussians",
    "rollouts",
    "rotations",
    "sparse_reward_mdps",
    "state_weights",
    "symmetries",
    "training_runs",
    "wide_matrices",
]
