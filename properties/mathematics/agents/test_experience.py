"""Episodes, their stored form, and the transitions that SAC is given."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from worldlemma.agents.baselines.frames import FrameStack
from worldlemma.agents.experience import Transitions, from_rows, overlapping, to_rows
from worldlemma.csr import Episode


@st.composite
def histories(draw):
    """Episodes in which the run's step n goes from observation n - 1 by action n, for reward n.

    The second channel of an observation numbers its episode.
    """
    episodes, start = [], 0
    for length, terminated in draw(
        st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=5)
    ):
        times = np.arange(start, start + length + 1, dtype=np.float32)
        observations = np.column_stack([times, np.full_like(times, len(episodes))])
        episodes.append(Episode(observations, times[1:, None], times[1:], terminated))
        start += length
    return episodes


@given(histories())
def test_stored_rows_give_the_episodes_back(episodes):
    rows = to_rows(episodes)
    np.testing.assert_equal(list(from_rows(rows)), episodes)
    later = ~rows["is_first"]
    np.testing.assert_array_equal(rows["action"][later, 0], rows["observation"][later, 0])


@given(histories(), st.integers(1, 30), st.data())
def test_transitions_are_the_latest_steps_and_end_only_at_termination(history, limit, data):
    now = data.draw(st.integers(1, sum(episode.steps for episode in history)))
    episodes = overlapping(history, now - limit, now)
    encoded = FrameStack(2, 1, frames=1).encode(episodes)

    batch = Transitions(episodes, encoded, limit, torch.device("cpu")).sample(
        600, np.random.default_rng(0)
    )

    steps = batch.rewards
    assert set(steps.tolist()) == set(range(max(0, now - limit) + 1, now + 1))
    assert torch.equal(batch.actions[:, 0], steps)
    assert torch.equal(batch.features[:, 0], steps - 1)
    assert torch.equal(batch.next_features[:, 0], steps)
    assert torch.equal(batch.features[:, 1], batch.next_features[:, 1])
    terminal = {episode.rewards[-1] for episode in history if episode.terminated}
    assert batch.continues.tolist() == [step not in terminal for step in steps.tolist()]


@given(histories(), st.integers(1, 4))
def test_each_held_action_is_drawn_equally_often_and_only_at_its_first_step(history, repeat):
    encoded, count = FrameStack(2, 1, 1).encode(history), 20_000
    replay = Transitions(history, encoded, 99, torch.device("cpu"), repeat=repeat)
    steps, counts = replay.sample(count, np.random.default_rng(0)).rewards.unique(
        return_counts=True
    )
    assert steps.tolist() == [step for episode in history for step in episode.rewards[::repeat]]
    assert counts.sum() == count
    np.testing.assert_allclose(counts, count / len(steps), rtol=0.2)


@given(histories(), st.integers(1, 4))
def test_a_stack_holds_the_latest_frames_of_its_own_episode(episodes, frames):
    for episode, encoded in zip(episodes, FrameStack(2, 1, frames).encode(episodes), strict=True):
        for t, features in enumerate(encoded.features):
            expected = []
            for then in range(t, t - frames, -1):
                expected += [*episode.observations[max(then, 0)]]
                expected += [episode.actions[then - 1, 0] if then > 0 else 0]
            assert features.tolist() == expected[:-1]


@given(histories(), st.integers(1, 4))
def test_a_transition_adds_up_rewards_to_its_horizon_or_to_its_episodes_end(history, horizon):
    replay = Transitions(history, FrameStack(2, 1, 1).encode(history), 99, torch.device("cpu"))
    batch = replay.batch(replay.recent(99), horizon, 0.7)
    wanted = []
    for episode in history:
        for t in range(episode.steps):
            rewards = episode.rewards[t : t + horizon]
            end = t + len(rewards)
            goes_on = not (episode.terminated and end == episode.steps)
            total = sum(0.7**k * reward for k, reward in enumerate(rewards))
            before, after = episode.observations[[t, end]]
            share = goes_on * 0.7 ** (len(rewards) - 1)
            wanted.append([*before, *episode.actions[t], total, *after, share])
    np.testing.assert_allclose(torch.column_stack(batch), wanted, rtol=1e-6)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=2, max_size=9), st.data())
def test_adding_rounds_gives_the_transitions_that_encoding_them_all_would(rounds, data):
    """In each round, each of three environments terminates on a 0, and is cut off on a 1."""
    count, cpu = len(rounds), torch.device("cpu")
    streams, outcomes = [], np.array(rounds)
    values = np.random.default_rng(0).normal(size=(4, count + 1, 3, 1)).astype(np.float32)
    firsts, seen, actions, rewards = values
    for i in range(3):
        stops = sorted({*(np.flatnonzero(outcomes[:, i] < 2) + 1), count})
        streams.append([
            Episode(
                np.vstack([firsts[a, i], seen[a:b, i]]), actions[a:b, i], rewards[a:b, i, 0],
                outcomes[b - 1, i] == 0,
            )
            for a, b in zip([0, *stops], stops, strict=False)
        ])  # fmt: skip

    def encoded(until):
        pairs = [(e, i) for i, own in enumerate(streams) for e in overlapping(own, 0, until)]
        episodes, sources = zip(*pairs, strict=True)
        features = FrameStack(1, 1, 1).encode(episodes)
        return Transitions(episodes, features, 10, cpu, sources, repeat=3)

    start = data.draw(st.integers(1, count - 1))
    grown, restored = encoded(start), encoded(start)
    for t in range(start, count):
        ended = np.flatnonzero(outcomes[t - 1] < 2)
        grown.begin(ended, firsts[t, ended])
        grown.extend(seen[t], actions[t], rewards[t, :, 0], outcomes[t] > 0)
    restored.restore(grown.additions())

    whole = encoded(count)
    assert len(whole.recent(99)) == min(10, 3 * count)
    for replay in (grown, restored):
        found, wanted = (each.batch(each.recent(99), 3, 0.7) for each in (replay, whole))
        assert all(map(torch.equal, found, wanted))
        np.testing.assert_equal(*(each.opens_action(each.recent(99)) for each in (replay, whole)))
        np.testing.assert_array_equal(replay.features[replay.latest], seen[count - 1])
