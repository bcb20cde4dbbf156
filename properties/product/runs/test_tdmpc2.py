"""TD-MPC2's run folders open as its own code computes, in the old layout and in the new."""

import os

import pytest
import torch

from properties.product.runs.seeded_runs import (
    deviations,
    golden,
    save,
    state_of,
    tdmpc2_inputs,
    write,
    write_settings,
)
from worldlemma import InputError, open_run

TOLERANCE = 1e-4  # float32 rounding leaves 6e-7
AGENTS = [name for name in golden() if name.startswith("tdmpc2")]
STATES, EPISODIC, PIXELS = (f"tdmpc2.{name}" for name in ("states", "episodic", "pixels"))


def load(folder, **assume):
    return open_run(folder, assume=assume).checkpoints[-1].load()


def steps(folder):
    return [checkpoint.step for checkpoint in open_run(folder).checkpoints]


def evaluate(folder, *at):
    rows = "".join(f"{step:.1f},{n / 2}\n" for n, step in enumerate(at))
    (folder / "eval.csv").write_text("step,episode_reward\n" + rows)


@pytest.fixture
def folder(tmp_path):
    """Where the trainer puts a run that it is started for in `tmp_path`."""
    return tmp_path / "logs/walker-walk/1/default"


@pytest.mark.parametrize("name", AGENTS)
def test_the_trainers_outputs_are_reproduced(tmp_path, name):
    assert max(deviations(write(tmp_path, name), name).values()) < TOLERANCE


def test_the_comparison_notices_a_wrong_setting(tmp_path):
    assert min(deviations(write(tmp_path, STATES), STATES, simnorm_dim=4).values()) > TOLERANCE


def test_a_trace_gives_each_frame_the_reward_of_the_latent_and_action_before_it(tmp_path):
    model, theirs = load(write(tmp_path, STATES)), golden()[STATES]["outputs"]
    inputs, taken = tdmpc2_inputs(model)
    led_here, is_first = taken.roll(1, 0), torch.tensor([True, False, False, True, False])
    trace = model.trace(inputs[None], led_here[None], torch.zeros(1, 5), is_first[None])
    for ours, name in ((trace.reward, "reward"), (trace.prior, "imagined")):
        expected = torch.tensor(theirs[name]).roll(1, 0)
        torch.testing.assert_close(ours[0, ~is_first], expected[~is_first])
    assert not trace.reward[0, is_first].any()
    memory = None
    for t in range(5):
        memory = None if is_first[t] else memory
        state, memory = model.observe(memory, led_here[t, None], inputs[t, None])
        torch.testing.assert_close(state, trace.state[:, t])


def test_a_run_has_its_evaluations_and_the_step_of_the_last(folder):
    save(folder / "models/final.pt", STATES)
    evaluate(folder, 0, 50_000, 100_000)
    run = open_run(folder)
    assert (run.trainer, run.task, run.replay) == ("tdmpc2", "walker-walk", None)
    assert [(c.step, c.updates) for c in run.checkpoints] == [(100_000, 100_000)]
    assert run.returns.values.tolist() == [0, 0.5, 1]
    assert any("simnorm_dim=8" in note for note in run.notes)
    assert steps(folder / "models") == [100_000]


def test_its_settings_are_found_among_those_of_other_launches(tmp_path, folder):
    own = golden()[EPISODIC]["settings"] | {"task": "walker-walk", "exp_name": "default"}
    own |= {"seed": 1, "steps": 120_000}
    wrong = own | {"simnorm_dim": 8}
    save(folder / "models/final.pt", EPISODIC)
    evaluate(folder, 0, 50_000, 100_000)
    launches = [wrong, own, wrong | {"seed": 2}, wrong, wrong]
    for hour, settings in enumerate(launches):
        path = tmp_path / f"outputs/2026-01-01/0{hour}-00-00/.hydra/config.yaml"
        write_settings(path, settings)
        os.utime(path, (hour, hour if hour < 4 else 2**32))  # the last began after the save
    (tmp_path / "outputs/2026-01-01/03-00-00/evaluate.log").touch()
    assert max(deviations(folder, EPISODIC).values()) < TOLERANCE
    assert (steps(folder), open_run(folder).seed) == ([120_000], 1)


def test_its_settings_are_found_where_wandb_keeps_them(tmp_path):
    settings = golden()[EPISODIC]["settings"] | {"episode_length": 250}
    described = {f"{name}.value": value for name, value in settings.items()}
    write_settings(tmp_path / "wandb/run-20260101_000000-abc/files/config.yaml", described)
    save(tmp_path / "models/final.pt", EPISODIC)
    assert max(deviations(tmp_path, EPISODIC).values()) < TOLERANCE
    assert load(tmp_path).traits.discount == 1 - 5 / 250


