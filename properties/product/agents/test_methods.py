"""What each method shows to SAC, and that stored features stay those the policy would see."""

import json

import numpy as np
import pytest
import torch

from properties.product.agents.toy_tasks import task_id
from worldlemma import agents
from worldlemma.agents.baselines.dbc import DBC
from worldlemma.agents.baselines.frames import FrameStack
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")


def learn(task, steps, *overrides, **fields):
    """The loop after `steps` steps. It refreshes at 43, 56, 69...: inside the toys' episodes."""
    fields = {"warmup": 43, "refresh_every": 13, "steps": 10_000} | fields
    overrides = ["sac.updates_per_step=0.2", *overrides]
    config = agents.configure(task, "debug", overrides=overrides, **fields)
    learning = OnlineLearning(config, Interaction(config), torch.device("cpu"))
    for _ in range(steps):
        learning.advance()
    return learning


def features_online(front_end, episode):
    memory, features = None, []
    for observation, action in zip(
        episode.observations, np.insert(episode.actions, 0, 0, axis=0), strict=True
    ):
        row, memory = front_end.step(memory, observation[None], action[None])
        features.append(row[0])
    return np.array(features)


@pytest.mark.parametrize("method", [name for name in agents.METHODS if name != "recurrent"])
def test_replayed_and_acted_on_features_are_the_present_front_ends(method):
    """Refreshes come at 42 and 57, so some steps were encoded and some added as they came."""
    cheap = ["filter.score=mlp"] if method == "csr-adm-paper" else []
    learning = learn(task_id("Match"), 69, *cheap, method=method, environments=3, realign=True)
    front_end, episodes = learning.agent.front_end.in_training(), learning.episodes(69, 69)
    online = [features_online(front_end, episode) for episode in episodes]
    by_action = {
        action.item(): (features[t : t + 2], encoded.rewards[t])
        for episode, features, encoded in zip(
            episodes, online, front_end.encode(episodes), strict=True
        )
        for t, action in enumerate(episode.actions)
    }
    replay = learning.transitions
    batch = replay.batch(replay.recent(100))
    assert sorted(batch.actions[:, 0].tolist()) == sorted(by_action)
    features, rewards = zip(*(by_action[action.item()] for action in batch.actions), strict=True)
    stored = torch.stack([batch.features, batch.next_features], dim=1)
    # Batched and single steps round differently in float32.
    np.testing.assert_allclose(stored, learning.agent.standardised(np.array(features)), atol=1e-3)
    np.testing.assert_allclose(batch.rewards, rewards, atol=1e-4)
    present = [features_online(front_end, e.current())[-1] for e in learning.world.environments]
    np.testing.assert_allclose(
        replay.features[replay.latest], learning.agent.standardised(np.array(present)), atol=1e-3
    )


def test_a_front_end_is_told_exactly_which_steps_are_new(monkeypatch):
    lessons = []

    def record(self, episodes, new_steps):
        lessons.append((np.concatenate([e.actions for e in episodes])[:, 0].tolist(), new_steps))
        return {}

    monkeypatch.setattr(FrameStack, "learn", record)
    learn(task_id("Match"), 57, method="raw", environments=3)
    (first, none), (second, new_steps) = lessons
    assert (len(set(first)), none, len(set(second)), new_steps) == (42, None, 57, 15)
    assert sorted(second[:42]) == sorted(first)


@pytest.mark.parametrize(("method", "missing"), [("csr-adm", True), ("stack", False)])
def test_only_a_filter_is_shown_gaps_and_the_others_get_the_last_reading(method, missing):
    learning = learn(task_id("Match"), 50, method=method, gaps=0.3)
    seen = np.array([episode.observations for episode in learning.episodes(50, 50)])
    assert np.isnan(seen).any() == missing
    assert np.mean(seen[:, 1:] == seen[:, :-1]) == pytest.approx(0.3 * (not missing), abs=0.15)
    assert np.isfinite(learning.agent.act(np.array([[np.nan, 1]]))).all()


def test_published_dmbp_learns_from_clean_states_and_rewards():
    learning = learn(task_id("Endless"), 45, method="dmbp-clean", noise=5, spikes=0.3)
    for episode in learning.episodes(45, 45):
        assert np.abs(episode.observations).max() <= 1
        assert (episode.rewards == 1).all()
    assert "trained on clean states" in learning.agent.config.title


def test_refreshing_costs_time_in_proportion_to_the_steps(monkeypatch):
    encoded, encode = [], FrameStack.encode

    def counting(self, episodes):
        encoded.append(sum(episode.steps for episode in episodes))
        return encode(self, episodes)

    monkeypatch.setattr(FrameStack, "encode", counting)
    learn("LinearGaussian", 4000, "sac.updates_per_step=0.001", method="raw", refresh_growth=0.1)
    assert encoded[-1] > 4000 / 1.1
    assert sum(encoded) <= 4000 * 1.1 / 0.1  # a refresh every 13 steps would encode 615,000


