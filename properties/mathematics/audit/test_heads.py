"""The measures of the decoder, the latent and the heads, each against its formula written out."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence

from properties.mathematics.audit import arbitrary
from properties.mathematics.audit.arbitrary import (
    FEWEST,
    USUAL_REWARD,
    agent,
    applied,
    assert_estimates,
    centred,
    clips,
    events,
    examine,
    r_squared,
    ratio,
    refusal,
    scored,
    states,
)
from worldlemma.audit.measures import continuation, decoder, latent, prediction, regression, reward
from worldlemma.audit.measures.estimate import Estimate
from worldlemma.protocols import Traits

CLIPS, EVENTS = clips(), events()
COUNTED = scored(CLIPS)
SPOILT = {"traced": lambda state: {"reward": state[..., 0] / 0, "prior": state[..., :2] / 0}}


@pytest.mark.parametrize("traced", [False, True])
def test_the_reward_heads_scores(traced):
    """A trace's own rewards are used where it has them."""
    made = agent(traced=lambda state: {"reward": state[..., 0]} if traced else {})
    real, found = CLIPS.rewards, reward.measure(examine(made))

    def predicted(replay, imagined):
        state = states(made, replay, imagined=imagined)
        return state[..., 0] if traced and not imagined else applied(made.predict_reward, state)

    excess = EVENTS.rewards[:, -1:] - USUAL_REWARD
    for prefix, imagined in (("", False), ("imagined_", True)):
        guess = predicted(CLIPS, imagined)
        above = predicted(EVENTS, imagined)[:, -1:] - guess[COUNTED & (real == USUAL_REWARD)].mean()
        rare = (excess != 0) & ~EVENTS.is_first[:, -1:]
        expected = {
            "reward_r2": r_squared((guess - real) ** 2, centred(real, COUNTED) ** 2, COUNTED),
            "reward_recall": ratio(np.sign(excess) * above, abs(excess), rare),
        }
        assert_estimates(found.figures, **{prefix + name: x for name, x in expected.items()})
    seen = predicted(CLIPS, False)
    assert_estimates(found.figures, reward_error=ratio((seen - real) ** 2, real**2, COUNTED))
    assert found.exhibits["rewards"]["real"] == real[COUNTED].tolist()
    assert found.exhibits["rewards"]["predicted"] == pytest.approx(seen[COUNTED], abs=1e-6)


def test_the_continuation_heads_scores():
    made, ends = agent(), CLIPS.is_terminal
    found = continuation.measure(examine(made)).figures

    def chance(replay, imagined):
        return 1 - applied(made.predict_continuation, states(made, replay, imagined=imagined))

    for prefix, imagined in (("", False), ("imagined_", True)):
        guess = chance(CLIPS, imagined)
        above = chance(EVENTS, imagined)[:, -1:] - guess[COUNTED & ~ends].mean()
        expected = {
            "continuation_r2": r_squared((guess - ends) ** 2, centred(ends, COUNTED) ** 2, COUNTED),
            "terminal_recall": ratio(above, 1, (EVENTS.is_terminal & ~EVENTS.is_first)[:, -1:]),
        }
        assert_estimates(found, **{prefix + name: x for name, x in expected.items()})
    assert_estimates(found, false_endings=ratio(chance(CLIPS, False), 1, COUNTED & ~ends))


def test_a_chance_of_ending_has_no_interval_beyond_1():
    nearly_always = agent(predict_continuation=lambda s: 1.0 * (s[:, 0] == s[:, 0].median()))
    found = continuation.measure(examine(nearly_always)).figures["false_endings"]
    assert found.value < found.interval[1] == 1


@pytest.mark.parametrize("count", [0, 1, FEWEST - 1, FEWEST])
def test_a_score_takes_eight_rare_events(count):
    replay, rare = clips(), events()
    chosen = COUNTED & (COUNTED.cumsum().reshape(COUNTED.shape) <= count)
    replay.rewards[:], replay.is_terminal[:] = USUAL_REWARD + chosen, chosen
    last = np.arange(len(rare.rewards)) <= count  # the first of them is a reset
    rare.rewards[:, -1], rare.is_terminal[:, -1] = USUAL_REWARD + last, last
    examination = examine(agent(), replay, rare)
    for family, name in [
        (reward, "reward_r2"),
        (reward, "reward_recall"),
        (continuation, "continuation_r2"),
        (continuation, "terminal_recall"),
    ]:
        words = "do not vary" if (name, count) == ("reward_r2", 0) else f" {count}."
        reason = refusal(family, examination, name)
        assert words in reason if count < FEWEST else not reason, name


