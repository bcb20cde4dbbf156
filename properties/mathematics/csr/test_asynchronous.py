"""The diffusion model's losses, estimates and draws, against the equations written out.

The references draw the same noise as the model, from a generator with the same seed.
"""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from worldlemma import InputError
from worldlemma.csr.diffusion import losses, process
from worldlemma.csr.diffusion.asynchronous import AsynchronousDiffusion, diffusion_units, with_flag
from worldlemma.csr.diffusion.mixture import Mixture
from worldlemma.csr.diffusion.networks import score_network, seeded_weights

B, D, C = 300, 3, 2
KEPT = torch.tensor(np.cumprod([1, *(1 - np.linspace(1e-4, 0.02, 500))]))
LEVELS = (1 / KEPT - 1).sqrt()
close = partial(torch.testing.assert_close, rtol=2e-4, atol=1e-5, check_dtype=False)  # float32

with seeded_weights(0):
    DATA = 40 + torch.randn(B, D).double() * torch.tensor([3, 0.5, 0.2])
    CONDITION = torch.randn(B, C)
NOISE = torch.tensor([0.9, 0.1, 0.4]).double()


def luck():
    return torch.Generator().manual_seed(5)


def normal(like, generator):
    return torch.randn(like.shape, generator=generator, dtype=like.dtype)


def draw_steps(first, last, generator, power=1):
    return first + (torch.rand(B, generator=generator) ** power * (last + 1 - first)).long()


def score_matching(score, start, origin, steps, generator):
    """|φ(x_k) − ∇ log N(x_k; √a start, 1 − a)|², for ε and −ε; and 1 − a."""
    a = (KEPT[steps] / KEPT[origin]).to(start)[:, None]
    mean, offsets = a.sqrt() * start, (1 - a).sqrt() * normal(start, generator)
    errors = [score(mean + d, steps) + d / (1 - a) for d in (offsets, -offsets)]
    return torch.stack(errors).square().sum(2).mean(0), 1 - a[:, 0]


def printed(score, x, delta, stop, generator):
    estimate = (x - (1 - KEPT[delta]).sqrt() * normal(x, generator)) / KEPT[delta].sqrt()
    first = score_matching(score, estimate, 0, draw_steps(stop, 500, generator), generator)
    second = score_matching(score, x, 0, draw_steps(delta, 500, generator), generator)
    return first[0].mean() + second[0].mean()


def two_term(score, x, draws, delta, stop, generator):
    steps = draw_steps(min(stop, delta), delta, generator)
    below = score_matching(score, draws.detach(), 0, steps, generator)
    above = score_matching(score, x, delta, draw_steps(delta + 1, 500, generator, 2), generator)
    return sum((error * variance).mean() for error, variance in (below, above))


def descended(score, x, visited, generator):
    for k, following in itertools.pairwise(visited):
        beta = float(1 - KEPT[k] / KEPT[following])
        kick = beta**0.5 * normal(x, generator)
        x = (x + beta * score(x + kick / 2, torch.tensor([k] * len(x))) + kick) / (1 - beta) ** 0.5
    return x


def any_score(x, steps):
    return (0.3 * steps[:, None] - 2 * x).sin() - x


@pytest.mark.parametrize("options", [{}, {"early_stop": 7}, {"early_stop": 40}], ids=str)
def test_the_losses_are_score_matching_on_the_stated_steps(options):
    x, draws = DATA - 40, (DATA.flip(0) - 40).requires_grad_()
    schedule, stop = process.Schedule(), options.get("early_stop", 1)
    found = losses.printed_loss(any_score, x, schedule, delta=30, generator=luck(), **options)
    close(found, printed(any_score, x, 30, stop, luck()), rtol=1e-9)
    found = losses.two_term_loss(
        any_score, x, draws, schedule, delta=30, generator=luck(), **options
    )
    close(found, two_term(any_score, x, draws, 30, stop, luck()), rtol=1e-9)
    assert not found.requires_grad


@pytest.mark.parametrize(
    ("steps", "visited"), [(None, range(14, 3, -1)), (20, range(14, 3, -1)), (3, [14, 11, 7, 4])]
)
def test_the_reverse_process_takes_each_score_halfway_through_its_noise(steps, visited):
    found = process.reverse_process(
        any_score, DATA - 40, process.Schedule(), start=14, stop=4, generator=luck(), steps=steps
    )
    close(found, descended(any_score, DATA - 40, visited, luck()), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "valid"),
    [((2, 0.5, 0.5), True), ((1, 0.1, 0.2), False), ((2, 0, 0.2), False), ((2, 0.1, 1), False)],
)
def test_a_schedule_has_two_steps_or_more_with_variances_between_0_and_1(arguments, valid):
    if valid:
        assert process.Schedule(*arguments).alpha_bar.tolist() == [1, 0.5, 0.25]
    else:
        with pytest.raises(InputError):
            process.Schedule(*arguments)


def new_model(kind, loss="two-term", delta=30, **options):
    with seeded_weights(1):
        network = score_network(kind, D, C, hidden=5, components=2)
        for weight in network.parameters():
            weight.data += 0.2 * torch.randn(weight.shape)
    model = AsynchronousDiffusion(network, loss=loss, **options)
    if delta:
        model.calibrate(DATA, NOISE, delta)
    return model


SCALE = NOISE / LEVELS[30]
SCALED = ((DATA - DATA.mean(0)) / SCALE).float()


def score_of(model, condition=CONDITION, guidance=1):
    """The network's score is of x_k / √ᾱ_k."""

    def score(x, steps):
        root, level = (each[steps, None].float() for each in (KEPT.sqrt(), LEVELS))
        given, empty = (model.network(x / root, level, c) for c in (condition, 0 * condition))
        return (guidance * given + (1 - guidance) * empty) / root

    return score


