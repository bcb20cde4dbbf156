"""The corrected filter's step and losses, against the same written out for one episode.

The mixture's posterior and the guard have properties of their own. The Kalman filter here is the
textbook's, and the memory is torch's LSTM.
"""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch

from worldlemma import InputError
from worldlemma.csr import Episode
from worldlemma.csr.arrays import weights_of
from worldlemma.csr.diffusion.asynchronous import SCHEDULE, diffusion_units
from worldlemma.csr.diffusion.networks import seeded_weights
from worldlemma.csr.filter import corrected
from worldlemma.csr.filter.model import Batch
from worldlemma.csr.filter.priors import FreeFormPrior, MixturePrior
from worldlemma.csr.filter.settings import Settings
from worldlemma.csr.filter.stepping import Stepper
from worldlemma.csr.linear import statespace
from worldlemma.csr.sensors.guard import Belief, Weighing

T, MARKER, SHARE = 14, -999.0, np.array([0.3, 0.5, 0.8, 0.5])
NOISE = np.array([0.3, 0.02, 2.0, 0.05])
OPTIONS = {"obs_dim": 4, "action_dim": 2, "memory_dim": 5, "hidden_dim": 6, "causal_dim": 3}
OPTIONS |= {"features": ("memory", "observation", "causal"), "reward_noise_std": 0.4, "c_t": 0.7}
close = partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-4)  # float32, fed back 14 times


