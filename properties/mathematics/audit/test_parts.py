"""The measures of an agent's parts, against slow definitions and an agent that is exact."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal, kl_divergence

from properties.product.audit import drift
from worldlemma.audit.measures import alignment, catalogue
from worldlemma.audit.measures.agent import CheckedAgent
from worldlemma.audit.measures.critic import recorded_returns
from worldlemma.audit.measures.examination import Examination, Method
from worldlemma.audit.measures.family import Readings
from worldlemma.audit.measures.imagination import random_actions, roll_out
from worldlemma.audit.measures.latent import categorical_divergences, gaussian_divergences
from worldlemma.audit.measures.regression import held_out_residuals
from worldlemma.audit.measures.sample import ReplaySample, scored_steps
from worldlemma.audit.measures.skill import over_baseline
from worldlemma.protocols import Clips

seeds = st.integers(0, 2**31)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def as_clips(arrays, length=24):
    cut = {
        name: x[: len(x) // length * length].reshape(-1, length, *x.shape[1:]).copy()
        for name, x in arrays.items()
    }
    cut["is_first"][:, 0] = True
    return Clips(
        *(cut[k] for k in ("observation", "prev_action", "reward", "is_first")),
        None,
        cut["is_terminal"],
    )


CLIPS = as_clips(drift.experience(200 * 24))
ENDS = CLIPS.is_terminal[:, -1]
EVENTS = Clips(
    *(None if x is None else np.concatenate([x[ENDS]] * 4) for x in vars(CLIPS).values())
)


def measured(part, clips=CLIPS, **changes):
    sample = ReplaySample(clips, EVENTS)
    examination = Examination(
        drift.agent(**changes), None, None, None, sample, Method(), torch.device("cpu")
    )
    family = getattr(catalogue, part).FAMILY
    with torch.random.fork_rng([]):
        return family.measure(examination)


def covers(readings: Readings, name, truth):
    """Within 1.7 times the 95% interval, which a fixed seed misses once in a thousand."""
    found = readings.figures[name]
    return abs(found.value - truth) <= 1.7 * (found.interval[1] - found.interval[0]) / 2 + 1e-6


@given(seeds)
def test_categorical_divergences_are_torchs(seed):
    p, counted = (3 * normal(seed, 3, 4, 2, 2, 5)).softmax(-1), normal(seed, 3, 4) > -0.5
    counted[0, 0] = True
    posterior, average = Categorical(p[:, :, 0]), Categorical(p[:, :, 0][counted].mean(0))
    found = categorical_divergences(p, counted)
    torch.testing.assert_close(found[0], kl_divergence(posterior, average))
    torch.testing.assert_close(found[1], kl_divergence(posterior, Categorical(p[:, :, 1])))


@given(seeds)
def test_gaussian_divergences_are_torchs(seed):
    moments = normal(seed, 3, 4, 2, 2, 5)
    moments[:, :, :, 1].exp_()
    posterior, prior = (Normal(*moments[:, :, k].unbind(2)) for k in (0, 1))
    mean = posterior.mean.mean((0, 1))
    second = (posterior.mean**2 + posterior.variance).mean((0, 1))
    found = gaussian_divergences(moments, torch.ones(3, 4, dtype=torch.bool))
    torch.testing.assert_close(
        found[0], kl_divergence(posterior, Normal(mean, (second - mean**2).sqrt()))
    )
    torch.testing.assert_close(found[1], kl_divergence(posterior, prior))


@given(seeds, st.floats(0, 1), st.integers(1, 5))
def test_recorded_returns_stop_at_ends_and_bootstrap_all_but_terminal_ones(seed, discount, horizon):
    rewards, values, luck = normal(seed, 3, 2, 9)
    first = (luck > 0.7).numpy()
    terminal = np.roll(first, -1, 1) & (values > 0).numpy()
    clips = Clips(None, None, rewards.numpy(), first, None, terminal)
    found = torch.stack(recorded_returns(clips, values, discount, horizon), -1)
    for n, t in np.ndindex(2, 9):
        earned, k = 0.0, 0
        while k < horizon and t + k < 8 and not first[n, t + k + 1] and not terminal[n, t + k]:
            earned, k = earned + discount**k * float(rewards[n, t + k + 1]), k + 1
        rest = 0.0 if terminal[n, t + k] else discount**k * float(values[n, t + k])
        assert found[n, t].tolist() == pytest.approx([earned, rest, k])


@given(st.floats(0, 1), st.floats(0, 1), st.integers(1, 6))
def test_a_rollout_discounts_each_reward_by_the_survival_before_it(discount, survival, horizon):
    counter = drift.agent(
        imagine=lambda s, a: s + a,
        predict_reward=lambda s: s[:, 0],
        predict_continuation=lambda s: torch.full((len(s),), survival),
        value=lambda s: 10 * s[:, 0],
    )
    with torch.random.fork_rng([]):
        found = roll_out(
            CheckedAgent(counter, 1),
            torch.zeros(1, 1),
            lambda s, _: s * 0 + 1,
            discount,
            0,
            horizon,
        )
    decay = discount * survival
    assert float(found.rewards) == pytest.approx(
        sum(decay**k * (k + 1) for k in range(horizon)), abs=1e-4
    )
    assert float(found.remainder) == pytest.approx(decay**horizon * 10 * horizon, abs=1e-4)


@given(seeds)
def test_a_score_is_the_ratio_of_the_counted_sums(seed):
    (errors, baseline), counted = normal(seed, 2, 10, 5).abs(), normal(seed, 10, 5) > 0
    counted[:, 0] = True
    found = over_baseline(errors, baseline, counted, "")
    assert found.value == pytest.approx(float(errors[counted].sum() / baseline[counted].sum()))
    assert found.interval[0] < found.value < found.interval[1]


@given(seeds)
def test_a_regression_is_scored_on_clips_that_it_has_not_seen(seed):
    x, noise, clip = normal(seed, 80, 30), normal(seed + 1, 80, 1), torch.arange(80) // 5
    linear = held_out_residuals(x[:, :3], 2 + 3 * x[:, :1], clip)
    assert linear.abs().max() < 0.03  # the ridge shrinks by a thousandth
    assert held_out_residuals(x, noise, clip).square().mean() > 0.8 * noise.var()  # else 0.6


def test_random_actions_are_uniform_over_what_could_be_done():
    generator = torch.Generator().manual_seed(0)
    discrete = random_actions(torch.eye(4)[[0, 0, 1]], 4000, generator)
    assert discrete.mean(0).tolist() == pytest.approx([0.25] * 4, abs=0.03)  # 4.4 deviations
    continuous = random_actions(torch.tensor([[-2.0], [-1.9], [4.0]]), 4000, generator)
    assert (float(continuous.mean()), float(continuous.var())) == pytest.approx((1, 3), abs=0.2)


@pytest.mark.parametrize("shift", alignment.SHIFTS)
def test_a_planted_shift_is_the_one_that_fits_best(shift):
    arrays = drift.experience(64 * 24)
    moved = {name: np.roll(arrays[name], shift, 0) for name in ("prev_action", "reward")}
    found = alignment.measure(as_clips(arrays | moved))
    assert found.value("action_shift") == found.value("reward_shift") == shift
    pushed = (drift.PUSH * drift.EXPLORE) ** 2
    assert found.value("shifted_action_fit") <= pushed / (pushed + drift.NOISE**2) + 0.03


def test_the_decoder_scores_0_if_exact_and_1_at_the_mean():
    mean = torch.tensor(CLIPS.observations.mean((0, 1)))
    assert measured("decoder").value("decoder_error") == 0
    halfway = measured("decoder", decode=lambda s: (s + mean) / 2)
    assert halfway.value("decoder_error") == pytest.approx(0.25, rel=1e-4)


def test_the_open_loop_error_is_that_of_two_independent_futures():
    silent = {"decode": lambda s: s * torch.tensor([1.0, np.nan])}
    curves = measured("dynamics", **silent).exhibits["horizons"]
    for horizon, point in zip(curves["horizons"], curves["model"], strict=True):
        spread = drift.NOISE**2 * sum(drift.KEEP ** (2 * k) for k in range(horizon))
        assert point["value"] == pytest.approx(2 * spread / 2, rel=0.2)  # one column of two
    blind = measured("dynamics", imagine=lambda s, a: drift.exact_step(s, 0 * a))
    assert blind.value("wrong_action_error") == 1  # the two rollouts share their luck


def test_reward_scores_are_1_if_exact_and_0_for_a_constant():
    counted, rewards = scored_steps(CLIPS).numpy(), CLIPS.rewards.astype(float)
    mean = rewards[counted].mean()
    assert measured("reward").value("reward_r2") == pytest.approx(1)
    halfway = measured("reward", predict_reward=lambda s: (mean - s[:, 0] ** 2) / 2)
    assert halfway.value("reward_r2") == pytest.approx(0.75, abs=1e-4)
    constant = measured("reward", predict_reward=lambda s: 0 * s[:, 0] + mean)
    assert constant.value("imagined_reward_r2") == pytest.approx(0, abs=1e-6)
    assert constant.value("reward_error") == pytest.approx(
        rewards[counted].var() / (rewards[counted] ** 2).mean()
    )


def test_an_end_that_is_seen_but_cannot_be_foreseen_scores_so():
    found = measured("continuation", predict_continuation=lambda s: 0.2 + 0.7 * s[:, 1])
    assert found.value("false_endings") == pytest.approx(0.1)
    assert found.value("terminal_recall") == pytest.approx(0.7)
    assert found.value("imagined_terminal_recall") < 0.35  # luck ends one future in 25
    assert measured("continuation").value("continuation_r2") == 1


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_critic_that_is_a_share_of_the_truth_has_the_square_of_the_rest_as_its_error(share):
    found = measured("critic", value=lambda s: share * drift.exact_value(s))
    assert covers(found, "critic_error", (1 - share) ** 2)


def test_the_actors_measures_are_those_of_its_formula():
    found = measured("actor")
    x = CLIPS.observations[..., 0][scored_steps(CLIPS).numpy()]
    played = CLIPS.actions[~CLIPS.is_first]
    total, uniform = x.var() + drift.EXPLORE**2, np.ptp(played) ** 2 / 12
    assert found.value("state_dependence") == pytest.approx(x.var() / total, abs=0.02)
    assert found.value("action_variety") == pytest.approx(total / uniform, rel=0.06)
    assert found.value("policy_match") == pytest.approx(1, abs=0.25)
    assert found.value("imagined_return") > found.value("random_return")
    assert found.value("actor_edge") > 0
