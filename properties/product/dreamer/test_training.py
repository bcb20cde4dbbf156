"""Training runs as a user sees them: resumed, extended, refused and opened."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from worldlemma import InputError, open_run
from worldlemma._core import json_lines
from worldlemma._core.run_folder import RunFolder, list_checkpoints
from worldlemma._core.settings import apply_overrides
from worldlemma._core.tensors import read_checkpoint, read_state, write_state
from worldlemma.dreamer import WorldModel
from worldlemma.dreamer.config import PRESETS
from worldlemma.dreamer.experience import Player, ReplayBuffer
from worldlemma.dreamer.training import Diverged, configure, train

DEBUG = replace(PRESETS["debug"], device="cpu")
SAMPLES = Path(__file__).parents[2] / "samples/format-1"


class Static(gymnasium.Env):
    """Grey noise that no seed repeats, with sides that do not halve, and actions from 5."""

    observation_space = gymnasium.spaces.Box(0, 255, (10, 13), np.uint8)
    action_space = gymnasium.spaces.Discrete(2, start=5)

    def __init__(self, reward=0.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), self.reward, False, False, {}


class FloatFrames(Static):
    observation_space = gymnasium.spaces.Box(0, 1, (8, 8, 3))


gymnasium.register("tests/Static-v0", Static)
gymnasium.register("tests/FloatFrames-v0", FloatFrames)
gymnasium.register("tests/Broken-v0", Static, kwargs={"reward": np.nan})


@pytest.fixture(scope="module", autouse=True)
def without_plots():
    """Drawing takes longer than these runs, and the run folder's tests cover it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "plot", lambda self: None)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(DEBUG, tmp_path_factory.mktemp("dreamer") / "é run")


