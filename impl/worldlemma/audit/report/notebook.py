"""Results as a notebook shows them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from worldlemma._core.storage import strict_json

_FRAME = Markup(
    '<iframe sandbox="" title="worldlemma audit" srcdoc="{}" style="width: 100%; height: {}rem; '
    'border: 1px solid #ddd; background: #fff; resize: vertical"></iframe>'
)


class Result(dict[str, Any]):
    """The content of audit.json. A notebook shows it as the report."""

    def _repr_html_(self) -> str:
        return report_html(self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """Or the notebook's file would hold every value a second time."""
        from worldlemma.audit.report.terminal import terminal_summary

        printer.text(terminal_summary(self.get("runs", [self]), self.get("at")))


def report_html(whole: Mapping[str, Any]) -> str:
    """The report in a frame, which keeps its styles and the notebook's apart."""
    from worldlemma.audit.report.page import render_page

    return framed(render_page(strict_json(whole.get("runs", [whole])), whole.get("at")), 40)


def framed(page: str, height: int) -> str:
    """A whole page, `height` lines tall. Without a base, its links would load the notebook."""
    return str(_FRAME.format(page.replace("<head>", '<head><base href="about:srcdoc">', 1), height))
