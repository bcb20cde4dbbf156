"""What SAC's hand-written backward pass buys over autograd, simulator and replay included.

The rival is as quick as we could make it: batched twin critics, one pass through the actor, one
backward call and a fused Adam.
"""

import math
import time

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

from worldlemma import agents
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning

WARMUP, STEPS, TURNS = 200, 100, 7


def forward(weights, x):
    x = x.expand(len(weights[0]), -1, -1)
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = torch.baddbmm(bias, x, matrix).relu_()
    return torch.baddbmm(weights[-1], x, weights[-2])


def autograd_update(sac, generator):
    """An `update` on the same weights and the same random numbers."""
    networks = (sac.actor, sac.critics, sac.targets)
    actor, frozen, targets = ([x for layer in net.layers for x in layer] for net in networks)
    actor, critics, (log_alpha,) = (
        [x.detach().requires_grad_() for x in part]
        for part in (actor, frozen, [sac.log_temperature])
    )
    settings = sac.settings
    adam = torch.optim.Adam([*actor, *critics, log_alpha], settings.learning_rate, fused=True)

    def draw(features, noise):
        mean, log_std = forward(actor, features)[0].chunk(2, dim=1)
        log_std = log_std.clamp(-20, 2)
        u = mean + log_std.exp() * noise
        surprise = 0.5 * noise * noise + log_std + 2 * (u - softplus(2 * u))
        return u.tanh(), -surprise.sum(dim=1) - u.shape[1] * math.log(4 * math.sqrt(2 * math.pi))

    def update(batch):
        size, width = batch.actions.shape
        noise = torch.randn((2 * size, width), generator=generator)
        with torch.no_grad():
            alpha = log_alpha.exp()
            actions, log_density = draw(batch.next_features, noise[size:])
            value = forward(targets, torch.cat([batch.next_features, actions], 1)).amin(0)[:, 0]
            y = batch.rewards + settings.discount * batch.continues * (value - alpha * log_density)
        stored = forward(critics, torch.cat([batch.features, batch.actions], 1))
        actions, log_density = draw(batch.features, noise[:size])
        drawn = forward(frozen, torch.cat([batch.features, actions], 1)).amin(0)
        entropy = -log_density.mean()
        adam.zero_grad()
        ((stored - y[:, None]).square().mean() - alpha * entropy - drawn.mean()).backward()
        log_alpha.grad = entropy.detach() - sac.target_entropy
        adam.step()
        sac.targets.weights.lerp_(sac.critics.weights, settings.target_rate)

    return update


@pytest.mark.parametrize(
    ("task", "preset"), [("Pendulum-P", "small"), ("Hopper-P", "locomotion"), ("Hopper-P", "paper")]
)
def test_gain_over_autograd(benchmark, task, preset):
    config = agents.configure(task, preset, method="stack", warmup=WARMUP, noise=0.1)
    ours, theirs = (OnlineLearning(config, Interaction(config), torch.device("cpu")) for _ in "ab")
    theirs.agent.learner.update = autograd_update(theirs.agent.learner, theirs.agent.generator)

    def seconds(learning, steps):
        start = time.process_time()
        for _ in range(steps):
            learning.advance()
        return time.process_time() - start

    for learning in (ours, theirs):
        seconds(learning, WARMUP + 10)
    weights = [learning.agent.learner.actor.weights for learning in (ours, theirs)]
    assert (weights[0] - weights[1]).abs().mean() < 0.01 * config.sac.learning_rate
    our_times, their_times = [], []
    benchmark.pedantic(
        lambda: our_times.append(seconds(ours, STEPS)),
        setup=lambda: their_times.append(seconds(theirs, STEPS)),
        rounds=TURNS,
    )
    benchmark.extra_info["ratio"] = ratio = float(np.median(np.divide(their_times, our_times)))
    print(f"{preset}: {STEPS / np.median(our_times):.0f} steps/s, {ratio:.2f}x autograd's")
