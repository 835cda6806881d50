"""`missing=`: the values that stand for a missing cell."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..errors import DataError, Message, ModelError
from ..models import Model
from ..models.support.formats import PANDAS, is_table
from ..models.support.tables import as_numbers, column_names
from .codes import codes_among, digests

Codes = Mapping[str | None, tuple[Any, ...]]
"""By column; under None, those of every column."""
Digests = dict[str, list[np.ndarray]]


def codes_from(missing: Any) -> Codes | None:
    """The option in its one form."""
    if missing is None:
        return None
    by_column = missing if isinstance(missing, Mapping) else {None: missing}
    return {name if name is None else str(name): _listed(codes) for name, codes in by_column.items()}


def _listed(codes: Any) -> tuple[Any, ...]:
    codes = codes.tolist() if hasattr(codes, "tolist") else codes
    codes = list(codes) if isinstance(codes, Iterable) and not isinstance(codes, str) else [codes]
    codes = [x.item() if isinstance(x, np.generic) else x for x in codes if x is not None]
    if any(isinstance(x, bool) or not isinstance(x, int | float | str) for x in codes):
        raise ModelError(
            f"missing holds {codes!r}. Give numbers or words, as [-999, 'n/a'] or {{'age': [99]}}."
        )
    return tuple(x for x in codes if x == x)


@lru_cache
def _numbers(codes: tuple[Any, ...]) -> np.ndarray:
    """A code is also found after a passage through float32."""
    found = pd.to_numeric(pd.Series(codes, dtype=object), errors="coerce").dropna().to_numpy(float)
    with np.errstate(over="ignore"):
        rounded = found.astype(np.float32)
    return np.r_[found, rounded[(found % 1 != 0) | (abs(found) > 2**53)]]


def _blanked(column: pd.Series, codes: tuple[Any, ...]) -> pd.Series:
    """The same Series if it has none. A column of numbers that was text only for a code becomes numbers."""
    if column.dtype.kind in "iuf":
        found = np.isin(column.to_numpy(float, na_value=np.nan), _numbers(codes))
        return column.mask(found) if found.any() else column
    words = {str(x) for x in codes} | {f"{x:.0f}" for x in _numbers(codes) if x % 1 == 0}
    seen = [x for x in column.dropna().unique() if x in codes or str(x).strip() in words]
    if not seen or column.dtype.kind == "b":
        return column
    column = column.mask(column.isin(seen))
    if not isinstance(column.dtype, pd.CategoricalDtype):
        with suppress(TypeError, ValueError):
            return pd.to_numeric(column.astype(object))
    return column


def _as_table(data: Any) -> Any:
    """A DataFrame, or an array [row, column]; None for what has no cells."""
    if isinstance(data, PANDAS):
        return data.to_frame() if data.ndim == 1 else data
    if not is_table(data) and not isinstance(data, list | tuple):
        return None
    try:
        cells = as_numbers(data) if isinstance(data, Tensor) else np.asarray(data)
    except (ValueError, RuntimeError):
        return None
    if cells.dtype.kind == "U":
        cells = np.asarray(data, dtype=object)
    return cells.reshape(-1, cells.shape[-1] if cells.ndim > 1 else 1) if cells.size and cells.ndim else None


@dataclass(frozen=True)
class Cells:
    """A call's data, column by column."""

    model: Any
    data: Sequence[Any]
    titles: Sequence[str]
    """What each input is called, which names a column that has no name of its own."""
    known: Sequence[str] = ()
    """The columns of the data that were fitted, which name those of an array as wide."""

    def _pieces(self, data: Any) -> list[Any]:
        if isinstance(self.model, Model):
            return self.model.sequences(data)
        is_ragged = isinstance(data, list | tuple) and _as_table(data) is None and all(map(is_table, data))
        return list(data) if is_ragged else [data]

    def names(self) -> list[list[str]]:
        """For each input, its columns' names."""
        firsts = [next((x for x in self._pieces(data) if np.size(_as_table(x))), None) for data in self.data]
        widths = [0 if (table := _as_table(x)) is None else table.shape[1] for x in firsts]
        known, found = list(self.known) if len(self.known) == sum(widths) else [], []
        for first, width, title in zip(firsts, widths, self.titles, strict=True):
            numbered = [title] if width == 1 and len(self.data) > 1 else [*map(str, range(width))]
            found.append([*(column_names(first) or known[:width] or numbered)])
            known = known[width:]
        return found

    def _ids(self, data: Any) -> tuple[int, ...]:
        return self.model.id_columns(data) if isinstance(self.model, Model) and len(self.data) == 1 else ()

    def check(self, codes: Codes) -> None:
        """Refuse codes for a column that is not there."""
        names = [name for each in self.names() for name in each]
        if unknown := codes.keys() - {None, *names, *self.titles}:
            raise DataError(
                f"missing names the column '{min(map(str, unknown))}', but the data have: "
                f"{', '.join(names[:20])}."
            )

    def blanked(self, codes: Codes) -> list[Any]:
        """The data with NaN for the codes. What holds none is not copied."""
        found = []
        for data, names, title in zip(self.data, self.names(), self.titles, strict=True):
            ids, shared = self._ids(data), (*codes.get(None, ()), *codes.get(title, ()))
            own = {j: (*shared, *codes.get(name, ())) for j, name in enumerate(names) if j not in ids}
            old = self._pieces(data)
            new = [_without(piece, own) for piece in old]
            if all(a is b for a, b in zip(old, new, strict=True)):
                found.append(data)
            else:
                found.append(
                    new[0] if old[0] is data else [x if is_table(x) else np.array([*x], object) for x in new]
                )
        return found

    def digests(self) -> Digests:
        """Of each column of numbers. See `codes.digests`."""
        found: Digests = {}
        for data, names in zip(self.data, self.names(), strict=True):
            ids = self._ids(data)
            for piece in _joined(self._pieces(data)):
                for j, digest in _digests(_as_table(piece)):
                    if j not in ids and j < len(names):
                        found.setdefault((column_names(piece) or names)[j], []).append(digest)
        return found

    def where(self, name: str, codes: Sequence[float]) -> str:
        """The first row in which the column holds one of the codes, for a message."""
        for data, names in zip(self.data, self.names(), strict=True):
            if name in names and len(pieces := self._pieces(data)) == 1:
                found = pd.DataFrame(_as_table(pieces[0]), copy=False).iloc[:, names.index(name)].isin(codes)
                return Message(" (first in row {row})", row=int(found.argmax()))
        return ""