def cleaned(score, x, visited, generator):
    x, last = descended(score, x, visited, generator), visited[-1]
    return (x + (1 - KEPT[last]) * score(x, torch.tensor([last] * len(x)))) / KEPT[last].sqrt()


@pytest.mark.parametrize("noise", [NOISE, 30 * NOISE, NOISE / 5])
def test_the_units_put_every_channels_noise_at_one_level_and_the_data_near_1(noise):
    spread = DATA[:9].numpy().std(0)
    share = min(1, np.mean((spread / noise.numpy()) ** 2) ** -0.5)
    delta = int((LEVELS - share).abs().argmin())
    model = new_model("mlp", delta=None)
    model.calibrate(DATA[:9], noise)
    assert model.delta == diffusion_units(DATA[:9], noise, None)[0] == delta
    close(model.noise_std, noise)
    close(model.network.spread * model.scale, torch.tensor(spread).maximum(noise))


def test_a_model_that_is_not_calibrated_keeps_the_datas_units():
    model, x = new_model("mlp", delta=None), DATA - 40
    assert (model.delta, model.early_stop, model.masking) == (1, 1, 0)
    expected = x + LEVELS[1] ** 2 * model.network(x.float(), LEVELS[1].float(), CONDITION)
    close(model.denoise(x, CONDITION) - x, expected - x, atol=1e-8)
    assert with_flag(CONDITION).tolist() == [[*row, 1] for row in CONDITION.tolist()]


@pytest.mark.parametrize("guidance", [0, 1, 2.5])
def test_denoising_is_one_tweedie_step_along_the_guided_score(guidance):
    model, x = new_model("mixture"), KEPT[30].sqrt() * SCALED
    expected = cleaned(score_of(model, guidance=guidance), x, [30], None)
    close(model.denoise(DATA, CONDITION, guidance) - DATA, (expected - SCALED) * SCALE)


def test_the_prediction_is_the_estimate_from_a_reading_that_says_nothing():
    model = new_model("mixture")
    expected = cleaned(score_of(model), 0 * SCALED, [500], None)
    close(model.predict(CONDITION) - DATA.mean(0), expected * SCALE)


@pytest.mark.parametrize(
    ("kind", "loss", "stop"),
    [
        ("mixture", "likelihood", 1),
        ("mixture", "two-term", 3),
        ("mlp", "two-term", 6),
        ("mlp", "two-term", 40),
        ("mlp", "printed", 6),
    ],
)
def test_each_loss_and_its_gradient_in_the_models_units(kind, loss, stop):
    model, generator = new_model(kind, loss, masking=0.4, early_stop=stop), luck()
    shown = CONDITION * (torch.rand(B, 1, generator=generator) >= 0.4)
    score, x, level = score_of(model, shown), KEPT[30].sqrt() * SCALED, LEVELS[30].float()
    present = DATA > 39.9 if loss == "likelihood" else None
    if loss == "likelihood":
        expected = -model.network.law(shown).log_density(SCALED, level, present).mean()
    elif loss == "printed":
        expected = printed(score, x, 30, stop, generator)
    else:
        if kind == "mixture":
            draws = model.network.law(shown).sample_posterior(SCALED, level, generator)
        else:
            draws = cleaned(score, x, range(30, min(stop, 30) - 1, -3), generator)
        expected = two_term(score, x, draws, 30, stop, generator)
    found = model.loss(DATA, CONDITION, luck(), present)
    close(found, expected)
    slopes = [
        torch.cat([g.flatten() for g in torch.autograd.grad(each, list(model.parameters()))])
        for each in (found, expected)
    ]
    close(*slopes, atol=1e-3 * slopes[1].abs().max())


@pytest.mark.parametrize(
    ("kind", "guidance", "stop"), [("mixture", 1, 490), ("mixture", 2, 1), ("mlp", 1, 1)]
)
def test_draws_come_down_the_reverse_process(kind, guidance, stop):
    model, condition, generator = new_model(kind, early_stop=stop), CONDITION[:2], luck()
    spread = (KEPT[500] * model.network.spread**2 + 1 - KEPT[500]).sqrt()
    x, score = spread * normal(SCALED[:2], generator), score_of(model, condition, guidance)
    with torch.no_grad():
        expected = cleaned(score, x, range(500, stop - 1, -1), generator)
    close(model.sample(condition, guidance, luck()) - DATA.mean(0), expected * SCALE, atol=1e-3)


def test_an_unguided_mixture_is_drawn_from_exactly():
    model = new_model("mixture")
    expected = model.network.law(CONDITION).sample(luck())
    close(model.sample(CONDITION, 1, luck()) - DATA.mean(0), expected * SCALE)


def test_posterior_draws_have_the_moments_that_tweedies_formulas_give():
    with seeded_weights(2):
        parts = [torch.randn(2, *shape).double() for shape in ((), (D,), (D,), (D,))]
    parts[2] = parts[2] ** 2
    law = Mixture(*(part.expand(20_000, *part.shape) for part in parts))
    one, level = Mixture(*(part[None] for part in parts)), torch.tensor(1.3).double()
    reading = torch.tensor([0.5, -1, 0.3]).double()

    def mean(reading):
        return reading + level**2 * one.score(reading[None], level)[0]

    draws = law.sample_posterior(reading.expand(20_000, -1), level, luck())
    covariance = level**2 * torch.autograd.functional.jacobian(mean, reading)
    close(draws.mean(0), mean(reading), atol=0.04)  # four sigma
    close(draws.T.cov(), covariance, atol=0.06)
    assert torch.equal(draws, law.sample_posterior(reading.expand(20_000, -1), level, luck()))
