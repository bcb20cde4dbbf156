"""The actors' distributions over actions, against SciPy's."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from worldlemma.dreamer.architecture import Gaussian
from worldlemma.dreamer.policy import Choice, Control, action_distribution

FORM = Gaussian(mean_limit=2, rate=0.5, shift=0.3, gain=1.5, floor=0.1)
OUTPUTS = np.random.default_rng(0).normal(size=(3, 7))
MEAN = 2 * np.tanh(OUTPUTS[:, :2] / 2)
DEVIATION = 1.5 * special.expit(0.5 * OUTPUTS[:, 2:4] + 0.3) + 0.1
CHANCES = 0.7 * special.softmax(OUTPUTS[:, 4:], 1) + 0.1


def seeded(draw, *shape):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return draw(shape).numpy()


@pytest.mark.parametrize("clip", [0, 0.6])
@pytest.mark.parametrize("bound", ["none", "truncate", "tanh"])
def test_continuous_draws_are_the_quantiles_of_their_noise(bound, clip):
    found = action_distribution(torch.tensor(OUTPUTS[:, :4]), [Control(2, FORM, bound, clip)])
    assert (found.batch_shape, found.event_shape) == ((3,), (2,))
    if bound == "none" and not clip:
        density = stats.norm(MEAN, DEVIATION).logpdf(0.2).sum(1)
        np.testing.assert_allclose(found.log_prob(torch.full((3, 2), 0.2)), density, rtol=1e-6)
        return
    if bound == "truncate":
        law = stats.truncnorm((-1 - MEAN) / DEVIATION, (1 - MEAN) / DEVIATION, MEAN, DEVIATION)
        expected = law.ppf(seeded(torch.rand, 9, 3, 2))
    else:
        expected = MEAN + DEVIATION * seeded(torch.randn, 9, 3, 2)
        expected = np.tanh(expected) if bound == "tanh" else expected
    expected = expected.clip(-clip, clip) if clip else expected
    np.testing.assert_allclose(seeded(found.sample, 9), expected, atol=1e-6)


def test_a_choice_is_an_index_alone_and_one_hot_beside_other_parts():
    outputs, parts = torch.tensor(OUTPUTS), [Control(2, FORM, "tanh"), Choice(3, unimix=0.3)]
    alone, joined = (
        action_distribution(outputs[:, 4:], parts[1:]),
        action_distribution(outputs, parts),
    )
    np.testing.assert_allclose(alone.log_prob(torch.arange(3)).exp(), np.diag(CHANCES))
    np.testing.assert_allclose(joined.parts[1].probs, CHANCES)
    assert repr(joined) == "Joined(3, 5)"
    draws = seeded(joined.sample, 9)
    np.testing.assert_array_equal(draws[..., :2], seeded(joined.parts[0].sample, 9))
    np.testing.assert_array_equal(np.sort(draws[..., 2:]), np.broadcast_to([0, 0, 1], (9, 3, 3)))


@pytest.mark.parametrize("part", [Choice(4), Control(2, FORM), Control(2, FORM, "tanh")])
def test_outputs_that_are_not_finite_get_through_for_the_audit_to_report(part):
    found = action_distribution(torch.full((3, 4), np.nan), [part])
    assert getattr(found, "normal", found).entropy().isnan().all()
