"""Every notebook runs from top to bottom, and so checks the numbers that its text states."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = Path(__file__).parents[1] / "tutorials"
NOTEBOOKS = sorted(TUTORIALS.glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_notebook_runs_and_reads_well_unrun(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in code)
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell.outputs)
    assert any("assert" in cell.source for cell in code)
    assert path.name in (TUTORIALS / "README.md").read_text()
    monkeypatch.delenv("MPLBACKEND")
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
