"""Data sets drawn from a fit, with the covariates and groups of a template, as the model takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import ModelError
from ..inference.core.tensors import own_autograd
from ..inference.reading.simulating import simulate
from ..inference.reading.tracing import run
from ..inputs import arguments_of
from ..models import Model
from ..models.support.tables import frame
from .fitted import Fitted


def _cycled(x: Any, n: int | None) -> Any:
    """The first n rows, taken round again if there are too few."""
    if n is None or not np.ndim(x):
        return x
    rows = np.arange(n) % len(x)
    return x.iloc[rows].reset_index(drop=True) if isinstance(x, pd.DataFrame | pd.Series) else x[rows]


def _observed_inputs(truth: Fitted, model: Model) -> list[bool]:
    """Of several inputs, the observed one has its site's name."""
    drawn = simulate(truth.binding.program, truth.task_for(()).args, truth.values, 0)
    return [name in drawn for name in model.inputs]


def has_covariates(truth: Fitted) -> bool:
    """Whether the draws depend on more of the data than their length."""
    if isinstance(model := truth.model, Model):
        return bool(model.named_columns) or len(model.inputs) > 1
    return any(x.row_shape is not None and not x.is_observed for x in truth.arguments)


def _in_table(truth: Fitted, model: Any, table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """A table with named columns, in which the observed ones are drawn anew."""
    responses = model.response_columns
    if responses and [model.design().formula.response] != responses:
        raise ModelError("A response that is computed in the formula cannot be drawn. Give it a column.")
    drawn = frame(truth.sample(len(table), *[table] * bool(model.formulas), seed=seed))
    columns = zip(responses or model.observed_columns(table), drawn.items(), strict=True)
    return table.assign(**{name: x.to_numpy() for name, (_, x) in columns})


def _of_zoo(truth: Fitted, model: Any, n: int | None, random: np.random.Generator) -> Sequence[Any]:
    def seed() -> int:
        return int(random.integers(2**62))

    if n is not None and not has_covariates(truth):
        return [truth.sample(n, seed=seed())]
    data = model.check_inputs(tuple(truth.binding.cleaned(truth.data or ())))
    if len(data) > 1:
        data = [_cycled(x if isinstance(x, pd.DataFrame | pd.Series) else np.asarray(x), n) for x in data]
        place = _observed_inputs(truth, model).index(True)
        data[place] = truth.sample(len(data[place]), *data[:place], *data[place + 1 :], seed=seed())
        return data
    if not model.named_columns:
        ids = model.unit_ids(*data)
        lengths = [np.shape(x)[0] for x in model.sequences(data[0])] if ids is None else [len(ids)]
        pieces = [truth.sample(length, seed=seed()) for length in lengths]
        return [pieces if len(pieces) > 1 else pieces[0]]
    table = model.table(data[0])
    sequence, time = (getattr(model, setting, None) for setting in ("sequence", "time"))
    table = _cycled(table.sort_values([*filter(None, [sequence, time])], kind="stable"), n)
    pieces = [piece for _, piece in table.groupby(sequence, observed=True)] if sequence else [table]
    if time:  # a row that is taken again comes later
        pieces = [piece.assign(**{time: np.arange(len(piece))}) for piece in pieces]
    return [pd.concat([_in_table(truth, model, piece, seed()) for piece in pieces], ignore_index=True)]


def _of_function(truth: Fitted, n: int | None, random: np.random.Generator) -> Sequence[Any]:
    """Each observed cell is given a number, which shows where in the sites that cell goes."""
    program, kinds = truth.binding.program, truth.arguments
    pairs = zip(truth.task_for(()).args, kinds, strict=True)
    args = [x if kind.row_shape is None else _cycled(x, n) for x, kind in pairs]
    drawn = simulate(program, args, truth.values, int(random.integers(2**62)))
    places = [i for i, kind in enumerate(kinds) if kind.is_observed]
    sizes = [args[i].numel() for i in places]

    def filled(cells: Tensor) -> list[Any]:
        new = {
            i: x.view(args[i].shape).to(args[i].dtype)
            for i, x in zip(places, cells.split(sizes), strict=True)
        }
        return [new.get(i, x) for i, x in enumerate(args)]

    cells = torch.cat([torch.zeros(0), *(args[i].flatten() for i in places)]).double()
    sites = run(program, filled(torch.arange(len(cells))), truth.values, None).statements
    for name, x in drawn.items():
        numbers = sites[name].value
        is_plain = (
            numbers.shape == x.shape and ((numbers % 1 == 0) & (numbers >= 0) & (numbers < len(cells))).all()
        )
        if not is_plain:
            raise ModelError(
                f"The site '{name}' does not observe the cells of an argument as they are, or its "
                "distribution depends on them, so its draws cannot be made into data. Pass what it observes "
                "as an argument of its own.",
                site=name,
            )
        cells[numbers.long()] = x.double()
    return filled(cells)


@own_autograd()
def replicate(truth: Fitted, n: int | None, random: np.random.Generator) -> tuple[Any, ...]:
    """New data at the fit's parameters: laid out as its own are, or with `n` rows."""
    if isinstance(truth.model, Model):
        return arguments_of(_of_zoo(truth, truth.model, n, random))
    args, keywords = _of_function(truth, n, random), truth.binding.keywords
    by_place = len(args) - len(keywords)
    return arguments_of(args[:by_place], dict(zip(keywords, args[by_place:], strict=True)))
