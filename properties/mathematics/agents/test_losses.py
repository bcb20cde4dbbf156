"""SAC's target and losses, and the baselines' losses, on cases whose values are known exactly."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, TanhTransform

from worldlemma import agents
from worldlemma.agents.baselines.dbc import DBC, bisimulation_loss
from worldlemma.agents.baselines.dmbp import DMBP
from worldlemma.agents.sac import SAC, Batch, soft_target

SIZE, FEATURES, ACTIONS = 16, 4, 2
DISCOUNT, TEMPERATURE = 0.9, 0.7
CPU = torch.device("cpu")
numbers = st.floats(-100, 100)


def configured(*overrides):
    sac = [f"sac.discount={DISCOUNT}", f"sac.initial_temperature={TEMPERATURE}"]
    return agents.configure("Pendulum-P", "debug", overrides=[*sac, *overrides], noise=0.5)


def make(kind, *overrides):
    generator = torch.Generator().manual_seed(0)
    learner = kind(FEATURES, ACTIONS, configured(*overrides), generator, CPU)
    shapes = [(SIZE, FEATURES), (SIZE, ACTIONS), (SIZE,), (SIZE, FEATURES), (SIZE,)]
    batch = Batch(*(torch.randn(shape, generator=generator) for shape in shapes))
    batch = batch._replace(actions=batch.actions.tanh(), continues=(batch.continues > 0).float())
    noise = torch.randn((2 * SIZE, ACTIONS), generator=generator.clone_state())
    return learner, batch, noise.double()


def close(found, wanted):
    """float32 against float64, relative to the largest entry."""
    found, wanted = torch.as_tensor(found).double(), torch.as_tensor(wanted).double()
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-5 * wanted.abs().max().item())


@given(numbers, numbers, numbers, numbers, st.floats(0, 1), st.floats(0, 10))
def test_the_target_is_the_reward_at_termination_and_otherwise_bootstraps_on_the_lower_critic(
    reward, first, second, log_density, discount, temperature
):
    columns = [reward] * 2, [0, 1], [[first] * 2, [second] * 2], [log_density] * 2
    tensors = (torch.tensor(column, dtype=torch.float64) for column in columns)
    ended, ongoing = soft_target(*tensors, discount=discount, temperature=temperature).tolist()
    assert ended == reward
    future = min(first, second) - temperature * log_density
    assert ongoing == pytest.approx(reward + discount * future, abs=1e-10)


def leaves(network):
    return [tensor.double().requires_grad_() for layer in network.layers for tensor in layer]


def apply(weights, *inputs):
    x = torch.cat(inputs, dim=1)
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = (x @ matrix + bias).relu()
    return x @ weights[-2] + weights[-1]


def draw(actor, features, noise):
    mean, log_std = apply(actor, features)[0].chunk(2, dim=1)
    law = Normal(mean, log_std.clamp(-20, 2).exp())
    raw = mean + law.scale * noise
    log_density = law.log_prob(raw) - TanhTransform().log_abs_det_jacobian(raw, raw.tanh())
    return raw.tanh(), log_density.sum(dim=1)


def textbook(sac, batch, noise):
    """Each loss of Haarnoja et al., with the tensors that it trains."""
    actor, critics, targets = leaves(sac.actor), leaves(sac.critics), leaves(sac.targets)
    s, a, r, next_s, continues = (tensor.double() for tensor in batch)
    log_alpha = sac.log_temperature.double().requires_grad_()
    next_a, next_log_density = draw(actor, next_s, noise[SIZE:])
    next_value = apply(targets, next_s, next_a)[..., 0].amin(0) - TEMPERATURE * next_log_density
    y = torch.where(continues > 0, r + DISCOUNT * next_value, r).detach()
    critic_loss = 0.5 * (apply(critics, s.requires_grad_(), a)[..., 0] - y).square().mean(1).sum()
    new_a, log_density = draw(actor, s, noise[:SIZE])
    actor_loss = (TEMPERATURE * log_density - apply(critics, s, new_a)[..., 0].amin(0)).mean()
    return {
        "actor": (actor_loss, actor),
        "critics": (critic_loss, critics),
        "temperature": (-log_alpha * (log_density.detach() - ACTIONS).mean(), [log_alpha]),
        "features": (critic_loss, [s]),
    }


def gradient(loss, inputs):
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, inputs, retain_graph=True)])


@pytest.mark.parametrize("hidden", ["16", "16,12", "8,16,12"])
@pytest.mark.parametrize("saturated", [False, True])
def test_sacs_losses_and_gradients_are_the_textbooks(hidden, saturated):
    sac, batch, noise = make(SAC, f"sac.hidden={hidden}")
    sac.targets.weights.mul_(1.3)
    sac.critics.layers[-1][1].zero_()  # so that each critic is the lower one somewhere
    if saturated:  # one action pinned at 1, and another's spread at its upper limit
        sac.actor.layers[-1][1][0, 0, [0, ACTIONS + 1]] = torch.tensor([30.0, 5.0])
    assert 0 < batch.continues.mean() < 1

    at_features = sac.fill_gradients(batch).flatten()

    losses = textbook(sac, batch, noise)
    close(sac.actor.weights.grad, gradient(*losses["actor"]))
    close(sac.critics.weights.grad, gradient(*losses["critics"]))
    close(sac.log_temperature.grad[None], gradient(*losses["temperature"]))
    close(at_features, gradient(*losses["features"]))
    close(sac.metrics()["sac/actor_loss"], losses["actor"][0])
    close(sac.metrics()["sac/critic_loss"], losses["critics"][0])


@pytest.mark.parametrize(("target", "direction"), [(5, 1), (-5, -1)])
def test_the_temperature_moves_the_entropy_towards_its_target(target, direction):
    sac, batch, _ = make(SAC, f"sac.target_entropy={target}")
    sac.update(batch)
    step = sac.log_temperature.item() - math.log(TEMPERATURE)
    assert step == pytest.approx(direction * sac.settings.learning_rate, rel=1e-3)  # Adam's first


def test_dbcs_loss_vanishes_on_the_metric_and_moves_only_the_latents():
    # The rewards differ by 1, and the next latents' laws by W_2 = |(3, 0, 0, 4)| = 5.
    rewards = torch.tensor([0.0, 1.0])
    mean = torch.tensor([[0.0, 0.0], [3.0, 0.0]], requires_grad=True)
    std = torch.tensor([[1.0, 1.0], [1.0, 5.0]])
    latents = torch.tensor([[0.0, 0.0], [2.0, -1.5]], requires_grad=True)
    assert bisimulation_loss(latents, rewards, mean, std, discount=0.5) == 0
    loss = bisimulation_loss(2 * latents, rewards, mean, std, discount=0.5)
    loss.backward()
    assert loss == 3.5**2
    assert mean.grad is None
    assert latents.grad.abs().min() > 0


def test_dbcs_encoder_learns_from_the_critics_and_its_three_losses_but_not_the_actor():
    dbc, batch, noise = make(DBC, "dbc.bisimulation_weight=3")
    for weight in dbc.encoder.parameters():  # so that it differs from its average
        weight.data.mul_(1.2)
    z, next_z = dbc.encoder(batch.features), dbc._target_encoder(batch.next_features)
    encoded = batch._replace(features=z.detach(), next_features=next_z)
    from_critics = gradient(*textbook(dbc, encoded, noise)["features"]).view_as(z).float()
    mean, std, reward = dbc.model(z, batch.actions)
    size, miss = z.shape[1], (next_z - mean).detach().abs()
    apart = [
        (z[i] - z[i - 1]).abs().mean()
        - (batch.rewards[i] - batch.rewards[i - 1]).abs()
        - DISCOUNT * torch.cat([mean[i] - mean[i - 1], std[i] - std[i - 1]]).detach().norm() / size
        for i in range(SIZE)
    ]
    losses = {
        "bisimulation": torch.stack(apart).square().mean(),
        "dynamics": ((mean - next_z) ** 2 + (std - math.sqrt(math.pi / 2) * miss) ** 2).mean(),
        "reward": (reward - batch.rewards).square().mean(),
    }
    total = 3 * losses["bisimulation"] + losses["dynamics"] + losses["reward"]
    weights = [*dbc.encoder.parameters(), *dbc.model.parameters()]
    wanted = gradient(total + (z * from_critics).sum(), weights)

    dbc.update(batch)

    close(torch.cat([weight.grad.flatten() for weight in weights]), wanted)
    for name, loss in losses.items():
        close(dbc.metrics()[f"dbc/{name}_loss"], loss)


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_dmbps_loss_is_the_error_in_the_noise_with_its_reconstructions_fed_back(share):
    """In a world that stands still at 0, predict `share` of the change since the last state.

    In units of the noise level, the error e and the reconstruction x then follow
    e_m = share (ε_m - x_{m-1}) - ε_m and x_m = -e_m.
    """
    dmbp = DMBP(3, 1, configured("dmbp.history=2"), CPU)
    dmbp._predict_noise = lambda noisy, level, past, _: share * (noisy - past[:, :3]) / level
    twin = dmbp._generator.clone_state()
    torch.randint(len(dmbp._levels), (SIZE, 1), generator=twin)
    noise = torch.randn((SIZE, 4, 3), generator=twin).double().numpy()
    real = torch.arange(4) < torch.arange(SIZE)[:, None] % 4 + 1
    errors = [np.zeros((SIZE, 3))]
    for m in range(4):
        errors.append(share * (noise[:, m] + errors[-1]) - noise[:, m])
    wanted = np.square(errors[1:]).mean(axis=2).T[real.numpy()].mean()

    zeros = (torch.zeros(shape) for shape in [(SIZE, 6), (SIZE, 4, 3), (SIZE, 4, 1)])
    assert dmbp._unrolled_loss(*zeros, real.float()).item() == pytest.approx(wanted, abs=1e-6)
