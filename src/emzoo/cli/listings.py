"""`emzoo models` and `emzoo datasets`, neither of which imports torch."""

import ast
import dataclasses
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .messages import print_json
from .options import OPTIONS_OF_FIELDS, OPTIONS_OF_INPUTS


def _print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def _zoo() -> Iterator[dict[str, Any]]:
    """Read from the zoo's source, so that a new model is listed with no edit here and no import."""
    spec = find_spec("emzoo.models")
    assert spec is not None and spec.origin is not None
    for path in Path(spec.origin).parent.glob("*.py"):
        for model in (x for x in ast.parse(path.read_bytes()).body if isinstance(x, ast.ClassDef)):
            given = {ast.unparse(x.targets[0]): x.value for x in model.body if isinstance(x, ast.Assign)}
            fields = [ast.unparse(x.target) for x in model.body if isinstance(x, ast.AnnAssign)]
            if "name" in given:
                inputs = ast.literal_eval(given["inputs"]) if "inputs" in given else ()
                options = [*map(OPTIONS_OF_FIELDS.get, fields), *map(OPTIONS_OF_INPUTS.get, inputs)]
                yield {
                    "name": ast.literal_eval(given["name"]),
                    "class": model.name,
                    "description": (ast.get_docstring(model) or "")
                    .partition("\n")[0]
                    .partition(". ")[0]
                    .rstrip("."),
                    "options": list(filter(None, options)),
                }


def list_models(as_json: bool) -> None:
    zoo = sorted(_zoo(), key=lambda model: model["name"])
    if as_json:
        print_json(zoo)
    else:
        rows = [(each["name"], each["description"], " ".join(each["options"])) for each in zoo]
        _print_table(("model", "what it fits", "options"), rows)


def list_datasets(as_json: bool) -> None:
    from .. import datasets

    found = [(datasets.describe(name), len(datasets.load(name))) for name in datasets.names()]
    if as_json:
        print_json([dataclasses.asdict(each) | {"n_rows": rows} for each, rows in found])
    else:
        rows = [(each.name, f"{rows:,}", each.title, ", ".join(each.columns)) for each, rows in found]
        _print_table(("data set", "rows", "what it holds", "columns used"), rows)
