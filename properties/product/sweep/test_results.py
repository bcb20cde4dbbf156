"""The statistics, the results file and the report."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from worldlemma import InputError
from worldlemma.sweep import load_sweep, markdown_tables, plot_curves, read_results, run_sweep
from worldlemma.sweep.estimates import estimate

STORED = Path(__file__).parents[2] / "samples/format-1/sweep/grid-results.json"
GRID = '[[train]]\ntask = "Pendulum-P"\nseed = [0, 1, 2, 3]\n'


def test_a_result_of_format_1_gets_todays_intervals_and_keeps_the_rest():
    path = STORED.with_name("study-hopper.json")
    stored, read = json.loads(path.read_text()), read_results(path)
    assert (stored["format"], read["format"]) == (1, 3)
    for old, new in zip(*(each["training"][0]["series"] for each in (stored, read)), strict=True):
        assert new["final"] == estimate([run["returns"][-1] for run in old["runs"]])
        assert new["final"]["value"] == old["final"]["value"]
        old["final"] = new["final"]
    stored["training"][0]["title"] = "Hopper-P, noise 0.1"
    assert stored | {"format": 3} == read


def test_a_curve_is_estimated_step_by_step_and_two_seeds_give_no_interval():
    curves = np.random.default_rng(0).random((5, 3))
    assert np.array(estimate(curves)["interval"])[:, 1] == pytest.approx(
        estimate(curves[:, 1])["interval"]
    )
    assert estimate([1, 3]) == {"value": 2, "interval": None, "reason": "needs 3 seeds"}


@pytest.mark.usefixtures("no_report")
def test_the_table_places_each_method_against_both_floors(scripted, toml, tmp_path):
    scripted.levels |= {"raw": -4, "dbc": -50}
    path = toml(GRID + 'method = ["csr-adm", "stack", "raw", "dbc"]')
    table = markdown_tables(run_sweep(load_sweep(path), tmp_path / "out"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[4:10]]
    assert [(row[3], row[5]) for row in rows[:4]] == [
        ("102", "above both"),
        ("10.5", "not clearly above"),
        ("−2.50", "below constant"),
        ("−48.5", "below both"),
    ]
    assert [row[0] for row in rows[4:]] == ["Random actions", "Best constant action"]


@pytest.mark.usefixtures("no_report")
def test_labels_say_which_track_and_what_differs(scripted, toml, tmp_path):
    path = toml(f'{GRID}{GRID}method = "csr-adm-paper"\ndelta = [1, 2]')
    (panel,) = run_sweep(load_sweep(path, ["seed=0"]), tmp_path / "out")["training"]
    assert [series["label"] for series in panel["series"]] == [
        "CSR-ADM (corrected)",
        "CSR-ADM (as printed), delta=1",
        "CSR-ADM (as printed), delta=2",
    ]


@pytest.mark.usefixtures("no_report")
def test_a_configuration_has_one_colour_in_every_panel(scripted, toml, tmp_path):
    stack = f'{GRID}method = "stack"\n'
    path = toml(f"{stack}frames = [2, 4]\n{stack}frames = 4\nnoise = 0.5")
    results = run_sweep(load_sweep(path, ["seed=0"]), tmp_path / "out")
    both, alone = plot_curves(results).axes
    assert both.lines[0].get_color() != both.lines[1].get_color() == alone.lines[0].get_color()


def test_the_report_shows_floors_and_failures_and_keeps_text_as_text(scripted, toml, tmp_path):
    scripted.broken.update(("raw", seed) for seed in range(4))
    path = toml(f'title = "<script>"\n{GRID}method = ["csr-adm", "raw"]')
    run_sweep(load_sweep(path), tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script>" not in page
    for text in ("&lt;diverged&gt;", "0 of 4", "not measured", "Best constant action", "<svg"):
        assert text in page
    assert (tmp_path / "out" / "curves.svg").stat().st_size > 0


def test_a_stored_results_file_alone_gives_the_tables_and_the_plot(tmp_path):
    shutil.copy(STORED, tmp_path / "results.json")
    results = read_results(tmp_path)
    assert markdown_tables(results).count("| --- | --- |\n") == 3  # training, denoising, audits
    (panel,), (axes,) = results["training"], plot_curves(results).axes
    figures = [series["final"] for series in panel["series"]] + list(panel["floors"].values())
    assert [line.get_ydata()[-1] for line in axes.lines] == [each["value"] for each in figures]


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 4}', "Upgrade"), ('{"format": 1}', "not the results")]
)
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_results(tmp_path)
