"""Several runs: the experience that they share, their groups, and what sets them apart."""

import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

import worldlemma as wl
from properties.product.audit import drift
from worldlemma._core.wording import number
from worldlemma.audit.comparison import compare
from worldlemma.audit.report import terminal_summary
from worldlemma.protocols import Interface, Returns, Traits
from worldlemma.tables import read_returns

SMALL = {"frame_count": 256, "device": "cpu"}


def run_in(folder, agent, arrays, earned=None, task="drift"):
    folder.mkdir(exist_ok=True)
    returns = earned and Returns(np.array([990, 1000]), np.array([earned, earned + 0.1]), "a log")
    return drift.run_of(folder, agent, arrays=arrays, returns=returns, task=task)


@pytest.fixture
def pair(tmp_path):
    """The failed agent predicts no reward at all, which is nearly right on the little it sees."""
    narrow = drift.experience(3000, seed=1)
    narrow["observation"][:, 0] /= 30
    narrow["reward"] /= 900
    healthy = drift.agent(predict_reward=lambda s: -0.9 * s[:, 0] ** 2)
    failed = drift.agent(predict_reward=lambda s: 0 * s[:, 0])
    for made in (healthy, failed):  # the paper's reward error is read from the trace
        made.trace = with_reward(made)
    return [
        run_in(tmp_path / "healthy", healthy, drift.experience(3000), 9),
        run_in(tmp_path / "failed", failed, narrow, 1),
    ]


def with_reward(made):
    plain = made.trace

    def trace(*given):
        found = plain(*given)
        reward = made.predict_reward(found.state.flatten(0, 1)).view(found.state.shape[:2])
        return dataclasses.replace(found, reward=reward)

    return trace


def last(result, name):
    return [run["checkpoints"][-1][name] for run in result["runs"]]


def test_sharing_puts_a_ranking_right_and_changes_no_finding(pair, tmp_path):
    apart = wl.compare_runs(pair, share=False, **SMALL)
    healthy, failed = last(apart, "reward_mae")
    assert failed < healthy
    assert apart["comparisons"][0]["measures"] == []

    shared = wl.compare_runs(pair, tmp_path / "out", **SMALL)
    healthy, failed = last(shared, "reward_mae")
    assert failed / healthy == pytest.approx(10, rel=1e-3)  # errors of r and of r / 10
    assert [run["findings"] for run in shared["runs"]] == [run["findings"] for run in apart["runs"]]
    assert [own["reward_r2"] for own in last(shared, "own")] == last(apart, "reward_r2")
    lead = " ".join(shared["comparisons"][0]["lead"])
    assert lead.startswith("At step 1k, healthy earns 9.05, and failed 1.05. The fault that")
    assert "Reward R² is {} against {}".format(*map(number, last(shared, "reward_r2"))) in lead
    assert lead[:40] in (tmp_path / "out" / "report.html").read_text()
    assert "width" not in terminal_summary(shared["runs"])


def test_what_is_shared_is_kept_and_can_be_given_to_another_audit(pair, tmp_path, no_page):
    first = wl.compare_runs(pair, out := tmp_path / "out", **SMALL)
    for run in pair:
        run.checkpoints[0].path.unlink()
        (run.path / "later").write_text("weights")
    later = [
        dataclasses.replace(
            run, checkpoints=(dataclasses.replace(c, step=1010, path=run.path / "later"),)
        )
        for run in pair
        for c in run.checkpoints
    ]
    again = wl.compare_runs(later[::-1], out, **SMALL)["runs"][1]
    gone, new = again["checkpoints"]
    assert gone["source"]["gone"]
    assert gone["reward_r2"] == new["reward_r2"] == last(first, "reward_r2")[0]
    assert gone["own"]["reward_r2"] == last(first, "own")[0]["reward_r2"]
    (file,) = out.glob("shared-frames-*.npz")
    alone = wl.audit_run(later[0], frames=file, **SMALL)
    assert alone["checkpoints"][0]["reward_r2"] == new["reward_r2"]


