"""The certificate for learned values is the spec's interval, and contains the truth."""

import numpy as np
import pytest
from hypothesis import strategies as st

from properties.mathematics.theorems.solver import as_mdp
from worldlemma import InputError
from worldlemma.bisimulation import certify_values
from worldlemma_spec import Outcome, for_all
from worldlemma_spec.csr.instances import absorbing
from worldlemma_spec.csr.models import residual_certificate
from worldlemma_spec.mdp import action_values, optimal_values, policy_chain, value_range
from worldlemma_spec.strategies import finite_mdps, policies


@for_all(data=st.data(), mdp=finite_mdps(), size=st.sampled_from([0.01, 1.0]), on=st.booleans())
def test_the_interval_is_the_claims_and_contains_the_true_values(data, mdp, size, on):
    policy = data.draw(policies(mdp)) if on else None
    judged = policy_chain(mdp, policy) if on else mdp
    truth = optimal_values(judged)
    guess = truth + size * np.random.default_rng(0).standard_normal(mdp.states)
    options = {"gamma": mdp.gamma, "policy": policy}
    once, twice = (certify_values(as_mdp(mdp), guess, backups=k, **options) for k in (1, 2))
    yield (claimed := residual_certificate(judged, guess))
    yield Outcome(lhs=[once.lower, truth], rhs=[truth, once.upper], tol=1e-9)

    backed_up = action_values(judged, guess).max(axis=1)
    change = backed_up - guess
    middle = backed_up + mdp.gamma / (1 - mdp.gamma) * (change.min() + change.max()) / 2
    limits = np.array([mdp.rewards.min(), mdp.rewards.max()]) / (1 - mdp.gamma)
    ends = np.clip([middle - claimed.rhs, middle + claimed.rhs], *limits)
    assert np.allclose([once.lower, once.upper], ends)
    assert once.bound == pytest.approx(np.abs(ends - guess).max())
    assert once.trivial == pytest.approx(value_range(mdp))
    assert np.allclose(twice.upper, certify_values(as_mdp(mdp), backed_up, **options).upper)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": [1.0]}, "one entry for each state"),
        ({"values": [0, np.nan]}, "values"),
        ({"backups": 0}, "at least 1"),
        ({"backups": 1.5}, "whole number"),
        ({"gamma": 1}, "gamma"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        certify_values(as_mdp(absorbing(0, 1)), **{"values": [0, 0], "gamma": 0.5, **options})
