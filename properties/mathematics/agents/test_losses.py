"""SAC's target, losses and update, against slow references."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from properties.mathematics.agents import textbook
from properties.mathematics.agents.textbook import ACTIONS, CPU, FEATURES, close, gradient
from worldlemma.agents.agent import Agent
from worldlemma.agents.baselines.frames import FrameStack
from worldlemma.agents.experience import Transitions
from worldlemma.agents.interaction import Spaces
from worldlemma.agents.sac import SAC, soft_target
from worldlemma.agents.sac.losses import Gradients
from worldlemma.csr import Episode

numbers = st.floats(-100, 100)


class Split(SAC):
    """Its actor and critics see different columns, and it asks for the slopes at them."""

    actor_inputs, critic_inputs, trains_inputs = slice(3), slice(1, None), True


def make(*overrides, kind=Split):
    generator = torch.Generator().manual_seed(0)
    sac = kind(FEATURES, ACTIONS, textbook.configured(*overrides), generator, CPU)
    sac.targets.weights.mul_(1.3)
    sac.critics.layers[-1][1].zero_()  # so that each critic is the lower one somewhere
    return sac, textbook.random_batch(generator), generator


@given(numbers, numbers, numbers, numbers, st.floats(0, 1), st.floats(0, 10))
def test_the_target_is_the_reward_at_termination_and_otherwise_bootstraps_on_the_lower_critic(
    reward, first, second, log_density, discount, temperature
):
    columns = [reward] * 2, [0, 1], [[first] * 2, [second] * 2], [log_density] * 2
    tensors = (torch.tensor(column, dtype=torch.float64) for column in columns)
    ended, ongoing = soft_target(*tensors, discount=discount, temperature=temperature).tolist()
    assert ended == reward
    future = min(first, second) - temperature * log_density
    assert ongoing == pytest.approx(reward + discount * future, abs=1e-10)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("layer_norm", [True, False])
@pytest.mark.parametrize(
    ("hidden", "saturated", "bootstrap"),
    [("16", 0, "lower"), ("16,12", 1, "lower"), ("8,19,12", 0, "lower"), ("16", 0, "mean")],
)
def test_sacs_losses_and_gradients_are_the_textbooks(
    compiled, layer_norm, hidden, saturated, bootstrap
):
    settings = f"sac.hidden={hidden}", f"sac.layer_norm={layer_norm}", f"sac.bootstrap={bootstrap}"
    sac, batch, generator = make(*settings)
    if not compiled:
        sac.gradients = Gradients(sac.gradients._networks, sac.settings, slopes=True)
    if saturated:  # one action pinned at 1, and another's spread at its upper limit
        sac.actor.layers[-1][1][0, 0, [0, ACTIONS + 1]] = torch.tensor([30.0, 5.0])
    features = batch.features.clone().requires_grad_()
    noise = textbook.coming_noise(generator)
    losses = textbook.losses_of(sac, batch._replace(features=features), noise)

    criticised, acted = sac.update(batch)

    close(sac.actor.gradient, gradient(*losses["actor"]))
    close(sac.critics.gradient, gradient(*losses["critics"]))
    close(sac.temperature_gradient[None], gradient(*losses["temperature"]))
    close(acted.slope, gradient(losses["actor"][0], [features]).view_as(features)[:, :3])
    close(criticised.slope, gradient(losses["critics"][0], [features]).view_as(features)[:, 1:])
    close(sac.metrics()["sac/actor_loss"], losses["actor"][0].detach())
    close(sac.metrics()["sac/critic_loss"], losses["critics"][0].detach())
    close(sac.metrics()["sac/entropy"], -acted.log_density.mean())
    close(sac.metrics()["sac/value"], criticised.values.mean())
    close(sac.metrics()["sac/temperature"], sac.log_temperature.exp())


@pytest.mark.parametrize("layer_norm", [True, False])
def test_updates_are_adams_steps_in_their_turns_and_the_averages_follow(layer_norm):
    settings = ["sac.actor_every=3", "sac.policy_rate=0.3", "sac.target_rate=0.2"]
    sac, batch, _ = make(*settings, "sac.learning_rate=0.01", f"sac.layer_norm={layer_norm}")
    tail = 2 * (16 + 1)
    pairs = [
        (sac.actor.weights, sac.actor.gradient),
        (sac.log_temperature, sac.temperature_gradient),
        (sac.critics.weights[:-tail], sac.critics.gradient[:-tail]),
        (sac.critics.weights[-tail:], sac.critics.gradient[-tail:]),
    ]
    twins = [weights.clone() for weights, _ in pairs]
    adam = torch.optim.Adam([{"params": [twin]} for twin in twins], lr=0.01)
    policy, targets = sac.actor.weights.clone(), sac.targets.weights.clone()
    for update in range(5):
        sac.update(batch)
        is_turn = update in (0, 3)
        for index, (twin, (_, slope)) in enumerate(zip(twins, pairs, strict=True)):
            twin.grad = slope.clone() if is_turn or index > 1 else None
        adam.param_groups[3]["lr"] = 0.01 * (1 + layer_norm * twins[3][:-2].norm().item())
        adam.step()
        policy += 0.3 * is_turn * (twins[0] - policy)
        targets += 0.2 * (torch.cat(twins[2:]) - targets)
    for twin, (weights, _) in zip(twins, pairs, strict=True):
        close(weights, twin)
    close(sac.policy.weights, policy)
    close(sac.targets.weights, targets)


def test_the_actor_explores_and_the_averaged_policy_is_evaluated():
    sac, batch, generator = make("sac.policy_rate=0.3", kind=SAC)
    sac.actor.weights.mul_(1.5)
    noise, features = textbook.coming_noise(generator)[0], batch.features.double()
    drawn = textbook.draw(textbook.leaves(sac.actor), features, noise)[0]
    mean = textbook.draw(textbook.leaves(sac.policy), features, 0)[0]
    close(sac.act(batch.features, explore=True), drawn.detach())
    close(sac.act(batch.features, explore=False), mean.detach())


@pytest.mark.parametrize(("target", "direction"), [(5, 1), (-5, -1)])
def test_the_temperature_moves_the_entropy_towards_its_target(target, direction):
    sac, batch, _ = make(f"sac.target_entropy={target}")
    sac.update(batch)
    step = sac.log_temperature.item() - math.log(textbook.TEMPERATURE)
    assert step == pytest.approx(direction * sac.settings.learning_rate, rel=1e-3)  # Adam's first


def test_the_target_entropy_follows_the_number_of_actions_unless_it_is_given():
    assert make()[0].target_entropy == -ACTIONS
    assert make("sac.entropy_per_action=-2")[0].target_entropy == -2 * ACTIONS
    assert make("sac.entropy_per_action=-2", "sac.target_entropy=0")[0].target_entropy == 0


def test_realigning_composes_every_network_with_the_ridge_regression_of_old_inputs_on_new():
    config = textbook.configured("method=raw", "sac.policy_rate=0.3", "sac.layer_norm=true")
    agent = Agent(config, Spaces(FEATURES, (-1.0,) * ACTIONS, (1.0,) * ACTIONS), CPU)
    sac, random = agent.learner, np.random.default_rng(0)
    new = random.normal(2, [1, 0.3, 2, 0.03, 0], (40, FEATURES)).astype(np.float32)
    old = (np.tanh(new @ random.normal(size=(FEATURES, FEATURES))) + 0.4).astype(np.float32)
    # |new M + c - old|² / N + 0.001 |M - I|², as one least-squares problem.
    prior = math.sqrt(1e-3 * len(new)) * np.eye(FEATURES, FEATURES + 1)
    design, wanted = np.vstack([np.c_[new, np.ones(40)], prior]), np.vstack([old, prior[:, :-1]])
    solution = torch.tensor(np.linalg.lstsq(design, wanted)[0]).float()
    batch = textbook.random_batch(torch.Generator().manual_seed(1))

    def outputs(features):
        pairs = torch.cat([features, batch.actions], dim=1)
        return [sac.actor(features), sac.policy(features), sac.critics(pairs), sac.targets(pairs)]

    before = outputs(batch.features @ solution[:-1] + solution[-1])
    agent.realign(new, old)
    for found, expected in zip(outputs(batch.features), before, strict=True):
        close(found, expected)


def test_features_are_standardised_but_a_still_one_is_not_blown_up():
    agent = Agent(textbook.configured("method=raw"), Spaces(3, (-1.0,), (1.0,)), CPU)
    features = np.float32([[1, 5, 7], [9, 1, 7]])
    agent.choose_units(features)
    close(agent.standardised(features), [[-1, 1, 0], [1, -1, 0]])
    close(agent.scale, [4, 2, 0.05 * (4 + 2 + 0) / 3])
    agent.choose_units(features[:1])
    close(agent.scale, [1e-4] * 3)


@pytest.mark.parametrize("repeat", [1, 2])
def test_an_update_is_taken_on_a_batch_of_the_set_size_horizon_and_discount(repeat):
    random = np.random.default_rng(0)
    shapes = [(10, FEATURES), (9, ACTIONS), 9]
    episodes = [Episode(*(random.normal(size=shape).astype("f") for shape in shapes), True)]
    replay = Transitions(episodes, FrameStack(FEATURES, ACTIONS, 1).encode(episodes), 99, CPU)
    ours, twin = (make("sac.horizon=3", f"action_repeat={repeat}")[0] for _ in "ab")
    ours.learn(replay, np.random.default_rng(1))
    steps = replay.draw(textbook.SIZE, np.random.default_rng(1))
    twin.update(replay.batch(steps, 3 * repeat, textbook.DISCOUNT))
    assert torch.equal(ours.critics.weights, twin.critics.weights)
    assert ours.updates == 1


def test_a_restored_learner_takes_the_same_next_updates():
    settings = "sac.actor_every=2", "sac.policy_rate=0.3", "sac.layer_norm=true"
    (ours, batch, generator), (restored, _, other) = (make(*settings) for _ in "ab")
    for _ in range(3):
        ours.update(batch)
    restored.load_state_dict(ours.state_dict())
    other.set_state(generator.get_state())
    for sac in (ours, restored) * 2:
        sac.update(batch)
    assert all(map(torch.equal, ours.state_dict()["weights"], restored.state_dict()["weights"]))
    assert restored.metrics() == ours.metrics()
