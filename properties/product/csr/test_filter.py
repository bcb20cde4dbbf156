"""How `CausalStateFilter` behaves. numerics/ measures how well it learns."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from properties.product.csr.systems import SMALL, episodes, trained
from worldlemma import CausalStateFilter, InputError
from worldlemma.csr import CollapseWarning, Episode, estimate_noise, sample_windows
from worldlemma.csr.diffusion.process import Schedule
from worldlemma.csr.episodes import pieces
from worldlemma.csr.filter.health import assess

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")

OBSERVATIONS, ACTIONS, REWARDS = episodes(seed=1)
REPLAY = [Episode(*parts) for parts in zip(OBSERVATIONS, ACTIONS, REWARDS, strict=True)]
KINDS = [
    {"reward_noise_std": 0.2, "features": ("observation", "memory", "causal")},
    {"score": "mlp", "reward_noise_std": 0.2},
    {"variant": "paper"},
    {"guarded": False},
]
FEATURES = KINDS[0]["features"]
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # float32, summed in another order


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("t", [0, 7])
def test_step_t_uses_nothing_later(options, t):
    changed = [OBSERVATIONS.copy(), ACTIONS.copy(), REWARDS.copy()]
    changed[0][:, t + 1 :] += 5
    changed[1][:, t:] += 5
    for method in ("denoise", "encode", "causal_states"):
        before = getattr(trained(**options), method)(OBSERVATIONS, ACTIONS)
        after = getattr(trained(**options), method)(*changed[:2])
        np.testing.assert_array_equal(after[:, : t + 1], before[:, : t + 1])
        assert not np.allclose(after[:, t + 1], before[:, t + 1])
    changed[1][:, t] = ACTIONS[:, t]
    changed[2][:, t + 1 :] += 5
    model = trained(**options)
    before = model.denoise_rewards(OBSERVATIONS, ACTIONS, REWARDS)
    np.testing.assert_array_equal(model.denoise_rewards(*changed)[:, : t + 1], before[:, : t + 1])


@pytest.mark.parametrize("options", [*KINDS, {"denoise_observations": False}], ids=str)
@settings(max_examples=settings().max_examples // 5)
@given(shapes=st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=1, max_size=4))
def test_replaying_any_lengths_equals_stepping(options, shapes):
    model = trained(**options)
    if model.settings.variant != "paper":
        model.model.linear_share.copy_(torch.tensor([0.3, 0.6]))  # so that both paths count
    stored = [
        Episode(observations[:length], actions[: length - final], rewards[: length - final])
        for (observations, actions, rewards, *_), (length, final) in zip(
            REPLAY, shapes, strict=False
        )
    ]
    for episode, replayed in zip(stored, model.replay(stored), strict=True):
        state, previous = model.initial_state(), [[99.0]]  # the first is ignored
        for t, observation in enumerate(episode.observations):
            features, _, state = model.step(state, [observation], previous)
            np.testing.assert_allclose(features[0], replayed.features[t], **ROUNDING)
            previous = episode.actions[t : t + 1]
            if len(previous):
                reward = model.step_reward(state, previous, episode.rewards[t : t + 1])
                np.testing.assert_allclose(reward[0], replayed.rewards[t], **ROUNDING)
        np.testing.assert_allclose(state[0], replayed.state, **ROUNDING)


def test_fit_takes_episodes_of_any_lengths():
    lengths = [1, 2, 20, 3, 11, 1]
    parts = [[e[:n] for e, n in zip(part, lengths, strict=True)] for part in episodes()]
    model = CausalStateFilter(2, 1, noise_std=[0.3, 0.2], **SMALL).fit(*parts, updates=2)
    denoised = model.denoise(*parts[:2])
    assert [each.shape for each in denoised] == [(n, 2) for n in lengths]
    assert np.isfinite(np.concatenate(denoised)).all()


def test_padding_does_not_reach_the_losses():
    windows = sample_windows([REPLAY[0].cut(0, 3), REPLAY[1]], 30, 10, np.random.default_rng(0))
    assert not windows.observed.all()
    filled = windows._replace(
        observations=np.where(windows.observed[..., None], windows.observations, 50),
        rewards=np.where(windows.acted, windows.rewards, 50),
    )
    assert trained(**KINDS[0]).update(filled) == trained(**KINDS[0]).update(windows)


@given(st.integers(1, 20), st.integers(1, 25))
def test_pieces_cover_an_episode_once(length, longest):
    parts = pieces([REPLAY[0].cut(0, length)], longest)
    assert max(len(part.actions) for part in parts) <= longest
    np.testing.assert_array_equal(np.concatenate([p.rewards for p in parts]), REWARDS[0, :length])


def test_indices_and_one_hot_actions_are_the_same():
    indices = np.random.default_rng(0).integers(3, size=REWARDS.shape)
    results = [
        CausalStateFilter(2, 3, noise_std=0.3, **SMALL)
        .fit(OBSERVATIONS, actions, REWARDS, updates=2)
        .encode(OBSERVATIONS, actions)
        for actions in (indices, np.eye(3)[indices])
    ]
    np.testing.assert_allclose(*results, **ROUNDING)


def test_the_result_does_not_depend_on_the_units():
    scale, shift = np.array([1e-5, 1e3]), np.array([2.0, -1e8])
    observations, actions, rewards = episodes()
    moved = CausalStateFilter(2, 1, noise_std=0.3 * scale, **SMALL)
    moved.fit(observations * scale + shift, 50 * actions, 1e3 * rewards - 7, updates=3)
    restored = (moved.denoise(OBSERVATIONS * scale + shift, 50 * ACTIONS) - shift) / scale
    np.testing.assert_allclose(restored, trained().denoise(OBSERVATIONS, ACTIONS), atol=1e-3)


def test_a_seed_fixes_the_result_and_global_state_is_left_alone():
    torch_state, numpy_state = torch.get_rng_state(), repr(np.random.get_state())  # noqa: NPY002
    with torch.no_grad():
        models = [CausalStateFilter(2, 1, noise_std=0.3, seed=seed, **SMALL) for seed in (0, 1)]
        same, other = (model.fit(*episodes(), updates=3).to_bytes() for model in models)
    assert same == trained().to_bytes() != other
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert repr(np.random.get_state()) == numpy_state  # noqa: NPY002


def test_the_switches_remove_what_they_name():
    windows = sample_windows(REPLAY, 4, 10, np.random.default_rng(0))
    assert set(trained(bisimulation=False).update(windows)) == {"observation", "reward_model"}
    raw = trained(denoise_observations=False, features=("observation",), reward_noise_std=0.2)
    assert raw.feature_dim == 2
    np.testing.assert_array_equal(raw.denoise(OBSERVATIONS, ACTIONS), OBSERVATIONS)
    assert not np.allclose(raw.denoise_rewards(OBSERVATIONS, ACTIONS, REWARDS), REWARDS)
    np.testing.assert_array_equal(
        trained().denoise_rewards(OBSERVATIONS, ACTIONS, REWARDS), REWARDS
    )
    np.testing.assert_allclose(trained(delta=20).noise_std, Schedule().std(20))


def test_the_printed_estimate_adds_as_much_noise_again():
    added = trained(variant="paper").denoise(OBSERVATIONS, ACTIONS) - OBSERVATIONS
    assert added.std() == pytest.approx(0.3, rel=0.2)  # four sigma for 240 values


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_features_are_differentiable_and_can_be_anticipated(options):
    model = trained(**options)
    observations, actions = torch.tensor(OBSERVATIONS[:, 0]), torch.tensor(ACTIONS[:, 0])
    features, _, state = model.advance(
        model.initial_state(6), observations.requires_grad_(), actions
    )
    assert torch.autograd.grad(features.sum(), observations)[0].abs().min() > 0
    expected, rewards = model.anticipate(state, actions)
    assert (expected.shape, rewards.shape) == (features.shape, (6,))
    assert not torch.equal(expected, model.anticipate(state, actions + 1)[0])


def test_collapse_is_judged_by_spread_and_by_rank():
    cloud = np.random.default_rng(0).standard_normal((500, 3))
    assert not assess(cloud, cloud, cloud[:, :1]).collapsed
    assert assess(cloud, cloud, None).rank == pytest.approx(3, abs=0.05)
    assert "encoder" in assess(cloud, 1e-3 * cloud, None).reason
    assert "encoder" in assess(cloud, cloud[:, :1] * [1, 2, 3], None).reason
    assert "bisimulation" in assess(cloud, cloud, 0 * cloud).reason
    assert not assess(cloud, cloud, 0.02 * cloud).collapsed
    assert "bisimulation" in assess(cloud, cloud, 0.02 * cloud, constant_rewards=True).reason
    assert not assess(cloud, cloud, cloud, constant_rewards=True).collapsed
    assert not assess(cloud[:, :1], cloud[:, :1] * [1, 2, 3], None).collapsed


def untrained(**options):
    return CausalStateFilter(2, 1, **{"noise_std": 0.3, **SMALL, **options})


def test_zero_rewards_are_flagged_with_spread_and_rank_beside_the_raw_observations():
    """facebookresearch/deep_bisim4control#22: without rewards, a constant code has no loss."""
    with pytest.warns(CollapseWarning, match="codes have collapsed.*raw observations have rank"):
        model = untrained(features=FEATURES).fit(OBSERVATIONS, ACTIONS, 0 * REWARDS, updates=100)
    assert model.last_health.collapsed

    health = model.health(OBSERVATIONS, ACTIONS)
    memory = model.encode(OBSERVATIONS, ACTIONS)[..., 2:10].reshape(-1, SMALL["memory_dim"])

    def rank(covariance):
        shares = np.linalg.eigvalsh(covariance) / np.trace(covariance)
        return np.prod(shares**-shares)

    assert health.spread == pytest.approx(np.sqrt(memory.var(0).sum()), rel=1e-4)
    assert health.rank == pytest.approx(rank(np.cov(memory.T)))
    assert health.observation_rank == pytest.approx(
        rank(np.corrcoef(OBSERVATIONS.reshape(-1, 2).T))
    )
    assert health.causal_spread < 0.01 < health.spread
    assert 1 <= health.causal_rank <= SMALL["causal_dim"]

    rewarded = untrained(features=FEATURES).fit(OBSERVATIONS, ACTIONS, REWARDS, updates=100)
    assert not rewarded.last_health.collapsed


