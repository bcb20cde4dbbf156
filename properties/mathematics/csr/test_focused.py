"""The models that drop distractors and recall cues, against the ordinary model inside them."""

import numpy as np
import pytest
import torch

from worldlemma.csr import CausalStateFilter, Episode
from worldlemma.csr.filter.focus import inherit
from worldlemma.csr.filter.focused import FocusedModel, RecallingModel, mixing_unit
from worldlemma.csr.filter.relevance import influence
from worldlemma.csr.relevance.cues import Cue

RANDOM = np.random.default_rng(0)
SEEN = RANDOM.normal([3, -1, 0.5], [2, 0.7, 1.3], (2, 30, 3))
DONE = RANDOM.normal(size=(2, 30, 1))
NOISE = np.array([0.3, 0.2, 0.4])
BASES = {False: np.eye(3)[[0, 2]], True: np.linalg.qr(RANDOM.normal(size=(3, 2)))[0].T}


def calibrated(seen, noise_std, **options):
    model = CausalStateFilter(
        seen.shape[-1], 1, noise_std=noise_std, memory_dim=5, hidden_dim=4, **options
    ).model
    model.calibrate([Episode(*each, np.arange(30.0)) for each in zip(seen, DONE, strict=True)])
    return model


def run(model, seen=SEEN, steps=7):
    state = torch.zeros(2, sum(model.state_sizes))
    with torch.no_grad():
        given = (torch.from_numpy(each[:, :steps]) for each in (seen, DONE, np.ones((2, 30))))
        return model(state, *given)


def focused(mixed, denoises):
    offsets = (SEEN - SEEN.mean((0, 1))) / NOISE
    sources = (offsets if mixed else SEEN) @ BASES[mixed].T
    whole, inner = calibrated(SEEN, NOISE), calibrated(sources, 1.0, seed=1)
    return FocusedModel(whole, inner, BASES[mixed], mixed=mixed, denoises=denoises), sources


