"""Sampling a replay: the right rows, in order, and nothing paired across a break."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from properties.product.runs import writers
from worldlemma import InputError, audit_run, open_run
from worldlemma.runs import choosing
from worldlemma.runs.replay import Columns, chunk
from worldlemma.runs.sampling import SegmentReplay


def open_chunks(chains, action_follows=False):
    def columns(arrays):
        kind = "images" if len(arrays["observation"].shape) > 2 else "vectors"
        return Columns(**{kind: ("observation",)}, action_follows=action_follows)

    return SegmentReplay([[chunk(path) for path in chain] for chain in chains], columns)


def numbered(first, length):
    """Rows whose observation, action and reward all give their number."""
    numbers = np.arange(first, first + length, dtype=np.float32)
    vectors = dict.fromkeys(("observation", "action"), numbers[:, None])
    return vectors | {"reward": numbers, "is_first": numbers % 7 == 3}


def write_chains(folder, lengths):
    """Chain c holds the rows numbered from 1000 c."""
    chains = []
    for c, chain in enumerate(lengths):
        chains.append([folder / f"{c}-{i}.npz" for i in range(len(chain))])
        for i, path in enumerate(chains[-1]):
            writers.write_chunk(path, **numbered(1000 * c + sum(chain[:i]), chain[i]))
    return chains


@given(
    lengths=st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=3), min_size=1, max_size=3),
    count=st.integers(1, 30),
    length=st.integers(1, 16),
    seed=st.integers(0, 99),
    follows=st.booleans(),
)
def test_clips_are_consecutive_disjoint_and_ordered(
    tmp_path_factory, lengths, count, length, seed, follows
):
    chains = write_chains(tmp_path_factory.mktemp("replay"), lengths)
    stored = open_chunks(chains, action_follows=follows)
    clips = stored.sample(count, length, seed)
    rows, steps = clips.observations[..., 0], min(length, max(map(sum, lengths)))

    assert rows.shape == (min(count, sum(sum(chain) // steps for chain in lengths)), steps)
    assert (np.diff(rows) == 1).all()
    assert (np.diff(rows.ravel()) > 0).all()
    assert np.array_equal(clips.rewards, rows)
    assert np.array_equal(clips.is_first, (rows % 7 == 3) | (np.arange(steps) == 0))
    led = np.where(clips.is_first, 0, rows - 1) if follows else rows
    assert np.array_equal(clips.actions[..., 0], led)
    assert np.array_equal(stored.sample(count, length, seed).rewards, rows)


def test_a_sample_of_a_long_replay_opens_few_files_but_spans_it(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "_POOL_ROWS", 0)
    stored = open_chunks(write_chains(tmp_path, [[25] * 40]))
    rows, other = (stored.sample(25, 1, seed).rewards.ravel() for seed in (0, 1))
    assert len(rows) == 25
    assert len(set(rows // 25)) == 8
    assert set(rows // 125) == set(range(8))
    assert not np.array_equal(rows, other)


def test_a_compressed_file_is_not_held_in_memory(tmp_path):
    frames = (
        np.zeros((2000, 64, 64, 3), np.uint8) + np.arange(2000, dtype=np.uint8)[:, None, None, None]
    )
    writers.write_chunk(tmp_path / "a.npz", **numbered(0, 2000) | {"observation": frames})
    tracemalloc.start()
    clips = open_chunks([[tmp_path / "a.npz"]]).sample(20, 2, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(clips.observations, frames[clips.rewards.astype(int)])
    assert peak < frames.nbytes / 4


def test_a_torn_file_is_reported_and_breaks_its_chain(tmp_path, caplog):
    chains = write_chains(tmp_path, [[6, 6, 6]])
    chains[0][1].write_bytes(chains[0][1].read_bytes()[:-30])
    rows = open_chunks(chains).sample(9, 4, 0).rewards
    assert rows.tolist() == [[0, 1, 2, 3], [12, 13, 14, 15]]
    assert "0-1.npz" in caplog.text


@pytest.mark.parametrize("trainer", ["dreamerv3", "dreamerv3-torch"])
def test_a_torn_file_is_named_in_the_runs_notes(tmp_path, trainer):
    reference = writers.WRITERS[trainer](tmp_path)
    assert not any("replay file" in note for note in open_run(tmp_path).notes)
    (intact,) = tmp_path.glob("*/*.npz")
    torn = intact.with_name(intact.name.replace("0-", "1-x", 1))
    torn.write_bytes(intact.read_bytes()[:-30])
    run = open_run(tmp_path)
    assert any("1 replay file(s)" in note and torn.name in note for note in run.notes)
    assert np.array_equal(run.replay.sample(9, 5, 0).observations, reference["image"][None])


def test_an_audit_pairs_nothing_across_an_episode_boundary_inside_a_file(tmp_path):
    writers.write_current(tmp_path)
    (path,) = tmp_path.glob("replay/*")
    rows = dict(np.load(path))

    def one_step_error(first_frame, is_first):
        image = np.concatenate([first_frame[None], rows["image"][1:]])
        writers.write_chunk(path, **rows | {"image": image, "is_first": np.array(is_first, bool)})
        return audit_run(tmp_path, device="cpu")["checkpoints"][0]["one_step_mse"]

    frames = rows["image"][0], 255 - rows["image"][0]
    apart, joined = ([one_step_error(f, [1, new, 0, 0, 0]) for f in frames] for new in (1, 0))
    assert apart[0] == apart[1] > 0
    assert joined[0] != joined[1]


def test_a_replay_without_frames_lists_its_keys(tmp_path):
    writers.write_current(tmp_path)
    (chunk,) = tmp_path.glob("replay/*")
    writers.write_chunk(chunk, **numbered(0, 5))
    with pytest.raises(InputError, match=r"no 'image'.*observation, action, reward, is_first"):
        open_run(tmp_path).replay.sample(1, 1, 0)


def test_official_chunks_are_chained_by_id_and_cut_at_their_length(tmp_path):
    writers.write_2023(tmp_path)
    next(tmp_path.glob("replay/*")).unlink()
    for name, first in {
        "1-a-000-2": 500,  # an earlier save of chunk a
        "1-a-c-3": 0,
        "2-b-000-4": 100,  # another environment
        "3-c-000-5": 3,
    }.items():
        rows = numbered(first, 9) | {"image": np.zeros((9, 16, 16, 3), np.uint8)}
        writers.write_chunk(tmp_path / "replay" / f"20260101T00000{name}.npz", **rows)
    rewards = open_run(tmp_path).replay.sample(9, 4, 0).rewards
    assert rewards.tolist() == [[0, 1, 2, 3], [100, 101, 102, 103], [4, 5, 6, 7]]  # by time


def test_a_sheeprl_buffer_inside_its_checkpoint_is_read(tmp_path):
    reference = writers.write_sheeprl(tmp_path, memmap=False, position=4)
    clips = open_run(tmp_path).replay.sample(1, 5, 0)
    assert np.array_equal(clips.observations[0], reference["image"])


def test_rows_that_a_live_sheeprl_run_may_have_overwritten_are_left_out(tmp_path):
    reference = writers.write_sheeprl(tmp_path)
    (path,) = tmp_path.glob("*/checkpoint/*")
    path.rename(path.with_name("ckpt_10_0.ckpt"))
    assert np.array_equal(
        open_run(tmp_path).replay.sample(1, 5, 0).rewards[0], reference["reward"][2:]
    )
