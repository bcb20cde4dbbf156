"""Which logged episodes make up a checkpoint's return."""

import numpy as np
import pytest

from worldlemma.audit.returns import add_return, default_reach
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


def test_both_ends_count_and_an_empty_window_is_missing_not_zero():
    returns = logged([89, 90, 110, 111], [50, -3, -1, 50])
    full, empty = ({"step": step, "intervals": {}, "unmeasured": {}} for step in (100, 500))
    add_return(full, returns, 10)
    add_return(empty, returns, 10)
    assert (full["return"], full["episodes"]) == (-2, 2)
    assert full["intervals"]["return"] == pytest.approx((-2 - 12.706, -2 + 12.706), abs=1e-3)  # t₁
    assert (empty["return"], empty["episodes"]) == (None, 0)
    assert "--return-window" in empty["unmeasured"]["return"]
