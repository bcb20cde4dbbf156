"""The figures of a comparison of runs, and the rules by which it tells them apart."""

import re

import numpy as np
import pytest
from scipy import stats

from worldlemma.audit.comparison import compare


def run(name, earned=None, *, reach=None, steps=(1000,), log=None, frames="same", **measures):
    """Every figure has an interval of this `reach`. A name's first letter is its one setting."""
    figures = {"return": earned} | measures
    known = {key: value for key, value in figures.items() if value is not None and reach}
    intervals = {key: (value - reach, value + reach) for key, value in known.items()}
    return {
        "name": name,
        "configuration": {"kind": name[0]},
        "checkpoints": [{"step": step, "intervals": intervals} | figures for step in steps],
        "exhibits": {"returns": {"steps": [*log], "values": [*log.values()]}} if log else {},
        "provenance": {"task": "maze", "frames": {"sha256": frames}},
    }


def figures(*runs, name="return", at=None):
    (found,) = compare(runs, at)
    return {group.label: group.figures.get(name) for group in found.groups}


def lead(*runs):
    return " ".join(compare(runs)[0].lead)


def test_three_seeds_have_students_interval_two_have_none_and_one_has_its_own():
    values = {"a-1": 0.9, "a-2": 0.7, "a-3": 0.95, "b-1": 0.2, "b-2": 0.4, "c": 0.5}
    runs = [run(name, x, reach=0.1, reward_r2=x) for name, x in values.items()]
    three = [0.9, 0.7, 0.95]
    low, high = stats.t.interval(0.95, 2, np.mean(three), stats.sem(three))
    for name, highest in (("return", high), ("reward_r2", 1)):
        found = figures(*runs, name=name)
        assert list(found) == ["a", "c", "b"]
        assert [each["value"] for each in found.values()] == pytest.approx([0.85, 0.5, 0.3])
        intervals = [pytest.approx([low, highest]), pytest.approx([0.4, 0.6]), None]
        assert [each["interval"] for each in found.values()] == intervals
        assert found["a"]["seeds"] == three
    (found,) = compare(runs)
    assert (found.task, found.shared, found.measures) == ("maze", True, ["reward_r2"])
    first = found.groups[0]
    assert (first.runs, first.steps, first.settings) == (
        ["a-1", "a-2", "a-3"],
        [1000],
        {"kind": "a"},
    )


@pytest.mark.parametrize("frames", [("one", "other"), (None, None)])
def test_measures_are_compared_only_on_the_same_frames(frames):
    runs = [
        run(name, 1, frames=each, reward_r2=0.5) for name, each in zip("ab", frames, strict=True)
    ]
    assert figures(*runs, name="reward_r2") == {"a": None, "b": None}


def test_a_read_out_measure_stands_in_for_all_if_one_run_needed_it():
    a = run("a", open_loop_error=1, readout_open_loop_error=2, state_r2=np.inf)
    (found,) = compare([a, run("b", open_loop_error=1, readout_open_loop_error=None)])
    assert found.measures == ["readout_open_loop_error"]


@pytest.mark.parametrize(("shortest", "step"), [(499, 1000), (500, 500)])
def test_the_step_is_the_last_that_all_reach_but_those_that_died_young(shortest, step):
    runs = [run("a", steps=[shortest]), run("b"), run("c", steps=[400, 900, 1200])]
    (found,) = compare(runs)
    assert (found.step, found.groups[2].steps) == (step, [900 if step == 1000 else 400])


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        (1000, 5),
        (910, 5),
        (905, 10.5),
        (1150, 35),
        (2190, 120),
        (2210, None),
        (730, 0),
        (710, None),
    ],
)
def test_a_return_is_the_checkpoints_within_a_tenth_of_the_step_and_else_the_logs(at, expected):
    found = figures(run("a", 5, log={800: 0, 2000: 120}), at=at)["a"]
    assert (found and found["value"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("other", "expected"),
    [({"real_return": 3}, 9), ({}, 5), ({"real_return": 3, "steps": [700]}, 5)],
)
def test_played_returns_are_used_only_if_every_run_has_one_on_time(other, expected):
    assert (
        figures(run("a", 5, real_return=9), run("b", 1, **other), at=1000)["a"]["value"] == expected
    )


def test_the_cut_leaves_least_variance_but_first_keeps_seeds_together():
    random = np.random.default_rng(0)
    for _ in range(12):
        values = np.sort(random.choice(90, 6, replace=False) + 10)[::-1]
        costs = [sum(len(x) * x.var() for x in np.split(values, [k])) for k in range(1, 6)]
        better = re.search(r"earns? (\d+)", lead(*map(run, "abcdef", values)))
        assert int(better[1]) == values[np.argmin(costs)]  # the least of the better returns
    assert "2 runs of a earn 20.0 to 90.0" in lead(run("a-1", 90), run("a-2", 20), run("b", 10))


@pytest.mark.parametrize("gap", [0.98, 1.02])
def test_a_cut_must_exceed_the_returns_error_and_a_tenth_of_what_was_logged(gap):
    """The error of a difference is the root of the sum of the two squared reaches."""
    uncertain = run("a", 5 * gap, reach=3), run("b", 0, reach=4)
    logged = run("a", 5 * gap, log={0: -20, 1000: 30, 1001: 900}), run("b", 0)
    for runs in (uncertain, logged):
        assert ("no run earns clearly more" in lead(*runs)) == (gap < 1)


@pytest.mark.parametrize(
    ("better", "worse", "options", "apart"),
    [
        ((1, 2), (2.6, 2.9), {}, True),
        ((1, 2), (2.6, 3.1), {}, False),  # the gap is under a fifth of the largest
        ((2.6, 2.9), (1, 2), {"reach": 0.29}, True),
        ((2.6, 2.9), (1, 2), {"reach": 0.31}, False),
        ((0, 0), (0.051, 0.06), {}, True),
        ((0, 0), (0.049, 0.06), {}, False),  # or of a quarter
        ((1, 2), (2.6, None), {}, False),
    ],
)
def test_a_measure_parts_the_runs_if_its_gap_is_clear_and_large(better, worse, options, apart):
    runs = [
        run(name, earned, decoder_error=error, **options)
        for name, earned, error in zip("abcd", (90, 90, 1, 1), better + worse, strict=True)
    ]
    assert ("On the same experience" in lead(*runs)) == apart


def test_runs_that_name_no_task_are_compared_too():
    (found,) = compare([run(name, 1) | {"provenance": {}} for name in "ab"])
    assert (found.task, len(found.groups)) == (None, 2)
