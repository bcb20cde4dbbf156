"""SAC's targets and update on each device, against the spec's contracts.

properties/mathematics/agents holds its gradients to autograd's.
"""

import numpy as np
import pytest
import torch

import worldlemma_spec as spec
from numerics.sac_reference import assert_regresses_on_the_specs_target
from worldlemma import agents
from worldlemma.agents.baselines.frames import FrameStack
from worldlemma.agents.experience import Batch, Transitions
from worldlemma.agents.sac import SAC, soft_target
from worldlemma.csr import Episode

SIZE, FEATURES, ACTIONS = 32, 5, 3


def make(device, *overrides):
    generator = torch.Generator().manual_seed(0)
    config = agents.configure(
        "Pendulum-P", overrides=["sac.hidden=16,12", f"sac.batch_size={SIZE}", *overrides]
    )
    sac = SAC(FEATURES, ACTIONS, config, generator, torch.device(device))
    shapes = [(SIZE, FEATURES), (SIZE, ACTIONS), (SIZE,), (SIZE, FEATURES), (SIZE,)]
    batch = Batch(*(torch.randn(shape, generator=generator).to(device) for shape in shapes))
    return sac, batch._replace(
        actions=batch.actions.tanh(), continues=(batch.continues > 0).float()
    )


def test_the_target_keeps_its_contract(device):
    def target(rewards, next_q, next_log_probs, terminated, truncated, *, gamma, alpha):
        columns = rewards, ~terminated, next_q, next_log_probs
        tensors = (torch.tensor(x, dtype=torch.float32, device=device) for x in columns)
        return soft_target(*tensors, discount=gamma, temperature=alpha).cpu()

    result = spec.check(target, contract="sac_target")
    assert result.passed, result


def test_the_replays_transitions_keep_the_n_step_contract(device):
    def targets(rewards, next_values, terminated, truncated, *, gamma, n):
        """Each observation is its own value."""
        ends = np.flatnonzero((terminated | truncated)[:-1]) + 1
        episodes = [
            Episode(
                np.float32([0, *next_values[steps]])[:, None],
                np.zeros((len(steps), 1), np.float32),
                np.float32(rewards[steps]),
                bool(terminated[steps[-1]]),
            )
            for steps in np.split(np.arange(len(rewards)), ends)
        ]
        encoded = FrameStack(1, 1, frames=1).encode(episodes)
        replay = Transitions(episodes, encoded, len(rewards), torch.device(device))
        batch = replay.batch(replay.recent(len(rewards)), n, gamma)
        values = batch.next_features.T.expand(2, -1)
        columns = batch.rewards, batch.continues, values, values[0]
        return soft_target(*columns, discount=gamma, temperature=0).cpu()

    result = spec.check(targets, contract="n_step")
    assert result.passed, result


@pytest.mark.parametrize("bootstrap", ["lower", "mean"])
def test_the_critics_regress_on_the_specs_target(device, bootstrap):
    sac, batch = make(device, f"sac.bootstrap={bootstrap}")
    for _ in range(5):  # so that the averaged critics are not the critics
        sac.update(batch)
    assert_regresses_on_the_specs_target(sac, batch)


@pytest.mark.gpu
def test_cuda_gives_the_cpus_gradients_and_follows_it():
    gradients, actions = [], []
    for device in ("cpu", "cuda"):
        sac, batch = make(device)
        sac.update(batch)
        gradients.append(torch.cat([sac.actor.gradient, sac.critics.gradient]).cpu())
        for _ in range(20):
            sac.update(batch)
        actions.append(sac.act(batch.features, explore=True).cpu())
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-5)  # float32 sums in another order
    torch.testing.assert_close(*actions, rtol=0, atol=2e-3)  # two Adam steps' worth
