"""The guide's adapter, taken from its page, on a small stand-in for the public repository."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from experiments.choice import page
from experiments.choice.public import public_pool
from experiments.publishing import filled
from properties.product.promises.test_manual import examples
from worldlemma import InputError

IN_RSSM = ("obs_encoder", "gru", "prior_net", "post_net")
EPOCHS, EPISODES, LENGTH = (5, 10, 15), 20, 30
ENVIRONMENT = """
import gymnasium, numpy as np

class Drift(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, (8,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.random(8, np.float32), {}

    def step(self, action):
        self.steps += 1
        return self.np_random.random(8, np.float32), 0.5, self.steps == 30, False, {}

def make():
    return Drift()
"""


@pytest.fixture
def lander(tmp_path, monkeypatch):
    """Writes the page's lander.py beside files with the repository's names, and gives its names."""
    monkeypatch.chdir(tmp_path)
    Path("lander.py").write_text("\n\n".join(examples(page.GUIDE)), "utf-8")
    names = runpy.run_path("lander.py")
    for folder in ("wm_checkpoints", "logs"):
        Path(folder).mkdir()
    torch.manual_seed(0)
    log = ""
    for epoch in EPOCHS:
        weights = names["Lander"](12, 3).state_dict()
        weights = {"rssm." * name.startswith(IN_RSSM) + name: x for name, x in weights.items()}
        torch.save(weights, f"wm_checkpoints/world_model_20260101_120000_epoch_{epoch}.pt")
        log += f"  [1/3] Epoch {epoch} -- a.pt\n"
        log += "".join(f"[Episode {n}] return={n - epoch:+.2f}, steps=9\n" for n in range(EPISODES))
    Path("logs/mpc_eval_logs.txt").write_text(log, "utf-8")
    torch.save(weights, "world_model.pt")
    for part, outputs in (("actor", 4), ("critic", 1)):
        torch.save(names["head"](15, 12, outputs).state_dict(prefix="net."), f"{part}.pt")
    random = np.random.default_rng(0)
    seen = random.random((EPISODES, LENGTH + 1, 8), np.float32)
    episode, step = np.indices((EPISODES, LENGTH)).reshape(2, -1)
    np.savez(
        "lunarlander_val_dataset.npz",
        ep_index=episode,
        step_index=step,
        obs=seen[episode, step],
        next_obs=seen[episode, step + 1],
        actions=random.integers(4, size=len(step)),
        rewards=seen[episode, step + 1, 0],
        dones=1 * (step == LENGTH - 1),
    )
    return names


def audited(command, *arguments):
    result = command("audit", *arguments, "--frame-count", 64, "--out", "audit")
    assert result.status == 0, result.err
    return json.loads(Path("audit/audit.json").read_text("utf-8"))["checkpoints"]


def test_the_page_shows_the_code_that_the_study_runs():
    assert filled(page.GUIDE, page.listings()) == page.GUIDE.read_text("utf-8")


def test_every_part_of_the_world_model_is_measured(lander, command):
    public_pool(Path(), Path("data"))
    given = "--frames", "data/episodes.npz", "--returns", "data/returns.csv"
    rows = audited(command, "wm_checkpoints", "--model", "lander.py:load", *given)
    assert [(row["step"], row["return"]) for row in rows] == [(n, 9.5 - n) for n in sorted(EPOCHS)]
    measures = "information", "decoder_error", "open_loop_error", "reward_r2", "terminal_recall"
    assert [name for name in measures if rows[-1][name] is None] == []


def test_the_pilot_is_played(lander, command):
    Path("drift.py").write_text(ENVIRONMENT, "utf-8")
    given = "--model", "lander.py:load_pilot", "--env", "drift.py:make"
    (row,) = audited(command, "world_model.pt", *given)
    assert row["return"] == 15
    assert None not in (row["actor_edge"], row["recorded_critic_error"])


def test_following_an_episode_and_tracing_it_agree_and_forget_the_one_before(lander):
    pilot = lander["load_pilot"](Path("world_model.pt"))
    seen, actions = torch.rand(2, 6, 8), torch.eye(4)[torch.randint(4, (2, 6))]
    first = (torch.arange(6) % 4 == 0).expand(2, 6)
    torch.manual_seed(0)
    traced = pilot.trace(seen, actions, torch.zeros(2, 6), first).state
    torch.manual_seed(0)
    for t in range(6):
        if first[0, t]:
            memory, actions[:, t] = None, 0
        state, memory = pilot.observe(memory, actions[:, t], seen[:, t])
        torch.testing.assert_close(state, traced[:, t])


def test_each_frame_has_the_reward_that_came_with_it_and_the_last_is_terminal(lander):
    public_pool(Path(), Path("data"))
    with np.load("data/episodes.npz") as rows:
        later = ~rows["is_first"]
        assert np.array_equal(rows["reward"][later], rows["observation"][later, 0])
        assert np.array_equal(rows["prev_action"].sum(1), later)
        assert np.array_equal(rows["is_terminal"], np.roll(~later, -1))


def test_a_log_that_lacks_returns_is_refused(lander):
    log = Path("logs/mpc_eval_logs.txt")
    log.write_text(log.read_text("utf-8").rpartition("[Episode")[0], "utf-8")
    with pytest.raises(InputError, match="19 returns for epoch 15"):
        public_pool(Path(), Path("data"))
