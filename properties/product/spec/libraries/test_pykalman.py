"""pykalman's filter, which takes missing readings as a masked array."""

import numpy as np
import pytest

from properties.product.spec.libraries.findings import findings, matching

pykalman = pytest.importorskip("pykalman")


def kalman(readings, A, Q, C, R, m, P):
    model = pykalman.KalmanFilter(A, C, Q, R, initial_state_mean=m, initial_state_covariance=P)
    # It would take a single row for one channel's series, so an empty step is added.
    padded = np.ma.masked_invalid(np.vstack([readings, np.nan * readings[:1]]))
    means, covariances = model.filter(padded)
    return {"means": means[:-1], "covariances": covariances[:-1]}


def test_it_conforms_but_for_its_documented_rule_on_missing_channels():
    assert findings(kalman, "kalman") == matching(
        "skips the whole reading when one channel is missing",
        "with_missing_channels",
        "with_correlated_noise",
    )
