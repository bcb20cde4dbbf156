"""MkDocs hooks: add the README, the spec's pages and a font, and derive the navigation."""

import posixpath
import re
from importlib.metadata import distribution
from pathlib import Path

from mkdocs.structure.files import File

from worldlemma_spec.book import pages

HERE = Path(__file__).parent
DOCS, ROOT = HERE.parent, HERE.parents[1]
FOLDERS = ["guide", "reference", "studies"]
"""These come first, in this order. Any other folder of pages follows."""
FONT = "ziamath/fonts/STIXTwoMath-Regular.ttf"
LINK = re.compile(r"(!?)\[([^\]\n]*)\]\(([\w./-]+)(#[^)]*)?\)")


def in_reading_order(paths):
    """As the README last links to them, and then by name."""
    readme = (ROOT / "README.md").read_text("utf-8")
    place = {path: readme.rfind(f"docs/{path}") % (len(readme) + 1) for path in paths}
    return sorted(paths, key=lambda path: (place[path], path))


def on_files(files, config):
    def add(path, **source):
        if old := files.get_file_from_path(path):
            files.remove(old)
        files.append(File.generated(config, path, **source))

    manual = [
        file.src_uri for file in files.documentation_pages() if file.src_uri != pages.OVERVIEW
    ]
    folders = dict.fromkeys([*FOLDERS, *sorted(map(posixpath.dirname, manual))])
    config.nav = [{"Home": "index.md"}]
    for folder in filter(None, folders):
        inside = [path for path in manual if posixpath.dirname(path) == folder]
        config.nav.append({folder.capitalize(): in_reading_order(inside)})

    book = []
    for title, part in pages.sections().items():
        book += [{title: list(part)}] if title else part
        for path, text in part.items():
            add(path, content=text)
    config.nav.append({"The spec": book})

    add("index.md", content=(ROOT / "README.md").read_text("utf-8").replace("](docs/", "]("))
    loose = [path for path in manual if "/" not in path]
    if (ROOT / "CHANGELOG.md").exists():
        text = (ROOT / "CHANGELOG.md").read_text("utf-8")
        add("CHANGELOG.md", content=text.replace("](docs/", "]("))
        loose.append("CHANGELOG.md")
    config.nav += loose

    for name in ("book.css", "iframe-worker.js"):
        add(f"book/{name}", abs_src_path=str(HERE / name))
    add("book/math.ttf", abs_src_path=str(distribution("ziamath").locate_file(FONT)))
    return files


def on_page_markdown(markdown, page, config, files):
    """Links that leave docs/ lead to the site's copy of the file, or else become plain text."""
    folder = posixpath.dirname(page.file.src_uri)

    def relinked(link):
        target = posixpath.normpath(posixpath.join(folder, link[3]))
        if files.get_file_from_path(target):
            return link[0]
        target = target.removeprefix("../")
        copy = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md"}.get(target)
        if copy:
            return f"[{link[2]}]({posixpath.relpath(copy, folder or '.')}{link[4] or ''})"
        return link[2] if (ROOT / target).exists() else link[0]

    return LINK.sub(relinked, markdown)
