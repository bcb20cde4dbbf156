"""The study of choosing a checkpoint: its statistics, its rule, and the page's figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from experiments.choice import page
from experiments.choice.decision import SCORE, chosen, conditions, interval, resampled_spearman
from experiments.choice.fitting import best_contender, partial_spearman
from experiments.choice.pools import falls
from experiments.choice.rehearsal import CONTEXT, DISCOUNT, HORIZON, rehearse
from experiments.choice.results import Measured, read_results
from experiments.choice.scores import candidates, combined
from experiments.publishing import filled
from worldlemma.protocols import Clips, Trace

STEPS = np.arange(100.0)
HUMP = 200 - (STEPS - 40.3) ** 2 / 20


def committed(name):
    return read_results(page.COMMITTED / name)


def test_the_manual_shows_the_committed_results():
    assert filled(page.PAGE, page.blocks()) == page.PAGE.read_text("utf-8")


def test_the_score_is_the_one_that_the_fitting_runs_pick():
    fitting = committed(page.FITTING)
    assert best_contender(fitting) == SCORE
    assert not {pool.name for pool in fitting} & {pool.name for pool in committed(page.HELD_OUT)}


def met(score, returns, error=1.0):
    columns = {"step": STEPS, "return": returns, "gain_error": np.full(100, error)}
    run = Measured("run", "planners", columns | dict.fromkeys(SCORE, score))
    return [condition.met for condition in conditions([run], run)]


def test_the_rule_passes_a_score_that_knows_the_return_and_no_other():
    assert met(HUMP, HUMP) == [True] * 4
    assert met(STEPS, HUMP) == [False] * 4
    assert met(STEPS, STEPS) == [False] * 4  # nothing beats the step on a run that only improves
    assert met(HUMP, HUMP, error=100) == [True, True, True, False]


def test_ties_go_to_the_latest_checkpoint_and_a_broken_one_ranks_last():
    values = {"a": np.array([3, 2, np.nan]), "b": np.array([2, 3, np.nan])}
    score = combined(values, ("a", "b"))
    assert (score.tolist(), chosen(score)) == ([2.5, 2.5, 1], 1)


def test_a_shared_trend_is_no_evidence():
    x, y = STEPS + np.random.default_rng(0).normal(0, 10, (2, 100))
    assert np.corrcoef(x, y)[0, 1] > 0.8
    assert abs(partial_spearman(x, y, STEPS)) < 0.3  # three standard errors
    assert partial_spearman(STEPS, y, STEPS) == 0
    assert partial_spearman(y, y, STEPS) == pytest.approx(1)


def test_blocks_widen_the_interval_of_series_that_move_slowly():
    x, y = np.random.default_rng(0).normal(size=(2, 10)).repeat(10, 1)
    blocked, single = (np.ptp(interval(resampled_spearman(x, y, block))) for block in (10, 1))
    assert blocked > 2 * single  # there are 10 independent values, not 100


def test_a_return_falls_only_beyond_the_luck_of_its_episodes():
    luck = np.tile([[1, -1], [-1, 1], [0, 0]], 16)  # three errors of the first drop make 1.08
    assert falls(np.array([[5], [3], [9]]) + luck)
    assert not falls(np.array([[5], [4], [9]]) + luck)


class Counter:
    """The state counts the steps and holds the last action. Action 1 earns 1, plus `flattery`."""

    def __init__(self, flattery):
        self.flattery = flattery

    def trace(self, inputs, actions, rewards, is_first):
        belief = Normal(inputs, 1)
        return Trace(inputs, inputs, inputs, state=inputs, beliefs=(belief, belief))

    def imagine(self, state, action):
        return torch.stack([state[:, 0] + 1, action[:, 1]], 1)

    def decode(self, state):
        return state + 0.1

    def predict_reward(self, state):
        return state[:, 1] + self.flattery

    def predict_continuation(self, state):
        return torch.ones(len(state))


def test_a_model_that_flatters_every_step_has_that_bias_and_promise():
    taken = np.random.default_rng(0).integers(2, size=(6, CONTEXT + HORIZON))
    step = np.indices(taken.shape)[1]
    seen = np.stack([step, taken], -1, dtype=np.float32)
    actions, ends = np.eye(2, dtype=np.float32)[taken], np.zeros_like(taken, bool)
    clips = Clips(seen, actions, seen[..., 1], step == 0, is_terminal=ends)
    pool = [rehearse(Counter(flattery), clips) for flattery in (0, 0.5, -1)]
    pool.append(replace(pool[0], plans=pool[0].plans * np.nan))
    found = candidates(pool)
    worth = (1 - DISCOUNT**HORIZON) / (1 - DISCOUNT)
    expected = {"bias": [0, -0.5, -1, np.nan], "promise": [0, 0.5, -1, np.nan]}
    for name, steps in expected.items():
        offset = found[name][0] * (name == "promise")
        np.testing.assert_allclose(found[name] - offset, worth * np.array(steps), atol=1e-5)
    assert found["frames"][0] == pytest.approx(-np.mean(0.01 / seen.var((0, 1), ddof=1)), rel=1e-3)
