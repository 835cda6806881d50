"""From DATA and its options to a model's arguments."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .. import datasets
from ..errors import DataError
from ..files import Choice, Table, choose_columns, read_table
from ..files.choice import find_columns
from ..files.table import folded, tidy, unused_name
from ..models import DawidSkene, RegressionMixture
from .messages import engine, say, some
from .options import Codes, ColumnOptions, FileOptions, listed, missing_codes
from .roles import (
    announce_arguments,
    arguments_of,
    check_roles,
    default_columns,
    fitted_columns,
    has_formula,
    named_ids,
    side_columns,
    typed_columns,
)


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
    left_out: dict[str, str]
    """Column name to reason."""

    def reserved(self, name: str) -> pd.Series:
        return self.choice.reserved.loc[self.frame.index, tidy(name)]

    @cached_property
    def numbers(self) -> pd.Index:
        """For each place, the number that a spreadsheet shows beside its first row."""
        firsts = np.unique(self.places, return_index=True)[1]
        return self.frame.index[firsts] + self.table.first_row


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


def _codes_by_column(table: Table, codes: Codes, exempt: Sequence[str]) -> dict[str, list[Any]]:
    """Each column's missing codes. Those for all columns spare the `exempt`: item 99 is an item."""
    found = {name: [] if name.casefold() in folded(exempt) else codes.get(None, []) for name in table.cells}
    for given, own in codes.items():
        for name in find_columns(table, [] if given is None else [given]):
            found[name] = [*found[name], *own]
    return found


def _choose(
    model: Any, table: Table, requested: list[str], roles: dict[str, str], names: dict[str, str], codes: Codes
) -> Choice:
    """Read each column as its role asks. `names` maps an earlier fit's columns to the table's."""
    measured, labels = typed_columns(model, list(table.cells), names)
    ids = [*filter(None, [roles.get("sequence")]), *(names.get(x, x) for x in named_ids(model))]
    if isinstance(model, DawidSkene):
        with engine():
            requested = requested if names else list(model.roles(requested))
        ids = requested[:2]
    if names:  # new rows need not have every column of the old
        codes = {names.get(name or "", name): own for name, own in codes.items()}
        codes = {x: own for x, own in codes.items() if x is None or folded([x]) <= folded(list(table.cells))}
    return choose_columns(
        table,
        requested,
        allow_text=getattr(model, "takes_labels", False),
        reserved=list(dict.fromkeys([*roles.values(), *side_columns(model)])),
        allow_empty=bool(names),
        mixed=isinstance(model, RegressionMixture) or has_formula(model),
        measured=[*measured, *(roles[role] for role in ("weights", "last") if role in roles)],
        labels=[*ids, *labels, *([roles["labels"]] if "labels" in roles else [])],
        missing=_codes_by_column(table, codes, [*ids, roles.get("weights", "")]),
        steps="sequences" in model.inputs,
        sequence=roles.get("sequence"),
    )


def _formula_columns(model: Any, table: Table, given: list[str], roles: dict[str, str]) -> list[str]:
    """Those that the model names. For a `.` in its formula, also those given, or else all that suit."""
    named = list(model.named_columns)
    if not any(formula.has_dot for formula in model.formulas.values()):
        if given:
            raise DataError("--formula says which columns are used. Leave --columns out.")
        return named
    reserved = list(dict.fromkeys([*named, *roles.values()]))
    others = given or choose_columns(table, None, allow_text=True, mixed=True, reserved=reserved).used
    return list(dict.fromkeys([*named, *others]))


def _sequences(column: pd.Series, table: Table) -> np.ndarray:
    codes = pd.Series(pd.factorize(column)[0], index=column.index).where(column.notna())
    is_missing_step = table.text.loc[column.index].isna().all(axis=1) & (codes.ffill() == codes.bfill())
    if (is_unknown := codes.isna() & ~is_missing_step).any():
        row = table.first_row + is_unknown.idxmax()
        raise DataError(f"Column {column.name!r}, row {row}: the sequence is missing. Fill it in.")
    return codes.ffill().to_numpy(int)


