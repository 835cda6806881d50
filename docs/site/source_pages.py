"""A page for each file or folder of the repository that the site links to.

A link whose text is a name in code, as [`EM.step`](../inference/em.py), leads to that definition, and fails
the build if the file has none. So a page cannot go on pointing at code that has moved.
"""

import html
import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from docutils import nodes
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer, TextLexer
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging

logger = logging.getLogger(__name__)
ROOT = Path(__file__).resolve().parents[2]


def page_of(path: Path) -> str:
    return f"source/{path.relative_to(ROOT).as_posix()}"


def link(app: Sphinx, path: Path, line: int | None, *text: nodes.Node) -> nodes.reference:
    app.env.metadata[app.env.docname].setdefault("sources", set()).add(path)
    address = app.builder.get_relative_uri(app.env.docname, page_of(path))
    return nodes.reference("", "", *text, refuri=address + (f"#line-{line}" if line else ""), internal=True)


def line_named_by(node: nodes.Element, path: Path) -> int | None:
    name = node.astext()
    if path.suffix != ".py" or name.endswith(".py") or not list(node.findall(nodes.literal)):
        return None
    definitions = ModuleAnalyzer.for_file(path, path.stem)
    definitions.find_tags()
    if name not in definitions.tags:
        logger.warning("%s does not define %s.", path.relative_to(ROOT), name, location=node)
        return None
    return definitions.tags[name][1]


def link_files(app: Sphinx, page: nodes.document) -> None:
    """MyST makes a download of a file that is no page, and cannot resolve a folder."""
    folder = app.env.doc2path(app.env.docname).parent
    for node in [*page.findall(addnodes.download_reference), *page.findall(addnodes.pending_xref)]:
        path = (folder / node["reftarget"]).resolve()
        if node.get("reftype") == "myst" and not node["refdomain"] and path.exists():
            node.replace_self(link(app, path, line_named_by(node, path), *node[0].children))


def link_reference(app: Sphinx, page: nodes.document) -> None:
    for signature in page.findall(addnodes.desc_signature):
        # A field has no source of its own, and an inherited method's may lie in another package.
        with suppress(AttributeError, TypeError, ValueError):
            found = pkgutil.resolve_name(f"{signature['module']}:{signature['fullname']}")
            found = inspect.unwrap(getattr(found, "fget", found))
            path = Path(inspect.getfile(found)).resolve()
            if "site-packages" not in path.parts:
                text = nodes.inline("", "[source]", classes=["viewcode-link"])
                signature += link(app, path, inspect.getsourcelines(found)[1], text)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.py") if path.name != "__init__.py")


def body_of(app: Sphinx, path: Path) -> str:
    if path.is_dir():
        items = (
            f'<li><a href="{app.builder.get_relative_uri(page_of(path), page_of(file))}">'
            f"{html.escape(file.relative_to(path).as_posix())}</a></li>"
            for file in files_in(path)
        )
        return f"<ul>{''.join(items)}</ul>"
    lexer = PythonLexer if path.suffix == ".py" else TextLexer
    formatter = HtmlFormatter(linenos="inline", linespans="line", cssclass="highlight source")
    return highlight(path.read_text(encoding="utf-8"), lexer(stripnl=False), formatter)


def source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, Any], str]]:
    linked = {path for page in app.env.metadata.values() for path in page.get("sources", ())}
    for path in sorted(linked.union(*(files_in(path) for path in linked if path.is_dir()))):
        title = html.escape(path.relative_to(ROOT).as_posix())
        yield page_of(path), {"title": title, "body": f"<h1>{title}</h1>{body_of(app, path)}"}, "page.html"


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-read", link_files, priority=400)  # before the downloads are collected
    app.connect("doctree-read", link_reference)
    app.connect("html-collect-pages", source_pages)
    return {"parallel_read_safe": True}