def episode(steps, seed):
    """Two noisy channels, with a label between them and a smooth exact one after."""
    random, t = np.random.default_rng(seed), np.arange(steps)
    clean = np.stack([5 + np.sin(t / 3), t // 3 % 3, 9 * np.cos(t / 4), 2 + np.sin(t / 5)], 1)
    readings = clean + random.normal(size=(steps, 4)) * NOISE * [1, 0, 1, 0]
    actions, rewards = 1 + 2 * random.normal(size=(steps, 2)), 3 + 2 * random.normal(size=steps)
    return Episode(readings, actions, rewards, times=random.uniform(1, 3, steps).cumsum())


TRAINING, (READINGS, ACTIONS, REWARDS, *_) = episode(60, 0), episode(T, 1)
GAPS = np.random.default_rng(2).uniform(0.5, 2, T)
GAPS[4], ACTIONS[5, 0], READINGS[8, 3] = 9, 30, 9  # each beyond what the memory takes in
FAULTY = READINGS.copy()
FAULTY[[3, 4, 4, 6, 7, 11], [0, 0, 2, 1, 3, 2]] = np.nan
CENTRE, SCALE = TRAINING.observations.mean(0), TRAINING.observations.std(0)


def standard(values, of):
    return (values - of.mean(0)) / of.std(0)


def as_tensor(*parts):
    return torch.tensor(np.concatenate(parts, -1), dtype=torch.float32)


@cache
def fitted(guarded=True, score="mixture"):
    """With random weights and a random linear model; that model; and what it was fitted to."""
    stated, given = NOISE * ([1, 1, 1, 0] if guarded else 1), []
    settings = Settings(**OPTIONS, noise_std=tuple(stated), guarded=guarded, score=score)
    random, count = np.random.default_rng(3), 2 if guarded else 4
    linear = statespace.StateSpace(
        0.3 * random.normal(size=(3, 3 + (7 if guarded else 3))),
        random.normal(size=(count, 4)),
        0.4 * np.eye(3),
        np.diag((NOISE / SCALE)[[0, 2] if guarded else ...]),
        random.normal(size=3),
        np.eye(3),
    )
    with seeded_weights(0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(statespace, "fit_state_space", lambda *found: given.extend(found) or linear)
        model = corrected.CorrectedModel(settings)
        model.calibrate([TRAINING])
        model.identify([TRAINING])
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn(weight.shape)
    model.linear_share.copy_(torch.tensor(SHARE))
    if guarded:
        model.sensors.markers[0, 0], model.sensors.spike_rate[2] = MARKER, 0.1
    return model, linear, given


class Reference:
    """Estimates are in units of the noise, about the centre."""

    def __init__(self, guarded, score="mixture"):
        self.model, self.linear, _ = fitted(guarded, score)
        self.guarded, self.weights = guarded, weights_of(self.model, as_numpy=True)
        self.noisy = np.array([True, not guarded] * 2)
        self.noise = self.model.observation_denoiser.noise_std.numpy()
        self.memory, self.last, self.t = (torch.zeros(1, 5),) * 2, np.zeros(4), 0
        self.state = self.linear.initial_mean, np.eye(3)
        self.guard = np.zeros((1, 4 * self.model.guard.state_size)) if guarded else None

    def kalman(self, seen, action):
        """The predicted state, and the readout to units of the noise."""
        (mean, covariance), dynamics, exact = self.state, self.linear.dynamics, ~self.noisy
        if self.t:
            mean = dynamics @ [*mean, *action, *self.last[exact], *seen[exact], 1]
            covariance = dynamics[:, :3] @ covariance @ dynamics[:, :3].T + 0.16 * np.eye(3)
        readout = np.eye(4)[:, self.noisy] @ self.linear.readout * (SCALE / self.noise)[:, None]
        return mean, covariance, readout

    def updated(self, mean, covariance, readout, y, used):
        rows = readout[used, :3]
        precision = np.linalg.inv(rows @ covariance @ rows.T + np.eye(len(rows)))
        gain = covariance @ rows.T @ precision
        self.state = (
            mean + gain @ (y - readout @ [*mean, 1])[used],
            covariance - gain @ rows @ covariance,
        )
        shrinkage = np.zeros(4)
        shrinkage[used] = precision.diagonal()
        return readout @ [*self.state[0], 1] - y * used, shrinkage

    def prior(self, seen, action, gap):
        parts = [self.last, action]
        if self.guarded:
            parts = [np.where(self.noisy, self.last, seen.clip(-6, 6)), action, [min(gap - 1, 6)]]
        context = as_tensor(self.memory[0][0].numpy(), *parts)[None]
        if self.model.settings.network != "mixture":
            return FreeFormPrior(self.model.observation_denoiser, context)
        return MixturePrior(weights_of(self.model.observation_denoiser, as_numpy=False), context)

    def blend(self, network, linear):
        return (1 - SHARE) * np.ravel(network) + SHARE * linear

    @torch.no_grad()
    def step(self, reading, action, gap):
        present = ~np.isnan(reading) & (reading != MARKER)
        seen = np.where(present, (reading - CENTRE) / SCALE, self.last)
        action, gap = (standard(action, TRAINING.actions), gap) if self.t else (np.zeros(2), 1)
        prior, (mean, covariance, readout) = (
            self.prior(seen, action, gap),
            self.kalman(seen, action),
        )
        y, doubt = (
            seen * SCALE / self.noise,
            np.diag(readout[:, :3] @ covariance @ readout[:, :3].T),
        )
        if self.guarded:
            usual = self.weights.sensors.spread**2
            forecast = map(self.blend, prior.forecast(), (readout @ [*mean, 1], doubt))
            forecast = [
                np.where(self.noisy, *pair)[None] for pair in zip(forecast, (0, usual), strict=True)
            ]
            when = np.array([[self.t == 0]]), np.array([[gap]])
            weighing = Weighing(
                self.weights.guard, self.weights.sensors, self.guard, *when, *forecast
            )
            present &= ~weighing.spikes(y[None], present[None])[0]
        used = present & self.noisy
        change, shrinkage = self.updated(mean, covariance, readout, y, used)
        linear = Belief(change, shrinkage, np.where(used, 1 - shrinkage, doubt))
        network = Belief(*map(np.ravel, prior.given(as_tensor(y)[None], torch.tensor(used)[None])))
        self.beliefs, belief, variance = (
            (network, linear),
            list(map(self.blend, network, linear)),
            [],
        )
        change, y = belief[0], y * present
        if self.guarded:
            plain = -y / (1 + usual), 1 / (1 + usual), np.where(present, 1, usual)
            belief = Belief(*np.where(self.noisy, belief, plain)[:, None])
            *verdict, self.guard = weighing.conclude(y[None], present[None], belief, SHARE)
            change, variance = (each[0] * (self.noisy | ~present) for each in verdict)
        denoised = CENTRE + self.noise * (y + change)
        if self.guarded and not present[1]:
            denoised[1] = round(CENTRE[1] + self.last[1] * SCALE[1])
        self.last = np.where(present | ~self.noisy, seen, (denoised - CENTRE) / SCALE)
        inputs = as_tensor(self.last, action, [gap - 1] * self.guarded)[None]
        _, self.memory = self.model.lstm(
            inputs.clamp(-6, 6) if self.guarded else inputs, self.memory
        )
        self.t, hidden = self.t + 1, self.memory[0][0]
        features = np.concatenate(
            [hidden, (denoised - CENTRE) / SCALE, self.model.metric.embed(hidden)]
        )
        return features, denoised, hidden, np.sqrt(variance) * self.noise[: len(variance)], present


def passed(model, readings):
    given = (torch.tensor(each)[None] for each in (readings, np.roll(ACTIONS, 1, 0), GAPS))
    return model(torch.zeros(1, sum(model.state_sizes)), *given)


@pytest.mark.parametrize(
    ("guarded", "score", "in_torch"),
    [
        (True, "mixture", False),
        (True, "mixture", True),
        (False, "mixture", False),
        (True, "mlp", True),
    ],
)
def test_a_step_blends_both_priors_and_passes_the_guard(guarded, score, in_torch):
    reference, readings = Reference(guarded, score), FAULTY.copy()
    if guarded:
        readings[9, 0], readings[12, 2] = MARKER, 400
    expected = list(map(reference.step, readings, np.roll(ACTIONS, 1, 0), GAPS))
    with torch.set_grad_enabled(in_torch):
        found = passed(reference.model, readings)
    assert found.features.requires_grad == in_torch
    assert bool(found.accepted[0, 12, 2]) != guarded
    parts = found.features, found.denoised, found.latents, found.std, found.accepted
    for part, due in zip(parts, zip(*expected, strict=True), strict=True):
        close(part[0].detach(), np.array(due), atol=2e-3 if score == "mlp" else 2e-4)
    close(reference.model.std(found.state).detach(), found.std[:, -1])
    close(reference.model.latent(found.state).detach(), found.latents[:, -1].detach())


@pytest.mark.parametrize("guarded", [True, False])
@torch.no_grad()
def test_what_is_expected_of_an_action_is_the_priors_mean(guarded):
    reference, action = Reference(guarded), torch.tensor(ACTIONS[-1:])
    model, taken = reference.model, standard(ACTIONS[-1], TRAINING.actions)
    list(map(reference.step, READINGS, np.roll(ACTIONS, 1, 0), GAPS))
    state, last = passed(model, READINGS).state, reference.last
    situation = as_tensor(reference.memory[0][0].numpy(), taken)[None]
    mean, _, readout = reference.kalman(last, taken)
    expected = reference.blend(reference.prior(last, taken, 1).forecast()[0], readout @ [*mean, 1])
    expected = CENTRE + reference.noise * expected
    if guarded:
        moved = CENTRE + SCALE * (last + model.exact_model(situation)[0].numpy())
        expected = np.where(reference.noisy, expected, moved)
    features, reward = model.anticipate(state, action)
    close(features[0], reference.step(expected, ACTIONS[-1], 1)[0])
    close(
        reward, model.reward_model(situation)[0] * TRAINING.rewards.std() + TRAINING.rewards.mean()
    )

    paid = torch.tensor([4.5]).double()
    denoised = model.reward_denoiser.denoise(paid[None], situation)[0]
    assert abs(denoised - paid) > 1e-3
    close(model.denoise_rewards(model.latent(state), action, paid) - paid, denoised - paid, atol=0)
    quick = Stepper(model, as_numpy=True).step_reward(state.numpy(), action.numpy(), paid.numpy())
    close(quick - 4.5, denoised - paid, atol=0)
    unit = TRAINING.rewards.std() * 0.1 / (1 - 0.7)  # the codes are learned for c_R = 1 − c_T
    close(model.codes(model.latent(state)), model.metric.embed(model.latent(state)) * unit)


@pytest.mark.parametrize("options", [{}, {"denoise_observations": False, "reward_noise_std": None}])
@torch.no_grad()
def test_a_filter_that_cannot_denoise_yet_or_at_all_passes_its_readings_on(options):
    model = corrected.CorrectedModel(Settings(**OPTIONS | options, noise_std=0.3))
    if options:
        model.calibrate([TRAINING])
    found, paid = passed(model, FAULTY), torch.tensor([4.5])
    held = FAULTY.copy()
    for t in range(T):
        held[t] = np.where(np.isnan(held[t]), held[t - 1], held[t])
    close(found.denoised[0], held)
    stepper, action = Stepper(model, as_numpy=False), torch.zeros(1, 2)
    close(stepper.expected(found.state, action)[0], held[-1])
    assert stepper.step_reward(found.state, action, paid) is paid
    assert model.denoise_rewards(found.latents[:, -1], action, paid) is paid


def batch_of(readings, observed=T, acted=T - 2):
    masks = (torch.arange(T)[None] < count for count in (observed, acted))
    values = (torch.tensor(each)[None] for each in (readings, ACTIONS, REWARDS, GAPS))
    return Batch(*(values := list(values))[:3], *masks, values[3])


@pytest.mark.parametrize("guarded", [True, False])
@pytest.mark.parametrize("readings", [READINGS, FAULTY], ids=["whole", "gaps"])
def test_the_losses_and_their_gradients(guarded, readings):
    reference, present, count = Reference(guarded), ~np.isnan(readings), T - 1
    model, noisy, actions = reference.model, reference.noisy, standard(ACTIONS, TRAINING.actions)
    previous, rows = np.pad(actions, ((1, 0), (0, 0)))[:-1], []
    for reading, action, there in zip(readings, previous, present, strict=True):
        seen = np.where(there, (reading - CENTRE) / SCALE, reference.last)  # filled linearly
        y, used = seen * SCALE / reference.noise, there & noisy
        change, _ = reference.updated(*reference.kalman(seen, action), y, used)
        rows.append(np.where(there | ~noisy, seen, change * reference.noise / SCALE))
        reference.last, reference.t = rows[-1], 1
    seen, waits = np.array(rows), (GAPS[:, None] - 1).clip(max=6)[:, : int(guarded)]
    inputs = as_tensor(seen, previous, waits)
    memory, _ = model.lstm(inputs.clamp(-6, 6) if guarded else inputs)
    known = np.where(noisy, np.pad(seen, ((1, 0), (0, 0)))[:-1], seen.clip(-6, 6))
    context = torch.cat(
        [torch.cat([0 * memory[:1], memory[:-1]]), as_tensor(known, previous, waits)], 1
    )
    situations, paid = torch.cat([memory, as_tensor(actions)], 1), torch.tensor(REWARDS)[:, None]
    given = torch.tensor(CENTRE + seen * SCALE), context, torch.tensor(present & noisy)
    targets, context, counted = (each[:count] for each in given)
    errors = (
        model.reward_model(situations) - as_tensor(standard(REWARDS, TRAINING.rewards))[:, None]
    )
    expected = {
        "observation": model.observation_denoiser.loss(targets, context, None, counted),
        "reward_model": errors[:-2].square().mean(),
        "reward": model.reward_denoiser.loss(paid[:-2], situations[:-2], None),
    }
    if guarded:
        errors = model.exact_model(situations)[:-1] - as_tensor(np.diff(seen.clip(-6, 6), axis=0))
        expected["exact"] = (
            (errors[: count - 1, ~noisy].square().mean(0) + 0.02**2).sqrt().log().sum()
        )
    t = torch.randperm(count - 1, generator=torch.Generator().manual_seed(0))
    expected |= model.metric.losses(
        memory[t], as_tensor(actions)[t], memory[t + 1], model.reward_model
    )

    found = model.losses(batch_of(readings, count), torch.Generator().manual_seed(0))
    assert found.keys() == expected.keys()
    for name, loss in expected.items():
        close(found[name].item(), loss.item(), err_msg=name)
    slopes = [
        torch.autograd.grad(sum(each.values()), list(model.parameters()))
        for each in (found, expected)
    ]
    for slope, due in zip(*slopes, strict=True):
        close(slope, due, atol=1e-3 * due.abs().max() + 1e-7)
    assert model.losses(batch_of(readings, 1, 0), None).keys() == {"observation"}


@pytest.mark.parametrize("guarded", [True, False])
def test_the_linear_share_minimises_steins_estimate_of_the_error(guarded):
    reference, rows = Reference(guarded), []
    for reading, action, gap in zip(FAULTY[:-1], np.roll(ACTIONS, 1, 0), GAPS, strict=False):
        accepted = reference.step(reading, action, gap)[-1]
        network, linear = reference.beliefs
        # The error at a share w is w² (l − n)² + 2 w [(l − n)(n − o) + ∂(l − n)/∂o] + a constant.
        apart = linear.change - network.change
        rows.append(
            [-apart * network.change - linear.variance + network.variance, apart**2] * accepted
        )
    news, noisy = np.sum(rows, 0) * reference.noise**2, reference.noisy
    for forget, kept in ((True, 0), (False, 0.5 ** ((T - 1) / 4000))):
        model = copy.deepcopy(reference.model)
        model.evidence.copy_(earlier := torch.tensor([[1e3, 1e3, -1e3, 3e3], [2e3] * 4]).double())
        model.reweigh(batch_of(FAULTY, T - 1), forget=forget)
        close((model.evidence - kept * earlier)[:, noisy], news[:, noisy], atol=1e-3)
        benefit, total = model.evidence.numpy() + 5 * guarded * reference.noise**2
        np.testing.assert_allclose(model.linear_share, (benefit / total).clip(0, 1))


@pytest.mark.parametrize("guarded", [True, False])
def test_the_linear_model_is_fitted_to_the_standardised_noisy_channels(guarded):
    model, _, ((given,), noise, most) = fitted(guarded)
    seen, noisy = (
        standard(TRAINING.observations, TRAINING.observations),
        np.array([True, not guarded] * 2),
    )
    close(given.observations, seen[:, noisy])
    drives = standard(TRAINING.actions, TRAINING.actions)[:-1], seen[:-1, ~noisy], seen[1:, ~noisy]
    close(given.actions[:-1], np.hstack(drives))
    close(noise, (NOISE / SCALE)[noisy])
    assert most == 24
    data, stated = torch.tensor(TRAINING.observations[:, noisy]), torch.tensor(NOISE[noisy])
    assert model.observation_denoiser.delta == diffusion_units(data, stated, None)[0]
    close(model.reward_denoiser.noise_std, [0.4])
    close(model.reward_denoiser.centre, [TRAINING.rewards.mean()])


def test_without_the_guard_the_noise_is_that_of_delta_or_else_estimated(monkeypatch):
    model = corrected.CorrectedModel(Settings(**OPTIONS, delta=50))
    model.calibrate([TRAINING])
    for denoiser in (model.observation_denoiser, model.reward_denoiser):
        assert denoiser.delta == 50
        close(denoiser.noise_std, SCHEDULE.std(50))
    monkeypatch.setattr(corrected, "fit_noise", lambda _, noisy: [noisy * [1.0, 0, 2, 3], None])
    model = corrected.CorrectedModel(Settings(**OPTIONS, guarded=False))
    model.calibrate(
        [TRAINING._replace(observations=np.vstack([FAULTY[3:4], READINGS]), times=None)]
    )
    close(
        model.observation_denoiser.noise_std,
        [1, 1e-4 * model.observation_units.scale[1], 2, 3],
        atol=0,
    )


def test_inputs_that_never_varied_in_training_have_no_weight():
    model = corrected.CorrectedModel(Settings(**OPTIONS, noise_std=0.3))
    assert model.gaps(np.array([2.0])) == 1
    model.calibrate(
        [Episode(TRAINING.observations * [1, 0, 1, 1], TRAINING.actions * [0, 1], TRAINING.rewards)]
    )
    for weight, offset in (
        (model.lstm.weight_ih_l0, 0),
        (model.observation_denoiser.network.head[0].weight, 5),
    ):
        assert (~weight.any(0)).nonzero()[:, 0].tolist() == [offset + 1, offset + 4, offset + 6]
    assert model.gaps(np.array([0, np.nan])).tolist() == [1, 1]
    with pytest.raises(InputError, match="without times"):
        model.gaps(np.array([0.5]))
    close(fitted()[0].gaps(np.array([6.0])), 6 / np.median(np.diff(TRAINING.times)))


def test_evidence_that_the_noise_has_fallen_outlives_an_episode():
    model = copy.deepcopy(fitted()[0])
    model.sensors.signal_roughness[:] = 1
    states = torch.ones(2, sum(model.state_sizes))
    record = model._record(states)
    # Over 2,000 steps, a surprise of u at a shrinkage of 1/2 allows (2u − 1)/u: 0.68 and 0.72.
    record[:, :, 0], record[:, :, 2] = 1000, 500
    record[:, :, 1] = 1000 / (2 - torch.tensor([0.68, 0.72, 1, 1]))[:, None]
    start, expected = model.second_start(states), torch.zeros(1, 4, 7, 2)
    expected[0, 0, :, 1] = 2 * record[0, 0, :, 1]
    close(model._record(start), expected)
    assert start.count_nonzero() == 7
    assert model.second_start(torch.ones_like(states)) is None
    empty = torch.zeros_like(states)
    kept = model.with_evidence(empty, states)
    assert torch.equal(model._record(kept), record)
    assert (kept.count_nonzero(), empty.count_nonzero()) == (record.numel(), 0)
    unguarded = fitted(False)[0]
    assert (unguarded.second_start(states), unguarded.with_evidence(empty, states) is empty) == (
        None,
        True,
    )


def test_an_exact_channel_that_is_predicted_perfectly_costs_the_log_of_its_precision():
    model = copy.deepcopy(fitted()[0])
    for weight in model.exact_model.parameters():
        weight.data.zero_()
    still = np.where([True, False] * 2, READINGS, READINGS[0])
    close(model.losses(batch_of(still, T), torch.Generator())["exact"].item(), 2 * np.log(0.02))


@pytest.mark.parametrize(
    "options",
    [{"denoise_observations": False}, {"noise_std": (0.0,) * 4}, {"obs_dim": 80}],
    ids=str,
)
def test_without_a_linear_path_or_any_noise_there_is_nothing_to_identify(options):
    settings = {"noise_std": (0.3,) * options.get("obs_dim", 4)} | OPTIONS | options
    seen = np.tile(TRAINING.observations, settings["obs_dim"] // 4)
    model, episodes = (
        corrected.CorrectedModel(Settings(**settings)),
        [Episode(seen, *TRAINING[1:3])],
    )
    model.calibrate(episodes)
    model.identify(episodes)
    assert model.kalman is None or not model.kalman.gains.any()
    given = seen[None, :3], TRAINING.actions[None, :3], np.ones((1, 3))
    with torch.no_grad():
        found = model(torch.zeros(1, sum(model.state_sizes)), *map(torch.tensor, given)).denoised
    assert np.allclose(found[0], seen[:3]) == ("obs_dim" not in options)
