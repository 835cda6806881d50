"""The closed forms. Means are solved for first; every other estimate is then a ratio of two tallied sums."""

import dataclasses

import torch
from torch import Tensor

from ..families.counts import Tallied
from ..families.factor import Factor
from ..families.gaussian import Gaussian, Moments
from ..problem import Expected, Problem
from ..tensors import ratio
from .locations import Locations


def movable_cells(problem: Problem) -> Tensor:
    """The free cells that have a closed form."""
    if "movable" not in problem.cache:
        space, structure = problem.space, problem.structure
        closed = [space.sites[name] for name in structure.active if name not in structure.gradient]
        problem.cache["movable"] = space.free & space.mask(closed)
    return problem.cache["movable"]


def planned_locations(problem: Problem) -> Locations:
    """From the factors that the problem holds, before any E-step."""
    factors = {factor.name: factor for part in problem.parts for factor in part.factors}
    return _locations(problem, _with_means(factors))


def _with_means(factors: dict[str, Factor]) -> dict[str, Gaussian]:
    return {key: f for key, f in factors.items() if isinstance(f, Gaussian) and f.mean is not None}


def _locations(problem: Problem, factors: dict[str, Gaussian]) -> Locations:
    if tuple(factors) not in problem.cache:
        problem.cache[tuple(factors)] = Locations(list(factors.values()), movable_cells(problem))
    return problem.cache[tuple(factors)]


def locations_of(problem: Problem, expected: Expected) -> tuple[Locations, list[Moments]]:
    """From the factors that an E-step met, with their moments."""
    factors = _with_means({key: entry.factor for key, entry in expected.entries.items()})
    return _locations(problem, factors), [expected.entries[key].statistics for key in factors]


def tally(problem: Problem, vector: Tensor, expected: Expected) -> tuple[Tensor, Tensor]:
    """Each cell's two sums (see `families.priors`), with the scatter taken about the means in `vector`."""
    size, conjugate = problem.space.size, problem.structure.conjugate
    counts = vector.new_zeros(len(vector), 2 * size + 1)
    scatter, weight = vector.new_zeros(2, len(vector), size + 1)
    for factor, statistics, *_ in expected.entries.values():
        if isinstance(factor, Tallied):
            factor.lookup.deposit(statistics, counts)
        elif isinstance(factor, Gaussian) and factor.covariance is not None:
            cells, multiplier, _ = factor.covariance
            squares = ratio(statistics.squares(factor.coefficients(vector)), multiplier)
            scatter.index_add_(1, cells.flatten(), squares.flatten(1))
            count = statistics.count[..., None, None].expand_as(squares)
            weight.index_add_(1, cells.flatten(), count.flatten(1))
    if conjugate is not None:
        counts = counts + conjugate.tally
    symmetric = (scatter[:, :-1] + scatter[:, problem.space.matrix_cells.mirror]) / 2
    return counts[:, :size] + symmetric, counts[:, size:-1] + weight[:, :-1]


def shares(problem: Problem, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's estimate from its two sums, and the total behind that estimate."""
    space = problem.space
    total = torch.where(space.is_a["probability"], first + second, second)
    total = space.simplex_totals(first).where(space.is_a["simplex"], total)
    return (first * space.simplex_mass) / total, total


def with_ridge(problem: Problem, per_column: Tensor) -> Problem:
    """Each variance gets the mean of the ridges of the columns that it describes."""
    total, count = torch.zeros(2, problem.space.size + 1, dtype=per_column.dtype)
    for factor in problem.structure.factors:
        if isinstance(factor, Gaussian) and factor.is_observed and factor.covariance is not None:
            cells = factor.covariance.cells.diagonal(0, -2, -1).flatten(1)
            total.index_add_(0, cells.flatten(), per_column.expand(cells.shape).flatten())
            count += cells.flatten().bincount(minlength=len(count))
    return dataclasses.replace(problem, ridge=ratio(total, count)[:-1])


def _is_supported(problem: Problem, expected: Expected, total: Tensor) -> Tensor:
    """False with no rows, or in a column that a component's rows all lack: stray traces would collapse it."""
    gapped = [
        (factor.covariance.cells[..., 0, 0], counts)
        for factor, _, counts, _ in expected.entries.values()
        if isinstance(factor, Gaussian) and factor.covariance is not None and factor.has_gaps
    ]
    if not gapped:
        return total > 0
    rows = total.new_zeros(len(total), problem.space.size + 1)
    for cells, counts in gapped:
        rows.index_add_(1, cells.flatten(), counts.repeat_interleave(cells.shape[1], 1))
    return (total > 0) & (total >= (1e-3 * rows[:, :-1]).clamp(max=0.05 * problem.unit_weight))


def closed_form(problem: Problem, vector: Tensor, expected: Expected) -> Tensor:
    """The M-step for every cell that has a closed form. The others stay as in `vector`."""
    locations, moments = locations_of(problem, expected)
    vector = locations.update(vector, moments)
    first, second = tally(problem, vector, expected)
    estimate, total = shares(problem, first, second)
    estimate = estimate if problem.ridge is None else estimate + problem.ridge
    estimate = estimate.where(_is_supported(problem, expected, total) | total.isnan(), vector)
    if problem.has_priors:
        # A prior can make a count negative. The density is then unbounded, and has no mode to find.
        unbounded = (second < 0) | ((first < 0) & ~problem.space.is_a["covariance"])
        estimate = estimate.masked_fill(unbounded, torch.nan)
    return estimate.where(movable_cells(problem), vector)
