"""A run's folder: its contents, continuing it, and opening it again."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from properties.product.agents.toy_tasks import MODEL_FREE, STEPS, task_id
from worldlemma import InputError, agents, envs, open_run
from worldlemma.agents import training
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning
from worldlemma.audit.playing.episodes import AgentPlayer, notes_on
from worldlemma.audit.playing.stage import Arrival

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")

# With five environments, step 72 is inside a round, just after two have ended an episode.
IMPROVED = ["environments=5", "realign=true", "sac.layer_norm=true", "sac.horizon=3"]
IMPROVED += ["sac.actor_every=2", "sac.policy_rate=0.1"]


def short(task, method, *overrides):
    """100 steps, with refreshes at 43, 64 and 85, and checkpoints at 72 and 100."""
    settings = ["steps=100", "warmup=43", "refresh_every=21", "evaluate_every=72"]
    settings += ["sac.updates_per_step=0.3", "sac.replay_size=60", *overrides]
    return agents.configure(task, "debug", overrides=settings, method=method)


def contents(folder):
    files = [folder / "metrics.jsonl", *folder.glob("checkpoints/*")]
    return {file.name: file.read_bytes() for file in files}


def interrupt(config, folder, at, device="cpu"):
    """Stop at step `at`, leaving the state of the last save before it."""

    def stop(label, done, total):
        if done == at:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_STEPS_BETWEEN_REPORTS", 1)
        with pytest.raises(KeyboardInterrupt):
            agents.train(config, folder, stop, device=device)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "a run, é"
    config = short(task_id("Endless"), "stack", "noise=0.5")
    return folder, agents.train(config, folder, device="cpu")


@pytest.mark.parametrize(
    ("task", "method", "settings"),
    [
        ("Hopper-P", "stack", []),
        (task_id("Match"), "csr-adm", []),
        (task_id("Match"), "csr-adm-paper", ["filter.score=mlp"]),
        (task_id("Match"), "dbc", IMPROVED),
        (task_id("Match"), "dmbp", ["dmbp.updates_per_step=0.1"]),
        (task_id("Match"), "dmbp-clean", ["dmbp.updates_per_step=0.1"]),
        (task_id("Match"), "recurrent", IMPROVED),
        (task_id("Match"), "recurrent", [*IMPROVED, "action_repeat=2"]),
        ("Hopper-P", "stack", [*IMPROVED, "action_repeat=3", "sac.bootstrap=mean"]),
        (task_id("Match"), "csr-adm", [*IMPROVED, "gaps=0.1", "distractors.slow=1"]),
    ],
)
def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, task, method, settings):
    config = short(task, method, *settings)
    whole = agents.train(config, tmp_path / "whole", device="cpu")
    interrupt(config, tmp_path / "broken", at=90)
    continued = agents.train(config, tmp_path / "broken", device="cpu")
    assert continued.evaluations == whole.evaluations
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_an_action_is_held_alike_in_training_in_evaluation_and_in_the_audits_play(tmp_path):
    config = short(task_id("Match"), "stack", "environments=3", "action_repeat=3")
    agents.train(config, tmp_path, device="cpu")
    chunks = [np.load(path) for path in sorted(tmp_path.glob("replay/*"))]
    trained = np.concatenate([chunk["action"][~chunk["is_first"]] for chunk in chunks])

    policy, cues = agents.load_policy(tmp_path), np.random.default_rng(0).normal(size=(STEPS, 2, 2))
    model = open_run(tmp_path).checkpoints[-1].load()
    player, evaluated, played = AgentPlayer(model, 1, torch.device("cpu"), 0), [], []
    for _ in range(2):
        policy.reset(2)
        for t, seen in enumerate(cues.astype(np.float32)):
            evaluated.append(policy.act(seen)[1])
            arrivals = [Arrival(each, None, 0.0, False, False) for each in seen]
            kept = {0: None, 1: [1]}.get(t, [0])  # the other episode ends at once
            with torch.no_grad():
                played.append(player(arrivals[bool(t) :], kept)[0][-1])

    for actions in (trained, evaluated, played):
        changes = np.diff(np.reshape(actions, (-1, STEPS))) != 0
        assert (changes == [False, False, True, False]).all()
    assert notes_on(model) == ["Each action is held for 3 steps, and the agent observes them all."]


def test_the_warm_up_holds_its_own_actions_longer_and_keeps_them_in_its_share_of_the_range():
    settings = ["warmup=99", "sac.replay_size=99", "action_repeat=2", "warmup_hold=2"]
    config = short(task_id("Match"), "raw", *settings, "warmup_scale=0.25")
    learning = OnlineLearning(config, Interaction(config), torch.device("cpu"))
    for _ in range(95):
        learning.advance()
    actions = np.array([episode.actions[:, 0] for episode in learning.episodes(95, 95)])
    assert ((np.diff(actions) != 0) == [False, False, False, True]).all()
    assert -0.25 <= actions.min() < -0.2 < 0.2 < actions.max() <= 0.25


def test_a_run_continues_from_a_timed_save_in_its_warm_up(run, tmp_path, monkeypatch):
    folder, result = run
    with monkeypatch.context() as patch:
        patch.setattr(training, "_SECONDS_BETWEEN_SAVES", -1)
        interrupt(result.config, tmp_path, at=7)
    assert len(list(tmp_path.glob("replay/*"))) == 1
    agents.train(result.config, tmp_path, device="cpu")
    assert contents(tmp_path) == contents(folder)


def test_a_task_that_cannot_repeat_an_episode_loses_no_steps(tmp_path):
    config = short(task_id("Unrepeatable"), "raw")
    interrupt(config, tmp_path, at=80)
    agents.train(config, tmp_path, device="cpu")
    is_first = np.concatenate([np.load(p)["is_first"] for p in sorted(tmp_path.glob("replay/*"))])
    lengths = np.diff([*np.flatnonzero(is_first), len(is_first)]) - 1
    assert lengths.tolist() == [STEPS] * 14 + [2] + [STEPS] * 5  # cut short at step 72


def test_logs_hold_clean_returns_and_the_replay_noisy_rewards(run):
    folder, result = run
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["episode/return"] for row in rows if "episode/return" in row] == [STEPS] * 20
    assert (result.steps, result.returns) == ((72, 100), (STEPS, STEPS))
    board = EventAccumulator(str(folder)).Reload().Scalars("evaluation/return")
    assert [(event.step, event.value) for event in board] == [(72, STEPS), (100, STEPS)]
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    with np.load(folder / "replay" / "chunk_000000.npz") as chunk:
        assert chunk["reward"][~chunk["is_first"]].std() == pytest.approx(0.5, rel=0.35)
        assert not chunk["is_terminal"].any()


def test_a_finished_run_is_kept_and_can_be_lengthened(run, tmp_path):
    folder, result = run
    copy = shutil.copytree(folder, tmp_path / "moved")
    assert agents.train(result.config, copy, device="cpu") == agents.read_result(copy) == result
    assert contents(copy) == contents(folder)
    assert agents.train(replace(result.config, steps=110), copy, device="cpu").steps == (
        72,
        100,
        110,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, r"seed=0 \(not 1\)"),
        ({"method": "raw"}, "method=stack"),
        ({"steps": 80}, "cannot be cut"),
    ],
)
def test_another_configuration_is_refused_and_nothing_changes(run, change, message):
    folder, result = run
    before = contents(folder), (folder / "run.json").read_bytes()
    with pytest.raises(InputError, match=message):
        agents.train(replace(result.config, **change), folder, device="cpu")
    assert (contents(folder), (folder / "run.json").read_bytes()) == before


def test_training_leaves_global_state_alone(tmp_path):
    before = torch.get_rng_state(), torch.get_num_threads()
    agents.train(short(task_id("Match"), "dbc", "threads=2", "steps=50"), tmp_path, device="cpu")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]


@pytest.mark.parametrize("method", agents.METHODS)
def test_every_methods_folder_gives_its_policy_back_and_can_be_audited(tmp_path, command, method):
    cheap = ["filter.score=mlp"] if method == "csr-adm-paper" else []
    config = short(task_id("Match"), method, "steps=70", *cheap)
    result = agents.train(config, tmp_path / "run", device="cpu")

    policy, seed = agents.load_policy(tmp_path / "run"), config.seed_for("evaluation")
    returns = envs.evaluate(policy, config.task, noise=config.noise, episodes=2, seed=seed)
    assert tuple(returns) == result.evaluations[-1].returns

    has_dynamics = method not in (*MODEL_FREE, "reward-denoising")
    latent = "posterior" if method == "csr-adm" else "embedding"
    done = command(
        "audit",
        tmp_path / "run",
        "--out",
        tmp_path / "audit",
        "--latent",
        latent,
        "--frame-count",
        32,
    )
    assert done.status == 0, done.err
    (row,) = json.loads((tmp_path / "audit" / "audit.json").read_text())["checkpoints"]
    assert row["step"] == 70
    assert row["sigma_max"] > 0
    assert (row["one_step_mse"] is not None) == has_dynamics


def test_a_checkpoint_of_another_shape_is_named(run, tmp_path):
    copy = shutil.copytree(run[0], tmp_path / "copy")
    description = json.loads((copy / "run.json").read_text())
    description["config"]["frames"] = 3
    (copy / "run.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=r"step_000000072.*does not fit"):
        open_run(copy).checkpoints[0].load()
    with pytest.raises(InputError, match=r"at step 5.*\[72, 100\]"):
        agents.load_policy(copy, step=5)


def test_a_policy_refuses_observations_of_the_wrong_shape(run):
    with pytest.raises(InputError, match=r"shape \(1, 2\)"):
        agents.load_policy(run[0]).act(np.zeros(2))
