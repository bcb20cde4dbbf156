"""A monitor in a user's own loop, and the Stable-Baselines3 callback that is built on it."""

import copy
import html
import math
import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import worldlemma as wl
from properties.product.audit import drift
from worldlemma.audit.steps import Steps


def feed(monitor, steps, seed=0):
    env, noise = drift.Env(), np.random.default_rng(seed)
    seen, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = -seen[:1] + drift.EXPLORE * noise.normal()
        following, reward, terminated, truncated, _ = env.step(action)
        monitor.add(seen, action, reward, following, terminated, truncated)
        seen = env.reset()[0] if terminated else following


def test_a_fault_is_new_once_and_too_early_is_not_a_fault(tmp_path):
    agent = drift.agent()
    monitor = wl.Monitor(agent, frame_count=128)
    feed(monitor, 2500)
    healthy = monitor.check(2500, updates=None)
    assert healthy.verdict.startswith("Every part of the agent is sound.")
    assert (healthy.scalars["audit/findings"], healthy.scalars["audit/faulty/reward"]) == (0, 0)
    assert healthy.scalars["audit/reward/reward_r2"] == pytest.approx(1)
    assert all(type(x) is float and math.isfinite(x) for x in healthy.scalars.values())
    assert "audit/actor/real_return" not in healthy.scalars

    agent.predict_reward = lambda state: 0 * state[:, 0]
    early = monitor.check(2600, updates=10)
    assert (early.findings, "audit/faulty/reward" in early.scalars) == ((), False)
    first, second = (monitor.check(step, updates=10**5) for step in (2700, 2800))
    assert (first.new[0].kind, first.scalars["audit/faulty/reward"]) == ("no_reward_skill", 1)
    assert (second.findings[0].kind, second.new) == ("no_reward_skill", ())
    assert "The fault is in the reward head" in html.unescape(second._repr_html_())
    with pytest.raises(wl.InputError, match="Give a later one"):
        monitor.check(2800, updates=None)


class Restless(torch.nn.Module):
    """Everything that a check could disturb."""

    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Tanh()
        self.encoder, self.head = torch.nn.Sequential(*layers), torch.nn.Linear(8, 1).eval()

    def encode(self, inputs):
        return self.encoder(inputs)

    def policy(self, state):
        noise = random.random() + np.random.normal() + torch.randn(len(state), 1)  # noqa: NPY002
        return self.head(state) + noise


def test_a_check_between_forward_and_backward_disturbs_nothing(tmp_path):
    def train(checked):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002
        agent = Restless()
        optimiser = torch.optim.Adam(agent.parameters())
        monitor = wl.Monitor(agent, frame_count=64, out=tmp_path if checked else None)
        feed(monitor, 400)
        for step in (1, 2):
            loss = agent.policy(agent.encode(torch.randn(5, 2))).square().mean()
            if checked and step == 2:
                assert monitor.check(step, updates=step).scalars["audit/actor/action_variety"]
            loss.backward()  # onto the last step's gradients
            optimiser.step()
        return agent, [part.training for part in agent.modules()]

    with torch.random.fork_rng():
        (plain, modes), (watched, watched_modes) = train(False), train(True)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert watched_modes == modes
    with pytest.raises(wl.InputError, match="already holds"):
        wl.Monitor(plain, out=tmp_path)


