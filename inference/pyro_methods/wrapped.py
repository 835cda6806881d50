"""The user's program under one change of variables, in which every parameter has about unit spread."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import TraceEnum_ELBO
from torch import Tensor

from ..bayes.vb import VariationalBayes, not_conjugate
from ..coordinates import Coordinates
from ..latents.mixture import Mixture
from ..problem import Problem
from ..reading.matching import Values
from ..reading.probes import FAILURES
from ..reading.tracing import Substitute, isolated
from ..search.climb import Climb, Limits
from ..task import Task
from ..tensors import FLOAT, has_nan
from ..updates.curvature import Basis, local_basis
from ..updates.quasi_newton import QuasiNewton

SITE = "standardised parameters"


@contextmanager
def private_pyro(seed: int) -> Iterator[None]:
    """Pyro with a parameter store and a random state of its own."""
    with isolated(seed), pyro.get_param_store().scope(), torch.enable_grad():
        yield


class ExactMarginal:
    """The program's own densities, with the latents summed out exactly."""

    def __init__(self, task: Task, problem: Problem) -> None:
        self.conjugate, self.space = problem.structure.conjugate, problem.space
        unread = task.survey(problem.structure.runner.priors).unread()
        names = {factor.name for factor in problem.structure.factors}
        parts = [
            dataclasses.replace(p, factors=[f for f in p.factors if f.name in names]) for p in unread.parts
        ]
        self.structure = dataclasses.replace(unread, parts=[part for part in parts if part.factors])
        self.parts = [
            dataclasses.replace(p, weights=q.weights, labels=q.labels)
            for p, q in zip(self.structure.parts, problem.parts, strict=True)
        ]

    def __call__(self, values: Values, priors: bool = True) -> Tensor:
        live = {name: x[None] for name, x in self.structure.evaluate(values).items()}
        total = torch.zeros(1, dtype=FLOAT)
        for part in self.parts:
            if priors or part.role != "prior":
                total = total + part.total(
                    part.latents.log_marginal([live[f.name] for f in part.factors], part.labels)
                )
        if priors and self.conjugate is not None:
            total = total + self.conjugate.log_density(
                self.space, self.space.point(self.space.store(values)[None])
            )
        return total[0]


def _is_plain(problem: Problem) -> bool:
    """Stock enumeration loses the gradient when factors disagree, and knows no weights, labels or gaps."""
    observed = [factor for part in problem.data for factor in part.factors if factor.is_observed]
    return (
        len(observed) == 1
        and len(problem.latents) <= 1
        and all(isinstance(p.latents, Mixture) and p.weights is None and not p.labels for p in problem.parts)
        and not any(isinstance(x, Tensor) and has_nan(x) for x in problem.structure.runner.args)
    )


