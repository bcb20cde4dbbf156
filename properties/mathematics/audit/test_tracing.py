"""What is kept of an agent's pass over clips."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Independent, Normal, OneHotCategorical

from properties.mathematics.audit.arbitrary import agent, clips
from properties.product.audit.encoders import gaussian
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.tracing import encode_along, run_along
from worldlemma.protocols import Trace

CPU, CLIPS = torch.device("cpu"), clips(5, 80)


@pytest.mark.parametrize("length", [80, 200])
def test_images_are_traced_in_batches_and_scored_on_all_pixels_and_on_those_that_moved(length):
    random, calls = np.random.default_rng(0), []
    frames = random.integers(100, 135, (5, length, 2, 4, 3), np.uint8)
    extras = np.float32(random.normal(size=(5, length, 2)))
    replay = replace(clips(5, length), observations=frames, extras=extras)

    def trace(inputs, actions, rewards, is_first, extras, reconstruct=True):
        calls.append((len(inputs), reconstruct))
        parts = actions, extras, extras * is_first[..., None], inputs.sqrt(), rewards
        return Trace(*parts, state=inputs.flatten(2))

    made = SimpleNamespace(trace=trace, encode=lambda x: x[:, 0], posterior=lambda x, _: x)
    x, mean = np.moveaxis(frames, -1, 2) / 255, torch.rand(3, 2, 4)
    found = run_along(made, replay, CPU, mean=mean)
    moved = (np.abs(x - np.roll(x, 1, 1)) > 0.1).any(2, keepdims=True)
    squares = [(guess - x) ** 2 * where for where in (1, moved) for guess in (x**0.5, mean.numpy())]
    expected = {"errors": np.stack(squares, 2).sum((4, 5)), "state": x.reshape(5, length, -1)}
    expected |= {"context": replay.actions, "reward": replay.rewards, "posterior": extras}
    for name, values in (expected | {"prior": extras * replay.is_first[..., None]}).items():
        np.testing.assert_allclose(getattr(found, name), values, atol=1e-5, err_msg=name)
    assert calls == [(size, True) for size in ([2, 2, 1] if length == 80 else [1] * 5)]
    np.testing.assert_array_equal(run_along(made, replay, CPU).errors, found.errors[:, :, :1])
    assert run_along(made, replay, CPU, reconstruct=False).errors is None
    assert not calls[-1][1]
    features = x[:, :, 0].reshape(5, length, -1)
    np.testing.assert_allclose(encode_along(made, replay, CPU), features, atol=1e-6)
    plain = run_along(SimpleNamespace(encode=made.encode), replay, CPU)
    np.testing.assert_allclose(plain.state, features, atol=1e-6)


def test_vectors_have_no_moving_pixels_and_a_broken_decoder_has_infinite_errors():
    x, mean = torch.tensor(CLIPS.observations), torch.tensor([1.0, 2.0, 3.0])
    found = run_along(agent(decode=lambda s: 0 * s[..., 1:]), CLIPS, CPU, mean=mean).errors
    torch.testing.assert_close(found, torch.stack([x**2, (x - mean) ** 2, 0 * x, 0 * x], 2))
    found = run_along(agent(decode=lambda s: s[..., 1:] / 0), CLIPS, CPU, mean=mean).errors
    assert torch.equal(found, torch.full((5, 80, 4, 3), np.inf))


def believing(*pair):
    return run_along(agent(traced=lambda _: {"beliefs": pair}), CLIPS, CPU)


@pytest.mark.parametrize("groups", [(), (3,)])
def test_beliefs_are_kept_as_probabilities_or_as_moments(groups):
    q, p = gaussian(2, 5, 80, *groups, 4).softmax(-1)
    found = believing(Categorical(q), Independent(OneHotCategorical(p), len(groups)))
    torch.testing.assert_close(found.probabilities, torch.stack([q, p], 2).view(5, 80, 2, -1, 4))
    q, p = q.flatten(2), p.flatten(2)
    found = believing(Independent(Normal(q, p), 1), Normal(-p, 2 * q))
    expected = torch.stack([q, p, -p, 2 * q], 2).unflatten(2, (2, 2))
    torch.testing.assert_close(found.moments, expected)
    for pair in [
        (Normal(q, p), Categorical(p)),
        (Normal(q, p), Normal(q[..., 1:], p[..., 1:])),
        (Categorical(p[:, 1:]), Categorical(p[:, 1:])),
    ]:
        with pytest.raises(NotMeasurable, match="two Categoricals"):
            believing(*pair)


@pytest.mark.parametrize("name", ["context", "prior", "reconstruction", "reward", "state"])
def test_a_trace_that_would_broadcast_is_refused(name):
    with pytest.raises(NotMeasurable, match=f"gives a {name} of shape"):
        run_along(agent(traced=lambda state: {name: state[:, :1]}), CLIPS, CPU)
