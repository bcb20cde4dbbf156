"""The baselines' losses and estimators, against slow references."""

import copy
import math

import numpy as np
import pytest
import torch

from properties.mathematics.agents import textbook
from properties.mathematics.agents.textbook import (
    ACTIONS,
    CPU,
    DISCOUNT,
    FEATURES,
    SIZE,
    close,
    configured,
    gradient,
)
from worldlemma.agents.baselines.dbc import DBC
from worldlemma.agents.baselines.dmbp import DMBP, CleanDMBP, _Windows
from worldlemma.agents.baselines.frames import FrameStack
from worldlemma.agents.baselines.recurrent import Memories, RecurrentSAC, draw_clips
from worldlemma.agents.experience import Batch, Transitions
from worldlemma.csr import Episode


def flat(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def huber(difference):
    return torch.where(difference.abs() < 1, difference**2 / 2, difference.abs() - 0.5)


def test_dbcs_encoder_learns_from_the_critics_and_its_three_losses_but_not_the_actor():
    generator = torch.Generator().manual_seed(0)
    rates = "sac.policy_rate=0.3", "sac.target_rate=0.2", "dbc.learning_rate=0.003"
    dbc = DBC(FEATURES, ACTIONS, configured("dbc.bisimulation_weight=3", *rates), generator, CPU)
    for weight in dbc.learned.parameters():  # so that it differs from its averages
        weight.data.mul_(1.2)
    batch, first = (textbook.random_batch(generator) for _ in range(2))
    *noise, shock = textbook.coming_noise(generator, 8)
    before = flat(dbc.learned), flat(dbc.target_encoder)

    z, next_z = dbc.learned(batch.features), dbc.learned(first.next_features).detach()
    encoded = batch._replace(features=z, next_features=dbc.target_encoder(batch.next_features))
    critic_loss = textbook.losses_of(dbc, encoded, noise)["critics"][0]
    mean, spread = dbc.model.dynamics(torch.cat([z, batch.actions], dim=1)).chunk(2, dim=1)
    std, r = 1e-4 + (10 - 1e-4) / (1 + (-spread).exp()), first.rewards
    apart = [
        huber(z[i] - z[i - 1])
        - huber(r[i] - r[i - 1])
        - DISCOUNT * torch.hypot(mean[i] - mean[i - 1], std[i] - std[i - 1]).detach()
        for i in range(SIZE)
    ]
    likelihood = torch.distributions.Normal(mean, std).log_prob(next_z).mean()
    losses = {
        "bisimulation": torch.stack(apart).square().mean(),
        "dynamics": -likelihood - math.log(2 * math.pi) / 2,
        "reward": (dbc.model.reward(mean + std * shock)[:, 0] - r).square().mean(),
    }
    total = 3 * losses["bisimulation"] + losses["dynamics"] + losses["reward"]
    own = list(dbc.learned.parameters())
    wanted = gradient(critic_loss, own), gradient(total, [*own, *dbc.model.parameters()])

    dbc.train(batch, first)

    for adam, slope, rate in zip(dbc._adams, wanted, (0.001, 0.003), strict=True):
        # After one step, Adam's mean is a tenth of the gradient.
        close(torch.cat([10 * state["exp_avg"].flatten() for state in adam.state.values()]), slope)
        assert adam.defaults["lr"] == rate
    for name, loss in losses.items():
        close(dbc.metrics()[f"dbc/{name}_loss"], loss.detach())
    assert not torch.equal(flat(dbc.learned), before[0])
    close(flat(dbc.target_encoder), before[1].lerp(flat(dbc.learned), 0.2))
    close(flat(dbc.encoder), before[1].lerp(flat(dbc.learned), 0.3))


BETAS = np.exp(-24.552 / (np.arange(1, 101) + 3.0651) - 3.1702)
KEPT = np.cumprod(1 - BETAS)
"""DMBP's β and ᾱ."""


def predicted_noise(network, diffused, kept, past, actions):
    """ε from DDPM's own x_k = sqrt(ᾱ) x + sqrt(1 - ᾱ) ε, at noise 0.5."""
    level = torch.as_tensor((1 / kept - 1) ** 0.5).expand(len(past), 1)
    change = (diffused / kept**0.5 - past[:, :2]) / (level + 0.5)
    return network(torch.cat([change, past, actions, level / 0.5], dim=1))


@pytest.mark.parametrize("feedback", ["paper", "code"])
def test_dmbps_loss_weighs_each_unrolled_step_by_its_number_and_feeds_estimates_back(feedback):
    dmbp = CleanDMBP(2, 1, configured("dmbp.history=3", f"dmbp.feedback={feedback}"), CPU)
    network, random = copy.deepcopy(dmbp._learned).double(), torch.Generator().manual_seed(1)
    shapes = [(SIZE, 6), (SIZE, 4, 2), (SIZE, 4, 1)]
    given = past, states, actions = [torch.randn(shape, generator=random) for shape in shapes]
    real = torch.arange(4) < torch.arange(SIZE)[:, None] % 4 + 1
    twin, start = dmbp._generator.clone_state(), np.abs((1 / KEPT - 1) ** 0.5 - 0.5).argmin() + 1
    kept = torch.tensor(KEPT)[torch.randint(start, (SIZE, 1), generator=twin)]
    noise, wanted = torch.randn((SIZE, 4, 2), generator=twin), 0
    for m in range(4):
        diffused = kept.sqrt() * states[:, m] + (1 - kept).sqrt() * noise[:, m]
        guess = predicted_noise(network, diffused, kept, past, actions[:, m])
        wanted += (m + 1) * ((guess - noise[:, m]).square() * real[:, m, None]).mean()
        source = diffused if feedback == "paper" else states[:, m]
        past = torch.cat([(source - (1 - kept).sqrt() * guess) / kept.sqrt(), past[:, :4]], dim=1)

    loss = dmbp._unrolled_loss(*given, real.float())

    close(loss.detach(), wanted.detach())
    close(gradient(loss, [*dmbp._learned.parameters()]), gradient(wanted, [*network.parameters()]))


@torch.no_grad()
def test_dmbp_denoises_by_the_mean_of_ddpms_reverse_chains_or_online_in_one_step():
    random = torch.Generator().manual_seed(1)
    past, readings, actions = (torch.randn((3, size), generator=random) for size in (6, 2, 1))
    config = configured("dmbp.history=3", "dmbp.frames=2", "dmbp.start=12")
    published, online = CleanDMBP(2, 1, config, CPU), DMBP(2, 1, config, CPU)
    network, kept, ends = copy.deepcopy(published.network).double(), [1, *KEPT], []
    for draws in published._draws.unbind(dim=1):
        x = kept[12] ** 0.5 * readings.double()
        for k in range(12, 0, -1):
            guess, beta = predicted_noise(network, x, kept[k], past, actions), BETAS[k - 1]
            x = (x - beta / (1 - kept[k]) ** 0.5 * guess) / (1 - beta) ** 0.5
            x += (beta * (1 - kept[k - 1]) / (1 - kept[k])) ** 0.5 * draws[k - 1]
        ends.append(x)
    assert len(ends) == 50
    guess = predicted_noise(online.network, readings * 0.8**0.5, 0.8, past, actions)  # s = 0.5
    for dmbp, wanted in (published, torch.stack(ends).mean(0)), (online, readings - 0.5 * guess):
        features, memory = dmbp.advance(past, readings, actions)
        close(memory, torch.cat([wanted, past[:, :4]], dim=1))
        assert torch.equal(features, memory[:, :4])
    clean, _ = published.in_training().advance(past[:, :4], readings, actions)
    assert torch.equal(clean, torch.cat([readings, past[:, :2]], dim=1))


def recurrent_case(lengths, *overrides):
    config = configured("method=recurrent", "sac.horizon=2", "recurrent.memory_dim=5", *overrides)
    random = np.random.default_rng(0)
    episodes = [
        Episode(*(random.normal(size=s).astype("f") for s in [(n + 1, 2), (n, 3), n]), n % 2 == 1)
        for n in lengths
    ]
    front_end = Memories(2, ACTIONS, config, CPU)
    front_end.learn(episodes, None)
    encoded = front_end.in_training().encode(episodes)
    return config, front_end, Transitions(episodes, encoded, 100, CPU, repeat=config.action_repeat)


def test_clips_of_held_actions_teach_only_their_first_steps_and_have_room_for_the_horizon():
    config, _, replay = recurrent_case([13, 2, 6], "recurrent.length=3", "action_repeat=3")
    reached = set()
    for seed in range(10):
        rows, clip, time = draw_clips(replay, config, np.random.default_rng(seed))
        reached |= set(rows[clip, time])
        assert time.max() + 2 * 3 <= rows.shape[1]
    assert reached == {1, 4, 7, 10, 13, 15, 18, 21}


def test_clips_give_each_step_its_burn_in_and_horizon_and_reach_every_step():
    config, _, replay = recurrent_case([13, 2, 6], "recurrent.length=3", "recurrent.burn_in=4")
    starts, ends, reached = np.array([0, 14, 17]), np.array([13, 16, 23]), []
    for seed in range(40):
        rows, clip, time = draw_clips(replay, config, np.random.default_rng(seed))
        episode = np.searchsorted(ends, rows[:, 0])
        assert np.array_equal(rows, np.minimum(rows[:, :1] + np.arange(9), ends[episode, None]))
        steps = rows[clip, time]
        assert np.array_equal(steps, rows[clip, 0] + time)
        assert (time - 1 >= np.minimum(4, steps - 1 - starts[episode[clip]])).all()
        assert time.max() <= 7
        reached += steps.tolist()
    assert set(reached) == set(range(24)) - set(starts)


def test_each_memory_learns_from_its_own_loss_through_time():
    rates = "sac.policy_rate=0.3", "sac.target_rate=0.2"
    config, front_end, replay = recurrent_case([9, 2, 6], *rates)
    generator = torch.Generator().manual_seed(0)
    sac = RecurrentSAC.behind(front_end, ACTIONS, config, generator, CPU)
    for weight in sac.memories.parameters():  # so that they differ from their averages
        weight.data.mul_(1.3)
    before = flat(sac.target_memory), flat(front_end.network)
    rows, clip, time = draw_clips(replay, config, np.random.default_rng(3))
    inputs = torch.from_numpy(replay.features[rows, 5:-5])

    def unrolled(memory):
        """One step at a time, as when acting."""
        state, outputs = (torch.zeros(len(rows), 5),) * 2, []
        for t in range(rows.shape[1]):
            state = memory.step(inputs[:, t], *state)
            outputs.append(state[0])
        return torch.stack(outputs, dim=1)

    own, theirs, target = map(
        unrolled, (sac.memories.actor, sac.memories.critics, sac.target_memory)
    )
    later = time + (rows[clip, time + 1] != rows[clip, time])
    _, actions, rewards, _, continues = replay.batch(rows[clip, time], 2, DISCOUNT)
    features = torch.cat([own, inputs, theirs], dim=2)[clip, time - 1]
    following = torch.cat([own, inputs, target], dim=2)[clip, later]
    batch = Batch(features, actions, rewards, following, continues)
    losses = textbook.losses_of(sac, batch, textbook.coming_noise(generator))
    wanted = {
        name: gradient(losses[name][0], [*getattr(sac.memories, name).parameters()])
        for name in ("actor", "critics")
    }

    sac.learn(replay, np.random.default_rng(3))

    for name, slope in wanted.items():
        weights = getattr(sac.memories, name).parameters()
        close(torch.cat([weight.grad.flatten() for weight in weights]), slope)
        close(getattr(sac, name).gradient, gradient(*losses[name]))
    close(flat(sac.target_memory), before[0].lerp(flat(sac.memories.critics), 0.2))
    close(flat(front_end.network), before[1].lerp(flat(sac.memories), 0.3))


def numbered_episodes(*lengths):
    """Observation t of episode e is (100 e + t) twice, and the action before it is minus that."""
    times = [np.float32(100 * e + np.arange(n + 1))[:, None] for e, n in enumerate(lengths)]
    return [Episode(np.hstack([t, t]), -t[1:], 0 * t[1:, 0], False) for t in times]


def test_dmbps_windows_begin_at_every_step_and_stay_inside_their_episodes():
    lengths = (6, 1, 3)
    windows = _Windows(numbered_episodes(*lengths), 3, 4, CPU)
    past, states, actions, real = windows.sample(300, torch.Generator().manual_seed(0))
    starts = states[:, 0, 0].int().tolist()
    assert set(starts) == {100 * e + t + 1 for e, n in enumerate(lengths) for t in range(n)}
    for row, start in enumerate(starts):
        episode, t = divmod(start, 100)
        before = [100 * episode + max(t - back, 0) for back in (1, 1, 2, 2, 3, 3)]
        count = min(4, lengths[episode] - t + 1)
        assert (past[row].tolist(), real[row].tolist()) == (before, [m < count for m in range(4)])
        assert states[row, :count, 1].tolist() == list(range(start, start + count))
    assert torch.equal(actions[..., 0], -states[..., 0])


@pytest.mark.parametrize(("kind", "rate"), [(DMBP, 1), (CleanDMBP, 0.01)])
@pytest.mark.parametrize(("new_steps", "updates"), [(None, 3), (20, 2)])
def test_dmbp_learns_by_clipped_adam_steps_which_its_average_follows(
    kind, rate, new_steps, updates
):
    counts = "dmbp.first_updates=3", "dmbp.updates_per_step=0.1", "dmbp.batch_size=5"
    config = configured("dmbp.learning_rate=0.05", *counts)
    (ours, twin), episodes = (kind(2, 1, config, CPU) for _ in "ab"), numbered_episodes(6, 3)
    windows, weights = _Windows(episodes, 4, 6, CPU), list(twin._learned.parameters())
    adam, average, losses = torch.optim.Adam(weights, lr=0.05), flat(twin.network), []
    for _ in range(updates):
        losses.append(twin._unrolled_loss(*windows.sample(5, twin._generator)))
        length = gradient(losses[-1], weights).norm()
        assert length > 10
        for weight, slope in zip(weights, torch.autograd.grad(losses[-1], weights), strict=True):
            weight.grad = 10 * slope / length
        adam.step()
        average = average.lerp(flat(twin._learned), rate)

    logged = ours.learn(episodes, new_steps)

    close(flat(ours._learned), flat(twin._learned))
    close(flat(ours.network), average)
    close(logged["dmbp/loss"], torch.stack(losses).mean().detach())
    for found, wanted in zip(ours._optimiser.state.values(), adam.state.values(), strict=True):
        close(found["exp_avg"], wanted["exp_avg"])


def test_dbc_draws_one_set_of_steps_for_its_critics_and_its_model(monkeypatch):
    config, episodes = configured("sac.horizon=3"), numbered_episodes(6, 3)
    episodes = [episode._replace(rewards=episode.actions[:, 0]) for episode in episodes]
    replay = Transitions(episodes, FrameStack(2, 1, 1).encode(episodes), 99, CPU)
    given = []
    monkeypatch.setattr(DBC, "train", lambda self, *batches: given.extend(batches))
    DBC(2, 1, config, torch.Generator(), CPU).learn(replay, np.random.default_rng(0))
    for batch, horizon in zip(given, (3, 1), strict=True):
        wanted = replay.sample(SIZE, np.random.default_rng(0), horizon, DISCOUNT)
        assert all(map(torch.equal, batch, wanted))


def test_a_recurrent_sac_acts_on_the_memories_that_it_trains():
    _, front_end, _ = recurrent_case([9])
    random = np.random.default_rng(1)
    episode = Episode(*(random.normal(3, 2, s).astype("f") for s in [(7, 2), (6, 3), 6]), False)
    front_end.learn([episode], None)
    inputs = np.hstack([episode.observations, np.vstack([[0, 0, 0], episode.actions])])
    inputs = torch.tensor((inputs - inputs.mean(0)) / inputs.std(0)).float()[None]
    for each in (front_end, front_end.in_training()):
        wanted = torch.cat([each.network.actor(inputs), inputs, each.network.critics(inputs)], 2)
        close(each.encode([episode])[0].features, wanted[0].detach())
