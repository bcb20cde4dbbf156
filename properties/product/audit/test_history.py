"""Auditing a run again and again: nothing that was measured is lost, and nothing is mixed."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

import worldlemma as wl
from properties.product.audit.encoders import gaussian
from worldlemma.audit import measuring
from worldlemma.audit.experience import read_saved_frames
from worldlemma.protocols import Checkpoint, Run
from worldlemma.runs import load_frames

SAMPLES = Path(__file__).parents[2] / "samples" / "format-1"


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Audit a run whose checkpoints are given as {step: gain}, on a replay of some length."""
    monkeypatch.setattr("worldlemma.audit.report.page.render_page", lambda *_: "")

    def run(gains, replay=64, origin=None, error=1, **options):
        checkpoints = []
        for step, gain in gains.items():
            (file := tmp_path / f"{step}.pt").write_text(str(gain))
            checkpoints.append(
                Checkpoint(step, file, lambda gain=gain: partial(torch.mul, other=gain * error))
            )
        np.savez(
            tmp_path / "replay.npz",
            frames=gaussian(400, 3)[:replay],
            actions=gaussian(400, 2)[:replay],
        )
        made = Run(
            tmp_path,
            "mine",
            tuple(checkpoints),
            load_frames(tmp_path / "replay.npz"),
            origin=origin,
        )
        return wl.audit_run(made, **{"out": tmp_path / "out", "frame_count": 64} | options)

    return run


def gains(rows):
    return {row["step"]: round(row["sigma_max"], 3) for row in rows}


@pytest.mark.parametrize("cache", ["kept", "deleted"])
def test_the_report_keeps_what_the_trainer_deletes(audit, tmp_path, cache):
    first = audit({1: 1.1, 2: 1.2})
    for step in (3, 4):
        if cache == "deleted":
            shutil.rmtree(tmp_path / "out/measurements")
        last = audit({step: 1 + step / 10})
    assert gains(last["checkpoints"]) == {1: 1.1, 2: 1.2, 3: 1.3, 4: 1.4}
    assert [row["source"].pop("gone") for row in last["checkpoints"]] == [True, True, True, False]
    first["checkpoints"][0]["source"].pop("gone")
    assert last["checkpoints"][0] == first["checkpoints"][0]
    assert "steps 1, 2 and 3 are gone" in last["notes"][-1]


def test_a_checkpoint_that_is_gone_is_still_the_reference_for_later_ones(audit):
    audit({1: 1.0})
    assert [finding["kind"] for finding in audit({2: 0.01})["findings"]] == ["collapse"]


def test_what_an_interrupted_audit_measured_outlives_its_file(audit, monkeypatch):
    with monkeypatch.context() as patch:
        answers = [measuring.measure_agent, lambda _: (_ for _ in ()).throw(KeyboardInterrupt)]
        patch.setattr(measuring, "measure_agent", lambda given: answers.pop(0)(given))
        with pytest.raises(KeyboardInterrupt):
            audit({1: 1.1, 2: 1.2})
    assert gains(audit({2: 1.2})["checkpoints"]) == {1: 1.1, 2: 1.2}


@pytest.mark.parametrize(
    ("later", "origin", "kept", "superseded"),
    [
        ({15: 2.0}, "first", {10: 1.1, 15: 2.0}, {20: 1.2, 30: 1.3}),
        ({10: 2.0}, None, {10: 2.0}, {10: 1.1, 20: 1.2, 30: 1.3}),
        ({40: 2.0}, "second", {40: 2.0}, {10: 1.1, 20: 1.2, 30: 1.3}),
        ({5: 1.0, 30: 1.3}, "first", {5: 1.0, 10: 1.1, 20: 1.2, 30: 1.3}, {}),
        ({20: 2.0, 30: 1.3}, "first", {10: 1.1, 20: 2.0, 30: 1.3}, {20: 1.2}),
        ({31: 1.3}, "first", {10: 1.1, 20: 1.2, 31: 1.3}, {}),
    ],
    ids=[
        "taken back",
        "started again",
        "started again and further on",
        "an earlier one turns up",
        "one replaced",
        "a step corrected",
    ],
)
def test_two_trainings_in_one_folder_are_kept_apart(audit, later, origin, kept, superseded):
    audit({10: 1.1, 20: 1.2, 30: 1.3}, origin="first")
    for _ in range(2):
        result = audit(later, origin=origin)
        assert (gains(result["checkpoints"]), gains(result["superseded"])) == (kept, superseded)