def test_collapsed_codes_are_reported_only_to_those_who_get_them():
    with warnings.catch_warnings(action="error"):
        model = untrained().fit(OBSERVATIONS, ACTIONS, 0 * REWARDS, updates=100)
    assert not model.last_health.collapsed
    with pytest.warns(CollapseWarning, match="codes have collapsed"):
        model.causal_states(OBSERVATIONS, ACTIONS)


def test_a_filter_loaded_in_inference_mode_learns():
    with torch.inference_mode():
        model = trained()
    assert model.learn(REPLAY, updates=1) == trained().learn(REPLAY, updates=1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", KINDS[:2], ids=str)
def test_a_reward_that_overflows_is_refused_and_never_becomes_nan(options):
    model = trained(**options)
    for attempt in (
        lambda: model.step_reward(model.initial_state(), [[0]], [1e50]),
        lambda: model.denoise_rewards(OBSERVATIONS, ACTIONS, 1e50 * REWARDS),
    ):
        with pytest.raises(InputError, match="overflows"):
            attempt()


WITH_NAN = np.where(np.arange(20)[:, None] == 4, np.nan, OBSERVATIONS)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: untrained(noise_std=-1), "must be positive"),
        (lambda: untrained(noise_std=0, variant="paper"), "must be positive"),
        (lambda: untrained(noise_std=[1, 1, 1]), "2 channels"),
        (lambda: untrained(reward_noise_std=-1), "reward_noise_std"),
        (lambda: untrained(c_t=1), "c_t"),
        (lambda: untrained(variant="best"), "corrected, paper"),
        (lambda: untrained(features=("causal",), bisimulation=False), "bisimulation"),
        (lambda: CausalStateFilter(0, 1), "obs_dim"),
        (
            lambda: untrained().fit(OBSERVATIONS, WITH_NAN[..., :1], REWARDS),
            r"nan at index \(4, 0\)",
        ),
        (lambda: trained(variant="paper").denoise(WITH_NAN, ACTIONS), "as printed"),
        (lambda: trained(guarded=False).denoise_with_std(OBSERVATIONS, ACTIONS), "guard"),
        (lambda: untrained().fit(OBSERVATIONS, ACTIONS, np.inf * REWARDS), "rewards"),
        (lambda: untrained().fit(*REPLAY[0][:3]), "list of them"),
        (lambda: untrained().fit(OBSERVATIONS, ACTIONS[:3], REWARDS), "6 episodes"),
        (lambda: untrained().fit(OBSERVATIONS, ACTIONS[:, :9], REWARDS), "9 actions"),
        (lambda: untrained().fit(OBSERVATIONS, OBSERVATIONS, REWARDS), "vector of 1"),
        (lambda: untrained().fit(OBSERVATIONS, ACTIONS, REWARDS[:, :9]), "one reward"),
        (lambda: untrained().fit([], [], []), "no episodes"),
        (lambda: untrained().fit(OBSERVATIONS[:, :1], ACTIONS[:, :1], None), "Use Denoiser"),
        (lambda: CausalStateFilter(2, 2).fit(OBSERVATIONS, np.full((6, 20), 2), None), "0 to 1"),
        (lambda: untrained().denoise(OBSERVATIONS, ACTIONS), "fit first"),
        (lambda: untrained().learn(REPLAY), "fit once first"),
        (lambda: trained().denoise(OBSERVATIONS), "needs actions"),
        (lambda: trained().step(trained().initial_state(), [[0, 0]], [[0]], elapsed=-1), "elapsed"),
        (lambda: trained().step(torch.zeros(1, 3), [[0, 0]], [[0]]), "initial_state"),
        (lambda: trained().learn((OBSERVATIONS, ACTIONS, REWARDS)), "list of Episode"),
        (lambda: trained().replay((OBSERVATIONS, ACTIONS, REWARDS)), "list of Episode"),
        (lambda: trained().denoise(OBSERVATIONS, ACTIONS, times=[range(20)] * 6), "without times"),
        (lambda: trained().update(REPLAY), "sample_windows"),
        (lambda: trained().initial_state(-1), "count"),
        (lambda: untrained().fit({"x": OBSERVATIONS}, None, None), "no episodes"),
        (lambda: untrained(features=None), "observation, memory, causal"),
        (lambda: CausalStateFilter.for_env("Pendulum-P"), "make_env"),
        (lambda: estimate_noise(OBSERVATIONS[:1]), "19 transitions"),
    ],
)
def test_bad_input_is_explained(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
