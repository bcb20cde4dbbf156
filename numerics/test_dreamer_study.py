"""The study's command from start to finish, and the error rate of its test."""

import json

import numpy as np
import pytest

from experiments.world_models import __main__ as study
from experiments.world_models.prediction import adjusted_p_values
from experiments.world_models.results import read_results
from worldlemma import open_run
from worldlemma.cli._terminal import run_app
from worldlemma.gate import GateError


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        run_app(study.app, "study", [str(argument) for argument in arguments])
    return stop.value.code


def test_the_debug_study_reuses_its_runs_and_records_the_gate(tmp_path, capsys):
    options = ("--preset", "debug", "--out", tmp_path, "--device", "cpu", "--skip-properties")
    assert run("train", "catch-9", *options) == 2
    assert run("train", "catch-0", *options) == 0
    state = tmp_path / "catch-0" / "resume.safetensors"
    written = state.stat().st_mtime_ns
    assert run("run", *options) == 0
    assert state.stat().st_mtime_ns == written
    assert "Catch, later checkpoints" in capsys.readouterr().out
    results = read_results(tmp_path / "results")
    gates = [gate for arm in results.arms for run in arm.runs for gate in run.training["gates"]]
    assert [gate["status"] for gate in [*gates, results.summary["gate"]]] == ["overridden"] * 3
    assert np.isfinite(results.arms[0].runs[0]["kappa"]).all()
    assert "overridden (2 runs)" in (tmp_path / "results" / "report.md").read_text()

    assert run("demo", tmp_path / "catch-0", "--to", tmp_path / "catch-tc-high-0") == 2
    assert run("demo", tmp_path / "catch-0", "--to", tmp_path / "demo") == 0
    source, demo = open_run(tmp_path / "catch-0"), open_run(tmp_path / "demo")
    frames = demo.replay.sample(8, 1, seed=0).observations[:, 0]
    full, half = (each.checkpoints[-1].load().embed(frames) for each in (source, demo))
    assert np.linalg.norm(full - half) < 0.01 * np.linalg.norm(full)  # float16 has 11 bits
    assert np.array_equal(source.returns.values, demo.returns.values)
    assert json.loads((tmp_path / "demo" / "run.json").read_text())["excerpt"]


def test_nothing_is_trained_when_the_gate_refuses(tmp_path, monkeypatch):
    def refuse(device, *, override):
        assert not override
        raise GateError("The properties failed.")

    monkeypatch.setattr("worldlemma.gate.require_properties", refuse)
    assert run("run", "--preset", "debug", "--out", tmp_path) == 2
    assert not any(tmp_path.iterdir())


def test_among_fifty_useless_measures_a_false_winner_is_rare():
    # The exact rate is 12/256. Over 1000 studies, the limits are 4 standard errors from it.
    random = np.random.default_rng(0)
    studies = random.normal(size=(1000, 8, 50)) + random.normal(size=(1000, 8, 1))
    assert 0.02 < np.mean([adjusted_p_values(gains).min() <= 0.05 for gains in studies]) < 0.074