class Wrapped:
    """A Pyro model with one real vector site. `pyro.param` sites, under a posterior, stay point estimates."""

    def __init__(
        self, task: Task, problem: Problem, start: Tensor, bayesian: bool, diagonal: bool = False
    ) -> None:
        self.problem, self.bayesian, structure, space = problem, bayesian, problem.structure, problem.space
        self.is_local = bool(structure.runner.layout.local)
        kinds = space.is_a
        if bayesian:  # a mode may lie on a boundary, but the mass of a posterior does not
            start = start.clamp(1e-3, 1 - 1e-3).where(kinds["simplex"] | kinds["probability"], start)
            start = space.pin(start.where(~kinds["rate"] | (start > 1e-6 * start.abs().mean()), start + 1e-3))
        sampled = [name for name in structure.active if space.sites[name].has_prior or not bayesian]
        self.sampled = Coordinates(space, start, sampled)
        self.points = Coordinates(space, start, [name for name in structure.active if name not in sampled])
        self.start = self._centre(start) if bayesian and not self.is_local else start
        self.frames = [
            (c.locate(self.start[None]), self._basis(c, diagonal)) for c in (self.sampled, self.points)
        ]
        self.marginal: Any = ExactMarginal(task, problem)
        self.elbo = TraceEnum_ELBO(
            max_plate_nesting=structure.runner.layout.depth, strict_enumeration_warning=False
        )
        self.is_stock = False
        self.is_stock = _is_plain(problem) and self._stock_agrees()

    def _basis(self, coordinates: Coordinates, diagonal: bool, start: Tensor | None = None) -> Basis:
        if self.is_local:
            return Basis(torch.ones(coordinates.size, dtype=FLOAT))
        at, compact = self.start if start is None else start, self.problem.compact()
        # Away from the optimum only the complete information is sure to be positive.
        expected = None if self.bayesian and start is None else compact.expect(compact.space.point(at[None]))
        return local_basis(compact, coordinates, at, expected, diagonal)

    def _centre(self, start: Tensor) -> Tensor:
        """Variational Bayes finds where the mass lies, which for spare components is far from any mode."""
        if not_conjugate(self.problem.structure):
            return self._mode(start)
        method = VariationalBayes(self.problem.compact())
        return Climb(method, method.state_at(start[None]), Limits(300, 1e-3)).advance().vectors[0]

    def _mode(self, start: Tensor) -> Tensor:
        """The mode in unconstrained coordinates, where the curvature describes the posterior best."""
        coordinates, compact = self.sampled, self.problem.compact()
        if not coordinates.size:
            return start

        def slope(u: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = compact.slope(coordinates, u)
            with torch.enable_grad():
                u = u.clone().requires_grad_()
                log_jacobian = coordinates.unpack(u)[1] + 0 * u.sum()
                return value + log_jacobian.detach(), gradient + torch.autograd.grad(log_jacobian.sum(), u)[0]

        basis = self._basis(coordinates, False, start)
        return coordinates.vector(
            QuasiNewton(slope, coordinates.locate(start[None]), basis, coordinates.has_units, 1e-3).run(100)
        )[0]

    def unpack(self, v: Tensor, points: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Parameter vectors from standardised ones [batch, size], and the log Jacobian up to `log_scale`."""
        (origin, basis), (point_origin, point_basis) = self.frames
        rest = (
            self.start
            if points is None
            else self.points.vector(point_origin + point_basis(points), self.start)
        )
        return self.sampled.unpack(origin + basis(v), rest)

    @property
    def log_scale(self) -> float:
        directions = self.frames[0][1].directions
        return float(directions.log().sum() if directions.dim() == 1 else directions.slogdet()[1])

    @property
    def visible(self) -> Any:
        """The model as an autoguide must see it, without its discrete latents."""
        return pyro.poutine.block(self, expose=[SITE])

    def __call__(self, *_: Any) -> None:
        zeros = torch.zeros(self.sampled.size, dtype=FLOAT)
        v = pyro.sample(SITE, dist.Normal(zeros, 1.0).to_event(1).mask(False))
        points = (
            pyro.param("points", torch.zeros(self.points.size, dtype=FLOAT)) if self.points.size else None
        )
        vector, log_jacobian = self.unpack(v[None], points)
        values, runner = self.problem.space.restore(vector[0]), self.problem.structure.runner
        if self.bayesian:
            pyro.factor("log Jacobian", log_jacobian[0])
        if self.is_stock:
            with Substitute(values, runner.priors):
                runner.program(*runner.args)
        else:
            pyro.factor("log marginal", self.marginal(values))

    def _stock_agrees(self) -> bool:
        def loss_and_gradient(is_stock: bool) -> Tensor:
            self.is_stock, v = is_stock, torch.zeros(self.sampled.size, dtype=FLOAT, requires_grad=True)
            loss = self.elbo.differentiable_loss(self, lambda: pyro.sample(SITE, dist.Delta(v, event_dim=1)))
            return torch.cat([loss.detach()[None], torch.autograd.grad(loss, v)[0]])

        try:
            with private_pyro(0):
                return torch.allclose(
                    loss_and_gradient(True), loss_and_gradient(False), rtol=1e-10, atol=1e-7
                )
        except (*FAILURES, KeyError):
            return False
