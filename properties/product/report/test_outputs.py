"""The three result files and the terminal summary."""

import csv
import errno
import html
import json
import re
from pathlib import Path

import matplotlib
import pytest
from hypothesis import given
from hypothesis import strategies as st

from properties.product.report.documents import NO_DECODER, document
from worldlemma import InputError
from worldlemma._core import plot_style, wording
from worldlemma.audit.report import guard_results, terminal_summary, write_outputs
from worldlemma.audit.report.page import render_page
from worldlemma.audit.report.summary import bound_sentences
from worldlemma.tables.cells import to_step


def words_of(page):
    page = re.sub(r"<(style|svg).*?</\1>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    run, out = document(name="=1+1", window=(0, 400_000)), tmp_path_factory.mktemp("out")
    write_outputs([run], out)
    return run, out


def test_the_json_is_the_document_and_the_csv_agrees_with_it(written):
    run, out = written
    assert json.loads((out / "audit.json").read_text()) == run
    with (out / "metrics.csv").open(encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    points = run["calibration_corrected"]["points"]
    for line, row, point in zip(lines, run["checkpoints"], points, strict=True):
        assert (line["run"], line["reconstruction_mse"]) == ("'=1+1", "")
        assert NO_DECODER in line["unmeasured"]
        assert float(line["kappa"]) == row["kappa"]
        assert [float(line["tc_low"]), float(line["tc_high"])] == row["intervals"]["tc"]
        assert float(line["bound_corrected"]) == float(point["bound"])
    assert [line["findings"] for line in lines[-3:]] == ["", "collapse", "collapse"]


def test_findings_lead_and_every_figure_of_the_paper_follows(written):
    run, out = written
    page = (out / "report.html").read_text(encoding="utf-8")
    text, finding = words_of(page), run["findings"][-1]
    for summary in (text, " ".join(terminal_summary([run]).split())):
        assert summary.count(finding["remedy"]) == 1
        assert summary.index(finding["message"]) < summary.index("12 checkpoints")
        assert "guarantee" not in summary
    for exhibit in ["Table 2", *(f"Figure {number}" for number in (2, 4, 5, 6, 7, 10, 11))]:
        assert re.search(rf'"number">{exhibit} [^\n]*\s*<p class="reading">\s*\w', page), exhibit
    assert NO_DECODER in text
    assert not re.search(r"\b(nan|None|inf)\b", text)


def test_table_2_shows_each_calibration_in_its_own_column(written):
    run, out = written
    text = words_of((out / "report.html").read_text(encoding="utf-8"))
    fits = run["calibration"], run["calibration_corrected"], run["calibration"]["constant_baseline"]
    assert "Quantity as printed corrected Constant" in text
    for key, note in (("beta_50", "half of the window"), ("beta_star", "all of the window")):
        assert f"{note} {' '.join(wording.number(fit[key]) for fit in fits)}" in text


@pytest.mark.parametrize(
    ("count", "changes", "words"),
    [
        (1, {}, "worldlemma watch"),
        (3, {"return": None}, "No checkpoint has a return"),
        (3, {"return": 2.0}, "The returns are flat"),
        (4, {"tc": "-inf", "condition": "inf"}, "tc is infinite throughout"),
        (4, {"kappa": 0.0, "tc": 1.0, "lee": None}, "The RHS is 0 at every checkpoint"),
    ],
)
def test_awkward_runs_are_explained(count, changes, words):
    text = words_of(render_page([document(count, **changes) | {"lee_picture": None}]))
    assert words in text
    assert not re.search(r"\b(nan|None|inf)\b", text)


@pytest.mark.parametrize(
    ("width", "p", "opening", "doubted"),
    [(0.6, 0.01, "Tighter", False), (0.6, 0.5, "Tighter", True), (1.0, 0.5, "No tighter", False)],
)
def test_the_summary_claims_no_more_for_the_bound_than_it_shows(width, p, opening, doubted):
    run = document(5)
    run["calibration"] |= {"beta_star": 1.0, "width": {"mean": width}, "permutation": {"p": p}}
    sentence = dict(bound_sentences(run))["as printed"]
    assert sentence.startswith(opening)
    assert ("may be chance" in sentence) == doubted


def test_the_terminal_summary_is_short_and_free_of_control_characters():
    run = document(100, name="a\x1b[2Jb")
    run["findings"] = [run["findings"][0] | {"step": row["step"]} for row in run["checkpoints"]]
    summary = terminal_summary([run])
    assert len(summary.splitlines()) <= 20
    assert "\x1b" not in summary


def test_a_full_disk_leaves_the_earlier_result_whole(tmp_path, monkeypatch):
    write_outputs([document(1)], tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write_bytes = Path.write_bytes

    def fail_on_the_last(path, content):
        if path.suffix == ".json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_last)
    with pytest.raises(InputError, match="Free some space"):
        write_outputs([document(1, name="another")], tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_only_a_result_from_the_same_inputs_is_replaced(tmp_path):
    assert not guard_results(tmp_path, ["a"])
    write_outputs([document(1, name="a"), document(1, name="b")], tmp_path)
    assert guard_results(tmp_path, ["b", "a", "one more"])
    assert guard_results(tmp_path, ["c"], overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        guard_results(tmp_path, ["a"])
    with pytest.raises(InputError, match="is a file"):
        guard_results(tmp_path / "audit.json", ["a"], overwrite=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [("metrics.csv", "mine"), ("audit.json", "{"), ("audit.json", '{"format": 1, "runs": 3}')],
)
def test_files_of_unknown_origin_are_not_replaced(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=name):
        guard_results(tmp_path, ["a"])


@given(st.floats(allow_nan=False, allow_infinity=False, min_value=-1e300, max_value=1e300))
def test_a_number_is_shown_to_three_digits(value):
    shown = float(wording.number(value).replace("−", "-").replace(",", ""))
    assert shown == pytest.approx(value, rel=5.1e-3, abs=1e-320)


@given(st.integers(0, 9999), st.integers(0, 7))
def test_a_step_is_shown_exactly(digits, zeros):
    assert to_step(wording.step_text(digits * 10**zeros), ".") == digits * 10**zeros


def test_rounding_up_adds_no_digit():
    assert [wording.number(value) for value in (0.09999999, 9.999)] == ["0.100", "10.0"]


def test_a_share_is_never_rounded_to_all_or_nothing():
    shown = [wording.percent(share) for share in (0, 0.001, 0.999, 1)]
    assert shown == ["0%", "1%", "99%", "100%"]


def test_plotting_is_repeatable_and_leaves_matplotlib_as_it_was(tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):  # the user's settings must not matter
        before = repr(matplotlib.rcParams)
        assert render_page([document(1)]) == render_page([document(1)])
        assert repr(matplotlib.rcParams) == before
    for name in ("a.svg", "b.svg"):
        figure, axes = plot_style.new_figure()
        axes.plot([0, 2e6], [0, 1])
        plot_style.format_steps(axes)
        plot_style.save_figure(figure, tmp_path / name)
    assert "1.5M" in [label.get_text() for label in axes.get_xticklabels()]
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
