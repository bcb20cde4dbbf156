"""Resumed and restarted runs give the steps and returns of the training that went on."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from properties.product.runs import official_oracles, torch_oracles, writers
from worldlemma import open_run
from worldlemma.runs.trainers.dreamer_torch.schedule import Schedule

EVERY, EPISODE, PRETRAINING, PREFILL = 400, 50, 20, 200


def steps(folder, **options):
    return [checkpoint.step for checkpoint in open_run(folder, **options).checkpoints]


def torch_trainer(stops, log_every=EVERY):
    """dreamerv3-torch's loop, killed at each stop. Gives the log and each save's (step, updates).

    A stop on a save ends that launch as a finished one does, with no row after it.
    """
    rows, saves, step = [], [], PREFILL
    for stop in stops:
        start, saved = step, saves[-1][1] if saves else None
        count = 0
        while step < start + stop:
            if (step - start) % EVERY == 0:
                rows.append({"step": step})
            count += PRETRAINING if saved is None and step == start else (step - start) % 10 == 0
            if (step - start) % log_every == 0:
                rows.append({"step": step, "update_count": count, "fps": 9 * (step > start)})
            step += 10
            if step % EPISODE == 0:
                rows.append({"step": step, "train_return": 1})
            if (step - start) % EVERY == 0:
                saves.append((step, (saved or 0) + count))
        step -= step % EPISODE  # it resumes from the steps in its finished episodes
    return rows, saves


@given(
    stops=st.lists(st.integers(1, 130).map(lambda tens: 10 * tens), max_size=2),
    cycles=st.integers(2, 3),
    more=st.sampled_from([0, 10, 200, 390]),
    log_every=st.sampled_from([100, EVERY]),
)
def test_the_last_torch_save_gets_its_step_however_the_launches_ended(
    stops, cycles, more, log_every
):
    rows, saves = torch_trainer([*stops, cycles * EVERY + more], log_every)
    step, updates = saves[-1]
    assert Schedule(rows, updates, logged_since=more > 0).step_after(updates) == step


@pytest.mark.parametrize("first", [400, 600, 790, 800])
def test_every_save_of_a_resumed_torch_run_gets_its_step(first):
    rows, saves = torch_trainer([first, 2 * EVERY])
    schedule = Schedule(rows, saves[-1][1], logged_since=False)
    assert [schedule.step_after(updates) for _, updates in saves] == [step for step, _ in saves]


def test_watch_names_a_resumed_torch_runs_copies_by_their_steps(tmp_path, command):
    writers.write_torch(tmp_path)
    weights = writers.weights_of(torch_oracles.DreamerTorch)
    for stops in ([400], [400, 400], [400, 800]):
        rows, saves = torch_trainer(stops)
        writers.write_rows(tmp_path / "metrics.jsonl", rows)
        writers.save_torch(tmp_path / "latest.pt", weights, updates=saves[-1][1])
        command("watch", tmp_path, "--once")
    records = sorted(tmp_path.glob("*/step_*.json"))
    assert [int(path.name.split("_")[1]) for path in records] == [600, 1000, 1400]

    misread = json.loads(records[1].read_text()) | {"format": 1, "step": 1392}
    new = ("sha256", "updates", "origin")
    records[1].write_text(json.dumps({k: v for k, v in misread.items() if k not in new}))
    assert steps(tmp_path) == [600, 1000, 1400]


def resume_sheeprl(root, version, *, recorded=True):
    """A run saved at 300, 500 and 700 is resumed from 500, and saves at 600 and 900."""
    first = root / "first" / "version_0"
    stored = "/old/place/first/version_0"
    memmap = f"{stored}/memmap_buffer/rank_0/env_0/rewards.memmap"
    reference = writers.write_sheeprl(first.parent, stored_path=memmap)
    second = root / version
    (second / "checkpoint").mkdir(parents=True)
    for folder, step in ((first, 300), (first, 500), (second, 600), (second, 900)):
        shutil.copy(first / "checkpoint/ckpt_700_0.ckpt", folder / f"checkpoint/ckpt_{step}_0.ckpt")
    config = yaml.safe_load((first / "config.yaml").read_text()) | {"run_name": second.parent.name}
    if recorded:
        config["checkpoint"]["resume_from"] = f"{stored}/checkpoint/ckpt_500_0.ckpt"
    (second / "config.yaml").write_text(yaml.safe_dump(config))
    writers.write_events(second / "events.out.tfevents.2", [("Rewards/rew_avg", 800, 4)])
    return reference


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("version", ["second/version_0", "first/version_1"])
def test_a_resumed_sheeprl_run_has_its_first_runs_past(tmp_path, version, recorded):
    reference = resume_sheeprl(tmp_path, version, recorded=recorded)
    run = open_run((tmp_path / version).parent)
    assert [checkpoint.step for checkpoint in run.checkpoints] == [300, 500, 600, 900]
    assert run.returns.steps.tolist() == [100, 400, 800]  # 650 was abandoned
    assert np.array_equal(run.replay.sample(1, 5, 0).observations[0], reference["image"])


def test_a_sheeprl_run_parted_from_its_first_says_so(tmp_path):
    resume_sheeprl(tmp_path, "second/version_0")
    shutil.rmtree(tmp_path / "first")
    run = open_run(tmp_path / "second")
    assert ([checkpoint.step for checkpoint in run.checkpoints], run.replay) == ([600, 900], None)
    assert "resumed from /old/place/first" in " ".join(run.notes)


class Watched:
    """An official run that is watched after each save."""

    def __init__(self, folder, command):
        self.folder, self.command, self.clock = folder, command, 0
        self.weights = writers.weights_of(official_oracles.Current)
        writers.write_current(folder)

    def log(self, steps, loss, mode="a"):
        with (self.folder / "metrics.jsonl").open(mode) as file:
            file.writelines(f'{{"step": {s}, "train/loss/rew": {loss}}}\n' for s in steps)

    def save(self, *steps, watch=True):
        for step in steps:
            self.clock += 1
            shutil.rmtree(self.folder / "ckpt")
            weights = self.weights | {"opt/step/value": np.array(self.clock)}
            name = f"20260101T{self.clock:06d}F0"
            save = writers.save_folder(self.folder, step, weights, name=name)
            os.utime(save / "agent.pkl", (self.clock, self.clock))
            assert not watch or self.command("watch", self.folder, "--once").status == 0


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("mode", ["w", "a"], ids=["log-removed", "log-appended"])
@pytest.mark.parametrize("new", [(0, 450), (450,), (1450,)], ids=str)
def test_a_restart_leaves_out_the_old_runs_copies(tmp_path, command, new, mode, watch):
    run = Watched(tmp_path, command)
    run.log(range(100, 1000, 100), 5)
    run.save(0, 300, 900)
    before = open_run(tmp_path).origin
    run.log(range(90, new[-1], 90), 6, mode)
    run.save(*new, watch=watch)
    opened = open_run(tmp_path)
    assert [checkpoint.step for checkpoint in opened.checkpoints] == list(
        new if watch else new[-1:]
    )
    assert "Left out 3 kept" in " ".join(opened.notes)
    assert None is not before != opened.origin
    assert len(list(tmp_path.glob("worldlemma-kept/*.pkl"))) >= 3  # nothing is deleted


def test_a_restart_shows_in_the_steps_where_there_is_no_log(tmp_path, command):
    run = Watched(tmp_path, command)
    run.save(0, 300, 900, 450, 1000)
    assert steps(tmp_path) == [450, 1000]


def test_going_back_to_an_earlier_save_keeps_what_led_to_it(tmp_path, command):
    run = Watched(tmp_path, command)
    run.log(range(100, 1000, 100), 5)
    run.save(0, 300, 900)
    before = open_run(tmp_path).origin
    run.log(range(350, 1100, 100), 6)
    run.save(500, 1000)
    assert (steps(tmp_path), open_run(tmp_path).origin) == ([0, 300, 500, 1000], before)


def test_a_log_that_was_cut_is_no_restart(tmp_path, command):
    run = Watched(tmp_path, command)
    run.log(range(100, 1000, 100), 5)
    run.save(300, 900)
    run.log(range(1000, 1500, 100), 6, "w")
    run.save(1400)
    assert steps(tmp_path) == [300, 900, 1400]


def test_a_snapshot_added_later_is_no_restart(tmp_path, command):
    writers.write_torch(tmp_path)
    command("watch", tmp_path, "--once")
    torch.save(torch.load(tmp_path / "latest.pt") | {"early": 1}, tmp_path / "step_55.pt")
    command("watch", tmp_path, "--once")
    (tmp_path / "latest.pt").unlink()
    assert steps(tmp_path) == [55, writers.STEP]
