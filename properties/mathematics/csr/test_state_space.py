"""EM for the linear model, against conditioning one joint Gaussian of all steps at once."""

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from worldlemma.csr import Episode
from worldlemma.csr.linear import noise, statespace
from worldlemma.csr.linear.statespace import StateSpace

S, D, A = 2, 3, 1
_random = np.random.default_rng(0)
MODEL = StateSpace(
    0.5 * _random.normal(size=(S, S + A + 1)),
    _random.normal(size=(D, S + 1)),
    np.array([[0.7, 0], [0.3, 0.5]]),
    np.diag([0.4, 0.9, 0.6]),
    np.array([0.5, -1]),
    np.array([[1.2, 0], [-0.4, 0.8]]),
)


def episodes(lengths, seed=1):
    """Of `MODEL`."""
    random, made = np.random.default_rng(seed), []
    for length in lengths:
        actions, rows = random.normal(size=(length, A)), []
        x = MODEL.initial_mean + MODEL.initial_root @ random.normal(size=S)
        for action in actions:
            rows.append(MODEL.readout @ [*x, 1] + MODEL.sensor_root @ random.normal(size=D))
            x = MODEL.dynamics @ [*x, *action, 1] + MODEL.process_root @ random.normal(size=S)
        made.append(Episode(np.array(rows), actions, np.zeros(length)))
    return made


def as_data(made, noise_std=None):
    steps = max(episode.steps for episode in made)
    columns = [(e.observations, np.insert(e.actions, A, 1, 1), np.ones((e.steps, 1))) for e in made]
    observations, inputs, present = (
        np.stack([np.pad(each, ((0, steps - len(each)), (0, 0))) for each in column], 1)
        for column in zip(*columns, strict=True)
    )
    return statespace._Data(observations, inputs, present[..., 0] > 0, noise_std)


def smoothed(model, episode):
    """The log-likelihood, and the mean (T, S) and covariance (T, S, T, S) of all the states."""
    steps, a = episode.steps, model.dynamics[:, :S]
    spread = np.linalg.inv(np.eye(steps * S) - np.kron(np.eye(steps, k=-1), a))
    drives = [model.dynamics[:, S:] @ [*action, 1] for action in episode.actions[:-1]]
    roots = spread @ block_diag(model.initial_root, *[model.process_root] * (steps - 1))
    mean, covariance = spread @ np.concatenate([model.initial_mean, *drives]), roots @ roots.T
    read = np.kron(np.eye(steps), model.readout[:, :S])
    errors = (episode.observations - model.readout[:, S]).ravel() - read @ mean
    total = read @ covariance @ read.T
    total += np.kron(np.eye(steps), model.sensor_root @ model.sensor_root.T)
    gain = covariance @ read.T @ np.linalg.inv(total)
    likelihood = multivariate_normal(cov=total).logpdf(errors) + len(errors) * np.log(2 * np.pi) / 2
    posterior = (covariance - gain @ read @ covariance).reshape(steps, S, steps, S)
    return likelihood, (mean + gain @ errors).reshape(steps, S), posterior


def regressed(means, covariances, outputs):
    """Of the first `outputs` entries of some Gaussian vectors on the others, in expectation."""
    moments = np.mean([np.outer(m, m) + c for m, c in zip(means, covariances, strict=True)], 0)
    weights = moments[:outputs, outputs:] @ np.linalg.inv(moments[outputs:, outputs:])
    return weights, moments[:outputs, :outputs] - weights @ moments[outputs:, :outputs]


