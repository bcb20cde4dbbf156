"""What each method shows to SAC, and that stored features stay those the policy would see."""

import json

import numpy as np
import pytest
import torch

from properties.product.agents.toy_tasks import task_id
from worldlemma import agents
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


@pytest.mark.parametrize("method", agents.METHODS)
def test_replayed_and_acted_on_features_are_the_present_front_ends(method):
    cheap = ["filter.score=mlp"] if method == "csr-adm-paper" else []
    learning = learn(task_id("Match"), 58, *cheap, method=method)
    front_end, episodes = learning.agent.front_end, learning.episodes(56, 56)
    online = [features_online(front_end, episode) for episode in episodes]
    by_action = {
        action.item(): features[t : t + 2]
        for episode, features in zip(episodes, online, strict=True)
        for t, action in enumerate(episode.actions)
    }
    batch = learning.transitions.sample(200, np.random.default_rng(0))
    stored = torch.stack([batch.features, batch.next_features], dim=1)
    # Batched and single steps round differently in float32.
    np.testing.assert_allclose(
        stored,
        learning.agent.standardised(np.array([by_action[a.item()] for a in batch.actions])),
        atol=1e-3,
    )
    present = features_online(front_end, learning.world.current())[-1]
    np.testing.assert_allclose(learning.state_dict()["features"][0], present, atol=1e-4)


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
    learning = learn(task_id("Match"), 43, method=method)
    front_end, episode = learning.agent.front_end, learning.world.finished[0]
    (encoded,) = front_end.encode([episode])
    assert encoded.features.shape[1] == features
    assert (encoded.rewards != episode.rewards).any() == denoises_rewards
    assert ("filter/bisimulation_loss" in front_end.learn([episode], 5)) == bisimulation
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


def test_titles_say_which_track_a_method_is():
    def title(*overrides):
        return agents.configure("Pendulum-P", overrides=overrides).title

    assert title() == "CSR-ADM (corrected)"
    assert title("method=csr-adm-paper") == "CSR-ADM (as printed)"
    assert title("method=no-bisimulation", "filter.variant=paper").endswith("(as printed)")
    assert "adaptation" in title("method=dmbp")


@pytest.mark.parametrize(("task", "collapses"), [("Unrewarded", True), ("Match", False)])
def test_dbc_collapses_without_rewards_and_says_so(tmp_path, task, collapses):
    settings = [
        "dbc.learning_rate=0.02",
        "dbc.bisimulation_weight=50",
        "warmup=50",
        "steps=300",
        "evaluate_every=300",
    ]
    config = agents.configure(task_id(task), "debug", overrides=settings, method="dbc", noise=0)
    reason = agents.train(config, tmp_path, device="cpu").evaluations[-1].collapse
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["representation/collapsed"] == collapses == (reason is not None)
    assert last["representation/observation_rank"] == pytest.approx(2, abs=0.1)
    assert not collapses or "raw observations" in reason