def test_steps_are_recorded_as_rows_however_the_episodes_end():
    steps, buffer = Steps(spaces.Discrete(2, start=5), 1000, 0), np.zeros(1)

    def add(before, action, reward, after, terminated=False, truncated=False):
        buffer[0] = after  # an environment may reuse its array
        return steps.add(0, (np.array([before]), action, reward, buffer), terminated, truncated)

    assert [add(0, 5, 1, 1), add(1, torch.tensor(6), 2, 2, True)] == [None, 3]
    add(2, 5, 0, 10)  # the step in which a vector environment resets
    add(10, 6, 4, 11)
    assert add(20, 5, 8, 21, truncated=True) == 8  # the loop had reset without saying so
    rows = steps.recording.replay().sample(1, 7, 0)
    assert rows.observations.ravel().tolist() == [0, 1, 2, 10, 11, 20, 21]
    assert (rows.actions[0] @ [5, 6]).tolist() == [0, 5, 6, 0, 6, 0, 5]
    assert rows.rewards[0].tolist() == [0, 1, 2, 0, 4, 0, 8]
    flags = rows.is_first, rows.is_last, rows.is_terminal
    assert [np.flatnonzero(flag).tolist() for flag in flags] == [[0, 3, 5], [2, 4, 6], [2]]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (([0.0], 1, 0, [0.0]), "Give the monitor the `action_space`"),
        (({"a": [0.0]}, [0.5], 0, [0.0]), "The observation is a dict"),
        (([[0.0], [1]], [[0.5], [1]], [0, 0], [[0.0], [1]]), "one environment at a time"),
        (([0.0], [0.5], 0, [0.0, 1]), "have the shapes"),
    ],
)
def test_a_step_that_cannot_be_recorded_is_refused(step, words):
    monitor = wl.Monitor(torch.tanh)
    with pytest.raises(wl.InputError, match=words):
        monitor.add(*step, False, False)
    with pytest.raises(wl.InputError, match="has no experience"):
        monitor.check(1, updates=0)


def test_the_flags_of_a_vector_environment_are_refused_with_the_way_out():
    rows, flags = np.zeros((2, 1)), np.zeros(2, bool)
    with pytest.raises(wl.InputError, match="one environment at a time"):
        wl.Monitor(torch.tanh).add(rows, rows, np.zeros(2), rows, flags, flags)


@pytest.mark.parametrize(
    ("mode", "slip", "words"),
    [
        ("NextStep", None, ""),
        ("SameStep", None, ""),
        ("SameStep", "final_obs", "give the monitor the true last one"),
        ("NextStep", "env", "say which took it"),
    ],
)
def test_both_kinds_of_autoreset_are_read_and_their_slips_named(mode, slip, words):
    envs = gymnasium.vector.SyncVectorEnv([drift.Env] * 2, autoreset_mode=mode)
    steps, (seen, _), ends = Steps(None, 1000, 0), envs.reset(seed=0), 0
    for _ in range(150):
        following, rewards, ended, cut, info = envs.step(-seen[:, :1])
        for n in range(2):
            final = ended[n] and mode == "SameStep" and slip != "final_obs"
            step = seen[n], -seen[n, :1], rewards[n], (info["final_obs"] if final else following)[n]
            ends += steps.add(0 if slip == "env" else n, step, ended[n], cut[n]) is not None
        seen = following
    doubts = " ".join(steps.doubts())
    assert (words in doubts, bool(doubts)) == (True, bool(slip))
    if not slip:
        rows = steps.recording.replay().sample(1000, 1, 0)
        assert rows.is_terminal.sum() == ends > 5
        assert (rows.is_terminal == (rows.observations[..., 1] == 0)).all()


def test_steps_that_turn_to_nan_are_a_finding_and_no_crash():
    monitor = wl.Monitor(drift.agent(), frame_count=64)
    feed(monitor, 500)
    for step in range(100):
        monitor.add(
            [np.nan] * 2, [np.nan], (np.nan, -np.inf)[step > 50], [np.nan] * 2, step % 9 == 0, 0
        )
    assert monitor.check(600, updates=None).findings[0].kind == "invalid_experience"


def test_an_encoders_measurements_show_as_a_table():
    measured = wl.audit_encoder(lambda x: 0 * x, torch.arange(64.0).view(32, 2).cos())
    shown = measured._repr_html_()
    assert measured.findings[0].message in html.unescape(shown)
    assert measured.unmeasured["lee"] in html.unescape(shown)


