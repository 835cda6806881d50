"""Put estimates into the missing cells of data, and keep the form in which the data came."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import DataError, ModelError
from ..inference.responses import Responses
from ..inputs import Binding
from ..models import Model
from ..models.support.formats import has_index, plain
from ..models.support.tables import column_names


def _with_cells(column: pd.Series, holes: np.ndarray, cells: np.ndarray) -> pd.Series:
    """The column keeps its type, unless it cannot hold a mean."""
    is_whole = cells.dtype.kind not in "f" or not (cells % 1).any()
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.add_categories(pd.Index(cells).unique().difference(column.cat.categories))
    elif column.dtype.kind in "iub" and not is_whole:
        column = column.astype("float64" if isinstance(column.dtype, np.dtype) else "Float64")
    elif column.dtype.kind == "f" and cells.dtype.kind in "OUb":
        column = column.astype(object)
    elif column.dtype.kind in "iuf":
        cells = cells.astype(getattr(column.dtype, "numpy_dtype", column.dtype))
    elif column.dtype.kind != "b" and column.dtype != object and cells.dtype.kind == "f":
        column = column.astype(object)
    column = column.copy()
    column.iloc[np.flatnonzero(holes)] = cells.astype(bool) if column.dtype.kind == "b" else cells
    return column


def _as_given(given: Any, table: pd.DataFrame) -> Any:
    if isinstance(given, pd.DataFrame | pd.Series):
        return table if given.ndim == 2 else table.iloc[:, 0].rename(given.name)
    if isinstance(own := plain(given), pd.DataFrame | pd.Series):  # of another library
        columns = {name: x.to_numpy() for name, x in table.items()}
        if own.ndim == 1:
            return type(given)(given.name, *columns.values()) if hasattr(given, "name") else table.iloc[:, 0]
        return getattr(type(given), "from_pydict", type(given))(columns)
    cells = table.to_numpy().reshape(np.shape(own))
    return (
        torch.tensor(cells)
        if isinstance(given, Tensor)
        else cells.tolist()
        if isinstance(given, list)
        else cells
    )


def _table(data: Any) -> pd.DataFrame:
    data = plain(data)
    if isinstance(data, pd.DataFrame | pd.Series):
        return pd.DataFrame(data).copy()
    cells = np.array(data, dtype=object if isinstance(data, list | tuple) else None)
    return pd.DataFrame(cells.reshape(len(cells), -1)).infer_objects()


def filled(
    given: Any,
    cleaned: Any,
    names: Sequence[str] | None,
    means: np.ndarray,
    levels: pd.DataFrame | None = None,
) -> Any:
    """`means` [row, column] are for the columns `names` of `cleaned`, which has NaN for any missing code.

    Where `levels` differ from the means as more than their rounding, they are labels, and are used.
    """
    table, known = _table(given), _table(cleaned)
    is_moved = has_index(given) and has_index(cleaned) and not table.index.equals(known.index)
    rows = known.index.get_indexer(table.index) if is_moved else np.arange(len(table))
    titles = [column_names(x) or tuple(map(str, range(x.shape[1]))) for x in (table, known)]
    for j in range(means.shape[1]):
        place, own = (x.index(names[j]) if names and set(names) <= set(x) else j for x in titles)
        holes, column = known.iloc[:, own].isna().to_numpy()[rows], table.iloc[:, place]
        cells = means[rows, j]
        if (unknown := holes & np.isnan(cells)).any():
            raise DataError.of(
                "Row {row} lacks its '{column}', for which the model gives no mean: it is a covariate, or is "
                "transformed before it is observed, or some component has none. Fill it in, or drop the row.",
                row=int(unknown.argmax()),
                column=titles[0][place],
            )
        is_category = isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind == "b"
        if levels is not None and holes.any():
            labels = levels.iloc[:, j].to_numpy()[rows]
            is_plain = labels.dtype.kind in "iuf" and np.array_equal(labels[holes], cells[holes].round())
            cells = cells if is_plain and not is_category else labels
        if holes.any():
            is_coded = is_category and levels is None
            table.isetitem(
                place, _with_cells(column, holes, cells[holes].round() if is_coded else cells[holes])
            )
    return _as_given(given, table)


def for_function(model: Responses, binding: Binding, data: Sequence[Any]) -> list[Any]:
    """Each of a function's data, filled."""
    arguments = model.by_argument(model.by_site(lambda each: each.mean()))
    names, found = binding.data_among(binding.names), []
    for given, cleaned, own, x in zip(
        data, binding.cleaned(data), names, binding.data_among(arguments), strict=True
    ):
        if not isinstance(x, Tensor):
            raise DataError("impute takes tables and arrays. Join the list into one, padded with NaN.")
        found.append(filled(given, cleaned, own, x.reshape(len(x), -1).numpy()) if x.dim() else given)
    return found


def for_zoo(model: Responses, binding: Binding, data: Sequence[Any]) -> list[Any]:
    """Each of a zoo model's inputs, filled."""
    zoo = binding.model
    assert isinstance(zoo, Model)
    means, args = model.by_site(lambda each: each.mean()), model.task.args
    levels = _table(zoo.decode({name: x.nan_to_num().round().long() for name, x in means.items()}, *args))
    sites = [
        zoo.by_step(x, args[1]) if hasattr(zoo, "by_step") and x.dim() == 3 else x for x in means.values()
    ]
    cells = np.hstack([x.reshape(len(levels), -1).numpy() for x in sites])
    if (steps := step_rows(binding, data)) is not None:
        cells, levels = cells[steps.argsort()], levels.iloc[steps.argsort()]
    cleaned, found = binding.cleaned(data), list(data)
    place, names = _observed_columns(zoo, cleaned)
    given, known = (zoo.sequences(x) for x in (plain(data[place]), cleaned[place]))
    if (
        len(given) == 1
        and given[0] is plain(data[place])
        or len(given) == 1
        and not isinstance(data[place], list | tuple)
    ):
        found[place] = filled(data[place], cleaned[place], names, cells, levels)
        return found
    ends = np.cumsum([0, *map(len, given)])
    each = [
        filled(x, own, names, cells[start:end], levels[start:end]) if end > start else x
        for x, own, start, end in zip(given, known, ends, ends[1:], strict=False)
    ]
    whole = data[place]
    if isinstance(whole, pd.Series):
        each = pd.Series(each, whole.index, name=whole.name)
    found[place] = np.stack(each) if isinstance(whole, np.ndarray) and whole.ndim == 3 else each
    return found


def step_rows(binding: Binding, data: Sequence[Any]) -> np.ndarray | None:
    """Each step's row, where a chain takes the rows of a table in another order."""
    return getattr(binding, "step_rows", lambda *_: None)(*data)


def _observed_columns(zoo: Model, data: Sequence[Any]) -> tuple[int, Sequence[str] | None]:
    """Which input holds the observations, and under what names."""
    if responses := getattr(zoo, "response_columns", None):
        if [zoo.formulas["formula"].response] != list(responses):  # type: ignore[attr-defined]
            raise ModelError(
                "The formula transforms its response, so the mean is not that of a column. Give the "
                "transformed response a column of its own."
            )
        return 0, responses
    if "y" not in zoo.inputs:
        return 0, zoo.names
    if len(data) == 2:
        return 1, None
    name = getattr(zoo, "response", None)
    return 0, [name or (column_names(data[0]) or [str(np.shape(data[0])[1] - 1)])[-1]]
