"""The measures of a replay, and the simple predictors behind them, against plain definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from torch.distributions import Normal

from properties.mathematics.audit.arbitrary import (
    agent,
    assert_estimates,
    centred,
    clips,
    examine,
    r_squared,
    ratio,
    refusal,
)
from worldlemma.audit.measures import alignment, experience, numerics, regression, skill

SHIFTS = range(-2, 3)
CLIPS = clips(42, 20)
CLIPS.is_first[::2, 0] = False  # a clip may begin within an episode


def ridge_residuals(x, y, clip):
    """Each fourth clip in turn is predicted from the others. The intercept has no penalty."""
    x, residuals = stats.zscore(x), np.empty(y.shape)
    for fold in range(4):
        own = clip % 4 == fold
        inputs, targets = x - x[~own].mean(0), y - y[~own].mean(0)
        gram = inputs[~own].T @ inputs[~own] + 1e-3 * len(x) * np.eye(x.shape[1])
        residuals[own] = (targets - inputs @ np.linalg.solve(gram, inputs[~own].T @ targets[~own]))[
            own
        ]
    return residuals


def test_the_regression_is_a_ridge_that_ignores_units_and_constant_columns():
    random, clip = np.random.default_rng(0), np.arange(60) // 5
    x, y = 3 + random.normal(size=(60, 4)), 5 + random.normal(size=(60, 2))
    given = np.column_stack([x * [1e6, 1e2, 1e3, 1e4], 7 + 0.1 * random.normal(size=60)])
    found = regression.held_out_residuals(*map(torch.tensor, (given, y, clip)))
    np.testing.assert_allclose(found, ridge_residuals(x, y, clip), atol=1e-8)


@pytest.mark.parametrize("scale", [1, 1e15])
def test_leading_components_span_the_principal_directions(scale):
    random = np.random.default_rng(0)
    rows = 4 + random.normal(size=(50, 7)) * [9, 0.1, 5, 0.2, 0.1, 0, 0.3]
    left, values, _ = np.linalg.svd(rows - rows.mean(0))
    found = regression.leading_components(torch.tensor(scale * rows), 2).numpy() / scale
    best = left[:, :2] * values[:2]
    np.testing.assert_allclose(found @ found.T, best @ best.T, atol=0.01)  # of entries up to 500
    whole = regression.leading_components(torch.tensor(rows), 7)
    np.testing.assert_allclose(whole, rows - rows.mean(0), atol=1e-5)


@pytest.mark.parametrize(
    ("size", "blocks"), [((64, 96), (2, 3)), ((4, 64), (1, 2)), ((32, 5), (1, 1))]
)
def test_large_images_are_averaged_down_to_32_pixels_a_side(size, blocks):
    x = torch.rand(3, 2, *size, generator=torch.Generator().manual_seed(0))
    means = x.unflatten(3, (-1, blocks[1])).unflatten(2, (-1, blocks[0])).mean((3, 5))
    torch.testing.assert_close(regression.flattened(x), means.flatten(1))


def inside(replay):
    """The frames whose five shifts are all later steps of one episode."""
    length = replay.is_first.shape[1]
    rows = [
        [3 <= t < length - 2 and not any(first[t - 2 : t + 3]) for t in range(length)]
        for first in replay.is_first
    ]
    return np.array(rows)


def test_the_fit_of_actions_is_a_partial_r_squared_and_that_of_rewards_is_by_neighbours():
    counted, seen = inside(CLIPS), np.float64(CLIPS.observations)
    clip, found = counted.nonzero()[0], alignment.measure(CLIPS)

    def at(values, shift):
        return np.float64(np.roll(values, -shift, 1)[counted])

    def on_grid(squares):
        grid = np.zeros(counted.shape)
        grid[counted] = squares
        return grid

    distances = cdist(*[stats.zscore(at(seen, 0))] * 2) + 1e9 * (clip[:, None] == clip)
    neighbours, fits = distances.argsort(1)[:, :5], {"action": [], "reward": []}
    for shift in SHIFTS:
        known = [at(seen, -1), at(seen, -1) - at(seen, -2)]
        known += [at(CLIPS.actions, other) for other in SHIFTS if other != shift]
        errors = [
            on_grid((ridge_residuals(np.hstack(x), at(CLIPS.actions, shift), clip) ** 2).sum(1))
            for x in ([*known, at(seen, 0) - at(seen, -1)], known)
        ]
        fits["action"].append(r_squared(*errors, counted))
        paid = at(CLIPS.rewards, shift)
        errors = [on_grid((guess - paid) ** 2) for guess in (paid[neighbours].mean(1), paid.mean())]
        fits["reward"].append(r_squared(*errors, counted))
    assert list(found.exhibits["alignment"]["shifts"]) == list(SHIFTS)
    for noun, curve in fits.items():
        best = np.argmax([fit[0] for fit in curve])
        assert found.value(f"{noun}_shift") == SHIFTS[best]
        assert_estimates(
            found.figures, **{f"{noun}_fit": curve[2], f"shifted_{noun}_fit": curve[best]}
        )
        shown = [
            (fit["value"], *fit["interval"]) for fit in found.exhibits["alignment"][f"{noun}s"]
        ]
        np.testing.assert_allclose(shown, curve, atol=1e-5)


def with_steps(count):
    replay = clips(20, 20)
    replay.is_first[:, 1:] = False
    replay.is_first[0, -1] = count < 300
    return replay


@pytest.mark.parametrize(
    ("replay", "actions", "rewards"),
    [
        (with_steps(300), "", ""),
        (with_steps(299), "300 steps", "300 steps"),
        (replace(CLIPS, actions=CLIPS.actions + np.inf), "actions hold NaN", ""),
        (replace(CLIPS, actions=0 * CLIPS.actions + 3), "do not vary", ""),
        (replace(CLIPS, rewards=CLIPS.rewards + np.nan), "", "without their rewards"),
        (replace(CLIPS, rewards=0 * CLIPS.rewards + 3), "", "do not vary"),
        (replace(CLIPS, observations=CLIPS.observations + np.inf), "hold NaN", "hold NaN"),
    ],
)
def test_a_fit_that_cannot_be_measured_has_its_reason(replay, actions, rewards):
    found = alignment.measure(replay)
    for noun, words in (("action", actions), ("reward", rewards)):
        for name in (f"{noun}_fit", f"{noun}_shift", f"shifted_{noun}_fit"):
            assert words in found.figures[name].reason if words else found.value(name) is not None
    assert bool(found.exhibits) == (not actions or not rewards)


def test_the_replays_shares_are_counted():
    replay = clips(10, 12)
    replay.is_first[:] = np.isin(np.arange(12), [0, 3, 8])
    replay.is_first[0, 10] = True  # episodes of 5 steps, and one of 2
    last = np.roll(replay.is_first, -1, 1) & (np.arange(12) < 11)
    replay.is_terminal[:] = last & (np.arange(10) < 4)[:, None]
    last[9, 2] = False  # a reset that follows no last frame
    replay.rewards[:] = 0
    replay.rewards[:3, 3], replay.rewards[1, 4:6] = 1, (-7, 4)
    replay.observations[:, 6], replay.actions[2, :3] = replay.observations[:, 5], np.nan
    replay = replace(replay, is_last=last)
    found = experience.FAMILY.measure(examine(agent(), replay, replay))
    expected = {"nonfinite_steps": 3 / 120, "largest_reward": 7, "reward_range": 11}
    expected |= {"rewarded_resets": 3 / 21, "flag_conflicts": 1 / 21, "terminal_share": 9 / 21}
    assert {name: found.value(name) for name in expected} == pytest.approx(expected)
    assert found.value("episode_lengths") == 2
    changed = np.broadcast_to(np.arange(12) != 6, (10, 12))
    assert_estimates(found.figures, frames_changed=ratio(changed, 1, ~replay.is_first))


def test_the_largest_weight_and_state_are_magnitudes():
    layer = torch.nn.Linear(3, 2)
    layer.weight.data[:], layer.bias.data[:] = (
        torch.tensor([2, -7, np.nan]),
        torch.tensor([5, np.inf]),
    )
    made = agent(layer=layer, imagine=lambda s, _: 0 * s + s.min().clamp(max=0) - 1, encode=None)
    made.encode = lambda x: 0 * x[..., [0, 0, 0, 0]]
    found = numerics.measure(examine(made, clips(9, 6)))
    names = ("nonfinite_weights", "largest_weight", "largest_state")
    assert [found.value(name) for name in names] == [3 / 8, 7, 5]


@pytest.mark.parametrize(("spread", "flat"), [(0.9e-5, True), (1.1e-5, False)])
def test_deviations_are_zero_only_within_round_off(spread, flat):
    values, counted = 300 * (1 + spread * np.array([[1, -1, 9.0]])), np.array([[True, True, False]])
    found = skill.deviations(torch.tensor(values), torch.tensor(counted))
    np.testing.assert_allclose(found, centred(values, counted) * (not flat))


def test_an_agent_without_finite_weights_has_no_largest():
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    assert "no torch module" in refusal(numerics, examine(agent()), "largest_weight")
    layer.weight[:], layer.bias[:] = -0.25, np.nan
    assert numerics.measure(examine(agent(layer=layer))).value("largest_weight") == 0.25
    layer.weight[:] = np.inf
    assert "None is finite" in refusal(numerics, examine(agent(layer=layer)), "largest_weight")
    found = numerics.measure(examine(agent(layer=layer)))
    assert [name.rpartition(".")[2] for name in found.not_finite] == ["weight", "bias"]


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"decode": lambda s: s[..., 1:] / 0}, "decoder"),
        ({"value": lambda s: s[:, 0] / 0, "predict_reward": None}, "critic"),
        ({"predict_continuation": lambda s: s[:, 0] * np.nan}, "continuation"),
        ({"policy": lambda s: Normal(s[:, :2] * np.nan, 1, validate_args=False)}, "actor"),
        ({"imagine": lambda s, _: s / 0}, "dynamics"),
        ({"traced": lambda s: {"prior": s[..., :2] / 0}}, "prior"),
        ({"traced": lambda s: {"reward": s[..., 0] / 0}}, "reward"),
    ],
)
def test_a_part_whose_output_is_not_finite_is_named_unless_the_experience_is_to_blame(
    changes, part
):
    replay = clips()
    (named,) = numerics.measure(examine(agent(**changes), replay)).not_finite
    assert part in named
    replay.observations[0, 0, 0] = np.nan
    assert numerics.measure(examine(agent(**changes), replay)).not_finite == ()


def test_without_last_flags_an_episode_ends_where_the_next_begins():
    replay = clips(10, 12)
    replay.is_first[:] = np.isin(np.arange(12), [0, 1, 3, 6, 11])
    assert experience.FAMILY.measure(examine(agent(), replay, replay)).value("episode_lengths") == 3


def test_counted_zeros_are_flat_whatever_lies_beside_them():
    values, counted = torch.tensor([[0, 0, 9.0]]), torch.tensor([[True, True, False]])
    assert not skill.deviations(values, counted).any()
