"""The manual's measured tables are those of the committed results."""

from experiments.denoising.pages import filled_pages


def test_the_tables_are_current():
    for page, text in filled_pages().items():
        assert page.read_text("utf-8") == text, "Run: python -m experiments.denoising publish"
