"""`emzoo predict`: a saved fit's components or scores, added to a table."""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..api.fitted import Fit, load
from ..errors import DataError, ModelError
from ..files import check_output, write_table
from ..files.writing import check_suffix
from ..models import Model
from .choosing import find_models, own_file
from .messages import engine, say
from .options import ColumnOptions, FileOptions, ModelOptions
from .row_values import class_names
from .tables import Rows, is_bundled, take_rows


def _with_saved_roles(roles: ColumnOptions, layout: dict[str, Any]) -> ColumnOptions:
    """The fit's own --sequence and --trials hold, unless they are given again. An empty one is dropped."""
    given = {name: getattr(roles, name) for name in ("sequence", "trials")}
    chosen = {name: layout.get(name) if value is None else value for name, value in given.items()}
    sequence, trials = (str(value) if value else None for value in chosen.values())
    return dataclasses.replace(roles, sequence=sequence, trials=trials)


def _arguments(found: Fit, rows: Rows) -> tuple[Any, ...]:
    """A function gets each argument in the shape that it was fitted with."""
    if isinstance(found.model, Model) or not all(found.binding.names):
        return rows.data
    return tuple(
        rows.frame[list(names)] if argument.row_shape else rows.frame[names[0]]
        for names, argument in zip(found.binding.names, found.arguments, strict=True)
        if names
    )


def _added_columns(answers: pd.DataFrame, model: Any, names: list[Any], rows: Rows) -> pd.DataFrame:
    """From `Fit.augment`'s table, with a row for each of the file's, and the components by their numbers."""
    if (steps := model.step_rows(*rows.data) if isinstance(model, Model) else None) is not None:
        added = answers.set_axis(rows.frame.index[np.sort(steps)])  # the first lags have no state
    elif len(answers) == rows.places.max() + 1:
        added = answers.iloc[rows.places].set_axis(rows.frame.index)
    else:
        raise DataError("This latent does not have one value for each row. Use Fit.predict in Python.")
    if "label" not in added:
        return added
    classes = [name for name in added if name.startswith("probability_")]
    labels = pd.Index(getattr(model, "class_labels", None) or range(len(classes)))
    added.insert(0, "component", labels.get_indexer(added.pop("label")))
    if names:
        added.insert(1, "component_label", added["component"].map(dict(enumerate(map(str, names)))))
    return added.rename(columns={name: f"probability_{j}" for j, name in enumerate(classes)})


def run_predict(
    saved: str,
    data: str,
    output: str | None,
    model: str | None,
    shape: ModelOptions,
    site: str | None,
    roles: ColumnOptions,
    file: FileOptions,
) -> None:
    """Write the table again, with each row's component, probabilities and scores under a saved fit."""
    if output is not None:
        check_output(output, [x for x in (saved, data, own_file(model)) if x and not is_bundled(x)])
        check_suffix(output)
    if model is None and shape != ModelOptions():
        raise ModelError("-k and --set apply only with --model: a saved zoo model has its settings.")
    own = None if model is None else find_models(model, shape)[0]
    with engine(own_file=own_file(model)):
        found = load(saved, own)
    layout, names = found.remembered.get("layout", {}), found.binding.names
    expected = [name for each in names for name in each or ()] if all(names) else []
    roles, codes = _with_saved_roles(roles, layout), found.binding.missing
    rows = take_rows(found.model, data, file, roles, expected=expected, saved_codes=codes)
    with engine(rows.numbers, own_file(model)):
        answers = found.augment(*_arguments(found, rows), site=site)
    classes = class_names(found.model) or layout.get("labels", [])
    added = _added_columns(answers, found.model, classes, rows)
    if output is not None:
        read = rows.choice.frame.join(rows.choice.reserved)
        write_table(output, rows.table, added, labels=list(read.select_dtypes(exclude="number")))
        say(f"Wrote {len(rows.table.cells):,} rows to {output}.")
        return
    with tempfile.TemporaryDirectory() as folder:
        write_table(draft := Path(folder, "rows.csv"), rows.table, added)
        with draft.open("rb") as text:
            shutil.copyfileobj(text, sys.stdout.buffer)