@pytest.mark.parametrize(
    ("method", "features", "denoises_rewards", "bisimulation"),
    [
        ("csr-adm", 2 + 8, True, True),
        ("no-bisimulation", 2 + 8, True, False),
        ("reward-denoising", 2, True, False),
        ("observation-denoising", 2, False, False),
        ("memory", 8, False, False),
    ],
)
def test_each_ablation_keeps_only_its_parts(method, features, denoises_rewards, bisimulation):
    learning = learn(task_id("Match"), 43, "filter.metric_loss=true", method=method)
    front_end, episode = learning.agent.front_end, learning.episodes(43, 43)[0]
    (encoded,) = front_end.encode([episode])
    assert encoded.features.shape[1] == features
    assert (encoded.rewards != episode.rewards).any() == denoises_rewards
    assert ("filter/bisimulation_loss" in front_end.learn([episode], 5)) == bisimulation
    assert front_end.filter.settings.drop_distractors == bisimulation
    denoised = front_end.filter.denoise([episode.observations], [episode.actions])[0]
    assert np.array_equal(denoised, episode.observations) == (method == "reward-denoising")


def test_the_paper_preset_is_tables_3_and_4():
    config = agents.configure("Pendulum-P", "paper", method="csr-adm-paper")
    sac = config.sac
    assert (config.steps, sac.replay_size, sac.batch_size) == (600_000, 10**6, 64)
    assert (sac.discount, sac.target_rate, sac.target_entropy) == (0.99, 0.005, 0.2)
    assert (sac.learning_rate, sac.hidden) == (3e-4, (256, 256))
    agent = OnlineLearning(config, Interaction(config), torch.device("cpu")).agent
    used = agent.front_end.filter.settings
    assert (used.variant, used.network, used.delta) == ("paper", "unet", 2)
    assert (used.rate, used.width) == (3e-4, 256)


def test_a_robot_has_the_guard_only_if_asked_or_if_its_sensors_have_faults():
    cases = [], ["spikes=0.1"], ["gaps=0.1"], ["filter.guarded=true"]
    chosen = [agents.configure("Hopper-P", overrides=case).filter.guarded for case in cases]
    assert [each is not False for each in chosen] == [False, True, True, True]


def test_titles_say_which_track_a_method_is():
    def title(*overrides):
        return agents.configure("Pendulum-P", overrides=overrides).title

    assert title() == "CSR-ADM (corrected)"
    assert title("method=csr-adm-paper") == "CSR-ADM (as printed)"
    assert title("method=no-bisimulation", "filter.variant=paper").endswith("(as printed)")
    assert "adaptation" in title("method=dmbp")


def dbc_health(task, folder):
    """What its last evaluation logs, and says of a collapse."""
    settings = ["dbc.learning_rate=0.02", "dbc.bisimulation_weight=50"]
    settings += ["warmup=50", "steps=300", "evaluate_every=300"]
    config = agents.configure(task_id(task), "debug", overrides=settings, method="dbc", noise=0)
    reason = agents.train(config, folder, device="cpu").evaluations[-1].collapse
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1]), reason


def test_dbc_draws_together_the_states_that_no_reward_tells_apart(tmp_path):
    (rewarded, reason), (unrewarded, _) = (
        dbc_health(task, tmp_path / task) for task in ("Match", "Unrewarded")
    )
    assert unrewarded["representation/spread"] < 0.4 * rewarded["representation/spread"]
    assert rewarded["representation/observation_rank"] == pytest.approx(2, abs=0.1)
    assert (rewarded["representation/collapsed"], reason) == (0, None)


def test_a_collapse_of_dbcs_encoder_is_logged_and_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(DBC, "train", lambda self, *_: self.encoder[-1].weight.data.mul_(0.9))
    logged, reason = dbc_health("Match", tmp_path)
    assert logged["representation/collapsed"] == 1
    assert "raw observations" in reason


def test_a_robots_own_values_yield_to_the_users_and_belong_to_its_preset_alone():
    def repeat_and_discount(*arguments, **options):
        config = agents.configure(*arguments, steps=5001, **options)
        return config.action_repeat, config.sac.discount

    assert repeat_and_discount("Hopper-V") == (3, 0.993)
    assert repeat_and_discount("Walker") == repeat_and_discount("Walker-P") == (3, 0.997)
    assert repeat_and_discount("Walker-V") == (6, 0.997)
    assert repeat_and_discount("Walker-V", overrides=["sac.discount=0.9"]) == (6, 0.9)
    assert repeat_and_discount("Walker-V", action_repeat=2) == (2, 0.997)
    assert repeat_and_discount("Walker-V", "paper") == (1, 0.99)
    assert repeat_and_discount("Ant-v5") == (1, 0.993)  # Gymnasium's is another body
