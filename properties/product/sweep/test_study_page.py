"""The control study is tuned fairly, and its page quotes the committed results."""

import pytest

from experiments.control.page import PAGE, blocks, committed
from experiments.control.tuning import best, candidates
from experiments.publishing import filled
from worldlemma._core.settings import flatten_config
from worldlemma.sweep import load_sweep


def series_of(results):
    return [series for panel in results["training"] for series in panel["series"]]


def seeds_of(results):
    return {run["seed"] for series in series_of(results) for run in series["runs"]}


def test_the_manual_quotes_the_committed_results():
    generated = blocks()
    assert generated
    assert PAGE.read_text("utf-8") == filled(PAGE, generated)


def test_every_committed_sweep_finished_under_a_pass_of_the_properties():
    for name, results in committed().items():
        assert results["unfinished"] == [], name
        assert {gate["status"] for gate in results["gates"]} == {"passed"}, name


def test_each_result_has_the_jobs_of_its_preset():
    for name, results in committed().items():
        assert results["finished"] == [job.name for job in load_sweep(name).jobs], name


@pytest.mark.parametrize(
    ("name", "baselines"),
    [("pendulum", {"stack", "recurrent", "dbc", "dmbp", "dmbp-clean"}), ("hopper", {"dbc"})],
)
def test_each_baseline_was_tuned_and_ran_with_its_best_settings(name, baselines):
    sweeps = committed()
    tried, compared = candidates(sweeps[f"tuning-{name}"]), set()
    for series in series_of(sweeps[f"study-{name}"]):
        settings = flatten_config(series["settings"])
        if (method := settings["method"]) in baselines:
            own = tried[settings["task"], method]
            assert len(own) > 1
            assert best(own).choices.items() <= settings.items(), series["label"]
            compared.add(method)
    assert compared == baselines


@pytest.mark.parametrize("name", ["pendulum", "faults", "hopper", "short"])
def test_the_study_ran_with_the_settings_that_its_preset_gives_today(name):
    wanted = [job.settings for job in load_sweep(f"study-{name}").jobs if job.kind == "train"]
    ran = [
        flatten_config(series["settings"]) | {"seed": run["seed"], "distractors.seed": 0}
        for series in series_of(committed()[f"study-{name}"])
        for run in series["runs"]
    ]
    assert len(ran) == len(wanted) > 0
    assert all(flatten_config(settings) in ran for settings in wanted)


def test_no_reported_seed_was_tuned_on():
    tuned, reported = set(), set()
    for name, results in committed().items():
        (tuned if name.startswith("tuning-") else reported).update(seeds_of(results))
    assert tuned
    assert not tuned & reported
