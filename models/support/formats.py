"""Whatever library a table comes from, make it a pandas object or a NumPy array."""

from collections.abc import Mapping
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import torch
from scipy import sparse

from ...errors import DataError
from .ordinal import natural_order

PANDAS = pd.DataFrame | pd.Series
MOST_DENSE_CELLS = 250_000_000
_MADE_UP_INDEX = "emzoo: the index is only the rows' positions"


def has_index(data: Any) -> bool:
    """Whether the rows came with labels of the user's own."""
    return isinstance(data, PANDAS) and _MADE_UP_INDEX not in data.attrs


def is_dask(data: Any) -> bool:
    """Whether this is a Dask collection, without importing Dask."""
    return type(data).__module__.startswith("dask")


def is_table(data: Any) -> bool:
    """Whether this is an array or a table of any library, and no Python container or scalar."""
    if isinstance(data, np.generic | type):
        return False
    is_known = hasattr(data, "__array__") or hasattr(data, "to_pandas") or sparse.issparse(data)
    return is_known or isinstance(_wrapped(data), narwhals.DataFrame | narwhals.LazyFrame)


def _wrapped(data: Any) -> Any:
    return narwhals.from_native(data, pass_through=True, allow_series=True)


def plain(data: Any) -> Any:
    """Durations become seconds, and masked cells NaN. Tensors, scalars and lists of them stay as they are.

    >>> plain({"wait": pd.to_timedelta(["90s", "1h"])})["wait"].tolist()
    [90.0, 3600.0]
    """
    if type(data) is np.ndarray and data.dtype.kind in "biuf":
        return data
    if isinstance(data, PANDAS):
        return _with_plain_columns(data)
    if isinstance(data, torch.Tensor):
        return data if data.layout == torch.strided else _checked_size(data).to_dense()
    if sparse.issparse(data):
        return _checked_size(data).toarray()
    if isinstance(data, np.ndarray):
        return _plain_array(data)
    if isinstance(data, Mapping):
        return _of_columns(data)
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        is_records = all(map(pd.api.types.is_scalar, data[0].values()))
        return positional(pd.DataFrame(data)) if is_records else [*map(plain, data)]
    if isinstance(data, list | tuple):
        return [*map(plain, data)] if data and is_table(data[0]) else data
    if is_dask(data) or not is_table(data):
        return data
    if isinstance(data, pd.Index | pd.api.extensions.ExtensionArray):
        return positional(pd.Series(data).rename(None))
    table = _wrapped(data)
    table = table.collect() if isinstance(table, narwhals.LazyFrame) else table
    if not hasattr(table, "to_pandas") or len(getattr(table, "shape", ())) > 2:
        return _plain_array(np.asarray(table))
    table = table.to_pandas()
    if not isinstance(table, PANDAS):
        return table
    if isinstance(table, pd.Series):
        return positional(_sorted_categories(table.rename(table.name or None)))
    for i in np.flatnonzero(table.dtypes == "category").tolist():
        table.isetitem(i, _sorted_categories(table.iloc[:, i]))
    return positional(table)


def _sorted_categories(column: pd.Series) -> pd.Series:
    """Arrow lists an unordered column's categories as they first appear, so by the rows' order."""
    if column.dtype != "category" or column.cat.ordered:
        return column
    return column.cat.reorder_categories(natural_order(column.cat.categories))


def positional(table: Any) -> Any:
    """The table, marked as one whose rows are paired with others by position."""
    table = _with_plain_columns(table)
    table.attrs[_MADE_UP_INDEX] = True
    return table


def _checked_size(matrix: Any) -> Any:
    if np.prod(matrix.shape, dtype=float) > MOST_DENSE_CELLS:
        raise DataError(
            f"A sparse matrix is made dense, and this one of shape {tuple(matrix.shape)} passes the limit of "
            f"{MOST_DENSE_CELLS:,} cells. Keep fewer columns, or call .toarray() yourself."
        )
    return matrix


def _of_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """Series are paired by their index, as in pandas."""
    columns = {name: pd.Series(x) if isinstance(x, Mapping) else plain(x) for name, x in columns.items()}
    columns = {name: x.detach().cpu().numpy() if torch.is_tensor(x) else x for name, x in columns.items()}
    is_indexed = any(map(has_index, columns.values()))
    if is_indexed:
        columns = {
            name: x.array if isinstance(x, PANDAS) and not has_index(x) else x for name, x in columns.items()
        }
    try:
        table = pd.DataFrame(columns, [0] if all(map(pd.api.types.is_scalar, columns.values())) else None)
    except ValueError as error:
        raise DataError(
            f"A dict is read as columns, but: {error}. Pad them, or pass sequences as a list."
        ) from None
    return _with_plain_columns(table) if is_indexed else positional(table)


def _plain_array(array: np.ndarray) -> Any:
    if array.dtype.names:
        return _of_columns({name: array[name] for name in array.dtype.names})
    if array.dtype.kind == "m":
        array = array / np.timedelta64(1, "s")
    if array.dtype.kind == "S":
        array = array.astype(str)
    if isinstance(array, np.ma.MaskedArray) and array.mask.any():
        if array.dtype.kind == "M":
            return array.filled(np.datetime64("NaT"))
        return np.ma.filled(array.astype(float if array.dtype.kind in "biuf" else object), np.nan)
    return array if isinstance(array, np.memmap) else np.asarray(array)


def _plain_column(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "m":
        return column.dt.total_seconds().astype(float)
    if hasattr(getattr(column.dtype, "pyarrow_dtype", None), "ordered"):  # Arrow's categorical
        labels = column.array.__arrow_array__().to_pandas().array
        return _sorted_categories(pd.Series(labels, column.index, name=column.name))
    return column


def _with_plain_columns(table: Any) -> Any:
    if isinstance(table, pd.Series):
        return _plain_column(table)
    odd = [i for i, dtype in enumerate(table.dtypes) if dtype.kind == "m" or isinstance(dtype, pd.ArrowDtype)]
    table = table.copy(deep=False) if odd else table
    for i in odd:
        table.isetitem(i, _plain_column(table.iloc[:, i]))
    return table
