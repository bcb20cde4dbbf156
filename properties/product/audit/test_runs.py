"""audit_run on runs built by hand, and what an output folder remembers of them."""

import dataclasses
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import worldlemma as wl
from properties.product.audit.encoders import gaussian, images
from worldlemma.audit import cache, measuring
from worldlemma.audit.experience import read_saved_frames
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.paper import PREDICTION_METRICS as ERRORS
from worldlemma.audit.options import Options
from worldlemma.audit.runs import audit_runs
from worldlemma.protocols import Checkpoint, Clips, Run, Trace, Traits
from worldlemma.runs import load_frames


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    """A run built by hand, whose checkpoints share a file. Another seed is another replay."""
    monkeypatch.setattr("worldlemma.audit.report.page.render_page", lambda *_: "")

    def make(name="run", steps=(1,), seed=0, model=lambda step: partial(torch.mul, other=step)):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        (folder / "weights").touch()
        replay = folder / f"replay{seed}.npz"
        np.savez(replay, frames=gaussian(16, 3, seed=seed), actions=gaussian(16, 2))
        checkpoints = (Checkpoint(s, folder / "weights", partial(model, s)) for s in steps)
        return Run(folder, "mine", tuple(checkpoints), load_frames(replay))

    return make


def frames_of(document):
    return document["provenance"]["frames"]["sha256"]


def test_a_run_built_by_hand_is_sorted_and_each_step_is_its_own(make_run, tmp_path):
    rows = wl.audit_run(make_run(steps=(2, 1)), tmp_path / "out")["checkpoints"]
    assert [row["sigma_max"] for row in rows] == pytest.approx([1, 2])
    with pytest.raises(wl.InputError, match="share step 1"):
        wl.audit_run(make_run(steps=(1, 1)))


def test_a_run_keeps_its_frames_without_the_cache_and_beside_other_runs(make_run, tmp_path):
    out = tmp_path / "out"
    first = frames_of(wl.audit_run(make_run(), out))
    shutil.rmtree(out / "measurements")
    assert frames_of(wl.audit_run(make_run(seed=1), out)) == first
    shared = audit_runs([make_run("other", seed=2), make_run(seed=3)], out, Options())
    assert frames_of(shared[0]) == frames_of(shared[1]) != first
    apart = Options(share=False)
    other, again = audit_runs([make_run("other", seed=2), make_run(seed=3)], out, apart)
    assert frames_of(again) == first != frames_of(other)
    swapped = audit_runs([make_run(seed=4), make_run("other", seed=5)], out, apart)
    assert [frames_of(document) for document in swapped] == [first, frames_of(other)]


def test_the_frames_that_were_given_are_not_rewritten(make_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    wl.audit_run(make_run(), "~/out")
    before = (tmp_path / "out/frames.npz").read_bytes()
    wl.audit_run(make_run(), "~/out", frames="~/out/frames.npz", overwrite=True)
    assert (tmp_path / "out/frames.npz").read_bytes() == before


def test_an_altered_cache_is_made_again(make_run, tmp_path):
    first = wl.audit_run(make_run(), tmp_path / "out")
    for file in (tmp_path / "out/measurements").iterdir():
        content = json.loads(file.read_text())
        content.get("measured", {}).get("readings", {}).pop("units", None)
        file.write_text(json.dumps(content))
    assert wl.audit_run(make_run(), tmp_path / "out")["checkpoints"] == first["checkpoints"]


def test_a_note_about_the_log_does_not_discard_the_cache(make_run, tmp_path, monkeypatch):
    run = make_run(model=lambda _: SimpleNamespace(encode=torch.tanh))
    first = wl.audit_run(run, tmp_path / "out")
    monkeypatch.delattr(measuring, "measure_agent")
    torn = dataclasses.replace(run, notes=("Skipped 1 torn line.",))
    assert wl.audit_run(torn, tmp_path / "out")["checkpoints"] == first["checkpoints"]


def test_dynamics_that_fail_leave_the_encoders_figures(make_run):
    model = SimpleNamespace(encode=torch.tanh, trace=torch.tanh, posterior=torch.tanh)
    (row,) = wl.audit_run(make_run(model=lambda _: model))["checkpoints"]
    assert row["kappa"] > 1
    assert "trace fails" in row["unmeasured"]["one_step_mse"]


def dynamics(**changes):
    """A sequence model whose trace is right but for `changes`, each a function of the inputs."""

    def trace(inputs, _actions, rewards, _is_first):
        parts = dict.fromkeys(("context", "posterior", "prior", "reconstruction"), inputs)
        return Trace(**parts | {"reward": rewards} | {k: f(inputs) for k, f in changes.items()})

    return SimpleNamespace(encode=torch.tanh, trace=trace, posterior=torch.tanh)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (dynamics(reward=lambda x: x[..., :1]), "reward of shape (1, 16, 1), not (1, 16)"),
        (dynamics(prior=lambda x: x[..., :1]), "prior of shape (1, 16, 1), not (1, 16, 3)"),
        (dynamics(reconstruction=lambda x: x.mT), "reconstruction of shape (1, 3, 16)"),
        (dynamics(context=lambda x: x[0]), "context of shape (16, 3)"),
        (dynamics(posterior=lambda _: None), "must return a protocols.Trace"),
        (SimpleNamespace(**vars(dynamics()) | {"trace": lambda *a: a}), "must return a protocols"),
    ],
)
def test_a_trace_of_the_wrong_shape_gives_a_reason_and_no_error(make_run, model, reason):
    (row,) = wl.audit_run(make_run(model=lambda _: model))["checkpoints"]
    assert row["kappa"] > 1
    assert [row[name] for name in ERRORS] == [None] * 3
    assert reason in row["unmeasured"]["one_step_mse"]