def _joined(pieces: list[Any]) -> list[Any]:
    """Many short sequences as one, which is far quicker to look through."""
    if len(pieces) > 100:
        with suppress(ValueError, TypeError):
            return [pd.concat(pieces) if isinstance(pieces[0], PANDAS) else np.concatenate(pieces)]
    return pieces


def _digests(table: Any) -> Iterator[tuple[int, np.ndarray]]:
    if table is None or not len(table):
        return
    if isinstance(table, np.ndarray) and table.dtype.kind in "iuf":
        yield from enumerate(digests(table))
        return
    for j, (_, column) in enumerate(pd.DataFrame(table).items()):
        column = column.infer_objects() if column.dtype == object else column
        if column.dtype.kind in "iuf":
            is_numpy = isinstance(column.dtype, np.dtype)
            yield j, next(digests((column.to_numpy() if is_numpy else as_numbers(column))[:, None]))


def _without(data: Any, codes: Mapping[int, tuple[Any, ...]]) -> Any:
    if (table := _as_table(data)) is None:
        return data
    if isinstance(table, np.ndarray) and table.dtype.kind in "iuf":
        found = np.zeros(table.shape, dtype=bool)
        for j in range(table.shape[1]):
            found[:, j] = np.isin(table[:, j], _numbers(codes[j])) if codes.get(j) else False
        return np.where(found, np.nan, table).reshape(np.shape(data)) if found.any() else data
    table, is_changed = pd.DataFrame(table).copy(deep=False), False
    for j in range(table.shape[1]):
        if codes.get(j) and (new := _blanked(column := table.iloc[:, j], codes[j])) is not column:
            table.isetitem(j, new)
            is_changed = True
    if not is_changed:
        return data
    if not isinstance(data, PANDAS):
        return table.to_numpy().reshape(np.shape(data))
    table = table if data.ndim == 2 else table.iloc[:, 0].rename(data.name)
    table.attrs = data.attrs
    return table


def refuse_codes(parts: Iterable[Digests], model: Any, least: float = 0, cells: Cells | None = None) -> None:
    """Refuse the first column with a code as large as `least`. `parts` are of some rows each."""
    may_be_categories = isinstance(model, Model) and model.takes_labels and len(model.inputs) == 1
    joined: Digests = {}
    for part in parts:
        for name, pieces in part.items():
            joined.setdefault(name, []).extend(pieces)
    for name, pieces in joined.items():
        values = np.concatenate(pieces)
        codes = codes_among(values, may_be_categories)
        if codes and max(map(abs, codes)) >= least:
            listed = ", ".join(f"{round(x, 2):.12g}" for x in codes)
            where = cells.where(name, codes) if cells else ""
            others = values[~np.isin(values, codes)]
            raise DataError.of(
                "Column '{column}' holds {listed}, far from its other values ({low:.6g} to {high:.6g}), "
                "as a code for a missing cell would be{where}. Pass {option:missing=[{listed}]} if it is "
                "one, or {option:missing=[]} if it is a real value.",
                column=name,
                listed=listed,
                low=np.nanmin(others),
                high=np.nanmax(others),
                where=where,
            )
