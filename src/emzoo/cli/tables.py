"""From DATA and its options to a model's arguments."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import datasets
from ..errors import DataError, ModelError
from ..files import Choice, Table, choose_columns, read_table
from ..files.table import tidy, unused_name
from ..models import DawidSkene, Model
from .listings import OPTIONS_OF_INPUTS
from .messages import engine, say
from .options import ColumnOptions, FileOptions, listed

RATINGS = ("item", "rater", "rating")
MOST_NAMED = 20


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows that a model sees, in the order that it sees them."""

    table: Table
    choice: Choice
    frame: pd.DataFrame
    """The columns used. The index gives positions in the table."""
    data: tuple[Any, ...]
    """The model's arguments."""
    places: np.ndarray
    """Each row's place in a prediction: its own, or its item's."""
    units: np.ndarray
    """Each row's independent unit: itself, its item or its sequence."""

    def reserved(self, name: str) -> pd.Series:
        return self.choice.reserved.loc[self.frame.index, tidy(name)]

    @property
    def numbers(self) -> list[int]:
        """For each place, the number that a spreadsheet shows beside its first row."""
        firsts = np.unique(self.places, return_index=True)[1]
        return (self.frame.index[firsts] + self.table.first_row).tolist()


def is_bundled(name: str) -> bool:
    """A file of that name comes first."""
    return name in datasets.names() and not Path(name).is_file()


def open_table(name: str, options: FileOptions) -> Table:
    """A bundled data set or a file, by the name given on the command line."""
    if is_bundled(name):
        if options != FileOptions():
            raise DataError(f"{name} is a bundled data set, so the options for reading a file do not apply.")
        return Table.from_frame(datasets.load(name))
    if not Path(name).suffix and not Path(name).expanduser().exists():
        raise DataError(
            f"There is no file or data set {name!r}. The data sets are: {', '.join(datasets.names())}."
        )
    return read_table(name, **dataclasses.asdict(options))


def fitted_columns(model: Any) -> list[str]:
    """The columns that a bound model expects; none if it was fitted to arrays."""
    names, response = getattr(model, "names", None) or (), getattr(model, "response", None)
    return [*names, response] if names and response else list(names)


def _default_columns(model: Any, name: str, table: Table, roles: dict[str, str]) -> list[str]:
    """Where the model or the data set says which columns are meant. Otherwise their content decides."""
    free = [each for each in table.cells if each.casefold() not in _folded(list(roles.values()))]
    if "weights" in roles and len(free) == 1:  # a frequency table, whose values may well be running numbers
        return free
    if isinstance(model, DawidSkene):  # its items are identifiers, which would be left out
        if set(RATINGS) <= _folded(free):
            return list(RATINGS)
        if len(free) != len(RATINGS):
            raise DataError("dawid-skene takes three columns. Name them: --columns ITEM,RATER,RATING.")
        return free
    # A lone x stands for the whole table, even one with a column x.
    if not isinstance(model, Model) and {"x"} != _folded(model.inputs) <= _folded(free):
        return list(model.inputs)
    return list(datasets.describe(name).columns) if is_bundled(name) else []


def _folded(names: Sequence[str]) -> set[str]:
    return {tidy(name).casefold() for name in names}


def _check_roles(model: Any, options: ColumnOptions) -> None:
    allowed = [OPTIONS_OF_INPUTS.get(each) for each in model.inputs] if isinstance(model, Model) else []
    for flag in OPTIONS_OF_INPUTS.values():
        if getattr(options, flag.removeprefix("--")) is not None and flag not in allowed:
            raise ModelError(f"{flag} does not apply to this model. 'emzoo models' lists each one's options.")


def _arguments_of(function: Any, frame: pd.DataFrame) -> tuple[Any, ...]:
    """Each argument after the first takes one column, from the end. A capital name always gets a table."""
    first = frame.shape[1] - len(function.inputs) + 1
    if first < 1:
        raise DataError(
            f"{function.__name__} takes {', '.join(function.inputs)}, but the data have {frame.shape[1]} "
            "column(s). Name one for each with --columns, or give the others values with --set."
        )
    parts = [frame.iloc[:, :first], *(frame.iloc[:, [at]] for at in range(first, frame.shape[1]))]
    if len(parts) > 1:
        pairs = zip(function.inputs, parts, strict=True)
        say(f"Arguments: {'; '.join(f'{name} is {_some(list(part))}' for name, part in pairs)}.")
    return tuple(
        part.iloc[:, 0] if part.shape[1] == 1 and not name.isupper() else part
        for name, part in zip(function.inputs, parts, strict=True)
    )


def _sequences(column: pd.Series, first_row: int) -> np.ndarray:
    if column.isna().any():
        row = first_row + column.isna().idxmax()
        raise DataError(f"Column {column.name!r}, row {row}: the sequence is missing. Fill it in.")
    return pd.factorize(column)[0]


