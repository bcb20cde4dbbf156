"""The project's own learners, through the contracts that are offered to everybody else."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec

import worldlemma_spec as spec
from worldlemma.agents.experience import Encoded, Transitions, from_rows, to_rows
from worldlemma.agents.sac import soft_target
from worldlemma.csr import Episode
from worldlemma.dreamer import experience, layers, losses
from worldlemma_spec.contracts.replay import FIELDS

EVEN_BINS = ["between_bins", "on_a_bin", "beyond_the_ends"]


def tensors(*arrays):
    return [torch.tensor(np.asarray(array), dtype=torch.float32) for array in arrays]


def dreamer_returns(rewards, next_values, terminated, truncated, *, gamma, lam):
    """Dreamer files each step under the state that it arrives at, so a first row is added."""
    rows = rewards, next_values, gamma * ~terminated, lam * ~(terminated | truncated)
    return losses.lambda_returns(*tensors(*(np.append(7.0, row)[:, None] for row in rows)))[:, 0]


def dreamer_advantages(rewards, values, *rest, **options):
    return dreamer_returns(rewards, *rest, **options).numpy() - values


def dreamer_n_step(*arrays, gamma, n):
    """With λ = 1, the return of a clip's first row is its n-step return."""
    clips = ([array[t : t + n] for array in arrays] for t in range(len(arrays[0])))
    return [dreamer_returns(*clip, gamma=gamma, lam=1.0)[0].item() for clip in clips]


def sac_target(rewards, next_q, next_log_probs, terminated, truncated, *, gamma, alpha):
    arrays = tensors(rewards, ~terminated, next_q, next_log_probs)
    return soft_target(*arrays, discount=gamma, temperature=alpha)


def symlog(x):
    return {"symlog": layers.symlog(*tensors(x)), "symexp": layers.symexp(*tensors(x))}


def two_hot(values, bins):
    """The loss's gradient in the logits is their softmax less the target's weights.

    Its bins span ±20 in symlog space, so the values are carried there.
    """
    logits = torch.zeros(len(values), len(bins), dtype=torch.float64, requires_grad=True)
    targets = layers.symexp(torch.tensor(20 * values / bins[-1]))
    losses.two_hot_loss(logits, targets).sum().backward()
    return 1 / len(bins) - logits.grad


def kl_balancing(posterior, prior, *, dynamics, representation, free_nats):
    q, p = (logits.requires_grad_() for logits in tensors(posterior, prior))
    terms = losses.latent_losses(q.softmax(-1), p.softmax(-1), free_nats=free_nats)
    loss = (dynamics * terms[0] + representation * terms[1]).mean()
    loss.backward()
    return {"loss": loss, "posterior_gradient": q.grad, "prior_gradient": p.grad}


def sac_replay(observations, actions, rewards, next_observations, terminated, truncated, capacity):
    """Episodes go through the run folder's layout and back, and are then sampled."""
    stops = [*np.flatnonzero((terminated | truncated)[:-1]) + 1, len(rewards)]
    episodes = [
        Episode(
            np.append(observations[start], next_observations[start:stop])[:, None],
            actions[start:stop, None],
            rewards[start:stop],
            terminated[stop - 1],
        )
        for start, stop in itertools.pairwise([0, *stops])
    ]
    episodes = list(from_rows(to_rows(episodes)))
    encoded = [Encoded(each.observations, each.rewards, None) for each in episodes]
    stored = Transitions(episodes, encoded, capacity, torch.device("cpu"))
    batch = stored.sample(400, np.random.default_rng(0))
    columns = *batch[:4], 1 - batch.continues
    return {name: column.flatten() for name, column in zip(FIELDS, columns, strict=True)}


class Scripted(gymnasium.Env):
    """Plays the contract's steps, showing each observation as a frame of that grey."""

    observation_space = gymnasium.spaces.Box(0, 255, (1, 1, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(32)

    def __init__(self, steps):
        self.steps, self.t = steps, 0

    def reset(self, *, seed=None, options=None):
        return np.full((1, 1, 1), self.steps[0][self.t], np.uint8), {}

    def step(self, action):
        _, due, reward, seen, terminated, truncated = (array[self.t] for array in self.steps)
        assert action == due
        self.t += 1
        return np.full((1, 1, 1), seen, np.uint8), reward, terminated, truncated, {}


def dreamer_replay(*steps, capacity):
    """A transition is two neighbouring rows of a clip, unless the second starts an episode."""
    with pytest.MonkeyPatch.context() as patch:
        script = EnvSpec("scripted", lambda: Scripted(steps))
        patch.setitem(experience.ENVIRONMENTS, "scripted", script)
        player = experience.Player("scripted", [0])
    buffer = experience.ReplayBuffer(capacity)
    for action in steps[1].astype(int):
        if not player.row or player.row["is_last"]:
            buffer.add(experience.stack_rows([player.advance(0)]))
        buffer.add(experience.stack_rows([player.advance(action)]))
    clips = buffer.sample(400, 2, np.random.default_rng(0))
    clips = {key: rows[:, ~clips["is_first"][1]] for key, rows in clips.items()}
    before, after = clips["observation"].reshape(2, -1)
    columns = before, clips["action"][1].argmax(-1), clips["reward"][1], after
    return dict(zip(FIELDS, (*columns, clips["is_terminal"][1]), strict=True))


@pytest.mark.parametrize(
    ("contract", "function", "clauses"),
    [
        ("lambda_returns", dreamer_returns, None),
        ("gae", dreamer_advantages, None),
        ("n_step", dreamer_n_step, None),
        ("sac_target", sac_target, None),
        ("symlog", symlog, None),
        ("two_hot", two_hot, EVEN_BINS),
        ("kl_balancing", kl_balancing, None),
        ("replay", sac_replay, None),
        ("replay", dreamer_replay, None),
    ],
)
def test_the_project_conforms(contract, function, clauses):
    spec.check(function, contract=contract, clauses=clauses, cases=16).assert_passed()
