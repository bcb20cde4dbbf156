"""A table as people save it gives the clean file's values, or a message that names the doubt."""

import csv
import io
import json
import math
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from worldlemma import InputError
from worldlemma.tables import (
    files,
    find_returns,
    find_steps,
    read_returns,
    read_table,
    series_by_step,
)

CLEAN = {50_000: 1.5, 100_000: -2.25, 1_500_000: 1234.5}
BODY = "50000,1.5\n100000,-2.25\n1500000,1234.5\n"
RECORDS = [{"step": step, "return": value} for step, value in CLEAN.items()]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("my tables é") / "table.CSV"

    def save(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def by_step(path, *, decimal=None, repeats="refuse"):
    table = read_table(path, decimal=decimal)
    columns = {"return": find_returns(table, None)}
    series = series_by_step(table, find_steps(table, None), columns, repeats=repeats)
    return dict(zip(series.steps.tolist(), series.values["return"].tolist(), strict=True))


def workbook(*sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


FORMS = {
    "suffixes": "step,return\n50k,1.5\n100 K,-2.25\n1.5M,1234.5\n",
    "exponents": "step,return\n5e4,1.5E+00\n100000.0,−2.25\n1.5e6,1234.5\n",
    "thousands": 'step,return\n"50,000",1.5\n"100,000",-2.25\n"1,500,000","1,234.5"\n',
    "german": "Step;Return\n50.000;1,5\n100.000;-2,25\n1.500.000;1.234,5\n",
    "french": "step;return\n50\xa0000;1,5\n100\u202f000;-2,25\n1,5M;1 234,5\n",
    "aligned": "   step   return\n  50000      1.5\n 100000    -2.25\n1500000   1234.5\n",
    "markdown": "| step | return |\n|--:|---|\n|50k|1.5|\n|100k|-2.25|\n|1.5M|1234.5|\n",
    "savetxt": "# step,return\n" + BODY,
    "sep line": "sep=:\nstep:return\n" + BODY.replace(",", ":"),
    "export details": "Project,crafter\nSeed,3\n\nstep,return\n" + BODY,
    "wide title": "Crafter, seed one, final\nstep,return\n" + BODY,
    "units": "Step (env),Return [reward]\nsteps,points\n" + BODY,
    "groups": "Training,\nstep,return\n" + BODY,
    "appended": "step,return\n" + BODY + "# resumed\nstep,return\n" + BODY,
    "torn": "step,return\n" + BODY + "16000",
    "torn in quotes": "step,return\n" + BODY + '"1600000","12',
    "summed": "run,step,return\n"
    + "".join(f"a,{line}\n" for line in BODY.split())
    + "Total:,1650000,1233.75\nAVERAGE,550000,411.25\n",
    "respelled run": "run,step,return\né 1,50k,1.5\ne\u0301 1,100k,-2.25\né\xa01,1.5M,1234.5\n",
    "fenced json": f"```json\n{json.dumps(RECORDS, indent=1)}\n```\n",
    "commented json lines": "// run 3\r" + "".join(f"{json.dumps(row)}\r" for row in RECORDS),
    "latin": ("Résumé\nstep,return\n" + BODY).encode("cp1252"),
    "bare utf-16": ("step,return\n" + BODY).encode("utf-16-le"),
    "tensorboard": "Wall time,Step,Value\n" + "".join(f"1.7e9,{s},{v}\n" for s, v in CLEAN.items()),
    "tensorboard json": json.dumps([[1.7e9, step, value] for step, value in CLEAN.items()]),
    "wandb": '"Step","a-1 - _step","a-1 - episode/score","a-1 - episode/score__MIN"\n'
    + "".join(f'"{s}","{s}","{v}","0"\n' for s, v in CLEAN.items()),
    "json lines": "".join(f'{{"step": {s}, "episode/score": {v}}}\n' for s, v in CLEAN.items())
    + '{"step": 50000, "loss": 3}\n{"step": 16',
    "workbook": workbook([["Run 3"], [], ["Step", "Return"], *map(list, CLEAN.items())], [["Hi"]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_values(saved, form):
    assert by_step(saved(FORMS[form])) == CLEAN
    returns = read_returns(saved(FORMS[form]))
    assert (returns.steps.tolist(), returns.values.tolist()) == (list(CLEAN), list(CLEAN.values()))


@st.composite
def saved_forms(draw):
    """Values, a file of them in some dialect, and its decimal mark."""
    values = draw(
        st.dictionaries(
            st.integers(0, 10**9),
            st.floats(-1e9, 1e9) | st.integers(-9999, 9999).map(lambda whole: whole / 1000),
            min_size=1,
            max_size=5,
        )
    )
    mark = draw(st.sampled_from(".,"))
    rows = [
        [step, str(value).replace(".", mark), "a note; or, two"] for step, value in values.items()
    ]
    rows = draw(st.permutations(rows + rows[: draw(st.integers(0, 1))] + [[], ["", "", ""]]))
    header = [draw(st.sampled_from([str.lower, str.upper]))(n) for n in ("step", "return", "note")]
    order = draw(st.permutations(range(3)))
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=draw(st.sampled_from(",;\t|")),
        lineterminator=draw(st.sampled_from(["\n", "\r\n", "\r"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    writer.writerows(draw(st.sampled_from([[], [["Run 3, final"], []], [["Run 3", "", ""]]])))
    writer.writerows([row[i] for i in order] if row else row for row in [header, *rows])
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    return values, text.getvalue().encode(encoding), mark


@settings(max_examples=150)
@given(form=saved_forms())
def test_any_dialect_reads_right_or_asks_for_the_decimal_mark(saved, form):
    values, content, mark = form
    assert by_step(saved(content), decimal=mark) == values
    try:
        unaided = by_step(saved(content))
    except InputError as error:
        unaided = str(error)
    assert unaided == values or "--decimal" in unaided


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('step,return\n1,"1,234"\n', r"line 2.*'1,234' could be 1234 or 1\.234.*--decimal"),
        ("step;return\n50.000;3\n", r"'50\.000' could be 50 or 50000"),
        ("step,return\n1,2.5\n1,3.5\n", r"line 3.*contradicts line 2.*--repeats"),
        ("step,return\n1,2,5\n2,3,5\n", r"line 2: 3 cells where the table has 2.*decimal comma"),
        ("step,loss,return\n1,2\n2,3,5\n3,4,5\n", "line 2: 2 cells"),
        ("step,return\n1,2\n2,#DIV/0!\n", r"line 3, column 'return': '#DIV/0!' is not a number"),
        ("step,return\n1.5,2\n", "'1.5' is not a step"),
        ("step,return\n-1,2\n", "'-1' is not a step"),
        ("step,return\n1,2\nTotal,2\n3,4\n", "'Total' is not a step"),
        ('step,return,note\n1,2,"so far\n2,3,good\n', "line 2.*quote"),
        ('[\n{"step": 1, "return": 2},\n{"step": 2, "return": "?"}]', "entry 2, column 'return'"),
        ('{"step": [1, 2], "return": [3, 4]}', "list of records"),
        ('```json\n[{"step": 1},\n{"step": }]\n```', "line 3: this is not a JSON list"),
        ("step,return\n1,2\n,3\n", "line 3, column 'step': an empty cell"),
        ("Step,global_step,return\n1,500,2\n", "'Step', 'global_step'.*--step-column"),
        ("Step,a - return,b - return\n1,2,3\n", "'a - return', 'b - return'.*--return-column"),
        ("step,loss\n1,2\n", "no column 'return'. Its columns are 'step', 'loss'"),
        ("1,2.5\n2,3.5\n", "It has no header"),
        ("step,return\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        (b"\xd0\xcf\x11\xe0\x00\x00", "Save it as CSV"),
        (b"PK\x03\x04 and no more", "as an .xlsx workbook"),
        (workbook([["step"], [1]], [["step"], [2]]), "several sheets"),
        ('{"step": 1}\n{"step": \n{"step": 3}\n', "line 2"),
        ("[" * 100_000, "not a JSON list"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "binary",
)
def test_doubt_gets_a_message_with_the_file_and_the_cause(saved, content, words):
    with pytest.raises(InputError, match=rf"table\.CSV.*{words}"):
        by_step(saved(content))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("name", ["±", "Größe (µm)", "κ", "шаг", "回报"])
def test_a_name_survives_every_encoding_that_can_spell_it(saved, encoding, name):
    content = f"step,{name}\r\n{BODY}".encode(encoding, "replace")
    assert read_table(saved(content)).names == (
        "step",
        name.encode(encoding, "replace").decode(encoding),
    )


@pytest.mark.parametrize(("repeats", "value"), [("first", 2), ("last", 4), ("mean", 3)])
def test_a_rule_settles_repeated_steps(saved, repeats, value):
    assert by_step(saved("step,return\n1,2\n5,0\n1,\n1,4\n"), repeats=repeats) == {1: value, 5: 0}


def test_empty_cells_are_missing_and_never_zero(saved):
    table = read_table(saved("a,b\n1,\n2,n/a\n3,NaN\n4,-inf\n"))
    np.testing.assert_array_equal(table.numbers(1), [math.nan] * 3 + [-math.inf])
    with pytest.raises(InputError, match="line 2, column 'b': an empty cell"):
        table.numbers(1, finite=True)


@pytest.mark.parametrize("gap", ["", "NaN"])
def test_a_column_that_is_mostly_empty_is_numeric(saved, gap):
    rows = "".join(f"{row},{row if row % 100 == 1 else gap}\n" for row in range(999))
    assert read_table(saved("fast,slow\n" + rows)).numeric_columns() == [0, 1]


def test_episodes_at_one_step_all_count(saved):
    returns = read_returns(saved("t,J\n9,-21\n9,-21\n9,-18\n"), step_column="T", return_column="j")
    assert returns.values.mean() == -20


def test_what_is_left_out_of_the_returns_is_named(saved):
    source = read_returns(saved(FORMS["summed"])).source
    assert "Line 5 of table.CSV ('Total:')" in source
    assert "Line 6 of table.CSV ('AVERAGE')" in source


def test_a_label_that_names_data_is_not_taken_for_a_summary(saved):
    table = read_table(saved("pooling,step,return\nmax,1,2\nmean,1,3\nmean,2,4\n"))
    assert (table.lines, table.notes) == ((2, 3, 4), ())


@pytest.mark.parametrize(
    ("last", "lines"),
    [("Max,1.8\n", (2, 3, 4)), ("Total,3.6\nMean,1.8\n", (2, 3))],
)
def test_a_last_row_among_named_ones_is_data_unless_it_is_a_total(saved, last, lines):
    table = read_table(saved("name,height\nAnna,1.7\nBo,1.9\n" + last))
    assert table.lines == lines
    assert table.numbers(1).tolist() == [1.7, 1.9, 1.8][: len(lines)]


def test_returns_of_several_series_are_not_pooled(saved):
    with pytest.raises(InputError, match="mixes several series"):
        read_returns(saved("tag,step,value\nloss,1,9\nscore,1,2\n"))


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("0.5 1.5\n2.5 3.5\n", ("1", "2"), 2),
        ("# x y\n0.5 1.5\n# 9 9\n2.5 3.5\n", ("x", "y"), 2),
        ("0,1\n2,3\n", ("1", "2"), 2),
        (",0,1\n0,0.5,1.5\n", ("", "0", "1"), 1),
        ("time,400,410\n0,0.5,1.5\n", ("time", "400", "410"), 1),
        ("speed in m/s\n0.5\n1.5\n", ("speed in m/s",), 2),
        ("x,y\n-,-\n0.5,1.5\n", ("x", "y"), 1),
        ("A title\n\nspeed\n0.5\n", ("speed",), 1),
    ],
)
def test_the_header_is_told_from_the_data(saved, content, names, rows):
    table = read_table(saved(content))
    assert (table.names, len(table.lines)) == (names, rows)


def test_one_column_with_decimal_commas_needs_the_mark(saved):
    with pytest.raises(InputError, match="--decimal"):
        read_table(saved("speed\n0,5\n1,25\n"))
    assert read_table(saved("speed\n0,5\n1,25\n"), decimal=",").numbers(0).tolist() == [0.5, 1.25]


@settings(max_examples=150)
@given(
    form=st.sampled_from(sorted(FORMS)),
    start=st.integers(0, 150),
    length=st.integers(0, 20) | st.just(10**6),
    inserted=st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b";", b"{", b"#"]),
)
@example(form="savetxt", start=2, length=11, inserted=b"")
def test_a_damaged_file_is_read_or_refused_but_never_crashes(saved, form, start, length, inserted):
    content = FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form]
    try:
        returns = read_returns(saved(content[:start] + inserted + content[start + length :]))
    except InputError as error:
        returns, message = None, str(error)
    if returns is None:
        assert "table.CSV" in message
    else:
        assert np.isfinite(returns.values).all()
        assert (np.diff(returns.steps) >= 0).all()


def test_sizes_past_the_limits_are_refused(saved, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 10_000)
    monkeypatch.setattr(files, "MOST_CELLS", 100)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 20_000)
    sparse = "".join(f'{{"key{index}": 1}}\n' for index in range(11))
    for content in ("1\n" * 6000, packed.getvalue(), sparse, "a,b\n" + "1,2\n" * 60):
        with pytest.raises(InputError, match="over"):
            read_table(saved(content))


@pytest.mark.parametrize("content", ["1\n" * 400, "1 2 3 4 5 6\n" * 20], ids=["long", "spaced"])
def test_a_table_past_the_limits_is_refused_before_its_rows_are_built(saved, monkeypatch, content):
    monkeypatch.setattr(files, "MOST_CELLS", 100)
    with pytest.raises(InputError, match="over"):
        files.read_grid(saved(content), None)
