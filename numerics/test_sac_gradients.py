"""SAC's update on each device. properties/mathematics/agents holds its gradients to autograd's."""

import pytest
import torch

from worldlemma import agents
from worldlemma.agents.sac import SAC, Batch

SIZE, FEATURES, ACTIONS = 32, 5, 3


def make(device):
    generator = torch.Generator().manual_seed(0)
    config = agents.configure("Pendulum-P", overrides=["sac.hidden=16,12", "sac.target_rate=0.005"])
    sac = SAC(FEATURES, ACTIONS, config, generator, torch.device(device))
    shapes = [(SIZE, FEATURES), (SIZE, ACTIONS), (SIZE,), (SIZE, FEATURES), (SIZE,)]
    batch = Batch(*(torch.randn(shape, generator=generator).to(device) for shape in shapes))
    return sac, batch._replace(
        actions=batch.actions.tanh(), continues=(batch.continues > 0).float()
    )


def test_the_targets_trail_the_critics(device):
    sac, batch = make(device)
    before = sac.critics.weights.clone()
    sac.update(batch)
    moved = sac.critics.weights - before
    assert moved.abs().max().item() == pytest.approx(1e-3, rel=1e-3)  # Adam's first step
    torch.testing.assert_close(sac.targets.weights, before + 0.005 * moved, rtol=0, atol=1e-7)


@pytest.mark.gpu
def test_cuda_gives_the_cpus_gradients_and_follows_it():
    gradients, actions = [], []
    for device in ("cpu", "cuda"):
        sac, batch = make(device)
        sac.fill_gradients(batch)
        gradients.append(torch.cat([sac.actor.weights.grad, sac.critics.weights.grad]).cpu())
        for _ in range(20):
            sac.update(batch)
        actions.append(sac.act(batch.features, explore=True).cpu())
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-5)  # float32 sums in another order
    torch.testing.assert_close(*actions, rtol=0, atol=2e-3)  # two Adam steps' worth
