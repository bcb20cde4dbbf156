"""Every contract rejects the mistakes that it knows, and names them and no others."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch

import worldlemma_spec as spec
from worldlemma_spec.contracts.replay import FIELDS

CONTRACTS = [spec.find_contract(name) for name in spec.contract_names()]
FAMILIES = {"takes the longest of some random probes"}
"""Its answers depend on a seed, so it is planted in test_audit_contracts.py."""


def named(function, contract, **options):
    result = spec.check(function, contract=contract, **{"cases": 2, "shrink": False, **options})
    assert all(failure.error is None for failure in result.failures)
    return result, {mistake.name for failure in result.failures for mistake in failure.mistakes}


@pytest.mark.parametrize(
    ("contract", "mistake"),
    [
        pytest.param(contract, mistake, id=f"{contract.name}: {mistake.name}")
        for contract in CONTRACTS
        for mistake in contract.mistakes
        if mistake.name not in FAMILIES and contract.name != "bisimulation_metric"
    ],
)
def test_each_known_mistake_fails_and_is_named(contract, mistake):
    def wrong(*args, **kwargs):
        answer = mistake.function(*args, **kwargs)
        return next(answer, None) if inspect.isgenerator(answer) else answer

    # The pinned cases alone must show it, whatever is generated.
    for clause in (replace(each, strategies={}) for each in contract.clauses if each.pinned):
        result, names = named(wrong, replace(contract, clauses=[clause]))
        if mistake.name in names:
            break
    assert mistake.name in names
    assert mistake.remedy
    assert all(f"  {row}: " in str(result) for row in ("yours", "expected", "tolerance"))


# What follows is written as people write it, and shares nothing with the contracts.


def gae(rewards, values, next_values, terminated, truncated, *, gamma, lam, slip=None):
    done = terminated | truncated
    mask = {"one flag": done, "no mask": 0 * done}.get(slip, terminated)
    cut = {"no cut at a limit": terminated}.get(slip, done)
    advantages, running = np.zeros(len(rewards), np.float32), 0.0
    for t in reversed(range(len(rewards))):
        shifted = slip == "values[t + 1]" and t + 1 < len(rewards)
        following = values[t + 1] if shifted else next_values[t]
        error = rewards[t] + gamma * following * (1 - mask[t]) - values[t]
        advantages[t] = running = error + gamma * lam * (1 - cut[t]) * running
    return 1.01 * advantages if slip == "1% high" else advantages


def n_step(rewards, next_values, terminated, truncated, *, gamma, n, slip=None):
    targets = []
    for t in range(len(rewards)):
        total = 0.0
        for k, i in enumerate(range(t, min(t + n, len(rewards)))):
            total += gamma**k * rewards[i]
            if terminated[i] or truncated[i]:
                break
        discount = gamma ** (n if slip == "always n" else k + 1)
        targets.append(total + discount * next_values[i] * (1 - terminated[i]))
    return targets


def sac(rewards, next_q, next_log_probs, terminated, truncated, *, gamma, alpha, slip=None):
    mask = {"one flag": terminated | truncated, "shared": terminated[-1]}.get(slip, terminated)
    return rewards + gamma * (1 - mask) * (next_q.min(axis=0) - alpha * next_log_probs)


def balance(posterior, prior, *, dynamics, representation, free_nats, slip=None):
    def divergence(q, p):
        laws = (torch.distributions.Categorical(logits=logits) for logits in (q, p))
        return torch.distributions.kl_divergence(*laws).sum(-1).clamp(min=free_nats).mean()

    q, p = (torch.tensor(x, requires_grad=True) for x in (posterior, prior))
    held = q if slip == "no detach" else q.detach()
    loss = dynamics * divergence(held, p) + representation * divergence(q, p.detach())
    loss.backward()
    return {"loss": loss, "posterior_gradient": q.grad, "prior_gradient": p.grad}


def two_hot(values, bins, slip=None):
    position = np.interp(values, bins, np.arange(len(bins)))
    low, weights = np.floor(position).astype(int), np.zeros((len(values), len(bins) + 1))
    high = np.ceil(position).astype(int) if slip == "ceiling" else low + 1
    weights[range(len(values)), low] += high - position
    weights[range(len(values)), high] += position - low
    return weights[:, :-1]


def kalman(readings, A, Q, C, R, mean, P, slip=None):
    means, covariances = [], []
    for y in readings:
        seen = ~np.isnan(y) | (slip == "zero innovation")
        H, noise = C[seen], (np.sqrt(R) if slip == "σ" else R)[np.ix_(seen, seen)]
        gain = P @ H.T @ np.linalg.inv(H @ P @ H.T + noise)
        mean, P = mean + gain @ np.nan_to_num(y[seen] - H @ mean), P - gain @ H @ P
        means.append(mean)
        covariances.append(P)
        mean, P = A @ mean, A @ P @ A.T + Q
    return {"means": means, "covariances": covariances}


def ring(observations, actions, rewards, following, terminated, truncated, capacity, slip=None):
    if slip == "one array":
        following = np.append(observations[1:], following[-1])
    slots = {}
    for t, row in enumerate(
        zip(observations, actions, rewards, following, terminated, strict=True)
    ):
        slots[t % capacity] = row
    return dict(zip(FIELDS, zip(*slots.values(), strict=True), strict=True))


@pytest.mark.parametrize(
    ("contract", "function", "slips"),
    [
        (
            "gae",
            gae,
            {
                "one flag": {"treats truncation as termination"},
                "no mask": {"bootstraps after termination"},
                "no cut at a limit": {"carries the sum across a truncation"},
                "values[t + 1]": {"bootstraps from the next episode's first value"},
                "1% high": set(),
            },
        ),
        (
            "n_step",
            n_step,
            {"always n": {"discounts the value by γⁿ even when fewer steps were taken"}},
        ),
        (
            "sac_target",
            sac,
            {
                "one flag": {"treats truncation as termination"},
                "shared": {"uses one termination flag for the whole batch"},
            },
        ),
        ("kl_balancing", balance, {"no detach": {"has no stop-gradient on the posterior"}}),
        ("two_hot", two_hot, {"ceiling": {"loses the weight of a value that lies on a bin"}}),
        (
            "kalman",
            kalman,
            {
                "σ": {"uses σ in place of σ² for the readings' noise"},
                "zero innovation": {"grows surer on a missing reading"},
            },
        ),
        ("replay", ring, {"one array": {"takes the reset for the next observation"}}),
    ],
)
def test_everyday_code_passes_and_its_slips_get_their_own_names(contract, function, slips):
    spec.check(function, contract=contract, cases=20).assert_passed()
    for slip, due in slips.items():
        result, names = named(lambda *a, slip=slip, **k: function(*a, **k, slip=slip), contract)
        assert not result.passed
        first = next((f.mistakes[0].name for f in result.failures if f.mistakes), None)
        assert ({first} if due else names) == due, str(result)


def test_a_shrunk_failure_says_whose_value_is_which():
    def one_flag(*arrays, **options):
        return gae(*arrays, **options, slip="one flag")

    (failure,) = spec.check(one_flag, contract="gae", fail_fast=True).failures
    assert failure.clause == "bootstraps_at_truncation"
    assert failure.inputs["rollout"].truncated.tolist() == [True]
    assert [" ".join(line.split()) for line in str(failure).splitlines()[1:4]] == [
        "Too small: the advantage at [0].",
        "yours: 0",
        "expected: 0.5",
    ]
    assert [mistake.name for mistake in failure.mistakes] == ["treats truncation as termination"]


def test_no_mistake_is_named_for_a_function_that_breaks_on_the_longer_cases():
    def fragile(*steps, capacity):
        answer = ring(*steps, capacity, slip="one array")
        return answer if len(steps[0]) < 10 else {"observations": answer["observations"]}

    result, names = named(fragile, "replay", clauses=["across_terminations"], cases=20)
    assert result.failures[0].outcome.violated
    assert not names
