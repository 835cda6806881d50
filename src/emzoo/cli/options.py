"""The options that several commands share, in groups."""

import csv
import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

METHODS = "em, map-em, hard-em, vb, exact, mle, map, svi or nuts"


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
Method = Annotated[str, option("Fitting", f"{METHODS}. Default: em.", "--method", metavar="M")]
Fixed = Annotated[
    str | None,
    option("Fitting", "Values to hold, by site; null leaves a cell free.", "--fixed", metavar="JSON"),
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
            "full (the default), tied, diag, tied-diag, spherical or tied-spherical. "
            "select takes a list, or all.",
            metavar="TYPE",
        ),
    ] = None
    emission: Annotated[
        str | None,
        option("Model", "For hmm: gaussian (the default), poisson or categorical.", metavar="TYPE"),
    ] = None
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
        option("Columns", "For regression: the response. Default: the last column.", metavar="COLUMN"),
    ] = None
    trials: Annotated[
        str | None,
        option(
            "Columns", "For binomial: a column or a number. Default: the second column.", metavar="COLUMN|N"
        ),
    ] = None
    sequence: Annotated[
        str | None, option("Columns", "For hmm: which sequence each row belongs to.", metavar="COLUMN")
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
    sheet: Annotated[str | None, option("Reading a file", "A name, or a number from 1.", metavar="NAME")] = (
        None
    )


@dataclass(frozen=True)
class FitOptions:
    weights: Annotated[str | None, option("Columns", "How often each row counts.", metavar="COLUMN")] = None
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
    device: Annotated[str | None, option("Fitting", "cpu (the default) or cuda.", metavar="NAME")] = None
    guide: Annotated[str | None, option("Fitting", "For svi: mean-field or full-rank.", metavar="NAME")] = (
        None
    )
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
