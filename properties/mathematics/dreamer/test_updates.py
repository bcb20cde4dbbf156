"""One update of the trainer, against the objective written out a step and a clip at a time.

The references draw the same noise as the agent, from a copy of its generator. Both work in
float32, hence the tolerance.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn.utils import parameters_to_vector

from worldlemma.dreamer import losses
from worldlemma.dreamer.agent import Agent
from worldlemma.dreamer.config import PRESETS
from worldlemma.dreamer.layers import symlog
from worldlemma.dreamer.losses import two_hot_loss
from worldlemma.dreamer.model import decode_reward
from worldlemma.dreamer.rssm import State, sample_one_hot

T, B, A = 5, 3, 3
VECTOR, IMAGE = (2,), (8, 8, 1)
CONFIG = replace(
    PRESETS["debug"], envs=B, steps=B, checkpoint_every=B, batch=B, length=T, horizon=3
)
CONFIG = replace(CONFIG, discount=0.8, return_lambda=0.6, entropy=0.3, free_bits=0.0)

close = partial(pytest.approx, rel=1e-4, abs=1e-5)


def on_seeds(test):
    return settings(max_examples=3)(given(seed=st.integers(0, 2**31))(test))


def new_agent(seed, shape=VECTOR, **changes):
    """With every weight disturbed, so that no head is zero and the critic's copy differs."""
    config = replace(CONFIG, seed=seed, **changes)
    agent = Agent(config.model.architecture(shape, A), config, torch.device("cpu"))
    noise = torch.Generator().manual_seed(seed)
    for weight in agent.parameters():
        weight.detach().add_(0.3 * torch.randn(weight.shape, generator=noise))
    return agent


def new_clips(seed, shape=VECTOR):
    """The first clip crosses a termination, the second a truncation, and the third neither."""
    random = np.random.default_rng(seed)
    first, last, terminal = np.zeros((3, T, B), bool)
    last[2, 0] = terminal[2, 0] = first[3, 0] = last[1, 1] = first[2, 1] = True
    seen = random.integers(0, 256, (T, B, *shape))
    return {
        "observation": np.uint8(seen) if shape == IMAGE else np.float32(seen / 20 - 6),
        "action": np.float32(np.eye(A)[random.integers(A, size=(T, B))] * ~first[..., None]),
        "reward": np.float32(random.normal(size=(T, B)) * ~first),
        "is_first": first,
        "is_last": last,
        "is_terminal": terminal,
    }


def same_noise(agent):
    return torch.Generator().set_state(agent.generator.get_state())


def as_inputs(seen):
    return torch.tensor(seen) if seen.ndim == 2 else torch.tensor(seen).permute(0, 3, 1, 2) / 255


def observe(model, state, clips, t, noise):
    first = torch.tensor(clips["is_first"][t] | (t == 0))
    embedding = model.encode(as_inputs(clips["observation"][t]))
    return model.rssm.observe(state, torch.tensor(clips["action"][t]), embedding, first, noise)


def filtered(model, clips, noise):
    """The states and the posteriors, with time and batch as one axis."""
    state, steps = model.rssm.initial(B), []
    for t in range(T):
        state, posterior = observe(model, state, clips, t, noise)
        steps.append((*state, posterior))
    deter, stoch, posterior = map(torch.cat, zip(*steps, strict=True))
    return State(deter, stoch), posterior


def value(head, features):
    return decode_reward(head(features), "symlog_bins").detach()


def critic_loss(behaviour, features, target):
    logits = behaviour.critic(features)
    slow = value(behaviour.slow_critic, features)
    return two_hot_loss(logits, target) + two_hot_loss(logits, slow)


def gradient(loss, module):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    slopes = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    return torch.cat([slope.flatten() for slope in slopes]).numpy()


