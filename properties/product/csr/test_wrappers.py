"""The Gymnasium wrappers: an agent sees what the filter makes of each episode, and nothing else."""

import warnings
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from properties.product.csr.systems import SMALL, Reach, Walk, trained
from worldlemma import CausalStateFilter, CausalStateWrapper, InputError, VectorCausalStateWrapper
from worldlemma.csr import Episode, FilterWarning, collect_episodes

pytestmark = [
    pytest.mark.filterwarnings("ignore::worldlemma.csr.UnclearNoiseWarning"),
    pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning"),
    pytest.mark.filterwarnings("ignore:.*WARN"),  # Gymnasium's advice on wrappers and bounds
]
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # float32, summed in another order


def small_filter(env, **options):
    return CausalStateFilter.for_env(env, noise_std=0.3, **SMALL, **options)


def expected(model, env):
    """Features and rewards of everything that a `Walk` has emitted, computed offline."""
    replayed = model.replay([Episode(*map(np.array, episode)) for episode in env.history])
    return [
        np.concatenate([getattr(e, name) for e in replayed]) for name in ("features", "rewards")
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda: gymnasium.make("Pendulum-v1"),
        lambda: gymnasium.make("CartPole-v1"),
        lambda: Walk(spaces.Discrete(3, start=-1)),
        lambda: Walk(spaces.MultiDiscrete([2, 3])),
        lambda: Walk(spaces.MultiBinary(2)),
        lambda: gymnasium.make("Blackjack-v1"),
        lambda: gymnasium.make("FrozenLake-v1"),
        Reach,
    ],
)
@pytest.mark.parametrize("fitted", [False, True])
def test_check_env_passes(build, fitted):
    model = small_filter(build(), reward_noise_std=0.1)
    if fitted:
        model.fit(*collect_episodes(build(), 20), updates=1)
    check_env(CausalStateWrapper(build(), model), skip_render_check=True)


def test_each_episode_is_filtered_afresh_however_the_last_ended():
    model, inner = trained(reward_noise_std=0.2), Walk()
    env = CausalStateWrapper(inner, model)
    env.action_space.seed(0)
    features, rewards, endings = [env.reset(seed=0)[0]], [], set()
    for t in range(50):
        feature, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        features.append(feature)
        rewards.append(reward)
        endings.add((terminated, truncated))
        if terminated or truncated or t == 20:
            features.append(env.reset()[0])
    assert endings == {(False, False), (True, False), (False, True)}
    for found, wanted in zip((features, rewards), expected(model, inner), strict=True):
        np.testing.assert_allclose(found, wanted, **ROUNDING)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_vector_wrapper_is_right_in_every_autoreset_mode(mode):
    model, inner = trained(reward_noise_std=0.2), SyncVectorEnv([Walk] * 3, autoreset_mode=mode)
    env = VectorCausalStateWrapper(inner, model)
    env.action_space.seed(0)
    features, rewards = [[row] for row in env.reset(seed=0)[0]], [[], [], []]
    restarting = np.zeros(3, bool)
    for _ in range(25):
        seen, paid, terminated, truncated, info = env.step(env.action_space.sample())
        ended = terminated | truncated
        assert seen in env.observation_space
        assert not paid[restarting].any()
        for row in range(3):
            if ended[row] and mode == AutoresetMode.SAME_STEP:
                features[row].append(info["final_obs"][row])
            features[row].append(seen[row])
            rewards[row] += [] if restarting[row] else [paid[row]]
        restarting = ended & (mode == AutoresetMode.NEXT_STEP)
        if ended.any() and mode == AutoresetMode.DISABLED:
            fresh, _ = env.reset(options={"reset_mask": ended})
            np.testing.assert_array_equal(fresh[~ended], seen[~ended])
            for row in np.flatnonzero(ended):
                features[row].append(fresh[row])
    for row, walk in enumerate(inner.envs):
        for found, wanted in zip((features[row], rewards[row]), expected(model, walk), strict=True):
            np.testing.assert_allclose(found, wanted, **ROUNDING)


def test_steps_in_and_out_of_inference_mode_can_be_mixed():
    model, inner = trained(), Walk()
    env = CausalStateWrapper(inner, model)
    features = [env.reset(seed=0)[0]]
    with torch.inference_mode():
        features.append(env.step(np.ones(1, np.float32))[0])
    features += [env.reset()[0], env.step(np.ones(1, np.float32))[0]]
    np.testing.assert_allclose(features, expected(model, inner)[0], **ROUNDING)


@pytest.mark.parametrize(
    ("env", "seed", "message"),
    [
        (SyncVectorEnv([Walk]), 0, "single environment"),
        ("Walk", 0, "make_env"),
        (Walk(), -1, "seed"),
    ],
)
def test_a_bad_request_for_episodes_is_explained(env, seed, message):
    with pytest.raises(InputError, match=message):
        collect_episodes(env, 5, seed=seed)


def test_episodes_can_be_collected_without_a_seed():
    assert sum(map(len, collect_episodes(Walk(), 5, seed=None)[2])) == 5


def run(env, steps):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        features = env.step(env.action_space.sample())[0]
    return features


