"""The value bounds of both papers on a trained filter and a trained encoder.

Each bound must not be violated. Those that are offered as useful must also beat the trivial one.
"""

import numpy as np
import pytest

from experiments.bounds import encoding, filtering
from properties.mathematics.theorems.solver import metric
from worldlemma_spec.audit import stability, value
from worldlemma_spec.csr import models, values


@pytest.fixture(scope="module")
def filtered():
    return filtering.train(0, episodes=60, updates=150)


def test_the_filters_cells_obey_the_value_bounds(filtered):
    mdp, model, labels, weights = filtered.mdp, filtered.model, filtered.labels, filtering.WEIGHTS
    assert labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]  # only the rewards say which are copies
    d, d_model = metric(mdp, **weights), metric(model, **weights)
    values.aggregation_error(mdp, labels, 1, d, **weights).assert_holds()
    values.weighted_aggregation_error(mdp, labels, 1, d, **weights).assert_holds()
    models.residual_certificate(mdp, filtered.values).assert_holds()

    theorem = models.learned_value_gap(
        mdp, model, labels, 1, d=d, d_model=d_model, d_encoder=filtered.distances, **weights
    )
    assert not theorem.unmet
    assert not theorem.violated
    measured = filtering.measure(filtered)
    assert measured["Theorem 2, corrected"] == pytest.approx(theorem.rhs, rel=1e-3)
    assert measured["True error"] <= measured["Certificate, 3 backups"] <= measured["Certificate"]
    assert measured["Certificate"] < min(measured["Trivial"], theorem.rhs) / 10


def test_the_encoders_measured_channels_bound_its_true_gap():
    audited = encoding.audit(encoding.train(0))
    case, policy = audited.case, audited.policy
    assert np.array_equal(case.labels, np.arange(16) // 2)  # it has dropped the tint
    assert case.gap(policy) > 0.01
    value.value_error(case).assert_holds()
    value.value_gap(case, policy).assert_holds()
    stability.stability_bound(case, policy, audited.proxies, audited.bridges).assert_holds()

    printed = stability.printed_stability_bound(case, policy, audited.proxies, audited.bridges)
    assert not printed.unmet
    assert not printed.violated
    measured = encoding.measure(audited)
    assert measured["True gap"] <= measured["Certificate"] <= measured["2e / (1 − γ)"]
