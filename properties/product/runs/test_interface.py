"""A loaded agent says what it expects of an environment, and follows one step by step."""

import json

import pytest
import torch
import yaml

from properties.product.runs import writers
from properties.product.runs.oracle import Shape
from worldlemma import InputError, open_run
from worldlemma.protocols import ActionPart

CAMERA = Shape(vectors={"speed": 2, "angle": 3})


def load(folder, **assume):
    return open_run(folder, assume=assume).checkpoints[-1].load()


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("trainer", writers.WRITERS)
def test_every_trainers_agent_states_its_spaces(tmp_path, trainer, continuous):
    shape = Shape(vectors=CAMERA.vectors, continuous=continuous)
    writers.WRITERS[trainer](tmp_path, shape)
    interface = load(tmp_path).traits.interface
    assert (interface.observation, interface.extras) == (shape.image, 5)
    assert interface.actions == (ActionPart(shape.actions, not continuous),)
    assert interface.unit_actions == (trainer != "sheeprl")


def test_observing_step_by_step_is_the_filter_of_a_trace(tmp_path, monkeypatch):
    writers.write_current(tmp_path, CAMERA)
    model, random = load(tmp_path), torch.Generator().manual_seed(0)
    inputs = torch.rand(2, 4, 3, *CAMERA.image[:2], generator=random)
    actions, extras = (torch.rand(2, 4, n, generator=random) for n in (CAMERA.actions, 5))
    quantile = model.rssm.quantile  # both then take the same draws
    monkeypatch.setattr(model.rssm, "quantile", lambda p, u: quantile(p, torch.full_like(u, 0.5)))
    is_first = (torch.arange(4) == 0).expand(2, -1)
    expected = model.trace(inputs, actions, torch.zeros(2, 4), is_first, extras).state
    memory = None
    for t in range(4):
        state, memory = model.observe(memory, actions[:, t], inputs[:, t], extras[:, t])
        torch.testing.assert_close(state, expected[:, t])
    with pytest.raises(InputError, match="observes 5 numbers beside each frame"):
        model.observe(None, actions[:, 0], inputs[:, 0])


def test_sheeprls_settings_say_how_it_wrapped_the_environment(tmp_path):
    writers.WRITERS["sheeprl"](tmp_path, Shape(continuous=True))
    (path,) = tmp_path.rglob("config.yaml")
    config = yaml.safe_load(path.read_text())
    config["env"] |= {"action_repeat": 2, "max_episode_steps": 500, "clip_rewards": True}
    config["env"]["wrapper"] = {"_target_": "sheeprl.envs.dmc.DMCWrapper"}
    path.write_text(yaml.safe_dump(config))
    interface = load(tmp_path).traits.interface
    assert (interface.action_repeat, interface.time_limit, interface.unit_actions) == (2, 500, True)
    assert "tanh" in interface.notes[0]


def test_dreamerv3_torchs_action_repeat_is_supplied_or_read_off_its_log(tmp_path):
    writers.write_torch(tmp_path, Shape())
    assert "taken to be 1" in load(tmp_path).traits.interface.notes[-1]
    assert load(tmp_path, action_repeat="4").traits.interface.action_repeat == 4
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 5000, "dataset_size": 2500.0}) + "\n")
    assert load(tmp_path).traits.interface.action_repeat == 2