@pytest.mark.parametrize("spare", [-1, 0])
def test_a_reward_is_rare_only_where_half_the_steps_earn_the_usual_one(spare):
    replay = clips(20, 14)
    replay.is_first[:, 1:], replay.rewards[:] = False, USUAL_REWARD
    replay.rewards[:, 4:] += np.maximum(np.arange(1, 201) - 100 - spare, 0).reshape(20, 10)
    assert bool(refusal(reward, examine(agent(), replay), "reward_recall")) == (spare < 0)


def test_the_decoders_errors_by_key_leave_out_what_is_not_decoded():
    extras = np.float32(np.random.default_rng(0).normal(size=(*COUNTED.shape, 4)))
    made = agent(
        decode=lambda s: s @ arbitrary.SHOW * torch.tensor([1, 1, np.nan]),
        decode_extras=lambda s: 2 * s,
        traits=Traits(input_keys=(("a", 1), ("b", 1), ("c", 1)), extra_keys=(("d", 3), ("e", 1))),
    )
    found = decoder.measure(examine(made, replace(CLIPS, extras=extras)))
    seen, state = CLIPS.observations, states(made, CLIPS)
    inputs = (applied(made.decode, state) - seen) ** 2, (seen - seen.mean((0, 1))) ** 2
    beside = (2 * state - extras) ** 2, centred(extras, COUNTED) ** 2

    def score(squares, *columns):
        return ratio(*(each[..., columns].sum(-1) for each in squares), COUNTED)

    whole = {"decoder_error": score(inputs, 0, 1), "extras_error": score(beside, 0, 1, 2, 3)}
    assert_estimates(found.figures, **whole)
    keys = {"a": score(inputs, 0), "b": score(inputs, 1), "d": score(beside, 0, 1, 2)}
    assert_estimates(found.decoder_keys, **keys, e=score(beside, 3))
    assert found.decoder_keys.keys() == set("abcde")
    assert "leaves it out" in found.decoder_keys["c"].reason
    assert "needs images" in found.figures["moving_error"].reason


