"""A table of returns is put on the checkpoints' steps, or refused with the cause."""

from pathlib import Path

import numpy as np
import pytest

from worldlemma import InputError
from worldlemma.protocols import Checkpoint, Returns, Run
from worldlemma.runs import returns_from_table
from worldlemma.tables import read_returns

STEPS = np.arange(100, 4100, 100)


def run_of(checkpoints=(1000, 2000, 3000, 4000), *, logged=False, repeat=1):
    listed = tuple(Checkpoint(step, Path("none"), None) for step in checkpoints)
    own = Returns(STEPS, STEPS / 10, "its log") if logged else None
    return Run(Path("run"), "any", listed, returns=own, log_scale=repeat)


@pytest.fixture
def table(tmp_path):
    def save(header, *columns, name="table.csv"):
        rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
        (tmp_path / name).write_text("\n".join([header, *rows, ""]))
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("factor", "run"),
    [
        (1, run_of()),
        (4, run_of(repeat=4)),
        (1, run_of(repeat=4)),
        (2, run_of([3000], repeat=2, logged=True)),
        (1, run_of([3000], repeat=2, logged=True)),
        (4, run_of(logged=True)),  # a repeat that the run does not record
        (0.5, run_of(logged=True)),  # actions, where the checkpoints count frames
    ],
)
def test_a_table_in_another_unit_gives_the_same_returns(table, factor, run):
    path = table("Wall time,Step,Value", 1e9 + STEPS, (factor * STEPS).astype(int), STEPS / 10)
    returns = returns_from_table(run, path)
    assert (returns.steps.tolist(), returns.values.tolist()) == (list(STEPS), list(STEPS / 10))
    assert ("divided by" in returns.source) == (factor != 1)


@pytest.mark.parametrize(
    ("steps", "run", "message"),
    [
        (4 * STEPS, run_of(logged=True), "400 to 16,000.*counts something else.*--returns-scale"),
        (2 * STEPS, run_of(logged=True), "counts something else"),
        (STEPS // 2, run_of(), "counts something else"),
        (np.arange(40), run_of(), "its own rows"),
        (2 * STEPS, run_of([3000], repeat=2), "actions, as they do, or frames"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_until_its_scale_is_given(table, steps, run, message):
    path = table("step,return", steps, np.sin(STEPS))
    with pytest.raises(InputError, match=message):
        returns_from_table(run, path)
    assert returns_from_table(run, path, scale=steps[-1] / 4000).steps[-1] == 4000


def test_checkpoints_alone_cannot_contradict_a_table_that_covers_them(table):
    returns = returns_from_table(run_of([500, 1000]), table("step,return", STEPS, STEPS))
    assert returns.steps.tolist() == list(STEPS)
    assert "run to 4,000, far past the last checkpoint's 1,000" in returns.source


def test_a_scale_cannot_make_another_runs_steps_fit(table):
    path = table("step,return", STEPS + 10**6, STEPS)
    for scale, message in ((1, "returns of this run"), (0, "above 0")):
        with pytest.raises(InputError, match=message):
            returns_from_table(run_of(), path, scale=scale)


def test_one_evaluation_of_some_checkpoints_is_taken_as_it_is(table):
    path = table("step,return", [1000, 2000], [1, 2])
    assert returns_from_table(run_of(repeat=4), path).steps.tolist() == [1000, 2000]


@pytest.mark.parametrize(
    "header", ["_step,time/total_timesteps,rollout/ep_rew_mean", "Step,global_step,a - return__MIN"]
)
def test_the_trainers_steps_beat_the_row_numbers_of_weights_and_biases(table, header):
    path = table(header + ",a - score", range(40), STEPS, STEPS, STEPS)
    assert read_returns(path).steps.tolist() == list(STEPS)


@pytest.mark.parametrize(
    "name", ["train/loss/value", "train/value", "train/reward", "loss/return", "imag/return"]
)
def test_a_loss_or_a_prediction_is_no_return(table, name):
    with pytest.raises(InputError, match=f"no column 'return'.*{name}"):
        read_returns(table(f"step,{name}", STEPS, STEPS))
    both = table(f"step,{name},eval/reward", STEPS, STEPS, -STEPS)
    assert read_returns(both).values[0] == -100


def test_a_tag_says_what_a_column_of_values_holds(table):
    download = table("Step,Value", STEPS, STEPS, name="run-a-tag-train_loss_value.csv")
    for path in (download, table("tag,step,value", ["train/kl"] * 40, STEPS, STEPS)):
        with pytest.raises(InputError, match="not a return"):
            read_returns(path)
        assert len(read_returns(path, return_column="value").steps) == 40
    assert read_returns(table("Step,Value", [1], [2], name="run-no_loss-tag-episode_score.csv"))


@pytest.mark.parametrize("timed", [True, False])
def test_a_resume_abandons_rows_and_a_second_training_is_refused(table, timed):
    def read(steps):
        order = np.argsort(steps, kind="stable") if timed else np.arange(len(steps))
        header = "step,return," + ("Wall time" if timed else "other")
        return read_returns(table(header, steps[order], order, 1e9 + order))

    resumed = read(np.concatenate([STEPS[:30], STEPS[20:] - 50]))
    assert resumed.values.tolist() == [*range(20), *range(30, 50)]
    assert "10 row(s)" in resumed.source
    for second in (STEPS + 12, STEPS[:5], STEPS):
        with pytest.raises(InputError, match="more than one training"):
            read(np.concatenate([STEPS, second]))


def test_trainings_that_ran_at_once_are_refused(table):
    steps = np.stack([STEPS + 5000, STEPS], 1).ravel()
    with pytest.raises(InputError, match="same time"):
        read_returns(table("Wall time,Step,Value", range(80), steps, range(80)))


@pytest.mark.parametrize(
    "order",
    [
        STEPS[::-1],
        sorted(STEPS, key=str),
        np.roll(STEPS, 15),
        np.random.default_rng(0).permutation(STEPS),
        [*STEPS[1:], STEPS[0]],
        [*STEPS, *STEPS],
    ],
    ids=["newest-first", "as-text", "halves-swapped", "shuffled", "one-late", "pasted-twice"],
)
def test_rows_in_any_order_are_no_resume(table, order):
    assert read_returns(table("step,return", order, order)).steps.tolist() == list(STEPS)


@pytest.mark.parametrize("options", [{}, {"step_column": "l", "return_column": "r"}])
def test_a_monitor_files_steps_are_the_sum_of_its_lengths(table, options):
    header = '#{"t_start": 1.7e9, "env_id": "Task-v0"}\nr,l,t'
    one = read_returns(table(header, [5, 6], [30, 50], [0.1, 0.2], name="monitor.csv"), **options)
    assert (one.steps.tolist(), one.values.tolist()) == ([30, 80], [5, 6])
    edited = read_returns(table("T,L,R", [1, 2], [30, 50], ["", 6]), **options)
    assert (edited.steps.tolist(), "Left out 1" in edited.source) == ([80], True)
    table(header, [7], [40], [0.1], name="1.monitor.csv")
    table(header, [], [], [], name="2.monitor.csv")
    many = read_returns(table(header, [5, 6], [30, 50], [0.1, 0.2], name="0.monitor.csv"))
    assert (many.steps.tolist(), many.values.tolist()) == ([90, 120, 240], [5, 7, 6])
