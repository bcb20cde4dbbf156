"""`watch --audit` on a run that is still growing."""

import dataclasses
import importlib
import shutil
import threading
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from properties.product.audit import drift
from properties.product.runs import writers
from worldlemma import open_run
from worldlemma.audit.following import Follower
from worldlemma.audit.options import Options
from worldlemma.cli.demo import PAIR

pytestmark = pytest.mark.usefixtures("no_page")


def logged(out, tag):
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_each_finding_is_told_once_and_each_checkpoint_logged_once(tmp_path):
    good, bad = drift.agent(), drift.agent(predict_reward=lambda state: 0 * state[:, 0])
    agents, out = [good, bad, bad, good], tmp_path / "out"
    arrays, options = drift.experience(2500), Options(frame_count=64, device="cpu")

    def told(count):
        follower = Follower(out, options)  # as after a restart
        run = drift.run_of(tmp_path, *agents[:count], arrays=arrays, log_scale=4)
        text = " ".join(" ".join(follower.update(run)).split())
        return text, [follower.persisting({"no_reward_skill"}, n) for n in (1, 2)]

    text, fatal = told(2)
    assert text.startswith("Step 1k: No finding. Step 2k: 1 finding, 1 new. ! Reward: no reward")
    assert fatal == [["no_reward_skill"], []]
    assert told(3) == ("Step 3k: 1 finding, 0 new.", [["no_reward_skill"]] * 2)
    assert told(3)[0] == ""
    assert told(4) == (
        "Step 4k: Every part of the agent is sound. No longer found: Reward: no reward skill.",
        [[], []],
    )
    assert logged(out, "audit/findings") == [(4000, 0), (8000, 1), (12000, 1), (16000, 0)]


def test_a_watcher_waits_for_the_run_and_ends_on_its_fault(tmp_path, command, monkeypatch):
    (run := tmp_path / "run").mkdir()
    later = iter(
        [
            lambda: shutil.copytree(PAIR[1], run, ignore=lambda *_: ["replay"], dirs_exist_ok=True),
            lambda: shutil.copytree(PAIR[1] / "replay", run / "replay"),
        ]
    )
    monkeypatch.setattr("worldlemma.cli._following._RETRY_SECONDS", 0)
    monkeypatch.setattr(time, "sleep", lambda _: next(later)())
    options = ("--audit", tmp_path / "out", "--fail-on", "reward", "--frame-count", 64)
    result = command("watch", run, *options, "--interval", 0.01)
    assert result.status == 1
    assert result.out.count("Not audited yet.") == result.out.count("! Reward: no reward") == 1
    assert "found no_reward_skill (--fail-on)" in result.err
    assert logged(tmp_path / "out", "audit/faulty/reward") == [(5040, 1)]


def test_checkpoints_are_kept_while_an_audit_is_under_way(tmp_path, command, monkeypatch):
    (run := tmp_path / "run").mkdir()
    writers.WRITERS["dreamerv3-torch"](run)
    threads = threading.active_count()

    def slow_audit(_vigil):
        shutil.rmtree(run / "worldlemma-kept")
        for _ in range(2000):
            if list(run.glob("worldlemma-kept/*.json")):
                break
            time.sleep(0.01)
        (run / "latest.pt").unlink()
        raise KeyboardInterrupt

    monkeypatch.setattr("worldlemma.cli._following.Vigil.audit", slow_audit)
    result = command("watch", run, "--audit", tmp_path / "out", "--interval", 0.2)
    assert (result.status, threading.active_count()) == (0, threads)
    assert len(open_run(run).checkpoints) == 1


def test_only_a_new_checkpoints_fault_ends_a_watcher(tmp_path, command, monkeypatch):
    """Its save is finished after its weights are, and the first audit of it crashes."""
    bad, arrays = drift.agent(predict_reward=lambda state: 0 * state[:, 0]), drift.experience(2500)
    old, new = (drift.run_of(tmp_path, *[bad] * count, arrays=arrays) for count in (1, 2))
    saving = dataclasses.replace(old, unreadable=((new.checkpoints[1].path, "It is not done."),))
    runs, saves = iter([old, old, MemoryError(), saving, new]), iter(["a", "b", "c", "c"])

    def opener(*_):
        if isinstance(run := next(runs), Exception):
            raise run
        return run

    watch = importlib.import_module("worldlemma.cli.watch")
    monkeypatch.setattr(watch, "open_given", opener)
    monkeypatch.setattr(watch, "_look", lambda *_, **__: False)
    monkeypatch.setattr("worldlemma.cli._following.Vigil._saves", lambda _: next(saves))
    monkeypatch.setattr("worldlemma.cli._following._RETRY_SECONDS", 0)
    given = "watch", tmp_path, "--audit", tmp_path / "out", "--fail-on=reward", "--frame-count=64"
    assert command(*given, "--once").status == 1
    result = command(*given, "--interval", 0.001)
    assert (result.status, "MemoryError" in result.err) == (1, True)
    said = ["next checkpoint decides", "audit failed", "not done", "Step 2k: 1 finding"]
    assert sorted(said, key=result.out.index) == said
    assert command(*given, "--once").status == 3  # a crash, since there is no run left


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--fail-on", "any"), "Name a folder with --audit"),
        (("--audit", "out", "--fail-on", "acter"), "Unknown kind 'acter'"),
        (("--audit", "out", "--env", "Nothing-v0"), "Cannot make the environment"),
        (("--audit", "out", "--env", "CartPole-v1"), "does not fit the model"),
        (("--audit", "taken"), "Name another folder with --audit"),
    ],
)
def test_what_waiting_cannot_mend_is_refused(tmp_path, command, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "report.html").touch()
    monkeypatch.setattr(time, "sleep", pytest.fail)
    result = command("watch", PAIR[0], *options)
    assert (result.status, words in result.err) == (2, True)