@pytest.mark.parametrize("denoises", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_features_are_the_inner_models_and_ignore_what_is_dropped(mixed, denoises):
    model, sources = focused(mixed, denoises)
    found, inner, basis = run(model), run(model.inner, sources), BASES[mixed]
    back, centre = basis * (NOISE if mixed else 1), SEEN.mean((0, 1))
    offsets = inner.denoised.numpy() @ back - (0 if mixed else centre * [1, 0, 1])
    np.testing.assert_allclose(found.features[..., :3], offsets / SEEN.std((0, 1)), atol=1e-5)
    np.testing.assert_allclose(found.features[..., 3:], inner.latents, atol=1e-6)
    as_read = SEEN[:, :7] + (inner.denoised.numpy() - sources[:, :7]) @ back
    np.testing.assert_allclose(found.denoised, run(model.whole).denoised if denoises else as_read)
    disturbed = SEEN + RANDOM.normal(size=(2, 30, 1)) * np.cross(*basis) * NOISE
    np.testing.assert_allclose(run(model, disturbed).features, found.features, atol=1e-5)


def test_a_cue_is_the_standardised_estimate_of_its_delay_ago():
    whole = calibrated(SEEN, NOISE)
    found, plain = run(RecallingModel(whole, whole, [Cue(2, 4), Cue(0, 1)])), run(whole).features
    assert torch.equal(found.features[..., :-2], plain[..., :-2])
    np.testing.assert_array_equal(
        found.features[..., -1], np.pad(plain[:, :3, 2], ((0, 0), (4, 0)))
    )
    np.testing.assert_array_equal(
        found.features[..., -2], np.pad(plain[:, :6, 0], ((0, 0), (1, 0)))
    )


@pytest.mark.parametrize("denoises", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_numpy_steps_equal_the_pass_across_a_gap(mixed, denoises):
    inner, seen = focused(mixed, denoises)[0], SEEN.copy()
    seen[0, 2, 0] = np.nan
    model = RecallingModel(inner.whole, inner, [Cue(0, 2), Cue(2, 3)])
    whole_pass, quick = run(model, seen), model.quick()
    state = np.zeros((2, sum(model.state_sizes)), np.float32)
    for t in range(7):
        expected = model.anticipate(torch.from_numpy(state), torch.from_numpy(DONE[:, t]))[0]
        features, denoised, _, state, *_ = quick.step(
            state, seen[:, t], DONE[:, t], np.ones((2, 1))
        )
        np.testing.assert_allclose(features, whole_pass.features[:, t], atol=1e-5, equal_nan=False)
        np.testing.assert_allclose(denoised, whole_pass.denoised[:, t], atol=1e-5, equal_nan=False)
        np.testing.assert_array_equal(expected[:, -2:].detach(), features[:, -2:])


def test_an_heir_remembers_as_its_teacher_did_where_its_inputs_determine_the_teachers():
    teacher, heir = calibrated(SEEN, NOISE), calibrated(SEEN[..., :2], 1.0, seed=1)
    new = RANDOM.normal(size=(50, 2))
    old, rest = new @ RANDOM.normal(size=(2, 3)), RANDOM.normal(size=(50, 2))
    inherit(heir, new, teacher, old)
    ours, theirs = (
        model.reward_model[0](torch.cat([model.lstm(inputs)[0], inputs[:, -1:]], 1)).detach()
        for model, seen in ((heir, new), (teacher, old))
        for inputs in [torch.from_numpy(np.hstack([seen, rest])).float()]
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)  # the regression is damped


def test_influence_is_half_the_squared_change_over_the_variance():
    model = calibrated(SEEN, NOISE, features=("observation",), denoise_observations=False)
    episodes = [Episode(*each, np.zeros(30)) for each in zip(SEEN, DONE, strict=True)]
    changes = np.square((SEEN[0] - SEEN[1]) / SEEN.std((0, 1))).mean(0)
    np.testing.assert_allclose(influence(model, episodes), changes / (2 * 3), rtol=1e-5)


@pytest.mark.parametrize("denoises", [False, True])
def test_all_else_is_the_inner_models_but_for_what_concerns_the_sensors(denoises):
    whole = calibrated(SEEN, NOISE)
    inner = calibrated(SEEN[..., :2], 1.0, seed=1, reward_noise_std=3.0)
    around = FocusedModel(whole, inner, np.eye(3)[:2], mixed=False, denoises=denoises)
    model, split = RecallingModel(whole, around, [Cue(0, 2)]), sum(inner.state_sizes)
    state, source = torch.rand(2, 2, sum(model.state_sizes), generator=torch.Generator())
    latents, given = model.latent(state), (torch.from_numpy(DONE[:, 0]), torch.ones(2).double())
    assert torch.equal(latents, state[:, :5])
    assert torch.equal(model.codes(latents), inner.codes(latents))
    rewards = (each.denoise_rewards(latents, *given) for each in (model, inner))
    assert torch.equal(*rewards)
    faulty, elapsed = np.array([[1.0, np.inf, 2.0]]), np.zeros(2)
    np.testing.assert_array_equal(model.screened(faulty), [[1, np.nan, 2]])
    np.testing.assert_array_equal(model.gaps(elapsed), whole.gaps(elapsed))

    theirs = state[:, split:-2], source[:, split:-2]
    parts = [inner.with_evidence(state[:, :split], source[:, :split])]
    parts += [whole.with_evidence(*theirs)] if denoises else []
    assert torch.equal(model.with_evidence(state, source), torch.cat([*parts, state[:, -2:]], 1))
    whole.second_start = lambda states: states[:1]
    if denoises:
        assert torch.equal(model.std(state), whole.std(theirs[0]))
        start = torch.cat([0 * state[:1, :split], theirs[0][:1], torch.zeros(1, 2)], 1)
        assert torch.equal(model.second_start(state), start)
    else:
        assert model.second_start(state) is None


@pytest.mark.parametrize("noise", [None, NOISE * [1, 0, 1]])
def test_without_a_noise_level_for_each_channel_they_are_unmixed_in_their_own_spreads(noise):
    np.testing.assert_allclose(mixing_unit(calibrated(SEEN, noise)), SEEN.std((0, 1)))


def test_rewards_are_denoised_step_by_step_behind_cues_too():
    whole = calibrated(SEEN, NOISE, reward_noise_std=3.0)
    state, given = run(whole).state.numpy(), (DONE[:, 0], np.ones(2))
    found = RecallingModel(whole, whole, [Cue(0, 2)]).quick().step_reward
    expected = whole.quick().step_reward(state, *given)
    np.testing.assert_array_equal(found(np.pad(state, ((0, 0), (0, 2))), *given), expected)
