"""`worldlemma calibrate`, from a table to the three result files."""

import json
import subprocess
import sys

import pytest

import worldlemma as wl
from worldlemma.audit.report.outputs import FORMAT

STEPS = [50_000 * count for count in range(1, 7)]
RETURNS = [1.0, 2.5, 2.0, 5.0, 4.5, 0.5]
CHANNELS = {
    "kappa": [1.9, 1.7, 1.8, 1.2, 1.3, 1.1],
    "tc": [310.5, 290.0, 305.0, 220.0, 260.0, 240.0],
    "lee": [41.0, 44.0, 38.5, 30.0, 33.0, 31.0],
}
ROWS = list(zip(STEPS, RETURNS, *CHANNELS.values(), strict=True))


def text_of(rows, header="step,return,kappa,tc,lee"):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


@pytest.fixture
def calibrate(command, tmp_path):
    """Run the command on a table's text; the result gains the `audit` that is in the folder."""

    def run(text, *options):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        result = command("calibrate", tmp_path / "table.csv", "--out", tmp_path / "out", *options)
        stored = tmp_path / "out" / "audit.json"
        result.audit = json.loads(stored.read_text()) if stored.exists() else None
        return result

    return run


def test_the_command_stores_what_the_function_computes(calibrate, command, tmp_path):
    result = calibrate(text_of(ROWS), "--window", "50k:200k")
    expected = wl.calibrate(STEPS, RETURNS, CHANNELS, window=(50_000, 200_000))
    assert result.status == 0
    for name in ("beta_star", "beta_50", "beta_90", "beta_fit", "held_out_coverage"):
        assert result.audit["calibration"][name] == getattr(expected, name)
    assert [row["step"] for row in result.audit["checkpoints"]] == STEPS
    assert "corrected channels" in result.audit["uncalibrated"]["calibration_corrected"]
    assert "report.html" in result.out

    metrics, again = tmp_path / "out" / "metrics.csv", tmp_path / "again"
    assert command("calibrate", metrics, "--out", again, "--window", "50k:200k").status == 0
    stored = json.loads((again / "audit.json").read_text())
    assert stored["calibration"] == result.audit["calibration"]
    assert command("calibrate", metrics, "--out", metrics.parent, "--overwrite").status == 2


def test_a_sparse_export_with_named_columns_gives_the_clean_result(calibrate):
    clean = calibrate(text_of(ROWS)).audit
    rows = [(f"{row[0] // 1000}k", row[1], "", "", "") for row in ROWS] + [(7, 9.5, "", "", "")]
    rows += [(row[0], "", *row[2:]) for row in reversed(ROWS)]
    text = text_of(rows, "T,J,audit/Kappa,dep,LEE (mean)").replace(",", ";").replace(".", ",")
    result = calibrate(text, "--step-column", "t", "--return-column", "J", "--tc-column", "dep")
    assert result.audit["calibration"] == clean["calibration"]
    assert "replaces the earlier one" in result.out


def test_a_run_column_gives_a_comparison(calibrate):
    rows = [("a", *row) for row in ROWS] + [("b", *row) for row in ROWS[:2]]
    first, second = calibrate(text_of(rows, "run,step,return,kappa,tc,lee")).audit["runs"]
    assert (first["name"], first["calibration"]["count"]) == ("a", 6)
    assert (second["name"], second["calibration"]) == ("b", None)


def test_a_row_of_totals_and_an_odd_space_make_no_second_run(calibrate):
    rows = [("a b", *ROWS[0]), ("a\xa0b", *ROWS[1]), ("Total", *map(sum, zip(*ROWS, strict=True)))]
    audit = calibrate(text_of(rows, "run,step,return,kappa,tc,lee")).audit
    assert (audit["name"], [row["step"] for row in audit["checkpoints"]]) == ("a b", STEPS[:2])
    assert "Line 4" in audit["notes"][0]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (ROWS[:1], "worldlemma watch"),
        ([(row[0], 3, *row[2:]) for row in ROWS], "flat"),
        ([(row[0], "", *row[2:]) for row in ROWS[:3]], "No step has both"),
    ],
)
def test_no_calibration_is_a_result_with_its_reason(calibrate, rows, words):
    result = calibrate(text_of(rows))
    assert (result.status, result.audit["calibration"]) == (0, None)
    assert len(result.audit["checkpoints"]) == len(rows)
    assert words in result.audit["uncalibrated"]["calibration"]
    assert words in " ".join(result.out.split())


def test_a_result_from_another_table_is_kept_unless_told_otherwise(calibrate):
    before = calibrate(text_of(ROWS[:2])).audit
    refused = calibrate(text_of(ROWS[:1]))
    assert (refused.status, refused.audit) == (2, before)
    assert "--overwrite" in refused.err
    assert len(calibrate(text_of(ROWS[:1]), "--overwrite").audit["checkpoints"]) == 1


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (text_of([row[:4] for row in ROWS], "step,return,kappa,tc"), [], "--lee-column"),
        (text_of([(1, "inf", 1, 1, 1)]), [], "not a finite return"),
        (text_of([(1, 2, "", "", "")]), [], "no values of kappa"),
        (text_of((step, 1, 1, 1, 1) for step in range(5001)), [], "limit is 5,000"),
        (text_of(ROWS), ["--window", "500k:50k"], "ends before"),
        (text_of(ROWS), ["--decimal", "point"], "decimal mark"),
    ],
    ids=range(6),
)
def test_bad_input_gets_one_message_and_no_files(calibrate, text, options, words):
    result = calibrate(text, *options)
    assert (result.status, result.audit, result.err.count("\n")) == (2, None, 1)
    assert words in result.err


def test_torch_is_never_imported(tmp_path):
    (tmp_path / "table.csv").write_text(text_of(ROWS[:3]))
    code = (
        "import sys; from worldlemma.cli import main\ntry: main()\n"
        "finally: assert 'torch' not in sys.modules"
    )
    arguments = ["calibrate", "table.csv", "--out", "out"]
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "out" / "report.html").exists()


def test_a_table_gives_the_current_format_and_is_known_by_its_first_digest(calibrate):
    """Folders that version 0.1 wrote for this table hold that digest."""
    audit = calibrate(text_of([(1, 2, 3, "-inf", 5), (2, "", 4, 1, 6)])).audit
    assert (audit["format"], audit["verdict"], audit["parts"]) == (FORMAT, None, [])
    assert audit["checkpoints"][0]["tc"] == "-inf"
    assert audit["provenance"]["inputs"].startswith("921f9ce9a9e46bb3f7a502b1d61b97c5")


def test_a_tables_report_has_no_section_on_parts(calibrate, tmp_path):
    calibrate(text_of(ROWS[:1]))
    assert 'id="evidence"' not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
