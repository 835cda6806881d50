"""Which of a table's columns a model is offered, how each is read, and which argument each becomes."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from .. import datasets
from ..errors import DataError, ModelError
from ..files import Table
from ..files.table import folded, unused_name
from ..models import BinomialMixture, DawidSkene, HiddenMarkov, LatentClass, Model, RegressionMixture
from ..models.binomial_mixture import ROLES as BINOMIAL_ROLES
from ..models.support.named_columns import IDS, NamedColumns
from ..models.support.predictors import RESPONSES
from ..models.support.roles import named_roles
from .messages import say, some
from .options import OPTIONS_OF_INPUTS, ColumnOptions


def has_formula(model: Any) -> bool:
    """Whether a formula says which columns the model takes."""
    return isinstance(model, NamedColumns) and "formula" in model.formulas


def named_ids(model: Any) -> list[str]:
    """The columns that the model's settings name as ids, such as its groups'."""
    named = model.named_columns if isinstance(model, Model) else {}
    return [name for name, setting in named.items() if setting in IDS]


def side_columns(model: Any) -> list[str]:
    """Covariates and times that a model names beside the columns that it observes."""
    return list(model.named_columns) if isinstance(model, Model) and not has_formula(model) else []


def check_roles(model: Any, options: ColumnOptions) -> None:
    """Refuse an option that names a role which the model does not have."""
    allowed = [OPTIONS_OF_INPUTS.get(each) for each in model.inputs] if isinstance(model, Model) else []
    if has_formula(model):
        allowed = ["--trials"] if getattr(model, "trials", None) else []
    for flag in OPTIONS_OF_INPUTS.values():
        if getattr(options, flag.removeprefix("--")) is not None and flag not in allowed:
            raise ModelError(f"{flag} does not apply to this model. 'emzoo models' lists each one's options.")


def fitted_columns(model: Any) -> list[str]:
    """The columns that a bound model expects; none if it was fitted to arrays."""
    names, response = getattr(model, "names", None) or (), getattr(model, "response", None)
    return [*names, response] if names and response else list(names)


def default_columns(model: Any, bundled: str | None, table: Table, roles: dict[str, str]) -> list[str]:
    """Where the model or the data set says which columns are meant. Otherwise their content decides."""
    free = [each for each in table.cells if each.casefold() not in folded(roles.values())]
    if "weights" in roles and len(free) == 1:  # a frequency table, whose values may well be running numbers
        return free
    if isinstance(model, DawidSkene):  # its items are identifiers, which would be left out
        return free
    if isinstance(model, HiddenMarkov) and model.kinds:
        return list(model.kinds)
    # A lone x stands for the whole table, even one with a column x.
    if not isinstance(model, Model) and {"x"} != folded(model.inputs) <= folded(free):
        return list(model.inputs)
    return list(datasets.describe(bundled).columns) if bundled else []


def typed_columns(model: Any, columns: Sequence[str], names: dict[str, str]) -> tuple[list[str], list[str]]:
    """Those of the `columns` that the model takes as measurements, and those that it takes as labels.

    `names` maps an earlier fit's columns to those that stand for them.
    """
    if has_formula(model):
        labels = [names.get(name, name) for name in model.label_columns]
        counted = model.response_columns if model.family != "binomial" else []
        return [names.get(name, name) for name in counted], labels
    if isinstance(model, RegressionMixture) and names:
        levels = zip(model.names or (), model.levels or (), strict=False)
        labels = [names.get(name, name) for name, own in levels if own]
        return [name for name in names.values() if name not in labels], labels
    # A column with a role's name is used, even if its values run on as 0, 1, 2 do.
    if isinstance(model, RegressionMixture):
        return [name for name in columns if name.casefold() in RESPONSES], []
    if isinstance(model, BinomialMixture):
        return list(named_roles(columns, BINOMIAL_ROLES).values()), []
    kinds = dict(model.columns or ()) if isinstance(model, LatentClass) else {}
    kinds = model.kinds if isinstance(model, HiddenMarkov) else kinds
    kinds = {names.get(name, name): kind for name, kind in kinds.items()}
    labels = [name for name, kind in kinds.items() if kind == "categorical"]
    return [name for name in kinds if name not in labels], [*labels, *getattr(model, "label_columns", ())]


def arguments_of(
    model: Any, frame: pd.DataFrame, options: ColumnOptions, is_settled: bool
) -> tuple[Any, ...]:
    """The model's arguments. A column named by an option comes last; the model finds the other roles.

    `is_settled` says that the frame has an earlier fit's columns, in order.
    """
    if not isinstance(model, Model):
        return _arguments_of_function(model, frame)
    if has_formula(model):
        return (frame,)
    rest, last = frame.iloc[:, :-1], frame.iloc[:, -1]
    if isinstance(model, RegressionMixture) and rest.shape[1]:
        return (rest, last) if options.response or is_settled else _regression(model, frame, options)
    if isinstance(model, BinomialMixture) and options.trials is not None and rest.shape[1]:
        others = list(rest)
        successes = model.roles([*others, unused_name("trials", others)])[0] if others[1:] else others[0]
        return frame[successes], last
    data = model.from_table(frame)
    if len(data) != len(model.inputs):
        flags = ["--columns", *filter(None, map(OPTIONS_OF_INPUTS.get, model.inputs))]
        raise DataError(
            f"{type(model).__name__} takes {' and '.join(model.inputs)}, but the columns used are: "
            f"{some(list(frame))}. Choose them with {' and '.join(flags)}."
        )
    return data


def _regression(model: RegressionMixture, frame: pd.DataFrame, options: ColumnOptions) -> tuple[Any, ...]:
    """The model takes the last column unless a name says otherwise, so words, such as a region, go before."""
    has_digits = (
        name for name in frame.columns[::-1] if any(re.match(r"\W*\d", str(x)) for x in frame[name])
    )
    last = next(has_digits, frame.columns[-1])
    x, y = model.from_table(frame[[*frame.columns.drop(last), last]])
    if options.columns and y.name != frame.columns[-1]:
        raise DataError(
            f"The response could be {y.name!r} or {frame.columns[-1]!r}. Say which, with --response."
        )
    if not pd.api.types.is_numeric_dtype(y):
        raise DataError(f"Column {y.name!r} holds categories. Name a measurement with --response.")
    return x, y


def _arguments_of_function(function: Any, frame: pd.DataFrame) -> tuple[Any, ...]:
    """Each argument after the first takes one column, from the end. A capital name always gets a table."""
    first = frame.shape[1] - len(function.inputs) + 1
    if first < 1:
        raise DataError(
            f"{function.__name__} takes {', '.join(function.inputs)}, but the data have {frame.shape[1]} "
            "column(s). Name one for each with --columns, or give the others values with --set."
        )
    # An argument that has a column's name, as y has in a table of y, a and b, gets that column.
    named = {name.casefold(): name for name in frame}
    later = [named.get(name.casefold()) for name in function.inputs[1:]]
    unnamed = [name for name in frame if name not in later]
    later = [name or unnamed.pop() for name in later[::-1]][::-1]
    parts = [frame[unnamed], *(frame[[name]] for name in later)]
    return tuple(
        part.iloc[:, 0] if part.shape[1] == 1 and not name.isupper() else part
        for name, part in zip(function.inputs, parts, strict=True)
    )


def announce_arguments(model: Any, data: tuple[Any, ...]) -> None:
    """Say which column plays which role, where there are several."""
    if isinstance(model, DawidSkene):
        pairs = list(zip(("item", "rater", "rating"), ([name] for name in data[0]), strict=True))
    else:
        pairs = [
            (name, list(pd.DataFrame(x))) for name, x in zip(model.inputs, data, strict=True) if data[1:]
        ]
    if pairs:
        say(f"Arguments: {'; '.join(f'{name} is {some(columns)}' for name, columns in pairs)}.")
