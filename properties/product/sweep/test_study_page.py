"""The control study is tuned fairly, and its page quotes the committed results."""

import pytest

from experiments.control.page import PAGE, blocks, committed
from experiments.control.tuning import best, candidates
from experiments.publishing import filled
from worldlemma._core.settings import flatten_config

BASELINES = ("raw", "stack", "dbc", "dmbp")
each_study = pytest.mark.parametrize("name", ["pendulum", "hopper"])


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


@each_study
def test_each_tuned_method_ran_with_its_best_settings(name):
    sweeps = committed()
    tried = candidates(sweeps[f"tuning-{name}"])
    for series in series_of(sweeps[f"study-{name}"]):
        settings = flatten_config(series["settings"])
        task, method = settings["task"], settings["method"]
        assert {(task, baseline) for baseline in BASELINES} <= tried.keys()
        if (task, method) in tried:
            assert best(tried[task, method]).choices.items() <= settings.items(), series["label"]


@each_study
def test_no_reported_seed_was_tuned_on(name):
    sweeps = committed()
    tuned, reported = seeds_of(sweeps[f"tuning-{name}"]), seeds_of(sweeps[f"study-{name}"])
    assert tuned
    assert reported
    assert not tuned & reported


def test_no_baseline_had_fewer_candidates_than_csr_adm_on_hopper():
    tried = candidates(committed()["tuning-hopper"])
    fewest = min(len(tried["Hopper-P", method]) for method in BASELINES)
    assert fewest >= len(tried["Hopper-P", "csr-adm"])
