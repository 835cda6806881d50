"""Mean-field variational Bayes by coordinate ascent. It is EM with two changes.

E-step   uses the expected log density under q(θ), in place of the log density at a point
M-step   keeps the whole conjugate posterior, in place of its mode
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...errors import ModelError
from ..families.gaussian import Moments
from ..problem import Expected, Problem
from ..reading.structure import Structure
from ..space import Point
from ..tensors import ratio
from ..updates.closed import locations_of, shares, tally
from ..updates.locations import Locations, invert
from .posterior import Posteriors

NORMALISER_STEPS = 30


def not_conjugate(structure: Structure) -> str | None:
    """Why the model has no conjugate posterior, if it has none."""
    with_priors = structure.runner.layout.with_priors
    for name in structure.space.sites:
        if not structure.space.is_fixed(name) and name not in with_priors:
            return f"'{name}' has no prior"
    if structure.gradient:
        name, why = next(iter(structure.gradient.items()))
        return f"'{name}' has no conjugate update: {why}"
    return None


def check_conjugate(structure: Structure, method: str) -> None:
    """Refuse a model that has no conjugate posterior, and say why."""
    if cause := not_conjugate(structure):
        raise ModelError(f"{cause}. Method '{method}' needs conjugate priors throughout; use method='svi'.")


@dataclass
class VariationalBayes:
    """The two steps over one problem. A state is a posterior, as `Posteriors` lays it out."""

    problem: Problem
    hard: bool = False

    @cached_property
    def posteriors(self) -> Posteriors:
        return Posteriors(self.problem)

    def point(self, state: Tensor) -> Point:
        return self.posteriors.point(state)

    def state_at(self, vectors: Tensor) -> Tensor:
        """The posterior that follows from the responsibilities at these parameters."""
        return self.m_step(self.problem.expect(self.problem.space.point(vectors)))

    def e_step(self, state: Tensor) -> Expected:
        """The statistics under the expected log densities."""
        return self.problem.expect(self.point(state))

    def m_step(self, expected: Expected) -> Tensor:
        """The posterior that follows from the priors and these statistics."""
        problem, posteriors, size = self.problem, self.posteriors, self.problem.space.size
        locations, moments = locations_of(problem, expected)
        centre = locations.update(expected.point.value, moments)
        first, second = tally(problem, centre, expected)
        # An uncoupled mean's doubt adds to the scatter. A coupled mean instead uses up one row's worth.
        first = first + self._extra_scatter(locations, moments)
        spent = centre.new_zeros(size + 1).index_add_(0, locations.owner, posteriors.coupled_vectors)
        second = second - spent[problem.space.matrix_starts]
        is_matrix, is_rate = posteriors.is_a["covariance"], posteriors.is_a["rate"]
        first = first.where(is_matrix, first + posteriors.shift)
        estimate, total = shares(problem, first, second.where(is_rate, second + posteriors.shift))
        is_updated = problem.space.free & ~posteriors.is_a["location"]
        centre = estimate.where(is_updated, centre)
        strength = first.where(is_rate, total).where(is_updated, 1)
        return torch.cat([centre, strength, self._roots(locations, moments, centre).flatten(1)], 1)

    def _roots(self, locations: Locations, moments: list[Moments], centre: Tensor) -> Tensor:
        """A square root of each group's covariance, at the covariances in `centre`."""
        if not locations.n_groups:
            return centre.new_zeros(len(centre), 0)
        point = self.problem.space.point(centre)
        precision, _ = locations.system(
            moments, [factor.covariances(point, {}) for factor in locations.factors]
        )
        return locations.basis @ torch.linalg.cholesky_ex(invert(precision)).L

    def _extra_scatter(self, locations: Locations, moments: list[Moments]) -> Tensor | float:
        if self.posteriors.is_coupled.all():
            return 0.0
        spread = invert(locations.system(moments, [each.covariance for each in moments])[0])
        spread = spread * ~self.posteriors.is_coupled[:, None, None]
        scatter = spread.new_zeros(len(spread), locations.size + 1)
        for factor, slope, groups, each in zip(
            locations.factors, locations.slopes, locations.groups, moments, strict=True
        ):
            assert factor.covariance is not None
            squares = ratio(_doubt_squares(each, slope, spread[:, groups]), factor.covariance.multiplier)
            scatter.index_add_(1, factor.covariance.cells.flatten(), squares.flatten(1))
        return scatter[:, :-1]

    @cached_property
    def log_normaliser(self) -> float:
        """Fixing a parameter conditions on it, so the prior's own evidence for that value is taken out."""
        problem = self.problem
        if problem.space.free.all() or not problem.data:
            return 0.0
        parts = [part for part in problem.parts if part.role == "prior"]
        priors = VariationalBayes(Problem(problem.structure, parts))
        state = priors.state_at(problem.structure.typical[None])
        for _ in range(NORMALISER_STEPS):
            bound, state = priors.step(state)
        return float(bound)

    def bound(self, state: Tensor, expected: Expected) -> Tensor:
        """The ELBO, from the E-step at `state`."""
        bound = expected.objective + self.posteriors.entropy(state) - self.log_normaliser
        return bound.where(self.posteriors.is_proper(state), torch.nan)

    def step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The ELBO at `state`, and a state at which it is no lower."""
        expected = self.e_step(state)
        return self.bound(state, expected), self.m_step(expected)


def _doubt_squares(moments: Moments, slope: Tensor, spread: Tensor) -> Tensor:
    """The sum over rows of the covariance that the coefficients' `spread` gives each row's mean."""
    mixed = (moments.normal_equations()[0] @ slope.flatten(-2)).unflatten(-1, slope.shape[-2:])
    return (slope @ spread[:, :, :, None] @ mixed.mT).sum(3)
