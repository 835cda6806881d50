"""The options that several commands share, in groups."""

import csv
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

METHODS = "em, map-em, hard-em, vem, vb, exact, mle, map, svi or nuts"
OPTIONS_OF_INPUTS = {"sequences": "--sequence", "trials": "--trials", "y": "--response"}
Codes = dict[str | None, list[Any]]
"""Missing codes by column. Those under None are for every column."""


def option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name from 'emzoo models', or file.py:function.")
]
DataName = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A CSV, TSV, Excel or Parquet file, or a name from 'emzoo datasets'."
    ),
]
Method = Annotated[
    str | None, option("Fitting", f"{METHODS}. Default: the model's own, mostly em.", "--method", metavar="M")
]
Fixed = Annotated[
    str | None,
    option("Fitting", "Values to hold, by site; null leaves a cell free.", "--fixed", metavar="JSON"),
]
Integrate = Annotated[
    str | None,
    option("Fitting", 'The continuous sites that are latents, or "" for none.', "--integrate", metavar="a,b"),
]
AsJson = Annotated[bool, option("Output", "Print JSON in place of the tables.", "--json")]
Report = Annotated[
    str | None, option("Output", "Write a self-contained page.", "--report", metavar="OUT.html")
]
Save = Annotated[
    str | None, option("Output", "Save the fit (for select, the best) for predict.", "--save", metavar="FIT")
]


@dataclass(frozen=True)
class ModelOptions:
    """Each gives the model's setting of the same name, so a new setting needs only a field here."""

    k: Annotated[
        str | None,
        option(
            "Model", "The number of components. Default: 2; for select, a range: 1..6.", "-k", metavar="K"
        ),
    ] = None
    covariance: Annotated[
        str | None,
        option(
            "Model",
            "full (the default), tied, diag, tied-diag, spherical, tied-spherical, or an mclust name (VEV). "
            "select takes a list, or all.",
            metavar="TYPE",
        ),
    ] = None
    emission: Annotated[
        str | None,
        option(
            "Model",
            "For hmm: gaussian (the default), poisson or categorical; or by column, as a=gaussian,b=poisson.",
            metavar="TYPE",
        ),
    ] = None
    formula: Annotated[
        str | None,
        option("Model", "The response and its terms, in R's style. Put it in quotes.", metavar="'y ~ x'"),
    ] = None
    family: Annotated[
        str | None,
        option(
            "Model",
            "The response's: normal (the default), poisson, binomial or negative-binomial.",
            metavar="NAME",
        ),
    ] = None
    group: Annotated[
        str | None, option("Model", "Which group, such as a subject, each row belongs to.", metavar="COLUMN")
    ] = None
    covariates: Annotated[
        str | None,
        option("Model", "What moves the class, the structural zeros or the transitions.", metavar="'~ x'"),
    ] = None
    time: Annotated[
        str | None, option("Model", "For hmm: what puts the steps in order.", metavar="COLUMN")
    ] = None
    lags: Annotated[
        str | None, option("Model", "For hmm: the earlier steps that a step depends on.", metavar="N")
    ] = None
    random: Annotated[
        str | None, option("Model", "The terms that vary by group. Default: '~ 1'.", metavar="'~ x'")
    ] = None
    factors: Annotated[
        str | None, option("Model", "For factor-mixture: the factors of each component.", metavar="N")
    ] = None
    noise: Annotated[
        str | None,
        option(
            "Model",
            "For factor-analysis: diag or spherical. For gaussian: true, for a uniform component.",
            metavar="TYPE",
        ),
    ] = None
    kind: Annotated[
        str | None, option("Model", "For item-response: 2pl (the default), 1pl or graded.", metavar="TYPE")
    ] = None
    initial_mean: Annotated[float | None, option("Model", "For local-level: of the first level.")] = None
    initial_variance: Annotated[float | None, option("Model", "For local-level and state-space.")] = None
    tosses: Annotated[int | None, option("Model", "For three-coin: the tosses per trial. Default: 1.")] = None
    types: Annotated[
        str | None,
        option(
            "Model", "For latent-class: the columns that are no categories.", metavar="a=normal,b=poisson"
        ),
    ] = None
    settings: Annotated[
        list[str] | None,
        option("Model", "Any other setting, such as a prior's. Repeatable.", "--set", metavar="NAME=VALUE"),
    ] = None


SETTINGS = [x.name for x in dataclasses.fields(ModelOptions) if x.name not in ("k", "types", "settings")]
OPTIONS_OF_FIELDS = {"k": "-k", "max_components": "-k", "columns": "--types"} | {
    name: "--" + name.replace("_", "-") for name in (*SETTINGS, "trials")
}


