"""The project's Wasserstein distances satisfy the CSR-ADM paper's claims about transport."""

import numpy as np
import torch
from hypothesis import strategies as st

from properties.mathematics.theorems.solver import law_distance, orders
from worldlemma.bisimulation import wasserstein
from worldlemma.csr.diffusion.losses import gaussian_w2
from worldlemma_spec import for_all
from worldlemma_spec.csr import wasserstein as claims
from worldlemma_spec.laws import Gaussian, common_support
from worldlemma_spec.strategies import discrete_laws, gaussians, masses, pseudometrics
from worldlemma_spec.transport import euclidean_distances

planar_laws = discrete_laws(dimension=2)


@for_all(a=masses(5), b=masses(5), ground=pseudometrics(5), p=orders)
def test_distance_equals_the_primal_and_both_duals(a, b, ground, p):
    w = wasserstein(a, b, ground, p=p)
    yield claims.cheapest_coupling(w, a, b, ground, p=p)
    yield claims.duality(w, a, b, ground, p=p)
    yield claims.lipschitz_duality(wasserstein(a, b, ground), a, b, ground)


def test_lipschitz_duality_needs_the_triangle_inequality():
    a, b, squared = [1, 0, 0], [0, 0, 1], euclidean_distances([0, 1, 2]) ** 2
    outcome = claims.lipschitz_duality(wasserstein(a, b, squared), a, b, squared)
    assert outcome.unmet == ["d is a pseudometric"]
    assert outcome.worst() == (4, 2)


@for_all(first=planar_laws, second=planar_laws, third=planar_laws, p=orders)
def test_orders_compare_and_distances_add(first, second, third, p):
    w_1, w_p, w_q = (law_distance(first, second, p=order) for order in (1, p, p + 1))
    diameter = euclidean_distances(common_support(first, second)[0]).max()
    legs = [law_distance(first, third, p=p), law_distance(third, second, p=p)]
    yield claims.increases_with_order(w_1, w_p, p=1, q=p)
    yield claims.increases_with_order(w_p, w_q, p=p, q=p + 1)
    yield claims.bounded_by_first_order(w_1, w_p, p=p, diameter=diameter)
    yield claims.triangle_inequality(w_p, legs)


@for_all(first=discrete_laws(heavy_tails=True), second=discrete_laws(heavy_tails=True))
def test_total_variation_controls_the_distance(first, second):
    w = law_distance(first, second)
    yield claims.controlled_by_variation(w, first, second)
    yield claims.controlled_on_bounded_support(w, first, second)


@for_all(data=st.data(), dimension=st.integers(1, 3), singular=st.booleans())
def test_transport_attains_the_gaussian_formula(data, dimension, singular):
    first, second = (data.draw(gaussians(dimension=dimension, singular=singular)) for _ in "ab")
    w = law_distance(*claims.matching_laws(first, second), p=2)
    return claims.gaussian_distance(w, first, second)


@for_all(first=gaussians(dimension=3), second=gaussians(dimension=3))
def test_the_filter_measures_diagonal_gaussians_correctly(first, second):
    laws = [Gaussian(law.mean, np.diag(law.covariance.diagonal())) for law in (first, second)]
    parts = [part for law in laws for part in (law.mean, np.sqrt(law.covariance.diagonal()))]
    return claims.gaussian_distance(float(gaussian_w2(*map(torch.tensor, parts))), *laws)
