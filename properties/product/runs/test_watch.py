"""`worldlemma watch` keeps complete checkpoints, and `open_run` finds them."""

import errno
import json
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from properties.product.runs import official_oracles, torch_oracles, writers
from properties.product.runs.reference import deviations
from properties.product.runs.writers import STEP
from worldlemma import InputError, open_run

STORE = "worldlemma-kept"
SAMPLE = Path(__file__).parents[2] / "samples" / "format-1" / "watched-run"


def steps(folder):
    return [checkpoint.step for checkpoint in open_run(folder).checkpoints]


def outside_the_store(folder):
    return {
        path: file for path, file in writers.snapshot(folder).items() if STORE not in path.parts
    }


@pytest.mark.parametrize("trainer", writers.WRITERS)
def test_a_copy_outlives_its_original_and_nothing_else_changes(tmp_path, command, trainer):
    reference = writers.WRITERS[trainer](tmp_path)
    before, original = writers.snapshot(tmp_path), open_run(tmp_path).checkpoints[0].path
    result = command("watch", tmp_path, "--once")
    assert (result.status, result.out.startswith(f"Kept step {STEP}")) == (0, True)
    assert outside_the_store(tmp_path) == before
    assert steps(tmp_path) == [STEP]

    kept = writers.snapshot(tmp_path)
    assert "No new checkpoint" in command("watch", tmp_path, "--once").out
    assert writers.snapshot(tmp_path) == kept

    original.unlink()
    run = open_run(tmp_path)
    assert [checkpoint.step for checkpoint in run.checkpoints] == [STEP]
    assert max(deviations(run.checkpoints[0].load(), reference).values()) < 1e-4
    assert np.array_equal(run.replay.sample(1, 5, 0).observations[0], reference["image"])


def test_a_live_run_is_followed_from_an_empty_folder(tmp_path, command, monkeypatch):
    weights = writers.weights_of(official_oracles.Current)

    def training():
        writers.write_current(tmp_path)
        yield
        (old,) = tmp_path.glob("ckpt/*")
        save = writers.save_folder(tmp_path, 900, weights, done=False)
        yield
        assert len(list(tmp_path.glob(f"{STORE}/*.pkl"))) == 1
        (save / "done").touch()
        shutil.rmtree(old)
        yield
        shutil.rmtree(save)
        raise KeyboardInterrupt

    stages = training()
    monkeypatch.setattr(time, "sleep", lambda seconds: next(stages))
    result = command("watch", tmp_path, "--interval", 0.5)
    assert (result.status, result.out.count("Kept step")) == (0, 2)
    assert steps(tmp_path) == [STEP, 900]


def test_a_half_written_file_is_not_kept(tmp_path, command):
    writers.write_torch(tmp_path)
    latest = tmp_path / "latest.pt"
    latest.write_bytes(latest.read_bytes()[:-100])
    result = command("watch", tmp_path, "--once")
    assert (result.status, "latest.pt" in result.err) == (2, True)
    assert not (tmp_path / STORE).exists()


def test_a_file_overwritten_during_the_copy_is_not_kept(tmp_path, command, monkeypatch):
    writers.write_torch(tmp_path)

    def overwritten_meanwhile(source, target, length):
        target.write(source.read(100))
        (tmp_path / "latest.pt").write_bytes(b"PK")

    monkeypatch.setattr(shutil, "copyfileobj", overwritten_meanwhile)
    assert "changed while" in command("watch", tmp_path, "--once").out
    assert not list((tmp_path / STORE).iterdir())


def test_an_overwritten_latest_pt_is_kept_once_at_each_step(tmp_path, command):
    writers.write_torch(tmp_path)
    command("watch", tmp_path, "--once")
    weights = writers.weights_of(torch_oracles.DreamerTorch, seed=1)
    writers.save_torch(tmp_path / "latest.pt", weights, updates=225)
    writers.write_rows(tmp_path / "metrics.jsonl", writers.torch_log(1000))
    command("watch", tmp_path, "--once")
    # The log grows, and with it the estimate of the step changes. It is still one checkpoint.
    writers.write_rows(tmp_path / "metrics.jsonl", [*writers.torch_log(1000), {"step": 1004}])
    command("watch", tmp_path, "--once")
    assert steps(tmp_path) == [STEP, 1000]


def test_a_step_reached_again_after_a_resume_gives_the_later_checkpoint(tmp_path, command):
    for seed in (0, 1):
        reference = writers.write_2024(tmp_path, seed=seed)
        os.utime(tmp_path / "checkpoint.ckpt", (seed, seed))
        for _ in ("before it is kept", "after"):
            (checkpoint,) = open_run(tmp_path).checkpoints
            assert max(deviations(checkpoint.load(), reference).values()) < 1e-4
            command("watch", tmp_path, "--once")
    assert len(list(tmp_path.glob(f"{STORE}/*.ckpt"))) == 2


