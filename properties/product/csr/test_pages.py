"""The manual's measured tables are those of the committed results."""

import shutil

import pytest

from experiments.denoising import __main__ as study
from experiments.denoising.pages import PAGE, RESULTS, filled_page
from worldlemma import InputError


def test_the_tables_are_current():
    assert PAGE.read_text("utf-8") == filled_page(), "Run: python -m experiments.denoising publish"


def test_a_run_with_fewer_seeds_does_not_replace_a_result(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "_cases", lambda name: {"case": lambda seed: {"error": 1.0}})
    shutil.copy(RESULTS / "finite.json", tmp_path)
    with pytest.raises(InputError, match="--seeds 4"):
        study.run("finite", seeds=1, out=tmp_path)
    assert (tmp_path / "finite.json").read_bytes() == (RESULTS / "finite.json").read_bytes()
    study.run("finite", seeds=4, out=tmp_path)
    assert (tmp_path / "finite.json").read_text().count('"error"') == 4
