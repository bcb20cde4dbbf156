"""The filter's linear path, through the contract that is offered to everybody else."""

import numpy as np
import torch

import worldlemma_spec as spec
from worldlemma.csr.arrays import weights_of
from worldlemma.csr.linear.kalman import KalmanPath, LinearStep
from worldlemma.csr.linear.statespace import StateSpace, covariances


def linear_path(device):
    """In NumPy, or on a device. Its model has actions and offsets, which are zero here."""

    def given(values):
        values = np.float32(values) if values.dtype == float else values
        return values if device is None else torch.from_numpy(values).to(device)

    def kalman(readings, A, Q, C, R, m, P):
        size, channels, noise = len(A), len(C), np.sqrt(R.diagonal())
        process, sensor, initial = map(np.linalg.cholesky, (Q, R, P))
        dynamics, readout = np.pad(A, ((0, 0), (0, 2))), np.pad(C, ((0, 0), (0, 1)))
        model = StateSpace(dynamics, readout, process, sensor, m, initial)
        path = KalmanPath(channels, 1, variances=False).to(device)
        path.adopt(model, noise, np.arange(channels), np.arange(1))
        weights = weights_of(path, as_numpy=device is None)
        state, states = given(np.zeros((1, path.state_size))), []
        for t, reading in enumerate(readings[:, None]):
            step = LinearStep(weights, state, *map(given, (np.zeros((1, 1)), np.array([t]), noise)))
            *_, state = step.update(given(np.nan_to_num(reading)), given(~np.isnan(reading)))
            states.append(np.reshape(state.tolist(), (-1, path.capacity))[: 1 + size, :size])
        usual, states = covariances(model, len(readings)).filtered, np.array(states)
        return {"means": states[:, 0], "covariances": usual + states[:, 1:]}

    return kalman


@spec.parametrize(linear_path(None), contract="kalman")
def test_the_linear_path_conforms(clause):
    clause()


def test_it_conforms_in_torch_too(device):
    spec.check(linear_path(device), contract="kalman", cases=2).assert_passed()
