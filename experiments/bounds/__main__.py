"""Measure both papers' bounds on trained models, and rewrite their tables in the manual.

python -m experiments.bounds
"""

from __future__ import annotations

from experiments.bounds import encoding, filtering
from experiments.bounds.page import COMMITTED, PAGE, filled_page
from worldlemma._core.storage import write_file, write_json
from worldlemma.cli._terminal import SkipProperties, new_app, run_app
from worldlemma.gate import require_properties

SEEDS = (1, 2, 3)
"""The properties, and all tuning, use seed 0."""

app = new_app("Both papers' bounds on trained models.")


@app.command()
def run(skip_properties: SkipProperties = False) -> None:
    """Train a filter and an encoder for each seed. It takes a minute or two."""
    gate = require_properties("cpu", override=skip_properties)
    filters = [{"Seed": seed, **filtering.measure(filtering.train(seed))} for seed in SEEDS]
    encoders = [
        {"Seed": seed, "Updates": updates}
        | encoding.measure(encoding.audit(encoding.train(seed, updates)))
        for updates in (0, 300)
        for seed in SEEDS
    ]
    write_json(COMMITTED, {"format": 1, "gate": gate, "filter": filters, "encoder": encoders})
    write_file(PAGE, filled_page())


if __name__ == "__main__":
    run_app(app, "python -m experiments.bounds")
