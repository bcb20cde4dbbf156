"""Faulty sensors, exact channels and uneven clocks, and the promise: never worse than raw."""

import numpy as np
import pytest

from experiments.denoising import promise
from properties.product.csr.systems import SMALL, episodes, trained, two_modes
from worldlemma import CausalStateFilter, Denoiser, InputError
from worldlemma.csr import UnclearNoiseWarning, estimate_noise
from worldlemma.csr.episodes import as_episodes
from worldlemma.csr.sensors import faults
from worldlemma.csr.sensors.survey import EVEN, Sensors

STEPS = np.arange(400)
WAVE = np.sin(STEPS / 15)


def noise(std=0.2, seed=0):
    return np.random.default_rng(seed).normal(0, std, len(STEPS))


def fitted(*columns, times=None, **options):
    """A filter fitted on one log, and that log."""
    log = np.column_stack(columns)[None]
    model = CausalStateFilter(log.shape[-1], 0, bisimulation=False, **SMALL, **options)
    return model.fit(log, None, None, times=times, updates=1), log


def surveyed(column, stated=0.2, actions=None):
    sensors = Sensors(1)
    sensors.survey(as_episodes([column[:, None]], actions, None), stated and np.array([stated]))
    return sensors.channels[0]


@pytest.mark.parametrize("seed", [1, 2, 5], ids=lambda seed: promise.FAULTS[seed])
def test_no_channel_is_worse_than_its_raw_reading(seed):
    """The study `promise` trains in full, on more systems and on every kind of fault."""
    found = promise.measure(seed, episodes=6, updates=2)
    assert found.pop("changed") == 0
    assert found.pop("best") < 0.8  # so that returning the readings does not pass
    assert max(found.values()) <= promise.LIMIT, found


RANDOM = np.random.default_rng(1)


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (np.zeros(400), "discrete"),
        (STEPS % 50 == 49, "discrete"),
        (RANDOM.integers(3, size=400), "discrete"),
        (RANDOM.normal(size=100).repeat(4), "discrete"),
        (np.where(STEPS // 20 == 7, 5000, STEPS // 20 * 7 % 13), "discrete"),
        (1.7e12 + RANDOM.integers(11, 14, 400).cumsum(), "counter"),
        (RANDOM.integers(11, 14, 400).cumsum() % 1000, "counter"),
        (STEPS % 9, "counter"),
        (RANDOM.integers(1000, 1100, 400), "noise-free"),
        (np.round(20 * WAVE), "noise-free"),
        (WAVE + noise(), "noisy"),
    ],
)
def test_the_values_overrule_a_stated_noise_that_they_contradict(column, kind):
    channel = surveyed(column.astype(float))
    assert (channel.kind, channel.markers) == (kind, ())


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        (np.round(6 * WAVE + noise(1)), "noisy"),
        (STEPS / 20 % 6 + noise(0.1), "noisy"),  # an angle that wraps
        (WAVE, "noise-free"),
        (np.round(WAVE, 2), "noise-free"),
        (noise().cumsum(), "noise-free"),
        (noise(), "unclear"),
        ((WAVE + noise())[:20], "unclear"),
    ],
)
def test_noise_is_believed_only_where_it_shows(column, kind):
    assert surveyed(column, None).kind == kind


def test_a_channel_left_alone_for_want_of_evidence_is_named():
    log = np.column_stack([WAVE + noise(), noise(1, seed=1)])[None]
    with pytest.warns(UnclearNoiseWarning, match=r"channels \[1\]"):
        np.testing.assert_allclose(estimate_noise(log), [0.2, 0], rtol=0.15)


def test_an_exact_command_is_kept_and_informs_the_sensor_that_follows_it():
    command = RANDOM.uniform(-1, 1, 400)
    clean = np.roll(command, 1)
    model, log = fitted(clean + noise(), command, noise_std=[0.2, 0])
    estimates = model.denoise(log)[0]
    np.testing.assert_array_equal(estimates[:, 1], command)
    assert np.mean((estimates[:, 0] - clean) ** 2) < 0.2 * 0.2**2  # alone, it is white


def test_a_flag_that_training_never_set_comes_through_and_upsets_nothing():
    model, log = fitted(WAVE + noise(), 0 * WAVE, noise_std=0.2)
    raised = log + np.array([0, 1000])
    np.testing.assert_array_equal(model.denoise(raised)[..., 1], 1000)
    np.testing.assert_allclose(model.denoise(raised)[..., 0], model.denoise(log)[..., 0], atol=1e-6)


def test_markers_and_spikes_are_learned_with_the_noise_and_filled_in():
    readings = WAVE + noise()
    readings[[30, 31, 250]] = -999
    readings[7::50] += [3, -3] * 4
    model, log = fitted(readings)
    (channel,) = model.channels
    assert (channel.markers, channel.spike_rate) == ((-999,), pytest.approx(8 / 397))
    assert channel.noise_std == pytest.approx(0.2, rel=0.15)
    (found,) = model.estimate(log)
    assert np.flatnonzero(~found.accepted).tolist() == sorted([30, 31, 250, *range(7, 400, 50)])
    assert np.mean((found.denoised[:, 0] - WAVE) ** 2) < 0.5 * 0.2**2

    stepped = log[0] + 3 * (STEPS[:, None] >= 120)  # as large as a spike, but it stays
    assert np.abs(model.denoise([stepped])[0][122:128, 0] - 3 - WAVE[122:128]).max() < 0.8


