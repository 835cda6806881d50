"""Second derivatives by differencing a gradient, and the change of variables that makes them the identity."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core import Coordinates, Expected, Integral, Point
from ..core.tensors import FLOAT, outer
from ..passes.linear import LinearPass
from ..problem import BATCH_CELLS, Problem
from .gradient import value_and_gradient
from .lbfgs import Basis
from .means import Means

MOST_COORDINATES = 1500
MOST_ADAPTATIONS = 6
THINNED_BATCH = 8


def _frame(problem: Problem, coordinates: Coordinates, expected: Expected | None) -> Tensor:
    """The coordinates' own axes as columns, but with the coefficients of each regression decorrelated."""
    frame, plan = torch.eye(coordinates.size, dtype=FLOAT), problem.planned(Means).own
    if plan.is_plain:
        return frame
    bases = plan.basis
    if expected is not None:
        plan, moments = problem.planned(Means).met_by(expected)
        bases = plan.basis_within(moments)
    for cells, size, basis in zip(plan.cells, plan.sizes, bases, strict=True):
        own, basis = coordinates.places[cells[:size]], basis[:size, :size]
        if (own >= 0).all() and basis.any(0).all():
            frame[own[:, None], own] = basis
    return frame


def _thinned(expected: Expected) -> Expected | None:
    """The complete information is only ever a yardstick, so a few nodes of an integral will do."""
    entries = {
        name: x._replace(statistics=few)
        for name, x in expected.entries.items()
        if isinstance(x.factor, Integral) and x.statistics.by_row is not None
        if (few := x.factor.thinned(x.statistics))
    }
    return replace(expected, entries=expected.entries | entries) if entries else None


def _known_steps(problem: Problem) -> dict[tuple[str, ...], Tensor]:
    """For each set of sites, the steps that served last time."""
    return {}


def gradient_limit(problem: Problem) -> int:
    """How many gradients of the objective fit in a batch. A linear pass holds only the responsibilities."""
    passes = [x for x in problem.passes if x.part.role == "data"]
    if problem.is_streamed or not all(
        isinstance(x, LinearPass) and x.part.splits and not x.has_links for x in passes
    ):
        return problem.batch_limit()
    cells = sum(x.part.states * x.part.rows for x in passes)
    return max(1, min(BATCH_CELLS // max(1, cells), problem.batch_limit(meets_rows=False)))


class Curvature:
    """Minus Hessians at a point, along the axes of `frame`. With `rough`, by one-sided differences."""

    def __init__(
        self, problem: Problem, coordinates: Coordinates, vector: Tensor, rough: bool = False
    ) -> None:
        self.problem, self.coordinates, self.vector, self.rough = problem, coordinates, vector, rough
        self.u = coordinates.locate(vector[None])[0]
        self.frame = _frame(problem, coordinates, None if rough else problem.expect_at(vector))
        self.steps: Tensor | None = None

    def __call__(self, expected: Expected | None) -> Tensor:
        """Of the expected log joint, or without `expected` of the objective itself."""
        matrix = self._adapt(expected) if self.steps is None else self._differences(expected, self.steps)
        return (matrix + matrix.T).nan_to_num(0, 0, 0) / 2

    def kinks(self, expected: Expected, matrix: Tensor) -> Tensor:
        """The axes along which longer steps find another curvature, as at the corner of a Laplace density."""
        assert self.steps is not None
        here, wider = matrix.diagonal(), self._differences(expected, 8 * self.steps).diagonal()
        return ~((wider - here).abs() <= 0.2 * here.abs())

    def _differences(self, expected: Expected | None, steps: Tensor) -> Tensor:
        up, gradients = self.u + (self.frame * steps).T, []
        down = self.u[None] if self.rough else self.u - (self.frame * steps).T
        needs_rows = any(x.needs_rows for x in self.problem.parts)
        size = gradient_limit(self.problem) if expected is None else self.problem.batch_limit(needs_rows)
        if expected and (thinned := _thinned(expected)):
            expected, size = thinned, max(size, THINNED_BATCH)
        for points in torch.cat([up, down]).split(size):
            anchor = None if expected is None else expected.take(torch.zeros(len(points), dtype=torch.long))
            _, gradient = value_and_gradient(self.problem, self.coordinates, anchor, self.vector, points)
            gradients.append(gradient)
        above, below = torch.cat(gradients).tensor_split([len(up)])
        taken = torch.linalg.solve(self.frame, (up - down).T).diagonal()  # as rounding left them
        return (below - above) @ self.frame / taken[:, None]

    def _adapt(self, expected: Expected | None) -> Tensor:
        """Find steps of about a thousandth of a standard error, in units that are not known beforehand."""
        has_units, sizes = self.coordinates.has_units, self.frame.inverse().abs() @ self.u.abs()
        key, known = tuple(self.coordinates.charts), self.problem.planned(_known_steps)
        ideal = known.get(key, torch.where(has_units & (sizes != 0), 1e-5 * sizes, 1e-4))
        decades = 2.5 if self.rough else 1  # how far from the ideal a step may be
        for _ in range(MOST_ADAPTATIONS):
            self.steps = steps = ideal
            matrix = self._differences(expected, steps)
            curvature = matrix.diagonal().abs() / self.problem.unit_weight
            ideal = torch.minimum(1e-3 * curvature.rsqrt(), 1e4 * steps)
            ideal = ideal.where(curvature.isfinite(), steps / 1e4)
            ideal = ideal.maximum(1e-13 * sizes).where(has_units, ideal.clamp(1e-7, 1e-3))
            if ((ideal / steps).log10().abs() < decades).all():
                break
        known[key] = ideal
        return matrix


def _whiten(matrix: Tensor, has_units: Tensor) -> Basis:
    """A basis for an information matrix, even an indefinite one. No logarithm moves by much more than 1."""
    diagonal = matrix.diagonal().abs()
    floor = (~has_units | (diagonal == 0)).to(FLOAT)
    scale = (diagonal + floor).rsqrt()
    values, vectors = torch.linalg.eigh(matrix * outer(scale, scale))
    definite = (vectors * values.abs()) @ vectors.T + torch.diag(floor * scale**2)
    values, vectors = torch.linalg.eigh(definite)
    return Basis(scale[:, None] * (vectors * values.clamp(min=1e-10).rsqrt()) @ vectors.T)


def local_basis(
    problem: Problem,
    coordinates: Coordinates,
    vector: Tensor,
    expected: Expected | None,
    diagonal: bool = False,
) -> Basis:
    """The basis that whitens the curvature at `vector`. With `diagonal`, it only rescales the axes."""
    if not 0 < coordinates.size <= MOST_COORDINATES:
        return Basis(torch.ones(coordinates.size, dtype=FLOAT))
    if problem.is_streamed:  # a sample's curvature guides the steps about as well
        problem = problem.held
        expected = expected and problem.expect(Point(expected.point.value), expected.rule)
    curvature = Curvature(problem, coordinates, vector, rough=True)
    matrix = curvature(expected)
    if diagonal:
        back = curvature.frame.inverse()
        return _whiten(torch.diag((back.T @ matrix @ back).diagonal()), coordinates.has_units)
    return Basis(curvature.frame @ _whiten(matrix, coordinates.has_units).directions)
