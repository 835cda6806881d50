"""When there is no answer to give, find out why from the data, and say what to do."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...errors import DataError, Message, ModelError
from ..core import ALL_BUT_IMPOSSIBLE, Factor, Point
from ..core.tensors import fingerprints, padded, unbroadcast
from ..data.embedding import Standardiser
from ..problem import Problem
from ..reading.sites import find_sites
from ..reading.traced import Traced
from ..search.degeneracy import ABSURD
from .naming import Rows, named

PRIOR = Message("{option:method='map-em'}, whose prior keeps every variance positive")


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


def _rows_needed(problem: Problem, factor: Factor) -> int:
    """One for each mean and d more for each free covariance of side d, as far as the factor shows them."""
    size, d = problem.space.size, factor.value.shape[3]
    if (covariance := factor.closed_form("covariance")) and (mean := factor.closed_form("mean")):
        owners = covariance.cells[:, 0, 0, 0].unique()
        owners = owners[padded(problem.space.free)[owners]]
        means = mean.cells[:, 0].where(padded(problem.space.free)[mean.cells[:, 0]], size)
        return len(owners) and len(owners) * d + int((means.unique(dim=0) < size).any(1).sum())
    matrices = [site for site in problem.space.sites.values() if site.side == d > 1]
    return sum(x.shape[:-2].numel() * (d + 1) for x in matrices if not problem.space.is_fixed(x.name))


def check_enough_rows(found: Traced) -> None:
    """Refuse too few rows for the covariance matrices. With many columns, even reading would take long."""
    observed = [term for term in found.terms.values() if term.role == "observed"]
    if (
        len(observed) != 1
        or not found.runner.layout.outlines[:-1]
        or not hasattr(observed[0].base, "scale_tril")
    ):
        return
    (states, positions, rows), root = observed[0].counts, unbroadcast(observed[0].base.scale_tril, 2)
    d, first = root.shape[-1], root.flatten(0, -3)[0] if root.dim() > 2 else root
    for name, site in find_sites(found.trace).items():
        count, own = site.shape[:-2].numel(), found.values[name]
        if site.side == d and name not in found.fixed and positions * rows <= count * d:
            own = own.reshape(-1, d, d)[0]
            if any(own.allclose(x) for x in (first, first @ first.T, torch.cholesky_inverse(first))):
                raise DataError.of(
                    "{states} component(s) over {d} column(s) need at least {needed} distinct rows, but the "
                    "data have {rows} rows. Use a diagonal covariance, fewer components or columns, or "
                    "{prior}.",
                    states=states,
                    d=d,
                    needed=count * d + states,
                    rows=positions * rows,
                    prior=PRIOR,
                )


def _in_the_columns(problem: Problem, factor: Factor, columns: Sequence[str]) -> str | None:
    x, names = _table(factor), _names(factor, columns)
    k, distinct, rows = _counts(problem)
    d = factor.value.shape[3]
    z = Standardiser(x)(x)
    constant = [name for name, column in zip(names, z.T, strict=True) if not column.any()]
    if constant and distinct > 1:
        listed = " and ".join(constant)
        return Message(
            "Column {listed} is constant, so its variance is 0. Drop the column, or use {prior}.",
            listed=listed,
            prior=PRIOR,
        )
    needed = _rows_needed(problem, factor)
    if distinct < needed:
        listed = ", ".join(names if len(names) <= 3 else [*names[:3], "…"])
        return Message(
            "{k} component(s) over {d} column(s) need at least {needed} distinct rows, but the data "
            "have {rows} in {listed}. Use fewer components or columns, or {prior}.",
            k=k,
            d=len(names),
            needed=needed,
            rows=rows,
            listed=listed,
            prior=PRIOR,
        )
    complete = x[~x.isnan().any(1)]
    if needed and d == len(names) > 1 and len(complete) > d:
        z = Standardiser(complete)(complete)
        values, axes = torch.linalg.eigh(z.T @ z / len(z))
        tied = axes[:, values < 1e-11].norm(dim=1) > 1e-4
        if tied.any():
            listed = " and ".join(name for name, is_tied in zip(names, tied, strict=True) if is_tied)
            return Message(
                "Columns {listed} are collinear, so every covariance is singular. Drop one, or use {prior}.",
                listed=listed,
                prior=PRIOR,
            )
    return None


def _where(problem: Problem, factor: Factor, vector: Tensor) -> str:
    """The rows of the component that is flattest in some direction."""
    x = factor.embedding().transpose(0, 1).flatten(1)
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
    listed = named(problem, rows, len(x)).words
    return Message(
        " onto {listed} ({which} holds {first})",
        listed=listed,
        which="the first" if len(rows) > 1 else "it",
        first=first,
    )


def _with_unbounded_prior(problem: Problem) -> str | None:
    """The first site whose prior gives it a negative count."""
    poles = problem.structure.poles
    return next((n for n, x in problem.space.sites.items() if poles.any() and x.view(poles).any()), None)


def _outside_the_data(problem: Problem, vector: Tensor) -> ModelError | None:
    """The causes that lie in the program: a density that is NaN, or an objective with no upper bound."""
    structure = problem.structure
    for (name, _), x in (problem.computed_at(Point(structure.typical[None])).computed or {}).items():
        if x.isnan().any() and not problem.expect_at(vector).objective.isfinite():
            return ModelError.of(
                "The density of '{site}' is NaN or infinite at every start. Check its formula for a "
                "logarithm, root or ratio that leaves its range, and constrain the parameters; or give "
                "{option:init}.",
                site=name,
            )
    if runaways := [
        n for n in structure.gradient if problem.space.sites[n].view(vector).abs().max() > ABSURD
    ]:
        return ModelError(
            f"The objective grows without bound as '{runaways[0]}' does, so it has no maximum. Check that "
            "each density, pyro.factor included, is normalised; or bound the parameter."
        )
    return None


def collapse_error(problem: Problem, vector: Tensor, columns: Sequence[str], from_init: bool) -> ValueError:
    """`vector` is the last point at which the best start still had a likelihood."""
    if (name := _with_unbounded_prior(problem)) is not None:
        return ModelError.of(
            "The prior of '{site}' is unbounded at the edge of its support, so the posterior has no "
            "mode. Raise its concentration to 1 or more, or use {option:method='vb'}.",
            site=name,
        )
    if error := _outside_the_data(problem, vector):
        return error
    continuous = [factor for part in problem.data for factor in part.factors if factor.is_continuous]
    for factor in continuous:
        if cause := _in_the_columns(problem, factor, columns):
            return DataError(cause)
    k, _, rows = _counts(problem)
    if not continuous:
        return ModelError.of(
            "The likelihood is not finite at any start. Check the model's arguments, or give {option:init}."
        )
    if k == 1:
        return DataError.of(
            "The model fits the {rows} exactly, so its variance is 0. Drop a column that the others "
            "determine, or use {prior}.",
            rows=rows,
            prior=PRIOR,
        )
    where = _where(problem, continuous[0], vector)
    start = "The fit from init collapses" if from_init else "Every start collapses"
    return DataError.of(
        "{start}: a component shrinks{where}, where the likelihood has no maximum. There are {k} "
        "component(s) for {rows}. Use fewer components, correct any stray value, or use {prior}.",
        start=start,
        where=where,
        k=k,
        rows=rows,
        prior=PRIOR,
    )


def duplicate_error(problem: Problem) -> DataError:
    """For a search whose best fit has two identical components."""
    k, _, rows = _counts(problem)
    return DataError.of(
        "Every start collapses or ends with identical components: the {rows} do not support {k} "
        "components. Use fewer components, or {option:method='map-em'}.",
        rows=rows,
        k=k,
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
    suspects = [] if problem.space.free.all() else ["the values in fixed"]
    suspects += ["the labels"] if problem.labels else []
    raise DataError.of(
        "The model gives probability 0 to {what}. Check {suspects}, and that some component can "
        "produce each value. If a formula underflows, give {option:init}.",
        what=rows.words if len(rows.numbers) else "its own parameters",
        suspects=", ".join([*suspects, "any zeros in init"]),
    )
