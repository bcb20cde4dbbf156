"""From observations to actions, and the policy as the audit is shown it."""

import numpy as np
import pytest
import torch

from properties.mathematics.agents import textbook
from properties.mathematics.agents.textbook import ACTIONS, CPU, FEATURES, SIZE, close, configured
from worldlemma import InputError
from worldlemma.agents.agent import Agent, DivergenceError
from worldlemma.agents.baselines.dmbp import DMBP, CleanDMBP
from worldlemma.agents.interaction import Spaces
from worldlemma.agents.sac.losses import squashed_normal
from worldlemma.agents.sac.perceptrons import Perceptrons, perceptron
from worldlemma.csr import Episode
from worldlemma.csr.filter.health import spread_and_rank

SEEN = np.float32(np.random.default_rng(0).normal(size=(3, 4, 2)))


def agent_of(method, *overrides):
    return Agent(configured(f"method={method}", *overrides), Spaces(2, (1.0,), (5.0,)), CPU)


def test_it_takes_the_mean_action_on_standardised_features_and_holds_missing_readings():
    agent, faulty, held = agent_of("stack", "frames=2"), SEEN.copy(), SEEN.copy()
    agent.centre[:], agent.scale[:] = 0.3, 0.02
    faulty[0, 1, 0] = faulty[2, 3, 1] = np.nan
    held[0, 1, 0], held[2, 3, 1] = 0, SEEN[1, 3, 1]
    agent.reset(4)
    memory, actions, weights = None, np.zeros((4, 1), "f"), textbook.leaves(agent.learner.policy)
    for given, meant in zip(faulty, held, strict=True):
        features, memory = agent.front_end.step(memory, meant, actions)
        mean = textbook.draw(weights, torch.tensor((features - 0.3) / 0.02).double(), 0)[0]
        actions = np.float32(mean.detach())
        close(agent.act(given), 3 + 2 * actions)
    for wrong in (SEEN[0, 1:], SEEN[0] + np.inf):
        with pytest.raises(InputError, match="of shape"):
            agent.act(wrong)
    agent.learner.policy.weights.fill_(np.nan)
    with pytest.raises(DivergenceError):
        agent.act(SEEN[0])


@pytest.mark.parametrize("normalised", [False, True])
def test_the_audit_gets_the_same_networks_and_the_same_law(normalised):
    spaces = Spaces(FEATURES, (-1.0,) * ACTIONS, (1.0,) * ACTIONS)
    sac = Agent(configured("method=raw", f"sac.layer_norm={normalised}"), spaces, CPU).learner
    pairs = torch.randn(SIZE, FEATURES + ACTIONS, generator=torch.Generator())
    close(torch.stack([each(pairs) for each in sac.critics.as_modules()]), sac.critics(pairs))
    features, noise = pairs.split([FEATURES, ACTIONS], 1)
    actions, log_density = textbook.draw(textbook.leaves(sac.actor), features.double(), noise / 2)
    close(squashed_normal(sac.actor(features)[0].double()).log_prob(actions), log_density)


def test_the_laws_spread_is_bounded_and_a_broken_one_shows_in_the_draws():
    law = squashed_normal(torch.tensor([[30, 0, -50, 9], [0, 0, np.nan, 0]]))
    close(law.base_dist.base_dist.scale[0].log(), [-20, 2])
    draws = law.sample()
    assert draws.isnan().tolist() == [[False, False], [True, False]]
    assert (draws[0, 0], law.log_prob(draws)[0].isfinite()) == (1, True)


def test_dbc_explores_by_its_learning_encoder_and_is_judged_by_the_average():
    agent = agent_of("dbc", "dbc.frames=2", "sac.policy_rate=0.3")
    dbc, episodes = agent.learner, [Episode(x, x[1:, :1], x[1:, 0]) for x in SEEN]
    agent.scale[:] = 0.5
    dbc.learned[0].weight.data.neg_()
    x = torch.tensor(
        2 * np.concatenate([each.features for each in agent.front_end.encode(episodes)])
    )
    assert x.shape[1] == 2 + 1 + 2
    noise = torch.randn((len(x), 1), generator=agent.generator.clone_state())
    for explore, encoder in ((True, dbc.learned), (False, dbc.encoder)):
        drawn = textbook.draw(textbook.leaves(dbc.actor), encoder(x).double(), explore * noise)[0]
        close(dbc.act(x, explore=explore), drawn.detach())
    z, health = dbc.encoder(x).detach(), agent.health(episodes)
    spread, rank = spread_and_rank(z.numpy())
    close([health.spread, health.rank], [spread / z.shape[1] ** 0.5, rank])
    assert not health.collapsed
    mean, std, reward = dbc.model(z, noise)
    assert torch.equal(torch.stack([mean, std]), torch.stack(dbc.model.law(z, noise)))
    assert torch.equal(reward, dbc.model.reward(mean).flatten())
    dbc.encoder[0].weight.data.zero_()
    assert "DBC's encoder has collapsed" in agent.health(episodes).reason
    assert agent_of("raw").health(episodes) is None


def test_dmbp_lets_an_episodes_first_observation_stand():
    dmbp, first = DMBP(2, 1, configured("dmbp.history=3"), CPU), torch.tensor(SEEN[0])
    assert torch.equal(dmbp.advance(None, first, first[:, :1])[1], torch.cat([first] * 3, 1))


def test_the_published_dmbp_trains_its_policy_on_the_latest_clean_states():
    states, memory = CleanDMBP(2, 1, configured("dmbp.frames=3"), CPU).in_training(), None
    for t, frames in enumerate([(0, 0, 0), (1, 0, 0), (2, 1, 0)]):
        features, memory = states.advance(memory, torch.tensor(SEEN[t]), torch.zeros(4, 1))
        np.testing.assert_array_equal(features, np.hstack(SEEN[list(frames)]))
    assert states.feature_dim == 6


def test_weights_start_uniform_within_one_over_the_root_of_the_fan_in():
    sizes, generator = (3, 7, 2), torch.Generator().manual_seed(0)
    twin = generator.clone_state()
    both = Perceptrons(sizes, count=2, normalised=False, generator=generator, device=CPU)
    tensors = [*both.layers[0], *both.layers[1], *perceptron(sizes, generator).parameters()]
    for tensor, fan_in in zip(tensors, (3, 3, 7, 7) * 2, strict=True):
        close(tensor.detach(), (2 * torch.rand(tensor.shape, generator=twin) - 1) / fan_in**0.5)


def test_there_are_no_metrics_until_both_the_critics_and_the_actor_have_had_a_turn():
    spaces = Spaces(FEATURES, (-1.0,) * ACTIONS, (1.0,) * ACTIONS)
    sac = Agent(configured("method=raw", "sac.actor_every=2"), spaces, CPU).learner
    sac.updates, batch = 1, textbook.random_batch(torch.Generator())  # as when resumed
    for has_metrics in (False, True):
        sac.update(batch)
        assert bool(sac.metrics()) == has_metrics
