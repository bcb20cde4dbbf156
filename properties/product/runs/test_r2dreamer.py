"""r2dreamer's run folders open as its own code computes, whatever their `rep_loss`."""

import json

import pytest
import torch
import yaml
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from properties.product.runs import seeded_runs
from properties.product.runs.seeded_runs import deviations, golden, save, state_of, write
from worldlemma import InputError, open_run
from worldlemma.protocols import ActionPart

TOLERANCE = 1e-4  # float32 rounding leaves 5e-7
AGENTS = [name for name in golden() if name.startswith("r2dreamer")]
PLAIN, CAMERA = "r2dreamer.r2dreamer", "r2dreamer.dreamer-camera"
# Updates begin at step (8 + 2) * 4 * 2 = 80, and then come every 2 * 8 * 2 / 16 = 2 steps.
PLAN = {"env.steps": "1e4", "env.env_num": 4, "env.action_repeat": 2, "env.time_limit": 1000}
PLAN |= {"trainer.steps": "${env.steps}", "trainer.action_repeat": "${env.action_repeat}"}
PLAN |= {"trainer.batch_size": 2, "trainer.batch_length": 8, "trainer.train_ratio": 16}


def load(folder, **assume):
    return open_run(folder, assume=assume).checkpoints[-1].load()


def log(folder, *rows):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("name", AGENTS)
def test_the_trainers_outputs_are_reproduced(tmp_path, name):
    assert max(deviations(write(tmp_path, name), name).values()) < TOLERANCE
    run = open_run(tmp_path)
    model = run.checkpoints[0].load()
    assert (run.trainer, run.replay, model.traits.notes) == ("r2dreamer", None, ())
    decoded = model.decode(torch.zeros(1, model.architecture.state_features))
    assert (decoded is not None) == name.startswith("r2dreamer.dreamer-")


def test_the_comparison_notices_a_wrong_setting(tmp_path):
    assert min(deviations(write(tmp_path, PLAIN), PLAIN, activation="ELU").values()) > TOLERANCE


def test_it_says_what_it_expects_of_an_environment(tmp_path):
    traits = load(write(tmp_path, PLAIN, PLAN)).traits
    interface = traits.interface
    assert (interface.observation, interface.vector_pattern) == ((5,), "speed|angle")
    assert (interface.action_repeat, interface.time_limit, traits.discount) == (2, 500, 0.98)
    assert interface.actions == (ActionPart(2, discrete=False),)
    maze = load(write(tmp_path, CAMERA, PLAN | {"env.task": "memorymaze_9x9"})).traits
    assert (maze.input_keys, maze.interface.action_repeat) == ((("image", 3),), 1)


@pytest.mark.parametrize(("updates", "step"), [(0, 0), (1000, 2080), (4955, 10_000)])
def test_the_step_follows_from_the_count_of_updates(tmp_path, updates, step):
    """The whole training makes 4,960, of which mixed precision skips a few."""
    (checkpoint,) = open_run(write(tmp_path, PLAIN, PLAN, updates=updates)).checkpoints
    assert (checkpoint.step, checkpoint.updates) == (step, updates)


def test_episodes_that_are_logged_ahead_of_their_step_are_no_resume(tmp_path):
    steps = [100, 103, 101, 102, 200, 203, 202, 300]
    rows = [{"step": step, "episode/score": n} for n, step in enumerate(steps)]
    log(write(tmp_path, PLAIN, PLAN), *rows, {"step": 400, "train/loss/barlow": 3, "train/ret": 1})
    run = open_run(tmp_path)
    assert run.returns.values.tolist() == list(range(8))
    assert (list(run.losses), run.checkpoints[0].step) == (["train/loss/barlow"], 400)
    assert not any("Left out" in note for note in run.notes)


def test_a_remedy_names_the_loss_that_stands_for_the_decoders(tmp_path):
    changes = {"model.rep_loss": "r2dreamer", "model.loss_scales.barlow": "1e-3"}
    setting = open_run(write(tmp_path, PLAIN, changes)).settings["decoder_weight"]
    assert (setting.name, setting.value) == ("model.loss_scales.barlow", 1e-3)


