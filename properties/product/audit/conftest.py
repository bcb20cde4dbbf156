import pytest


@pytest.fixture
def no_page(monkeypatch):
    """Drawing the page is most of an audit's time, and is tested on its own."""
    monkeypatch.setattr("worldlemma.audit.report.page.render_page", lambda *_: "")
