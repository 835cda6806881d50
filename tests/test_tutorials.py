"""Every notebook runs from top to bottom, and so checks the numbers that its text states."""

import re

import nbformat
import pytest
from notebooks import NOTEBOOKS, ROOT, executed

from emzoo.models import ZOO

*TUTORIALS, GALLERY = NOTEBOOKS


def code_of(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def has_a_figure(cell):
    return any("image/png" in output.get("data", {}) for output in cell.outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_notebook_runs(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    assert any(has_a_figure(cell) for cell in executed(path).cells if cell.cell_type == "code")


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_the_tutorial_is_listed_and_reads_well_unrun(path):
    code = code_of(path)
    assert all(cell.execution_count for cell in code) and any(map(has_a_figure, code))
    assert any("assert" in cell.source for cell in code)
    assert path.name in (ROOT / "tutorials" / "README.md").read_text()


def test_the_gallery_has_a_figure_of_every_model():
    drawn = "\n".join(cell.source for cell in code_of(GALLERY) if has_a_figure(cell))
    assert {model.__name__ for model in ZOO.values()} <= set(re.findall(r"(\w+)\(", drawn))
