"""SAC's losses as Haarnoja et al. write them, in float64, for the properties to compare with."""

import torch
from torch.distributions import Normal, TanhTransform

from worldlemma import agents
from worldlemma.agents.experience import Batch

SIZE, FEATURES, ACTIONS = 16, 5, 3
DISCOUNT, TEMPERATURE = 0.9, 0.7
CPU = torch.device("cpu")


def configured(*overrides):
    sac = [f"sac.discount={DISCOUNT}", f"sac.initial_temperature={TEMPERATURE}"]
    return agents.configure("Pendulum-P", "debug", overrides=[*sac, *overrides], noise=0.5)


def random_batch(generator):
    shapes = [(SIZE, FEATURES), (SIZE, ACTIONS), (SIZE,), (SIZE, FEATURES), (SIZE,)]
    batch = Batch(*(torch.randn(shape, generator=generator) for shape in shapes))
    continues = batch.continues.sigmoid() * (batch.continues > -0.5)
    return batch._replace(actions=batch.actions.tanh(), continues=continues)


def coming_noise(generator, *widths):
    """The normal draws that an update will make: the actor's, the next actions', and any more."""
    twin = generator.clone_state()
    return [torch.randn((SIZE, width), generator=twin) for width in (ACTIONS, ACTIONS, *widths)]


def close(found, wanted):
    """float32 against float64, relative to the largest entry."""
    found, wanted = torch.as_tensor(found).double(), torch.as_tensor(wanted).double()
    torch.testing.assert_close(found, wanted, rtol=0, atol=3e-5 * wanted.abs().max().item())


def gradient(loss, inputs):
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, inputs, retain_graph=True)])


def leaves(network):
    return [tensor.double().requires_grad_() for layer in network.layers for tensor in layer]


def apply(weights, *inputs, normalised=False):
    x = torch.cat(inputs, dim=1)
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = x @ matrix + bias
        if normalised:
            x = x - x.mean(-1, keepdim=True)
            x = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        x = x.relu()
    return x @ weights[-2] + weights[-1]


def draw(actor, features, noise):
    mean, log_std = apply(actor, features)[0].chunk(2, dim=1)
    law = Normal(mean, log_std.clamp(-20, 2).exp())
    raw = mean + law.scale * noise
    log_density = law.log_prob(raw) - TanhTransform().log_abs_det_jacobian(raw, raw.tanh())
    return raw.tanh(), log_density.sum(dim=1)


def losses_of(sac, batch, noise):
    """Each loss, with the weights that it trains. The batch's features may carry a gradient."""
    actor, critics, targets = leaves(sac.actor), leaves(sac.critics), leaves(sac.targets)
    s, a, r, next_s, continues = (tensor.double() for tensor in batch)
    log_alpha = sac.log_temperature.double().requires_grad_()

    def values(weights, features, actions):
        inputs = features[:, sac.critic_inputs]
        return apply(weights, inputs, actions, normalised=sac.settings.layer_norm)[..., 0]

    next_a, next_log_density = draw(actor, next_s[:, sac.actor_inputs], noise[1])
    first, second = values(targets, next_s, next_a)
    relied_on = {"lower": torch.minimum(first, second), "mean": (first + second) / 2}
    next_value = relied_on[sac.settings.bootstrap] - TEMPERATURE * next_log_density
    y = (r + DISCOUNT * continues * next_value).detach()
    new_a, log_density = draw(actor, s[:, sac.actor_inputs], noise[0])
    drawn = values(critics, s.detach(), new_a)
    return {
        "actor": ((TEMPERATURE * log_density - drawn.amin(0)).mean(), actor),
        "critics": (0.5 * (values(critics, s, a) - y).square().mean(1).sum(), critics),
        "temperature": (-log_alpha * (log_density.detach() - ACTIONS).mean(), [log_alpha]),
    }
