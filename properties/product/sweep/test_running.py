"""What a sweep repeats, keeps and refuses. numerics/ has the tests that kill real processes."""

import json
import subprocess
import sys

import pytest
from filelock import FileLock

from worldlemma import InputError, agents
from worldlemma.gate import GateError
from worldlemma.sweep import job_states, kinds, load_sweep, local, run_sweep, running, worker

GRID = '[[train]]\ntask = "Pendulum-P"\nmethod = ["csr-adm", "raw"]\nseed = [0, 1]\n'
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def sweep(command, toml, tmp_path):
    """Run `worldlemma sweep` on GRID, into tmp_path / "out"."""
    path = toml(GRID)
    return lambda *options: command("sweep", path, "--out", tmp_path / "out", *options)


def results(tmp_path):
    return json.loads((tmp_path / "out" / "results.json").read_text())


def test_a_dry_run_lists_the_jobs_and_writes_nothing(sweep, scripted, tmp_path):
    lines = sweep("--dry-run").out.splitlines()
    assert lines[1].split() == ["new", "train/Pendulum-P_csr-adm_noise=0.1_seed=0"]
    assert lines[-1].endswith("5 new")
    assert not scripted.started
    assert not (tmp_path / "out").exists()


def test_one_failure_loses_nothing_and_is_all_that_is_tried_again(sweep, scripted, tmp_path):
    scripted.broken.add(("raw", 0))
    ran = sweep()
    assert ran.status == 1
    assert "1 of 5 jobs did not finish" in ran.err
    assert "| 1 of 2 |" in ran.out
    assert results(tmp_path)["unfinished"] == [
        {"name": "train/Pendulum-P_raw_noise=0.1_seed=0", "reason": "RuntimeError('<diverged>')"}
    ]
    assert sweep("--dry-run").out.endswith("4 finished, 1 failed\n")

    scripted.broken.clear()
    scripted.started.clear()
    assert sweep().status == sweep().status == 0
    assert scripted.started == ["train/Pendulum-P_raw_noise=0.1_seed=0"]


def test_more_seeds_or_steps_add_only_their_own_work(sweep, scripted):
    sweep()
    scripted.started.clear()
    assert sweep("--set", "seed=[0,1,2]").status == 0
    assert [name[-6:] for name in scripted.started] == ["seed=2"] * 2
    assert sweep("--set", "steps=20k", "--dry-run").out.endswith("1 finished, 4 started\n")


def test_results_of_other_jobs_are_replaced_only_on_request(sweep, scripted, tmp_path):
    sweep()
    refused = sweep("--set", "method=raw")
    assert (refused.status, len(results(tmp_path)["finished"])) == (2, 5)
    assert "--overwrite" in refused.err
    assert sweep("--set", "method=raw", "--overwrite").status == 0
    assert sweep().status == 0
    assert len(scripted.started) == len(results(tmp_path)["finished"]) == 5


def test_a_default_that_has_changed_is_not_mixed_in(sweep, scripted, monkeypatch):
    sweep()
    monkeypatch.setitem(agents.PRESETS, "small", {"warmup": 777})
    refused = sweep()
    assert refused.status == 2
    assert "(not 777)" in refused.err


def test_a_failed_gate_starts_nothing(sweep, scripted, monkeypatch):
    def refuse(device, override):
        raise GateError("The properties failed.")

    monkeypatch.setattr(running, "require_properties", refuse)
    assert (sweep().status, scripted.started) == (2, [])


def test_an_override_stays_on_record_after_a_job_resumes_with_a_pass(sweep, scripted, tmp_path):
    scripted.broken.update((method, seed) for method in ("csr-adm", "raw") for seed in (0, 1))
    sweep("--skip-properties")
    scripted.broken.clear()
    assert "The gate was overridden" in sweep().out
    record = tmp_path / "out/jobs/train/Pendulum-P_raw_noise=0.1_seed=0.json"
    statuses = [gate["status"] for gate in json.loads(record.read_text())["gates"]]
    assert statuses == ["overridden", "passed"]


