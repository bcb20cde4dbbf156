"""A user's own frames, however they were saved."""

import numpy as np
import pytest

from worldlemma import InputError
from worldlemma.runs import load_frames

RANDOM = np.random.default_rng(0)
FRAMES = RANDOM.integers(256, size=(6, 8, 10, 3), dtype=np.uint8)
ACTIONS = np.array([2, 0, 1, 1, 0, 2])


def saved(folder, array=None, **arrays):
    path = folder / ("frames.npz" if arrays else "frames.npy")
    np.savez(path, **arrays) if arrays else np.save(path, array)
    return path


def everything(path, **options):
    return load_frames(path, **options).sample(100, 1, 0).observations[:, 0]


@pytest.mark.parametrize(
    "array",
    [
        FRAMES,
        FRAMES.transpose(0, 3, 1, 2).copy(),
        np.asfortranarray(FRAMES),
        FRAMES.astype(np.float32),
        FRAMES.astype(">i4"),
        FRAMES.reshape(2, 3, 8, 10, 3),
    ],
    ids=["last", "first", "fortran", "float-255", "big-endian", "episodes"],
)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_every_form_gives_the_same_frames(tmp_path, array, save):
    with (tmp_path / "frames").open("wb") as file:
        save(file, array)
    found = everything(tmp_path / "frames")
    assert found.dtype == np.uint8
    assert np.array_equal(found, FRAMES)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_lose_no_precision(tmp_path, dtype):
    floats = RANDOM.random(FRAMES.shape).astype(dtype)
    assert np.array_equal(everything(saved(tmp_path, floats)), floats)
    assert np.allclose(everything(saved(tmp_path, floats.astype(float) * 255)), floats, 1e-15, 0)


def test_grey_frames_and_vectors(tmp_path):
    for grey in (FRAMES[..., 0], FRAMES[..., :1], FRAMES[:, None, ..., 0]):
        assert np.array_equal(everything(saved(tmp_path, grey)), FRAMES[..., :1])
    vectors = RANDOM.normal(size=(6, 4)).astype(np.float32)
    assert np.array_equal(everything(saved(tmp_path, vectors)), vectors)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (FRAMES / 255 - 0.5, "range from -0.5"),
        (FRAMES / 200, "range from"),
        (FRAMES.astype(int) * 2, "range from"),
        (FRAMES * np.nan, "NaN"),
        (FRAMES[0], "too narrow"),
        (FRAMES[:0], "empty"),
        (np.zeros(5), "plainly the frames"),
        (np.zeros((2, 6, 8, 10), np.uint8), "first or last"),
    ],
)
def test_what_cannot_be_understood_is_explained(tmp_path, array, message):
    with pytest.raises(InputError, match=rf"frames\.npy.*{message}"):
        everything(saved(tmp_path, array))


def test_options_settle_what_is_ambiguous(tmp_path):
    stacked = RANDOM.integers(256, size=(2, 6, 8, 10), dtype=np.uint8)
    path = saved(tmp_path, left=FRAMES, right=stacked)
    with pytest.raises(InputError, match=r"left \(6, 8, 10, 3\), right"):
        load_frames(path)
    assert np.array_equal(
        everything(path, key="right", channels="first"), np.moveaxis(stacked, 1, 3)
    )
    assert np.array_equal(everything(saved(tmp_path, depth=stacked, Image=FRAMES)), FRAMES)


def test_frames_without_actions_are_not_linked_and_have_no_rewards(tmp_path):
    clips = load_frames(saved(tmp_path, FRAMES)).sample(2, 3, 0)
    assert clips.actions.shape == (2, 1, 0)
    assert np.isnan(clips.rewards).all()


def test_every_way_to_time_actions_gives_the_same_clips(tmp_path):
    is_first = np.arange(6) % 3 == 0
    led = np.eye(3)[np.roll(ACTIONS, 1)] * ~is_first[:, None]
    common = {"image": FRAMES, "reward": np.arange(6.0), "is_first": is_first}
    episodes = {"obs": FRAMES, "actions": ACTIONS, "rewards": np.arange(6.0)}
    for arrays in (
        common | {"action": ACTIONS},
        common | {"action": np.eye(3)[ACTIONS]},
        common | {"action": led},
        common | {"prev_action": np.roll(ACTIONS, 1)},
        {key: value.reshape(2, 3, *value.shape[1:]) for key, value in episodes.items()},
    ):
        clips = load_frames(saved(tmp_path, **arrays)).sample(2, 3, 0)
        assert np.array_equal(clips.actions[:, 1:], led.reshape(2, 3, 3)[:, 1:])
        assert clips.rewards.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_arrays_of_unequal_length_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"action has \(5,\)"):
        load_frames(saved(tmp_path, frames=FRAMES, actions=ACTIONS[:5]))


@pytest.mark.parametrize("name", ["reward", "is_first"])
def test_several_values_a_frame_are_refused_where_one_is_needed(tmp_path, name):
    with pytest.raises(InputError, match=rf"{name} in .* \(6, 2\)\. Give a single value"):
        load_frames(saved(tmp_path, frames=FRAMES, **{name: np.ones((6, 2))}))
    assert len(everything(saved(tmp_path, frames=FRAMES, **{name: np.ones((6, 1))}))) == 6


def test_a_trainers_chunk_is_cut_at_the_length_in_its_name(tmp_path):
    path = saved(tmp_path, image=FRAMES).rename(tmp_path / "20260101T000000F1-a-000-4.npz")
    assert np.array_equal(everything(path), FRAMES[:4])


def test_other_files_are_refused(tmp_path):
    (tmp_path / "frames.csv").write_text("1,2\n")
    for name in ("frames.csv", "absent.npy"):
        with pytest.raises(InputError, match=r"\.npy or \.npz"):
            load_frames(tmp_path / name)