def take_rows(
    model: Any,
    name: str,
    file: FileOptions,
    options: ColumnOptions,
    others: dict[str, str | None] | None = None,
    expected: Sequence[str] = (),
) -> Rows:
    """Read DATA for a model, and say what was used.

    `others` maps further roles, such as weights, to their columns. `expected` are the columns of an earlier
    fit: they are looked for by name, unless `--columns` says which stand for them.
    """
    _check_roles(model, options)
    table, expected = open_table(name, file), list(expected or fitted_columns(model))
    is_count = options.trials is not None and options.trials.isdecimal()
    last = options.response or (None if is_count else options.trials)
    named = {"last": last, "sequence": options.sequence, **(others or {})}
    roles = {role: column for role, column in named.items() if column is not None}
    reserved = list(roles.values())
    requested = listed(options.columns)
    if not requested:
        requested = expected[: -1 if last or is_count else None] or _default_columns(
            model, name, table, roles
        )
        requested = [each for each in requested if each.casefold() not in _folded(reserved)]
    requested = [each for each in requested if tidy(each).casefold() not in _folded([last or ""])]
    allow_text = getattr(model, "takes_labels", False)
    choice = choose_columns(
        table, requested, allow_text=allow_text, reserved=reserved, allow_empty=bool(expected)
    )
    frame = choice.frame.join(choice.reserved[[tidy(last)] if last else []])
    unasked = "not used by the fit" if expected else "not among the usual columns"
    _announce(name, choice, frame, roles, "not requested" if options.columns else unasked)
    if is_count:
        frame[unused_name("trials", frame.columns)] = float(options.trials or 0)
    if expected and len(expected) != frame.shape[1]:
        raise DataError(
            f"The fit takes {len(expected)} column(s): {', '.join(expected)}. Name as many with --columns."
        )
    frame = frame.set_axis(expected or frame.columns, axis=1)
    places = units = np.arange(len(frame))
    if not isinstance(model, Model):
        return Rows(table, choice, frame, _arguments_of(model, frame), places, units)
    if options.sequence is not None:
        units = _sequences(choice.reserved[tidy(options.sequence)], table.first_row)
        frame, units = frame.iloc[np.argsort(units, kind="stable")], np.sort(units)
        return Rows(table, choice, frame, ([each for _, each in frame.groupby(units)],), places, units)
    with engine((frame.index + table.first_row).tolist()):
        data = model.from_table(frame)
        if len(data) != len(model.inputs):
            flags = ["--columns", *filter(None, map(OPTIONS_OF_INPUTS.get, model.inputs))]
            raise DataError(
                f"{type(model).__name__} takes {' and '.join(model.inputs)}, but the columns are: "
                f"{_some(list(frame))}. Choose them with {' and '.join(flags)}."
            )
        items = model.units(*data)
    if items is not None:
        places = units = items
    return Rows(table, choice, frame, data, places, 0 * units if "sequences" in model.inputs else units)


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:MOST_NAMED])
    return f"{shown} and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else shown


def _announce(name: str, choice: Choice, frame: pd.DataFrame, roles: dict[str, str], unasked: str) -> None:
    source = f"the bundled data set {name}" if is_bundled(name) else name
    jobs = "".join(f" {role.capitalize()}: {column}." for role, column in roles.items() if role != "last")
    say(f"Read {len(frame):,} rows of {source}. Columns used: {_some(list(frame))}.{jobs}")
    reasons: dict[str, list[str]] = {}
    for column, reason in choice.left_out.items():
        if column.casefold() not in _folded(list(roles.values())):
            reasons.setdefault(unasked if reason == "not requested" else reason, []).append(column)
    if reasons:
        say(f"Left out: {'; '.join(f'{_some(names)} ({reason})' for reason, names in reasons.items())}.")
    for note in choice.notes:
        say(note)


def _per_group(values: pd.Series, groups: np.ndarray, rows: Rows, what: str) -> pd.Series:
    """One value for each item or sequence, from rows that agree where they have one."""
    first = values.groupby(groups).transform("first")
    if (differs := values.notna() & (values != first)).any():
        raise DataError(
            f"Column {values.name!r}, row {rows.table.first_row + differs.idxmax()}: the {what} differs from "
            f"that of an earlier row of the same item or sequence. Each has one {what}."
        )
    return values.groupby(groups).first()


def weights_of(rows: Rows, column: str) -> np.ndarray:
    """The column of frequencies, or an error that names the row as a spreadsheet does."""
    values = rows.reserved(column)
    weights = pd.to_numeric(values, errors="coerce")
    if (wrong := ~(weights >= 0)).any():
        at = wrong.idxmax()
        raise DataError(
            f"Column {values.name!r}, row {rows.table.first_row + at}: the weight is "
            f"{'missing' if pd.isna(values[at]) else values[at]}. Weights are frequencies: 0 or more."
        )
    return _per_group(weights, rows.units, rows, "weight").to_numpy(float)


def class_names(model: Any) -> list[Any]:
    """The names that a bound model itself has for its components, as a rating model has."""
    axes = model.axes().get("weights", {}) if isinstance(model, Model) else {}
    return list(next(iter(axes.values()), None) or ())


def labels_of(rows: Rows, column: str, model: Any) -> tuple[np.ndarray, list[Any]]:
    """Known components, with -1 for unknown; and the components' names, if the labels are names."""
    values = _per_group(rows.reserved(column), rows.places, rows, "label")
    with engine(rows.numbers):
        names = class_names(model.bind(*rows.data)) if isinstance(model, DawidSkene) else []
    if -1 not in names:
        values = values.mask(values.isin([-1, "-1"]))
    found = sorted(values.dropna().unique().tolist())
    if not names and pd.api.types.is_numeric_dtype(values):
        return values.fillna(-1).to_numpy(float), []
    names = names or found
    if unknown := [each for each in found if each not in names]:
        raise DataError(f"Column {column!r} holds {unknown[0]!r}, which is none of the ratings. Correct it.")
    say(f"Components by label: {_some([f'{j} is {each}' for j, each in enumerate(names)])}.")
    return values.map({each: j for j, each in enumerate(names)}).fillna(-1).to_numpy(float), names
