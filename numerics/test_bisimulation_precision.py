"""Convergence rates of the bisimulation solver, and the effect of single precision."""

import numpy as np
import pytest
import torch

from properties.mathematics.bisimulation.instances import ABSORBING, garnet
from worldlemma import bisimulation as bi


def errors_of_iteration(P, R, c_t, p, steps):
    exact = bi.bisimulation_metric(P, R, c_t=c_t, p=p, tolerance=1e-10)
    d, errors = np.zeros_like(exact), []
    for _ in range(steps):
        errors.append(np.abs(d - exact).max())
        d = bi.bisimulation_operator(d, P, R, c_t=c_t, p=p)
    return np.array(errors)


@pytest.mark.parametrize("p", [1, 2, 5])
@pytest.mark.parametrize("c_t", [0.7, 0.99])
def test_iteration_converges_at_rate_c_t_and_no_faster_in_general(c_t, p):
    errors = errors_of_iteration(*garnet(10, 3, 3), c_t, p, steps=25)
    assert (errors[1:] <= c_t * errors[:-1] + 2e-10).all()
    errors = errors_of_iteration(*ABSORBING, c_t, p, steps=25)
    np.testing.assert_allclose(errors[1:] / errors[:-1], c_t, rtol=1e-5)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("c_t", [0.5, 0.9, 0.99, 0.9999])
def test_the_solver_needs_few_rounds_at_any_horizon(c_t, p):
    # Plain iteration needs 20 rounds at c_t = 0.5, and up to 200,000 at 0.9999.
    assert bi.solve_bisimulation(*garnet(30, 4, 4), c_t=c_t, p=p).rounds <= 15


@pytest.mark.parametrize("tolerance", [1e-1, 1e-3, 1e-6, 1e-9])
def test_the_true_error_lies_within_the_certificate(tolerance):
    P, R = garnet(30, 4, 4)
    exact = bi.solve_bisimulation(P, R, c_t=0.99, tolerance=1e-11)
    rough = bi.solve_bisimulation(P, R, c_t=0.99, tolerance=tolerance)
    assert rough.error_bound <= tolerance
    assert np.abs(rough.distances - exact.distances).max() <= rough.error_bound + 1e-11


@pytest.mark.parametrize("p", [1, 2])
def test_float32_input_moves_the_metric_only_as_far_as_its_rounding_allows(device, p):
    true = bi.as_mdp(*garnet(20, 3, 4))
    single = [
        torch.tensor(table, device=device).float() for table in (true.transitions, true.rewards)
    ]
    d = bi.bisimulation_metric(true, p=p, tolerance=1e-11)
    rounded = bi.bisimulation_metric(*single, p=p, tolerance=1e-11)
    allowed = bi.metric_error_bound(bi.model_errors(true, bi.as_mdp(*single), d, p))
    assert rounded.dtype == np.float64
    assert 0 < np.abs(rounded - d).max() <= min(allowed, 1e-6)
