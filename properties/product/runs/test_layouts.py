"""Each trainer's run, at any size, loads as the model that the trainer had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from properties.product.runs import writers
from properties.product.runs.oracle import STEPS, Shape
from properties.product.runs.reference import behaviour, compared, deviations
from worldlemma import InputError, open_run
from worldlemma.protocols import SequenceModel

TOLERANCE = 1e-4  # float32 rounding leaves about 2e-6, and a wrong wire at least 1e-2
GOLDEN = Path(__file__).parents[2] / "golden" / "trainers"


@st.composite
def shapes(draw):
    blocks, outer = draw(st.integers(1, 2)), draw(st.booleans())
    channels = tuple(blocks * n for n in draw(st.lists(st.integers(3, 5), min_size=2, max_size=3)))
    side = draw(st.sampled_from([2, 3])) * 2 ** len(channels)
    vectors = draw(st.sampled_from([{}, {"speed": 2, "angle": 3}]))
    images = [(side, side, 3), (side, side, 1)] + [None] * bool(vectors)
    flags = ("continuous", "normed", "strided", "absolute", "sigmoid", "learned_start")
    flags += ("gaussian", "folded")
    return Shape(
        image=draw(st.sampled_from(images)),
        vectors=vectors,
        actions=draw(st.integers(2, 4)),
        channels=channels,
        kernel=draw(st.integers(2, 6)),
        deter=blocks * draw(st.integers(3, 5)),
        hidden=draw(st.integers(4, 6)),
        groups=draw(st.integers(2, 4)),
        classes=draw(st.integers(2, 5)),
        layers=draw(st.integers(1, 2)),
        bins=draw(st.sampled_from([6, 255])),
        activation=draw(st.sampled_from(["silu", "relu", "elu"])),
        unimix=draw(st.sampled_from([0.0, 0.01, 0.2])),
        residual_blocks=draw(st.integers(0, 1)),
        blocks=blocks,
        outer=outer,
        decoder=draw(st.sampled_from([True, True, False])),
        horizon=draw(st.sampled_from([2, 333])),
        value_norm=draw(st.sampled_from([None, "moments", "range"])),
        **{flag: draw(st.booleans()) for flag in flags},
    )


def assert_matches(model, reference):
    for key, deviation in deviations(model, reference).items():
        assert deviation < TOLERANCE, key


@pytest.mark.parametrize("trainer", writers.WRITERS)
@settings(max_examples=settings().max_examples // 3)
@given(shape=shapes())
def test_any_settings_give_the_trainers_outputs(tmp_path_factory, trainer, shape):
    folder = tmp_path_factory.mktemp("run")
    reference = writers.WRITERS[trainer](folder, shape)
    assume = writers.torch_assumptions(shape) if trainer == "dreamerv3-torch" else None
    run = open_run(folder, assume=assume)

    assert (run.trainer, [c.step for c in run.checkpoints]) == (trainer, [writers.STEP])
    assert list(zip(run.returns.steps, run.returns.values, strict=True)) == writers.RETURNS
    model = run.checkpoints[0].load()
    assert_matches(model, reference)
    traits = model.traits
    assert traits.discount == 1 - 1 / shape.horizon
    assert dict(traits.extra_keys if shape.image else traits.input_keys) == shape.vectors
    assert (
        model.decode(torch.zeros(1, model.architecture.state_features)) is None
    ) != shape.decoder

    clips, running = run.replay.sample(1, STEPS, 0), ~reference["is_first"]
    assert np.array_equal(clips.observations[0], reference["image" if shape.image else "vector"])
    assert np.array_equal(clips.actions[0, running], reference["prev_action"][running])
    assert np.array_equal(clips.rewards[0], reference["reward"])
    assert np.array_equal(clips.is_first[0], reference["is_first"])
    if shape.image and shape.vectors:
        assert np.array_equal(clips.extras[0], reference["vector"])
    else:
        assert clips.extras is None


def test_the_comparison_notices_a_wrong_setting(tmp_path):
    reference = writers.write_torch(tmp_path, Shape(activation="elu"))
    run = open_run(tmp_path)
    assert any("activation=SiLU" in note for note in run.notes)
    assert min(deviations(run.checkpoints[0].load(), reference).values()) > 10 * TOLERANCE


def test_oblong_frames_take_their_size_from_the_replay_or_the_user(tmp_path):
    reference = writers.write_current(tmp_path, Shape(image=(12, 20, 3)))
    assert_matches(open_run(tmp_path).checkpoints[0].load(), reference)
    shutil.rmtree(tmp_path / "replay")
    with pytest.raises(InputError, match="image_size"):
        open_run(tmp_path).checkpoints[0].load()
    run = open_run(tmp_path, assume={"image_size": "12x20"})
    assert_matches(run.checkpoints[0].load(), reference)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("dreamerv3", [0, 730, 1030, 1460]),
        ("dreamerv3-strided", [1560]),
        ("dreamerv3-2023", [1300]),
        ("dreamerv3-2024", [530]),
        ("dreamerv3-torch", [600, 1000, 1800]),
        ("sheeprl", [600, 900, 1200]),
    ],
)
def test_the_real_trainers_outputs_are_reproduced(real_runs, name, steps):
    run = open_run(real_runs / name)
    reference = dict(np.load(real_runs / name / "reference.npz"))
    assert [checkpoint.step for checkpoint in run.checkpoints] == steps
    assert not run.unreadable
    assert run.checkpoints[-1].path.is_relative_to(real_runs / name / str(reference["checkpoint"]))

    model = run.checkpoints[-1].load()
    assert isinstance(model, SequenceModel)
    assert_matches(model, reference)
    features = model.embed(reference["image"])
    assert np.abs(features - reference["embed"][:, : features.shape[1]]).max() < TOLERANCE

    golden = json.loads((GOLDEN / f"{name}.json").read_text())
    deter, stoch, action = (
        torch.tensor(reference[key][golden["rows"]]) for key in ("deter", "stoch", "prev_action")
    )
    outputs = behaviour(
        model, torch.cat([deter, stoch.flatten(1)], 1), torch.eye(17)[action.long()]
    )
    found = compared(outputs, golden)
    assert found.keys() == golden.keys() - {"rows"}
    assert max(found.values()) < TOLERANCE

    clips = run.replay.sample(3, 32, 0)
    assert clips.observations.shape == (3, 32, 64, 64, 3)
    assert (clips.actions[~clips.is_first].sum(-1) == 1).all()
    assert clips.actions.shape[-1] == 17
    assert len(run.returns.steps) >= 4


def test_a_folder_of_scores_is_not_a_run(real_runs):
    with pytest.raises(InputError, match="scores is not a training run"):
        open_run(real_runs / "scores")