SMALL = {"policy_kwargs": {"net_arch": [16]}, "seed": 0, "device": "cpu"}
OFF_POLICY = SMALL | {"learning_starts": 100, "train_freq": 20, "batch_size": 16}
MODELS = {
    "PPO": ("CartPole-v1", SMALL | {"n_steps": 64, "n_epochs": 1}),
    "A2C": ("Pendulum-v1", SMALL | {"n_steps": 50}),
    "DQN": ("CartPole-v1", OFF_POLICY),
    "SAC": ("Pendulum-v1", OFF_POLICY),
    "TD3": ("Pendulum-v1", OFF_POLICY),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_callback_reads_the_model_rightly_and_leaves_its_learning_alone(name):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env

    from worldlemma.sb3 import AuditCallback
    from worldlemma.sb3.audited import Audited

    def learned(callback):
        task, options = copy.deepcopy(MODELS[name])  # the models add to them
        return getattr(sb3, name)("MlpPolicy", make_vec_env(task, 2), **options).learn(
            440, callback
        )

    callback = AuditCallback(300, frame_count=64)
    with torch.random.fork_rng():
        plain, model = learned(None), learned(callback)
    torch.testing.assert_close(model.policy.state_dict(), plain.policy.state_dict(), rtol=0, atol=0)
    rows = callback.check.result["checkpoints"]
    assert [row["step"] for row in rows] == [300, model.num_timesteps]
    assert rows[-1]["updates"] > 0
    assert rows[-1]["flag_conflicts"] == 0
    assert rows[-1]["terminal_share"] == (MODELS[name][0] == "CartPole-v1")

    audited, seen = Audited(model), torch.randn(1, 5, model.observation_space.shape[0])
    with torch.no_grad():
        state = audited.trace(seen, None, None, torch.ones(1, 5)).state[0]
        law, likeliest = audited.policy(state), model.policy._predict(seen[0], deterministic=True)
        if name == "SAC":
            law = law.base_dist.mean.tanh()
        torch.testing.assert_close(law if torch.is_tensor(law) else law.mode, likeliest)
        if name in ("SAC", "TD3"):
            value = torch.minimum(*model.critic(seen[0], likeliest))
        else:
            value = (model.q_net if name == "DQN" else model.policy.predict_values)(seen[0])
        torch.testing.assert_close(audited.value(state), value.amax(1))


class Frozen(gymnasium.Env):
    """Its camera shows one frame for ever."""

    observation_space, action_space = spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.Discrete(2)
    frame = np.random.default_rng(0).integers(256, size=(36, 36, 3), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.frame, {}

    def step(self, action):
        return self.frame, float(action), False, False, {}


def test_the_callback_prints_a_finding_and_ends_learning_on_it(capsys):
    sb3 = pytest.importorskip("stable_baselines3")
    from worldlemma.sb3 import AuditCallback

    small = {"features_extractor_kwargs": {"features_dim": 8}}
    with torch.random.fork_rng():
        model = sb3.PPO("CnnPolicy", Frozen(), policy_kwargs=small, device="cpu")
        model.learn(10_000, AuditCallback(240, fail_on="experience", frame_count=16))
    assert model.num_timesteps == 240
    assert capsys.readouterr().out.count("experience: frozen frames") == 1


def test_every_check_is_logged_and_none_ends_learning_by_failing(tmp_path, monkeypatch, caplog):
    """No episode ends, so DQN itself writes no log. It is compiled, and its rate starts at 0."""
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.logger import configure

    from worldlemma.sb3 import AuditCallback

    def check(monitor, step, *, updates):
        if step == 40:
            raise wl.InputError("The encoder fails.")
        return real(monitor, step, updates=updates)

    real, options = wl.Monitor.check, copy.deepcopy(OFF_POLICY)
    monkeypatch.setattr(wl.Monitor, "check", check)
    with torch.random.fork_rng():
        model = sb3.DQN("MlpPolicy", "MountainCar-v0", lambda left: 1e-3 * (1 - left), **options)
        model.policy = torch.compile(model.policy, backend="eager")
        model.set_logger(configure(str(tmp_path), ["csv"]))
        model.learn(60, AuditCallback(20, frame_count=16))
    model.logger.close()
    assert len((tmp_path / "progress.csv").read_text().splitlines()) == 1 + 2
    assert "Step 40 is not audited. The encoder fails." in caplog.text
