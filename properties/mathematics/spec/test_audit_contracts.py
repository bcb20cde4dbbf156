"""The auditing contracts accept right implementations, and reject each planted wrong one."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.linalg import expm

import worldlemma_spec as spec
from worldlemma_spec.audit.dependence import printed_tc
from worldlemma_spec.audit.probes import probe_lengths


def tc_by_regression(z):
    """The chain rule: each unit's information about the units before it."""
    centred = z - z.mean(axis=0)
    unexplained = np.abs(np.diag(np.linalg.qr(centred, mode="r")))
    return np.log(np.linalg.norm(centred, axis=0) / unexplained).sum()


def tc_less_a_shuffled_null(z):
    return tc_by_regression(z) - tc_by_regression(np.random.default_rng(0).permuted(z, axis=0))


def half_log_det(matrix):
    return -np.linalg.slogdet(matrix)[1] / 2


def shrunk_tc(z, shrinkage):
    return half_log_det((1 - shrinkage) * np.corrcoef(z.T) + shrinkage * np.eye(z.shape[1]))


def uncentred_tc(z):
    unit = z / np.linalg.norm(z, axis=0)
    return half_log_det(unit.T @ unit)


def pairwise_tc(z):
    return -np.log1p(-(np.triu(np.corrcoef(z.T), 1) ** 2)).sum() / 2


def centres_in_place(z):
    z -= z.mean(axis=0)
    return tc_by_regression(z)


def differences(encoder, point, step=1e-5):
    steps = step * np.eye(len(point))
    return (encoder(point + steps) - encoder(point - steps)).T / (2 * step)


def norm_of_differences(encoder, point, order=2, step=1e-5):
    return np.linalg.norm(differences(encoder, point, step), order)


def norm_by_autograd(encoder, point):
    jacobian = torch.autograd.functional.jacobian(encoder, torch.tensor(point))
    return torch.linalg.matrix_norm(jacobian, 2)


def power_iteration(encoder, point, steps=400, start=None):
    jacobian = differences(encoder, point)
    v = np.random.default_rng(0).standard_normal(len(point)) if start is None else start(len(point))
    for _ in range(steps):
        v = jacobian.T @ (jacobian @ v)
        v /= np.linalg.norm(v) or 1
    return np.linalg.norm(jacobian @ v)


def zeroes_the_encoder(encoder, point):
    encoder.weights[0][:] = 0
    return 0.0


