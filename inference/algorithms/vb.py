"""Mean-field variational Bayes by coordinate ascent. It is EM with two changes.

E-step   uses the expected log density under q(θ), in place of the log density at a point
M-step   keeps the whole conjugate posterior, in place of its mode
"""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ...errors import ModelError
from ..core import Algorithm, Expected, Point, Rule, Uncertainty, Update
from ..flat import FlatStep, Found
from ..problem import TEXTBOOK, Problem
from ..reading.structure import Structure
from ..updates import plan_conjugates, plan_updates
from ..updates.conjugate import Conjugate
from ..updates.means import Means
from .normal_posterior import NormalPosterior

NORMALISER_STEPS = 30


def points_of(structure: Structure) -> list[str]:
    """The free sites without a prior."""
    free = [name for name in structure.space.sites if not structure.space.is_fixed(name)]
    return [name for name in free if name not in structure.runner.layout.with_priors]


def not_conjugate(structure: Structure, with_points: bool = False) -> str | None:
    """Why the model has no conjugate posterior, if it has none. `with_points`, a site may lack a prior."""
    points = points_of(structure)
    if points and not with_points:
        return f"'{points[0]}' has no prior"
    for factor in (each for part in structure.parts for x in part.factors for each in x.factors):
        if points and factor.requests and any(map(factor.closed_form, factor.arguments)):
            return f"'{factor.name}' has an argument with no closed-form update, beside one that has"
    for name, why in (
        structure.gradient | dict.fromkeys(structure.newton, "it feeds logits or log rates")
    ).items():
        if name not in points:
            return f"'{name}' has no conjugate update: {why}"
    return None


def check_conjugate(structure: Structure, method: str) -> None:
    """Refuse a model that has no conjugate posterior, and say why."""
    if cause := not_conjugate(structure, with_points=method == "vb"):
        raise ModelError.of(
            "{cause}. Method '{method}' needs conjugate priors throughout; use {option:method='svi'}.",
            cause=cause,
            method=method,
        )


def _set_posterior(update: Conjugate, sums: Tensor, centre: Tensor, strength: Tensor) -> None:
    centre[:, update.span], strength[:, update.span] = update.posterior(*sums[..., update.span].unbind(1))


