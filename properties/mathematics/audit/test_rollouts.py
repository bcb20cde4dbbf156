"""The measures of the dynamics, the critic and the actor, each against its formula written out."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical

from properties.mathematics.audit import arbitrary
from properties.mathematics.audit.arbitrary import (
    DISCOUNT,
    FEWEST,
    WARM_UP,
    agent,
    applied,
    assert_estimates,
    centred,
    clips,
    examine,
    ratio,
    refusal,
    scored,
    states,
)
from worldlemma.audit.measures import actor, critic, dynamics
from worldlemma.audit.measures.imagination import random_actions
from worldlemma.protocols import Traits

CLIPS = clips()
COUNTED = scored(CLIPS)
STARTS = COUNTED & ~CLIPS.is_terminal


@pytest.fixture(autouse=True)
def own_luck():
    with torch.random.fork_rng([]):
        yield


def at_starts(values):
    grid = np.zeros(STARTS.shape)
    grid[STARTS] = values
    return grid


@pytest.mark.parametrize(
    ("length", "decodes", "starts"),
    [(15, True, [4, 5, 6]), (27, False, range(4, 19, 2)), (9, True, [4]), (6, True, [4])],
)
def test_open_loop_errors_follow_the_recorded_actions_to_the_episodes_end(
    length, decodes, starts, monkeypatch
):
    made, replay = agent() if decodes else agent(decode=None), clips(length=length)
    monkeypatch.setattr(
        dynamics, "random_actions", lambda played, n, _: played.amin(0).expand(n, -1)
    )
    found, state = dynamics.measure(examine(made, replay)), states(made, replay)
    real, wrong = replay.observations if decodes else state, replay.actions[~replay.is_first].min(0)
    horizons = [h for h in (1, 2, 4, 8) if starts[0] + h < length]

    def errors(start, h):
        true = other = state[:, start]
        for t in range(start + 1, start + h + 1):
            true = applied(made.imagine, true, replay.actions[:, t])
            other = applied(made.imagine, other, np.tile(wrong, (len(other), 1)))
        guesses = [
            applied(made.decode, s) if decodes else s for s in (true, other, state[:, start])
        ]
        guesses += [real[:, start], real.mean((0, 1))]
        going = ~replay.is_first[:, start + 1 : start + h + 1].any(1)
        return [*(((guess - real[:, start + h]) ** 2).mean(1) for guess in guesses), going]

    curves, scores = found.exhibits["horizons"], []
    assert (curves["horizons"], curves["space"]) == (
        horizons,
        "observation" if decodes else "state",
    )
    for place, h in enumerate(horizons):
        *squares, going = np.stack([errors(start, h) for start in starts], -1)
        for name, each in zip(
            ["model", "wrong_actions", "held", "last", "mean"], squares, strict=True
        ):
            point = curves[name][place]["value"], *curves[name][place]["interval"]
            assert point == pytest.approx(tuple(ratio(each, 1, going)), rel=1e-4), name
        model, other, held, *naive = squares
        naive = min(naive, key=lambda each: (each * going).sum())
        scores.append(
            [ratio(*pair, going) for pair in [(model, naive), (model, held), (other, model)]]
        )
    open_loop, held, wrong = (sorted(map(tuple, each)) for each in zip(*scores, strict=True))
    expected = {"open_loop_error": open_loop[0], "held_state_error": held[0]}
    assert_estimates(found.figures, **expected, wrong_action_error=wrong[-1])
    assert ("film" in found.exhibits) <= decodes


def test_each_step_of_the_open_loop_has_luck_of_its_own():
    """A walk of unit steps, in a world that stands still, is off by h after h steps."""
    replay = clips(200)
    replay.observations[:], replay.is_first[:, 1:] = 0, False
    walker = agent(imagine=lambda s, _: s + torch.randn_like(s), decode=None)
    curve = dynamics.measure(examine(walker, replay)).exhibits["horizons"]["model"]
    assert [point["value"] for point in curve] == pytest.approx([1, 2, 4, 8], rel=0.12)  # 4 sigma


def test_the_critics_error_is_a_product_over_two_futures_so_that_their_luck_cancels():
    made = agent(luck=0.02, policy=lambda s: s @ arbitrary.ACT)
    examination = examine(made)
    found, futures = critic.measure(examination), examination.policy_rollouts()
    values = at_starts(applied(made.value, states(made, CLIPS))[STARTS])
    earned = [at_starts(future.rewards) for future in futures]
    first, second = (at_starts(future.rewards + future.remainder) for future in futures)
    assert not np.allclose(first, second)
    x, y = (centred(each, STARTS) / each[STARTS].std() for each in (values, first + second))
    assert_estimates(
        found.figures,
        critic_error=ratio((values - first) * (values - second), earned[0] * earned[1], STARTS),
        critic_correlation=ratio(x * y, 1, STARTS, within=(-1, 1)),
    )
    assert found.exhibits["values"]["value"] == pytest.approx(values[STARTS], abs=1e-5)
    assert found.exhibits["values"]["imagined"] == pytest.approx((first + second)[STARTS] / 2)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_perfect_correlation_has_no_interval_beyond_it(sign):
    made = agent(
        imagine=lambda s, _: s, predict_continuation=None, predict_reward=lambda s: s[:, 0]
    )
    made.value = lambda s: sign * s[:, 0]
    found = critic.measure(examine(made)).figures["critic_correlation"]
    assert found.value == pytest.approx(sign)
    assert sign in [pytest.approx(end) for end in found.interval]
    assert np.ptp(found.interval) > 0.01


@pytest.mark.parametrize("entropy_in_value", [False, True])
def test_the_critics_error_on_record_takes_the_newer_half(entropy_in_value):
    made = agent(traits=Traits(discount=DISCOUNT, entropy_in_value=entropy_in_value))
    values = applied(made.value, states(made, CLIPS))
    returns = critic.recorded_returns(CLIPS, torch.tensor(values), DISCOUNT, 8)
    earned, rest, steps = (part.numpy() for part in returns)
    counted = COUNTED & (steps > 0) & (np.arange(21) >= 10)[:, None]

    def error(later):
        pair = values - earned - later, earned
        return ratio(
            *(np.square(centred(x, counted) if entropy_in_value else x) for x in pair), counted
        )

    line = np.polyval(np.polyfit(values[counted], rest[counted], 1), values)
    assert_estimates(
        critic.measure(examine(made)).figures,
        recorded_critic_error=error(rest),
        foreseeable_critic_error=error(line),
    )


def test_the_actors_edge_is_in_deviations_of_what_random_actions_earn():
    examination = examine(agent(luck=0.05))
    found = actor.measure(examination).figures
    futures = examination.policy_rollouts() + examination.random_rollouts()
    earned = np.array([at_starts(future.rewards) for future in futures])
    valued = earned + [at_starts(future.remainder) for future in futures]

    def edge(returns):
        deviation = np.sqrt(returns[2:, STARTS].var(0, ddof=1).mean())
        return ratio((returns[:2].mean(0) - returns[2:].mean(0)) / deviation, 1, STARTS)

    assert_estimates(
        found,
        imagined_return=ratio(earned[:2].mean(0), 1, STARTS),
        random_return=ratio(earned[2:].mean(0), 1, STARTS),
        actor_edge=edge(earned),
        actor_value_edge=edge(valued),
    )


def policys_measures(replay, mean, variance):
    """From the action's mean and variance in each state."""
    counted, played = scored(replay), torch.tensor(replay.actions[~replay.is_first])
    decided = (centred(mean, counted) ** 2).sum(-1)
    total = decided + variance.sum(-1)
    chance = random_actions(played, 4096, torch.Generator().manual_seed(0)).var(0).sum().item()
    chose = np.pad(counted[:, 1:], ((0, 0), (0, 1))) & (np.arange(40) >= 30)[:, None]
    taken, meant = centred(np.roll(replay.actions, -1, 1), chose), centred(mean, chose)
    return {
        "state_dependence": ratio(decided, total, counted),
        "action_variety": ratio(total, chance, counted),
        "policy_match": ratio((taken * meant).sum(-1), (meant**2).sum(-1), chose),
    }