def test_settings_that_hydra_put_elsewhere_are_read_from_tensorboard(tmp_path):
    name = "r2dreamer.dreamer-vectors"
    path = write(tmp_path, name) / ".hydra/config.yaml"
    event = event_pb2.Event()
    text = event.summary.value.add(tag="config/yaml/text_summary").tensor.string_val
    text.append(b"```yaml\n" + path.read_bytes() + b"\n```")
    with (tmp_path / "events.out.tfevents.1.host").open("wb") as file:
        RecordWriter(file).write(event.SerializeToString())
    path.unlink()
    assert max(deviations(tmp_path, name).values()) < TOLERANCE


def test_weights_alone_open_with_the_defaults_and_say_so(tmp_path):
    save(tmp_path / "latest.pt", PLAIN, updates=7)
    run = open_run(tmp_path, assume={"classes": 3})
    assert "defaults are assumed" in run.notes[1]
    assert run.checkpoints[0].load().traits.discount == 1 - 1 / 333
    with pytest.raises(InputError, match="not made of groups"):
        load(tmp_path)


def test_a_decoder_of_other_observations_is_left_out(tmp_path):
    model = load(write(tmp_path, CAMERA, {"model.decoder.mlp_keys": "reward|speed"}))
    state = torch.zeros(1, model.architecture.state_features)
    assert (model.decode(state) is not None, model.decode_extras(state)) == (True, None)
    assert "left out" in model.traits.notes[0]


@pytest.mark.parametrize(
    ("settings", "extra", "message"),
    [
        ({"model.reward.dist.name": "identity"}, {}, r"model\.reward\.dist\.name"),
        ({"model.cont.symlog_inputs": True}, {}, r"model\.cont\.symlog_inputs"),
        ({"model.act": "${model.act}"}, {}, r"model\.rssm\.act"),
        ({}, {"rssm._gate.weight": torch.ones(2)}, r"rssm\._gate\.weight"),
    ],
)
def test_a_modified_model_is_refused_by_name(tmp_path, settings, extra, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, PLAIN, settings, state=state_of(PLAIN) | extra))


def test_watch_waits_for_the_save_and_keeps_each_one(tmp_path, command):
    write(tmp_path, PLAIN, PLAN | {"model.rep_loss": "r2dreamer"})
    (tmp_path / "latest.pt").unlink()
    assert "No new checkpoint" in command("watch", "--once", tmp_path).out
    for updates in (10, 20):
        save(tmp_path / "latest.pt", PLAIN, updates=updates)
        assert command("watch", "--once", tmp_path).status == 0
    (tmp_path / "latest.pt").unlink()
    run = open_run(tmp_path)
    assert (run.trainer, [c.step for c in run.checkpoints]) == ("r2dreamer", [100, 120])
    assert max(deviations(tmp_path, PLAIN).values()) < TOLERANCE


def test_seeds_of_one_configuration_have_the_same_settings(tmp_path):
    def described(seed, rate):
        own = {"seed": seed, "env.seed": "${seed}", "logdir": f"log{seed}", "model.lr": rate}
        own |= {"device": f"cuda:{seed}", "trainer.update_log_every": seed}
        run = open_run(write(tmp_path, PLAIN, PLAN | own))
        assert (run.seed, run.configuration["trainer.action_repeat"]) == (seed, 2)
        return set(run.configuration.items())

    assert described(1, 0.1) == described(2, 0.1)
    assert described(1, 0.1) - described(1, 0.2) == {("model.lr", 0.1)}


def test_settings_that_aliases_multiply_are_not_listed(tmp_path):
    path = write(tmp_path, PLAIN) / ".hydra/config.yaml"
    nested = {"x": 1}
    for _ in range(12):
        nested = dict.fromkeys("abcdefgh", nested)
    path.write_text(path.read_text() + yaml.safe_dump({"more": nested}))
    assert open_run(tmp_path).configuration == {}


def test_the_folder_above_names_the_runs_inside(tmp_path):
    seeded_runs.write(tmp_path / "2026-01-02/03-04-05", PLAIN)
    with pytest.raises(InputError, match=r"holds some \(2026-01-02/03-04-05\)"):
        open_run(tmp_path)
