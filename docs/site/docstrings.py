"""From docstrings to the reference. A zoo model gets the equations that head its file, and no methods."""

import inspect
import re
from itertools import groupby
from typing import Any

from sphinx.application import Sphinx

from emzoo.models import ZOO

SETTINGS = {model.__name__: inspect.signature(model).parameters for model in ZOO.values()}


def add_equations(app: Sphinx, what: str, name: str, documented: Any, options: Any, lines: list[str]) -> None:
    if what != "class" or documented not in ZOO.values():
        return
    added = [""]
    for is_equation, run in groupby(inspect.getmodule(documented).__doc__.splitlines()[2:], _is_indented):
        if is_equation:
            added += [".. code-block:: text", "", *run, ""]
        else:
            added += [*(re.sub(r"[|*_]", r"\\\g<0>", line) for line in run), ""]
    lines[2:2] = added


def _is_indented(line: str) -> bool:
    return line.startswith(" ")


def skip_hooks(app: Sphinx, what: str, name: str, member: Any, skip: bool, options: Any) -> bool | None:
    page = app.env.current_document
    is_of_a_model = what == "class" and page.autodoc_module.startswith("emzoo.models")
    return True if is_of_a_model and name not in SETTINGS.get(page.autodoc_class, [name]) else None


def keep_colons(app: Sphinx, what: str, name: str, documented: Any, options: Any, lines: list[str]) -> None:
    """Napoleon takes what stands before an attribute's first colon for its type. This gives it none."""
    if what in ("attribute", "data", "property") and lines:
        lines[0] = ": " + lines[0]


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("autodoc-process-docstring", keep_colons, priority=400)
    app.connect("autodoc-process-docstring", add_equations)
    app.connect("autodoc-skip-member", skip_hooks)
    return {"parallel_read_safe": True}
