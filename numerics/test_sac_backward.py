"""What SAC's written-out backward pass buys over autograd, simulator and replay included.

The rival is SAC's own path for other devices, with the same batched critics and the same Adam.
"""

import time

import numpy as np
import pytest
import torch

from numerics.sac_reference import assert_regresses_on_the_specs_target
from worldlemma import agents
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning
from worldlemma.agents.sac.losses import Gradients

WARMUP, STEPS, TURNS = 200, 104, 7


@pytest.mark.parametrize(
    ("task", "preset"), [("Pendulum-P", "small"), ("Hopper-P", "locomotion"), ("Hopper-P", "paper")]
)
def test_gain_over_autograd(benchmark, task, preset):
    config = agents.configure(task, preset, method="stack", warmup=WARMUP, noise=0.1)
    ours, theirs = (OnlineLearning(config, Interaction(config), torch.device("cpu")) for _ in "ab")
    rival = theirs.agent.learner
    rival.gradients = Gradients(rival.gradients._networks, config.sac, slopes=False)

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
    batch = ours.transitions.sample(config.sac.batch_size, np.random.default_rng(0))
    for learning in (ours, theirs):
        assert_regresses_on_the_specs_target(learning.agent.learner, batch)
    benchmark.extra_info["ratio"] = ratio = float(np.median(np.divide(their_times, our_times)))
    print(f"{preset}: {STEPS / np.median(our_times):.0f} steps/s, {ratio:.2f}x autograd's")