@pytest.mark.parametrize("noise_std", [None, np.array([0.6, 0.3, 0.8])])
def test_a_step_of_em_maximises_the_expected_log_likelihood(noise_std):
    made, moves, reads = episodes([7, 1, 4, 7, 2]), [], []
    likelihoods, means, covariances = zip(*(smoothed(MODEL, e) for e in made), strict=True)
    for episode, mean, covariance in zip(made, means, covariances, strict=True):
        for t in range(episode.steps):
            doubt = block_diag(np.zeros((D, D)), covariance[t, :, t], 0)
            reads.append(([*episode.observations[t], *mean[t], 1], doubt))
            if t:
                pair = covariance[[t, t - 1]][:, :, [t, t - 1]].reshape(2 * S, 2 * S)
                row = [*mean[t], *mean[t - 1], *episode.actions[t - 1], 1]
                moves.append((row, np.pad(pair, (0, A + 1))))
    dynamics, process = regressed(*zip(*moves, strict=True), S)
    readout, sensor = regressed(*zip(*reads, strict=True), D)
    if noise_std is None:
        sensor = np.diag(sensor.diagonal())
    else:
        values, axes = np.linalg.eigh(sensor / noise_std / noise_std[:, None])
        assert values[0] < 1 < values[-1]
        sensor = noise_std[:, None] * (axes * values.clip(1) @ axes.T) * noise_std
    starts = np.array([mean[0] for mean in means])
    initial = sum(c[0, :, 0] for c in covariances) + 5 * np.cov(starts.T, bias=True) + np.eye(S)
    process, sensor, initial = map(np.linalg.cholesky, (process, sensor, initial / 6))

    likelihood, found = statespace._em_step(MODEL, as_data(made, noise_std))
    assert likelihood == pytest.approx(sum(likelihoods))
    expected = dynamics, readout, process, sensor, starts.mean(0), initial
    for name, part, due in zip(StateSpace._fields, found, expected, strict=True):
        np.testing.assert_allclose(
            part, due, atol=1e-6, err_msg=name
        )  # the recursion stops at 1e-7