def test_frames_from_a_small_replay_are_drawn_again_once_it_has_grown(audit):
    audit({1: 1.1, 2: 1.2}, replay=12)
    grown, fresh = audit({2: 1.2}, replay=400), audit({2: 1.2}, replay=400, out=None)
    assert grown["provenance"]["frames"]["count"] == 64
    assert grown["checkpoints"][1] == fresh["checkpoints"][0]
    assert "on other frames or" in grown["notes"][-1]


def test_a_new_checkpoint_is_judged_on_the_replay_as_it_is_now(audit, tmp_path):
    first = audit({1: 1.1}, replay=72)
    later = audit({1: 1.1, 2: 1.2}, replay=400)
    assert later["checkpoints"][0] == first["checkpoints"][0]
    assert first["checkpoints"][0]["frames_changed"] is None
    assert later["checkpoints"][1]["frames_changed"] == 1
    assert (
        read_saved_frames(tmp_path / "out/frames.npz").sha256
        == first["provenance"]["frames"]["sha256"]
    )


@pytest.mark.parametrize("origins", [("first", "second"), (None, None)])
def test_a_new_training_is_not_judged_on_the_old_ones_replay(audit, origins):
    audit({1: 1.1}, replay=300, origin=origins[0])
    again, fresh = (
        audit({1: 1.2}, replay=400, origin=origins[1], **where) for where in ({}, {"out": None})
    )
    assert again["checkpoints"] == fresh["checkpoints"]


def test_what_a_wrong_loader_gave_is_no_reference_once_it_is_put_right(audit):
    audit({1: 1.1, 2: 1.2}, error=100)
    result = audit({2: 1.2, 3: 1.3})
    assert gains(result["checkpoints"]) == {1: 110, 2: 1.2, 3: 1.3}
    assert (result["findings"], result["checkpoints"][0]["source"]["outdated"]) == ([], True)


def test_a_folder_takes_one_audit_at_a_time(audit, tmp_path):
    audit({1: 1.1})
    with FileLock(tmp_path / "out/.lock"), pytest.raises(wl.InputError, match="Another audit"):
        audit({1: 1.1})


def test_an_audit_that_fails_leaves_the_report_with_its_own_frames(audit, tmp_path, monkeypatch):
    first = audit({1: 1.1})
    monkeypatch.setattr(measuring, "measure_agent", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        audit({1: 1.1}, replay=400, seed=1, overwrite=True)
    assert (
        read_saved_frames(tmp_path / "out/frames.npz").sha256
        == first["provenance"]["frames"]["sha256"]
    )


def test_a_folder_of_format_1_keeps_its_checkpoints(tmp_path):
    out = shutil.copytree(SAMPLES / "audit", tmp_path / "out")
    stored = json.loads((out / "audit.json").read_text())
    run = wl.open_run(SAMPLES / "dreamer-run")
    stored["provenance"]["run"] = str(run.path)
    options = {"frame_count": stored["provenance"]["frames"]["count"], "device": "cpu"}
    newest = dataclasses.replace(run, checkpoints=run.checkpoints[-1:])
    stored["provenance"]["inputs"] = wl.audit_run(newest, **options)["provenance"]["inputs"]
    (out / "audit.json").write_text(json.dumps(stored))
    read_saved_frames(out / "frames.npz").save(out / "frames.npz", stored["provenance"]["inputs"])

    old, new = wl.audit_run(newest, out, **options)["checkpoints"]
    before = stored["checkpoints"]
    assert (old["kappa"], old["source"]["gone"]) == (before[0]["kappa"], True)
    assert "earlier version" in old["unmeasured"]["reward_r2"]
    assert new["kappa"] == pytest.approx(before[1]["kappa"], rel=1e-3)
