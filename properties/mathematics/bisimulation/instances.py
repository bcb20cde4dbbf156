"""MDPs for the solver's tests and benchmarks, and a slow solver to compare with."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

ABSORBING = np.eye(2)[:, None], np.array([[0.0], [1.0]])
"""Two absorbing states that pay 0 and 1."""


def golden(kind, prefix=""):
    """Parametrise a test's `case` over the independently computed cases of one kind."""
    cases = json.loads((Path(__file__).parents[2] / "golden" / "csr.json").read_text())["cases"]
    cases = [case for case in cases if case["kind"] == kind and case["id"].startswith(prefix)]
    return pytest.mark.parametrize("case", cases, ids=[case["id"] for case in cases])


def garnet(states, actions, branching, seed=0):
    """Random transitions to `branching` next states, and uniform rewards."""
    rng = np.random.default_rng(seed)
    P = np.zeros((states, actions, states))
    for row in P.reshape(-1, states):
        row[rng.choice(states, branching, replace=False)] = rng.dirichlet(np.ones(branching))
    return P, rng.random((states, actions))


def with_copies(P, R, copies, seed=0):
    """Copy every state, splitting incoming mass at random. State s is a copy of s % S."""
    rng = np.random.default_rng(seed)
    states, actions = R.shape
    shares = rng.dirichlet(np.ones(copies), (copies * states, actions, states))
    split = np.tile(P, (copies, 1, 1))[..., None] * shares
    return split.swapaxes(2, 3).reshape(copies * states, actions, -1), np.tile(R, (copies, 1))


def pot_operator(d, P, R, c_r, c_t, p=1):
    """T d, with one `ot.emd2` call for each pair s < t and action, on the supports alone."""
    import ot

    supports = [[np.flatnonzero(row) for row in rows] for rows in P]
    image, costs = np.zeros_like(d), d**p
    for s, t in itertools.combinations(range(len(R)), 2):
        for a, (i, j) in enumerate(zip(supports[s], supports[t], strict=True)):
            future = ot.emd2(P[s, a, i], P[t, a, j], costs[i[:, None], j]) ** (1 / p)
            image[s, t] = max(image[s, t], c_r * abs(R[s, a] - R[t, a]) + c_t * future)
    return image + image.T
