"""What the selection drops and what it must not, where the answer is planted.

The seeds are fixed. On another, a distractor is now and then kept by chance.
"""

import numpy as np
import pytest
from scipy import stats

from properties.mathematics.csr.cart import World, drift, late
from worldlemma.csr import Episode
from worldlemma.csr.relevance.cues import find_cues
from worldlemma.csr.relevance.selection import select
from worldlemma.csr.relevance.series import Series


def kept(selection):
    return np.flatnonzero(selection.basis.any(0)).tolist()


def test_what_runs_by_itself_and_affects_nothing_is_dropped():
    world = World()
    assert world.selection(-(world.cart**2)).reasons == ("reward", "dropped", "dropped", "dropped")


@pytest.mark.parametrize(
    "reward",
    [
        lambda w: -np.abs(w.cart - w.signal),
        lambda w: w.cart * w.signal - w.cart**2,
        lambda w: w.actions * np.roll(w.signal, 30, 1) - w.cart**2,
        lambda w: 1.0 * (np.abs(w.cart - w.signal) < 0.3),
        lambda w: np.sin(5 * w.signal) - w.cart**2,
        lambda w: 5 * (np.abs(w.cart - w.signal) < 0.06) - w.cart**2,
        lambda w: late(w.signal, 70) - w.cart**2,
    ],
    ids=[
        "a goal",
        "only with the state",
        "with a later action",
        "a bonus",
        "a ripple",
        "a narrow bonus",
        "a preview",
    ],
)
def test_a_channel_that_only_rewards_depend_on_is_kept(reward):
    world = World()
    assert kept(world.selection(reward(world))) == [0, 1]


def test_a_wind_a_second_sensor_and_what_the_policy_follows_are_kept():
    world = World(wind=0.2)
    assert kept(world.selection(-(world.cart**2))) == [0, 1]
    world = World()
    assert kept(world.selection(-(world.cart**2), signal=np.cos(2 * world.cart))) == [0, 1]
    assert kept(world.selection(-(world.cart**2), signal=np.roll(world.actions, -9, 1))) == [0, 1]


@pytest.mark.parametrize(
    "reward",
    [
        lambda w: np.ones_like(w.cart),
        lambda w: 1.0 * (w.cart > np.quantile(w.cart, 0.995)),
        lambda w: w.random.normal(-(w.actions**2), 0.1),
    ],
    ids=["constant", "sparse", "noise and a cost of acting"],
)
def test_nothing_is_dropped_while_the_rewards_say_little(reward):
    world = World()
    assert kept(world.selection(reward(world))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "signal",
    [
        lambda w: np.zeros_like(w.cart),
        lambda w: w.signal[:, 50:51] + 0 * w.cart,
        lambda w: 30.0 * (w.signal > np.quantile(w.signal, 0.999)),
    ],
    ids=["only noise", "one value an episode", "a rare flag"],
)
def test_a_channel_that_has_hardly_varied_is_kept_untested(signal):
    world = World(episodes=12)
    assert world.selection(-(world.cart**2), signal=signal(world)).reasons[1] == "untested"


def test_mixed_sources_are_parted_and_a_goal_among_them_is_kept():
    world, mixing = World(), stats.ortho_group.rvs(4, random_state=0)
    selection = world.selection(-np.abs(world.cart - world.signal), mixing=mixing)
    assert selection.mixed
    np.testing.assert_allclose(np.square(selection.basis @ mixing).sum(0), [1, 1, 0, 0], atol=0.01)


@pytest.mark.parametrize("delay", [1, 5, 64])
def test_a_cue_is_found_at_its_delay_and_nowhere_else(delay):
    world = World()
    cue = world.random.choice([-1.0, 1.0], world.cart.shape)
    rewards = np.sign(world.actions) * np.pad(cue, ((0, 0), (delay, 0)))[:, :100]
    assert find_cues(Series.of(world.episodes(rewards, signal=cue))) == [(1, delay)]
    assert find_cues(Series.of(world.episodes(-(world.cart**2), signal=cue))) == []


def test_a_cue_is_worth_holding_only_if_it_explains_much_and_does_not_linger():
    world = World(episodes=60)
    cue, other = world.random.normal(size=(2, *world.cart.shape))
    assert find_cues(Series.of(world.episodes(late(cue, 3) + 2 * other, signal=cue))) == [(1, 3)]
    assert find_cues(Series.of(world.episodes(late(cue, 3) + 5 * other, signal=cue))) == []
    assert find_cues(Series.of(world.episodes(late(world.signal, 9)))) == []
    both = Series.of(world.episodes(late(cue, 2) + 2 * late(cue, 7), signal=cue))
    assert find_cues(both) == [(1, 7), (1, 2)]


def test_two_flags_that_act_only_together_are_kept():
    world = World()
    flag = np.sign(world.signal)
    rewards = flag * world.distractors[0] - world.cart**2
    assert kept(world.selection(rewards, signal=flag)) == [0, 1, 2]


def test_a_reading_that_matters_only_as_an_episode_begins_is_kept():
    world = World(episodes=40)
    white = world.random.normal(size=world.cart.shape)
    rewards = world.actions * white[:, :1] - world.cart**2
    assert kept(world.selection(rewards, signal=white)) == [0, 1]


def test_a_clock_is_kept_although_sliding_it_shows_nothing():
    world = World()
    clock = np.sin(np.arange(100) / 8) + 0 * world.cart
    assert kept(world.selection(0.3 * clock - world.cart**2, signal=clock)) == [0, 1]


def test_many_channels_that_each_matter_a_little_are_all_kept():
    world = World()
    goals = np.stack([drift(each, 0.9) for each in world.random.normal(size=(8, 20, 100))], -1)
    seen = np.concatenate([world.observations(), world.random.normal(goals, 0.1)], -1)
    rewards = -np.square(goals - world.cart[..., None]).mean(-1) - world.cart**2
    episodes = [Episode(*e) for e in zip(seen, world.actions[..., None], rewards, strict=True)]
    selection = select(Series.of(episodes), np.full(12, 0.1), np.eye(12))
    assert {0, *range(4, 12)} <= set(kept(selection)) < set(range(12))


def test_a_faint_combination_of_channels_that_matter_is_not_split_off():
    world = World()
    mixing = np.eye(4)
    mixing[:2, :2] = np.array([[1, 1], [1, -1]]) / np.sqrt(2)
    for size, sources in ((0.2, 2), (1, 1)):  # 2.2 and 10 times the noise
        selection = world.selection(-(world.cart**2), signal=size * world.signal, mixing=mixing)
        assert len(selection.basis) == sources


def test_what_was_dropped_returns_on_evidence_but_not_for_want_of_it():
    world, before, noise = World(), np.eye(4)[:1], np.full(4, 0.1)
    for rewards, expected in ((0 * world.cart, [0]), (-np.abs(world.cart - world.signal), [0, 1])):
        assert kept(select(Series.of(world.episodes(rewards)), noise, before)) == expected


def test_a_channel_that_measures_a_sensors_bias_is_used_to_cancel_it():
    world, mixing = World(), np.eye(4)
    mixing[0, 1] = 0.5
    (row,) = world.selection(-(world.cart**2), mixing=mixing).basis
    np.testing.assert_allclose(row / row[0], [1, -0.5, 0, 0], atol=0.03)