def test_a_faulty_replay_is_not_shared_and_other_tasks_are_kept_apart(tmp_path):
    shifted, far = drift.experience(3000, seed=1), drift.experience(3000, seed=2)
    shifted["prev_action"] = np.roll(shifted["prev_action"], 2, 0)
    far["observation"][:, 0] += 50
    runs = [
        run_in(tmp_path / name, drift.agent(), arrays, task=None)
        for name, arrays in (("a", drift.experience(3000)), ("b", shifted), ("c", far))
    ]
    a, b, c = wl.compare_runs(runs, **SMALL)["runs"]
    assert (a["findings"], b["findings"][0]["kind"]) == ([], "shifted_actions")
    assert a["checkpoints"][0]["open_loop_error"] == a["checkpoints"][0]["own"]["open_loop_error"]
    assert any("The experience of b has a fault" in note for note in a["notes"])
    assert (a["provenance"]["compared_with"], c["provenance"]["compared_with"]) == (
        ["a", "b"],
        ["c"],
    )

    wide = drift.experience(300) | {"observation": np.zeros((300, 5), np.float32)}
    with pytest.raises(wl.InputError, match=r"cannot share.*\(2,\).*\(5,\)"):
        wl.compare_runs([runs[0], run_in(tmp_path / "d", None, wide)], share=True, **SMALL)


def document(name, returns, seed=None, fault=None, **configuration):
    """`returns` by step. Its decoder's error falls with its return."""
    rows = [
        {"step": step, "return": x, "decoder_error": 1 / x, "intervals": {"return": [x - 1, x + 1]}}
        for step, x in returns.items()
    ]
    curve = {"steps": list(returns), "values": list(returns.values())}
    return {
        "name": name,
        "checkpoints": rows,
        "findings": [{"step": s, "part": "actor", "kind": fault} for s in returns if fault],
        "configuration": configuration,
        "seed": seed,
        "exhibits": {"returns": curve},
        "provenance": {"task": "task", "frames": {"sha256": "same"}},
    }


def test_seeds_are_grouped_and_compared_where_all_have_been():
    slow = [document(f"slow-{n}", {100: 9 + n, 200: 99}, n, rate=1e-4, size=8) for n in range(3)]
    fast = [
        document(f"fast/seed_{n}", {100: 1 + n / 9}, n, "stuck", rate=0.1, size=8) for n in (0, 1)
    ]
    (found,) = compare([*fast, *slow])
    best, worst = found.groups
    assert (found.step, best.label, worst.label) == (100, "slow", "fast")
    assert (best.settings, worst.settings) == ({"rate": 1e-4}, {"rate": 0.1})
    interval = stats.t.interval(0.95, 2, 10, 1 / np.sqrt(3))
    assert best.figures["return"]["interval"] == pytest.approx(interval)
    assert (worst.figures["return"]["interval"], worst.findings) == (None, {"actor: stuck": 2})
    assert found.lead[:4] == [
        "At step 100, 3 runs of slow earn 9.00 to 11.0, and 2 runs of fast 1.00 to 1.11.",
        "The fault that the better lack: “actor: stuck” in 2 runs of fast.",
        "The settings differ: `rate` is 0.0001 in the better and 0.1 in the worse.",
        "On the same experience: Reconstruction error is 0.0909 to 0.111 against 0.900 to 1.00.",
    ]


def test_an_interval_stays_within_what_its_measure_can_be():
    (found,) = compare([document(f"a-{n}", {1: x}, n) for n, x in enumerate((1, 50, 100))])
    figures = found.groups[0].figures
    assert figures["return"]["interval"][0] < 0 == figures["decoder_error"]["interval"][0]


