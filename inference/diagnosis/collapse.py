"""When there is no answer to give, find out why from the data, and say what to do."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...errors import DataError, ModelError
from ..families.factor import Factor
from ..parts import ALL_BUT_IMPOSSIBLE
from ..problem import Problem
from ..search.guesses import Standardiser
from ..tensors import fingerprints
from .naming import Rows, named

PRIOR = "method='map-em', whose prior keeps every variance positive"


def _table(factor: Factor) -> Tensor:
    return factor.value.nanmean(0).transpose(0, 1).flatten(1)


def _names(factor: Factor, columns: Sequence[str]) -> list[str]:
    width = factor.value.shape[1] * factor.value.shape[3]
    if len(columns) == width:
        return [f"'{name}'" for name in columns]
    return [f"'{factor.name}'"] if width == 1 else [f"{i} of '{factor.name}'" for i in range(width)]


def _counts(problem: Problem) -> tuple[int, int, str]:
    """The numbers of components and of distinct rows, and how many rows there are in words."""
    part = max(problem.data, key=lambda part: part.rows)
    tables = [_table(f) for f in part.factors if f.is_observed and f.value.shape[2] == part.rows]
    distinct = len(fingerprints(column for table in tables for column in table.T).unique())
    if problem.is_streamed:
        return part.states, distinct, f"{problem.n_observations:.0f} rows (judged by a sample of them)"
    rows = part.rows if part.numbers is None else round(problem.n_observations)
    return part.states, distinct, f"{rows} rows ({distinct} distinct)"


def _in_the_columns(problem: Problem, factor: Factor, columns: Sequence[str]) -> str | None:
    x, names = _table(factor), _names(factor, columns)
    k, distinct, rows = _counts(problem)
    d = factor.value.shape[3]
    z = Standardiser(x)(x)
    constant = [name for name, column in zip(names, z.T, strict=True) if not column.any()]
    if constant and distinct > 1:
        listed = " and ".join(constant)
        return f"Column {listed} is constant, so its variance is 0. Drop the column, or use {PRIOR}."
    if distinct < k * (d + 1):
        listed = ", ".join(names if len(names) <= 3 else [*names[:3], "…"])
        return (
            f"{k} component(s) over {len(names)} column(s) need at least {k * (d + 1)} distinct rows, but "
            f"the data have {rows} in {listed}. "
            f"Use fewer components or columns, or {PRIOR}."
        )
    complete = x[~x.isnan().any(1)]
    if d == len(names) > 1 and len(complete) > d:
        z = Standardiser(complete)(complete)
        values, axes = torch.linalg.eigh(z.T @ z / len(z))
        tied = axes[:, values < 1e-11].norm(dim=1) > 1e-4
        if tied.any():
            listed = " and ".join(name for name, is_tied in zip(names, tied, strict=True) if is_tied)
            return (
                f"Columns {listed} are collinear, so every covariance is singular. Drop one, or use {PRIOR}."
            )
    return None


def _where(problem: Problem, factor: Factor, vector: Tensor) -> str:
    """The rows of the component that is flattest in some direction."""
    x = factor.features().transpose(0, 1).flatten(1)
    marginals = problem.answers_at(vector).marginals
    responsibilities = next((r[0] for r in marginals.values() if r.shape[2] == len(x)), None)
    if responsibilities is None or not responsibilities.isfinite().all():
        return ""
    held = [own.nonzero()[:, 0] for own in responsibilities > 0.5 if own.any()]
    if not held:
        return ""
    z = Standardiser(x)(x)

    def least_spread(rows: Tensor) -> float:
        return float(torch.linalg.svdvals(z[rows] - z[rows].mean(0))[-1]) / len(rows) ** 0.5

    rows = min(held, key=least_spread)
    first = ", ".join(f"{value:g}" for value in _table(factor)[rows[0], :4])
    listed = named(problem, rows, len(x))
    return f" onto {listed} ({'the first' if len(rows) > 1 else 'it'} holds {first})"


def _with_unbounded_prior(problem: Problem) -> str | None:
    """The first site whose prior gives it a negative count."""
    conjugate = problem.structure.conjugate
    if conjugate is None:
        return None
    counted = [site for site in problem.space.sites.values() if site.link.kind != "covariance"]
    return next((site.name for site in counted if (site.view(conjugate.tally) < 0).any()), None)


def collapse_error(problem: Problem, vector: Tensor, columns: Sequence[str], from_init: bool) -> ValueError:
    """`vector` is the last point at which the best start still had a likelihood."""
    if (name := _with_unbounded_prior(problem)) is not None:
        return ModelError(
            f"The prior of '{name}' is unbounded at the edge of its support, so the posterior has no "
            "mode. Raise its concentration to 1 or more, or use method='vb'."
        )
    continuous = [factor for part in problem.data for factor in part.factors if factor.is_continuous]
    for factor in continuous:
        if cause := _in_the_columns(problem, factor, columns):
            return DataError(cause)
    k, _, rows = _counts(problem)
    if not continuous:
        return ModelError(
            "The likelihood is not finite at any start. Check the model's arguments, or give init."
        )
    if k == 1:
        return DataError(
            f"The model fits the {rows} exactly, so its variance is 0. Drop a column that the others "
            f"determine, or use {PRIOR}."
        )
    where = _where(problem, continuous[0], vector)
    start = "The fit from init collapses" if from_init else "Every start collapses"
    return DataError(
        f"{start}: a component shrinks{where}, where the likelihood has no maximum. There are {k} "
        f"component(s) for {rows}. Use fewer components, correct any stray "
        f"value, or use {PRIOR}."
    )


def duplicate_error(problem: Problem) -> DataError:
    """For a search whose best fit has two identical components."""
    k, _, rows = _counts(problem)
    return DataError(
        f"Every start collapses or ends with identical components: the {rows} do "
        f"not support {k} components. Use fewer components, or method='map-em'."
    )


def _impossible_rows(vector: Tensor, problem: Problem) -> Rows:
    logs = problem.answers_at(vector).log_marginal[0]
    return named(problem, (logs < ALL_BUT_IMPOSSIBLE).nonzero()[:, 0], len(logs))


def check_possible(problem: Problem, vector: Tensor, objective: float) -> None:
    """Refuse a fit under which some row cannot happen, and name that row."""
    if objective > ALL_BUT_IMPOSSIBLE:
        return
    numbers, stand_for_more = zip(*problem.each(partial(_impossible_rows, vector)), strict=True)
    rows = Rows(torch.cat(numbers), any(stand_for_more))
    raise DataError(
        f"The model gives probability 0 to {rows if len(rows.numbers) else 'its own parameters'}. "
        "Check the zeros in init and fixed, and any labels."
    )
