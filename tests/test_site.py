"""The site builds with no warning, is whole by itself, and has every public name in its reference."""

import inspect
import subprocess
import sys
from html.parser import HTMLParser
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
MODULES = ["", ".datasets", ".files", ".models", ".plots", ".sklearn", ".summary"]
PLUMBING = {"of", "task_for", "relabel", "arguments"}
"""Methods of the results that serve the library's other parts."""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.fetched = {""}, set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.ids.add(attributes.get("id"))
        if address := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.fetched).add(urlsplit(address))


def broken_links(pages):
    for path, page in pages.items():
        for address in page.fetched | {link for link in page.links if not link.netloc}:
            target = (path.parent / unquote(address.path)).resolve() if address.path else path
            is_found = unquote(address.fragment) in pages[target].ids if target in pages else target.is_file()
            if address.netloc or not is_found:
                yield path.name, address.geturl()


def public_names():
    for module in (import_module("emzoo" + name) for name in MODULES):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    emzoo = import_module("emzoo")
    for name in emzoo.__all__:
        if inspect.isclass(result := getattr(emzoo, name)) and not issubclass(result, Exception):
            members = {member for member in dir(result) if not member.startswith("_")} - PLUMBING
            members -= set(getattr(result, "__dataclass_fields__", ()))
            yield from (f"emzoo.{name}.{member}" for member in members)


@pytest.mark.slow
def test_the_site(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", "docs/site", ".", tmp_path / "site"]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    paths = [path for path in (tmp_path / "site").resolve().rglob("*.html") if "_static" not in path.parts]
    pages = {path: Page(path) for path in paths}
    assert list(broken_links(pages)) == []
    in_reference = set().union(*(page.ids for path, page in pages.items() if path.parent.name == "reference"))
    assert set(public_names()) - in_reference == set()
