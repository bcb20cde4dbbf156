"""A filter that drops channels: its estimates, its files, its wrappers and `channels`."""

import copy

import numpy as np
import pytest
import torch

from properties.mathematics.csr.cart import World
from worldlemma import InputError, agents
from worldlemma.cli import main
from worldlemma.csr import CausalStateFilter, CausalStateWrapper, collect_episodes
from worldlemma.envs import make_env

SMALL = {"memory_dim": 8, "hidden_dim": 8, "bisimulation": False}


@pytest.fixture(scope="module")
def fitted():
    world = World(episodes=12)
    given = world.observations(), world.actions, -(world.cart**2)
    return CausalStateFilter(4, 1, noise_std=0.1, **SMALL).fit(*given, updates=3), given


def test_a_dropped_channel_is_still_denoised_as_if_nothing_were_dropped(fitted):
    causal, (seen, done, paid) = fitted
    plain = CausalStateFilter(4, 1, noise_std=0.1, drop_distractors=False, **SMALL)
    plain.fit(seen, done, paid, updates=3)
    ours, theirs = (each.denoise_with_std(seen[:2], done[:2]) for each in (causal, plain))
    np.testing.assert_array_equal(ours, theirs)
    relevance = causal.relevance(seen[:2], done[:2])
    assert relevance.kept.tolist() == [1, 0, 0, 0]
    assert relevance.influence[0] > 0.5
    assert relevance.influence[1:].max() < 1e-12  # rounding differs with the size of a batch
    assert plain.relevance(seen[:2], done[:2]).influence.min() > 0.05


def test_a_dropped_channel_returns_once_rewards_depend_on_it_and_old_states_still_step(fitted):
    causal, world = CausalStateFilter.from_bytes(fitted[0].to_bytes()), World(seed=1)
    old = causal.initial_state(1)
    episodes = world.episodes(-np.abs(world.cart - world.signal))
    causal._focus.updates = causal._focus.findings.due  # as if it had trained on until the review
    twin = CausalStateFilter.from_bytes(causal.to_bytes())
    for each in (causal, twin):
        each.learn(episodes, updates=1)
    assert causal.relevance().kept.tolist() == [1, 1, 0, 0]
    assert causal.to_bytes() == twin.to_bytes()
    assert causal.step(old, np.ones((1, 4)), [0.0]).state.shape == (1, causal.state_dim)
    with pytest.raises(InputError, match="must come from this filter"):
        causal.step(torch.zeros(1, 3), np.ones((1, 4)), [0.0])


def test_a_copy_or_a_saved_filter_gives_the_same_features(fitted):
    causal, (seen, done, _) = fitted
    features = causal.step(causal.initial_state(12), seen[:, 0], done[:, 0]).features
    for other in (copy.deepcopy(causal), CausalStateFilter.from_bytes(causal.to_bytes())):
        again = other.step(other.initial_state(12), seen[:, 0], done[:, 0]).features
        np.testing.assert_array_equal(again, features)


def test_a_wrapper_carries_on_when_its_filter_first_drops_a_channel():
    task = make_env("LinearGaussian", noise=0.1, distractors={"white": 1}, max_episode_steps=50)
    causal = CausalStateFilter.for_env(task, noise_std=0.1, **SMALL)
    env = CausalStateWrapper(task, causal)
    env.reset(seed=0)
    env.step(np.zeros(2, np.float32))
    causal.fit(*collect_episodes(copy.deepcopy(task), 1500), updates=1)
    for features in (env.step(np.zeros(2, np.float32))[0], env.reset()[0]):
        assert features[:2].all()
        assert features[2] == 0


def test_the_command_lists_and_draws_the_channels_of_a_filter(fitted, tmp_path, capsys):
    fitted[0].save(path := tmp_path / "filter.safetensors")
    with pytest.raises(SystemExit, match="0"):
        main(["channels", str(path), "--names", "cart,$x,b,c", "--out", str(tmp_path / "a.svg")])
    summary, _, cart, signal, *_ = capsys.readouterr().out.splitlines()
    assert summary == "The state depends on 1 of the 4 channels."
    assert cart.split()[:5] == ["cart", "100%", "not", "measured", "rewards"]
    assert signal.split() == ["$x", "0%", "not", "measured", "dropped"]
    assert "$x: dropped" in (tmp_path / "a.svg").read_text()
    for options, message in (("--names=a,b", "2 names for 4"), ("--step=1", "no steps")):
        with pytest.raises(SystemExit, match="2"):
            main(["channels", str(path), options])
        assert message in capsys.readouterr().err


def test_the_command_measures_influence_on_a_runs_replay(tmp_path, capsys):
    agents.train(agents.configure("LinearGaussian", "debug", steps=260), tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["channels", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()[2:]
    first, second = (float(line.split()[2].rstrip("%")) for line in lines)
    assert min(first, second) > 5
    assert 60 < first + second < 140  # the two channels and the actions are all that it reads