@pytest.mark.parametrize(
    ("shape", "decode_every", "reward_from"), [(VECTOR, 1, "posterior"), (IMAGE, 4, "prior")]
)
@on_seeds
def test_the_world_models_losses_are_its_likelihoods_and_kls(
    seed, shape, decode_every, reward_from
):
    agent = new_agent(seed, shape, decode_every=decode_every, reward_from=reward_from, free_bits=1)
    clips, model, noise = new_clips(seed, shape), agent.world_model, same_noise(agent)
    rows = {key: array.reshape(T * B, *array.shape[2:]) for key, array in clips.items()}
    states, posterior = filtered(model, clips, noise)
    prior, inputs = model.rssm.prior(states.deter), as_inputs(rows["observation"])
    if shape == IMAGE:
        errors = model.decoder(*states) - inputs
    else:
        errors = model.vector_decoder(states.features) - symlog(inputs)
    shown = torch.randperm(T * B, generator=noise)[::decode_every]
    rewarded = states
    if reward_from == "prior":
        rewarded = State(states.deter, sample_one_hot(prior, noise).flatten(1))
    kl = kl_divergence(Categorical(posterior), Categorical(prior)).sum(-1).clamp(min=1)
    survival = Bernoulli(logits=model.continue_head(states.features)[:, 0])
    expected = {
        "reconstruction": errors.square().flatten(1).sum(1)[shown],
        "reward": two_hot_loss(model.reward_head(rewarded.features), torch.tensor(rows["reward"])),
        "continuation": -survival.log_prob(torch.tensor(~rows["is_terminal"]).float()),
        "dynamics": kl,
        "representation": kl,
    }
    found = agent.losses(clips)
    for name, loss in expected.items():
        assert found[name].item() == close(loss.mean().item()), name


def test_each_loss_reaches_only_the_parts_that_it_should_train():
    agent = new_agent(0)
    model, behaviour = agent.world_model, agent.behaviour
    parts = {
        "encoder": model.vector_encoder,
        "cell": model.rssm.cell,
        "posterior": model.rssm.posterior_net,
        "prior": model.rssm.prior_net,
        "decoder": model.vector_decoder,
        "reward": model.reward_head,
        "continuation": model.continue_head,
        "actor": behaviour.actor,
        "critic": behaviour.critic,
    }
    state = {"encoder", "cell", "posterior"}
    expected = {
        "reconstruction": state | {"decoder"},
        "reward": state | {"reward"},
        "continuation": state | {"continuation"},
        "dynamics": state | {"prior"},  # through the earlier states that the prior reads
        "representation": state,
        "actor": {"actor"},
        "critic": {"critic"},
        "replay_critic": state | {"critic"},
    }
    terms = agent.losses(new_clips(0))
    for name, trained in expected.items():
        assert {key for key in parts if gradient(terms[name], parts[key]).any()} == trained, name
    assert not any(weight.requires_grad for weight in behaviour.slow_critic.parameters())


@pytest.mark.parametrize("spread", [0.0, 4.0])
@on_seeds
def test_imagination_gives_reinforce_and_the_critics_loss_on_lambda_returns(seed, spread):
    agent = new_agent(seed)
    model, behaviour, horizon = agent.world_model, agent.behaviour, CONFIG.horizon
    behaviour.spread.fill_(spread)
    with torch.no_grad():
        start, _ = filtered(model, new_clips(seed), agent.generator)
        noise, states, actions = same_noise(agent), [start], []
        for _ in range(horizon):
            actions.append(sample_one_hot(behaviour.policy(states[-1].features), noise))
            states.append(model.rssm.imagine(states[-1], actions[-1], noise))
        features = [state.features for state in states]
        discounts = [0.8 * model.continue_head(f)[:, 0].sigmoid() for f in features]
    values = [value(behaviour.critic, f) for f in features]
    returns = {horizon: values[horizon]}
    for t in reversed(range(horizon)):
        onward = 0.4 * values[t + 1] + 0.6 * returns[t + 1]
        returns[t] = value(model.reward_head, features[t + 1]) + discounts[t + 1] * onward
    low, high = np.percentile([returns[t] for t in range(horizon)], [5, 95])
    spread = 0.99 * spread + 0.01 * (high - low)
    alive = reach = (torch.arange(T * B) % 4 > 0).float()
    actor = critic = 0
    for t in range(horizon):
        policy = Categorical(0.99 * behaviour.actor(features[t]).softmax(-1) + 0.01 / A)
        advantage = (returns[t] - values[t]) / max(1, spread)
        gain = policy.log_prob(actions[t].argmax(-1)) * advantage + 0.3 * policy.entropy()
        actor -= (reach * gain).mean() / horizon
        critic += (reach * critic_loss(behaviour, features[t], returns[t])).mean() / horizon
        reach = reach * discounts[t + 1]

    found, first_returns = behaviour.imagination_losses(model, start, alive, agent.generator)
    assert first_returns.numpy() == close(returns[0].numpy())
    assert behaviour.spread.item() == close(spread)
    for name, loss in {"actor": actor, "critic": critic}.items():
        assert found[name].item() == close(loss.item()), name
        assert gradient(found[name], behaviour) == close(gradient(loss, behaviour)), name


