"""Run notebooks and store their outputs: those named, or else the tutorials and the gallery."""

import json
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = [*sorted(ROOT.glob("tutorials/*.ipynb")), ROOT / "docs" / "gallery.ipynb"]


def executed(path: Path) -> nbformat.NotebookNode:
    """The notebook, run in an empty folder. Its outputs must not name this machine's folders."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        NotebookClient(
            notebook, timeout=900, record_timing=False, coalesce_streams=True, resources=resources
        ).execute()
    notebook.metadata.language_info = {"name": "python", "pygments_lexer": "ipython3"}
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    for place in (ROOT.as_posix() + "/", Path(folder).name, "site-packages", "ipykernel_"):
        if place in outputs:
            raise ValueError(
                f"An output of {path.name} names a local path ({place}), most likely in a warning."
            )
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        began = time.perf_counter()
        nbformat.write(executed(path), path)
        print(f"{path.name}: {time.perf_counter() - began:.0f} s")
