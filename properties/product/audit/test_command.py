"""`worldlemma audit` and `demo`, from the folders that go in to the files that come out."""

import csv
import dataclasses
import errno
import hashlib
import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import worldlemma as wl
from properties.product.audit.encoders import gaussian, images
from worldlemma._core.tensors import read_checkpoint, write_checkpoint
from worldlemma.audit import measuring
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.cli.demo import PAIR, RUN

LOADER = """
import torch

def load(path):
    weight = torch.load(path)
    return lambda x: torch.tanh((x - 0.5).flatten(1) @ weight)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Three checkpoints of somebody's own model, with its loader, frames and returns."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my rün").mkdir()
    for step in (900, 10_000, 2000):
        weight = (gaussian(192, 12) + 0.1 * gaussian(192, 12, seed=step)) / 14
        torch.save(weight, f"my rün/model_{step}.pt")
    (tmp_path / "mine.py").write_text(LOADER)
    np.save("frames.npy", (255 * images(64, size=8)).byte().permute(0, 2, 3, 1).numpy())
    (tmp_path / "returns.csv").write_text("Step;Return\n800;1\n1000;2\n2k;4\n30k;9\n")
    return tmp_path


@pytest.fixture
def audit(folder, command, monkeypatch):
    """Audit that folder. Drawing the page is most of the time, and is tested on its own."""
    monkeypatch.setattr("worldlemma.audit.report.page.render_page", lambda *_: "")

    def run(*options, out="out", frames="frames.npy", run="my rün"):
        model = ("--model", "mine.py:load", "--frames", frames, "--device", "cpu")
        result = command("audit", run, "--out", out, *model, *options)
        result.json = read(folder / out) if (folder / out / "audit.json").exists() else None
        return result

    return run


@pytest.fixture
def measured(monkeypatch):
    """The models that were measured, and not taken from an earlier audit."""
    models, measure = [], measuring.measure_agent
    monkeypatch.setattr(measuring, "measure_agent", lambda *a: models.append(a[0]) or measure(*a))
    return models


def read(out):
    return json.loads((out / "audit.json").read_text(), parse_constant=pytest.fail)


def figures(document):
    return [{name: row[name] for name in METRICS} for row in document["checkpoints"]]


def test_any_model_is_audited_through_its_loader(audit, folder):
    result = audit("--returns", "returns.csv", "--return-window", 100)
    assert result.status == 0
    rows = result.json["checkpoints"]
    assert [(r["step"], r["return"], r["episodes"]) for r in rows] == [
        (900, 1.5, 2),
        (2000, 4, 1),
        (10_000, None, 0),
    ]
    for row in rows:
        assert {name for name in ("return", *METRICS) if row[name] is None} == row[
            "unmeasured"
        ].keys()
    assert result.json["calibration"] is None
    assert "report.html" in result.out

    weight = torch.load("my rün/model_900.pt")
    frames = torch.tensor(np.load("frames.npy")).permute(0, 3, 1, 2) / 255
    direct = wl.audit_encoder(lambda x: torch.tanh((x - 0.5).flatten(1) @ weight), frames)
    assert (rows[0]["kappa"], rows[0]["tc"], rows[0]["lee"]) == (
        direct.kappa,
        direct.tc,
        direct.lee,
    )
    with (folder / "out/metrics.csv").open(encoding="utf-8-sig") as table:
        assert [float(r["kappa"]) for r in csv.DictReader(table)] == [r["kappa"] for r in rows]


def test_the_saved_frames_reproduce_the_audit(audit):
    first = audit("--frame-count", 30).json
    again = audit(out="again", frames="out/frames.npz").json
    assert again["provenance"]["frames"]["sha256"] == first["provenance"]["frames"]["sha256"]
    assert figures(again) == figures(first)


def test_auditing_again_measures_only_what_is_new_or_changed(audit, folder, measured):
    first = audit().json
    assert figures(audit().json) == figures(first)
    assert len(measured) == 3
    torch.save(gaussian(192, 12, seed=1) / 14, "my rün/model_2000.pt")
    torch.save(gaussian(192, 12, seed=2) / 14, "my rün/model_20k.pt")
    (folder / "my rün/model_900.pt").unlink()
    last = audit().json
    assert len(measured) == 5
    assert [row["step"] for row in last["checkpoints"]] == [900, 2000, 10_000, 20_000]
    (folder / "mine.py").write_text(LOADER.replace("tanh", "sin"))
    audit()
    assert len(measured) == 8


def test_the_cache_follows_the_loaders_function_and_not_its_spelling(audit, folder, measured):
    (folder / "mine.py").write_text(LOADER + "other = lambda path: lambda x: 2 * load(path)(x)")
    (folder / "my rün/model_900.pt").unlink()
    first = audit().json["checkpoints"][0]
    audit("--model", f"{folder}/mine.py:load")
    assert len(measured) == 2
    doubled = audit("--model", "mine.py:other").json["checkpoints"][0]
    assert doubled["spread"] == pytest.approx(2 * first["spread"])


def test_a_run_that_moved_and_grew_is_recognised(audit, folder, measured):
    first = audit().json
    moved = (folder / "my rün").rename("elsewhere é")
    shutil.copy(moved / "model_900.pt", moved / "model_20k.pt")
    moved.chmod(0o555)
    result = audit(run=moved)
    moved.chmod(0o755)
    assert (result.status, result.json["name"], len(measured)) == (0, "elsewhere é", 4)
    assert figures(result.json)[:3] == figures(first)


def test_one_checkpoint_is_measured_but_not_calibrated_and_the_remedy_is_named(audit):
    result = audit("--returns", "returns.csv", run="my rün/model_900.pt")
    (row,) = result.json["checkpoints"]
    assert result.status == 0
    assert all(isinstance(row[name], float) for name in ("return", "kappa", "tc", "lee"))
    assert result.json["calibration"] is result.json["calibration_corrected"] is None
    assert "worldlemma watch" in result.json["uncalibrated"]["calibration"]
    assert "worldlemma watch" in " ".join(result.out.split())


def test_flags_say_which_array_holds_the_frames_and_where_its_channels_are(audit, folder):
    stacked = gaussian(20, 6, 8, 10).sigmoid().numpy()
    np.savez("two.npz", left=stacked / 2, right=stacked)
    (folder / "mine.py").write_text("load = lambda path: lambda x: x[:, :, 0, 0]")
    run = partial(audit, frames="two.npz", run="my rün/model_900.pt")
    assert "--frames-key" in run().err
    assert "no array of frames named 'rihgt'. It has: left" in run("--frames-key", "rihgt").err
    assert "--frames-channels" in run("--frames-key", "right").err
    document = run("--frames-key", "right", "--frames-channels", "first").json
    assert document["checkpoints"][0]["units"] == 6
    assert np.array_equal(np.load("out/frames.npz")["frames"], np.moveaxis(stacked, 1, 3))
    for key, channels in [("left", "first"), ("right", "last")]:
        assert "--overwrite" in run("--frames-key", key, "--frames-channels", channels).err
    with pytest.raises(wl.InputError, match="Name it with --frames"):
        wl.audit_run(RUN, frames_key="right")


def test_an_interrupted_audit_continues(audit, folder, measured, monkeypatch):
    with monkeypatch.context() as patch:
        measure = measuring.measure_agent

        def interrupted(*arguments):
            if len(measured) == 2:
                raise KeyboardInterrupt
            return measure(*arguments)

        patch.setattr(measuring, "measure_agent", interrupted)
        assert audit().json is None
    assert len(audit().json["checkpoints"]) == len(measured) == 3


def test_a_damaged_checkpoint_is_reported_and_the_others_are_audited(audit, folder):
    (folder / "my rün/model_2000.pt").write_bytes(b"torn")
    result = audit()
    assert result.status == 0
    assert [row["step"] for row in result.json["checkpoints"]] == [900, 10_000]
    assert "model_2000.pt" in result.json["unreadable"][0]["path"]
    assert "model_2000.pt" in result.out
    assert audit("--fail-on", "numerics").status == 0
    (folder / "my rün/model_20k.pt").write_bytes(b"torn")
    result = audit("--fail-on", "numerics")
    assert result.status == 1
    assert result.json["verdict"].startswith("The newest checkpoint cannot be read")

    for file in (folder / "my rün").iterdir():
        file.write_bytes(b"torn")
    result = audit(out="other")
    assert (result.status, result.json) == (2, None)
    assert "model_20k.pt" in result.err


def test_a_result_from_other_inputs_is_kept_unless_asked(audit):
    first = audit().json
    refused = audit("--seed", 1)
    assert (refused.status, refused.json) == (2, first)
    assert audit("--seed", 1, "--overwrite").json["provenance"]["seed"] == 1


def test_the_users_frames_are_not_replaced_by_the_saved_set(audit, folder):
    np.savez("frames.npz", image=np.load("frames.npy"))
    before = (folder / "frames.npz").read_bytes()
    assert audit("--overwrite", out=".", frames="frames.npz").status == 2
    assert (folder / "frames.npz").read_bytes() == before


def test_a_full_disk_is_named(audit, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    result = audit()
    assert result.status == 2
    assert "Free some space" in result.err


def test_fail_on_stops_a_pipeline_after_writing_the_report(audit):
    assert audit("--fail-on", "any").status == 0
    weight = torch.load("my rün/model_10000.pt")
    weight[:, :6] = 0
    torch.save(weight, "my rün/model_10000.pt")
    result = audit("--fail-on", "stretch,dead_units")
    assert result.status == 1
    assert (10_000, "dead_units") in [(f["step"], f["kind"]) for f in result.json["findings"]]
    assert "dead" in result.out.lower()
    assert audit("--fail-on", "stretch").status == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "mine.py"), "FILE.py:FUNCTION"),
        (("--model", "mine.py:nothing"), "no function nothing"),
        (("--model", "absent.py:load"), "absent.py"),
        (("--frames", "absent.npy"), "absent.npy"),
        (("--frames", "mine.py"), "mine.py"),
        (("--frames-key", "image"), "leave the key out"),
        (("--latent", "posterior"), "--latent embedding"),
        (("--window", "soon"), "FIRST:LAST"),
        (("--fail-on", "boredom"), "reward, continuation"),
        (("--device", "cuda:99"), "Use cpu"),
        (("--returns", "absent.csv"), "absent.csv"),
    ],
)
def test_bad_input_gets_status_2_and_one_message(audit, options, message):
    result = audit(*options)
    assert (result.status, result.json) == (2, None)
    assert message in result.err
    assert len(result.err.splitlines()) == 1


@pytest.mark.parametrize(
    "setting", ["norm", "norm=[", "norm=2020-13-45", "norm=" + "[" * 600], ids=lambda s: s[:16]
)
def test_a_setting_that_cannot_be_read_is_bad_input(command, tmp_path, setting):
    result = command("audit", RUN, "--out", tmp_path, "--assume", setting)
    assert result.status == 2
    assert "KEY=VALUE" in result.err


def snapshot(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}


def test_the_real_trainers_runs_are_compared_and_left_unchanged(real_runs, command, tmp_path):
    names = ["dreamerv3-2023", "dreamerv3-torch", "sheeprl"]
    runs = [shutil.copytree(real_runs / name, tmp_path / "runs" / name) for name in names]
    before = snapshot(tmp_path / "runs")
    result = command("audit", *runs, "--out", tmp_path / "out", "--frame-count", 16)
    assert result.status == 0
    assert snapshot(tmp_path / "runs") == before
    documents = read(tmp_path / "out")["runs"]
    assert [(d["name"], len(d["checkpoints"])) for d in documents] == list(
        zip(names, (1, 3, 3), strict=True)
    )
    for document in documents:
        assert document["provenance"]["region"] == [49, 63]
        assert all(row["reconstruction_mse"] > 0 for row in document["checkpoints"])
    assert "worldlemma watch" in documents[0]["uncalibrated"]["calibration"]


def test_the_posterior_is_audited_given_each_frames_history(real_runs):
    run = wl.open_run(real_runs / "dreamerv3-2023")
    (row,) = wl.audit_run(run, latent="posterior", frame_count=64)["checkpoints"]

    model, clip = run.checkpoints[0].load(), run.replay.sample(2, 32, 0)
    frames = torch.tensor(clip.observations).permute(0, 1, 4, 2, 3) / 255
    trace = model.trace(frames, *map(torch.tensor, (clip.actions, clip.rewards, clip.is_first)))
    later = ~torch.tensor(clip.is_first)
    assert row["units"] == trace.posterior.shape[-1]
    assert row["spread"] == pytest.approx(
        float(trace.posterior.flatten(0, 1).var(0).sum().sqrt()), rel=1e-4
    )
    expected = {
        "one_step_mse": (trace.posterior - trace.prior)[later].square().mean(),
        "reconstruction_mse": (trace.reconstruction - frames).square().mean(),
        "reward_mae": (trace.reward - torch.tensor(clip.rewards))[later].abs().mean(),
    }
    for name, value in expected.items():
        assert row[name] == pytest.approx(float(value), rel=1e-4), name


def test_a_world_model_gives_the_same_figures_on_any_scale_of_frames_or_refuses_it(tmp_path):
    run = wl.open_run(RUN)
    run = dataclasses.replace(run, checkpoints=run.checkpoints[-1:])
    model, frames = run.checkpoints[0].load(), run.replay.sample(2, 1, 0).observations[:, 0]
    floats, found = frames.astype(np.float32), []
    for form in (frames, floats, floats / 255):
        np.save(tmp_path / "frames.npy", form)
        found += figures(wl.audit_run(run, frames=tmp_path / "frames.npy", device="cpu"))
        assert np.allclose(model.embed(form), model.embed(frames), atol=1e-6)
    assert found[0] == found[1] == found[2]

    np.save(tmp_path / "frames.npy", floats / 255 - 0.5)
    with pytest.raises(wl.InputError, match=r"range from -0\.5"):
        wl.audit_run(run, frames=tmp_path / "frames.npy")
    inputs = torch.tensor(floats).permute(0, 3, 1, 2)
    for wrong in (inputs, inputs / 255 - 0.5):
        with pytest.raises(wl.InputError, match=r"Scale them to \[0, 1\]"):
            wl.audit_encoder(model, wrong)
    assert wl.audit_encoder(model, inputs / 255).kappa == found[0]["kappa"]

    noisy = inputs / 255 + 0.1 * torch.randn(inputs.shape, generator=torch.Generator())
    assert noisy.min() < 0
    assert wl.audit_encoder(model, noisy).kappa > 0


def test_the_demo_is_a_small_trained_agent():
    run = wl.open_run(RUN)
    assert len(run.checkpoints) >= 12
    assert sum(file.stat().st_size for file in RUN.rglob("*") if file.is_file()) <= 6e6
    assert run.returns.values[-100:].mean() > run.returns.values[:50].mean() + 1


def test_table_options_without_a_table_are_not_ignored_in_silence(audit):
    ran = audit("--step-column", "Step")
    assert ran.status == 0
    assert "ignored without --returns" in ran.err


def test_damaged_saved_frames_are_drawn_again_with_a_note(audit, folder):
    assert audit().status == 0
    saved = folder / "out/frames.npz"
    with np.load(saved) as stored:
        arrays = dict(stored)
    np.savez(saved, **{name: array for name, array in arrays.items() if name != "frames"})
    assert "saved frames are damaged" in audit().out
    assert np.array_equal(np.load(saved)["frames"], arrays["frames"])


def test_a_change_to_what_the_loader_reads_is_seen(audit, folder):
    gain = "float(open('gain.txt').read())"
    (folder / "mine.py").write_text(
        LOADER.replace("torch.load(path)", f"{gain} * torch.load(path)")
    )
    found = []
    for text in ("0.01", "0.02"):
        (folder / "gain.txt").write_text(text)
        found.append([row["sigma_max"] for row in audit().json["checkpoints"]])
    assert np.divide(found[1], found[0]) == pytest.approx(2, rel=1e-2)


def test_the_failing_demo_is_diagnosed_and_its_nan_copy_stops_a_pipeline(command, tmp_path):
    options = ("--frame-count", 64, "--device", "cpu", "--fail-on")
    result = command("audit", PAIR[1], "--out", tmp_path / "a", *options, "reward")
    assert result.status == 1
    assert "`reward_weight` from 0" in " ".join(result.out.split())
    page = (tmp_path / "a/report.html").read_text("utf-8")
    marks = ("The fault is in the reward head", 'class="anatomy"', "What to try", "imagined frames")
    places = [page.index(mark) for mark in (*marks, "<h2>The paper's bound")]
    assert places == sorted(places)

    (file,) = (shutil.copytree(PAIR[0], tmp_path / "nan") / "checkpoints").iterdir()
    weights = {k: x * np.nan if ".actor." in k else x for k, x in read_checkpoint(file).items()}
    write_checkpoint(file, weights, {"step": "5040"})
    assert command("audit", tmp_path / "nan", "--out", tmp_path / "b", *options, "any").status == 1
    (finding,) = read(tmp_path / "b")["findings"]
    assert (finding["part"], "actor" in finding["evidence"][0]) == ("numerics", True)