def test_copies_kept_in_format_1_give_the_models_that_they_gave_then():
    run = open_run(SAMPLE)  # whose trainer has deleted its own checkpoints
    assert ([checkpoint.step for checkpoint in run.checkpoints], run.unreadable) == (
        [700, 1400],
        (),
    )
    frames = run.replay.sample(5, 1, 0).observations[:, 0]
    embeddings = [checkpoint.load().embed(frames) for checkpoint in run.checkpoints]
    np.testing.assert_allclose(embeddings, np.load(SAMPLE / "embeddings.npy"), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"format": 3}, "Upgrade"), ({"suffix": "/../../a.ckpt"}, "damaged"), ({"size": 1}, "size")],
)
def test_a_bad_record_is_reported_and_the_original_is_used(tmp_path, command, change, reason):
    writers.write_2023(tmp_path)
    command("watch", tmp_path, "--once")
    (record,) = tmp_path.glob(f"{STORE}/*.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    run = open_run(tmp_path)
    assert run.checkpoints[0].path == tmp_path / "checkpoint.ckpt"
    assert reason in run.unreadable[0][1]


def test_a_full_disk_is_explained_and_leaves_no_copy(tmp_path, command, monkeypatch):
    writers.write_current(tmp_path)

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", full)
    result = command("watch", tmp_path, "--once")
    assert (result.status, "Free some space" in result.err) == (2, True)
    assert not list((tmp_path / STORE).iterdir())


def test_what_a_killed_watcher_left_is_removed_once_it_is_old(tmp_path, command):
    writers.write_current(tmp_path)
    (tmp_path / STORE).mkdir()
    old, recent = (tmp_path / STORE / f".{name}.partial.pkl" for name in "ab")
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    command("watch", tmp_path, "--once")
    assert (old.exists(), recent.exists(), steps(tmp_path)) == (False, True, [STEP])


def test_a_save_in_progress_fails_once_only_when_it_stays_unfinished(tmp_path, command):
    writers.write_current(tmp_path)
    unfinished = writers.save_folder(tmp_path, 900, {}, done=False)
    assert command("watch", tmp_path, "--once").status == 0
    os.utime(unfinished / "agent.pkl", (0, 0))
    assert command("watch", tmp_path, "--once").status == 2


def test_watching_outlasts_a_failed_write_and_leaves_the_trainer_room(
    tmp_path, command, monkeypatch
):
    writers.write_current(tmp_path)
    size = open_run(tmp_path).checkpoints[0].path.stat().st_size
    usage = shutil.disk_usage(tmp_path)
    free = [size + 1, size + 1, 2 * size]

    def sleep(seconds):
        assert bool(list(tmp_path.glob(f"{STORE}/*.pkl"))) == (not free)
        if not free:
            raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free.pop(0)))
    monkeypatch.setattr(time, "sleep", sleep)
    result = command("watch", tmp_path)
    assert (result.status, result.out.count("too full"), result.out.count("Kept step")) == (0, 1, 1)


@pytest.mark.parametrize("trainer", ["dreamerv3", "dreamerv3-torch", "sheeprl"])
def test_copies_kept_elsewhere_are_found(tmp_path, command, trainer):
    run, store = tmp_path / "run", tmp_path / "store"
    writers.WRITERS[trainer](run)
    original = open_run(run).checkpoints[0].path
    assert command("watch", run, "--to", store, "--once").status == 0
    assert [path.name for path in run.glob(f"**/{STORE}/*")] == ["elsewhere.json"]
    original.unlink()
    assert steps(run) == [STEP]
    moved = store.rename(tmp_path / "moved")
    assert open_run(run, kept=moved).checkpoints[0].load()
    with pytest.raises(InputError, match="--kept"):
        open_run(run)


def test_a_store_belongs_to_one_run_and_lies_outside_it(tmp_path, command):
    for name in "ab":
        writers.write_2023(tmp_path / name)
    command("watch", tmp_path / "a", "--to", tmp_path / "store", "--once")
    for store, message in (("store", "its own"), ("b/inside", "inside the run")):
        result = command("watch", tmp_path / "b", "--to", tmp_path / store, "--once")
        assert (result.status, message in result.err) == (2, True)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_damaged_copy_gives_way_to_its_original_and_is_mended(tmp_path, command, stored_format):
    writers.write_2023(tmp_path)
    original = tmp_path / "checkpoint.ckpt"
    with writers.foreign_classes("optax._src.base", "EmptyState"):
        saved = pickle.loads(original.read_bytes())
        original.write_bytes(pickle.dumps(saved | {"replay": b"\1" * 2**22}))
    command("watch", tmp_path, "--once")
    (copy,) = tmp_path.glob(f"{STORE}/*.ckpt")
    if stored_format == 1:
        record = json.loads(copy.with_suffix(".json").read_text()) | {"format": 1}
        del record["sha256"]
        copy.with_suffix(".json").write_text(json.dumps(record))

    def damage():  # in the middle, which the fingerprint does not read
        with copy.open("r+b") as file:
            file.seek(5 * 2**19)
            file.write(bytes(4096))

    damage()
    run = open_run(tmp_path)
    assert (run.checkpoints[0].path, run.unreadable[0][0]) == (original, copy)
    assert "Kept step" in command("watch", tmp_path, "--once").out
    assert copy.read_bytes() == original.read_bytes()
    damage()
    original.unlink()
    with pytest.raises(InputError, match="damaged since it was kept"):
        open_run(tmp_path).checkpoints[0].load()


def test_a_damaged_copy_of_format_1_is_refused_by_its_fingerprint(tmp_path):
    run = open_run(shutil.copytree(SAMPLE, tmp_path / "run"))
    with run.checkpoints[0].path.open("r+b") as file:
        file.seek(5000)
        file.write(bytes(100))
    with pytest.raises(InputError, match="damaged since it was kept"):
        open_run(tmp_path / "run").checkpoints[0].load()


def test_bad_input_exits_with_status_2(tmp_path, command):
    for arguments in ([tmp_path / "absent"], [tmp_path, "--once"], [tmp_path, "--interval", 0]):
        result = command("watch", *arguments)
        assert (result.status, result.err.count("\n")) == (2, 1)
    assert not list(tmp_path.iterdir())
