"""The control study's page quotes the committed results."""

from experiments.control.page import PAGE, blocks
from experiments.publishing import filled


def test_the_manual_quotes_the_committed_results():
    generated = blocks()
    assert generated
    assert PAGE.read_text("utf-8") == filled(PAGE, generated)
