"""SAC's steps per second on noisy Hopper-P, beside its peers' at the same settings.

The peers are Stable-Baselines3 and, if it is installed, SBX (`pip install sbx-rl`). Both loops step
the same simulator, store the step and make one update. They take turns, so that a change in the
machine's load falls on both. Compiling is not timed.
"""

import time

import numpy as np
import pytest
import torch

from numerics.sac_reference import assert_regresses_on_the_specs_target
from worldlemma import agents, envs
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning

WARMUP, STEPS, TURNS = 200, 200, 5


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def log_temperature(peer):
    """Reading it waits for JAX, which works in the background."""
    if hasattr(peer, "ent_coef_state"):
        return float(peer.ent_coef_state.params["log_ent_coef"])
    return peer.log_ent_coef.item()


@pytest.mark.parametrize("width", [256, 64])
@pytest.mark.parametrize(("peer", "least"), [("stable_baselines3", 1.7), ("sbx", 1.0)])
def test_steps_per_second(benchmark, device, one_thread, width, peer, least):
    library = pytest.importorskip(peer)
    if (peer, device) == ("sbx", "cuda") and pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    settings = [f"sac.hidden={width},{width}", "sac.target_entropy=none", f"warmup={WARMUP}"]
    config = agents.configure("Hopper-P", "paper", overrides=settings, method="raw", noise=0.1)
    ours = OnlineLearning(config, Interaction(config), torch.device(device))
    theirs = library.SAC(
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
        log_temperature(theirs)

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
    assert our_alpha == pytest.approx(log_temperature(theirs), rel=0.05)
    batch = ours.transitions.sample(config.sac.batch_size, np.random.default_rng(0))
    assert_regresses_on_the_specs_target(ours.agent.learner, batch)
    ratio = float(np.median(np.divide(their_times, our_times)))
    rates = {"ours": STEPS / np.median(our_times), peer: STEPS / np.median(their_times)}
    benchmark.extra_info |= {"ratio": ratio, **rates}
    print(f"{width} wide: {rates['ours']:.0f} steps/s against {rates[peer]:.0f}, {ratio:.1f}x")
    assert ratio >= least
