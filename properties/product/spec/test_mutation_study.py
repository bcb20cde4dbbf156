"""The mutation study: its trials on a toy package, and its committed result."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from experiments.mutation import page, scope

SUMS = """
from functools import cache

from worldlemma._core.compilation import compiled


def mean(values, start=0):
    if not values:
        return float("nan")
    return sum(values, start) / len(values)


@compiled
def double(x):
    return 2 * x


@cache
def unit():
    return 1


class Counter(list):
    def __len__(self):
        return super().__len__() + 1
"""

TESTS = """
from toy.sums import Counter, double, mean, unit


def test_mean():
    unit()
    assert mean([1, 3]) == 2


def test_the_rest():
    assert (double(3), unit(), len(Counter([7]))) == (6, 1, 2)


def test_that_fails_anyway():
    assert mean([1]) == 9
"""

STUDY = """
import json, sys
from pathlib import Path
from experiments.mutation import trials

trials._PATIENCE = 1
source = Path("toy/sums.py").read_text()

def study(suite):
    suite.prepare(survey := suite.survey(["sums.py"]))
    verdicts = []
    for old, new in json.loads(sys.argv[1]):
        line = 1 + source.count("\\n", 0, source.index(old))
        verdicts.append(suite.trial("sums.py", line, source.replace(old, new)))
    Path("found.json").write_text(json.dumps([survey["failing"], verdicts]))

trials.with_suite(Path("test_sums.py"), Path("toy").resolve(), study)
"""

OUTCOMES = {
    ("/ len", "* len"): "wrong value",
    ("start=0", "start=1"): "wrong value",
    ("2 * x", "3 * x"): "wrong value",
    ("return 1", "return 2"): "wrong value",  # the test that tells gets it from the cache
    ("super().__len__()", "0"): "wrong value",
    ("len(values)", "len(None)"): "error",
    ("sum(values, start)", "sum(x for x in iter(int, 1))"): "timeout",
    ("sum(values, start)", "sum(values)"): "survived",
    ("2 * x", "x + x"): "survived",
    ('"nan"', '"inf"'): "not reached",
}


@pytest.mark.skipif(sys.platform != "linux", reason="the trials fork")
def test_each_kind_of_mutant_gets_its_verdict_and_a_failing_test_catches_none(tmp_path):
    files = {"toy/sums.py": SUMS, "toy/__init__.py": "", "test_sums.py": TESTS, "conftest.py": ""}
    (tmp_path / "toy").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    path = os.pathsep.join([str(tmp_path), str(scope.CHECKOUT), *sys.path])
    command = [sys.executable, "-c", STUDY, json.dumps(list(OUTCOMES))]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    failing, verdicts = json.loads((tmp_path / "found.json").read_text())
    assert failing == ["test_sums.py::test_that_fails_anyway"]
    assert [verdict["outcome"] for verdict in verdicts] == list(OUTCOMES.values())
    assert (tmp_path / "toy/sums.py").read_text() == SUMS


def test_the_modules_exist_and_each_named_fault_can_still_be_planted():
    assert [module for module in scope.MODULES if not (scope.PACKAGE / module).exists()] == []
    for name, fault in tomllib.loads(scope.FAULTS.read_text("utf-8")).items():
        assert (scope.PACKAGE / fault["module"]).read_text("utf-8").count(fault["old"]) == 1, name


def test_the_manual_shows_the_committed_result():
    assert page.filled_page() == page.PAGE.read_text("utf-8")


def test_a_survivor_counts_as_missed_unless_it_was_judged_equivalent(monkeypatch):
    result = json.loads(page.COMMITTED.read_text("utf-8"))
    outcomes = ["error", "wrong value", "survived", "survived", "not reached"]
    row = result["mutants"][0]
    result["mutants"] = [row | {"id": str(n), "outcome": each} for n, each in enumerate(outcomes)]
    monkeypatch.setattr(page, "judgements", lambda: {"2": {"equivalent": "The same."}})
    summary = page.tables(result)["summary"]
    for counts in ("| 4 | 2 | 50.0% |", "| 3 | 1 | 33.3% |", "| 5 | 2 | 40.0% |"):
        assert counts in summary
