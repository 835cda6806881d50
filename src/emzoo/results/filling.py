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
from ..models.support.series import TimeSeries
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
    given: Any, cleaned: Any, names: Sequence[str] | None, means: pd.DataFrame, levels: pd.DataFrame
) -> Any:
    """`cleaned` has NaN for any missing code. The estimates are for its rows and its columns `names`.

    A column whose type holds only categories gets the `levels`, and any other the `means`.
    """
    if isinstance(given, str):  # a sequence of letters has no missing cells
        return given
    if isinstance(given, pd.Series) and len(means) == 1 < means.shape[1]:  # one row of a table
        return filled(given.to_frame().T, pd.Series(cleaned).to_frame().T, names, means, levels).iloc[0]
    table, known = _table(given), _table(cleaned)
    is_moved = has_index(given) and has_index(cleaned) and not table.index.equals(known.index)
    rows = known.index.get_indexer(table.index) if is_moved else np.arange(len(table))
    titles = [column_names(x) or tuple(map(str, range(x.shape[1]))) for x in (table, known)]
    for j in range(means.shape[1]):
        place, own = (x.index(names[j]) if names and set(names) <= set(x) else j for x in titles)
        holes, column = known.iloc[:, own].isna().to_numpy()[rows], table.iloc[:, place]
        if (unknown := holes & means.iloc[rows, j].isna().to_numpy()).any():
            raise DataError.of(
                "Row {row} lacks its '{column}', for which the model gives no mean: it is a covariate, or is "
                "transformed before it is observed, or some component has none. Fill it in, or drop the row.",
                row=int(unknown.argmax()),
                column=titles[0][place],
            )
        if holes.any():
            is_category = isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind == "b"
            cells = (levels if is_category else means).iloc[rows[holes], j].to_numpy()
            table.isetitem(place, _with_cells(column, holes, cells))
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
        found.append(
            filled(given, cleaned, own, means := _table(x.numpy()), means.round()) if x.dim() else given
        )
    return found


def _estimates(model: Responses, zoo: Model) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The means, and the nearest levels, as the model's data. A column of labels has its levels for both."""
    sites, args = model.by_site(lambda each: each.mean()), model.task.args
    low, levels, high = (
        _table(zoo.decode({name: whole(x.nan_to_num()).long() for name, x in sites.items()}, *args))
        for whole in (torch.floor, torch.round, torch.ceil)
    )
    by_row = [zoo.by_step(x, args[1]) if isinstance(zoo, TimeSeries) else x for x in sites.values()]
    cells, means = np.hstack([x.reshape(len(levels), -1).numpy() for x in by_row]), levels.copy()
    for j, x in enumerate(cells.T[: levels.shape[1]]):
        ends = (low, np.floor(np.nan_to_num(x))), (high, np.ceil(np.nan_to_num(x)))
        if all(np.array_equal(table.iloc[:, j], codes) for table, codes in ends):
            means.isetitem(j, x)
    return means, levels


def _in_sequences(zoo: Model, data: Any, cleaned: Any, names: Any, *estimates: pd.DataFrame) -> Any:
    given, known = zoo.sequences(own := plain(data)), zoo.sequences(cleaned)
    if given[0] is own or isinstance(own, str):
        return filled(data, cleaned, names, *estimates)
    ends = np.cumsum([0, *map(len, given)])
    each = [
        filled(x, cells, names, *(table[start:end] for table in estimates)) if end > start else x
        for x, cells, start, end in zip(given, known, ends, ends[1:], strict=False)
    ]
    if isinstance(data, pd.Series):
        return pd.Series(each, data.index, name=data.name)
    if getattr(data, "ndim", None) == 3:
        return torch.stack(each) if isinstance(data, Tensor) else np.stack(each)
    return each


def for_zoo(model: Responses, binding: Binding, data: Sequence[Any]) -> list[Any]:
    """Each of a zoo model's inputs, filled."""
    zoo, cleaned = binding.model, binding.cleaned(data)
    assert isinstance(zoo, Model)
    (place, names), (means, levels) = _observed_columns(zoo, cleaned), _estimates(model, zoo)
    if (steps := binding.step_rows(*data)) is not None:
        means, levels = means.iloc[steps.argsort()], levels.iloc[steps.argsort()]

    def under(*estimates: pd.DataFrame) -> list[Any]:
        own = _in_sequences(zoo, data[place], cleaned[place], names, *estimates)
        return [*data[:place], own, *data[place + 1 :]]

    if zoo.named_columns or len(zoo.inputs) > 1:  # only a row that has a value is asked for its covariates
        binding.encode(*under(levels, levels))
    return under(means, levels)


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
