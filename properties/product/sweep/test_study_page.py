"""The control study is tuned fairly, and its page quotes the committed results."""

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


def test_dbc_runs_on_hopper_with_its_best_settings():
    chosen = best(candidates(committed()["tuning-hopper"])["Hopper-P", "dbc"]).choices
    jobs = [job for job in load_sweep("study-hopper").jobs if job.settings.get("method") == "dbc"]
    assert jobs
    assert all(chosen.items() <= flatten_config(job.settings).items() for job in jobs)


def test_no_reported_seed_was_tuned_on():
    tuned, reported = set(), set()
    for name, results in committed().items():
        (tuned if name.startswith("tuning-") else reported).update(seeds_of(results))
    assert tuned
    assert not tuned & reported