@pytest.mark.parametrize("best", range(A))
def test_a_uniform_actor_moves_towards_the_action_that_is_rewarded(best, monkeypatch):
    config = replace(CONFIG, horizon=1)
    behaviour = Agent(config.model.architecture(VECTOR, A), config, torch.device("cpu")).behaviour
    features, rewards = torch.zeros(2, A, 24), torch.stack([torch.zeros(A), torch.eye(A)[best]])
    each_action_once = (features, torch.eye(A)[None], rewards, torch.ones(2, A))
    monkeypatch.setattr(behaviour, "_imagine", lambda *_: each_action_once)
    behaviour.imagination_losses(None, None, torch.ones(A), None)[0]["actor"].backward()
    # The expected reward is the best action's probability, 0.99 softmax + 0.01 / A.
    ascent = 0.99 * (np.eye(A)[best] - 1 / A) / A
    assert -behaviour.actor.output.bias.grad.numpy() == close(ascent)


@on_seeds
def test_replayed_returns_stop_at_terminations_and_bootstrap_at_truncations(seed):
    agent, clips = new_agent(seed), new_clips(seed)
    model, behaviour, noise = agent.world_model, agent.behaviour, same_noise(agent)
    found = agent.losses(clips)
    states, _ = filtered(model, clips, noise)
    torch.randperm(T * B, generator=noise)  # the frames to decode
    # Every second step, counting back from the last, is valued by imagining from it.
    chosen = torch.arange(T * B).view(T, B)[[0, 2, 4]].flatten()
    start = State(*(part[chosen].detach() for part in states))
    alive = torch.tensor(~clips["is_terminal"]).flatten()[chosen].float()
    imagined_losses, imagined = behaviour.imagination_losses(model, start, alive, noise)
    values = value(behaviour.critic, states.features).index_put((chosen,), imagined).view(T, B)

    def target(t, b):
        reward, arrival = float(clips["reward"][t + 1, b]), values[t + 1, b]
        if clips["is_terminal"][t + 1, b]:
            return torch.tensor(reward)
        if clips["is_last"][t + 1, b] or t + 2 == T:
            return reward + 0.8 * arrival
        return reward + 0.8 * (0.4 * arrival + 0.6 * target(t + 1, b))

    total = sum(
        critic_loss(behaviour, states.features[t * B + b], target(t, b))
        for t in range(T - 1)
        for b in range(B)
        if not clips["is_last"][t, b]
    )
    assert found["replay_critic"].item() == close(total.item() / ((T - 1) * B))
    assert found["critic"].item() == close(imagined_losses["critic"].item())


@pytest.mark.parametrize(("clip", "critic_rate"), [(1e9, None), (0.01, 0.07)])
def test_an_update_is_adam_on_the_clipped_gradient_of_the_weighted_losses(clip, critic_rate):
    weights = {"reward": 2, "continuation": 3, "dynamics": 5, "representation": 7, "tc": 0.2}
    changes = {f"{name}_weight": weight for name, weight in weights.items()}
    changes |= {"decoder_weight": 0.5, "gradient_clip": clip, "critic_learning_rate": critic_rate}
    changes |= {"learning_rate": 0.02, "behaviour_learning_rate": 0.03}
    weights |= {"reconstruction": 0.5, "actor": 1, "critic": 1, "replay_critic": 0.3}
    old, new, clips = new_agent(0, **changes), new_agent(0, **changes), new_clips(0)
    terms = old.losses(clips)
    total = sum(weight * terms[name] for name, weight in weights.items())
    logged = new.update(clips)

    def flat(agent, part):
        return parameters_to_vector(agent.get_submodule(part).parameters()).detach().numpy()

    for part, clipped_with, rate in [
        ("world_model", "model", 0.02),
        ("behaviour.actor", "behaviour", 0.03),
        ("behaviour.critic", "behaviour", critic_rate or 0.03),
    ]:
        norm = float(np.linalg.norm(gradient(total, old.get_submodule(part.split(".")[0]))))
        assert logged[f"{clipped_with}_gradient"] == close(norm)
        assert norm > 0.01
        used = torch.cat([w.grad.flatten() for w in new.get_submodule(part).parameters()]).numpy()
        slope = gradient(total, old.get_submodule(part))
        assert used / min(1, clip / norm) == pytest.approx(slope, abs=1e-5 * norm)
        assert flat(new, part) - flat(old, part) == close(-rate * used / (abs(used) + 1e-8))
    slow = 0.98 * flat(old, "behaviour.slow_critic") + 0.02 * flat(new, "behaviour.critic")
    assert flat(new, "behaviour.slow_critic") == close(slow)


