"""Known parameters as a fit, so that data can be drawn from them and other fits judged by them."""

import inspect
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError, InputError, ModelError
from ..inference.core.tensors import own_autograd
from ..inference.reading.sites import find_sites, given_values
from ..inference.search.runs import History
from ..inference.task import Result
from ..inputs import arguments_of, name_of, prepare
from ..inputs.deterministic import with_deterministics
from ..models import Model
from ..models.support.tables import column_names, frame
from .fitted import Fitted

STAND_IN_ROWS = 200
MANY_LEVELS = 25
"""So many distinct values pass for counts and for measurements alike."""


@own_autograd()
def _at(model: Any, values: Mapping[str, Any], data: tuple[Any, ...], integrate: Any) -> Fitted:
    binding, task = prepare(model, data, may_stream=False, integrate=integrate, init=values)
    sites = find_sites(task.traced(priors=False).trace)
    given = given_values(sites, with_deterministics(binding, task.args, values).sites_only(values), "truth")
    for name in (name for name in sites if name not in given):
        raise ModelError(f"truth has no value for '{name}'. Give all of: {', '.join(sites)}.", site=name)
    result = Result(given, math.nan, 0, math.nan, History([], [], True), [])
    return Fitted.of(binding, task, data, "em", result, time.perf_counter())


def _observations(values: Mapping[str, Any], rows: int) -> Iterator[Any]:
    """Tables of whole numbers, in each layout that the shapes of the parameters suggest."""
    shapes, random = {name: np.shape(x) for name, x in values.items()}, np.random.default_rng(0)

    def column(levels: int) -> np.ndarray:
        return random.permutation(rows) % levels * 1.0

    named: dict[str, np.ndarray] = {}
    for site, shape in shapes.items():  # a column's own sites are called <column>_<kind>
        (name, _, kind), last = str(site).rpartition("_"), (1, *shape)[-1]
        sizes = {"probs": last, "thresholds": last + 1, "means": MANY_LEVELS, "rates": MANY_LEVELS}
        named |= {name: column(sizes[kind])} if name and kind in sizes else {}
    if named:
        yield pd.DataFrame(named)
    lengths = sorted({length for shape in shapes.values() for length in shape} - {0, 1})
    for levels in dict.fromkeys([MANY_LEVELS, 2, *lengths]):
        yield column(levels)
        yield from (np.stack([column(levels) for _ in range(width)], 1) for width in [*lengths, 1])


def _completions(model: Any, values: Mapping[str, Any], data: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The data as they are, and then with stand-ins for the observations that they may lack."""
    if data:
        yield data
    rows = len(frame(data[0])) if data and np.ndim(data[0]) in (1, 2) else STAND_IN_ROWS
    for x in _observations(values, rows):
        if data and isinstance(model, Model) and model.named_columns:
            table, own = frame(data[0]).reset_index(drop=True), frame(x)
            responses = getattr(model, "response_columns", ())
            names = responses or column_names(own) or [f"y{j}" for j in range(own.shape[1])]
            if len(names) == own.shape[1] and not set(names) & set(table):
                yield (table.join(own.set_axis(names, axis=1)),)
        elif len(data) < _inputs(model):
            yield (*data, *[x] * (_inputs(model) - len(data)))


def _inputs(model: Any) -> int:
    """How many arguments the model needs."""
    if isinstance(model, Model):
        return len(model.inputs)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    return max(1, sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters))


def known(
    model: Any, values: Mapping[str, Any], data: tuple[Any, ...], keywords: Mapping[str, Any], integrate: Any
) -> Fitted:
    """The model at these values, laid out as `data` are. Those need hold only what is not observed."""
    errors: list[InputError] = []
    for completed in _completions(model, values, data):
        try:
            return _at(model, values, arguments_of(completed, keywords), integrate)
        except (DataError, ModelError) as error:
            errors.append(error)
    # A site that is misspelt or left out is so in every layout; a wrong shape may be the stand-in's fault.
    about_truth = [error for error in errors if error.site is not None]
    if about_truth:
        raise min(about_truth, key=lambda error: "shape" in str(error))
    if data:
        raise errors[0]
    raise needs_data(model)


def needs_data(model: Any) -> DataError:
    """The error for a number of rows, where rows alone do not say what to draw."""
    return DataError(
        f"{name_of(model)} cannot be simulated from a number of rows alone. As n, pass the covariates or "
        "groups to simulate on, or data that are laid out as they should be."
    )