def test_an_untrained_filter_learns_and_running_states_follow_the_new_weights():
    inner = SyncVectorEnv([lambda: Walk(longest=30)] * 8)
    model = small_filter(inner)
    env = VectorCausalStateWrapper(inner, model, warmup=50, updates_per_step=0.01)
    run(env, 9)
    revisions = {model.revision}
    while len(revisions) < 3:  # untrained, after the first fit, after a later lesson
        env.step(env.action_space.sample())
        revisions.add(model.revision)
    features = env.step(env.action_space.sample())[0]
    assert min(revisions) == 0
    assert model.revision == max(revisions)
    np.testing.assert_allclose(
        features, [expected(model, w)[0][-1] for w in inner.envs], **ROUNDING
    )


@pytest.mark.parametrize(("learn", "updates"), [(None, 0), (True, 2)])
def test_a_trained_filter_learns_only_when_told_even_if_no_episode_ends(learn, updates):
    model = trained()
    run(CausalStateWrapper(Walk(longest=9000), model, learn=learn, updates_per_step=0.01), 400)
    assert model.revision == trained().revision + updates


def test_a_reloaded_online_filter_goes_on_learning_from_its_experience(tmp_path):
    options = {"warmup": 50, "updates_per_step": 0.005}
    model = small_filter(inner := SyncVectorEnv([Walk] * 4))
    run(VectorCausalStateWrapper(inner, model, **options), 40)
    model.save(tmp_path / "filter")
    resumed = CausalStateFilter.load(tmp_path / "filter")
    assert resumed.experience.steps == model.experience.steps > 100
    for each in (model, resumed):
        run(VectorCausalStateWrapper(inner, each, **options), 50)
    assert resumed.revision == model.revision + 2  # the original counts as trained, and is frozen


def test_an_untrained_filter_is_not_frozen_or_saved_in_silence(tmp_path):
    model = small_filter(Walk())
    with pytest.warns(FilterWarning, match="frozen"):
        CausalStateWrapper(Walk(), model, learn=False).reset()
    with pytest.warns(FilterWarning, match="learned nothing"):
        model.save(tmp_path / "filter")
    evaluation = CausalStateWrapper(Walk(), model, learn=False)
    CausalStateWrapper(Walk(), model)  # which will teach it
    with warnings.catch_warnings(action="error"):
        evaluation.reset()


@pytest.mark.filterwarnings("ignore:.*(fork|ERROR)")
@pytest.mark.parametrize("shared", [True, False])
def test_a_filter_does_not_learn_in_a_worker(shared):
    model = small_filter(Walk())
    build = [lambda: CausalStateWrapper(Walk(), model if shared else small_filter(Walk()))]
    envs = AsyncVectorEnv(build, context="fork")
    with pytest.raises(InputError, match="VectorCausalStateWrapper"):
        envs.reset()
    envs.close(terminate=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_frozen_filter_works_in_a_worker():
    model = trained()
    envs = AsyncVectorEnv([lambda: CausalStateWrapper(Walk(), model)], context="fork")
    features = envs.reset(seed=0)[0][0]
    envs.close()
    np.testing.assert_array_equal(features, CausalStateWrapper(Walk(), model).reset(seed=0)[0])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_dict_keeps_its_keys_and_units_and_gains_the_memory(mode):
    model = small_filter(Reach()).fit(*collect_episodes(Reach(), 200), updates=1)
    inner = SyncVectorEnv([Reach] * 2, autoreset_mode=mode)
    env, errors = VectorCausalStateWrapper(inner, model), []
    env.reset(seed=0)
    for _ in range(40):
        seen = env.step(np.full((2, 1), 0.3, np.float32))[0]
        assert seen in env.observation_space
        for row, task in enumerate(inner.envs):
            assert (seen["desired_goal"][row], seen["gear"][row]) == (task.goal, task.last["gear"])
            errors.append(seen["achieved_goal"][row] - task.place)
    assert set(seen) == {*Reach().observation_space, "memory"}
    assert model.obs_dim == 6  # the memory does not see the goal
    assert np.mean(np.square(errors)) < 0.5 * 0.3**2


@pytest.mark.parametrize(
    "reward",
    [2, np.float16(2), np.array(2), np.array([2.0]), [2], torch.tensor([[2.0]]), Fraction(2)],
)
def test_a_reward_may_take_any_numeric_form(reward):
    env = CausalStateWrapper(
        gymnasium.wrappers.TransformReward(Walk(), lambda _: reward), trained()
    )
    env.reset()
    assert env.step(np.zeros(1, np.float32))[1] == 2
    assert collect_episodes(env.env, 1)[2][0].tolist() == [2]


def test_a_filter_learns_online_through_missing_readings():
    def drop(observation):
        return np.where(observation > 1, np.nan, observation)

    inner = gymnasium.wrappers.TransformObservation(Walk(longest=9000), drop, None)
    model = small_filter(inner)
    assert np.isfinite(run(CausalStateWrapper(inner, model, warmup=50), 402)).all()
    assert model.fitted


def with_spaces(**changed):
    env = Walk()
    vars(env).update(changed)
    return env


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (with_spaces(observation_space=spaces.Text(4)), "vectors and discrete"),
        (with_spaces(observation_space=spaces.Box(0, 1, (4, 4, 3))), "images"),
        (with_spaces(action_space=spaces.Text(3)), "Discrete"),
        (with_spaces(observation_space=spaces.Box(0, 1, (5,))), r"needs \(5, 1\)"),
        (SyncVectorEnv([Walk]), "VectorCausalStateWrapper"),
    ],
)
def test_an_unsupported_environment_is_refused_at_once(env, message):
    with pytest.raises(InputError, match=message):
        CausalStateWrapper(env, trained())
