"""Fewer rows with the same likelihood, for a program with continuous latents to be read and fitted on.

Repeated rows count once. Where the rows are normal with one covariance, any rows with the same mean and
scatter will do, so that factor analysis passes over its data only once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import Partition, Values, count_rows, slice_rows
from ..core.tensors import FLOAT, distinct, fingerprints, has_nan, map_tensors, same
from ..labelling import make_problem
from ..passes.compact import GLANCED_ROWS, MOST_DISTINCT
from ..reading.conditional.integrated import Integrated
from ..reading.laid_out import Traced
from ..reading.probes import FAILURES

FEWEST_ROWS, FEWEST_NORMAL_ROWS = 100, 2000
CHUNK_CELLS = 2**19

Condensed = tuple[Partition, Tensor]
"""The rows, and the number of a row of the data for each."""


def _by_row(rows: Partition) -> list[Tensor]:
    count = count_rows(rows.args)
    return [x.reshape(count, -1) for x in rows.args if isinstance(x, Tensor) and x.shape[:1] == (count,)]


def distinct_rows(rows: Partition) -> Condensed | None:
    labels = (
        []
        if rows.labels is None
        else [rows.labels]
        if isinstance(rows.labels, Tensor)
        else rows.labels.values()
    )
    count, columns = count_rows(rows.args), [x for table in _by_row(rows) for x in table.T] + [*labels]
    glanced = fingerprints(x[:: max(1, count // GLANCED_ROWS)] for x in columns)
    if len(glanced.unique()) > 0.95 * len(glanced):
        return None
    first, codes = distinct(fingerprints(columns))
    if len(first) > MOST_DISTINCT * count or not all(same(x, x[first][codes]) for x in columns):
        return None
    weights = codes.bincount(rows.weights).to(FLOAT)
    return Partition(
        slice_rows(rows.args, first, count), weights, map_tensors(lambda x: x[first], rows.labels)
    ), first


def _with_same_moments(tables: list[Tensor], rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Two rows for each column that these rows have, either side of their mean; and their weights."""
    origin = torch.cat([x[rows[0]] for x in tables])
    seen, total = ~origin.isnan(), weights[rows].sum()
    first = second = torch.zeros((), dtype=FLOAT)
    is_run = len(rows) == int(rows[-1] - rows[0]) + 1
    for chunk in rows.split(CHUNK_CELLS // len(origin)):
        index = slice(int(chunk[0]), int(chunk[-1]) + 1) if is_run else chunk
        x = (
            tables[0][index] if len(tables) == 1 else torch.cat([table[index] for table in tables], 1)
        ) - origin
        x, own = x if seen.all() else x[:, seen], weights[index] / total
        first, second = first + own @ x, second + (x.T * own) @ x
    covariance = second - torch.outer(first, first)
    scale = covariance.diagonal().clamp(min=1e-300).sqrt()
    values, axes = torch.linalg.eigh(covariance / torch.outer(scale, scale))
    steps = (axes * (len(scale) * values.clamp(min=0)).sqrt()).T * scale
    found = origin.repeat(2 * len(scale), 1)
    found[:, seen] += first + torch.cat([steps, -steps])
    return found, (total / len(found)).expand(len(found))


def _moments(rows: Partition) -> Condensed | None:
    """For each missingness pattern that has many rows."""
    tables, count = _by_row(rows), count_rows(rows.args)
    width = sum(x.shape[1] for x in tables)
    if rows.labels is not None or count < 8 * width or not all(x.is_floating_point() for x in tables):
        return None
    weights, patterns = (
        torch.ones(count, dtype=FLOAT) if rows.weights is None else rows.weights,
        torch.zeros(count, dtype=torch.long),
    )
    if any(map(has_nan, tables)):
        patterns = distinct(fingerprints(column.isnan() for x in tables for column in x.T))[1]
    sizes = patterns.bincount()
    is_many = (sizes >= 4 * width) & (patterns.bincount(weights) > 0)
    if sizes.where(~is_many, 2 * width).sum() > MOST_DISTINCT * count:
        return None
    kept = (~is_many[patterns]).nonzero()[:, 0]
    pieces = [(torch.cat([x[kept] for x in tables], 1), weights[kept], kept)]
    for own in ((patterns == pattern).nonzero()[:, 0] for pattern in is_many.nonzero()[:, 0]):
        if not all(x[own[0]].isnan().all() for x in tables):
            x, shares = _with_same_moments(tables, own, weights)
            pieces.append((x, shares, own[: len(x)]))
    table, weights, numbers = (torch.cat(x) for x in zip(*pieces, strict=True))
    columns = iter(table.split([x.shape[1] for x in tables], 1))
    args = [
        next(columns).reshape(-1, *x.shape[1:]) if isinstance(x, Tensor) and x.shape[:1] == (count,) else x
        for x in rows.args
    ]
    return Partition(args, weights), numbers


def _objective(
    traced_at: Callable[[Sequence[Any], Values], Traced], rows: Partition, values: Values
) -> Tensor:
    """The likelihood and the priors at these values; NaN unless the rows are the units."""
    found = traced_at(rows.args, values)
    structure = found.read()
    if [part.latents.units for part in structure.parts if part.role == "data"] != [count_rows(rows.args)]:
        return torch.tensor(torch.nan)
    priors = found.runner.layout.terms(found.trace, found.runner.priors).values()
    problem = make_problem(structure, rows.weights)
    problem.refine(structure.typical)
    return problem.expect_at(structure.typical).log_likelihood[0] + sum(term.logs().sum() for term in priors)


def condensed(
    head: Traced, whole: Partition, traced_at: Callable[[Sequence[Any], Values], Traced], exact_rows: bool
) -> Condensed | None:
    """`head` is the program on some or all of the rows. There it must give the same objective either way."""
    count, some = count_rows(whole.args), count_rows(head.runner.args)
    shapes = {
        x.shape
        for x in (
            whole.weights,
            *(whole.labels.values() if isinstance(whole.labels, dict) else [whole.labels]),
        )
        if x is not None
    }
    if (
        not isinstance(head, Integrated)
        or count < FEWEST_ROWS
        or head.incidence.units != some
        or not shapes <= {(count,)}
    ):
        return None
    is_normal = head.is_linear and not head.runs.choices and not exact_rows and count >= FEWEST_NORMAL_ROWS
    for condense in [_moments, distinct_rows] if is_normal else [distinct_rows]:
        if not (found := condense(whole)):
            continue
        # A third of the rows twice over, so that there are repeats, and their mean differs from that of the
        # rest.
        picks = torch.arange(some)
        trial = Partition(slice_rows(head.runner.args, torch.cat([picks, picks[: some // 3]]), some))
        try:
            pair = [_objective(traced_at, x[0], head.generic) for x in ((trial,), condense(trial)) if x]
        except (*FAILURES, IndexError):
            return None
        if len(pair) == 2 and pair[0].isclose(pair[1], rtol=1e-9, atol=1e-3 * (not head.is_linear)):
            return found
    return None