@pytest.mark.parametrize(
    ("task", "discount", "repeat", "limit"),
    [
        ("dog-run", 0.99, 2, 500),
        ("mw-door-open", 0.95, 2, 100),
        ("myo-reach", 0.95, 1, 100),
        ("bipedal-walker", 0.99, 1, 1600),
        ("Pendulum-v1", 0.975, 1, 200),
        ("my-robot", None, 1, None),
    ],
)
def test_the_task_gives_the_discount_and_the_action_repeat(tmp_path, task, discount, repeat, limit):
    traits = load(write(tmp_path, STATES, {"task": task})).traits
    found = traits.discount, traits.interface.action_repeat, traits.interface.time_limit
    assert found == (discount, repeat, limit)
    assert any("Supply episode_length" in note for note in open_run(tmp_path).notes) == (not limit)
    assert load(tmp_path, episode_length="400").traits.discount == 1 - 5 / 400


def test_pixels_are_stacked_and_the_planner_is_named(tmp_path):
    model = load(write(tmp_path, PIXELS))
    interface = model.traits.interface
    assert (interface.observation, interface.frame_stack) == ((64, 64, 9), 3)
    assert "planning" in interface.notes[0]
    assert open_run(tmp_path).plans
    assert "shifts" in interface.notes[1]
    with pytest.raises(InputError, match="3 frames stacked"):
        model.encode(torch.zeros(1, 3, 64, 64))
    unplanned = load(write(tmp_path, STATES, {"mpc": False})).traits.interface
    assert not any("planning" in note for note in unplanned.notes)
    assert not open_run(tmp_path).plans


def test_a_published_checkpoints_last_digit_is_its_seed(tmp_path):
    save(tmp_path / "cheetah-run-2.pt", "tdmpc2-2023.pixels")
    run = open_run(tmp_path)
    assert (run.task, run.checkpoints[0].step, run.checkpoints[0].updates) == (
        "cheetah-run",
        0,
        None,
    )
    save(tmp_path / "cheetah-run-3.pt", "tdmpc2-2023.pixels")
    with pytest.raises(InputError, match="give it a folder of its own"):
        open_run(tmp_path)


def test_a_termination_head_that_was_never_trained_is_absent(tmp_path):
    state = state_of(EPISODIC)
    state["_termination.0.bias"].zero_()
    model = load(write(tmp_path, EPISODIC, state=state))
    assert model.predict_continuation(torch.zeros(1, 17)) is None
    assert "never trained" in model.traits.notes[0]


@pytest.mark.parametrize(
    ("extra", "assume", "message"),
    [
        ({"_task_emb.weight": torch.ones(30, 4)}, {}, "multi-task"),
        ({"_decoder.0.weight": torch.ones(3, 4)}, {}, r"_decoder\.0\.weight"),
        ({"_pi.2.bias": torch.ones(3)}, {}, "do not fit"),
        ({"_Qs.params.2.bias": torch.ones(2, 11)}, {}, "do not fit"),
        ({}, {"simnorm_dim": 5}, "simnorm_dim"),
        ({}, {"discount": 2}, "between 0 and 1"),
    ],
)
def test_what_cannot_be_opened_is_refused_by_name(tmp_path, extra, assume, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, STATES, state=state_of(STATES) | extra), **assume)


def test_watch_waits_for_the_save_and_keeps_each_one(folder, command):
    (folder / "models").mkdir(parents=True)
    evaluate(folder, 0)
    assert "No new checkpoint" in command("watch", "--once", folder).out
    for at in ((0, 500), (0, 500, 1000)):
        evaluate(folder, *at)
        state = state_of(STATES) | {"log_std_min": torch.tensor(-len(at))}
        save(folder / "models/final.pt", STATES, state)
        assert command("watch", "--once", folder).status == 0
    save(folder / "models/750.pt", STATES)
    assert (open_run(folder).trainer, steps(folder)) == ("tdmpc2", [500, 750, 1000])


def test_the_folder_above_names_the_runs_inside(tmp_path, folder):
    save(folder / "models/final.pt", STATES)
    with pytest.raises(InputError, match=r"holds some \(walker-walk/1/default\)"):
        open_run(tmp_path / "logs")


def test_nobody_is_told_to_wait_for_saves_that_it_never_makes(folder):
    (folder / "models").mkdir(parents=True)
    evaluate(folder, 0)
    with pytest.raises(InputError, match="when training ends"):
        open_run(folder)
    save(folder / "models/final.pt", STATES)
    assert "saves only when it ends" in open_run(folder).notes[-1]


def test_an_evaluation_that_diverged_is_left_out_and_still_dates_the_checkpoint(folder):
    save(folder / "models/final.pt", STATES)
    (folder / "eval.csv").write_text("step,episode_reward\n0.0,-3.5\n500.0,\n")  # pandas' NaN
    run = open_run(folder)
    assert (run.returns.values.tolist(), run.checkpoints[0].step) == ([-3.5], 500)
    assert any("not finite" in note for note in run.notes)
