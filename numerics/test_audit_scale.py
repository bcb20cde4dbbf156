"""The whole command: the demo's report, and time and memory at ten times the usual size."""

import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from numerics.processes import cost_of
from numerics.verdicts import assert_audit_holds
from worldlemma import open_run
from worldlemma._core import run_folder as layout
from worldlemma._core.tensors import read_checkpoint, write_checkpoint
from worldlemma.audit.experience import read_saved_frames
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.catalogue import measure_agent
from worldlemma.audit.measures.examination import Method
from worldlemma.audit.measures.inputs import as_float, as_tensor
from worldlemma.audit.measuring import Conditions
from worldlemma.cli.demo import PAIR, RUN


@pytest.mark.long
def test_the_demo_gives_the_whole_calibrated_report(command, tmp_path, device):
    result = command("demo", "--out", tmp_path, "--device", device)
    assert result.status == 0
    assert "remaining" in result.err
    document = json.loads((tmp_path / "audit.json").read_text())
    assert len(document["checkpoints"]) >= 12
    assert all(row["return"] is not None and row["kappa"] > 1 for row in document["checkpoints"])
    assert document["findings"] == []
    for key in ("calibration", "calibration_corrected"):
        assert float(document[key]["beta_star"]) >= 1 / 3
        assert document[key]["held_out_coverage"] is not None
    assert (tmp_path / "report.html").read_text().count("<svg") > 10
    healthy, failing = (
        json.loads((tmp_path / run.name / "audit.json").read_text()) for run in PAIR
    )
    assert {entry["status"] for entry in healthy["parts"]} == {"sound"}
    assert failing["findings"][0]["part"] == "reward"


def test_judging_every_part_costs_less_than_the_papers_measures(benchmark, device):
    run = open_run(RUN)
    frames = FrameSet.draw(run.replay, 5000, 0, scattered=True).with_sample(run.replay, 5000, 0)
    whole = Conditions(frames, Method(), torch.device(device))
    papers = Conditions(replace(frames, sample=None), Method(), torch.device(device))
    agent, answers = run.checkpoints[-1].load(), set()

    def seconds(conditions):
        start = time.perf_counter()
        readings = measure_agent(conditions.examine(agent))  # its floats wait for the device
        assert (readings.value("decoder_error") is None) == (conditions is papers)
        answers.add(readings.value("tc"))
        return time.perf_counter() - start

    seconds(whole)  # what checkpoints share is taken once
    rounds = benchmark.pedantic(lambda: [(seconds(whole), seconds(papers)) for _ in range(3)])
    ratio, inputs = np.divide(*np.median(rounds, 0)), whole.examine(agent).inputs
    seen = inputs[torch.arange(len(inputs))].to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_audit_holds(agent.to(device).encode, seen, list(answers))
    print(f"\nevery part on {device}: {ratio:.2f}x the paper's measures alone")
    if device == "cpu":
        assert ratio < 2


def cost(*arguments):
    """The CPU seconds and the peak gigabytes of one command."""
    seconds, peak = cost_of("-m", "worldlemma", *arguments, "--device", "cpu")
    return seconds, peak / 1e9


def copies_of_the_demo(folder, checkpoints):
    """A run of distinct checkpoints, so that none is taken from the cache."""
    shutil.copytree(RUN, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = read_checkpoint(open_run(RUN).checkpoints[-1].path)
    for step in range(1000, 1000 * checkpoints + 1, 1000):
        write_checkpoint(layout.checkpoint_path(folder, step), weights, {"step": str(step)})
    return folder


def assert_report_holds(run, out):
    """Its last checkpoint's figures, on the frames that it saved."""
    row = json.loads((out / "audit.json").read_text())["checkpoints"][-1]
    frames = as_float(as_tensor(read_saved_frames(out / "frames.npz").frames))
    assert_audit_holds(open_run(run).checkpoints[-1].load().encode, frames, row["tc"])


def compare(benchmark, what, usual, tenfold):
    (seconds, memory), (more_seconds, more_memory) = cost(*usual), benchmark.pedantic(cost, tenfold)
    benchmark.extra_info.update(time_ratio=more_seconds / seconds, peak_gb=more_memory)
    print(f"\n{what}: {seconds:.0f} s, {memory:.2f} GB")
    print(f"ten times as many: {more_seconds:.0f} s, {more_memory:.2f} GB")
    assert more_seconds <= 10 * seconds
    return memory, more_memory


def test_ten_times_the_checkpoints(benchmark, tmp_path):
    usual, tenfold = (
        (
            "audit",
            copies_of_the_demo(tmp_path / f"{n}", n),
            "--out",
            tmp_path / f"out{n}",
            "--frame-count",
            64,
        )
        for n in (10, 100)
    )
    memory, more_memory = compare(benchmark, "10 checkpoints", usual, tenfold)
    assert_report_holds(tmp_path / "100", tmp_path / "out100")
    assert more_memory <= 1.15 * memory  # the report holds a row for each


def test_ten_times_the_frames(benchmark, tmp_path):
    run = copies_of_the_demo(tmp_path / "run", 1)
    frames = open_run(RUN).replay.sample(1000, 1, 0).observations[:, 0]
    np.save(tmp_path / "frames.npy", np.concatenate([np.roll(frames, k, 2) for k in range(50)]))
    usual, tenfold = (
        (
            "audit",
            run,
            "--out",
            tmp_path / f"{n}",
            "--frames",
            tmp_path / "frames.npy",
            "--frame-count",
            n,
        )
        for n in (5000, 50_000)
    )
    assert compare(benchmark, "5,000 frames", usual, tenfold)[1] <= 2.5
    assert_report_holds(run, tmp_path / "50000")
