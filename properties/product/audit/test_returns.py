"""Which logged episodes make up a checkpoint's return."""

import numpy as np
import pytest

from worldlemma.audit.returns import default_reach, return_near
from worldlemma.protocols import Returns


def logged(steps, values=None):
    return Returns(np.array(steps), np.array(values or steps, dtype=float), "a test")


@pytest.mark.parametrize(
    ("checkpoints", "episodes", "reach"),
    [
        ([50_000, 100_000], range(0, 100_000, 200), 5000),
        ([1000, 2000, 3000], range(0, 3000, 200), 500),
        ([50_000, 100_000], range(0, 100_000, 20_000), 25_000),
        ([1600], range(0, 1600, 200), 200),
    ],
    ids=["the paper's", "close checkpoints", "long episodes", "one checkpoint"],
)
def test_the_default_window(checkpoints, episodes, reach):
    assert default_reach(checkpoints, logged(list(episodes))) == reach


def test_a_close_checkpoint_keeps_its_own_returns():
    returns, steps = logged([5, 5, 15, 15, 100], [1, 3, 7, 9, 50]), [5, 15, 99, 100]
    found = [return_near(step, returns, 23, steps)[0].value for step in steps]
    assert found == [2, 8, 50, 50]


def test_both_ends_count_and_an_empty_window_is_missing_not_zero():
    returns = logged([89, 90, 110, 111], [50, -3, -1, 50])
    mean, episodes = return_near(100, returns, 10)
    assert (mean.value, episodes) == (-2, 2)
    assert mean.interval == pytest.approx((-2 - 12.706, -2 + 12.706), abs=1e-3)  # t₁
    missing, episodes = return_near(500, returns, 10)
    assert episodes == 0
    assert "--return-window" in missing.reason
