"""The trainer's formulas, against slow and obvious versions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from properties.mathematics.theorems.auditor import (
    gaussian_total_correlation,
    paper_total_correlation,
)
from worldlemma.dreamer import losses
from worldlemma.dreamer.model import decode_reward

seeds = st.integers(0, 2**31)


def correlated(seed, samples=40, units=5):
    random = np.random.default_rng(seed)
    mixing = np.eye(units) + random.uniform(size=(units, units))
    return torch.tensor(random.normal(size=(samples, units)) @ mixing)


@given(st.floats(-1e8, 1e8) | st.sampled_from([0.0, 1.0, -0.1]), st.sampled_from([2, 63, 255]))
def test_the_two_hot_target_decodes_to_the_value(value, bins):
    logits = torch.zeros(bins, dtype=torch.float64, requires_grad=True)
    losses.two_hot_loss(logits, torch.tensor(value, dtype=torch.float64)).backward()
    target = 1 / bins - logits.grad  # the gradient of a cross-entropy is softmax - target
    assert (target > 1e-12).sum() <= 2
    decoded = decode_reward(target.clamp(min=1e-300).log(), "symlog_bins")
    assert decoded.item() == pytest.approx(value, rel=1e-9, abs=1e-9)


def test_values_past_the_bins_go_to_the_end_bins():
    logits = torch.tensor([0.2, 0.3, 0.5]).log().expand(2, 3)
    found = losses.two_hot_loss(logits, torch.tensor([-1e30, 1e30]))
    assert found.tolist() == pytest.approx([-math.log(0.2), -math.log(0.5)])


@given(seeds, st.integers(2, 6), st.sampled_from([0.0, 0.6, 1.0]))
def test_a_lambda_return_is_the_mixture_of_n_step_returns(seed, length, mix):
    random = np.random.default_rng(seed)
    rewards, values = random.normal(size=(2, length))
    discounts = random.choice([0.0, 0.5, 0.9], length)

    def n_step(t, n):
        reach = np.cumprod([1, *discounts[t + 1 : t + n + 1]])
        return reach[:-1] @ rewards[t + 1 : t + n + 1] + reach[-1] * values[t + n]

    expected = [
        sum((1 - mix) * mix ** (n - 1) * n_step(t, n) for n in range(1, length - 1 - t))
        + mix ** (length - 2 - t) * n_step(t, length - 1 - t)
        for t in range(length - 1)
    ]
    inputs = (rewards, values, discounts, np.full(length, mix))
    found = losses.lambda_returns(*(torch.tensor(column)[:, None] for column in inputs))
    assert found[:, 0].tolist() == pytest.approx(expected)


def test_a_target_that_is_not_a_number_gives_a_loss_that_is_not():
    found = losses.two_hot_loss(torch.zeros(2, 3), torch.tensor([math.nan, 0]))
    assert found.tolist() == pytest.approx([math.nan, math.log(3)], nan_ok=True)


@given(seeds, st.sampled_from([0.0, 1.0, 3.0]))
def test_each_kl_moves_one_side_and_only_at_steps_above_the_free_nats(seed, free):
    q, p = np.random.default_rng(seed).dirichlet(np.ones(3), (2, 20, 4))
    kl = (q * np.log(q / p)).sum((1, 2))
    moving = (kl > free)[:, None, None]
    slopes = [(0 * q, moving * -q / p), (moving * (np.log(q / p) + 1), 0 * p)]
    sides = [torch.tensor(side, requires_grad=True) for side in (q, p)]
    for loss, expected in zip(losses.latent_losses(*sides, free_nats=free), slopes, strict=True):
        assert loss.tolist() == pytest.approx(np.maximum(kl, free))
        found = torch.autograd.grad(loss.sum(), sides, materialize_grads=True)
        assert np.stack(found) == pytest.approx(np.stack(expected))


@given(seeds, st.sampled_from([3, 40]))
def test_the_penalties_are_the_figures_that_the_audit_reports(seed, samples):
    z = correlated(seed, samples)
    assert losses.printed_tc_penalty(z).item() == pytest.approx(paper_total_correlation(z))
    expected = gaussian_total_correlation(z, shrinkage=1e-3)
    assert losses.corrected_tc_penalty(z).item() == pytest.approx(expected)


@given(seeds)
def test_shrinking_the_embeddings_lowers_only_the_printed_penalty(seed):
    z = correlated(seed)
    assert losses.printed_tc_penalty(z / 1000) < 0 < losses.printed_tc_penalty(z)
    assert losses.corrected_tc_penalty(z / 1000) == pytest.approx(losses.corrected_tc_penalty(z))


@pytest.mark.parametrize("penalty", [losses.printed_tc_penalty, losses.corrected_tc_penalty])
def test_a_dead_unit_leaves_the_gradient_finite(penalty):
    z = correlated(0).float()
    z[:, 0] = 0
    penalty(z.requires_grad_()).backward()
    assert z.grad.isfinite().all()
    assert z.grad[:, 1:].abs().sum() > 0
