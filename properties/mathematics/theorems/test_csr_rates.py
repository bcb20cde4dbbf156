"""The lemmas behind the CSR-ADM paper's rates. They are pure mathematics, with no code to call."""

import numpy as np
import pytest
from hypothesis import strategies as st

from worldlemma_spec import Outcome, for_all
from worldlemma_spec.csr import networks, regularity, sampling, score_matching
from worldlemma_spec.csr.score_matching import GaussianSignal
from worldlemma_spec.strategies import pseudometrics, rippled_gaussians
from worldlemma_spec.strategies.laws import lattice

POINTS = np.linspace(-3, 3, 13)
levels = st.integers(1, 19).map(lambda twentieths: twentieths / 20)
deviations = st.sampled_from([0.5, 0.25, 1.0, 2.0])


@for_all(law=rippled_gaussians(), alpha_bar=levels)
def test_diffusion_keeps_the_gaussian_envelope(law, alpha_bar):
    height = np.sqrt(law.precision / (2 * np.pi))
    bounds = {
        "lower": height * (1 - abs(law.amplitude)),
        "upper": height * (1 + abs(law.amplitude)),
    }
    step = {"c_2": law.precision, "alpha_bar": alpha_bar}
    yield regularity.gaussian_envelope(law.density, POINTS, c_2=law.precision, **bounds)
    yield regularity.envelope_is_kept(law.ripple, POINTS, **step)
    yield regularity.bounds_are_rescaled(law.ripple, POINTS, **step, **bounds)
    convolved = regularity.diffused_density(law.density, POINTS, alpha_bar)
    yield Outcome(lhs=law.diffused(alpha_bar).density(POINTS), relation="==", rhs=convolved)


@for_all(first=rippled_gaussians(), second=rippled_gaussians(), b=levels)
def test_holder_norm_bounds_products(first, second, b):
    return regularity.holder_norm(first.ripple, second.density, POINTS, b=b)


@for_all(law=rippled_gaussians(), alpha_bar=levels)
def test_laws_that_are_not_gaussian_mix_as_fast(law, alpha_bar):
    at_start, at_end = map(sampling.divergence_from_standard, (law, law.diffused(alpha_bar)))
    return sampling.mixing(at_start, at_end, steps=-np.log(alpha_bar))


@for_all(frequency=st.integers(1, 10), noise_std=deviations, effort=0.5)
def test_noise_hides_detail(frequency, noise_std):
    return sampling.noise_hides_detail(frequency, noise_std=noise_std)


@for_all(signal=st.builds(GaussianSignal, clean_std=deviations, noise_std=deviations), effort=0.2)
def test_exact_losses_have_the_stated_minimisers(signal):
    # The mixture jumps at step delta, which costs the quadrature over steps about 1e-3.
    yield score_matching.printed_loss_learns_mixture(signal.printed_loss, signal, tol=3e-3)
    yield score_matching.corrected_loss_learns_clean_score(signal.corrected_loss, signal, tol=1e-9)


def test_the_reference_sampler_is_not_what_refutes_consistency():
    signal = GaussianSignal()
    samples = sampling.reverse_samples(signal.clean_score, signal)
    sampling.consistency_printed(samples, clean_std=signal.clean_std).assert_holds()


@for_all(log_n=st.integers(1, 99), b=deviations, d_s=st.integers(1, 9), d_a=st.integers(1, 9))
def test_exponents_add_up(log_n, b, d_s, d_a):
    n, dimension = np.exp(log_n), 2 * d_s + d_a
    yield sampling.proved_exponent(n, b=b, d_s=d_s, d_a=d_a)
    yield networks.network_size(n, b=b, dimension=dimension)
    yield sampling.rate_peaks_late(log_n, power=19 / 2, exponent=b / (dimension + 2 * b))
    yield networks.loss_is_bounded(1 / n, log_n)


@for_all(distances=pseudometrics(6), radius=deviations)
def test_covering_number_lies_between_two_packings(distances, radius):
    return networks.covering_and_packing(distances, radius)


@for_all(data=st.data(), depth=st.integers(1, 5), width=st.integers(1, 3), kappa=st.integers(2, 3))
def test_close_parameters_give_close_outputs(data, depth, width, kappa):
    # Mostly large, positive parameters: those keep the units alive and come near the bound.
    shape = (depth, width, width + 1)
    first = kappa * (1 - data.draw(lattice(shape, 0, 5)) / 4)
    second = first - data.draw(lattice(shape, 0, 2)) / 64
    x = data.draw(lattice((width,), -3, 3))
    return networks.close_parameters_close_outputs(first, second, x, kappa=kappa)


def test_narrow_networks_exceed_the_bound():
    ones = np.ones((6, 1, 2))
    outcome = networks.close_parameters_close_outputs(ones, ones - 1e-6, np.ones(1), kappa=1)
    assert outcome.unmet == ["kappa W >= 2"]
    assert np.divide(*outcome.worst()) == pytest.approx(1.5, rel=1e-4)
