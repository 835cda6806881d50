"""Every example in the README, the docs and the docstrings runs, and prints what it says it prints."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import emzoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(emzoo.__path__, "emzoo.") if not m.name.endswith("__main__")]
MODULES += [
    m.name
    for name in ("models", "inference")
    for m in pkgutil.walk_packages([str(ROOT / name)], f"emzoo.{name}.")
]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def without_timings(text):
    return re.sub(r"[\d.]+ (s|steps)\b", "", " ".join(text.split()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_of_a_page(page, tmp_path, monkeypatch, capsys):
    """An `output` block holds what the block before it prints."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, code in blocks(page):
        printed = capsys.readouterr().out
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "output":
            assert without_timings(code) == without_timings(printed)
    for target in re.findall(r"\]\((?!http)([\w./-]+)[)#]", page.read_text()):
        assert (page.parent / target).exists()


@pytest.mark.slow
def test_our_calls_beside_those_of_other_libraries():
    page = ROOT / "docs" / "other-libraries.md"
    calls = re.findall(r"\| `([^`]+)` \|$", page.read_text(), re.MULTILINE)
    assert len(calls) == page.read_text().count("\n| `")
    exec("\n".join([blocks(page)[0][1], *calls]), {})


@pytest.mark.parametrize("name", sorted(set(MODULES)))
@pytest.mark.slow
def test_the_examples_of_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.testmod(importlib.import_module(name), optionflags=doctest.ELLIPSIS).failed == 0
