"""The world model's own promises, whichever trainer its weights came from."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from worldlemma import InputError
from worldlemma.dreamer import Architecture, WorldModel, vision
from worldlemma.dreamer.architecture import ImageDecoder, ImageEncoder, Recurrence, Stack, Style
from worldlemma.dreamer.layers import Conv, symexp, symlog
from worldlemma.dreamer.model import decode_reward
from worldlemma.dreamer.rssm import sample_one_hot

TINY = Architecture(
    actions=3,
    image=(16, 16, 3),
    encoder=ImageEncoder((4, 8)),
    decoder=ImageDecoder((8, 4)),
    recurrence=Recurrence(deter=8, hidden=6),
    groups=3,
    classes=4,
    **dict.fromkeys(("prior", "posterior"), Stack((6,))),
    **dict.fromkeys(("reward", "continuation"), Stack((6, 6))),
)
POOLING = replace(TINY, encoder=ImageEncoder((4, 8), Style(norm="rms", bias=True), 3, "pool"))
FRAMES = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)


def clips(count=3, steps=4):
    random = torch.Generator().manual_seed(0)
    inputs = torch.rand(count, steps, 3, 16, 16, generator=random)
    actions = torch.eye(3)[torch.randint(2, (count, steps), generator=random)]
    return inputs, actions, torch.zeros(count, steps), torch.arange(steps).expand(count, -1) == 0


def test_an_architecture_survives_json():
    assert Architecture.from_dict(json.loads(json.dumps(POOLING.to_dict()))) == POOLING


@pytest.mark.parametrize(
    "change", [{"groups": "3"}, {"image": [16, 16]}, {"depth": 2}, {"prior": 1}]
)
def test_a_damaged_architecture_is_refused(change):
    with pytest.raises(InputError, match="not a world model's architecture"):
        Architecture.from_dict(TINY.to_dict() | change)


def test_the_seed_alone_decides_the_initial_weights():
    before = torch.get_rng_state()
    first, again, other = (WorldModel(TINY, seed=seed).embed(FRAMES) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_every_pixel_scale_gives_the_same_features():
    model = WorldModel(TINY)
    features = model.embed(FRAMES)
    assert (type(features), features.shape) == (np.ndarray, (4, TINY.image_features))
    for frames in (FRAMES / 255, FRAMES.astype(np.float32), FRAMES.astype(int), FRAMES.tolist()):
        assert np.allclose(model.embed(frames), features, atol=1e-5)
    assert torch.equal(model.embed(torch.from_numpy(FRAMES)), torch.from_numpy(features))


@pytest.mark.parametrize(
    "frames", [FRAMES / 255 - 0.5, FRAMES / 100, FRAMES * np.nan, FRAMES * 2.0]
)
def test_frames_on_another_scale_are_a_range_error(frames):
    with pytest.raises(InputError, match="range from"):
        WorldModel(TINY).embed(frames)


@pytest.mark.parametrize("frames", [FRAMES[0], FRAMES[:, :8], FRAMES.transpose(0, 3, 1, 2)])
def test_frames_of_another_shape_are_refused(frames):
    with pytest.raises(InputError, match=r"\(B, 16, 16, 3\)"):
        WorldModel(TINY).embed(frames)


def test_a_batch_in_pieces_gives_the_same_features(monkeypatch):
    model = WorldModel(POOLING).eval()
    whole = model.embed(FRAMES)
    monkeypatch.setattr(vision, "_PIECE_BYTES", 2**13)
    assert np.allclose(model.embed(FRAMES), whole, atol=1e-5)


def test_a_trace_is_repeatable_however_it_is_batched():
    model, given = WorldModel(TINY), clips()
    trace, alone = model.trace(*given), model.trace(*(part[1:2] for part in given))
    assert torch.equal(model.trace(*given).posterior, trace.posterior)
    assert torch.allclose(alone.reconstruction[0], trace.reconstruction[1], atol=1e-5)
    again = model.posterior(given[0][:, 2], trace.context[:, 2])
    assert torch.allclose(again, trace.posterior[:, 2], atol=1e-6)
    assert torch.allclose(trace.prior.sum(-1), torch.tensor(3.0))


def test_nothing_crosses_the_start_of_an_episode():
    model, (inputs, actions, rewards, is_first) = WorldModel(TINY), clips()
    changed = torch.cat([1 - inputs[:, :2], inputs[:, 2:]], 1), actions.flip(-1)
    changed[1][:, 3] = actions[:, 3]

    def last_posteriors(starts):
        runs = ((inputs, actions), changed)
        return [model.trace(*run, rewards, starts).posterior[:, 2:] for run in runs]

    assert not torch.allclose(*last_posteriors(is_first))
    assert torch.allclose(*last_posteriors(is_first | (torch.arange(4) == 2)), atol=1e-6)


def test_actions_never_taken_are_padded_but_others_are_refused():
    model, (inputs, actions, *rest) = WorldModel(TINY), clips()
    padded = model.trace(inputs, actions[..., :2], *rest)
    assert torch.equal(padded.posterior, model.trace(inputs, actions, *rest).posterior)
    for wrong in (actions[..., :2] / 2, actions[..., :0], actions.repeat(1, 1, 2)):
        with pytest.raises(InputError, match="3 action values"):
            model.trace(inputs, wrong, *rest)


def test_a_model_that_observes_vectors_too_asks_for_them():
    architecture = replace(TINY, vector=1, vector_encoder=Stack((5,)))
    with pytest.raises(InputError, match="beside each frame"):
        WorldModel(architecture).trace(*clips())
    inputs, actions, _, is_first = clips()
    model, rewards = WorldModel(replace(architecture, observes_reward=True)), torch.ones(3, 4)
    implied = model.trace(inputs, actions, rewards, is_first)
    given = model.trace(inputs, actions, 0 * rewards, is_first, rewards[..., None])
    assert torch.equal(implied.posterior, given.posterior)


def test_draws_follow_the_probabilities_and_pass_gradients_straight_through():
    probabilities = torch.tensor([0.1, 0.0, 0.6, 0.3], requires_grad=True)
    draws = sample_one_hot(probabilities.expand(10_000, -1), torch.Generator().manual_seed(0))
    assert set(draws.unique().tolist()) == {0.0, 1.0}
    # Four standard errors of at most 0.005 each: a false alarm once in 5,000 seeds.
    assert torch.allclose(draws.mean(0), probabilities, atol=0.02)
    (draws[0] @ torch.arange(4.0)).backward()
    assert probabilities.grad.tolist() == [0, 1, 2, 3]


def test_tied_pixels_share_the_derivative_in_both_modes():
    pool = Conv(1, 1, 1, "pool", bias=False).requires_grad_(False)
    pool.weight.fill_(1)
    window = torch.tensor([1.0, 1.0, 1.0, 0.0]).view(1, 2, 2, 1)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        shares = jacobian(pool)(window).flatten()
        assert torch.allclose(shares, torch.tensor([1, 1, 1, 0]) / 3)
    assert pool(window).item() == 1


def test_the_encoder_is_twice_differentiable():
    model = WorldModel(replace(POOLING, image=(4, 4, 1), decoder=None)).double()
    image = torch.rand(1, 1, 4, 4, generator=torch.Generator().manual_seed(0)).double()
    assert torch.autograd.gradgradcheck(model.encode, image.requires_grad_(), fast_mode=True)


def test_symlog_has_slope_one_at_zero_and_symexp_undoes_it():
    x = torch.tensor([-30.0, 0.0, 2.0], requires_grad=True)
    assert torch.allclose(symexp(symlog(x)), x)
    assert torch.allclose(torch.autograd.grad(symlog(x).sum(), x)[0], 1 / (1 + x.abs()))


def test_rewards_are_averaged_in_the_trainers_space():
    logits = torch.tensor([0.0, 0, 1, 1, 0]).log()  # half on 0 and half on symlog 10
    assert decode_reward(logits, "symexp_bins").item() == pytest.approx(np.expm1(10) / 2)
    assert decode_reward(logits, "symlog_bins").item() == pytest.approx(np.expm1(5))
    assert decode_reward(torch.zeros(255), "symexp_bins").item() == 0


def test_mirrored_bins_with_equal_weights_cancel_in_a_batch_of_any_size():
    """As they are in a young head, which has yet to learn that the extreme bins never occur."""
    model = WorldModel(replace(TINY, reward=Stack((64,)), reward_coding="symexp_bins"))
    random = torch.Generator().manual_seed(0)
    half = 0.1 * torch.randn(128, 64, generator=random)
    model.reward_head.output.weight.data = torch.cat([half, half[:-1].flip(0)])
    for count in (1, 3, 50):
        states = torch.randn(count, TINY.state_features, generator=random)
        assert model.predict_reward(states).abs().max() < 1e-6