@pytest.mark.parametrize(
    ("seeds", "groups"),
    [
        ({"calm-sea": 1, "red-dog": 2}, [["calm-sea", "red-dog"]]),
        ({"old-code": 1, "new-code": 1}, [["old-code"], ["new-code"]]),
        ({"a-0": 0, "a-1": 1, "b-2": 2}, [["a-0", "a-1"], ["b-2"]]),
        ({"1/up": None, "2/up": None, "1/down": None}, [["1/up", "2/up"], ["1/down"]]),
        ({"first": None, "second": None}, [["first"], ["second"]]),
        ({"lr_1e-3": None, "lr_1e-4": None}, [["lr_1e-3"], ["lr_1e-4"]]),
        ({"s4_seed1": None, "s5_seed1": None}, [["s4_seed1"], ["s5_seed1"]]),
        ({"16/seed_0": None, "32/seed_0": None}, [["16/seed_0"], ["32/seed_0"]]),
        ({"depth-2": 0, "depth-4": 0}, [["depth-2"], ["depth-4"]]),
        ({"run-1": 0, "run-2": 0}, [["run-1", "run-2"]]),
        ({"a0": 0, "a1": 1, "b0": 0, "b1": 1}, [["a0", "a1"], ["b0", "b1"]]),
        (
            {"a__1__1700000000": 1, "a__2__1700000051": 2, "b__1__1700000099": 1},
            [["a__1__1700000000", "a__2__1700000051"], ["b__1__1700000099"]],
        ),
        (
            {"v3_0/version_0": 0, "v3_3/version_0": 3, "v3_4/version_1": 4},
            [["v3_0/version_0", "v3_3/version_0", "v3_4/version_1"]],
        ),
        (
            {"2025-01-31_23-59-01_aSeed1": None, "2025-02-01_00-10-07_aSeed2": None},
            [["2025-01-31_23-59-01_aSeed1", "2025-02-01_00-10-07_aSeed2"]],
        ),
    ],
)
def test_equal_settings_make_seeds_unless_names_or_seeds_deny_it(seeds, groups):
    (found,) = compare([document(name, {1: 5}, seed) for name, seed in seeds.items()])
    assert [group.runs for group in found.groups] == groups


def test_a_run_that_is_named_as_a_group_takes_nobodys_place():
    runs = [document(name, {1: 5}, rate=1) for name in ("base-1", "base-2")]
    (found,) = compare([*runs, document("base", {1: 50}, rate=2)])
    assert [group.runs for group in found.groups] == [["base"], ["base-1", "base-2"]]


def test_runs_that_count_differently_meet_in_frames_and_share_nothing(tmp_path):
    def run(name, task, repeat, curve, **fields):
        made = drift.agent(
            traits=Traits(interface=Interface(observation=(2,), action_repeat=repeat))
        )
        (tmp_path / name).mkdir()
        returns = Returns(np.array([1000, 2000]), np.array(curve), "a log")
        arrays = drift.experience(400, seed=repeat)
        built = drift.run_of(tmp_path / name, made, made, arrays=arrays, returns=returns, task=task)
        return dataclasses.replace(built, **fields)

    actions = run("a", "walker-walk", 2, [10.0, 90])
    frames = run("b", "dmc_walker_walk", 4, [1.0, 50], trainer="other", counts_frames=True)
    result = wl.compare_runs([actions, frames], frame_count=32, device="cpu")
    (found,) = result["comparisons"]
    assert found["lead"][0] == "At step 2k, b earns 50.0, and a 10.0."
    assert "`trainer` is other in the better and drift in the worse" in " ".join(found["lead"])
    assert (found["shared"], "is 2 in a." in found["notes"][0]) == (False, True)
    assert "a has the action repeat 2; b has the action repeat 4" in str(result["runs"][0]["notes"])
    assert [row["step"] for row in result["runs"][0]["checkpoints"]] == [1000, 2000]


def test_columns_in_another_order_are_not_shared(tmp_path):
    keys = (("x", 1), ("alive", 1))
    runs = [
        run_in(
            tmp_path / name,
            drift.agent(traits=Traits(input_keys=order, interface=Interface(observation=(2,)))),
            drift.experience(300, seed=len(name)),
        )
        for name, order in (("a", keys), ("bb", keys[::-1]))
    ]
    result = wl.compare_runs(runs, frame_count=32, device="cpu")
    assert not result["comparisons"][0]["shared"]
    assert "a observes x and alive; bb observes alive and x" in str(result["runs"][0]["notes"])


