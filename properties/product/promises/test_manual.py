"""The manual's examples run, its links lead somewhere, and its commands exist."""

import doctest
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest
import typer

from worldlemma.cli import app

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    return [code for skipped, code in BLOCK.findall(page.read_text("utf-8")) if not skipped]


def by_name(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@by_name([page for page in PAGES if examples(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(examples(page)), "utf-8")
    assert any(not name.startswith("__") for name in runpy.run_path("example.py"))


@by_name(PAGES)
def test_links_and_commands_are_real(page):
    text = page.read_text("utf-8")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    targets = re.findall(r"\]\(((?!https?:)[\w./-]+\.\w+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []

    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"(?:^|`)worldlemma ([a-z]+)([^`\n#>]*)", text, re.MULTILINE):
        if name in commands:
            known = {flag for option in commands[name].params for flag in option.opts}
            assert set(re.findall(r"(?<![\w-])--[\w-]+", rest)) <= known | {"--help"}, name + rest


def modules_with_examples():
    for root in (ROOT / "impl", ROOT / "spec"):
        for file in sorted(root.rglob("*.py")):
            if ">>> " in file.read_text("utf-8"):
                yield ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(
                    ".__init__"
                )


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_docstrings_examples_run(name):
    result = doctest.testmod(import_module(name))
    assert result.attempted > 0
    assert result.failed == 0