@dataclass(frozen=True)
class ColumnOptions:
    columns: Annotated[
        str | None,
        option(
            "Columns", "The columns to use, in order. Default: all that hold measurements.", metavar="a,b"
        ),
    ] = None
    response: Annotated[
        str | None,
        option(
            "Columns",
            "For regression: the response. Default: found by name, else the last measurement.",
            metavar="COLUMN",
        ),
    ] = None
    trials: Annotated[
        str | None,
        option(
            "Columns",
            "A column or a number. Default: 1 with a formula; for binomial, found by name or second.",
            metavar="COLUMN|N",
        ),
    ] = None
    sequence: Annotated[
        str | None, option("Columns", "For hmm: which sequence each row belongs to.", metavar="COLUMN")
    ] = None
    missing: Annotated[
        list[str] | None,
        option(
            "Columns",
            'Codes for a missing cell: -99,refused in all columns, weight=9999 in one, or "" for none.',
            metavar="CODES",
        ),
    ] = None


@dataclass(frozen=True)
class FileOptions:
    encoding: Annotated[str | None, option("Reading a file", "Such as cp1252 or gbk.", metavar="NAME")] = None
    skip_rows: Annotated[int, option("Reading a file", "The rows above the table.", metavar="N")] = 0
    separator: Annotated[str | None, option("Reading a file", "A character, tab or space.", metavar="C")] = (
        None
    )
    decimal: Annotated[str | None, option("Reading a file", "A point or a comma.", metavar="C")] = None
    header: Annotated[
        bool | None, option("Reading a file", "Whether the first row holds names.", "--header/--no-header")
    ] = None
    header_rows: Annotated[
        int | None, option("Reading a file", "The rows of a header that has several.", metavar="N")
    ] = None
    sheet: Annotated[str | None, option("Reading a file", "A name, or a number from 1.", metavar="NAME")] = (
        None
    )


@dataclass(frozen=True)
class FitOptions:
    weights: Annotated[str | None, option("Columns", "How much each row counts.", metavar="COLUMN")] = None
    weight_type: Annotated[
        str | None,
        option(
            "Columns", "frequency or sampling. Default: frequency if the weights are whole.", metavar="TYPE"
        ),
    ] = None
    labels: Annotated[
        str | None, option("Columns", "Known components, empty where unknown.", metavar="COLUMN")
    ] = None
    seed: Annotated[int, option("Fitting", "The same seed gives the same fit. Default: 0.")] = 0
    starts: Annotated[int | None, option("Fitting", "How many starts to search from.")] = None
    max_iter: Annotated[int | None, option("Fitting", "The most steps; for nuts, the draws per chain.")] = (
        None
    )
    tol: Annotated[float | None, option("Fitting", "The distance to the optimum at which to stop.")] = None
    accelerate: Annotated[
        bool, option("Fitting", "Without it, EM takes textbook steps.", "--accelerate/--no-accelerate")
    ] = True
    init: Annotated[str | None, option("Fitting", "Starting values, by site.", metavar="JSON")] = None
    fixed: Fixed = None
    integrate: Integrate = None
    device: Annotated[str | None, option("Fitting", "cpu (the default) or cuda.", metavar="NAME")] = None
    guide: Annotated[
        str | None, option("Fitting", "For svi: full-rank, low-rank or mean-field.", metavar="NAME")
    ] = None
    batch_size: Annotated[int | None, option("Fitting", "For svi: the rows in each minibatch.")] = None
    chains: Annotated[int | None, option("Fitting", "For nuts: the number of chains.")] = None
    standard_errors: Annotated[
        bool, option("Output", "Compute them even on large data, where that takes long.", "--standard-errors")
    ] = False


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass argument as its fields, and hand the command the dataclass."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in own if dataclasses.is_dataclass(each.annotation)
    }
    flat = []
    for each in own:
        fields = inspect.signature(each.annotation).parameters.values() if each.name in groups else [each]
        flat += [field.replace(kind=inspect.Parameter.KEYWORD_ONLY) for field in fields]

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in flat}
    return gathered


def listed(text: str | None) -> list[str]:
    """The items of `a,b`. One that holds a comma goes in double quotes.

    >>> listed('a, "weight, kg"')
    ['a', 'weight, kg']
    """
    return [
        item.strip()
        for row in csv.reader((text or "").splitlines(), skipinitialspace=True)
        for item in row
        if item.strip()
    ]


def missing_codes(given: list[str] | None, saved: Mapping[Any, Any] | None = None) -> Codes:
    """The codes of each --missing, added to the `saved` ones. A column's name holds until the next name.

    >>> missing_codes(["-99,refused,weight=9999,0.5", "age=0"])
    {None: [-99, 'refused'], 'weight': [9999, 0.5], 'age': [0]}
    """
    codes = {name: list(own) for name, own in (saved or {}).items()}
    for text in given or ():
        column = None
        for item in listed(text):
            if named := re.fullmatch(r"(.*[^<>=\s])\s*=\s*(.*)", item):
                column, item = named.groups()
            if item:
                is_number = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", item, re.ASCII)
                codes.setdefault(column, []).append(json.loads(item) if is_number else item)
    return codes
