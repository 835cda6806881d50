"""New rows from a fitted model."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import DataError, ModelError
from ..inference.core.tensors import same
from ..inference.reading.probes import FAILURES, mild_probes
from ..inference.reading.simulating import simulate
from ..inference.reading.sites import find_sites, pin
from ..inference.reading.tracing import run
from ..inference.task import Task
from ..inputs.arguments import as_argument
from ..inputs.binding import UNSAVED
from ..models import Model
from ..models.support.formats import is_table
from ..models.support.tables import by_name
from .records import FitRecord


class Argument(NamedTuple):
    """One argument of a user's function, as far as drawing new rows needs to know it."""

    is_observed: bool
    row_shape: Sequence[int] | None  # None unless it has a value for each row
    dtype: str


def describe_arguments(task: Task) -> list[Argument]:
    """An argument is observed if it reaches the sites' values, and what they draw does not depend on it."""
    found = task.traced(priors=False)
    program, args = found.runner.program, list(found.runner.args)
    generic = mild_probes(found.runner, pin(find_sites(found.trace), {}), found.values)[0].values

    def outcome(args: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """The observed values and a draw of each, as far as the program gets."""
        values: list[Tensor] = []
        try:
            values = [site.value for site in run(program, args, generic, None).having("observed")]
            return values, list(simulate(program, args, generic, 0).values())
        except FAILURES:
            return values, []

    values, drawn = outcome(args)

    def roles(i: int) -> tuple[bool, bool]:
        """Whether moving the argument's rows changes the observations, and whether it changes the draws."""
        moved, redrawn = outcome([*args[:i], args[i].roll(1, 0), *args[i + 1 :]])
        is_viewed = args[i].untyped_storage().data_ptr() in {x.untyped_storage().data_ptr() for x in values}
        return is_viewed or not all(map(same, values, moved)), not all(map(same, drawn, redrawn))

    tables = {i: roles(i) for i, x in enumerate(args) if isinstance(x, Tensor) and x.dim()}
    rows = {len(args[i]) for i, (is_seen, _) in tables.items() if is_seen}
    return [
        Argument(
            tables.get(i) == (True, False),
            tuple(x.shape[1:]) if i in tables and len(x) in rows else None,
            str(x.dtype).removeprefix("torch.") if isinstance(x, Tensor) else "",
        )
        for i, x in enumerate(args)
    ]


def blank_arguments(
    fit: FitRecord, arguments: list[Argument], n: int, covariates: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Any]:
    known, titles = fit.task.args if fit.task else None, fit.binding.titles
    if unknown := keywords.keys() - set(titles):
        raise ModelError(f"The model was fitted without an argument '{min(unknown)}'. Leave it out.")
    given = {titles.index(name): x for name, x in keywords.items()}
    args = list(known or [fit.binding.settings.get(i, UNSAVED) for i in range(len(arguments))])
    inputs = [i for i, argument in enumerate(arguments) if not argument.is_observed and i not in given]
    by_row = [i for i, x in enumerate(arguments) if x.row_shape is not None and i not in fit.binding.settings]
    places = (
        inputs if len(covariates) == len(inputs) else [i for i in inputs if i in by_row or args[i] is UNSAVED]
    )
    if len(covariates) != len(places):
        raise DataError(
            f"The draws depend on {len(places)} covariate(s), the model's argument(s) "
            f"{[i + 1 for i in places]}, but got {len(covariates)}. Pass each after n, with {n} rows."
        )
    for i, x in (given | dict(zip(places, covariates, strict=True))).items():
        x = by_name(x, fit.binding.names[i]) if is_table(x) else x
        args[i] = as_argument(x) if is_table(x) or arguments[i].dtype else x
        if i in by_row and len(args[i]) != n:
            raise DataError(f"A covariate has {len(args[i])} rows, but n is {n}. Give one row for each draw.")
    for i, (is_observed, shape, dtype) in enumerate(arguments):
        if is_observed and shape is not None:
            # Real rows where there are any, since a prior may be computed from them.
            rows = known[i] if known else torch.zeros(1, *shape, dtype=getattr(torch, dtype))
            args[i] = rows[torch.arange(n) % len(rows)].nan_to_num()
    return args


def _as_observed(drawn: dict[str, Tensor], observed: list[Tensor]) -> Any:
    """One array if the sites are the rows or the columns of one argument, and otherwise a dict by site."""
    arrays = {name: x.numpy() for name, x in drawn.items()}
    first, *rest = arrays.values()
    if len(observed) == 1 and rest and all(x.shape == first.shape for x in rest):
        for axis in reversed(range(min(2, first.ndim + 1))):
            if (table := np.stack([first, *rest], axis)).shape == observed[0].shape:
                return table
    return arrays if rest else first


def sample(
    fit: FitRecord,
    arguments: list[Argument],
    n: int,
    covariates: Sequence[Any],
    keywords: Mapping[str, Any],
    seed: int,
) -> Any:
    """A zoo model's rows come in the form that it takes. A function's come as an array, or a dict by site."""
    if not isinstance(n, numbers.Integral) or n < 1:
        raise DataError(f"n is {n!r}, but it must be a whole number of at least 1.")
    model = fit.model
    if isinstance(model, Model) and (
        keywords or (len(model.inputs) == 1 and covariates and not model.named_columns)
    ):
        raise DataError(f"{type(model).__name__} has no covariates. Call sample({n}) with nothing more.")
    args = (
        model.blank(n, *covariates)
        if isinstance(model, Model)
        else blank_arguments(fit, arguments, n, covariates, keywords)
    )
    try:
        drawn = simulate(fit.binding.program, args, fit.values, seed)
    except FAILURES as error:
        raise ModelError(
            f"The program cannot draw {n} rows ({type(error).__name__}: {error}). Each observed distribution "
            "needs a sample method, and the parameters must not depend on the number of rows."
        ) from error
    if isinstance(model, Model):
        return model.decode(drawn, *args)
    if not drawn:
        raise ModelError("The program has only pyro.factor statements, which cannot be drawn from. Use obs=.")
    return _as_observed(drawn, [x for x, kind in zip(args, arguments, strict=True) if kind.is_observed])
