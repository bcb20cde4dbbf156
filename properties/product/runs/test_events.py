"""A replay's flags are as recorded, and its rare moments can be found."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from properties.product.runs import writers
from worldlemma import open_run
from worldlemma.protocols import EventReplay, NotingReplay
from worldlemma.runs import load_frames, sampling
from worldlemma.runs.replay import Columns, chunk


def rows_of(length, rewarded=(), terminal=()):
    """Rows whose observation is their number, with episodes that end at `terminal`."""
    numbers = np.arange(length)
    ends = np.isin(numbers, list(terminal))
    return {
        "observation": numbers[:, None].astype(np.float32),
        "action": np.ones((length, 1), np.float32),
        "reward": np.isin(numbers, list(rewarded)).astype(np.float32),
        "is_first": np.append(True, ends[:-1]),
        "is_terminal": ends,
    }


def replay_of(folder, rows, size):
    paths = [folder / f"{start}.npz" for start in range(0, len(rows["reward"]), size)]
    for path in paths:
        writers.write_chunk(path, **{k: a[int(path.stem) :][:size] for k, a in rows.items()})
    columns = Columns(vectors=("observation",), action_follows=False)
    return sampling.SegmentReplay([[chunk(path) for path in paths]], lambda _: columns)


@given(
    rewarded=st.sets(st.integers(5, 59), max_size=8),
    terminal=st.sets(st.integers(5, 59), max_size=8),
    count=st.integers(1, 12),
)
def test_event_clips_end_on_events_and_the_kinds_share_the_count(
    tmp_path_factory, rewarded, terminal, count
):
    rows = rows_of(60, rewarded, terminal)
    clips = replay_of(tmp_path_factory.mktemp("events"), rows, 25).sample_events(count, 6, 0)
    rewarded = {row for row in rewarded - terminal if not rows["is_first"][row]}
    if not rewarded | terminal:
        assert clips is None
        return
    numbers = clips.observations[..., 0].astype(int)
    ends = set(numbers[:, -1].tolist())
    assert numbers.shape == (min(count, len(rewarded | terminal)), 6)
    assert (np.diff(numbers) == 1).all()
    assert len(ends) == len(numbers)
    assert ends <= rewarded | terminal
    assert all(len(ends & kind) >= min(len(kind), count // 2) for kind in (rewarded, terminal))
    assert np.array_equal(clips.is_terminal, rows["is_terminal"][numbers])


def test_neither_dense_rewards_nor_an_episodes_first_frame_are_events(tmp_path):
    rows = rows_of(60) | {"is_first": np.arange(60) % 20 == 0}
    for reward in (np.arange(60.0), 1.0 - rows["is_first"]):
        assert replay_of(tmp_path, rows | {"reward": reward}, 60).sample_events(4, 3, 0) is None


def test_events_early_in_their_files_give_shorter_clips(tmp_path):
    clips = replay_of(tmp_path, rows_of(9, terminal=[8]), 9).sample_events(4, 24, 0)
    assert clips.observations.shape == (1, 9, 1)


def test_the_search_for_events_is_bounded_and_spread(tmp_path, monkeypatch):
    replay, read = replay_of(tmp_path, rows_of(400, rewarded=range(4, 400, 5)), 10), []
    real = sampling.read_outcomes
    monkeypatch.setattr(sampling, "read_outcomes", lambda *a: read.append(a[-1]) or real(*a))
    monkeypatch.setattr(sampling, "MOST_FILES", 4)
    monkeypatch.setattr(sampling, "_SEARCHED_ROWS", 24)
    ends = replay.sample_events(9, 2, 0).observations[:, -1, 0]
    assert [len(rows) for rows in read] == [6] * 4
    assert set(ends // 100) == {0, 1, 2, 3}


@pytest.mark.parametrize("trainer", ["dreamerv3", "dreamerv3-2024", "dreamerv3-torch"])
def test_flags_that_disagree_are_not_repaired(tmp_path, trainer):
    writers.WRITERS[trainer](tmp_path)
    assert open_run(tmp_path).replay.sample(1, 5, 0).is_last is None
    (path,) = tmp_path.glob("*/*.npz")
    flags = {"is_last": np.arange(5) == 0, "is_terminal": np.arange(5) == 1}
    writers.write_chunk(path, **dict(np.load(path)) | flags)
    clips = open_run(tmp_path).replay.sample(1, 5, 0)
    assert all(np.array_equal(getattr(clips, name)[0], flags[name]) for name in flags)
    assert clips.is_first[0].tolist() == [True, False, False, True, False]


@pytest.mark.parametrize("shape", [(12,), (3, 4)], ids=["rows", "episodes"])
@pytest.mark.parametrize("reset", [False, True], ids=["final frames", "automatic resets"])
def test_a_final_reward_comes_with_the_final_frame_if_the_file_has_it(tmp_path, shape, reset):
    step = np.arange(12)
    place, ends = step + step // 4, step % 4 == 3  # episodes visit 0-4, 5-9 and 10-14
    arrays = {
        "obs": np.float32(place[:, None]),
        "next_obs": np.float32((place + 1 + reset * ends)[:, None]),
        "actions": np.float32(place[:, None]),
        "rewards": 100.0 * ends + 1,
        "terminated": ends,
    }
    np.savez(tmp_path / "a.npz", **{k: a.reshape(*shape, *a.shape[1:]) for k, a in arrays.items()})
    replay = load_frames(tmp_path / "a.npz")
    clips = replay.sample(3, 12, 0)
    seen, later = clips.observations[..., 0], ~clips.is_first
    assert np.array_equal(clips.actions[..., 0], (seen - 1) * later)
    assert np.array_equal(clips.rewards > 0, later)
    assert seen[clips.rewards > 100].tolist() == ([3, 8, 13] if reset else [4, 9, 14])
    if reset:
        assert clips.is_terminal is None
    else:
        assert seen[clips.is_terminal].tolist() == [4, 9, 14]
        assert replay.sample_events(3, 2, 0).observations[:, -1, 0].tolist() == [4, 9, 14]


def test_a_users_file_gives_its_ends_events_and_assumptions(tmp_path):
    rows = rows_of(12, rewarded=[9])
    del rows["is_first"], rows["is_terminal"]
    ends = {"terminated": np.arange(12) == 3, "truncated": np.arange(12) == 7}
    np.savez(tmp_path / "a.npz", **rows, **ends, dones=np.zeros(11))
    transitions = load_frames(tmp_path / "a.npz")
    assert np.flatnonzero(transitions.sample(1, 12, 0).rewards).tolist() == [10]
    assert ["prev_action" in transitions.notes[1], "Gymnasium" in transitions.notes[2]] == [
        True
    ] * 2
    frames = load_frames(tmp_path / "a.npz", action_follows=False)
    clips = frames.sample(1, 12, 0)
    flags = (clips.is_terminal, clips.is_last, clips.is_first)
    assert [np.flatnonzero(each).tolist() for each in flags] == [[3], [3, 7], [0, 4, 8]]
    assert isinstance(frames, EventReplay)
    assert frames.sample_events(4, 2, 0).observations[:, -1, 0].tolist() == [3, 9]
    assert "dones" in frames.notes[0]


def test_damage_that_only_a_sample_finds_is_in_the_replays_notes(tmp_path):
    replay = replay_of(tmp_path, rows_of(900), 300)
    content = bytearray((tmp_path / "300.npz").read_bytes())
    content[200:230] = bytes(30)
    (tmp_path / "300.npz").write_bytes(content)
    assert isinstance(replay, NotingReplay)
    assert (replay.leave_out_torn(), replay.notes) == ([], ())
    assert set(replay.sample(90, 10, 0).observations.ravel() // 300) == {0, 2}
    (note,) = replay.notes
    assert "300.npz" in note


def test_clips_of_environments_that_ran_together_come_oldest_first(tmp_path):
    writers.write_2023(tmp_path)
    next(tmp_path.glob("replay/*")).unlink()
    for env in "ab":
        for part in range(3):
            name = f"20260101T000{part}00F{ord(env)}-{env}{part}-{env}{part + 1}-6.npz"
            rows = rows_of(6) | {"image": np.zeros((6, 16, 16, 3), np.uint8)}
            rows["reward"] = 6.0 * part + np.arange(6)
            writers.write_chunk(tmp_path / "replay" / name, **rows)
    ticks = open_run(tmp_path).replay.sample(18, 2, 0).rewards[:, 0]
    assert ticks.tolist() == sorted(2 * list(range(0, 18, 2)))


@given(lengths=st.lists(st.integers(1, 30), min_size=2, max_size=20), steps=st.integers(1, 300))
def test_an_outline_is_whole_episodes_in_order_or_one_piece(tmp_path_factory, lengths, steps):
    ends = np.cumsum(lengths) - 1
    rows = rows_of(sum(lengths), terminal=ends) | {"reward": np.arange(sum(lengths))}
    clip = replay_of(tmp_path_factory.mktemp("outline"), rows, 100).outline(steps)
    numbers = clip.rewards[0].astype(int)
    assert clip.observations.shape == (1, len(numbers), 0)
    assert 0 < len(numbers) <= steps
    assert np.array_equal(clip.is_terminal[0], rows["is_terminal"][numbers])
    assert np.array_equal(clip.is_first[0, 1:], clip.is_terminal[0, :-1])
    assert ((np.diff(numbers) == 1) | (np.diff(numbers) > 0) & clip.is_first[0, 1:]).all()
    if steps > max(lengths):
        assert rows["is_first"][numbers[0]]
        assert clip.is_terminal[0, -1]
    assert len(numbers) == sum(lengths) or steps < sum(lengths)


def test_an_outline_joins_files_of_one_episode_and_spans_the_replay(tmp_path):
    writers.write_torch(tmp_path)
    (path,) = tmp_path.glob("train_eps/*")
    rows = dict(np.load(path)) | {"is_first": np.arange(5) == 0}  # and no flag marks an end
    path.unlink()
    for number in range(40):
        episode = path.with_name(f"20260101T0000{number:02d}-abc-5.npz")
        writers.write_chunk(episode, **rows | {"reward": np.full(5, number)})
    clip = open_run(tmp_path).replay.outline(60)
    assert clip.rewards[0].tolist() == np.repeat(range(4, 40, 5), 5).tolist()
    assert clip.is_first[0].tolist() == [True, False, False, False, False] * 8
