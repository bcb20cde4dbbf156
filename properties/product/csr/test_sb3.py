"""`worldlemma.sb3`: one filter for all environments, and a model is never parted from it."""

import numpy as np
import pytest

from properties.product.csr.systems import SMALL, Reach, Walk, trained
from worldlemma import CausalStateFilter, CausalStateWrapper, InputError, VectorCausalStateWrapper
from worldlemma.csr import Episode, FilterWarning

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize  # noqa: E402

from worldlemma.sb3 import VecCausalState, load  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(Monitor|fork)")
QUICK = {"n_steps": 32, "batch_size": 64, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}}


def learning(venv):
    causal = CausalStateFilter.for_env(venv, noise_std=0.3, **SMALL)
    return VecCausalState(venv, causal, warmup=50, updates_per_step=0.005)


def test_workers_share_one_filter_and_terminal_observations_are_filtered():
    model, venv = trained(reward_noise_std=0.2), SubprocVecEnv([Walk] * 2, start_method="fork")
    env = VecCausalState(venv, model)
    env.seed(0)
    features, rewards = [[row] for row in env.reset()], []
    for _ in range(15):
        seen, paid, dones, infos = env.step(np.full((2, 1), 0.5, np.float32))
        rewards.append(paid)
        for row in range(2):
            features[row] += [infos[row]["terminal_observation"]] if dones[row] else []
            features[row].append(seen[row])
    histories = venv.get_attr("history")
    env.close()
    np.testing.assert_array_equal(env.get_original_obs(), [each[-1][0][-1] for each in histories])
    for row, history in enumerate(histories):
        replayed = model.replay([Episode(*map(np.array, episode)) for episode in history])
        np.testing.assert_allclose(
            features[row], np.vstack([e.features for e in replayed]), atol=1e-4
        )
        np.testing.assert_allclose(
            np.array(rewards)[:, row], np.hstack([e.rewards for e in replayed]), atol=1e-4
        )


def test_every_saved_model_brings_the_filter_of_its_moment_and_goes_on_learning(tmp_path):
    env = learning(DummyVecEnv([Walk] * 2))
    evaluation = env.frozen(DummyVecEnv([Walk]))
    callbacks = [
        CheckpointCallback(64, str(tmp_path), "early"),
        EvalCallback(
            evaluation,
            eval_freq=64,
            n_eval_episodes=1,
            best_model_save_path=str(tmp_path),
            verbose=0,
        ),
    ]
    agent = sb3.PPO("MlpPolicy", env, **QUICK).learn(128, callbacks)
    early, gathered = env.filter.revision, env.filter.experience.steps
    assert early > 0
    assert gathered <= 128  # evaluation taught it nothing
    agent.learn(192).save(tmp_path / "last")
    assert env.filter.revision > early

    for name in ("early_128_steps", "best_model"):
        frozen = load(sb3.PPO, tmp_path / name, DummyVecEnv([Walk]), training=False).get_env()
        assert (frozen.filter.revision, frozen.training) == (early, False)
    resumed = load(sb3.PPO, tmp_path / "last", DummyVecEnv([Walk] * 2))
    assert resumed.get_env().filter.to_bytes() == env.filter.to_bytes()
    resumed.learn(256).save(tmp_path / "later")
    later = load(sb3.PPO, tmp_path / "later", DummyVecEnv([Walk])).get_env().filter
    assert later.revision == resumed.get_env().filter.revision > env.filter.revision

    with pytest.raises(ValueError, match=r"worldlemma\.sb3\.load"):
        sb3.PPO.load(tmp_path / "last", learning(DummyVecEnv([Walk])))


def test_a_goal_conditioned_agent_trains_and_reloads(tmp_path):
    replay = {"replay_buffer_class": sb3.HerReplayBuffer, "buffer_size": 200, "learning_starts": 70}
    options = {"batch_size": 8, "policy_kwargs": {"net_arch": [4]}, **replay}
    sb3.SAC("MultiInputPolicy", learning(DummyVecEnv([Reach])), **options).learn(74).save(
        tmp_path / "a"
    )
    agent = load(sb3.SAC, tmp_path / "a", DummyVecEnv([Reach]))
    assert agent.get_env().filter.fitted
    assert agent.predict(agent.get_env().reset())[0].shape == (1, 1)


def test_mistakes_are_explained(tmp_path):
    venv = DummyVecEnv([Walk])
    for wrapper in (CausalStateWrapper, VectorCausalStateWrapper):
        with pytest.raises(InputError, match="VecCausalState"):
            wrapper(venv, trained())
    with pytest.raises(InputError, match="make_vec_env"):
        VecCausalState(Walk())
    with pytest.raises(InputError, match="norm_obs=False"):
        VecCausalState(VecNormalize(venv))
    with pytest.warns(FilterWarning, match="learned nothing"):
        sb3.PPO("MlpPolicy", learning(DummyVecEnv([Walk] * 2)), **QUICK).save(tmp_path / "early")
    sb3.PPO("MlpPolicy", DummyVecEnv([Walk] * 2), **QUICK).save(tmp_path / "plain")
    with pytest.raises(InputError, match="holds no filter"):
        load(sb3.PPO, tmp_path / "plain", venv)
