"""SAC's hand-written gradients against autograd on the textbook losses."""

import pytest
import torch
from torch.distributions import Normal, TanhTransform

from worldlemma.agents.sac import SAC, Batch
from worldlemma.agents.settings import SACSettings, TrainConfig

SIZE, FEATURES, ACTIONS = 32, 5, 3


def make(device, hidden=(16, 12)):
    generator = torch.Generator().manual_seed(0)
    settings = SACSettings(hidden=hidden, discount=0.9, target_rate=0.005, initial_temperature=0.7)
    sac = SAC(
        FEATURES, ACTIONS, TrainConfig(task="", sac=settings), generator, torch.device(device)
    )
    shapes = [(SIZE, FEATURES), (SIZE, ACTIONS), (SIZE,), (SIZE, FEATURES), (SIZE,)]
    batch = Batch(*(torch.randn(shape, generator=generator).to(device) for shape in shapes))
    batch = batch._replace(actions=batch.actions.tanh(), continues=(batch.continues > 0).float())
    return sac, batch, generator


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


def textbook_gradients(sac, batch, noise):
    actor, critics, targets = leaves(sac.actor), leaves(sac.critics), leaves(sac.targets)
    s, a, r, next_s, continues = (tensor.double() for tensor in batch)
    log_alpha = sac.log_temperature.double().requires_grad_()
    alpha = log_alpha.exp().detach()
    next_a, next_log_density = draw(actor, next_s, noise[SIZE:])
    next_value = apply(targets, next_s, next_a)[..., 0].amin(0) - alpha * next_log_density
    y = (r + 0.9 * continues * next_value).detach()
    critic_loss = 0.5 * (apply(critics, s.requires_grad_(), a)[..., 0] - y).square().mean(1).sum()
    new_a, log_density = draw(actor, s, noise[:SIZE])
    actor_loss = (alpha * log_density - apply(critics, s, new_a)[..., 0].amin(0)).mean()
    alpha_loss = -log_alpha * (log_density.detach() - ACTIONS).mean()
    pairs = [
        (actor_loss, actor),
        (critic_loss, critics),
        (alpha_loss, [log_alpha]),
        (critic_loss, [s]),
    ]
    gradients = [torch.autograd.grad(loss, inputs, retain_graph=True) for loss, inputs in pairs]
    return [torch.cat([part.flatten() for part in parts]) for parts in gradients]


@pytest.mark.parametrize("hidden", [(16,), (16, 12), (8, 16, 12)])
@pytest.mark.parametrize("saturated", [False, True])
def test_gradients_are_those_of_the_textbook_losses(device, hidden, saturated):
    sac, batch, generator = make(device, hidden)
    sac.targets.weights.mul_(1.3)
    sac.critics.layers[-1][1].zero_()  # so that each critic is the lower one somewhere
    if saturated:  # one action pinned at 1, and another's spread at its upper limit
        sac.actor.layers[-1][1][0, 0, [0, ACTIONS + 1]] = torch.tensor([30.0, 5.0], device=device)
    noise = torch.randn((2 * SIZE, ACTIONS), generator=generator.clone_state()).to(device)

    at_features = sac.fill_gradients(batch).flatten()

    ours = [sac.actor.weights.grad, sac.critics.weights.grad, sac.log_temperature.grad[None]]
    for got, wanted in zip(
        [*ours, at_features], textbook_gradients(sac, batch, noise), strict=True
    ):
        # float32 against float64, relative to the largest entry
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2e-5 * wanted.abs().max())


def test_the_targets_trail_the_critics(device):
    sac, batch, _ = make(device)
    before = sac.critics.weights.clone()
    sac.update(batch)
    assert (sac.critics.weights - before).abs().max() == pytest.approx(1e-3, rel=1e-3)  # Adam's
    torch.testing.assert_close(
        sac.targets.weights, before + 0.005 * (sac.critics.weights - before), rtol=0, atol=1e-7
    )


@pytest.mark.gpu
def test_cuda_follows_the_cpu():
    actions = []
    for device in ("cpu", "cuda"):
        sac, batch, _ = make(device)
        for _ in range(20):
            sac.update(batch)
        actions.append(sac.act(batch.features, explore=True).cpu())
    torch.testing.assert_close(*actions, rtol=0, atol=2e-3)  # two Adam steps' worth
