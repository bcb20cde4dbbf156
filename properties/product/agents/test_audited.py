"""What the auditor is given of a SAC checkpoint is the agent that acted."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from properties.product.agents.toy_tasks import MODEL_FREE, task_id
from worldlemma import InputError, agents, open_run, protocols
from worldlemma._core.run_folder import list_checkpoints, read_description
from worldlemma._core.tensors import pack, unpack, write_checkpoint
from worldlemma.agents.checkpoints import load_encoder
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.online import OnlineLearning
from worldlemma.agents.sac.losses import draw

pytestmark = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")

SAMPLE = Path(__file__).parents[2] / "samples" / "format-1" / "sac-run"
SETTINGS = ["warmup=43", "refresh_every=13", "filter.score=mlp", "dbc.frames=2", "dmbp.frames=2"]
SETTINGS += ["sac.layer_norm=true", "sac.policy_rate=0.1"]
IS_FIRST = torch.tensor([[True, False, False, True, False, False]] * 2)


@functools.cache
def trained(method):
    """The agent after 50 steps, and what its run.json would say."""
    config = agents.configure(task_id("Match"), "debug", method=method, overrides=SETTINGS)
    learning = OnlineLearning(config, Interaction(config), torch.device("cpu"))
    for _ in range(50):
        learning.advance()
    spaces = dataclasses.asdict(learning.world.spaces)
    return learning.agent, {"config": vars(config), "details": {"spaces": spaces}}


def audited(method, folder, change=lambda tensors: tensors):
    agent, description = trained(method)
    write_checkpoint(folder / "step.safetensors", change(agent.tensors()), {})
    return load_encoder(description, folder / "step.safetensors")


def played(agent):
    """Two clips of two episodes each: observations, the actions that led to them, and those that
    the agent took on seeing them."""
    observations = torch.randn((2, 6, 2), generator=torch.Generator().manual_seed(0))
    taken = []
    for t in range(6):
        if IS_FIRST[0, t]:
            agent.reset(2)
        taken.append(torch.from_numpy(agent.act(observations[:, t].numpy())) / 2 - 1)
    taken = torch.stack(taken, dim=1)
    return observations, taken.roll(1, dims=1), taken


def trace_of(model, observations, actions):
    is_first = IS_FIRST.to(observations.device)
    return model.trace(observations, actions, torch.zeros_like(actions[..., 0]), is_first)


@pytest.mark.parametrize("method", agents.METHODS)
@torch.no_grad()
def test_the_policy_at_a_traced_state_is_the_agents_own(method, tmp_path, device):
    agent, model = trained(method)[0], audited(method, tmp_path).to(device)
    observations, actions, taken = (tensor.to(device) for tensor in played(agent))
    trace = trace_of(model, observations, actions)
    states = trace.state.flatten(0, 1)
    close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-4)  # float32

    close(model.policy(states).base_dist.mean.tanh(), taken.flatten(0, 1))
    close(model.posterior(observations[:, 4], trace.context[:, 4]), trace.posterior[:, 4])
    close(model.encode(observations[:, 3]), trace.posterior[:, 3])
    assert model.value(states).isfinite().all()
    state, memory = model.observe(None, 0 * actions[:, 0], observations[:, 0])
    close(state, trace.state[:, 0])
    close(model.observe(memory, actions[:, 1], observations[:, 1])[0], trace.state[:, 1])
    assert (model.traits.discount, model.traits.entropy_in_value) == (0.98, True)
    has_model = method not in MODEL_FREE
    assert (trace.prior is not None) == (has_model and method != "reward-denoising")
    if has_model:
        close(model.predict_reward(states), trace.reward.flatten())
    else:
        assert (trace.reward, model.predict_reward(states)) == (None, None)
        assert model.imagine(states, taken.flatten(0, 1)) is None
    for part in (protocols.SequenceModel, protocols.Actor, protocols.Critic, protocols.Described):
        assert isinstance(model, part)


@pytest.mark.parametrize("method", ["stack", "dbc", "recurrent"])
@torch.no_grad()
def test_the_value_is_the_mean_of_the_learners_soft_target(method, tmp_path):
    agent, model = trained(method)[0], audited(method, tmp_path)
    state = trace_of(model, *played(agent)[:2]).state[:1, 2]
    sac, count = agent.learner, 40_000
    inputs = state[:, :-1].expand(count, -1)
    noise = torch.randn((count, 1), generator=torch.Generator().manual_seed(0))
    actions, log_density = draw(sac.policy(inputs[:, sac.actor_inputs])[0], noise)
    values = sac.critics(torch.cat([inputs[:, sac.critic_inputs], actions], dim=1)).amin(dim=0)
    soft = values[:, 0] - sac.log_temperature.exp() * log_density
    # 32 quantiles cut the tails a little. Without the bonus, the error is over 0.5.
    assert model.value(state).item() == pytest.approx(soft.mean().item(), abs=0.04)


@torch.no_grad()
def test_dbc_imagines_around_its_prior_and_with_its_reward(tmp_path):
    model = audited("dbc", tmp_path)
    observations, actions, _ = played(trained("dbc")[0])
    trace = trace_of(model, observations, actions)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        drawn = model.imagine(trace.state[0, 1].expand(4000, -1), actions[0, 2].expand(4000, -1))
    std = model.model(trace.state[0, 1:2, :-1], actions[0, 2:3])[1][0]
    scores = (drawn[:, :8] - trace.prior[0, 2]) / std
    assert scores.mean(0).abs().max() < 0.08  # 5 σ
    assert (scores.std(0) - 1).abs().max() < 0.06
    torch.testing.assert_close(model.predict_reward(drawn)[0], trace.reward[0, 2])


@pytest.mark.parametrize("method", ["raw", "dbc", "dmbp", "memory"])
def test_every_weight_is_in_the_module_and_may_be_nan(method, tmp_path):
    def spoiled(tensors):
        if "front_end.filter" in tensors:
            inner, metadata = unpack(tensors["front_end.filter"].numpy().tobytes())
            content = bytearray(pack(spoiled(inner), metadata))
            tensors = tensors | {"front_end.filter": torch.frombuffer(content, dtype=torch.uint8)}
        return {k: x * torch.nan if x.is_floating_point() else x for k, x in tensors.items()}

    model = audited(method, tmp_path, spoiled)
    assert all(weight.isnan().all() for weight in model.parameters())
    states = trace_of(model, *played(trained(method)[0])[:2]).state.flatten(0, 1)
    assert model.policy(states).sample().isnan().all()
    assert model.value(states).isnan().all()


@pytest.mark.parametrize("method", ["raw", "dbc", "dmbp-clean", "recurrent"])
def test_the_weights_that_are_used_move_with_the_module(method, tmp_path):
    double = audited(method, tmp_path).double()
    observations, actions, _ = (tensor.double() for tensor in played(trained(method)[0]))
    assert double.value(trace_of(double, observations, actions).state[:, 0]).dtype == torch.float64


def test_a_checkpoint_without_critics_has_a_policy_and_no_value():
    model = load_encoder(read_description(SAMPLE), list_checkpoints(SAMPLE)[400])
    observations = torch.ones((2, 6, 2))
    states = trace_of(model, observations, torch.zeros((2, 6, 1))).state[:, 0]
    own = agents.load_policy(SAMPLE).act(observations[:1, 0].numpy()) / 2
    np.testing.assert_allclose(
        model.policy(states).base_dist.mean.tanh()[:1].detach(), own, atol=1e-5
    )
    assert model.value(states) is None


def test_a_diverged_run_keeps_its_evidence_for_the_audit(tmp_path):
    settings = ["warmup=43", "sac.learning_rate=1e30"]
    config = agents.configure(task_id("Match"), "debug", method="raw", overrides=settings)
    for _ in range(2):  # a second attempt starts from the last sound state
        with pytest.raises(InputError, match=r"diverged.*worldlemma audit"):
            agents.train(config, tmp_path, device="cpu")
    run = open_run(tmp_path)
    (checkpoint,) = run.checkpoints
    states = trace_of(checkpoint.load(), torch.ones((2, 6, 2)), torch.zeros((2, 6, 1))).state[:, 0]
    assert not checkpoint.load().policy(states).sample().isfinite().any()
    assert len(run.replay.sample(4, 3, 0).observations) == 4
    assert "sac/critic_loss" in json.loads(
        (tmp_path / "metrics.jsonl").read_text().splitlines()[-1]
    )
    with pytest.raises(InputError, match="no finished run"):
        agents.read_result(tmp_path)
