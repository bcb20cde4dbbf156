"""report.html in a real browser: offline, silent, legible at every width, with inert names."""

import shutil
import tempfile
from pathlib import Path

import pytest

from properties.product.audit import drift
from properties.product.report.documents import document
from worldlemma import audit_run
from worldlemma.audit.report import write_outputs
from worldlemma.cli.demo import PAIR

pytestmark = pytest.mark.browser

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '</title><b id="injected">$x^$ & {{ 7 * 7 }}</b>' + "_long" * 40

SPILLING = """() => [...document.querySelectorAll("main *")]
    .filter(e => !e.closest(".scroll *") && !e.closest("svg *") && e.checkVisibility())
    .filter(e => e.getBoundingClientRect().right > innerWidth + 1
        || (e.matches("td, th, dd") && e.scrollWidth > e.clientWidth + 1))
    .map(e => e.outerHTML.slice(0, 80))"""
SMALLEST_PLOT_TEXT = """() => Math.min(...[...document.querySelectorAll("svg text")].map(
    e => parseFloat(getComputedStyle(e).fontSize) * e.ownerSVGElement.getScreenCTM().a))"""
BROKEN_REFERENCES = """() => {
    const ids = [...document.querySelectorAll("[id]")].map(e => e.id);
    const used = [...document.body.innerHTML.matchAll(/(?:href="|url\\()#([\\w-]+)/g)];
    return used.map(match => match[1]).filter(id => ids.filter(own => own == id).length != 1);
}"""


def with_markup(run):
    run["findings"][-1] |= dict.fromkeys(["kind", "message", "remedy"], MARKUP)
    run["checkpoints"][-1]["unmeasured"]["reconstruction_mse"] = MARKUP
    run["provenance"]["task"] = MARKUP
    unreadable = [{"path": MARKUP, "reason": MARKUP}]
    return run | {"name": MARKUP, "notes": [MARKUP], "unreadable": unreadable}


def whole_agent(folder):
    """A real audit: of pixels and discrete actions, or else of vectors and continuous ones."""
    with tempfile.TemporaryDirectory() as scratch:
        made = drift.agent(value=lambda s: 0 * s[:, 0], predict_reward=lambda s: 0 * s[:, 0] - 0.1)
        run = folder or drift.run_of(Path(scratch), made)
        return audit_run(run, frame_count=64, device="cpu")


REPORTS = {
    "one run": lambda: [with_markup(document(window=(0, 400_000)))],
    "one checkpoint": lambda: [document(1)],
    "a comparison": lambda: [document(120, tc="-inf"), with_markup(document(2))],
    "whole agents": lambda: [whole_agent(PAIR[1]), whole_agent(None)],
}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        browser.close()


@pytest.mark.parametrize("name", REPORTS)
def test_the_report_in_a_browser(browser, tmp_path, name):
    runs, address = REPORTS[name](), (tmp_path / "report.html").as_uri()
    write_outputs(runs, tmp_path)
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(address)

    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert complaints == []
    assert page.evaluate(BROKEN_REFERENCES) == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
    assert page.locator("svg").count() == page.locator("[role=img][aria-label] > svg").count() > 0
    assert page.locator("#injected, script").count() == 0
    assert runs[-1]["name"] in page.inner_text("body")

    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    for width, media in ((1280, "screen"), (768, "screen"), (360, "screen"), (688, "print")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate(SPILLING) == [], width
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(SMALLEST_PLOT_TEXT) >= (9 if media == "screen" else 7), width
    page.close()