def test_a_running_sweep_keeps_others_out_but_can_be_reported_on(sweep, scripted, tmp_path):
    sweep("--set", "seed=0")
    with FileLock(tmp_path / "out" / "jobs" / ".lock"):
        assert "A sweep is running" in sweep().err
        assert sweep("--report-only").status == 0
    assert (len(scripted.started), len(results(tmp_path)["unfinished"])) == (3, 2)


def test_a_folder_of_other_files_is_left_alone(sweep, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("mine")
    assert "holds something else" in sweep().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["report.html"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--no-wait"], "Add --slurm"),
        (["--slurm"], "Slurm's commands are not here"),
        (["--set", "steps"], "key=value"),
        (["--device", "tpu"], "Unknown device"),
        (["--report-only"], "No sweep has started"),
    ],
)
def test_wrong_options_get_one_message(sweep, monkeypatch, options, message):
    monkeypatch.setenv("PATH", "")
    ran = sweep(*options)
    assert ran.status == 2
    assert message in ran.err


def test_a_process_that_is_killed_takes_no_other_with_it(scripted, toml, tmp_path, monkeypatch):
    def call(command, **streams):
        if command[-1].endswith("raw_noise=0.1_seed=0"):
            suicide = [sys.executable, "-Sc", "import os; os.kill(os.getpid(), 9)"]
            return subprocess.run(suicide, check=False, **streams).returncode
        return int(not worker.perform(tmp_path / "out", command[-1]))

    monkeypatch.setattr(running, "run_locally", local.run_locally)
    monkeypatch.setattr(local.subprocess, "call", call)
    found = run_sweep(load_sweep(toml(GRID)), tmp_path / "out", workers=2)
    assert len(found["finished"]) == 4
    assert [job["reason"] for job in found["unfinished"]] == ["Its process was killed by signal 9."]


def test_an_audit_is_redone_only_when_its_run_changes(in_process, toml, tmp_path, monkeypatch):
    summary = {"checkpoints": 1, "findings": [], "verdict": "Healthy."}
    monkeypatch.setitem(vars(kinds.KINDS["audit"]), "perform", lambda *arguments: summary)
    for name in "ab":
        (tmp_path / "runs" / name / "checkpoints").mkdir(parents=True)
    path = toml('[[audit]]\nrun = "runs/*"')
    found = run_sweep(load_sweep(path), tmp_path / "out")
    assert [audit["label"] for audit in found["audits"]] == ["a", "b"]
    (tmp_path / "runs/b/checkpoints/new").touch()
    assert list(job_states(load_sweep(path), tmp_path / "out").values()) == ["finished", "started"]


def test_a_damaged_record_is_named(sweep, scripted, tmp_path, toml):
    sweep()
    (tmp_path / "out/jobs/floors/Pendulum.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match=r"Pendulum\.json is damaged"):
        job_states(load_sweep(toml(GRID)), tmp_path / "out")


@pytest.mark.filterwarnings("ignore:The bisimulation codes")  # two updates teach them nothing
def test_real_jobs_report_what_they_measured(in_process, toml, tmp_path):
    text = (
        '[[train]]\ntask = "LinearGaussian"\nmethod = "raw"\npreset = "debug"\nsteps = 260\n'
        '[[denoise]]\ntask = "LinearGaussian"\nnoise = 0.5\nsteps = 1000\ntest_steps = 1000\n'
        "updates = 2"
    )
    found = run_sweep(load_sweep(toml(text)), tmp_path / "out", device="cpu")
    assert not found["unfinished"]
    trained = agents.read_result(tmp_path / "out" / found["finished"][1])
    (panel,) = found["training"]
    assert panel["series"][0]["final"]["value"] == pytest.approx(trained.returns[-1])
    assert panel["floors"]["constant"]["value"] > panel["floors"]["random"]["value"]

    errors = {name: each["value"] for name, each in found["denoising"][0]["errors"].items()}
    assert errors["raw"] == pytest.approx(0.25, rel=0.13)  # four standard errors of 2,000 squares
    assert max(errors["shrinkage"], errors["filter"]) < errors["raw"]
