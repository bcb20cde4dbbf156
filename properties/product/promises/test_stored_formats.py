"""Files that a released version wrote still open, whole.

samples/ holds one folder for each format version. Add to it; never remake what is there.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import worldlemma as wl
from worldlemma import agents, envs, sweep
from worldlemma._core.storage import read_json
from worldlemma.audit.experience import read_saved_frames
from worldlemma.audit.report import outputs

SAMPLES = Path(__file__).parents[2] / "samples" / "format-1"


@pytest.fixture(scope="module")
def expected():
    """Inputs, and what the stored models made of them when they were saved."""
    return dict(np.load(SAMPLES / "expected.npz"))


def test_an_audit_still_gives_its_report(tmp_path):
    document = read_json(SAMPLES / "audit" / "audit.json", newest_format=outputs.FORMAT)
    outputs.write_outputs([document], tmp_path)
    assert json.loads((tmp_path / "audit.json").read_text()) == document
    assert document["verdict"] in (tmp_path / "report.html").read_text("utf-8")
    frames = read_saved_frames(SAMPLES / "audit" / "frames.npz")
    assert frames.sha256 == document["provenance"]["frames"]["sha256"]


def test_a_saved_filter_and_denoiser_give_the_same_answers(expected):
    causal = wl.CausalStateFilter.load(SAMPLES / "filter.safetensors")
    features = causal.encode(expected["observations"], expected["actions"])
    np.testing.assert_allclose(features, expected["features"], atol=1e-4)
    denoiser = wl.Denoiser.load(SAMPLES / "denoiser.safetensors")
    np.testing.assert_allclose(
        denoiser.denoise(expected["observations"][0]), expected["denoised"], atol=1e-4
    )


def test_a_dreamer_run_opens(expected):
    run = wl.open_run(SAMPLES / "dreamer-run")
    frames = run.replay.sample(4, 1, 0).observations[:, 0]
    assert run.returns.values.tolist() == expected["dreamer_returns"].tolist()
    assert run.checkpoints[-1].load().stored_dtype == "float32"
    assert frames.shape == expected["frames"].shape
    embeddings = run.checkpoints[-1].load().embed(expected["frames"])
    np.testing.assert_allclose(embeddings, expected["embeddings"], atol=1e-4)


def test_a_sac_run_opens_and_can_be_lengthened(expected, tmp_path):
    folder = shutil.copytree(SAMPLES / "sac-run", tmp_path / "run")
    earlier = agents.read_result(folder)
    assert list(earlier.returns) == expected["sac_returns"].tolist()
    assert wl.open_run(folder).checkpoints[-1].step == earlier.steps[-1]
    longer = agents.train(dataclasses.replace(earlier.config, steps=450), folder, device="cpu")
    assert longer.steps[-1] == 450
    assert longer.returns[0] == earlier.returns[0]


@pytest.mark.parametrize("method", ["dbc", "dmbp"])
def test_a_baselines_policy_earns_what_it_did_and_goes_on_learning(method, tmp_path):
    (stored,) = SAMPLES.glob(f"baselines/train/*_{method}_*")
    folder, earlier = shutil.copytree(stored, tmp_path / "run"), agents.read_result(stored)
    starts = {"episodes": 2, "seed": earlier.config.seed_for("evaluation")}
    returns = envs.evaluate(agents.load_policy(folder), "Pendulum-P", noise=0.1, **starts)
    np.testing.assert_allclose(returns, earlier.evaluations[-1].returns, rtol=1e-4)
    assert wl.open_run(folder).checkpoints[-1].load().traits.stored_dtype == "float32"
    config = agents.configure("Pendulum-P", "debug", method=method, steps=360)
    assert agents.train(config, folder, device="cpu").steps == (300, 360)


def test_the_command_that_began_a_run_continues_it_with_the_presets_of_its_day(tmp_path):
    (stored,) = SAMPLES.glob("baselines/train/*_raw_*")
    folder, earlier = shutil.copytree(stored, tmp_path / "run"), agents.read_result(stored)
    given = ["method=raw", "sac.hidden=8", "warmup=250", "final_episodes=2"]
    for steps in (310, 320):
        config = agents.configure("Pendulum-P", overrides=given, steps=steps)
        longer = agents.train(config, folder, device="cpu")
        assert longer.config == dataclasses.replace(earlier.config, steps=steps) != config
    for change in ("sac.hidden=64,64", "sac.horizon=7"):
        config = agents.configure("Pendulum-P", overrides=[*given, change], steps=330)
        with pytest.raises(wl.InputError, match=change.partition("=")[0]):
            agents.train(config, folder, device="cpu")


def test_a_sweeps_finished_jobs_stay_finished_and_can_be_lengthened(tmp_path):
    out = shutil.copytree(SAMPLES / "baselines", tmp_path / "out")
    earlier, grid = sweep.read_results(out), sweep.load_sweep(out / "grid.toml")
    assert set(sweep.job_states(grid, out).values()) == {"finished"}
    (before,), (now,) = earlier["training"], sweep.report_sweep(grid, out)["training"]
    assert (now["title"], now["series"]) == (before["title"], before["series"])
    longer = sweep.job_states(sweep.load_sweep(out / "grid.toml", ["steps=310"]), out)
    assert sorted(longer.values()) == ["finished", "started", "started", "started"]


def test_a_sweeps_results_still_give_their_tables():
    results = sweep.read_results(SAMPLES / "sweep")
    assert "Pendulum-P" in sweep.markdown_tables(results)
