"""The steps of EM for the mixture behind noisy samples, against brute force."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from worldlemma.csr.diffusion import deconvolution, gaps
from worldlemma.csr.diffusion.deconvolution import NoisyMixture

D = 4
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(D, D))).Q


def cloud(count, deviations, rotated=True, centre=0.0, seed=0):
    """Points (D, count)."""
    points = np.random.default_rng(seed).normal(size=(count, D)) * deviations
    return (centre + (points @ ROTATION if rotated else points)).T


def log_joint(mixture, points):
    parts = zip(*mixture[:3], strict=True)
    return np.array([np.log(w) + multivariate_normal(m, c).logpdf(points.T) for w, m, c in parts])


def floored(covariance):
    values, axes = np.linalg.eigh(covariance)
    return axes * np.maximum(values, 1) @ axes.T


def simplest(scatter, count, price):
    """The loss, parameters and covariance of the best sphere plus some rank, or diagonal."""
    values, axes = np.linalg.eigh(scatter)
    forms = [(D, np.diag(scatter.diagonal()))]
    for rank in range(D):
        kept = np.append(np.full(D - rank, values[: D - rank].mean()), values[D - rank :])
        forms.append((1 + sum(range(D, D - rank, -1)), axes * kept @ axes.T))
    rated = []
    for parameters, covariance in ((n, floored(c)) for n, c in forms):
        misfit = np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, scatter))
        rated.append((count * misfit / 2 + price * parameters, parameters, covariance))
    return min(rated, key=lambda each: each[0])


def hedged(target, scatter, count):
    departure = np.linalg.inv(target) @ scatter - np.eye(D)
    trust = max(0, 1 - D * (D + 1) / (count * np.trace(departure @ departure)))
    return floored((1 - trust) * target + trust * scatter)


CLOUDS = {
    "rank and diagonal": [cloud(300, [6, 3, 0.9, 0.8]), cloud(200, [1, 5, 2, 0.5], False, 9)],
    "shared": [cloud(90, [4, 1.5, 1.3, 1.1]), cloud(60, [4, 1.5, 1.3, 1.1], centre=9, seed=1)],
    "faint": [cloud(400, [1.35, 1.3, 1.2, 1.1]), cloud(400, [9, 5, 3, 1.5], centre=30)],
    "few": [cloud(4, [3, 3, 3, 3]), cloud(3, [2, 2, 1, 1], centre=5)],
}


@pytest.mark.parametrize("hedge", [False, True])
@pytest.mark.parametrize("clouds", CLOUDS.values(), ids=CLOUDS)
def test_the_m_step_takes_the_covariances_with_the_best_bic(clouds, hedge):
    points = np.hstack(clouds)
    first = np.arange(points.shape[1]) < clouds[0].shape[1]
    shares = np.abs(np.array([first, ~first]) - 0.001)
    counts, price = shares.sum(1), np.log(max(len(first), 8)) / 2
    scatters = [np.cov(points, aweights=share, bias=True) for share in shares]
    pooled = np.tensordot(counts, scatters, 1) / counts.sum(), counts.sum()
    options = [list(zip(scatters, counts, strict=True)), [pooled]]
    groups = min(options, key=lambda option: sum(simplest(*each, price)[0] for each in option))
    _, parameters, covariances = zip(*(simplest(*each, price) for each in groups), strict=True)
    if hedge:
        covariances = [hedged(c, *each) for c, each in zip(covariances, groups, strict=True)]

    slight = np.full(len(first), 2.9 / len(first))  # a component of under three points is dropped
    found = deconvolution._maximise(
        points, np.array([slight, *shares]), **{"hedged": True} if hedge else {}
    )
    np.testing.assert_allclose(found.weights, counts / counts.sum())
    np.testing.assert_allclose(found.means, shares @ points.T / counts[:, None])
    np.testing.assert_allclose(
        found.covariances, np.broadcast_to(covariances, (2, D, D)), atol=1e-9
    )
    assert found.cost == pytest.approx(price * (sum(parameters) + 2 * (D + 1)))


POINTS = np.hstack([cloud(70, [2, 1, 1, 1]), cloud(50, [1, 2, 1, 1], centre=1.5, seed=1)])
SHARES = softmax(np.array([[0.3], [0], [-0.3]]) * POINTS.sum(0), 0)
LAW = deconvolution._maximise(POINTS, SHARES)


def test_the_e_step_is_bayes_rule():
    joint, found = log_joint(LAW, POINTS), deconvolution._expect(POINTS, LAW)
    log_density = logsumexp(joint, 0) + D * np.log(2 * np.pi) / 2
    np.testing.assert_allclose(found.shares, softmax(joint, 0), atol=1e-12)
    np.testing.assert_allclose(found.log_density, log_density)
    assert found.merit == pytest.approx(log_density.sum() - LAW.cost)


def test_em_runs_for_its_iterations_or_until_it_gains_too_little():
    merits, shares = [], SHARES
    for _ in range(30):
        fit = deconvolution._expect(POINTS, deconvolution._maximise(POINTS, shares))
        merits.append(fit.merit)
        shares = fit.shares
    assert deconvolution._em(POINTS, SHARES, 3, -np.inf).merit == merits[2]
    assert (
        deconvolution._em(POINTS, SHARES, 30).merit == merits[1 + (np.diff(merits) < 0.3).argmax()]
    )


def test_merging_two_components_loses_what_their_joint_moments_lose():
    fit = deconvolution._expect(POINTS, LAW)
    share = fit.shares[0] + fit.shares[2]
    mean, scatter = np.average(POINTS, 1, share), np.cov(POINTS, aweights=share, bias=True)
    merged = (
        [share.mean(), LAW.weights[1]],
        [mean, LAW.means[1]],
        [floored(scatter), LAW.covariances[1]],
    )
    before, after = (logsumexp(log_joint(law, POINTS), 0).sum() for law in (LAW, merged))
    assert deconvolution._merging_loss(POINTS, fit, [0, 2]) == pytest.approx(before - after)
    joined = deconvolution._joined(np.eye(5), [(0, 3), (3, 4), (1, 0), (1, 2)])
    assert joined.tolist() == [[1, 0, 0, 1, 0], [0, 1, 1, 0, 0], [0, 0, 0, 0, 1]]


def test_the_search_finds_each_mode_once():
    random, modes = np.random.default_rng(0), np.array([[-7.0, 0], [0, 1], [6, -5], [7, 6]])
    rows = modes[random.choice(4, 1200, p=[0.4, 0.3, 0.2, 0.1])] + random.normal(size=(1200, 2))
    law = deconvolution.deconvolve(rows, random)
    order = law.means[:, 0].argsort()
    np.testing.assert_allclose(law.means[order], modes, atol=0.37)  # four sigma for the rarest
    np.testing.assert_allclose(law.covariances, [np.eye(2)] * 4, atol=0.12)


@pytest.mark.parametrize(("whole", "fits"), [(1000, 2), (999, 6)])
def test_missing_readings_are_drawn_from_their_law_given_the_rest(whole, fits, monkeypatch):
    """With under a quarter of the rows whole, EM starts from unrelated channels."""
    covariances = np.array([[[3, 1.5], [1.5, 4]], [[2, -0.8], [-0.8, 6]]])
    law, given = NoisyMixture(np.array([0.3, 0.7]), np.array([[0, 5], [2, -4]]), covariances, 0), []
    monkeypatch.setattr(gaps, "deconvolve", lambda rows, *_: given.append(rows.copy()) or law)
    rows = np.column_stack([np.full(4000, 0.5), np.where(np.arange(4000) < whole, 9, np.nan)])
    found, filled = gaps.deconvolve_with_gaps(rows, np.random.default_rng(0), None)
    assert (found, len(given)) == (law, fits)
    assert given[0].tolist() == [[0.5, 9]] * (whole if fits == 2 else 4000)
    np.testing.assert_array_equal(given[-1], filled)
    np.testing.assert_array_equal(filled[~np.isnan(rows)], rows[~np.isnan(rows)])
    grid = np.linspace(-20, 20, 801)
    chances = softmax(logsumexp(log_joint(law, np.array([0 * grid + 0.5, grid])), 0))
    drawn = np.mean(filled[whole:, 1, None] <= grid + 0.025, 0)
    assert abs(drawn - chances.cumsum()).max() < 0.036  # Kolmogorov's test at 0.1%


@pytest.mark.parametrize(("whole", "fits"), [(20, 2), (19, 6), (30, 1)])
def test_a_start_from_whole_rows_takes_ten_to_a_channel(whole, fits, monkeypatch):
    law, given = NoisyMixture(np.ones(1), np.zeros((1, 2)), 2 * np.eye(2)[None], 0), []
    monkeypatch.setattr(gaps, "deconvolve", lambda *arguments: given.append(arguments) or law)
    rows, random = np.ones((30, 2)), np.random.default_rng(0)
    rows[whole:, 0] = np.nan
    gaps.deconvolve_with_gaps(rows, random, print)
    assert [arguments[1:] for arguments in given] == [(random, print)] * fits
