"""`emzoo models` and `emzoo datasets`."""

import dataclasses
import inspect
from collections.abc import Sequence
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


def _described(model: Any) -> dict[str, Any]:
    fields = [OPTIONS_OF_FIELDS.get(name) for name in inspect.signature(model).parameters]
    return {
        "name": model.name,
        "class": model.__name__,
        "description": (model.__doc__ or "").partition("\n")[0].partition(". ")[0].rstrip("."),
        "options": list(filter(None, dict.fromkeys([*fields, *map(OPTIONS_OF_INPUTS.get, model.inputs)]))),
    }


def list_models(as_json: bool) -> None:
    from ..models import ZOO

    zoo = [_described(ZOO[name]) for name in sorted(ZOO)]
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