def residuals(encoder, inputs, generator, latent_generator, step=1e-4):
    """Undo the latent action, and differentiate what is left."""
    ahead, behind = (
        encoder(inputs @ expm(t * generator).T) @ expm(-t * latent_generator).T
        for t in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def lee(*case, step=1e-4):
    return np.linalg.norm(residuals(*case, step), axis=1).mean()


def lee_by_autograd(encoder, inputs, generator, latent_generator):
    x, tangent = torch.tensor(inputs), torch.tensor(inputs @ generator.T)
    z, dz = torch.autograd.functional.jvp(encoder, x, tangent)
    return (dz - z @ torch.tensor(latent_generator).T).norm(dim=1).mean()


def calibrate(gaps, rhs, *, guard=0.0, method="inverted_cdf", **replaced):
    scores = gaps / (rhs + guard)
    median, most = np.quantile(scores, [0.5, 0.9], method=method)
    fit = gaps @ rhs / (rhs @ rhs)
    betas = {"beta_star": scores.max(), "beta_50": median, "beta_90": most, "beta_fit": fit}
    return betas | {name: change(betas[name], gaps, rhs) for name, change in replaced.items()}


def times(factor, function):
    return lambda *arguments: factor * function(*arguments)


def calibrate_off_by(factor, name):
    return partial(calibrate, **{name: lambda beta, gaps, rhs: factor * beta})


RIGHT = {
    "total_correlation": {
        "plug-in": tc_by_regression,
        "less a shuffled null": tc_less_a_shuffled_null,
        "lightly shrunk": partial(shrunk_tc, shrinkage=1e-3),
        "float32": lambda z: tc_by_regression(z.astype(np.float32)),
    },
    "lipschitz": {
        "finite differences": norm_of_differences,
        "autograd": norm_by_autograd,
        "power iteration": power_iteration,
    },
    "equivariance": {"finite differences": lee, "autograd": lee_by_autograd},
    "calibration": {"exact": calibrate, "with the paper's guard": partial(calibrate, guard=1e-8)},
}

WRONG = {
    "total_correlation": {
        "1% high": times(1.01, tc_by_regression),
        "1% low": times(0.99, tc_by_regression),
        "debiased, 1% high": times(1.01, tc_less_a_shuffled_null),
        "0.01 nats high": lambda z: tc_by_regression(z) + 0.01,
        "as printed": printed_tc,
        "as printed, halved": times(0.5, printed_tc),
        "no half": times(2, tc_by_regression),
        "in bits": times(1 / math.log(2), tc_by_regression),
        "per unit": lambda z: tc_by_regression(z) / z.shape[1],
        "covariance for correlation": lambda z: half_log_det(np.cov(z.T)),
        "not centred": uncentred_tc,
        "pairs only": pairwise_tc,
        "signs dropped": lambda z: half_log_det(np.abs(np.corrcoef(z.T))),
        "heavily shrunk": partial(shrunk_tc, shrinkage=0.05),
        "first eight units": lambda z: tc_by_regression(z[:, :8]),
        "always zero": lambda z: 0.0,
        "centres in place": centres_in_place,
    },
    "lipschitz": {
        "1% high": times(1.01, norm_of_differences),
        "1% low": times(0.99, norm_of_differences),
        "random probes": lambda f, x: probe_lengths(differences(f, x)).max(),
        "Frobenius norm": partial(norm_of_differences, order="fro"),
        "row-sum norm": partial(norm_of_differences, order=np.inf),
        "smallest singular value": partial(norm_of_differences, order=-2),
        "squared": lambda f, x: norm_of_differences(f, x) ** 2,
        "product of layer norms": lambda f, x: math.prod(np.linalg.norm(w, 2) for w in f.weights),
        "at the origin": lambda f, x: norm_of_differences(f, 0 * x),
        "coarse differences": partial(norm_of_differences, step=0.5),
        "three power steps": partial(power_iteration, steps=3),
        "power iteration from ones": partial(power_iteration, start=np.ones),
        "zeroes the encoder": zeroes_the_encoder,
    },
    "equivariance": {
        "1% high": times(1.01, lee),
        "1% low": times(0.99, lee),
        "as printed: no latent action": lambda f, x, g, a: lee(f, x, g, 0 * a),
        "latent action reversed": lambda f, x, g, a: lee(f, x, g, -a),
        "latent action transposed": lambda f, x, g, a: lee(f, x, g, a.T),
        "input action transposed": lambda f, x, g, a: lee(f, x, g.T, a),
        "divides by ε, not 2ε": times(2, lee),
        "root mean square": lambda *case: np.sqrt((residuals(*case) ** 2).sum(axis=1).mean()),
        "largest": lambda *case: np.linalg.norm(residuals(*case), axis=1).max(),
        "norm of the mean": lambda *case: np.linalg.norm(residuals(*case).mean(axis=0)),
        "coarse differences": partial(lee, step=0.3),
        "always zero": lambda *case: 0.0,
    },
    "calibration": {
        "β* 1% high": calibrate_off_by(1.01, "beta_star"),
        "β* 1% low": calibrate_off_by(0.99, "beta_star"),
        "β₅₀ 1% high": calibrate_off_by(1.01, "beta_50"),
        "β₉₀ 1% low": calibrate_off_by(0.99, "beta_90"),
        "fit 1% high": calibrate_off_by(1.01, "beta_fit"),
        "interpolated percentiles": partial(calibrate, method="linear"),
        "rank rounded up": partial(calibrate, method="higher"),
        "rank rounded down": partial(calibrate, method="lower"),
        "large guard": partial(calibrate, guard=1e-3),
        "ratio of maxima": partial(calibrate, beta_star=lambda _, g, r: g.max() / r.max()),
        "ratio of means": partial(calibrate, beta_fit=lambda _, g, r: g.mean() / r.mean()),
        "sorted apart": lambda gaps, rhs: calibrate(np.sort(gaps), np.sort(rhs)),
        "β* alone": lambda gaps, rhs: (gaps / rhs).max(),
    },
}


def each(functions):
    cases = [
        pytest.param(contract, function, id=f"{contract}: {name}")
        for contract, named in functions.items()
        for name, function in named.items()
    ]
    return pytest.mark.parametrize(("contract", "function"), cases)


@each(RIGHT)
def test_a_right_implementation_passes(contract, function):
    spec.check(function, contract=contract, cases=12).assert_passed()


@each(WRONG)
def test_a_wrong_implementation_is_rejected(contract, function):
    (failure,) = spec.check(function, contract=contract, shrink=False, fail_fast=True).failures
    if function in (centres_in_place, zeroes_the_encoder, WRONG["calibration"]["β* alone"]):
        assert failure.outcome is None
    else:
        assert failure.outcome.violated  # for its answer, and not for a slip in planting it


def test_the_smallest_wrong_sample_is_two_units():
    result = spec.check(times(2, tc_by_regression), contract="total_correlation", fail_fast=True)
    assert result.failures[0].inputs["sample"].correlation.shape == (2, 2)


def test_random_probes_are_named_whatever_their_seed():
    def probes(encoder, point):
        return probe_lengths(differences(encoder, point), seed=5).max()

    result = spec.check(probes, contract="lipschitz", clauses=["many_dimensions"], shrink=False)
    assert "random probes" in result.failures[0].mistakes[0].name


def test_a_missing_field_is_named_beside_those_returned():
    result = spec.check(
        lambda *window: dict.fromkeys(["b" * 70, "beta_star"]), contract="calibration"
    )
    assert f"the keys {'b' * 70}, beta_star; the contract needs" in result.failures[1].reason
    assert result.failures[1].reason.endswith("'beta_50'")
