"""A checkpoint loads as a whole agent, and as much of one as can be had when parts are amiss."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from scipy import stats

from properties.product.runs import official_oracles, writers
from properties.product.runs.oracle import STEPS, Shape
from properties.product.runs.reference import deviations
from worldlemma import open_run, protocols
from worldlemma._core.tensors import read_checkpoint, write_checkpoint
from worldlemma.dreamer import Architecture
from worldlemma.dreamer.architecture import Gaussian
from worldlemma.dreamer.behaviour import ActorCritic
from worldlemma.dreamer.config import PRESETS
from worldlemma.dreamer.model import decode_reward
from worldlemma.dreamer.policy import Choice, Control, action_distribution

OWN_RUN = Path(__file__).parents[2] / "samples" / "format-1" / "dreamer-run"
PARTS = ("SequenceModel", "Dynamics", "Decoder", "ExtrasEncoder", "ExtrasDecoder", "RewardModel")
PARTS += ("ContinuationModel", "Actor", "Critic", "Described")
VECTORS = {"speed": 2, "angle": 3}
FALSE_ALARM = 1e-4  # of each test of a distribution, had its seed not been fixed


def load(folder):
    return open_run(folder).checkpoints[-1].load()


def states(model, count=4):
    size = model.architecture.state_features
    return torch.randn(count, size, generator=torch.Generator().manual_seed(0))


def trace(folder):
    run = open_run(folder)
    model, clips = run.checkpoints[-1].load(), run.replay.sample(1, STEPS, 0)
    images = torch.tensor(clips.observations).movedim(-1, 2) / 255
    rest = map(torch.tensor, (clips.actions, clips.rewards, clips.is_first))
    return model, model.trace(images, *rest)


def with_weights(folder, change, shape=writers.SMALL):
    """A run of today's official layout whose weights went through `change`, and its reference."""
    reference = writers.write_current(folder, shape)
    shutil.rmtree(folder / "ckpt")
    weights = writers.weights_of(official_oracles.Current, shape)
    writers.save_folder(folder, writers.STEP, change(weights))
    return reference


def without(*prefixes):
    return lambda weights: {k: v for k, v in weights.items() if not k.startswith(prefixes)}


@pytest.fixture
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def test_our_own_checkpoint_acts_and_values_as_its_trainer_does(tmp_path):
    folder = shutil.copytree(OWN_RUN, tmp_path / "run")
    path, random = max(folder.glob("checkpoints/*")), torch.Generator().manual_seed(0)
    weights = read_checkpoint(path)  # barely trained, so its heads are made to differ by state
    weights = {n: w + 0.3 * torch.randn(w.shape, generator=random) for n, w in weights.items()}
    write_checkpoint(path, weights, {})
    description = json.loads((folder / "run.json").read_text())
    architecture = Architecture.from_dict(description["details"]["architecture"])
    trainer = ActorCritic(architecture, PRESETS["debug"], seed=0)
    trainer.load_state_dict(read_checkpoint(path, "behaviour."))

    model = load(folder)
    given = states(model)
    assert all(isinstance(model, getattr(protocols, name)) for name in PARTS)
    assert torch.allclose(model.policy(given).probs, trainer.policy(given))
    assert torch.allclose(model.value(given), decode_reward(trainer.critic(given), "symlog_bins"))
    assert (model.traits.discount, model.traits.notes) == (description["config"]["discount"], ())
    kept = {name for name in weights if not name.startswith(("behaviour.slow", "behaviour.spread"))}
    assert model.state_dict().keys() == {name.partition(".")[2] for name in kept}


def test_a_checkpoint_without_actor_and_critic_offers_neither(tmp_path):
    with_weights(tmp_path, without("pol/", "val/"))
    model = load(tmp_path)
    assert (model.policy(states(model)), model.value(states(model))) == (None, None)
    assert model.traits.notes == ()


