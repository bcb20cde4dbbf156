"""The manual's tables of these studies, made from the committed results."""

from __future__ import annotations

from pathlib import Path

from experiments.publishing import DOCS, filled
from worldlemma._core.storage import read_json
from worldlemma._core.wording import markdown_table

RESULTS = Path(__file__).parent / "results"
PAGE = DOCS / "studies/denoising.md"

_LAW = {
    "error": "Error",
    "ratio": "Over Bayes",
    "w1_samples": "W₁, samples",
    "w1_noisy": "W₁, noisy data",
    "w1_clean": "W₁, clean data",
}
_LINEAR = {"raw": "Raw", "kalman": "Kalman", "error": "Filter", "ratio": "Over Kalman"}
_PEERS = {
    "raw": "Raw",
    "hampel": "Hampel",
    "pykalman": "pykalman, free",
    "pykalman_trend": "pykalman, trend",
    "error": "Filter",
    "worst": "Its worst channel",
    "coverage": "Coverage",
}
_STUDIES = {
    "faults": _PEERS,
    "recordings": _PEERS,
    "promise": {
        "as fitted": "As fitted",
        "unseen states": "Unseen states",
        "burst": "Burst",
        "quieter": "× 0.3",
        "much quieter": "× 0.1",
        "louder": "× 3",
        "best": "Best sensor, as fitted",
        "changed": "Exact values changed",
    },
    "linear": _LINEAR,
    "systems": _LINEAR,
    "pendulum": {"raw": "Raw", "error": "Filter", "gain": "Raw over filter"},
    "finite": {
        "rank_correlation": "Rank correlation",
        "distractor_share": "Distractor share",
        "scale": "Scale",
        "raw_rank_correlation": "Raw: correlation",
        "raw_distractor_share": "Raw: share",
    },
    "noise": {"error": "Relative error"},
    "mixtures": _LAW,
    "scores": _LAW,
}


def _table(study: str, columns: dict[str, str]) -> str:
    rows = read_json(RESULTS / f"{study}.json", newest_format=1)["rows"]
    return markdown_table(
        ["Case", "Seed", *columns.values(), "CPU s"],
        (
            [
                row["case"],
                row["seed"],
                *(f"{row[key]:.{0 if key == 'changed' else 3}f}" for key in columns),
                f"{row['cpu_seconds']:.0f}",
            ]
            for row in rows
        ),
    )


def filled_page() -> str:
    """The page, with its tables made afresh."""
    return filled(PAGE, {name: _table(name, columns) for name, columns in _STUDIES.items()})
