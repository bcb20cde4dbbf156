"""SAC's steps per second on noisy Hopper-P, beside Stable-Baselines3's at the same settings.

Both loops step the simulator, store the step and make one update. They take turns, so that a
change in the machine's load falls on both.
"""

import time

import numpy as np
import pytest
import torch

from worldlemma import agents, envs
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning

WARMUP, STEPS, TURNS = 200, 200, 3


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("width", [256, 64])
def test_steps_per_second(benchmark, device, one_thread, width):
    sb3 = pytest.importorskip("stable_baselines3")
    settings = [f"sac.hidden={width},{width}", "sac.target_entropy=none", f"warmup={WARMUP}"]
    config = agents.configure("Hopper-P", "paper", overrides=settings, method="raw", noise=0.1)
    ours = OnlineLearning(config, Interaction(config), torch.device(device))
    theirs = sb3.SAC(
        "MlpPolicy",
        envs.make_env("Hopper-P", noise=0.1),
        learning_rate=config.sac.learning_rate,
        batch_size=config.sac.batch_size,
        gamma=config.sac.discount,
        tau=config.sac.target_rate,
        learning_starts=WARMUP,
        policy_kwargs={"net_arch": [width, width]},
        device=device,
        seed=0,
    )

    def seconds(work, steps):
        clock = time.process_time if device == "cpu" else time.perf_counter
        start = clock()
        work(steps)
        if device == "cuda":
            torch.cuda.synchronize()
        return clock() - start

    def our_steps(steps):
        for _ in range(steps):
            ours.advance()

    def their_steps(steps):
        theirs.learn(steps, reset_num_timesteps=False)

    our_steps(WARMUP + 10)
    their_steps(WARMUP + 10)
    our_times, their_times = [], []
    benchmark.pedantic(
        lambda: our_times.append(seconds(our_steps, STEPS)),
        setup=lambda: their_times.append(seconds(their_steps, STEPS)),
        rounds=TURNS,
    )

    # Both did the work: Adam moves log α by about its rate in each of as many updates.
    our_alpha = ours.agent.learner.log_temperature.item()
    assert our_alpha == pytest.approx(theirs.log_ent_coef.item(), rel=0.05)
    ratio = float(np.median(np.divide(their_times, our_times)))
    rates = {"ours": STEPS / np.median(our_times), "sb3": STEPS / np.median(their_times)}
    benchmark.extra_info |= {"ratio": ratio, **rates}
    print(f"{width} wide: {rates['ours']:.0f} steps/s against {rates['sb3']:.0f}, {ratio:.1f}x")
    assert ratio >= 1.7
