"""The study's statistics, its published results, and the demo's data."""

import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from experiments.world_models import pages
from experiments.world_models.contest import MEASURES, hold_contests
from experiments.world_models.prediction import adjusted_p_values, later_error, other_seed_errors
from experiments.world_models.presets import STUDIES
from experiments.world_models.results import RunResult, read_results
from worldlemma import open_run
from worldlemma._core.settings import config_from_json
from worldlemma.audit.measures.paper import PAPER_METRICS
from worldlemma.dreamer.config import DreamerConfig


@pytest.fixture(scope="module")
def results():
    return read_results(pages.COMMITTED)


def test_the_line_is_fitted_on_the_window_alone():
    gap, inside = np.array([1.0, 0.5, 0.0, 0.5, -1.0]), np.arange(5) < 3
    assert later_error(np.arange(5.0), gap, inside) == pytest.approx((1 + 0) / 2)
    assert later_error(np.ones(5), gap, inside) == pytest.approx((0 + 1.5) / 2)
    assert np.isnan(later_error(np.array([0, 1, 2, 3, np.inf]), gap, inside))


def test_a_held_out_run_is_no_part_of_its_own_curve():
    x = np.arange(4.0)
    gap = 1 / (1 + x)
    assert other_seed_errors([x, x], [gap, gap + 1]) == pytest.approx([1, 1])
    assert other_seed_errors([-np.exp(x)] * 3, [gap] * 3) == pytest.approx([0, 0, 0])


def test_a_gain_in_every_run_gets_the_smallest_p_value():
    gains = np.array([[1.0, -1, 0, np.nan]] * 5)
    assert adjusted_p_values(gains[:, :1]) == pytest.approx([1 / 32])
    # The second column does as well when every sign is flipped, which doubles the first's p.
    assert adjusted_p_values(gains) == pytest.approx([2 / 32, 1, 1, np.nan], nan_ok=True)


def test_the_contest_finds_a_planted_predictor_and_no_other():
    random, runs = np.random.default_rng(0), []
    for _ in range(8):
        columns = {name: random.uniform(size=12) for name in (*PAPER_METRICS, "return")}
        columns |= {"step": np.arange(1.0, 13), "aliasing": 3 - columns["return"]}
        runs.append(RunResult(columns, (1, 6), {}))
    later, other_seeds = hold_contests(runs)
    assert later.best == other_seeds.best == "aliasing"
    assert later.winners("constant") == other_seeds.winners("step") == ["aliasing"]
    assert set(later.p_values["last"]) == set(MEASURES)


def test_the_manual_is_generated_from_the_committed_results(results):
    remedy = "run python -m experiments.world_models publish"
    assert pages.PAGE.read_text("utf-8") == pages.filled_page(results), remedy
    for name in pages.FIGURES:
        assert (pages.PAGE.parent / pages.PAGE_FIGURES / f"{name}.svg").is_file(), remedy


def test_results_that_a_spreadsheet_saved_again_read_the_same(results, tmp_path):
    shutil.copy(pages.COMMITTED / "study.json", tmp_path)
    text = (pages.COMMITTED / "checkpoints.csv").read_text().replace(",", ";").replace(".", ",")
    (tmp_path / "checkpoints.csv").write_text(text)
    for again, first in zip(read_results(tmp_path).arms, results.arms, strict=True):
        np.testing.assert_equal(again.runs[-1].columns, first.runs[-1].columns)


def test_the_committed_results_are_those_of_the_cpu_preset(results):
    stored = [(config_from_json(DreamerConfig, arm.config), len(arm.runs)) for arm in results.arms]
    assert stored == [(arm.config, arm.seeds) for arm in STUDIES["cpu"].arms]


def test_the_demo_is_a_small_excerpt_of_a_run_that_learned(results):
    folder = Path(str(files("worldlemma") / "demo" / "crafter"))
    assert sum(path.stat().st_size for path in folder.rglob("*")) <= 6e6
    run = open_run(folder)
    frames = run.replay.sample(2000, 1, seed=0).observations[:, 0]
    assert len(frames) >= 1000
    embeddings = {checkpoint.load().embed(frames[:1]).tobytes() for checkpoint in run.checkpoints}
    assert len(embeddings) >= 12
    crafter = results.arms[0]
    late = run.returns.values[run.returns.steps > 0.9 * crafter.config["steps"]]
    (final, margin), (floor, floor_margin) = (
        crafter.runs[0].training["final_return"],
        crafter.floor["return"],
    )
    assert late.mean() == pytest.approx(final)
    assert final - margin > floor + floor_margin
