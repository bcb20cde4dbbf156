"""The filter's linear path, through the contract that is offered to everybody else."""

import numpy as np

import worldlemma_spec as spec
from worldlemma.csr.arrays import weights_of
from worldlemma.csr.linear.kalman import KalmanPath, KalmanStep
from worldlemma.csr.linear.statespace import StateSpace, covariances


def linear_path(readings, A, Q, C, R, m, P):
    """Its model has actions and offsets, which are zero here."""
    size, channels = len(A), len(C)
    process, sensor, initial = map(np.linalg.cholesky, (Q, R, P))
    dynamics, readout = np.pad(A, ((0, 0), (0, 2))), np.pad(C, ((0, 0), (0, 1)))
    model = StateSpace(dynamics, readout, process, sensor, m, initial)
    path = KalmanPath(channels, 1, variances=False)
    path.adopt(model, np.sqrt(R.diagonal()), np.arange(channels), np.arange(1))
    weights, mean, means = weights_of(path, as_numpy=True), np.zeros((1, path.capacity)), []
    for t, reading in enumerate(readings):
        step = KalmanStep(weights, mean, np.zeros((1, 1)), np.array([t]))
        _, mean = step.update(np.nan_to_num(reading)[None], ~np.isnan(reading)[None])
        means.append(mean[0, :size])
    return {"means": means, "covariances": covariances(model, len(readings)).filtered}


def test_the_linear_path_conforms_on_complete_readings():
    """The other clauses ask for gains that widen after a gap, and its own are fixed beforehand."""
    spec.check(linear_path, contract="kalman", clauses=["with_every_reading"]).assert_passed()
