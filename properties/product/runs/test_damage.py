"""Truncated, altered and oversized files give an InputError, and nothing in them runs."""

import io
import pickle
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from properties.product.runs import writers
from worldlemma import InputError, open_run
from worldlemma.runs import load_frames
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.settings import Settings


@pytest.fixture(scope="module", params=writers.WRITERS)
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    writers.WRITERS[request.param](path, writers.Shape(bins=5, layers=1))
    return path


@st.composite
def damaged(draw, content):
    place = draw(st.randoms(use_true_random=False)).randrange(len(content))
    patch = draw(st.binary(min_size=1, max_size=4))
    cut, overwritten = content[:place], content[:place] + patch + content[place + len(patch) :]
    return draw(st.sampled_from([overwritten, cut, cut + patch + content[place:]]))


@given(data=st.data())
def test_any_damage_gives_a_result_or_an_input_error(folder, data):
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    path = data.draw(
        st.sampled_from([open_run(folder).checkpoints[0].path]) | st.sampled_from(paths)
    )
    content = path.read_bytes()
    path.write_bytes(data.draw(damaged(content)))
    try:
        with suppress(InputError):
            run = open_run(folder)
            assert run.returns is None or np.isfinite(run.returns.values).all()
            with suppress(InputError):
                assert all(p.isfinite().all() for p in run.checkpoints[0].load().parameters())
            assert run.replay is None or run.replay.sample(2, 2, 0).is_first[:, 0].all()
    finally:
        path.write_bytes(content)


@pytest.mark.parametrize("share", [0, 0.3, 0.999])
def test_a_truncated_checkpoint_never_loads(folder, tmp_path, share):
    copy = shutil.copytree(folder, tmp_path / "run")
    path = open_run(copy).checkpoints[0].path
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        open_run(copy).checkpoints[0].load()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@given(data=st.data())
def test_damaged_frames_give_a_result_or_an_input_error(tmp_path_factory, save, data):
    content, path = io.BytesIO(), tmp_path_factory.getbasetemp() / "frames"
    save(content, np.arange(200, dtype=np.uint8).reshape(2, 10, 10))
    path.write_bytes(data.draw(damaged(content.getvalue())))
    with suppress(InputError):
        assert len(load_frames(path).sample(2, 1, 0).observations) <= 2


def test_a_flipped_bit_in_a_torch_weight_is_noticed(tmp_path):
    writers.write_torch(tmp_path)
    path = tmp_path / "latest.pt"
    weight = torch.load(path)["agent_state_dict"]["_wm._orig_mod.dynamics.W"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    with pytest.raises(InputError, match="checksum"):
        open_run(tmp_path).checkpoints[0].load()


class Calls:
    """Unpickling this calls `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("save", [pickle.dump, torch.save])
def test_nothing_in_a_checkpoint_is_called(tmp_path, save):
    marker, path = tmp_path / "ran.npy", tmp_path / "checkpoint"
    with path.open("wb") as file:
        save({"step": Calls(shutil.copy, str(path), str(marker))}, file)
    with pytest.raises(InputError, match=r"shutil\.copy.*not run"):
        CheckpointFile(path)
    with path.open("wb") as file:  # a name from a package that checkpoints do mention
        save({"step": Calls(np.save, str(marker), 1)}, file)
    assert CheckpointFile(path).section("step").name == "numpy.save"
    assert not marker.exists()


def test_nothing_in_a_configuration_or_replay_is_called(tmp_path):
    writers.write_current(tmp_path)
    marker, (chunk,) = tmp_path / "ran", tmp_path.glob("replay/*")
    objects = np.array([Calls(Path.touch, marker)] * 5)
    writers.write_chunk(chunk, **dict(np.load(chunk)) | {"image": objects})
    with pytest.raises(InputError, match="no 'image'"):
        open_run(tmp_path).replay.sample(1, 1, 0)
    with pytest.raises(InputError, match="plainly the frames"):
        load_frames(chunk)
    (tmp_path / "config.yaml").write_text(f"agent: !!python/object/apply:os.mkdir ['{marker}']")
    with pytest.raises(InputError, match=r"config\.yaml"):
        open_run(tmp_path)
    assert not marker.exists()


def test_stored_paths_are_not_followed(tmp_path):
    outside = tmp_path / "outside"
    writers.write_sheeprl(tmp_path / "run", stored_path=str(outside / "rgb.memmap"))
    (tmp_path / "run/version_0/memmap_buffer/rank_0/env_0").rename(outside)
    run = open_run(tmp_path / "run")
    assert run.replay is None
    assert any("has no rgb.memmap" in note for note in run.notes)

    writers.write_current(tmp_path / "official")
    save = writers.save_folder(outside, 5, {})
    (tmp_path / "official" / "ckpt" / "latest").write_text(str(save))
    assert [c.step for c in open_run(tmp_path / "official").checkpoints] == [writers.STEP]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 10_000, "nesting"),
        ("a: " + "x" * limits.CONFIG_BYTES, "bytes of settings"),
        ("a: &a {x: 1}\nb: {<<: [*a, *a]}", "merge keys"),
        ("- a list", "no settings"),
    ],
    ids=["deep", "long", "merged", "list"],
)
def test_limits_on_a_configuration(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Settings.read(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x04" + b"(" * 1000, "nesting"),
        (b"\x80\x04" + b"N" * 2000 + b".", "instructions"),
        (b"\x80\x04\x8e" + (2**60).to_bytes(8, "little") + b".", "cut short"),
        (b"version https://git-lfs", "not a checkpoint"),
    ],
    ids=["deep", "long", "huge-bytes", "text"],
)
def test_limits_on_a_pickle(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(limits, "PICKLE_INSTRUCTIONS", 1000)
    (tmp_path / "agent.pkl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        CheckpointFile(tmp_path / "agent.pkl")


def test_a_tensor_cannot_claim_more_than_its_file_holds(tmp_path):
    torch.save({"w": torch.zeros(1).expand(10**6, 10**6)}, tmp_path / "a.pt")
    file = CheckpointFile(tmp_path / "a.pt")
    with pytest.raises(InputError, match="too short"):
        file.arrays(file.contents)


@pytest.mark.parametrize(
    ("shape", "zeros", "message"),
    [
        ((10**9, 64, 64, 3), 10, "decompressed bytes"),
        ((10**4, 64, 64, 3), 10, "too short"),
        ((2, 8, 8, 3), 10**7, "do not fit"),
    ],
)
def test_limits_on_decompression(tmp_path, shape, zeros, message):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    archive = zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED)
    with archive, archive.open("frames.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
        member.write(bytes(zeros))
    with pytest.raises(InputError, match=message):
        load_frames(tmp_path / "a.npz").sample(1, 1, 0)
