"""Sweeps that are really killed, on this machine and on the Slurm of `.ci/start-slurm`."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
from filelock import FileLock

from worldlemma import InputError
from worldlemma.sweep import job_states, load_sweep, run_sweep, submit_sweep

TRAINING = """
[[train]]
task = "LinearGaussian"
method = "raw"
preset = "debug"
steps = 1800
"""
OPTIONS = {"skip_properties": True, "device": "cpu", "workers": 1}
needs_slurm = pytest.mark.skipif(
    not os.environ.get("SLURM_CONF"), reason="SLURM_CONF is unset: see .ci/start-slurm"
)


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def saved_checkpoint(out):
    """The first checkpoint, once a second shows that the run has saved its state past it."""
    checkpoints = sorted(out.glob("train/*/checkpoints/step_*"))
    return checkpoints[0] if len(checkpoints) > 1 else None


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture
def source(tmp_path):
    (tmp_path / "sweep.toml").write_text(TRAINING)
    return tmp_path / "sweep.toml"


def test_a_killed_sweep_stops_its_jobs_and_then_resumes_them(source, tmp_path):
    out, sweep = tmp_path / "a sweep é", load_sweep(source)
    command = [sys.executable, "-m", "worldlemma", "sweep", source, "--out", out]
    with subprocess.Popen([*command, "--skip-properties", "--workers=1", "--device=cpu"]) as first:
        try:
            checkpoint = wait_until(lambda: saved_checkpoint(out))
        finally:
            first.kill()
    with FileLock(checkpoint.parents[1] / ".lock", timeout=60):  # free once the job has gone
        assert list(job_states(sweep, out).values()) == ["finished", "started"]

    kept = [checkpoint, out / "jobs/floors/LinearGaussian.json"]
    written = [path.stat().st_mtime_ns for path in kept]
    results = run_sweep(sweep, out, **OPTIONS)
    assert [path.stat().st_mtime_ns for path in kept] == written
    assert results["training"][0]["series"][0]["steps"] == list(range(300, 1801, 150))
    assert {gate["status"] for gate in results["gates"]} == {"overridden"}


@needs_slurm
def test_slurm_runs_each_job_once_and_resumes_one_that_it_stops(source, tmp_path):
    (tmp_path / "no run").mkdir()
    source.write_text(TRAINING + '[[audit]]\nrun = "no run"\nseed = [0, 1]')
    out, sweep = tmp_path / "Jo's 5%j sweep é", load_sweep(source)
    floors, training, failing, cancelled = (job.name for job in sweep.jobs)

    ids = submit_sweep(sweep, out, **OPTIONS)
    slurm("scancel", ids[cancelled])
    again = submit_sweep(load_sweep(source, ["seed=0"]), out, **OPTIONS)
    assert again.items() <= ids.items()
    with pytest.raises(InputError, match="Slurm still holds"):
        run_sweep(sweep, out, **OPTIONS)

    checkpoint = wait_until(lambda: saved_checkpoint(out))
    written = checkpoint.stat().st_mtime_ns
    slurm("scancel", "--signal=USR2", ids[training])  # what the time limit sends
    results = run_sweep(load_sweep(source, ["seed=0"]), out, slurm={}, **OPTIONS)

    assert results["finished"] == [floors, training]
    assert [job["name"] for job in results["unfinished"]] == [failing]
    assert "no run" in results["unfinished"][0]["reason"]
    assert (out / "jobs" / f"{training}.log").read_text().count("Slurm job") == 2
    assert checkpoint.stat().st_mtime_ns == written
    assert job_states(sweep, out)[cancelled] == "new"
    assert {path.name for path in tmp_path.iterdir()} == {"no run", "sweep.toml", out.name}
    assert (out / "slurm" / f"{ids[training]}_0_log.out").exists()


@pytest.fixture
def held(source, tmp_path, command):
    """Submit held jobs by the command. Gives what Slurm knows of each array, by its id."""
    arrays = {}

    def submit(*arguments):
        flags = ["--slurm", "--no-wait", "--skip-properties", "--slurm-option", "hold"]
        done = command("sweep", source, "--out", tmp_path / "out", *flags, *arguments)
        assert done.status == 0, done.err
        ids = json.loads((tmp_path / "out/slurm/submitted.json").read_text())["ids"].values()
        for array in dict.fromkeys(job.partition("_")[0] for job in ids):
            arrays[array] = slurm("scontrol", "show", "job", array)
        return arrays

    yield submit
    for array in arrays:
        slurm("scancel", array)


@needs_slurm
@pytest.mark.parametrize(
    ("table", "options", "shown"),
    [
        ("exclusive = false", ["requeue=true"], ["Requeue=1", "OverSubscribe=OK"]),
        ("requeue = false", ["exclusive=True"], ["Requeue=0", "OverSubscribe=NO"]),
        (
            'mail-type = ["END", "FAIL"]\nkill-on-invalid-dep = true\ncontiguous = true',
            ["contiguous=false", "comment=[a|b]"],
            ["MailType=END,FAIL", "KillOInInvalidDependent=Yes", "Contiguous=0", "Comment=[a|b]"],
        ),
    ],
)
def test_switches_and_lists_mean_to_slurm_what_they_say(source, held, table, options, shown):
    source.write_text(f"{TRAINING}[slurm]\n{table}")
    (job,) = held(*(f"--slurm-option={option}" for option in options)).values()
    assert set(shown) <= set(job.split())


@needs_slurm
def test_workers_hold_across_arrays_and_submissions(held, monkeypatch):
    monkeypatch.setattr("worldlemma.sweep.slurm._LARGEST_ARRAY", 3)
    held("--workers=2", "--set", "seed=[0,1,2,3,4]")
    arrays = held("--workers=2", "--set", "seed=[0,1,2,3,4,5,6]")
    assert len(arrays) == 3
    for index, job in enumerate(arrays.values()):
        assert "ArrayTaskThrottle=2" in job.split()
        assert set(re.findall(r"afterany:(\d+)", job)) == set(list(arrays)[:index])


@needs_slurm
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "missing"}, "(?i)refused.*invalid partition"),
        ({"time": "1:00:00"}, "whole minutes"),
        ({"array": "0-3"}, "sets Slurm's array itself"),
    ],
)
def test_options_that_cannot_work_are_explained(source, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        submit_sweep(load_sweep(source), tmp_path / "out", slurm=options, **OPTIONS)