class VariationalBayes(Algorithm[Problem]):
    """A state is each cell's centre, then its strength, then the roots of the means' covariances.

    A site without a prior stays a point, at which the bound is highest.
    """

    is_bayesian = True

    def e_step(self, state: Tensor) -> Expected:
        return self.problem.expect(self.point(state))

    def m_step(self, expected: Expected) -> Tensor:
        plan, moments = self._random.planned(Means).met_by(expected)
        centre = self.problem.planned(Means)(expected.point.value, expected).clone()
        strength, correction = torch.ones_like(centre), self.normal.correction(plan, moments, len(centre))
        for update in self._point_updates:
            if isinstance(update, Conjugate):
                sums = (expected.sums(update.argument, centre) + correction)[..., update.span]
                estimate = update.estimate(*sums.unbind(1))
                centre[:, update.span] = estimate.where(estimate.isfinite(), centre[:, update.span])
            elif not isinstance(update, Means):
                centre = update(centre, expected).clone()
        for update in self._random.planned(plan_conjugates):
            _set_posterior(update, expected.sums(update.argument, centre) + correction, centre, strength)
        return torch.cat([centre, strength, self.normal.roots(plan, moments, centre).flatten(1)], 1)

    def textbook_step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        expected = self.e_step(state)
        return self.bound(state, expected), self.m_step(expected)

    def step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        if not self._flat:
            return self.textbook_step(state)
        found = self._flat(point := self.point(state))
        found.objective[:] += self._entropy(state, point).numpy() - self.log_normaliser
        return found.step(state, self._flat_m_step(self._flat, found), self.textbook_step)

    def state_after(self, point: Point, rule: Rule) -> Tensor:
        if self._flat and (found := self._flat.exactly(point, rule)):
            return self._flat_m_step(self._flat, found)
        return self.m_step(self.problem.expect(point, rule))

    @cached_property
    def _flat(self) -> FlatStep | None:
        """It serves where every site has a prior, and each mean's goes with its covariance."""
        if points_of(self.problem.structure) or not self.normal.is_coupled.all():
            return None
        return self.problem.planned(FlatStep.of)

    def _flat_m_step(self, flat: FlatStep, found: Found) -> Tensor:
        centre = torch.from_numpy(found.parameters).T
        sums = torch.from_numpy(found.sums).permute(2, 0, 1) + self.normal.used_up
        strength = torch.ones_like(centre)
        for update in self.problem.planned(plan_conjugates):
            _set_posterior(update, sums, centre, strength)
        roots = flat.roots(found, self.normal.padding.shape[-1])[:, self.normal.plan.cells]
        return torch.cat([centre, strength, roots.flatten(1)], 1)

    def bound(self, state: Tensor, expected: Expected) -> Tensor:
        """The ELBO, from the E-step at `state`."""
        return expected.objective + self._entropy(state, expected.point) - self.log_normaliser

    def _entropy(self, state: Tensor, point: Point) -> Tensor:
        assert point.uncertainty is not None
        entropy = self.normal.entropy(self.split(state)[2], point.uncertainty.log_gap[:, 0])
        for update, centre, strength in self._posteriors(state):
            entropy = entropy + update.entropy(centre, strength).where(update.is_proper(strength), torch.nan)
        return entropy

    def point(self, state: Tensor) -> Point:
        centre, _, roots = self.split(state)
        log_gap = centre.new_zeros(len(state), 2, centre.shape[1] + 1)
        for update, *posterior in self._posteriors(state):
            for which, gap in enumerate(update.log_gaps(*posterior)):
                log_gap[:, which, update.span] = gap
        return Point(centre, Uncertainty(log_gap, self.normal.by_cell(roots)))

    def state_at(self, parameters: Tensor) -> Tensor:
        """The posterior that follows from the responsibilities at these parameters."""
        return self.state_after(Point(parameters), TEXTBOOK)

    def mean(self, state: Tensor) -> Tensor:
        """The vector at which each site has its posterior mean."""
        found = self.split(state)[0].clone()
        for update, *posterior in self._posteriors(state):
            found[:, update.span] = update.mean(*posterior)
        return found

    def draw(self, state: Tensor) -> Tensor:
        """One parameter vector for each state, from torch's global generator."""
        centre, _, roots = self.split(state)
        drawn = centre.clone()
        for update, *posterior in self._posteriors(state):
            drawn[:, update.span] = update.draw(*posterior)
        return drawn + self.normal.noise(roots, centre, drawn)

    @cached_property
    def normal(self) -> NormalPosterior:
        return NormalPosterior(self.problem.space, self._random.planned(Means).own)

    def _without(self, names: list[str]) -> Problem:
        """The problem in which these sites have no closed-form update."""
        structure = self.problem.structure
        structure = dataclasses.replace(structure, gradient=structure.gradient | dict.fromkeys(names, ""))
        return dataclasses.replace(self.problem, structure=structure) if names else self.problem

    @cached_property
    def _random(self) -> Problem:
        return self._without(points_of(self.problem.structure))

    @cached_property
    def _point_updates(self) -> list[Update]:
        if not points_of(self.problem.structure):
            return []
        numerical = [x for x in self.problem.planned(plan_updates) if not isinstance(x, Conjugate)]
        return [*plan_conjugates(self._without(self.problem.structure.runner.layout.with_priors)), *numerical]

    def split(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The centres, the strengths and the roots."""
        size = self.problem.space.size
        centre, strength, roots = state.tensor_split([size, 2 * size], 1)
        return centre, strength, roots.reshape(len(state), *self.normal.padding.shape)

    def _posteriors(self, state: Tensor) -> Iterator[tuple[Conjugate, Tensor, Tensor]]:
        centre, strength, _ = self.split(state)
        for update in self._random.planned(plan_conjugates):
            yield update, centre[:, update.span], strength[:, update.span]

    @cached_property
    def log_normaliser(self) -> float:
        """Fixing a parameter conditions on it, so the prior's own evidence for that value is taken out."""
        problem = self.problem
        if problem.space.free.all() or not problem.data:
            return 0.0
        priors = VariationalBayes(problem.with_parts([x for x in problem.parts if x.role == "prior"]))
        state = priors.state_at(problem.structure.typical[None])
        for _ in range(NORMALISER_STEPS):
            bound, state = priors.step(state)
        return float(bound)


class StepwiseBayes(VariationalBayes):
    """Beside points with a numerical M-step, where the search would otherwise climb the likelihood itself."""

    is_smooth = False
