"""The returns of played episodes, and the experience that runs share, against their definitions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from properties.product.audit import drift
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures import play
from worldlemma.audit.measures.examination import Examination, Method
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.played import Episode, Played
from worldlemma.audit.measures.sample import ReplaySample
from worldlemma.audit.sharing import pool
from worldlemma.protocols import Clips
from worldlemma.runs.recording import Recording


def episode_of(rewards, terminal, states=None):
    episode = Episode()
    for t, reward in enumerate(rewards):
        state = torch.tensor([float(t if states is None else states[t]), 1])
        episode.add(state.numpy(), state, reward, terminal and t == len(rewards) - 1)
    return episode


def ahead(rewards, t, terminal, discount, horizon):
    if t + horizon > len(rewards) and not terminal:
        return math.nan
    return sum(discount**k * reward for k, reward in enumerate(rewards[t : t + horizon]))


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=9), st.booleans(), st.integers(1, 5))
def test_the_real_return_ahead_stops_at_an_end_and_is_unknown_at_a_limit(
    rewards, terminal, horizon
):
    expected = [ahead(rewards, t, terminal, 0.7, horizon) for t in range(len(rewards))]
    found = play.returns_ahead(episode_of(rewards, terminal), 0.7, horizon)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_optimism_weighs_every_step_alike_however_long_its_episode():
    random, lengths, ends = np.random.default_rng(0), (20, 40, 300), (True, False, True)
    rewards = [(random.normal(size=n) + n / 50).tolist() for n in lengths]
    levels = [random.normal(size=n).astype(np.float32) for n in lengths]
    episodes = [episode_of(*given) for given in zip(rewards, ends, levels, strict=True)]
    agent = drift.agent(
        imagine=lambda state, _: state,
        predict_reward=lambda s: s[:, 0],
        value=lambda s: 3 * s[:, 0],
    )
    clips = Clips(np.zeros((1, 2, 2)), np.zeros((1, 2, 1)), np.zeros((1, 2)), np.ones((1, 2), bool))
    conditions = None, None, ReplaySample(clips), Method(), torch.device("cpu")
    played = Played(episodes, [1.0, 2.0, 6.0])
    found = play.measure(Examination(agent, Inputs(torch.eye(2)), *conditions, played=played))

    rows = [  # the longest episode keeps every fourth step
        (ahead(r, t, end, 0.9, 15), x[t] * (1 - 0.9**15) / 0.1, stride)
        for r, x, end, stride in zip(rewards, levels, ends, (1, 1, 4), strict=True)
        for t in range(0, len(r), stride)
    ]
    real, imagined, weights = np.array([row for row in rows if not math.isnan(row[0])]).T
    expected = {
        "real_return": np.mean([sum(r) for r in rewards]),
        "real_random_return": 3,
        "real_ahead": np.average(real, weights=weights),
        "imagined_ahead": np.average(imagined, weights=weights),
        "optimism": np.average(imagined - real, weights=weights),
    }
    assert {name: found.value(name) for name in expected} == pytest.approx(expected, rel=1e-4)

    shown = found.exhibits["episode"]  # of the median return: 40 steps, cut by a time limit
    to_go = [
        ahead(rewards[1], t, True, 0.9, 99) if 0.9 ** (40 - t) < 0.05 else np.nan for t in range(40)
    ]
    np.testing.assert_allclose(shown["to_go"], to_go)
    np.testing.assert_allclose(shown["value"], 3 * levels[1], rtol=1e-6)
    np.testing.assert_allclose(shown["earned"], np.cumsum([0, *rewards[1]]))


def test_each_run_gives_an_equal_and_evenly_spread_part_of_the_pool():
    def frames(offset, count, length):
        steps = offset + np.arange(count * length, dtype=np.float32).reshape(count, length)
        clips = Clips(steps[..., None], steps[..., None], steps, np.zeros(steps.shape, bool))
        return FrameSet(steps[:, :1], clips, None, ReplaySample(clips, clips, None))

    pooled = pool([frames(0, 6, 2), frames(100, 3, 3), frames(200, 1, 2)])
    assert pooled.frames.ravel().tolist() == [2, 8, 100, 106, 200]
    for clips in (pooled.clips, pooled.sample.clips, pooled.sample.events):
        assert clips.rewards.tolist() == [[2, 3], [8, 9], [101, 102], [107, 108], [200, 201]]
        assert clips.is_first.tolist() == [[True, False]] * 5


def test_a_full_recording_keeps_its_newest_steps_and_a_uniform_sample_of_the_rest():
    kept = np.zeros(8)
    for seed in range(30):
        recording = Recording(4 * 240, seed)
        for t in range(8 * 240):
            recording.add(0, np.float32([t]), np.float32([0]))
        steps = recording.replay().sample(10**4, 240, 0).observations[..., 0]
        assert (np.diff(steps.ravel()) > 0).all()
        kept[steps[:, 0].astype(int) // 240] += 1
    assert (kept[6:].tolist(), kept[:6].sum()) == ([30, 30], 60)
    assert 3 <= kept[:6].min() <= kept[:6].max() <= 18  # 10 ± 3 standard deviations