def history(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    weights = {step: path.read_bytes() for step, path in list_checkpoints(folder).items()}
    return weights, [row | {"train/cpu_seconds": None} for row in rows]


@pytest.mark.parametrize("stop", [20, 150])
def test_an_interrupted_run_ends_exactly_as_an_unbroken_one(finished, tmp_path, stop):
    def interrupt(label, done, total):
        if done == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(DEBUG, tmp_path, interrupt)
    steps = []
    train(DEBUG, tmp_path, lambda label, done, total: steps.append(done))
    assert steps[0] == stop // 64 * 64 + DEBUG.envs
    assert history(tmp_path) == history(finished)


def test_a_run_can_be_extended_and_a_finished_one_is_left_alone(finished, tmp_path):
    train(replace(DEBUG, steps=64), tmp_path)
    train(DEBUG, tmp_path)
    assert history(tmp_path) == history(finished)
    train(DEBUG, tmp_path, lambda *_: pytest.fail("trained again"))
    with pytest.raises(InputError, match="already has 192 steps"):
        train(replace(DEBUG, steps=64), tmp_path)
    with pytest.raises(InputError, match="seed=0"):
        train(replace(DEBUG, seed=1), tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["config"]["steps"] == 192


def test_a_run_killed_after_its_last_save_still_gets_its_curve(finished, tmp_path, monkeypatch):
    copy = shutil.copytree(finished, tmp_path / "copy")
    monkeypatch.setattr(RunFolder, "plot", lambda self: (copy / "learning_curve.png").touch())
    train(DEBUG, copy)
    assert (copy / "learning_curve.png").exists()


def test_every_part_learns_and_the_global_state_is_untouched(tmp_path):
    state = torch.get_rng_state()
    size = replace(DEBUG.model, groups=16)  # enough that the divergence passes its free nat
    train(replace(DEBUG, steps=96, model=size, tc_weight=0.1, precision="bfloat16"), tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.tensor(1e-40) * 1 > 0, "denormals are still flushed"
    first, _, last = map(read_checkpoint, list_checkpoints(tmp_path).values())
    assert [name for name in first if torch.equal(first[name], last[name])] == []
    assert "train/tc" in history(tmp_path)[1][-1]


def test_the_audit_opens_the_run_wherever_it_is_moved(finished, tmp_path):
    run = open_run(shutil.copytree(finished, tmp_path / "moved"))
    assert (run.trainer, run.task) == ("worldlemma-dreamer", "catch")
    assert [checkpoint.step for checkpoint in run.checkpoints] == [0, 64, 128, 192]
    assert run.returns.steps.tolist() == [140, 140]  # two environments, 70 frames an episode
    clips = run.replay.sample(6, 32, seed=0)
    assert run.checkpoints[-1].load().embed(clips.observations[0]).shape == (32, 4 * 4 * 4)
    # The stored action is the one that led to the frame: the paddle has moved that way.
    bottom = clips.observations[:, :, -1, :, 2].astype(float)
    moves = np.diff(bottom @ np.arange(32) / bottom.sum(-1))
    meant = clips.actions[:, 1:] @ [-1, 0, 1]
    moved = (abs(moves) > 0.5) & ~clips.is_first[:, 1:]
    assert moved.sum() > 50
    assert np.array_equal(np.sign(moves[moved]), meant[moved])


def test_damage_is_reported_with_the_file(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy")
    cut = list_checkpoints(copy)[64]
    cut.write_bytes(cut.read_bytes()[:-5])
    checkpoints = open_run(copy).checkpoints
    with pytest.raises(InputError, match=cut.name):
        checkpoints[1].load()
    assert isinstance(checkpoints[2].load(), WorldModel)
    description = json.loads((copy / "run.json").read_text())
    for change in ({"details": {}}, {"trainer": "future"}, {"format": 2}, {"task": None}):
        (copy / "run.json").write_text(json.dumps(description | change))
        with pytest.raises(InputError, match=r"run\.json"):
            open_run(copy)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        (None, {"groups": 10**30}),
        ("recurrence", {"hidden": -1}),
        ("recurrence", {"blocks": 1, "block_layers": 10**4}),
        ("encoder", {"channels": []}),
        ("encoder", {"residual_blocks": 1000}),
    ],
)
def test_impossible_sizes_in_the_description_are_refused(finished, tmp_path, part, change):
    copy = shutil.copytree(finished, tmp_path / "copy")
    description = json.loads((copy / "run.json").read_text())
    architecture = description["details"]["architecture"]
    (architecture[part] if part else architecture).update(change)
    (copy / "run.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=r"run\.json"):
        open_run(copy).checkpoints[0].load()


def test_a_damaged_log_or_replay_file_is_noted_and_the_run_opens(finished, tmp_path, monkeypatch):
    copy = shutil.copytree(finished, tmp_path / "copy")
    (copy / "replay" / "chunk_000001.npz").write_bytes(b"")
    monkeypatch.setattr(json_lines, "LONGEST_LINE", 20)
    run = open_run(copy)
    assert (len(run.checkpoints), run.returns) == (4, None)
    assert "bytes in a line" in " ".join(run.notes)
    assert "chunk_000001.npz" in " ".join(run.notes)


def test_a_state_that_does_not_fit_the_run_is_named(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy")
    mark = read_state(copy / "resume.safetensors")
    mark["state"]["agent"]["weights"].popitem()
    write_state(copy / "resume.safetensors", mark)
    with pytest.raises(InputError, match="saved state"):
        train(replace(DEBUG, steps=256), copy)
    assert history(copy) == history(finished)


def test_a_users_environment_is_padded_and_restarts_if_it_cannot_be_replayed(tmp_path):
    config = replace(DEBUG, env="tests/Static-v0", steps=16, checkpoint_every=16)
    train(config, tmp_path)
    train(replace(config, steps=32), tmp_path)
    clips = open_run(tmp_path).replay.sample(4, 8, seed=0)
    assert clips.observations.shape == (4, 8, 16, 16, 1)
    assert not clips.observations[:, :, 10:].any()
    assert clips.actions.sum(-1).tolist() == [[0] + [1] * 7] * 4


def test_a_bad_reward_stops_the_run_with_its_checkpoints_intact(tmp_path):
    with pytest.raises(InputError, match="reward nan"):
        train(replace(DEBUG, env="tests/Broken-v0"), tmp_path)
    assert list(list_checkpoints(tmp_path)) == [0]


def test_a_diverged_run_keeps_the_failed_update_for_the_audit_but_never_resumes_from_it(tmp_path):
    config = replace(DEBUG, reward_weight=1e39)
    for _ in range(2):
        with pytest.raises(Diverged, match="at step 48"):
            train(config, tmp_path)
        first, last = map(read_checkpoint, list_checkpoints(tmp_path).values())
        assert all(weight.isfinite().all() for weight in first.values())
        assert any(weight.isnan().any() for weight in last.values())
        [row] = history(tmp_path)[1]
        assert (row["step"], row["train/model_gradient"]) == (48, None)
        assert open_run(tmp_path).replay.sample(9, 24, seed=0).rewards.shape == (2, 24)


def test_a_run_of_format_1_continues_as_it_would_have(tmp_path):
    folder = shutil.copytree(SAMPLES / "dreamer-run", tmp_path / "run")
    before = read_state(folder / "resume.safetensors")["state"]["agent"]["optimiser"]["state"]
    config = replace(DEBUG, steps=400, checkpoint_every=384)  # one more update
    with pytest.raises(InputError, match="free_bits"):
        train(replace(config, free_bits=0), folder)
    train(config, folder)
    after = read_state(folder / "resume.safetensors")["state"]["agent"]["optimiser"]["state"]
    assert after.keys() == before.keys()
    for index, old in before.items():  # Adam's second moment decays by 0.99 at the most
        assert after[index]["step"] == old["step"] + 1
        assert (after[index]["exp_avg_sq"] >= 0.989 * old["exp_avg_sq"]).all()


def test_a_vector_run_resumes_exactly_and_stores_each_step_with_what_led_to_it(tmp_path):
    config = replace(DEBUG, env="CartPole-v1", critic_learning_rate=0.01)
    train(replace(config, steps=64), tmp_path / "parts")
    whole = train(config, tmp_path / "whole")
    assert history(train(config, tmp_path / "parts")) == history(whole)
    assert open_run(whole).checkpoints[-1].load().embed(np.zeros((5, 4))).shape == (5, 8)
    ends = 0
    for chunk in whole.glob("replay/*.npz"):
        rows = dict(np.load(chunk))
        (_, speed, angle, _), later = rows["observation"].T, ~rows["is_first"][1:]
        pushed = rows["action"][1:] @ [-1, 1]
        assert np.array_equal(np.sign(np.diff(speed)) * later, pushed)
        assert np.array_equal(rows["is_terminal"], abs(angle) > np.radians(12))
        assert np.array_equal(rows["is_last"][:-1], rows["is_first"][1:])
        assert np.array_equal(rows["reward"], ~rows["is_first"])
        ends += rows["is_terminal"].sum()
    assert ends > 2


@pytest.mark.parametrize(
    ("name", "size", "ones"), [("FrozenLake-v1", 16, 1), ("Blackjack-v1", 45, 3)]
)
def test_categorical_observations_become_one_hot_vectors(name, size, ones):
    seen = Player(name, [0]).advance(0)["observation"]
    assert (seen.shape, seen.dtype, seen.sum(), seen.max()) == ((size,), np.float32, ones, 1)


@pytest.mark.parametrize(
    ("task", "preset"),
    [("pong-84", "pong"), ("Acrobot-v1", "cartpole"), ("tests/Static-v0", "crafter")],
)
def test_the_default_preset_suits_what_the_task_shows(task, preset):
    assert configure(task) == replace(PRESETS[preset], env=task)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env=Pendulum-v1", "discrete actions"),
        ("env=tests/FloatFrames-v0", "uint8 frames"),
        ("gradient_clip=0", "gradient_clip"),
        ("env=nowhere", "catch, crafter"),
        ("steps=7", "Use 8"),
        ("length=1", "at least 2"),
        ("discount=1.5", "at least 0 and at most 1"),
        ("train_ratio=inf", "finite"),
        ("replay_size=2", "replay_size"),
        ("model.blocks=3", "divide"),
        ("model.channels=", "channels"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        train(apply_overrides(DEBUG, [override]), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_papers_preset_has_the_sizes_of_its_table_3():
    config = PRESETS["crafter-paper"]
    architecture = config.model.architecture((64, 64, 3), 17)
    assert (architecture.groups, architecture.classes) == (32, 64)
    assert (architecture.recurrence.deter, architecture.image_features) == (8192, 4096)
    assert (config.batch, config.length, config.learning_rate) == (16, 64, 3e-4)
    with torch.device("meta"):
        model = WorldModel(architecture, seed=None)
    assert 1e8 < sum(weight.numel() for weight in model.parameters()) < 2e8


def test_the_papers_layout_trains(tmp_path):
    size = replace(DEBUG.model, channels=(4, 4), kernel=5, blocks=2, activation="relu")
    train(replace(DEBUG, steps=64, model=size), tmp_path)
    assert np.isfinite(history(tmp_path)[1][-1]["train/reconstruction"])


def test_each_episode_and_each_environment_has_its_own_seed():
    firsts = set()
    for index in range(2):
        player = Player("catch", (0, index))
        rows = [player.advance(1) for _ in range(140)]
        firsts |= {row["observation"].tobytes() for row in rows if row["is_first"]}
    assert len(firsts) == 4


@given(st.integers(3, 12), st.integers(3, 30), st.integers(0, 99))
def test_replayed_clips_are_consecutive_recent_and_reach_every_tick(capacity, ticks, seed):
    replay = ReplayBuffer(capacity)
    for tick in range(ticks):
        replay.add({"reward": np.array([tick, 100 + tick])})
    clips = replay.sample(400, 3, np.random.default_rng(seed))["reward"]
    assert (np.diff(clips, axis=0) == 1).all()
    kept = range(max(ticks - capacity, 0), ticks)
    assert set(clips.ravel()) == {offset + tick for offset in (0, 100) for tick in kept}