def test_the_gains_settle_on_the_solution_of_riccatis_equation():
    found = statespace.covariances(MODEL, 200)
    _, _, covariance = smoothed(MODEL, episodes([40])[0])
    assert len(found.filtered) == 200
    np.testing.assert_allclose(found.filtered[[39, -1]], [covariance[-1, :, -1]] * 2, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_what_rounding_leaves_singular_is_lifted_by_next_to_nothing(scale):
    singular = scale * np.array([[1.0, 2], [2, 4]])
    root = statespace._root(singular)
    lifted = np.linalg.svdvals(root) ** 2
    assert lifted == pytest.approx([5 * scale, 1e-10 * max(1, 5 * scale)], rel=1e-4, abs=0)
    assert statespace._regress(singular[:1], singular) @ singular == pytest.approx(singular[:1])


@pytest.mark.parametrize(("best", "reach"), [(np.inf, None), (-np.inf, 20), (None, 20 / 9)])
def test_a_leap_extrapolates_two_steps_as_far_as_the_likelihood_allows(best, reach, monkeypatch):
    """Steps that shrink by a twentieth lead twenty steps on."""

    def at(steps):
        return MODEL._replace(initial_mean=MODEL.initial_mean + steps * np.array([0.3, 0.1]))

    tried = []
    monkeypatch.setattr(statespace, "_em_step", lambda m, _: (tried.append(m) or len(tried), m))
    found = statespace._leap(at(0), at(1), at(1.95), best or 2, as_data(episodes([2])))
    expected = at(1.95 if reach is None else 2 * reach - reach**2 / 20)
    assert len(tried) == (1 if reach == 20 else 3)
    for part, due in zip(found, expected, strict=True):
        np.testing.assert_allclose(part, due)


def test_em_stops_near_a_maximum_and_returns_the_model_of_its_likelihood():
    made = episodes([12] * 8)
    data = as_data(made)
    likelihood, model = statespace._maximise(MODEL._replace(readout=MODEL.readout / 3), data)
    assert likelihood == pytest.approx(sum(smoothed(model, episode)[0] for episode in made))
    assert likelihood > statespace._em_step(MODEL, data)[0]
    for _ in range(10):
        later, model = statespace._em_step(model, data)
    assert later < likelihood + 0.5


def test_a_fit_finds_the_order_and_the_noise_whatever_the_units_and_the_gaps():
    made, random = episodes([50] * 20), np.random.default_rng(2)
    assert len(statespace.fit_state_space(made, None).dynamics) == S
    units = np.array([1, 1e3, 1e-2])
    for episode in made:
        episode.observations[:] = (episode.observations + 7) * units
        episode.observations[random.random((50, D)) < 0.1] = np.nan
    found, shares, errors = noise.fit_noise(made, np.ones(D, bool))
    precision, true = statespace.covariances(MODEL, 50).precisions[-1], MODEL.sensor_root.diagonal()
    # About three standard errors on 1,000 steps.
    assert errors / units == pytest.approx(np.linalg.inv(precision).diagonal() ** 0.5, rel=0.1)
    assert found / units == pytest.approx(true, abs=0.13)
    assert shares == pytest.approx(true**2 * precision.diagonal(), abs=0.2)


def test_missing_readings_are_imagined_from_the_smoothed_states_with_fresh_noise(monkeypatch):
    made, refits = episodes([6, 6]), []
    missing = np.random.default_rng(3).random((2, 6, D)) < 0.2
    holed = [
        e._replace(observations=np.where(m, np.nan, e.observations))
        for e, m in zip(made, missing, strict=True)
    ]
    monkeypatch.setattr(
        statespace, "_interpolate", lambda data, _: np.nan_to_num(data[0], copy=False)
    )
    monkeypatch.setattr(statespace, "_best_order", lambda *_: MODEL)
    monkeypatch.setattr(statespace, "_maximise", lambda m, data: (refits.append(data[0].copy()), m))
    assert statespace.fit_state_space(holed, None) is MODEL
    luck = np.random.default_rng(0).standard_normal((6, 2, D)) * MODEL.sensor_root.diagonal()
    for n, (episode, gaps) in enumerate(zip(made, missing, strict=True)):
        filled = episode.observations * ~gaps
        for refit in refits:
            for _ in range(3):
                states = smoothed(MODEL, episode._replace(observations=filled))[1]
                filled = np.where(gaps, np.insert(states, S, 1, 1) @ MODEL.readout.T, filled)
            filled = filled + gaps * luck[:, n]
            np.testing.assert_allclose(refit[:, n], filled, atol=1e-6)
    assert len(refits) == 2


def test_the_noise_is_read_off_a_model_of_the_standardised_noisy_channels(monkeypatch):
    made, given = episodes([130, 20]), []
    made = [
        e._replace(observations=np.insert(3 * e.observations, 1, e.actions[:, 0] > 0, 1))
        for e in made
    ]
    monkeypatch.setattr(statespace, "fit_state_space", lambda *found: given.extend(found) or MODEL)
    found = noise.fit_noise(made, np.arange(4) != 1)
    rows, actions = (np.concatenate(column) for column in list(zip(*made, strict=True))[:2])
    standard, scale = (rows - rows.mean(0)) / rows.std(0), rows.std(0)[[0, 2, 3]]
    stretches, stated = given
    assert ([len(each.observations) for each in stretches], stated) == ([44, 44, 42, 20], None)
    np.testing.assert_allclose(stretches[1].observations, standard[44:88, [0, 2, 3]])
    drives = (
        (actions[44:88, 0] - actions.mean()) / actions.std(),
        standard[44:88, 1],
        standard[45:89, 1],
    )
    np.testing.assert_allclose(stretches[1].actions, np.transpose(drives))
    precision, true = (
        statespace.covariances(MODEL, 200).precisions[-1],
        MODEL.sensor_root.diagonal(),
    )
    errors = np.linalg.inv(precision).diagonal() ** 0.5
    np.testing.assert_allclose(
        found, [true * scale, true**2 * precision.diagonal(), errors * scale]
    )


@pytest.mark.parametrize("steps", [4, 5])
def test_an_exact_channel_drives_the_others_and_holds_its_value_in_a_gap(steps):
    readings = np.array([[1, 2, 3, 4, 5], [np.nan, 7, np.nan, 8, 9]]).T
    found = noise.driven(Episode(readings, np.full((steps, 1), 6), np.zeros(steps)), [0], [1])
    assert found.observations.tolist() == [[1], [2], [3], [4], [5]]
    assert found.actions.tolist() == [[6, 0, 7], [6, 7, 7], [6, 7, 8], [6, 8, 9], [6, 9, 9]][:steps]
