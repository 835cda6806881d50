"""New rows from a fitted model."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .errors import DataError
from .inference.reading.tracing import simulate
from .inference.task import Task
from .inputs import as_argument
from .models import Model
from .models.tables import by_name

if TYPE_CHECKING:
    from .fitted import Fit


class Argument(NamedTuple):
    """One argument of a user's function, as far as drawing new rows needs to know it."""

    is_observed: bool
    row_shape: Sequence[int] | None  # None unless it has a value for each row
    dtype: str


def describe_arguments(task: Task) -> list[Argument]:
    """An argument is observed if a site's value is a view of it. Failing that, the last table is taken to be."""
    found = task.survey(priors=False)
    observed = {site.value.untyped_storage().data_ptr() for site in found.trace.having("observed")}
    tables = [x for x in found.runner.args if isinstance(x, Tensor) and x.dim()]
    seen = [x for x in tables if x.untyped_storage().data_ptr() in observed] or tables[-1:]
    return [
        Argument(
            any(x is each for each in seen),
            tuple(x.shape[1:]) if any(x is each for each in tables) and len(x) == len(seen[0]) else None,
            str(getattr(x, "dtype", "")).removeprefix("torch."),
        )
        for x in found.runner.args
    ]


def _blank(fit: "Fit", n: int, covariates: Sequence[Any]) -> list[Any]:
    arguments, known = fit.arguments, fit.task.args if fit.task else None
    inputs = [i for i, argument in enumerate(arguments) if not argument.is_observed]
    by_row = [i for i in inputs if arguments[i].row_shape is not None]
    places = inputs if len(covariates) == len(inputs) or known is None else by_row
    if len(covariates) != len(places):
        raise DataError(f"The model has {len(places)} covariate(s). Pass each after n, with {n} rows.")
    args = list(known or [None] * len(arguments))
    for i, covariate in zip(places, covariates, strict=True):
        args[i] = as_argument(by_name(covariate, fit.binding.names[i]))
        if i in by_row and len(args[i]) != n:
            raise DataError(f"A covariate has {len(args[i])} rows, but n is {n}. Give one row for each draw.")
    for i, (is_observed, shape, dtype) in enumerate(arguments):
        if is_observed and shape is not None:
            args[i] = torch.zeros(n, *shape, dtype=getattr(torch, dtype))
    return args


def sample(fit: "Fit", n: int, covariates: Sequence[Any], seed: int) -> Any:
    """A zoo model's rows come in the form that it takes. A function's come as an array, or a dict by site."""
    if not isinstance(n, numbers.Integral) or n < 1:
        raise DataError(f"n is {n!r}, but it must be a whole number of at least 1.")
    model = fit.model
    args = model.blank(n, *covariates) if isinstance(model, Model) else _blank(fit, n, covariates)
    drawn = simulate(fit.binding.program, args, fit.values, seed)
    if isinstance(model, Model):
        return model.decode(drawn, *args)
    arrays = {name: x.numpy() for name, x in drawn.items()}
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))