@pytest.mark.parametrize(
    ("spoilt", "value", "figure"),
    [("actions", np.nan, "one_step_mse"), ("rewards", np.inf, "reward_mae")],
)
def test_the_model_is_not_blamed_for_its_experience(make_run, tmp_path, spoilt, value, figure):
    def trace(inputs, actions, _rewards, _is_first):
        return Trace(inputs, inputs, inputs + actions, None, inputs[..., 0])

    arrays = {"frames": gaussian(16, 3), "actions": gaussian(16, 3), "rewards": gaussian(16)}
    arrays[spoilt][5] = value
    np.savez(tmp_path / "frames.npz", **arrays)
    run = make_run(model=lambda _: SimpleNamespace(**vars(dynamics()) | {"trace": trace}))
    (row,) = wl.audit_run(run, frames=tmp_path / "frames.npz")["checkpoints"]
    assert row["unmeasured"][figure].startswith(f"The {spoilt} hold")
    assert "no decoder" in row["unmeasured"]["reconstruction_mse"]


def test_stored_figures_give_the_same_table_byte_for_byte(make_run, tmp_path):
    wl.audit_run(make_run(), tmp_path / "out")
    first = (tmp_path / "out/metrics.csv").read_bytes()
    wl.audit_run(make_run(), tmp_path / "out")
    assert (tmp_path / "out/metrics.csv").read_bytes() == first


def test_a_replay_of_centred_frames_is_refused_only_for_the_models_that_we_load(make_run):
    centred = images(4).permute(0, 2, 3, 1).numpy()[:, None] - 0.5
    clips = Clips(centred, np.zeros((4, 1, 0)), np.zeros((4, 1)), np.ones((4, 1), bool))
    replay = SimpleNamespace(sample=lambda *_: clips)
    (row,) = wl.audit_run(dataclasses.replace(make_run(), replay=replay))["checkpoints"]
    assert row["sigma_max"] == pytest.approx(1)
    ours = make_run(
        model=lambda _: SimpleNamespace(encode=torch.tanh, traits=Traits(unit_pixels=True))
    )
    with pytest.raises(wl.InputError, match=r"range from -0\.\d+ to .* without centring"):
        wl.audit_run(dataclasses.replace(ours, replay=replay))


def test_auditing_again_loads_at_most_one_model_and_sees_a_change_of_design(make_run, tmp_path):
    loaded = []

    def gains(gain, fingerprint=None):
        def model(step):
            loaded.append(step)
            scale = partial(torch.mul, other=gain)
            return SimpleNamespace(encode=scale, traits=Traits(stored_dtype="float16"))

        loaded.clear()
        run = dataclasses.replace(make_run(steps=(1, 2, 3), model=model), fingerprint=fingerprint)
        rows = wl.audit_run(run, tmp_path / "out")["checkpoints"]
        assert {row["source"]["stored_dtype"] for row in rows} == {"float16"}
        return [row["sigma_max"] for row in rows]

    assert gains(2) == gains(2) == pytest.approx([2] * 3)
    assert loaded == [3]
    assert gains(3) == pytest.approx([3] * 3)
    assert gains(4, "first") == gains(4, "first")
    assert loaded == [3]
    assert gains(5, "second") == pytest.approx([5] * 3)


def test_runs_that_moved_together_keep_their_own_frames(make_run, tmp_path, monkeypatch):
    def pair(first, second, seed):
        return [make_run(first, (1,), seed), make_run(second, (1, 2), seed + 1)]

    out = tmp_path / "out"
    before = audit_runs(pair("a", "b", 0), out, Options())
    monkeypatch.delattr(measuring, "measure_agent")
    for names in ("cd", "ef"):
        after = audit_runs(pair(*names, 2), out, Options())
        assert list(map(frames_of, after)) == list(map(frames_of, before))
        assert [document["name"] for document in after] == list(names)