def test_a_discrete_policy_is_measured_by_its_probabilities():
    replay, made = clips(40), agent(policy=lambda s: Categorical(logits=s @ arbitrary.ACT))
    replay.actions[:] = replay.actions == replay.actions.max(-1, keepdims=True)
    found, counted = actor.measure(examine(made, replay)), scored(replay)
    chances = applied(lambda s: made.policy(s).probs, states(made, replay))
    shares = chances[counted].mean(0)
    assert_estimates(
        found.figures,
        top_action=ratio(chances[..., shares.argmax()], 1, counted),
        **policys_measures(replay, chances, chances * (1 - chances)),
    )
    assert found.exhibits["actions"]["shares"] == pytest.approx(shares)
    recorded = replay.actions[~replay.is_first].mean(0)
    assert found.exhibits["actions"]["recorded"] == pytest.approx(recorded)


def test_a_continuous_policy_is_measured_by_draws_whose_own_noise_is_taken_off():
    replay = clips(40)
    examination, counted = examine(agent(), replay), scored(replay)
    found, state = actor.measure(examination), examination.states().flatten(0, 1)
    draws = examination.checked().act(state, 3, 8).double().numpy().reshape(8, 40, -1, 2)
    mean, variance = draws.mean(0), draws.var(0, ddof=1)
    true_share = 1 - variance[counted].mean(0) / 8 / mean[counted].var(0)
    assert_estimates(found.figures, **policys_measures(replay, true_share**0.5 * mean, variance))
    assert "not one discrete choice" in found.figures["top_action"].reason
    assert len(found.exhibits["actions"]["dimensions"]) == 2
    for index, shown in enumerate(found.exhibits["actions"]["dimensions"]):
        own, played = draws[:, counted, index].ravel(), replay.actions[~replay.is_first, index]
        edges = np.linspace(min(*own, *played), max(*own, *played), 13)
        assert shown["edges"] == pytest.approx(edges)
        for name, x in (("shares", own), ("recorded", played)):
            assert shown[name] == pytest.approx(np.histogram(x, edges)[0] / len(x))