def test_brief_events_of_the_signal_are_not_spikes():
    pulses = (RANDOM.random(400) < 0.04).astype(float)
    crests = 9 * np.sin(STEPS * 0.6) * np.sin(STEPS / 30)
    assert not surveyed(crests + noise(0.05), 0.05).spike_rate
    assert not surveyed(4 * pulses + noise()).spike_rate  # a noisy flag
    kicks = pulses * RANDOM.uniform(-9, 9, 400)
    assert not surveyed(np.roll(kicks, 1) + noise(), actions=[kicks]).spike_rate
    assert surveyed(np.roll(kicks, 1) + noise()).spike_rate


def test_a_motor_at_rest_is_not_a_marker():
    assert faults.find_markers(np.where(STEPS < 100, 0, 3000 + noise(10))) == []
    assert faults.find_markers(np.where(STEPS % 40, 3000 + noise(10), 0)) == [0]
    assert faults.find_markers(np.where(STEPS < 100, -999, noise())) == [-999]


@pytest.mark.parametrize(("every", "limit"), [(1, 0.5), (8, 2.5)])
def test_gaps_are_filled_with_honest_intervals(every, limit):
    """Holding the last reading would cost 1 and about 4 times the noise's variance."""
    slow = np.where(
        (STEPS % every == 0) & (RANDOM.random(400) > 0.15), WAVE + noise(seed=1), np.nan
    )
    model, log = fitted(np.cos(STEPS / 15) + noise(), slow, noise_std=0.2)
    estimates, std = (each[0, 20:, 1] for each in model.denoise_with_std(log))
    assert np.mean((estimates - WAVE[20:]) ** 2) < limit * 0.2**2
    assert np.mean(np.abs(estimates - WAVE[20:]) < 1.645 * std) > 0.75


@pytest.mark.parametrize("options", [{}, {"guarded": False}, {"score": "mlp"}], ids=str)
@pytest.mark.parametrize("reading", [np.nan, np.inf, 9.97e36, 1e25])
def test_no_reading_ends_a_run(options, reading):
    model, (observations, actions, _) = trained(**options), episodes(1)
    state = model.initial_state()
    for t in range(8):
        seen = observations[:, t] + np.array([reading if t in (0, 3) else 0, 0])
        features, denoised, state = model.step(state, seen, actions[:, t])
        assert np.isfinite(features).all()
        assert np.isfinite(denoised).all()
    if model.channels:
        assert np.abs(denoised - seen).max() < 1.5  # five times the noise
        assert (model.std(state) < 1.5).all()


def test_uneven_and_repeated_times_are_used():
    times = RANDOM.choice([0, 1, 1, 1, 1, 9], 400).cumsum()
    clean = np.sin(times / 12)
    errors = []
    for given in ([times], None):
        model, log = fitted(clean + noise(0.1), times=given, noise_std=0.1)
        errors.append(np.mean((model.denoise(log, times=given)[0, :, 0] - clean) ** 2))
    assert errors[0] < 0.8 * errors[1]


def test_stepping_with_elapsed_times_equals_replaying_with_times():
    times = RANDOM.uniform(0.01, 0.05, 400).cumsum()
    model, log = fitted(np.sin(9 * times) + noise(0.05), times=[times], noise_std=0.05)
    wanted, std = model.denoise_with_std(log[:, :30], times=[times[:30]])
    state = model.initial_state()
    for t, elapsed in enumerate(np.diff(times[:30], prepend=0)):
        _, denoised, state = model.step(state, log[:, t], np.zeros((1, 0)), elapsed=elapsed)
        np.testing.assert_allclose(
            [denoised, model.std(state)], [wanted[:, t], std[:, t]], atol=1e-5
        )
    with pytest.raises(InputError, match="backwards at index 1"):
        model.denoise(log, times=[times[::-1]])


def test_times_that_only_say_when_a_row_was_logged_are_set_aside():
    model, _ = fitted(5 * WAVE + noise(), times=[STEPS // 10], noise_std=0.2)
    assert model.model.sensors.period == EVEN


def test_evidence_of_a_quieter_sensor_outlives_an_episode():
    walk = noise(0.3, seed=2).cumsum()
    model, _ = fitted(walk + noise(), noise_std=0.2)
    nothing, state = np.zeros((1, 0)), model.initial_state()
    for reading in walk / 3:
        state = model.step(state, [[reading]], nothing).state
    changes = []
    for row in (model.restart(state), model.initial_state()):
        row = model.step(row, [[0.0]], nothing).state
        changes.append(abs(model.step(row, [[0.2]], nothing).denoised.item() - 0.2))
    assert changes[0] < 1e-3 < changes[1]


def test_the_denoiser_fills_gaps_and_markers_and_keeps_exact_columns():
    clean, noisy = two_modes(600)
    damaged = np.column_stack([noisy, clean[:, 0] > 0])
    damaged[::7, 0], damaged[3::100, 1] = np.nan, -999
    denoiser = Denoiser(0.5).fit(damaged)
    estimates, std = denoiser.denoise_with_std(damaged)
    np.testing.assert_array_equal(estimates[:, 2], damaged[:, 2])
    np.testing.assert_array_equal(denoiser.missing(damaged), np.isnan(damaged) | (damaged == -999))
    assert np.mean((estimates[:, :2] - clean) ** 2) < 1.2 * 0.2**2  # the label gives the mode away
    assert 0.8 < np.mean(np.abs(estimates[:, :2] - clean) < 1.645 * std[:, :2]) < 0.97


@pytest.mark.parametrize("shift", [1.2, 30])
def test_the_denoiser_does_not_drag_unseen_samples_back(shift):
    clean, noisy = two_modes(600)
    moved = np.array([shift, -shift])
    error = np.mean((Denoiser(0.5).fit(noisy).denoise(noisy + moved) - clean - moved) ** 2, 0)
    assert (error <= promise.LIMIT * np.mean((noisy - clean) ** 2, 0)).all()
