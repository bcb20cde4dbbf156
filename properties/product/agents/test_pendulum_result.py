"""The committed Pendulum-P result, the manual and the defaults tell one story."""

import json

from experiments.pendulum import page
from worldlemma import agents
from worldlemma._core.settings import config_from_json


def test_the_manual_shows_the_committed_result():
    assert page.filled_page() == page.PAGE.read_text("utf-8")


def test_the_result_was_measured_with_todays_defaults():
    measured = config_from_json(
        agents.TrainConfig, json.loads(page.COMMITTED.read_text())["config"]
    )
    assert measured == agents.configure("Pendulum-P", seed=measured.seed)