def test_random_actions_of_several_choices_are_the_distinct_ones_on_record():
    generator = torch.Generator().manual_seed(0)
    for recorded in ([[1, 0, 1], [0, 1, 0], [0, 1, 0], [0, 1, 0]], [[0], [1], [1], [1]]):
        drawn = random_actions(torch.tensor(recorded).float(), 2000, generator)
        kinds, counts = drawn.unique(dim=0, return_counts=True)
        assert kinds.tolist() == sorted(recorded[:2])
        assert counts[0] == pytest.approx(1000, abs=90)  # four sigma


@pytest.mark.parametrize("recorded", [torch.eye(3), torch.tensor([[-1.0, 5], [2, 6]])], ids=str)
def test_random_actions_take_their_luck_from_the_generator(recorded):
    first, again = (random_actions(recorded, 50, torch.Generator().manual_seed(1)) for _ in "ab")
    assert torch.equal(first, again)
    assert (recorded.amin(0) <= first).all()
    assert (first <= recorded.amax(0)).all()


def unbroken(count, length=15):
    replay = clips(count, length)
    replay.is_first[:, 1:] = replay.is_terminal[:] = False
    return replay


NOISY = {"imagine": lambda s, _: torch.randn_like(s), "predict_reward": lambda s: s[:, 0]}
STILL = replace(CLIPS, observations=0 * CLIPS.observations)


@pytest.mark.parametrize(
    ("family", "name", "changes", "replay", "words"),
    [
        (dynamics, "open_loop_error", {}, clips(length=WARM_UP + 1), "takes clips of 6"),
        (dynamics, "open_loop_error", {}, unbroken(FEWEST - 1), "8 clips of 6"),
        (dynamics, "open_loop_error", {}, unbroken(FEWEST), ""),
        (dynamics, "open_loop_error", {}, STILL, "Nothing changes"),
        (critic, "critic_error", {"traits": None}, CLIPS, "discount is not known"),
        (critic, "critic_error", NOISY, CLIPS, "too small or too uneven"),
        (critic, "critic_correlation", NOISY, CLIPS, "hardly depends"),
        (
            critic,
            "critic_error",
            {"value": lambda s: (1 - s[:, 0] ** 2).log()} | NOISY,
            CLIPS,
            "fails",
        ),
        (
            critic,
            "recorded_critic_error",
            {},
            replace(CLIPS, rewards=0 * CLIPS.rewards),
            "not vary",
        ),
        (
            critic,
            "recorded_critic_error",
            {},
            replace(CLIPS, rewards=CLIPS.rewards + np.inf),
            "finite",
        ),
        (
            actor,
            "actor_edge",
            {"imagine": lambda s, a: s + 1e-7 * a[:, :1]},
            CLIPS,
            "do not change",
        ),
        (actor, "actor_edge", {"imagine": lambda s, a: s + 1e-2 * a[:, :1]}, CLIPS, ""),
        (actor, "actor_value_edge", {"value": None}, CLIPS, "no critic"),
        (actor, "imagined_return", {"imagine": None}, CLIPS, "no dynamics"),
        (actor, "state_dependence", {"policy": None}, clips(3), "no actor"),
        (actor, "state_dependence", {"policy": lambda s: 0 * s[:, :2]}, CLIPS, "one action"),
        (actor, "policy_match", {"policy": lambda s: 0 * s[:, :2]}, clips(40), "not depend"),
        (
            actor,
            "action_variety",
            {},
            replace(CLIPS, actions=0 * CLIPS.actions + 2),
            "all the same",
        ),
    ],
)
def test_what_cannot_be_measured_has_its_reason_and_no_number(family, name, changes, replay, words):
    reason = refusal(family, examine(agent(**changes), replay), name)
    assert words in reason if words else not reason


@pytest.mark.parametrize("size", [2, 3])
def test_a_random_choice_includes_the_actions_that_were_never_taken(size):
    drawn = random_actions(torch.eye(size)[[0, 0]], 40, torch.Generator().manual_seed(0))
    assert torch.equal(drawn.unique(dim=0), torch.eye(size).flip(0))