def test_another_run_is_not_taken_for_one_that_moved(make_run, tmp_path):
    out = tmp_path / "out"
    wl.audit_run(make_run(steps=(1, 2)), out)
    before = {file: file.read_bytes() for file in out.rglob("*.*")}
    retrained = make_run("retrained", steps=(1, 2))
    retrained.checkpoints[0].path.write_text("other weights")
    for run, options in [
        (retrained, {}),
        (make_run("same seed", steps=(1, 3)), {}),
        (make_run("fork", steps=(2, 3)), {}),
        (make_run("moved", steps=(1, 2)), {"frame_count": 8}),
    ]:
        with pytest.raises(wl.InputError, match="--overwrite"):
            wl.audit_run(run, out, **options)
    assert {file: file.read_bytes() for file in out.rglob("*.*")} == before


@pytest.mark.parametrize("name", ["run", "moved"])
def test_a_folder_without_a_digest_of_the_options_is_recognised(make_run, tmp_path, name):
    out, run = tmp_path / "out", make_run()
    first = wl.audit_run(run, out)
    # Folders in users' hands carry this digest, so its recipe cannot change.
    recipe = json.dumps([str(run.path.resolve()), "mine", None, 5000, "fast", "embedding", 0])
    inputs = hashlib.sha256(recipe.encode()).hexdigest()
    stored = json.loads((out / "audit.json").read_text())
    del stored["provenance"]["options"]
    stored["provenance"]["inputs"] = inputs
    (out / "audit.json").write_text(json.dumps(stored))
    read_saved_frames(out / "frames.npz").save(out / "frames.npz", inputs)

    with pytest.raises(wl.InputError, match="--overwrite"):
        wl.audit_run(make_run(name), out, seed=1)
    again = wl.audit_run(make_run(name, seed=1), out)
    assert frames_of(again) == frames_of(first)
    assert again["checkpoints"] == first["checkpoints"]


@pytest.fixture(scope="module")
def saved_set(tmp_path_factory):
    """A frame set with clips, and its file."""
    x = gaussian(2, 4, 3).numpy()
    frames = FrameSet(x[0], Clips(x, x[..., :2], x[..., 0], x[..., 0] > 0))
    path = tmp_path_factory.mktemp("saved") / "frames.npz"
    frames.save(path)
    return frames, path


@given(place=st.floats(0, 1, exclude_max=True), flip=st.none() | st.integers(1, 255))
def test_saved_frames_that_are_cut_or_altered_are_whole_or_refused(saved_set, place, flip):
    frames, path = saved_set
    content = bytearray(path.read_bytes())
    at = int(place * len(content))
    content[at:] = b"" if flip is None else bytes([content[at] ^ flip]) + content[at + 1 :]
    damaged = path.with_name("damaged.npz")
    damaged.write_bytes(content)
    try:
        found = read_saved_frames(damaged)
    except wl.InputError as error:
        outcome = "damaged.npz" in str(error)
    else:
        outcome = found.sha256 == frames.sha256
    assert outcome


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clip_rewards": np.zeros((2, 3))}, "do not fit together"),
        ({"clip_actions": np.zeros((2, 4))}, "do not fit together"),
        ({"clip_is_first": np.zeros((2, 4))}, "do not fit together"),
        ({"clip_actions": None}, "lacks some of its arrays"),
        ({"worldlemma_frames_format": 3}, "Upgrade"),
        ({"worldlemma_frames_format": None}, "did not write it"),
    ],
)
def test_saved_frames_that_were_edited_are_refused(saved_set, tmp_path, changes, message):
    with np.load(saved_set[1]) as stored:
        arrays = {k: array for k, array in (dict(stored) | changes).items() if array is not None}
    np.savez(tmp_path / "edited.npz", **arrays)
    with pytest.raises(wl.InputError, match=message):
        read_saved_frames(tmp_path / "edited.npz")


def test_an_edit_to_a_measure_at_any_depth_invalidates_the_cache(tmp_path):
    source, ignored = Path(wl.__file__).parent, shutil.ignore_patterns("demo", "__pycache__")
    first, second = (shutil.copytree(source, tmp_path / name, ignore=ignored) for name in "ab")
    assert cache.code_digest(first) == cache.code_digest()
    with (second / "audit/measures/encoder/jacobian.py").open("a") as file:
        file.write("\n")
    assert cache.code_digest(second) != cache.code_digest()
