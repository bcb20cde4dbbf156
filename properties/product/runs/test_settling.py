"""A run's own replay shows the activation that dreamerv3-torch does not save."""

from pathlib import Path

import numpy as np
import pytest

import worldlemma
from properties.product.runs import writers
from worldlemma import open_run
from worldlemma.dreamer.layers import ACTIVATIONS
from worldlemma.runs.trainers.dreamer_torch.settling import settle


@pytest.fixture
def trained_with_elu(monkeypatch):
    """Exchange two activations' names, so that any model trained with SiLU was so with "ELU"."""
    silu, elu = ACTIVATIONS["silu"], ACTIVATIONS["elu"]
    monkeypatch.setitem(ACTIVATIONS, "silu", elu)
    monkeypatch.setitem(ACTIVATIONS, "elu", silu)


def test_the_activation_that_a_model_was_trained_with_fits_best(request):
    run = open_run(Path(worldlemma.__file__).parent / "demo" / "crafter")
    model = run.checkpoints[-1].load()
    found, _ = settle(model, run.replay, ["cnn_sigmoid"])
    assert set(found.values()) == {"SiLU"}
    request.getfixturevalue("trained_with_elu")
    found, notes = settle(model, run.replay, ["cnn_sigmoid"])
    assert (set(found.values()), "times as high" in notes[0]) == ({"ELU"}, True)


def test_every_checkpoint_gets_it_unless_the_user_supplied_one(real_runs, trained_with_elu):
    run = open_run(real_runs / "dreamerv3-torch")
    assert {c.load().architecture.encoder.style.activation for c in run.checkpoints} == {"elu"}
    assert "encoder_activation=ELU" in run.late_notes[0]
    supplied = open_run(real_runs / "dreamerv3-torch", assume={"activation": "ReLU"})
    assert supplied.checkpoints[0].load().architecture.encoder.style.activation == "relu"


def test_weights_that_have_learned_nothing_settle_nothing(tmp_path):
    writers.write_torch(tmp_path)
    (path,) = tmp_path.glob("train_eps/*")
    rows = {key: np.concatenate([array] * 8) for key, array in np.load(path).items()}
    writers.write_chunk(path.with_name("20260101T000001-abd-40.npz"), **rows)
    run = open_run(tmp_path)
    architecture = run.checkpoints[0].load().architecture
    assert (architecture.encoder.style.activation, architecture.decoder.sigmoid) == ("silu", False)
    assert "reconstructs too little" in run.late_notes[0]
