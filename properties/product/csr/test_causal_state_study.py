"""The causal state study: its page, its results and today's defaults tell one story."""

import numpy as np
import pytest

from experiments.causal_state import page, planted, returns
from worldlemma import agents
from worldlemma._core.settings import config_from_json


def test_the_tables_are_current():
    assert page.filled_page() == page.PAGE.read_text("utf-8")


def test_the_returns_were_measured_with_todays_defaults():
    for arm, runs in page.cases("returns").items():
        for run in runs:
            measured = config_from_json(agents.TrainConfig, run["config"])
            assert measured == returns.configuration(arm, run["seed"])


@pytest.mark.parametrize("case", ["An obstacle", "The parity of three flags"])
def test_a_planted_case_gives_its_committed_result(case):
    run = page.cases("planted")[case][0]
    assert planted.measure(case, run["seed"]).items() <= run.items()


def test_a_source_that_is_half_kept_counts_against_the_selection_either_way():
    half = np.array([[1, 0, 0, 0], [0, 0.5**0.5, 0.5**0.5, 0]])
    assert planted.tally(half, 2) == {"matter": 2, "lost": 1, "distractors": 2, "dropped": 1}
