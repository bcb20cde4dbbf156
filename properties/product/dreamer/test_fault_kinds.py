"""The fault study's runs have the faults that their names promise."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from experiments.faults import training
from experiments.faults.kinds import FAULTS, HEALTHY
from worldlemma._core.run_folder import RunFolder
from worldlemma._core.settings import apply_overrides
from worldlemma.dreamer.config import PRESETS
from worldlemma.dreamer.experience import stack_rows
from worldlemma.dreamer.training import Trainer

KINDS = {kind.name: kind for kind in (*HEALTHY, *FAULTS)}
TINY = replace(PRESETS["debug"], env="CartPole-v1", device="cpu")


def played(name, updates=0):
    """The agent, and the rows that it stored while pushing left twice and right once."""
    with closing(Trainer(TINY)) as trainer:
        if change := KINDS[name].change:
            change(trainer)
        for tick in range(60):
            rows = [player.advance(int(tick % 3 == 0)) for player in trainer.players]
            trainer.replay.add(stack_rows(rows))
    for seed in range(updates):
        trainer.agent.update(trainer.replay.sample(8, 4, np.random.default_rng(seed)))
    return trainer.agent, stack_rows(trainer.replay.unsaved)


@pytest.mark.parametrize(
    ("name", "key", "altered"),
    [
        ("lost-terminals", "is_terminal", np.zeros_like),
        ("lost-rewards", "reward", np.zeros_like),
        ("large-rewards", "reward", lambda rewards: 100 * rewards),
    ],
)
def test_a_change_of_the_experience_alters_one_column(name, key, altered):
    (_, right), (_, stored) = played("healthy"), played(name)
    assert not np.array_equal(right[key][:59], stored[key][:59])
    for column, expected in (right | {key: altered(right[key])}).items():
        assert np.array_equal(stored[column][:59], expected[:59]), column


@pytest.mark.parametrize("key", ["action", "reward"])
def test_a_shifted_column_is_one_step_behind_the_rest(key):
    (_, right), (_, stored) = played("healthy"), played(f"shifted-{key}s")
    for column, rows in right.items():
        assert np.array_equal(stored[column], rows[:-1] if column == key else rows[1:]), column


def test_frozen_frames_change_only_between_episodes():
    _, rows = played("frozen-frames")
    assert np.array_equal(np.diff(rows["observation"], axis=0).any(-1), rows["is_first"][1:])


@pytest.mark.parametrize(
    ("name", "actor", "critic"),
    [("frozen-actor", 0, 1), ("frozen-critic", 1, 0), ("reversed-actor", -1, 1)],
)
def test_a_fault_of_behaviour_stops_or_reverses_one_step(name, actor, critic):
    def step(name):
        agent, rows = played(name)
        agent.world_model.reward_head.output.bias.detach()[33] = 3  # so that returns are not zero
        agent.update({key: rows[key][:4] for key in rows})
        return agent.behaviour.actor.output.bias, agent.behaviour.critic.output.bias

    for found, right, factor in zip(step(name), step("healthy"), (actor, critic), strict=True):
        assert right.any()
        assert torch.allclose(found, factor * right, atol=1e-5)


@pytest.mark.parametrize("name", ["healthy", "action-blind"])
def test_only_blind_dynamics_ignore_the_action(name):
    rssm = played(name, updates=2)[0].world_model.rssm
    left, right = rssm.advance(rssm.initial(2), torch.eye(2))
    assert torch.equal(left, right) == (name == "action-blind")


def test_every_kinds_settings_are_valid_and_change_something():
    for kind in list(KINDS.values())[1:]:
        for task in kind.tasks:
            config = training.TASKS[task]
            assert kind.change or apply_overrides(config, kind.settings) != config, kind.name


def test_the_index_has_true_returns_and_finished_runs_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "plot", lambda self: None)
    monkeypatch.setitem(training.TASKS, "cartpole", TINY)
    monkeypatch.setattr(training, "random_return", lambda env: 22.0)
    (tmp_path / "faults/cartpole-lost-rewards-0/left-by-a-kill").mkdir(parents=True)
    for seeds in ([0], [0, 1]):
        training.train_study(tmp_path, seeds, ["lost-rewards"], ["cartpole"])
    runs = training.read_index(tmp_path / "faults")
    assert [(run["seed"], run["parts"]) for run in runs] == [(s, ["experience"]) for s in (0, 1)]
    assert all(run["final_return"] >= 8 for run in runs)  # no pole falls sooner
