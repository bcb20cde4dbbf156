"""The spec's references match values computed independently, and refuse invalid input."""

import json
from pathlib import Path

import numpy as np
import pytest

from worldlemma_spec.csr import diffusion, reference, values, wasserstein
from worldlemma_spec.laws import DiscreteLaw, Gaussian, standard_points
from worldlemma_spec.mdp import FiniteMDP, abstract_mdp, optimal_values, policy_chain, policy_values
from worldlemma_spec.transport import law_distance

CASES = json.loads((Path(__file__).parents[2] / "golden" / "csr.json").read_text())["cases"]


def golden(kind):
    cases = [case for case in CASES if case["kind"] == kind]
    assert cases
    rows = [pytest.param(c["inputs"], c["expected"], c["atol"], id=c["id"]) for c in cases]
    return pytest.mark.parametrize(("given", "expected", "atol"), rows)


def assert_matches(found, expected, atol):
    assert found.keys() == expected.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=atol, err_msg=name)


def metric(mdp, given):
    return reference.reference_metric(mdp, c_r=given["c_r"], c_t=given["c_t"], p=given["p"])


@golden("bisimulation")
def test_metric_and_values(given, expected, atol):
    mdp = FiniteMDP(given["P"], given["R"], given["gamma"])
    found = {"d": metric(mdp, given), "v_star": optimal_values(mdp)}
    if "policy" in given:
        found["v_pi"] = policy_values(mdp, given["policy"])
        found["d_pi"] = metric(policy_chain(mdp, given["policy"]), given)
    if "classes" in expected:
        found["classes"] = reference.bisimilar(mdp).argmax(axis=1)
    assert_matches(found, expected, atol)


@golden("bisimulation_reward_laws")
def test_reward_laws(given, expected, atol):
    mdp = FiniteMDP.with_reward_laws(given["P"], given["reward_values"], given["reward_probs"], 0.9)
    means = FiniteMDP(mdp.transitions, mdp.rewards, 0.9)
    assert_matches(
        {"d": metric(mdp, given), "d_mean_rewards": metric(means, given)}, expected, atol
    )


@golden("aggregation")
def test_aggregation(given, expected, atol):
    mdp, labels = FiniteMDP(given["P"], given["R"], given["gamma"]), np.array(given["labels"])
    d, weights = metric(mdp, given), {"c_r": given["c_r"], "c_t": given["c_t"]}
    by_diameter = values.aggregation_error(mdp, labels, given["xi"], d, **weights)
    by_spread = values.weighted_aggregation_error(mdp, labels, given["xi"], d, **weights)
    found = {
        "d": d,
        "v_star": optimal_values(mdp),
        "v_star_aggregated": optimal_values(abstract_mdp(mdp, labels, given["xi"])),
        "max_gap": np.max(by_diameter.lhs),
        "bound_cell_diameter": by_diameter.rhs,
        "bound_cell_average": by_spread.rhs,
    }
    assert_matches(found, expected, atol)


@golden("gaussian_w2")
def test_gaussian_distances(given, expected, atol):
    pairs = [
        (Gaussian(pair["mean1"], pair["cov1"]), Gaussian(pair["mean2"], pair["cov2"]))
        for pair in given["pairs"]
    ]
    found = {
        "w2_squared": [wasserstein.gaussian_distance(0, *pair).rhs for pair in pairs],
        "eq19_as_printed": [wasserstein.gaussian_distance_printed(0, *pair).rhs for pair in pairs],
    }
    assert_matches(found, expected, atol)


@golden("wasserstein")
def test_discrete_distances(given, expected, atol):
    laws = DiscreteLaw(given["x"], given["a"]), DiscreteLaw(given["y"], given["b"])
    assert_matches({"w": [law_distance(*laws, p=p) for p in given["p"]]}, expected, atol)


@golden("schedule")
def test_noise_intensities(given, expected, atol):
    rows = zip(
        given["noise_std"], expected["delta_nearest"], expected["delta_continuous"], strict=True
    )
    for noise_std, nearest, continuous in rows:
        diffusion.intensity_matches_noise(nearest, noise_std).assert_holds()
        diffusion.sensor_level(np.exp(-continuous), noise_std).assert_holds()


@golden("denoising")
def test_denoising_errors(given, expected, atol):
    clean, noise_std = Gaussian(0, given["clean_std"] ** 2), given["noise_std"]
    z, noise = np.hsplit(standard_points(2), 2)
    signal = clean.transform(z)
    noisy = signal + noise_std * noise
    best = clean.posterior_mean(noisy, noise_std)
    printed = diffusion.law_of_the_printed_estimate(clean, clean, noise_std=noise_std).rhs[1, 0]
    found = {
        "alpha_bar": diffusion.sensor_level(0, noise_std).rhs,
        "mse_raw": np.mean((noisy - signal) ** 2),
        "mse_eq3": printed - signal.var(),
        "var_eq3": printed,
        "mse_posterior_mean": np.mean((best - signal) ** 2),
        "var_posterior_mean": best.var(),
    }
    assert_matches(found, expected, atol)


STAY = [[[1, 0]], [[0, 1]]]
INVALID = {
    "sum to one": lambda: FiniteMDP([[[1, 1]], [[0, 1]]], [[0], [0]], 0.5),
    "non-negative": lambda: FiniteMDP([[[np.nan, 1]], [[0, 1]]], [[0], [0]], 0.5),
    "must have shape": lambda: FiniteMDP(STAY, [0, 0], 0.5),
    "finite": lambda: FiniteMDP(STAY, [[0], [np.inf]], 0.5),
    "gamma": lambda: FiniteMDP(STAY, [[0], [0]], 1),
    "means of the reward laws": lambda: FiniteMDP(STAY, [[0], [0]], 0.5, [0, 1], STAY),
    "policy": lambda: policy_values(FiniteMDP(STAY, [[0], [0]], 0.5), [0, 0]),
    "c_t": lambda: reference.reference_metric(FiniteMDP(STAY, [[0], [1]], 0.5), c_r=1, c_t=1),
    "semi-definite": lambda: Gaussian([0, 0], [[1, 2], [2, 1]]),
    "masses": lambda: DiscreteLaw([0, 1], [0.5, 0.6]),
}


@pytest.mark.parametrize(("message", "build"), INVALID.items(), ids=INVALID)
def test_invalid_input_is_refused(message, build):
    with pytest.raises(ValueError, match=message):
        build()
