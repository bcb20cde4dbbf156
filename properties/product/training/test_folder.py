"""The run folder: one history, nothing lost, and no mixing of runs."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from worldlemma import InputError
from worldlemma._core.run_folder import (
    RETURN_KEY,
    RunFolder,
    checkpoint_path,
    list_checkpoints,
    list_chunks,
)
from worldlemma._core.tensors import pack, read_checkpoint, read_state, unpack, write_state


@dataclass(frozen=True)
class Inner:
    width: int = 4


@dataclass(frozen=True)
class Config:
    steps: int = 10
    inner: Inner = Inner()


def opened(path, trainer="toy", **settings):
    return RunFolder(path, trainer=trainer, task="a $task$", config=Config(**settings))


def record(folder, step):
    folder.log(step, {RETURN_KEY: step / 2})
    folder.add_replay({"reward": np.full(2, step)})
    folder.save_checkpoint(step, {"net.weight": torch.full((2,), step), "other": torch.zeros(1)})


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_reopening_returns_every_file_to_the_last_saved_state(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with opened(tmp_path) as folder:
        assert (folder.step, folder.state) == (0, None)
        record(folder, 1)
        record(folder, 2)
        folder.save_state(2, {"count": 7})
        record(folder, 3)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "epis')
    with opened(tmp_path, steps=20) as folder:
        assert (folder.step, folder.state) == (2, {"count": 7})
        record(folder, 5)
        assert [chunk["reward"][0] for chunk in folder.replay()] == [1, 2, 5]
        assert folder.plot().read_bytes().startswith(b"\x89PNG")
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars(RETURN_KEY)
    expected = [(1, 0.5), (2, 1.0), (5, 2.5)]
    assert [(row["step"], row[RETURN_KEY]) for row in rows] == expected
    assert [(event.step, event.value) for event in events] == expected
    assert list(list_checkpoints(tmp_path)) == [1, 2, 5]
    assert read_checkpoint(checkpoint_path(tmp_path, 1), "net.")["weight"].tolist() == [1, 1]


def test_a_log_that_lost_its_end_takes_new_rows_and_is_drawn(tmp_path):
    with opened(tmp_path) as folder:
        record(folder, 1)
        record(folder, 2)
        folder.save_state(2, None)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-9])
    with opened(tmp_path) as folder:
        record(folder, 3)
        assert folder.plot().exists()
    assert json.loads(log.read_text().splitlines()[-1]) == {"step": 3, RETURN_KEY: 1.5}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"inner": Inner(5)}, r"inner.width=4 \(not 5\)"), ({"trainer": "sac"}, "trainer=toy")],
)
def test_another_configuration_is_refused_and_nothing_changes(tmp_path, change, message):
    with opened(tmp_path) as folder:
        record(folder, 1)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message), opened(tmp_path, **change):
        pass
    assert contents(tmp_path) == before


def test_a_folder_of_other_files_and_a_plain_file_are_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="other files"), opened(tmp_path):
        pass
    with pytest.raises(InputError, match="Cannot write"), opened(tmp_path / "thesis.tex"):
        pass
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_one_trainer_at_a_time(tmp_path):
    with opened(tmp_path), pytest.raises(InputError, match="Another process"), opened(tmp_path):
        pass
    with opened(tmp_path) as folder:
        assert folder.step == 0


@pytest.mark.parametrize("damage", ["remove", "cut", "zero", "replace"])
def test_without_its_state_a_run_is_kept_rather_than_restarted(tmp_path, damage):
    with opened(tmp_path) as folder:
        record(folder, 1)
        folder.save_state(1, torch.ones(4096))
        record(folder, 2)
    state = tmp_path / "resume.safetensors"
    if damage == "remove":
        state.unlink()
    elif damage == "cut":
        state.write_bytes(state.read_bytes()[:20])
    elif damage == "zero":
        state.write_bytes(state.read_bytes()[:-4096] + bytes(4096))
    else:
        write_state(state, {"something": "else"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"resume\.safetensors"), opened(tmp_path):
        pass
    assert contents(tmp_path) == before


def test_an_old_copy_of_the_state_does_not_cost_the_checkpoints_since(tmp_path):
    state = tmp_path / "resume.safetensors"
    with opened(tmp_path) as folder:
        copies = []
        for step in (1, 2, 3):
            record(folder, step)
            folder.save_state(step, None)
            copies.append(state.read_bytes())
    state.write_bytes(copies[0])
    before = contents(tmp_path)
    with pytest.raises(InputError, match="replace 2 later checkpoints"), opened(tmp_path):
        pass
    assert contents(tmp_path) == before
    for step in (2, 3):
        checkpoint_path(tmp_path, step).unlink()
    with opened(tmp_path) as folder:
        assert folder.step == 1


def test_a_setting_added_since_the_run_began_is_taken_to_have_had_its_default(tmp_path):
    with opened(tmp_path):
        description = json.loads((tmp_path / "run.json").read_text())
    del description["config"]["inner"]["width"]
    (tmp_path / "run.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match=r"width=4 \(not 5\)"), opened(tmp_path, inner=Inner(5)):
        pass
    with opened(tmp_path) as folder:
        assert folder.step == 0


def test_no_changed_byte_gives_other_tensors_or_metadata(tmp_path):
    tensors = {"a": torch.arange(3.0), "b": torch.arange(3, dtype=torch.int32)}
    intact, path = pack(tensors, {"step": "5", "kind": "é"}), tmp_path / "file"
    assert all(pack(tensors, {"step": "5", "kind": "é"}) == intact for _ in range(9))
    assert repr(safetensors.torch.load(intact)["a"]) == repr(tensors["a"])
    key = range(intact.index(b"sha256"), intact.index(b"sha256") + 6)  # only unnames the checksum
    for place in set(range(len(intact))) - set(key):
        path.write_bytes(intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :])
        with pytest.raises(InputError, match="Cannot read"):
            read_checkpoint(path)
        with pytest.raises(InputError):
            unpack(path.read_bytes())
    assert unpack(intact)[1] == {"step": "5", "kind": "é"}


def test_a_damaged_chunk_is_named(tmp_path):
    with opened(tmp_path) as folder:
        record(folder, 1)
        chunk = list_chunks(tmp_path)[0]
        intact = chunk.read_bytes()
        for place in range(0, len(intact), 3):
            chunk.write_bytes(intact[:place] + b"\xff" + intact[place + 1 :])
            try:
                list(folder.replay())
            except InputError as error:
                assert chunk.name in str(error)  # noqa: PT017 (some bytes do not matter)
        chunk.write_bytes(intact[:-9])
        with pytest.raises(InputError, match=chunk.name):
            list(folder.replay())


small_arrays = arrays.arrays(
    st.sampled_from([np.float32, np.int64, np.uint8, np.bool_]),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
)
states = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | small_arrays,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers() | st.sampled_from(["tensor", "dict"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(state=states)
def test_state_survives_storage_with_its_types(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "state.safetensors"
    write_state(path, state)
    assert repr(read_state(path)) == repr(state)