def test_noise_is_no_lead_and_a_run_that_died_young_holds_nobody_back():
    runs = [document("a", {10: 1, 100: 9}), document("b", {10: 1, 100: 8}), document("c", {10: 1})]
    (found,) = compare(runs)
    assert found.lead == ["At step 100, no run earns clearly more than another: 8.00 to 9.00."]
    assert "c (10)" in found.notes[0]
    assert "return" not in found.groups[-1].figures
    assert compare(runs, at=10)[0].notes == []


def test_a_longer_run_is_compared_by_its_log_and_not_by_its_later_checkpoint():
    long = document("long", {50: 1, 200: 31})
    del long["checkpoints"][0]
    (found,) = compare([long, document("short", {100: 20})])
    assert found.lead[0] == "At step 100, short earns 20.0, and long 11.0."
    assert not any("same experience" in sentence for sentence in found.lead)


TABLES = {
    "rows": "run,step,return\nb,10,5\na,10,1\na,20,2\nb,20,6\n",
    "paths": "run,step,return\n./b/,10,5\n./a/,10,1\n./a/,20,2\n./b/,20,6\n",
    "columns": "step,A,b\n10,1,5\n20,2,6\n",
    "an export": "Step,a - step,a - return,a - return__MIN,b - step,b - return\n"
    "0,10,1,0,,\n1,,,,10,5\n2,20,2,0,20,6\n",
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_one_table_gives_the_returns_of_several_runs(tmp_path, text):
    (table := tmp_path / "returns.csv").write_text(text)
    a, b = (read_returns(table, run=tmp_path / name) for name in "ab")
    assert (a.steps.tolist(), a.values.tolist(), b.values.tolist()) == ([10, 20], [1, 2], [5, 6])
    with pytest.raises(wl.InputError, match="does not name the run c"):
        read_returns(table, run=tmp_path / "c")


@pytest.mark.parametrize("folders", [("a/0", "a/1"), ("up/a", "down/a")])
@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_two_runs_are_never_given_the_same_returns(tmp_path, text, folders):
    (table := tmp_path / "returns.csv").write_text(text)
    runs = [tmp_path / folder for folder in folders]
    assert read_returns(table, run=runs[0], others=runs[:1]).values.tolist() == [1, 2]
    with pytest.raises(wl.InputError, match="could be"):
        read_returns(table, run=runs[0], others=runs)


def test_the_command_takes_a_table_for_each_run(command, tmp_path, monkeypatch, no_page):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def load(path):\n    return lambda x: x\n")
    np.save("frames.npy", np.random.default_rng(0).normal(size=(32, 3)))
    for name, earned in (("a", 1), ("b", 7)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "step_10.pt").touch()
        (tmp_path / f"{name}.csv").write_text(f"step,return\n10,{earned}\n")
    given = ("audit", "a", "b", "--model", "mine.py:load", "--frames", "frames.npy", "--out", "out")
    assert "b earns 7.00, and a 1.00" in command(*given, "--returns=a.csv", "--returns=b.csv").out
    stored = json.loads((tmp_path / "out" / "audit.json").read_text())
    assert [group["label"] for group in stored["comparisons"][0]["groups"]] == ["b", "a"]
    assert "once for each run" in command(*given, *["--returns=a.csv"] * 3).err
    assert "the runs end by step 10" in command(*given, "--at", "5k").err


def test_runs_without_a_decoder_are_compared_on_the_errors_that_were_read_out():
    def document(name, read):
        row = {"step": 1, "return": 1.0, "open_loop_error": 1.1, "readout_open_loop_error": read}
        return {"name": name, "checkpoints": [row], "provenance": {"frames": {"sha256": "same"}}}

    assert compare([document("a", 0.2), document("b", 0.9)])[0].measures == [
        "readout_open_loop_error"
    ]
    assert compare([document("a", None), document("b", None)])[0].measures == ["open_loop_error"]
