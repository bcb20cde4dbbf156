"""Returns from logs that were torn, resumed or counted in other units."""

import pytest
import yaml

from properties.product.runs import official_oracles, writers
from worldlemma import audit_run, open_run
from worldlemma._core import json_lines
from worldlemma.runs.logs import Log, event_rows, jsonl_rows

CLEAN = b'{"step": 10, "r": 1.5}\n{"step": 10, "r": 2}\n{"step": 15}\n{"step": 20, "r": -1.0}\n'


def read(path, notes=None, **options):
    notes = [] if notes is None else notes
    return Log("log", jsonl_rows(path, notes), notes, returns=("r",), losses="loss", **options)


def entries(returns):
    return list(zip(returns.steps.tolist(), returns.values.tolist(), strict=True))


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN, None),
        (b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n\r\n"), None),
        (CLEAN.replace(b"\n", b"\r"), None),
        (CLEAN + b'{"step": "30", "r": 1}', "unreadable"),
        (CLEAN + b'{"step": 30, "r": 1', "torn"),
        (CLEAN.replace(b'{"step": 15}\n', b'{"step": 15, "lo'), "torn"),
        (CLEAN + b"\x00\xff\n" + b"[" * 10_000, "torn"),
        (CLEAN + b'{"step": 30, "r": NaN}\n{"step": 40, "r": "high"}', "not finite"),
        (CLEAN.replace(b'{"step": 15}', b'{"step": 99, "r": 7}\n{"step": 15}'), "resume"),
    ],
    ids=[
        "clean",
        "bom-crlf",
        "cr",
        "no-step",
        "torn-end",
        "torn-resumed",
        "junk",
        "nan",
        "steps-back",
    ],
)
def test_an_untidy_log_gives_the_clean_ones_returns(tmp_path, content, note):
    (tmp_path / "log").write_bytes(content)
    notes = []
    returns = read(tmp_path / "log", notes).returns("r")
    assert entries(returns) == [(10, 1.5), (10, 2.0), (20, -1.0)]
    assert [note in text for text in notes] == ([True] if note else [])


def test_logged_frames_are_divided_by_the_action_repeat(tmp_path):
    writers.write_current(tmp_path)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    config |= {"task": "atari_pong", "env": {"atari": {"repeat": 4}, "dmc": {"repeat": 2}}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "scores.jsonl").unlink()
    rows = [{"step": 4 * step, "episode/score": value} for step, value in writers.RETURNS]
    writers.write_rows(tmp_path / "metrics.jsonl", rows)
    run = open_run(tmp_path)
    assert (entries(run.returns), run.checkpoints[0].step) == (writers.RETURNS, writers.STEP)
    assert "action repeat of 4" in run.returns.source


def test_an_audit_states_the_window_unit_and_count_of_each_return(tmp_path):
    writers.write_current(tmp_path)
    writers.save_folder(tmp_path, 2000, writers.weights_of(official_oracles.Current))
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"env": {"game": {"repeat": 4}}}))
    episodes = [(500, 50), (650, 1), (650, 2), (800, 6), (900, 50)]
    rows = "".join(f'{{"step": {4 * step}, "episode/score": {r}}}\n' for step, r in episodes)
    (tmp_path / "scores.jsonl").write_text(rows + '{"step": 8000, "episode/score": 1')

    audit = audit_run(tmp_path, return_window=100, device="cpu")
    scored, empty = audit["checkpoints"]
    assert (scored["step"], scored["return"], scored["episodes"]) == (writers.STEP, 3, 3)
    assert (empty["return"], empty["episodes"]) == (None, 0)
    assert "within 100 steps" in empty["unmeasured"]["return"]
    assert audit["provenance"]["returns"]["window"] == 100
    assert "steps count the agent's actions" in audit["provenance"]["returns"]["source"]
    assert any("torn" in note for note in audit["notes"])


@pytest.mark.parametrize("trainer", writers.WRITERS)
def test_every_trainers_returns_say_what_a_step_is(tmp_path, trainer):
    writers.WRITERS[trainer](tmp_path)
    unit = "frames" if trainer == "dreamerv3-torch" else "the agent's actions"
    assert f"steps count {unit}" in open_run(tmp_path).returns.source


def test_no_logged_return_is_missing_rather_than_zero(tmp_path, monkeypatch):
    writers.write_current(tmp_path)
    monkeypatch.setattr(json_lines, "LONGEST_LINE", 20)
    run = open_run(tmp_path)
    assert run.returns is None
    assert any("bytes in a line" in note for note in run.notes)
    (tmp_path / "scores.jsonl").write_text("")
    assert open_run(tmp_path).returns is None


def test_events_continue_across_files_and_stop_at_a_torn_record(tmp_path):
    first, second, notes = tmp_path / "events.1", tmp_path / "events.2", []
    writers.write_events(first, [("r", 10, 1), ("r/other", 15, 9), ("r", 30, 9)])
    writers.write_events(second, [("r", 20, 2), ("r", 25, 3), ("r", 50, 9)])
    second.write_bytes(second.read_bytes()[:-3])
    rows = (row for path in (first, second) for row in event_rows(path, ("r",), notes))
    returns = Log("events", rows, notes, returns=("r",), losses="loss").returns("r")
    assert entries(returns) == [(10, 1), (20, 2), (25, 3)]
    assert len(notes) == 2


def configure(folder, **settings):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump(config | settings))


def test_the_evaluation_episodes_of_train_eval_are_told_from_the_training_episodes(tmp_path):
    writers.write_current(tmp_path)
    configure(tmp_path, script="train_eval")
    assert "training or evaluation" in open_run(tmp_path).returns.source  # scores.jsonl alone
    evaluation = {"step": 400, "episode/score": 9, "epstats/reward_rate": 0.1}
    writers.write_rows(tmp_path / "metrics.jsonl", [evaluation])
    assert "episode/score: each entry is one evaluation" in open_run(tmp_path).returns.source
    on_a_log = {"step": 600, "episode/score": 2, "epstats/reward_rate": 0.1, "fps/policy": 9}
    rows = [{"step": 100, "episode/score": 1}, evaluation, on_a_log]
    writers.write_rows(tmp_path / "metrics.jsonl", rows)
    returns = open_run(tmp_path).returns
    assert entries(returns) == [(100, 1), (600, 2)]
    assert "one training episode" in returns.source


@pytest.mark.parametrize(("envs", "entry"), [(0, "one training episode"), (4, "or evaluation")])
def test_the_parallel_script_mixes_them_for_good(tmp_path, envs, entry):
    writers.write_current(tmp_path)
    configure(tmp_path, script="parallel", run={"eval_envs": envs})
    assert entry in open_run(tmp_path).returns.source


def test_a_late_row_with_an_early_step_discards_no_return(tmp_path):
    writers.write_torch(tmp_path)
    rows = [*writers.torch_log(writers.STEP), {"step": 0, "test_return": 3}]
    writers.write_rows(tmp_path / "metrics.jsonl", rows)
    run = open_run(tmp_path)
    assert (entries(run.returns), run.checkpoints[0].step) == (writers.RETURNS, writers.STEP)


def test_trainings_that_logged_at_once_give_no_returns(tmp_path):
    writers.write_current(tmp_path)
    steps = [step + ahead for step in range(10, 400, 10) for ahead in (400, 0)]
    writers.write_rows(tmp_path / "scores.jsonl", [{"step": s, "episode/score": 1} for s in steps])
    run = open_run(tmp_path)
    assert (run.returns, "Several trainings" in " ".join(run.notes)) == (None, True)