def take_rows(
    model: Any,
    name: str,
    file: FileOptions,
    options: ColumnOptions,
    others: dict[str, str | None] | None = None,
    expected: Sequence[str] = (),
    saved_codes: Mapping[Any, Any] | None = None,
) -> Rows:
    """Read DATA for a model, and say what was used.

    `others` maps further roles, such as weights, to their columns. `expected` are the columns of an earlier
    fit: they are looked for by name, unless `--columns` says which stand for them.
    """
    check_roles(model, options)
    table, expected = open_table(name, file), list(expected or fitted_columns(model))
    side = side_columns(model)
    expected = [name for name in expected if name not in side]
    if has_formula(model):  # which holds its own trials
        options = dataclasses.replace(options, trials=None)
    is_count = options.trials is not None and options.trials.isdecimal()
    last = options.response or (None if is_count else options.trials)
    named = {"last": last, "sequence": options.sequence, **(others or {})}
    roles = {role: column for role, column in named.items() if column is not None}
    requested = listed(options.columns)
    if has_formula(model) and not expected:
        requested = _formula_columns(model, table, requested, roles)
    elif not requested:
        requested = expected[: -1 if last or is_count else None]
        requested = requested or default_columns(model, name if is_bundled(name) else None, table, roles)
        requested = [each for each in requested if each.casefold() not in folded(roles.values())]
    requested = [each for each in requested if tidy(each).casefold() not in folded([last or ""])]
    requested = [each for each in requested if tidy(each).casefold() not in folded(side)]
    names = dict(zip(expected, [*requested, *filter(None, [last])], strict=False))
    choice = _choose(model, table, requested, roles, names, missing_codes(options.missing, saved_codes))
    frame = choice.frame.join(choice.reserved[[tidy(last)] if last else []])
    offered = list(frame)
    if is_count:
        frame[unused_name("trials", frame.columns)] = float(options.trials or 0)
    if expected and len(expected) != frame.shape[1]:
        raise DataError(
            f"The fit takes {len(expected)} column(s): {', '.join(expected)}. Name as many with --columns."
        )
    frame = frame.set_axis(expected or frame.columns, axis=1)
    frame = frame.assign(**{name: choice.reserved[tidy(name)] for name in side})
    offered += side
    if isinstance(model, DawidSkene) or getattr(model, "group", None):
        frame = frame.dropna(how="all")
    places = units = np.arange(len(frame))
    if options.sequence is not None:
        units = _sequences(choice.reserved[tidy(options.sequence)], table)
        frame, units = frame.iloc[np.argsort(units, kind="stable")], np.sort(units)
    unasked = "not used by the fit" if expected else "not among the usual columns"
    left_out = {
        x: why for x, why in choice.left_out.items() if x.casefold() not in folded([last or "", *side])
    }
    spare: list[str] = []
    try:
        with engine(frame.index + table.first_row):
            data = arguments_of(model, frame.reset_index(drop=True), options, bool(expected))
            items = model.units(*data) if hasattr(model, "units") else None
            if items is not None and has_formula(model):  # later, a row's number is taken for a group's
                model.bind(*data).encode(*data)
        taken = {name for part in data for name in pd.DataFrame(part)}
        spare = [] if expected else [each for each in offered if each not in taken]
        left_out |= dict.fromkeys(spare, "no role in this model")
    finally:  # what was left out may explain a refusal
        used = [each for each in offered if each not in spare]
        _announce(
            name,
            table,
            len(frame),
            used,
            roles,
            left_out,
            None if options.columns or has_formula(model) else unasked,
        )
    announce_arguments(model, data)
    for note in choice.notes:
        say(note)
    if options.sequence is not None:
        data = ([each for _, each in data[0].groupby(units)],)
    elif items is not None:
        places = units = items
    elif "sequences" in model.inputs:
        units = 0 * units
    return Rows(table, choice, frame.drop(columns=spare), data, places, units, left_out)


def _announce(
    name: str,
    table: Table,
    n_rows: int,
    used: list[str],
    roles: dict[str, str],
    left_out: dict[str, str],
    unasked: str | None,
) -> None:
    source = f"the bundled data set {name}" if is_bundled(name) else name
    source += f", as {table.encoding} (--encoding names another)" if table.encoding else ""
    jobs = "".join(f" {role.capitalize()}: {column}." for role, column in roles.items() if role != "last")
    say(f"Read {n_rows:,} rows of {source}. Columns used: {some(used)}.{jobs}")
    reasons: dict[str, list[str]] = {}
    for column, reason in left_out.items():
        if column.casefold() not in folded(roles.values()):
            reasons.setdefault(unasked if unasked and reason == "not requested" else reason, []).append(
                column
            )
    if reasons:
        say(f"Left out: {'; '.join(f'{some(names)} ({reason})' for reason, names in reasons.items())}.")
