"""Written tables keep their names, units and digits, and run no formulas."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldlemma.tables import csv_text, read_table, write_table

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@name", "\t=1+1", " =1+1", "＝1+1", "'=1+1"]


@pytest.mark.parametrize("text", FORMULAS)
def test_text_that_would_be_a_formula_stays_text(tmp_path, text):
    [cells] = csv.reader(io.StringIO(csv_text([[text, -1.5, "-inf", None]])))
    assert cells == [f"'{text}", "-1.5", "-inf", ""]
    write_table(tmp_path / "out.csv", ["run", text], [[text, 1]])
    table = read_table(tmp_path / "out.csv")
    assert table.names[1] == table.columns[0][0] == text


@given(values=st.lists(st.floats(allow_nan=True), min_size=1, max_size=5))
def test_numbers_keep_every_digit(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "digits.csv"
    write_table(path, ["step", "value"], enumerate(values))
    np.testing.assert_array_equal(read_table(path).numbers(1), values)


def test_replacing_a_column_keeps_the_rest_as_it_was(tmp_path):
    text = "Zeit;Länge (m);Ort\r\ns;m;\r\n0,5;1,25;Köln\r\n1,0;2,5;=A1\r\n"
    (tmp_path / "in.csv").write_bytes(text.encode("utf-16"))
    table = read_table(tmp_path / "in.csv")
    assert table.numeric_columns() == [0, 1]
    table.write(tmp_path / "out.csv", {table.find("länge"): 2 * table.numbers(1)})
    expected = "Zeit;Länge (m);Ort\r\ns;m;\r\n0,5;2,5;Köln\r\n1,0;5,0;'=A1\r\n"
    assert (tmp_path / "out.csv").read_bytes().decode() == expected


def test_a_table_without_a_header_is_written_without_one(tmp_path):
    (tmp_path / "in.csv").write_text("0.5,1\n1.5,2\n")
    read_table(tmp_path / "in.csv").write(tmp_path / "out.csv", {0: np.float32([0.1, 0.2])})
    assert (tmp_path / "out.csv").read_text() == "0.1,1\n0.2,2\n"
