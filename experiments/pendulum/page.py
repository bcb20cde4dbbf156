"""The manual's table of the committed result."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from experiments.publishing import DOCS, filled
from worldlemma._core.storage import read_json
from worldlemma._core.wording import markdown_table

PAGE = DOCS / "studies/control-study.md"
COMMITTED = Path(__file__).with_name("result.json")


def filled_page() -> str:
    """The page, with its table taken from result.json."""
    result = read_json(COMMITTED, newest_format=1)
    curves = {f"Seed {seed}": curve for seed, curve in result["returns"].items()}
    curves["Mean"] = np.mean(list(curves.values()), axis=0)
    rows = [[name, *(f"{value:.0f}" for value in curve)] for name, curve in curves.items()]
    table = markdown_table(["Steps", *(f"{step:,}" for step in result["steps"])], rows)
    floors = (
        f"Random actions earn {result['random_floor']:.0f}, "
        f"and the best constant action {result['constant_floor']:.0f}."
    )
    return filled(PAGE, {"pendulum": f"{table}\n\n{floors}"})
