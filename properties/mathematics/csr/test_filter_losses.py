"""The learned metric, the filter as printed, the two priors and the optimiser, each written out."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

from worldlemma import InputError
from worldlemma.csr.arrays import weights_of
from worldlemma.csr.diffusion.asynchronous import SCHEDULE, AsynchronousDiffusion
from worldlemma.csr.diffusion.networks import score_network, seeded_weights
from worldlemma.csr.filter.metric import MetricLearner
from worldlemma.csr.filter.model import Batch
from worldlemma.csr.filter.printed import PrintedModel
from worldlemma.csr.filter.priors import FreeFormPrior, MixturePrior
from worldlemma.csr.filter.settings import Settings
from worldlemma.csr.training import Descent, annealed, learning
from worldlemma.csr.units import Units

close = partial(torch.testing.assert_close, rtol=2e-4, atol=1e-5, check_dtype=False)  # float32


def luck():
    return torch.Generator().manual_seed(5)


def disturbed(module, size=0.3):
    for weight in module.parameters():
        weight.data += size * torch.randn(weight.shape)
    return module


def gradient(loss, weights):
    slopes = torch.autograd.grad(loss, list(weights), retain_graph=True, materialize_grads=True)
    return torch.cat([slope.flatten() for slope in slopes])


def cheapest_first(supply, demand, costs):
    supply, demand, total = supply.tolist(), demand.tolist(), 0
    for cost, i, j in sorted((costs[i, j].item(), i, j) for i, j in product(range(3), repeat=2)):
        moved = min(supply[i], demand[j])
        supply[i], demand[j], total = supply[i] - moved, demand[j] - moved, total + cost * moved
    return total


@pytest.mark.parametrize(("kinds", "tried"), [(2, 2), (8, 8), (9, 3)])
def test_the_learned_metric_descends_towards_one_step_of_the_operator(kinds, tried):
    """Over every action if there are up to eight, and otherwise over three."""
    with seeded_weights(0):
        learner = disturbed(MetricLearner(4, 2, hidden=6, causal_dim=5, c_t=0.7), 0.6)
        reward_model, (memory, following) = disturbed(torch.nn.Linear(6, 1)), torch.randn(2, 9, 4)
        actions = 2 * torch.randn(kinds, 2)[torch.arange(9) % kinds]
    weights = [*learner.parameters(), *reward_model.parameters(), following.requires_grad_()]

    def model(row, action):
        situation = torch.cat([memory[row], action])
        atoms = learner.transition(situation).view(3, 6)
        return reward_model(situation).item(), atoms[:, 0].softmax(0), atoms[:, 1:]

    transition, codes = 0, learner.embed(memory)
    for row, code in enumerate(learner.embed(following).detach()):
        _, chances, places = model(row, actions[row])
        errors = (places - code).square().sum(1)
        transition += errors.min() + 0.005 * errors.mean() - 0.5 * chances[errors.argmin()].log()
    laws, squares = [[model(row, a) for a in actions[:tried]] for row in range(9)], []
    for i, j in product(range(9), range(1, 5)):
        target = max(
            0.3 * abs(r - other_r) + 0.7 * cheapest_first(p, other_p, torch.cdist(x, other_x))
            for (r, p, x), (other_r, other_p, other_x) in zip(
                laws[i], laws[(i + j) % 9], strict=True
            )
        )
        squares.append(((codes[i] - codes[(i + j) % 9]).norm() - target) ** 2)
    found = learner.losses(memory, actions, following, reward_model)
    for name, loss in {"transition": transition / 9, "bisimulation": sum(squares) / 36}.items():
        close(found[name], loss)
        close(gradient(found[name], weights), gradient(loss, weights), atol=1e-4)


def printed(**options):
    sizes = {"obs_dim": 2, "action_dim": 1, "memory_dim": 5, "hidden_dim": 6, "causal_dim": 3}
    with seeded_weights(0):
        model = PrintedModel(Settings(**sizes, variant="paper", score="mlp", **options), luck())
        data = torch.randn(2, 40, 2).double(), torch.randn(2, 40, 1), torch.randn(2, 40).double()
        return disturbed(model), *data


def condition(latents, actions):
    return torch.cat([latents, actions, torch.ones_like(actions)], -1)


@pytest.mark.parametrize(
    ("options", "deltas"),
    [
        ({}, (2, 2)),
        ({"noise_std": (0.3, 0.7)}, (104, 104)),
        ({"noise_std": 0.5, "reward_noise_std": 1.0}, (104, 184)),
        ({"noise_std": 0.5, "delta": 9}, (9, 9)),
    ],
)
def test_as_printed_delta_is_given_or_follows_from_the_noise(options, deltas):
    model, *_ = printed(**options)
    denoisers = model.observation_denoiser, model.reward_denoiser
    assert [(d.delta, d.masking, d.loss_kind) for d in denoisers] == [
        (k, 0.5, "printed") for k in deltas
    ]


@torch.no_grad()
def test_as_printed_the_state_is_one_tweedie_step_on_the_latent():
    model, seen, actions, rewards = printed(noise_std=0.5)
    latents, denoiser = model.encoder(model.lstm(seen.float())[0]), model.observation_denoiser
    given = condition(latents.roll(1, 1), actions) * (torch.arange(40) > 0)[:, None]
    expected = denoiser.denoise(latents.flatten(0, 1), given.flatten(0, 1)).view(2, 40, 3)
    first = model(torch.zeros(2, sum(model.state_sizes)), seen[:, :9], actions[:, :9], None)
    second = model(first.state, seen[:, 9:], actions[:, 9:], None)
    close(torch.cat([first.features, second.features], 1), expected)
    close(model.codes(second.latents), latents[:, 9:])
    noise = torch.randn(2, 9, 2, generator=luck(), dtype=torch.float64)
    close(first.denoised, seen[:, :9] - SCHEDULE.std(104) * noise)  # Eq. 3 adds noise
    assert (first.std.shape, bool(first.accepted.all())) == ((2, 9, 0), True)
    given = condition(latents[:, -1], actions[:, 0])
    expected = denoiser.predict(given), model.reward_denoiser.predict(given)[:, 0]
    close(model.anticipate(second.state, actions[:, 0]), expected)
    found = model.denoise_rewards(latents[:, -1], actions[:, 0], rewards[:, 0])
    close(found, model.reward_denoiser.denoise(rewards[:, :1], given)[:, 0])
    plain, *_ = printed(denoise_observations=False)
    found = plain(0 * first.state, seen, actions, None)
    close((found.features, found.denoised), (latents, seen))
    with pytest.raises(InputError, match="missing"):
        model(first.state, seen * torch.nan, actions, None)


@pytest.mark.parametrize("bisimulation", [True, False])
def test_as_printed_the_losses_are_equations_7_8_and_10_with_nothing_detached(bisimulation):
    (model, seen, actions, rewards), generator = printed(bisimulation=bisimulation), luck()
    observed = torch.arange(40) < torch.tensor([[40], [30]])
    steps = torch.tensor([(n, t) for n in range(2) for t in range(39) if observed[n, t + 1]])
    n, t = steps[torch.randperm(68, generator=generator)[:64]].T
    latents = model.encoder(model.lstm(seen.float())[0])
    given = condition(latents[n, t], actions[n, t])
    pairs = (
        (model.observation_denoiser, latents[n, t + 1]),
        (model.reward_denoiser, rewards[n, t, None]),
    )
    expected = [denoiser.loss(outcome, given, generator) for denoiser, outcome in pairs]
    if bisimulation:
        expected += [(d.predict(given) - outcome).square().sum() / 2 / 64 for d, outcome in pairs]
    batch = Batch(seen, actions, rewards, observed, observed, None)
    found = model.losses(batch, luck())
    assert list(found) == ["observation", "reward", "transition", "reward_model"][: len(expected)]
    for loss, due in zip(found.values(), expected, strict=True):
        close(loss, due)
        slope = gradient(due, model.parameters())
        close(gradient(loss, model.parameters()), slope, atol=1e-5 * slope.abs().max())
    assert model.losses(batch._replace(observed=observed & (torch.arange(40) < 1)), None) == {}


def diffusion(kind, dim):
    with seeded_weights(0):
        model = AsynchronousDiffusion(
            disturbed(score_network(kind, dim, 2, hidden=4, components=3), 0.1), loss="two-term"
        )
        data = 3 + torch.randn(30, dim).double()
        model.calibrate(data, torch.linspace(0.3, 0.9, dim).double())
        return model, torch.randn(4, 2), torch.randn(4, dim)


@torch.no_grad()
def test_the_mixtures_forecast_is_its_mean_and_variance_and_its_shrinkage_the_scores_slope():
    model, given, readings = diffusion("mixture", 3)
    model.network.base[0, 4] = (
        20  # a spread beyond its ceiling, in a component with next to no weight
    )
    model.network.base[0, 0] = -16
    law, prior = model.network.law(given), MixturePrior(weights_of(model, as_numpy=False), given)
    chances = law.logits.softmax(-1)[..., None]
    mean = (chances * law.means).sum(1)
    second = (chances * (law.means**2 + law.variances + law.factors**2)).sum(1)
    close(prior.forecast(), (mean / model.level, (second - mean**2) / model.level**2))
    model.network.base[:, 0] = torch.tensor([-200.0, 0, -200])
    prior = MixturePrior(weights_of(model, as_numpy=False), given)
    belief = prior.given(readings, readings == readings)
    close(belief.shrinkage, 1 - belief.variance)


@pytest.mark.parametrize("dim", [3, 10])
def test_a_free_form_prior_takes_the_scores_slope_in_up_to_eight_groups(dim):
    model, given, readings = diffusion("mlp", dim)
    prior, present = FreeFormPrior(model, given), readings < 0.8
    mean, spread = (
        (model.predict(given) - model.centre) / model.noise_std,
        model.network.spread / model.level,
    )
    close(prior.forecast(), (mean, spread.square().expand(4, -1)))

    def change(points):
        clean = model.denoise(model.centre + points * model.noise_std, given)
        return (clean - model.centre) / model.noise_std - points

    points, groups = torch.where(present, readings, mean), torch.arange(dim) % 8
    nudged = [change(points + 0.05 * (groups == groups[d]))[:, d] for d in range(dim)]
    slope = (torch.stack(nudged, 1) - change(points)) / 0.05
    belief = prior.given(readings, present)
    close(belief.change, change(points) + mean * ~present)
    close(belief.shrinkage, (-slope).clamp(1e-3, 1), atol=1e-4)
    close(belief.variance, torch.where(present, (1 + slope).clamp(min=0), spread**2), atol=1e-4)


def test_descent_is_adam_on_gradients_clipped_to_length_5():
    layer = torch.nn.Linear(2, 1, bias=False)
    descent, weight, moments = Descent(layer), layer.weight.detach()[0].double(), [0, 0]
    for t, slope in enumerate(torch.tensor([[30.0, -40], [1, 2], [-2, 0.5]]), start=1):
        if t == 3:  # as after a load
            stored, descent = descent.moments(), Descent(layer)
            descent.restore(stored)
        with torch.inference_mode(), learning():
            descent.step(layer(slope).sum(), 0.1 * t)
        slope = slope * min(1, 5 / slope.norm())
        moments = 0.9 * moments[0] + 0.1 * slope, 0.99 * moments[1] + 0.01 * slope**2
        weight = weight - 0.1 * t * moments[0] / (1 - 0.9**t) / (moments[1] / (1 - 0.99**t)).sqrt()
        close(layer.weight[0], weight)
    with pytest.raises(InputError, match="not finite"):
        descent.step(layer(slope * torch.inf).sum(), 0.1)
    close(layer.weight[0], weight)
    assert [annealed(3, update, 6) for update in (0, 2, 6)] == pytest.approx(
        [3, 0.06 + 2.94 * 0.75, 0.06]
    )


def test_units_skip_gaps_and_leave_a_constant_channel_at_scale_1():
    rows = np.array(
        [
            [1, 0.1, np.nan, 1e9, 4],
            [np.nan, 0.1, np.nan, 1e9 + 1, np.nan],
            [5, 0.1, np.nan, 1e9, np.nan],
        ]
    )
    units, values = Units(5), torch.arange(5.0).double()
    close(units(values), values)
    units.calibrate(rows)
    assert units.centre.tolist() == pytest.approx([3, 0.1, 0, 1e9 + 1 / 3, 4], rel=1e-15)
    assert units.scale.tolist() == pytest.approx([2, 1, 1, 2**0.5 / 3, 1])
    close(units(units.restore(values)), values)
