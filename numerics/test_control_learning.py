"""Every method learns where it should, so that no comparison is won against a broken baseline."""

import numpy as np
import pytest
import torch

from properties.product.agents.toy_tasks import STEPS, task_id
from worldlemma import agents, envs
from worldlemma.agents.baselines.dmbp import DMBP
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning
from worldlemma.csr import Episode

BLIND = -STEPS / 3
"""The best return on the toy tasks without looking. The best with is 0."""

QUICK = ["steps=700", "warmup=300", "sac.discount=0.5", "sac.initial_temperature=0.02"]
QUICK += ["sac.learning_rate=3e-3", "sac.hidden=32,32", "sac.batch_size=64", "noise=0.02"]
QUICK += ["dmbp.first_updates=100", "frames=2", "recurrent.memory_dim=16"]
QUICK += ["recurrent.length=4", "recurrent.burn_in=2", "recurrent.learning_rate=0.01"]
QUICK += ["sac.entropy_per_action=-1", "sac.bootstrap=lower"]


def final_return(task, method, folder, device, *overrides):
    config = agents.configure(task_id(task), overrides=[*QUICK, *overrides], method=method)
    return agents.train(config, folder, device=device).returns[-1]


@pytest.mark.parametrize("method", ["raw", "stack", "dbc", "dmbp", "dmbp-clean", "csr-adm"])
def test_each_method_solves_a_task_that_needs_no_memory(method, tmp_path, device):
    assert final_return("Match", method, tmp_path, device) > 0.1 * BLIND


def test_a_stack_and_a_recurrent_sac_remember_what_raw_observations_cannot(tmp_path, device):
    assert final_return("Recall", "stack", tmp_path / "stack", device) > 0.15 * BLIND
    longer = "steps=1000", "sac.policy_rate=0.1"  # it has to learn what a stack is given
    assert final_return("Recall", "recurrent", tmp_path / "lstm", device, *longer) > 0.15 * BLIND
    # Only the first step in five can be answered from the present cue.
    assert final_return("Recall", "raw", tmp_path / "raw", device) < 0.7 * BLIND


@pytest.mark.parametrize(("task", "value"), [("Sudden", 1.0), ("Endless", 1 / (1 - 0.5))])
def test_values_stop_at_termination_and_not_at_a_time_limit(task, value, device):
    settings = [*QUICK, "sac.initial_temperature=1e-6", "sac.target_rate=0.1", "noise=0"]
    config = agents.configure(task_id(task), overrides=settings, method="raw")
    learning = OnlineLearning(config, Interaction(config), torch.device(device))
    for _ in range(600):
        learning.advance()
    # Taking the time limit for an ending would give 1 / (1 - 0.5 · 4/5) = 1.67 in place of 2.
    assert learning.agent.learner.metrics()["sac/value"] == pytest.approx(value, rel=0.03)


def test_dmbp_denoises_better_than_shrinking_each_channel(device):
    rollouts = envs.random_rollouts("LinearGaussian", episodes=50, noise=0.5)
    episodes = [Episode(r.observations, r.actions[:-1], r.rewards[:-1], False) for r in rollouts]
    config = agents.configure("LinearGaussian", noise=0.5, overrides=["dmbp.first_updates=450"])
    dmbp = DMBP(2, 2, config, torch.device(device))
    dmbp.learn(episodes[:30], None)
    clean = np.array([rollout.clean_observations for rollout in rollouts[30:]])
    denoised = np.array([encoded.features for encoded in dmbp.encode(episodes[30:])])
    shrinkage_error = 1 / (1 / clean.var() + 1 / 0.5**2)
    assert np.mean((denoised - clean) ** 2) < 0.8 * shrinkage_error


@pytest.mark.long
def test_csr_adm_swings_the_pendulum_up_from_noisy_positions(tmp_path):
    """Half of a default run. Blind policies earn about -1200."""
    config = agents.configure("Pendulum-P", steps=8000, seed=1, final_episodes=20)
    assert agents.train(config, tmp_path, device="cpu").returns[-1] > -700