@pytest.mark.parametrize(
    ("change", "part", "reason"),
    [
        (without("pol/mlp/norm1"), "actor", "lacks the weight pol/mlp/norm1"),
        (lambda w: w | {"pol/extra/kernel": np.ones(2)}, "actor", "no place for"),
        (lambda w: w | {"pol/head/action/logits/kernel": np.ones(2)}, "actor", "fit"),
        (lambda w: w | {"val/mlp/linear0/kernel": np.ones((2, 5))}, "critic", "do not fit"),
        (lambda w: w | {"valnorm/other/value": np.ones(())}, "critic", "no place for"),
    ],
)
def test_a_part_that_cannot_be_translated_costs_no_other(tmp_path, change, part, reason):
    reference = with_weights(tmp_path, change)
    model = load(tmp_path)
    (note,) = model.traits.notes
    assert note.startswith(f"The {part} is left out.")
    assert reason in note
    assert (model.policy if part == "actor" else model.value)(states(model)) is None
    del reference["policy_probs" if part == "actor" else "value"]
    assert max(deviations(model, reference).values()) < 1e-4


def test_an_unknown_distribution_is_named(tmp_path):
    writers.write_2024(tmp_path, Shape(continuous=True))
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"actor_dist_cont": "beta"}))
    assert "actor_dist_cont to 'beta'" in load(tmp_path).traits.notes[0]


def test_what_dreamer_torch_does_not_save_is_noted_until_supplied(tmp_path):
    writers.write_torch(tmp_path, Shape(continuous=True))
    assert "discount=0.997" in " ".join(load(tmp_path).traits.notes)
    assume = {"discount": "0.9", "actor_min_std": "0.5", "actor_max_std": "0.5"}
    model = open_run(tmp_path, assume=assume).checkpoints[0].load()
    assert "discount" not in " ".join(model.traits.notes)
    assert model.traits.discount == 0.9
    assert (model.policy(states(model)).normal.scale == 0.5).all()


def test_weights_that_are_not_finite_load_and_show_in_every_output_downstream(tmp_path):
    with_weights(tmp_path, lambda w: w | {"enc/cnn1/bias": np.full(6, np.nan)})
    model, traced = trace(tmp_path)
    state = traced.state[0]
    outputs = (model.policy(state).probs, model.value(state), model.predict_continuation(state))
    for output in (*outputs, traced.beliefs[0].probs, traced.reconstruction, traced.reward):
        assert output.isnan().all()


def test_a_key_that_is_not_decoded_is_nan_beside_those_that_are(tmp_path):
    shape = Shape(vectors=VECTORS)
    reference = writers.write_2023(tmp_path, shape)
    oracle = official_oracles.Early2023(shape)
    oracle.run()
    writers.save_single_file(tmp_path, without("dec/mlp/dist_speed")(oracle.weights))
    reference["recon_extras"][:, :2] = np.nan
    model = load(tmp_path)
    assert (model.traits.input_keys, model.traits.extra_keys) == (
        (("image", 3),),
        (*VECTORS.items(),),
    )
    assert deviations(model, reference)["recon_extras"] < 1e-4


def split_cameras(folder, **channels):
    """Store the replay's frames as several images, in this order."""
    (path,) = folder.glob("replay/*.npz")
    arrays = dict(np.load(path))
    frames = arrays.pop("image")
    writers.write_chunk(path, **{key: frames[..., own] for key, own in channels.items()}, **arrays)


@pytest.mark.parametrize("strided", [False, True])
def test_cameras_are_decoded_in_the_order_in_which_they_are_encoded(tmp_path, strided):
    """Today's trainer encodes images by name, and draws them in the environment's order."""
    reference = writers.write_current(tmp_path, Shape(image=(16, 16, 4), strided=strided))
    split_cameras(tmp_path, wrist=slice(1, 4), depth=slice(0, 1))
    reference["recon"] = reference["recon"][..., [3, 0, 1, 2]]
    model = load(tmp_path)
    assert model.traits.input_keys == (("depth", 1), ("wrist", 3))
    assert max(deviations(model, reference).values()) < 1e-4


