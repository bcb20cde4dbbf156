"""`worldlemma train`, as a user meets it."""

import json
import subprocess
import sys
import time

import pytest

from properties.product.agents.toy_tasks import task_id
from worldlemma import agents
from worldlemma.dreamer.config import PRESETS as DREAMER_PRESETS


def test_options_reach_the_run_and_the_result_is_printed(tmp_path, command):
    options = ["--method", "dmbp", "--preset", "debug", "--steps", "0.3k", "--seed", 3]
    options += ["--noise", 0.2, "--set", "sac.hidden=8,4", "--set", "reward_noise=0"]
    done = command("train", "pendulum-v", "--out", tmp_path, "--device", "cpu", *options)
    result = agents.read_result(tmp_path)
    config = result.config
    assert done.status == 0
    assert (config.task, config.steps, config.seed, config.noise) == ("Pendulum-V", 300, 3, 0.2)
    assert (config.sac.hidden, config.reward_noise_std) == ((8, 4), 0)
    assert "DMBP (online adaptation) on Pendulum-V" in done.out
    assert f"mean {result.returns[-1]:.1f}" in done.out


def test_a_killed_run_continues_to_the_same_end(tmp_path, command):
    arguments = ["train", "Pendulum-P", "--preset", "debug", "--method", "stack", "--steps", "900"]
    arguments += ["--device", "cpu", "--out"]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with subprocess.Popen([sys.executable, "-m", "worldlemma", *arguments, killed]) as process:
        while process.poll() is None and len(list(killed.glob("checkpoints/step_*"))) < 2:
            time.sleep(0.005)
        process.kill()
    assert (killed / "checkpoints").exists()
    assert not (killed / "result.json").exists()

    assert command(*arguments, killed).status == command(*arguments, whole).status == 0

    for name in ("metrics.jsonl", "checkpoints/step_000000900.safetensors"):
        assert (killed / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.parametrize(("task", "recorded"), [("Catch", "catch"), ("CartPole-v1",) * 2])
def test_discrete_actions_go_to_dreamer(tmp_path, command, task, recorded):
    done = command("train", task, "--preset", "debug", "--steps", 64, "--out", tmp_path)
    description = json.loads((tmp_path / "run.json").read_text())
    assert done.status == 0
    assert (description["trainer"], description["task"]) == ("dreamer", recorded)
    assert description["config"]["steps"] == 64


def test_help_names_every_method_and_preset(command):
    text = "".join(command("train", "--help").out.split())
    assert all(name in text for name in (*agents.METHODS, *agents.PRESETS, *DREAMER_PRESETS))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Hoper-P", "Unknown task 'Hoper-P'"),
        ("Pendulum-P --method ppo", "Unknown method 'ppo'"),
        ("Pendulum-P --preset huge", "Unknown preset 'huge'"),
        ("Pendulum-P --noise 0", "positive noise level"),
        ("Pendulum-P --noise 0 --method dmbp", "positive noise level"),
        ("Pendulum-P --noise -1", "noise is -1."),
        ("Pendulum-P --noise nan", "noise is 'nan'. It must be finite: a number"),
        ("Pendulum-P --noise inf", "must be finite"),
        ("Pendulum-P --steps 100", "nothing learns in the first 2000"),
        ("Pendulum-P --steps many", "'many'. It must be a whole number"),
        ("Pendulum-P --set sac.hiden=3", "Did you mean hidden"),
        ("Pendulum-P --set sac.hidden=64,0", "sac.hidden holds 0"),
        ("Pendulum-P --set sac.hidden=1e6,1e6", "at most 4096"),
        ("Pendulum-P --set sac.discount=1.5", "at most 1"),
        ("Pendulum-P --set delta=500", "at most 499"),
        ("Pendulum-P --device tpu", "Unknown device"),
        ("Pendulum-P --method dreamer", "needs discrete ones"),
        ("CartPole-v1 --method raw", "bounded, one-dimensional Box"),
        (task_id("Unlimited"), "no time limit"),
        ("Crafter --method raw", "only dreamer"),
        ("Catch --noise 0.1", "Leave out --noise"),
        ("Catch --preset small", "for dreamer"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, command, arguments, message):
    done = command("train", *arguments.split(), "--out", tmp_path / "run")
    assert done.status == 2
    assert message in done.err
    assert done.err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_task_that_gives_nan_stops_at_once(tmp_path, command):
    done = command("train", task_id("Broken"), "--out", tmp_path)
    assert done.status == 2
    assert "reward nan" in done.err


def test_a_folder_of_other_files_is_left_alone(tmp_path, command):
    (tmp_path / "thesis.tex").write_text("years of work")
    assert command("train", "Pendulum-P", "--out", tmp_path).status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