def test_an_update_forgets_the_gradient_of_the_one_before():
    fresh, used = new_agent(0), new_agent(0)
    for weight in used.parameters():
        weight.grad = torch.ones_like(weight)
    assert used.update(new_clips(0)) == fresh.update(new_clips(0))


@pytest.mark.parametrize("shape", [VECTOR, IMAGE])
def test_acting_filters_as_training_does_and_draws_from_the_policy(shape):
    agent, clips = new_agent(0, shape), new_clips(0, shape)
    clips["is_first"][0] = True
    state, noise = agent.state, same_noise(agent)
    for t in range(T):
        state, _ = observe(agent.world_model, state, clips, t, noise)
        drawn = sample_one_hot(agent.behaviour.policy(state.features), noise).argmax(-1)
        assert agent.act({key: array[t] for key, array in clips.items()}) == drawn.tolist()
        assert agent.state.features.numpy() == close(state.features.detach().numpy())


@given(st.integers(0, 10**6), st.integers(0, 50), st.sampled_from([0.5, 16.0, 512.0]))
def test_updates_replay_train_ratio_steps_for_each_one_collected(step, prefill, ratio):
    config = replace(CONFIG, prefill=prefill, train_ratio=ratio)
    owed = ratio * max(0, step - max(prefill, B * T))  # each environment needs a whole clip
    assert owed - B * T < config.updates_due(step) * B * T <= owed


def test_an_agent_starts_with_a_uniform_policy_no_values_and_weights_that_its_seed_fixes():
    def untrained(seed):
        config = replace(CONFIG, seed=seed)
        return Agent(config.model.architecture(VECTOR, A), config, torch.device("cpu"))

    agent, features = untrained(0), torch.linspace(-2, 3, 24)
    behaviour = agent.behaviour
    assert behaviour.policy(features).tolist() == close([1 / A] * A)
    assert value(behaviour.critic, features) == behaviour.spread == 0
    assert agent.optimiser.defaults["betas"] == (0.9, 0.99)
    assert torch.equal(
        *map(
            parameters_to_vector,
            (behaviour.critic.parameters(), behaviour.slow_critic.parameters()),
        )
    )
    for part in ("world_model", "behaviour"):
        same, again, other = (
            parameters_to_vector(each.get_submodule(part).parameters())
            for each in (agent, untrained(0), untrained(1))
        )
        assert torch.equal(same, again)
        assert not torch.equal(same, other)


@pytest.mark.parametrize("form", ["printed", "corrected"])
def test_the_penalty_is_taken_on_the_embeddings_and_the_entropy_on_the_imagined_policy(form):
    agent, clips = (
        new_agent(0, tc_weight=1.0, tc_form=form, horizon=1, imagine_every=1),
        new_clips(0),
    )
    states, _ = filtered(agent.world_model, clips, same_noise(agent))
    found = agent.losses(clips)
    embeddings = agent.world_model.encode(torch.tensor(clips["observation"]).flatten(0, 1))
    assert found["tc"].item() == close(getattr(losses, f"{form}_tc_penalty")(embeddings).item())
    entropy = Categorical(agent.behaviour.policy(states.features)).entropy().mean()
    assert found["entropy"].item() == close(entropy.item())
