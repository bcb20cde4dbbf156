"""rlax's returns and transforms. It takes a discount and a λ for each step, in place of flags."""

import numpy as np
import pytest

from properties.product.spec.libraries.findings import EVEN_BINS, findings

rlax = pytest.importorskip("rlax", reason="rlax is not installed: run `tox -e libraries`")


def lambda_returns(rewards, next_values, terminated, truncated, *, gamma, lam):
    return rlax.lambda_returns(rewards, gamma * ~terminated, next_values, lam * ~truncated)


def n_step(rewards, next_values, terminated, truncated, *, gamma, n):
    return rlax.n_step_bootstrapped_returns(
        rewards, gamma * ~terminated, next_values, n, 1.0 * ~truncated
    )


def gae(rewards, values, next_values, terminated, truncated, *, gamma, lam):
    """It takes T + 1 values in one array, which has no room for an episode's last observation."""
    return rlax.truncated_generalized_advantage_estimation(
        rewards, gamma * ~terminated, lam * ~truncated, np.append(values, next_values[-1])
    )


def gae_with_limits(rewards, values, next_values, terminated, truncated, *, gamma, lam):
    """So, at a time limit, the last value goes into the reward and the step counts as an end."""
    rewards = rewards + gamma * next_values * (truncated & ~terminated)
    ends = terminated | truncated
    return gae(rewards, values, next_values, ends, ends, gamma=gamma, lam=lam)


def symlog(x):
    return {"symlog": rlax.signed_logp1(x), "symexp": rlax.signed_expm1(x)}


def two_hot(values, bins):
    return rlax.transform_to_2hot(values, bins[0], bins[-1], len(bins))


@pytest.mark.parametrize(
    ("contract", "function", "clauses"),
    [
        ("lambda_returns", lambda_returns, None),
        ("n_step", n_step, None),
        ("gae", gae_with_limits, None),
        ("symlog", symlog, None),
        ("two_hot", two_hot, EVEN_BINS),
    ],
)
def test_it_conforms(contract, function, clauses):
    assert findings(function, contract, clauses=clauses) == {}


def test_one_array_of_values_cannot_express_a_time_limit():
    found = findings(gae, "gae")
    assert set(found) == {"bootstraps_at_truncation", "any_endings"}
    assert found["bootstraps_at_truncation"] == ["bootstraps from the next episode's first value"]