def test_a_decoder_of_other_images_is_left_out(tmp_path):
    writers.write_2024(tmp_path)
    split_cameras(tmp_path, image=slice(3), segments=slice(3))
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    config["enc"]["spaces"], config["dec"]["spaces"] = "image", "segments"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    model = load(tmp_path)
    assert model.decode(states(model)) is None
    assert model.traits.notes[0].startswith("The decoder is left out.")


def test_integer_observations_are_decoded_as_probabilities(tmp_path):
    """Mid-2024 pads a head of three classes to four."""
    shape = Shape(vectors={"gear": 3})
    oracle = official_oracles.Mid2024(replace(shape, strided=True))
    oracle.run()
    weights, head = oracle.stored(), "agent/dec/out_gear/out/"
    weights[head + "kernel"] = np.zeros((shape.hidden, 4), np.float32)
    weights[head + "bias"] = np.log([2, 3, 5, 1], dtype=np.float32)
    writers.write_2024(tmp_path, shape)
    writers.save_single_file(tmp_path, weights)
    (path,) = tmp_path.glob("replay/*.npz")
    writers.write_chunk(path, **dict(np.load(path)) | {"gear": np.arange(STEPS) % 3})
    model = load(tmp_path)
    assert torch.allclose(model.decode_extras(states(model)), torch.tensor([0.2, 0.3, 0.5]))


@pytest.mark.parametrize("gaussian", [False, True])
def test_imagined_latents_follow_the_prior(tmp_path, seeded, gaussian):
    writers.write_torch(tmp_path, Shape(gaussian=gaussian))
    model, traced = trace(tmp_path)
    assert traced.beliefs[0].batch_shape == (1, STEPS, 3)
    moment = traced.beliefs[1].mean if gaussian else traced.beliefs[1].probs.flatten(2)
    assert torch.allclose(moment, traced.prior)
    draws = 2000
    imagined = model.imagine(traced.state[0, :1].expand(draws, -1), torch.eye(3)[[0] * draws])
    deter, stoch = imagined.split([8, imagined.shape[1] - 8], 1)
    prior = model.rssm.prior(deter[0])
    if gaussian:
        test = stats.kstest(((stoch - prior[:, 0]) / prior[:, 1]).flatten(), "norm")
    else:
        expected = prior.flatten().double() / prior.double().sum() * stoch.sum()
        test = stats.chisquare(stoch.sum(0).double(), expected, ddof=2)
    assert test.pvalue > FALSE_ALARM


@pytest.mark.parametrize(
    ("bound", "cdf"),
    [
        ("none", stats.norm(0.5, 0.8).cdf),
        ("truncate", stats.truncnorm(-1.5 / 0.8, 0.5 / 0.8, 0.5, 0.8).cdf),
        ("tanh", lambda x: stats.norm(0.5, 0.8).cdf(np.arctanh(x))),
    ],
)
def test_continuous_actions_are_drawn_as_their_bound_says(seeded, bound, cdf):
    control = Control(1, Gaussian(squash="abs"), bound)
    outputs = torch.tensor([[0.5, 0.8]])
    draws = action_distribution(outputs, [control]).sample((4000,))
    assert draws.shape == (4000, 1, 1)
    assert stats.kstest(draws.flatten().numpy(), cdf).pvalue > FALSE_ALARM
    clipped = action_distribution(outputs, [replace(control, clip=0.25)]).sample((4000,))
    assert (clipped.min(), clipped.max()) == (-0.25, 0.25)
    at_limit = stats.binomtest(int((clipped == 0.25).sum()), 4000, 1 - cdf(0.25))
    assert at_limit.pvalue > FALSE_ALARM


def test_the_parts_of_a_compound_action_lie_side_by_side():
    parts = [Choice(2), Control(2, Gaussian(squash="exp")), Choice(3)]
    outputs = torch.tensor([[-99.0, 99, 0.25, -3, -99, -99, 99, -99, -99]])
    assert action_distribution(outputs, parts).sample().tolist() == [[0, 1, 0.25, -3, 1, 0, 0]]
