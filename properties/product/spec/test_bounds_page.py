"""The study of the bounds on trained models."""

import json

from experiments.bounds import page


def test_the_manual_shows_the_committed_result():
    assert page.filled_page() == page.PAGE.read_text("utf-8")


def test_every_committed_bound_covers_the_truth():
    result = json.loads(page.COMMITTED.read_text("utf-8"))
    for row in result["filter"] + result["encoder"]:
        names = list(row)
        truth, *bounds = (row[name] for name in names[names.index("Trivial") - 1 :])
        assert all(bound is None or truth <= bound for bound in bounds)
