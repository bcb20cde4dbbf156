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
from worldlemma import agents, sweep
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


def test_a_sweeps_results_still_give_their_tables():
    results = sweep.read_results(SAMPLES / "sweep")
    assert "Pendulum-P" in sweep.markdown_tables(results)