def test_the_errors_of_images_are_taken_on_all_pixels_and_on_those_that_moved():
    frames = np.random.default_rng(0).integers(100, 150, (*COUNTED.shape, 2, 5, 3), np.uint8)
    made = agent(encode=lambda x: x.flatten(-3), decode=lambda s: s.unflatten(-1, (3, 2, 5)) ** 2)
    made.traced = lambda state: {"prior": None}
    examination, x = examine(made, replace(CLIPS, observations=frames)), frames / 255
    found = decoder.measure(examination)
    moved = (abs(x - np.roll(x, 1, 1)) > 0.1).any(-1, keepdims=True)
    squares = (x**2 - x) ** 2, (x - x.mean((0, 1))) ** 2
    expected = {
        name: ratio(*((each * mask).sum((2, 3, 4)) for each in squares), COUNTED)
        for name, mask in (("decoder_error", 1), ("moving_error", moved))
    }
    assert_estimates(found.figures, **expected)
    assert_estimates(found.decoder_keys, observation=expected["decoder_error"])
    assert "No vectors" in found.figures["extras_error"].reason
    papers = prediction.measure(examination).figures
    assert_estimates(
        papers, reconstruction_mse=ratio(squares[0].mean((2, 3, 4)), 1, x[..., 0, 0, 0] > 0)
    )
    still = examine(made, replace(CLIPS, observations=frames // 8))
    assert "No pixel moves" in refusal(decoder, still, "moving_error")


def test_the_papers_errors_count_a_reset_for_the_reconstruction_alone():
    made = agent(traced=lambda state: {"reward": state[..., 0]})
    state, continued = states(made, CLIPS), ~CLIPS.is_first
    squares = (applied(made.decode, state) - CLIPS.observations) ** 2
    assert_estimates(
        prediction.measure(examine(made)).figures,
        one_step_mse=ratio(((state[..., :2] - state[..., 2:] / 2) ** 2).mean(-1), 1, continued),
        reconstruction_mse=ratio(squares.mean(-1), 1, continued | True),
        reward_mae=ratio(abs(state[..., 0] - CLIPS.rewards), 1, continued),
    )


def beliefs(kind, state):
    """Three groups, of which one is too faint to count as active."""
    gains = torch.tensor([2.0, 0.03, 0.7])
    if kind is Normal:
        return tuple(Normal(gains * state[..., k : k + 3], 0.4 + 0.2 * k) for k in (0, 1))
    return tuple(Categorical(logits=k * gains[:, None] * state[..., None, :]) for k in (1, -0.5))


@pytest.mark.parametrize("kind", [Categorical, Normal])
def test_the_latents_information_is_its_divergence_from_the_average_posterior(kind):
    made = agent(traced=lambda state: {"beliefs": beliefs(kind, state)})
    found = latent.measure(examine(made))
    posterior, prior = beliefs(kind, torch.tensor(states(made, CLIPS)))
    if kind is Normal:
        means = posterior.mean[COUNTED]
        average = Normal(means.mean(0), (means.var(0, correction=0) + 0.4**2).sqrt())
    else:
        average = Categorical(posterior.probs[COUNTED].mean(0))
    information, kl = (kl_divergence(posterior, other).numpy() for other in (average, prior))
    assert_estimates(
        found.figures,
        information=ratio(information.sum(-1), 1, COUNTED),
        kl=ratio(kl.sum(-1), 1, COUNTED),
        prior_error=ratio(kl.sum(-1), information.sum(-1), COUNTED),
    )
    assert found.value("active_groups") == (information[COUNTED].mean(0) > 0.02).sum() == 2
    if kind is Normal:
        assert "no such limit" in found.figures["capacity"].reason
    else:
        assert found.figures["capacity"] == Estimate(np.log(4) * 3)


@pytest.mark.parametrize("has_state", [True, False])
def test_a_deterministic_latent_has_squared_distances_and_a_linear_probe(has_state):
    made = agent(traced=lambda state: {} if has_state else {"state": None})
    state, found = states(made, CLIPS), latent.measure(examine(made)).figures
    posterior, seen = state[..., :2], centred(CLIPS.observations, COUNTED)
    given = (state if has_state else posterior)[COUNTED], seen[COUNTED], COUNTED.nonzero()[0]
    errors = np.zeros(COUNTED.shape)
    errors[COUNTED] = regression.held_out_residuals(*map(torch.tensor, given)).square().sum(1)
    squares = (posterior - state[..., 2:] / 2) ** 2, centred(posterior, COUNTED) ** 2
    assert_estimates(
        found,
        prior_error=ratio(*(each.sum(-1) for each in squares), COUNTED),
        state_r2=r_squared(errors, (seen**2).sum(-1), COUNTED),
    )
    assert all("no beliefs" in found[name].reason for name in ("information", "kl", "capacity"))


def with_one(name, value):
    """The replay with one counted entry of that array replaced."""
    replay = clips()
    getattr(replay, name)[tuple(np.argwhere(COUNTED)[0])] = value
    return replay


@pytest.mark.parametrize(
    ("family", "name", "changes", "replay", "words"),
    [
        (reward, "reward_r2", SPOILT, CLIPS, "reward head returned NaN"),
        (reward, "reward_r2", {}, with_one("rewards", np.inf), "without finite rewards"),
        (reward, "reward_r2", {"traced": lambda _: {"state": None}}, CLIPS, "no reward head"),
        (reward, "reward_error", {}, replace(CLIPS, rewards=0 * CLIPS.rewards), "is zero"),
        (continuation, "false_endings", {}, replace(CLIPS, is_terminal=None), "does not say"),
        (continuation, "continuation_r2", {}, replace(CLIPS, is_terminal=COUNTED), "Every frame"),
        (decoder, "decoder_error", {"decode": None}, CLIPS, "no decoder"),
        (decoder, "decoder_error", {"decode": lambda s: s[..., :3] / 0}, CLIPS, "returned NaN"),
        (decoder, "decoder_error", {}, clips(FEWEST - 1), "gives 7"),
        (decoder, "extras_error", {}, replace(CLIPS, extras=CLIPS.actions), "no decoder of"),
        (latent, "prior_error", {"traced": lambda _: {"prior": None}}, CLIPS, "no latent"),
        (latent, "prior_error", SPOILT, CLIPS, "latent returned NaN"),
        (latent, "prior_error", {"encode": lambda x: 0 * x @ arbitrary.SEE}, CLIPS, "the same"),
        (latent, "state_r2", {}, replace(CLIPS, observations=0 * CLIPS.observations), "the same"),
        (prediction, "one_step_mse", SPOILT, CLIPS, "prior returned NaN"),
        (prediction, "one_step_mse", {"traced": lambda _: {"prior": None}}, CLIPS, "no prior"),
        (prediction, "one_step_mse", SPOILT, with_one("actions", np.nan), "actions hold NaN"),
        (prediction, "one_step_mse", {}, clips(9, 1), "no two consecutive"),
        (prediction, "reconstruction_mse", {"decode": None}, CLIPS, "no decoder"),
        (prediction, "reward_mae", {}, with_one("actions", np.nan), "no reward head"),
        (prediction, "reward_mae", {}, with_one("rewards", np.nan), "without their rewards"),
        (prediction, "reward_mae", {}, with_one("rewards", np.inf), "infinite values"),
    ],
)
def test_what_cannot_be_measured_has_its_reason_and_no_number(family, name, changes, replay, words):
    assert words in refusal(family, examine(agent(**changes), replay), name)
