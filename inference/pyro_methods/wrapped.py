"""The user's program under one change of variables, in which every parameter has about unit spread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import TraceEnum_ELBO
from torch import Tensor

from ..algorithms.vb import VariationalBayes, not_conjugate
from ..core import Coordinates, Space
from ..core.tensors import FLOAT, has_nan
from ..problem import Problem
from ..reading.probes import FAILURES
from ..reading.tracing import Substitute, isolated
from ..search.iteration import advance
from ..search.runs import Limits, Runs
from ..updates.curvature import local_basis
from ..updates.gradient import log_joint
from ..updates.lbfgs import Basis, Function
from ..updates.quasi_newton import Ascent

SITE = "standardised parameters"
MARGIN = 1e-3
ROUGH = 1e-3
"""The tolerance to which a posterior's centre is found."""


@contextmanager
def private_pyro(seed: int) -> Iterator[None]:
    """Pyro with a parameter store and a random state of its own."""
    with isolated(seed), pyro.get_param_store().scope(), torch.enable_grad():
        yield


def _is_plain(problem: Problem) -> bool:
    """Stock enumeration loses the gradient when factors disagree, and knows no weights, labels or NaN."""
    observed = [factor for part in problem.data for factor in part.factors if factor.is_observed]
    return (
        len(observed) == 1
        and not problem.integrals
        and len(problem.latents) <= 1
        and all(p.latents.has_independent_rows and p.weights is None and not p.labels for p in problem.parts)
        and not any(isinstance(x, Tensor) and has_nan(x) for x in problem.structure.runner.args)
    )


def _off_the_boundary(space: Space, vector: Tensor) -> Tensor:
    """A mode may lie on a boundary, but the mass of a posterior does not."""
    vector = vector.clamp(MARGIN, 1 - MARGIN).where(space.is_probability, vector)
    is_clear = ~space.is_a["rate"] | (vector > 1e-6 * vector.abs().mean())
    return space.pin(vector.where(is_clear, vector + MARGIN))


def _with_jacobian(coordinates: Coordinates, function: Function) -> Function:
    def density(u: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = function(u)
        with torch.enable_grad():
            u = u.clone().requires_grad_()
            log_jacobian = coordinates.unpack(u)[1] + 0 * u.sum()
            return value + log_jacobian.detach(), gradient + torch.autograd.grad(log_jacobian.sum(), u)[0]

    return density


class Frame(NamedTuple):
    """The affine map from standardised variables to unconstrained coordinates."""

    origin: Tensor
    basis: Basis

    def __call__(self, v: Tensor) -> Tensor:
        return self.origin + self.basis(v)


class Wrapped:
    """A Pyro model with one real vector site. `pyro.param` sites, under a posterior, stay point estimates."""

    def __init__(self, problem: Problem, start: Tensor, bayesian: bool, diagonal: bool = False) -> None:
        self.problem, self.compact, self.bayesian = problem, problem.compact(), bayesian
        structure, space = problem.structure, problem.space
        self.is_local = bool(structure.runner.layout.local)
        if bayesian:
            start = _off_the_boundary(space, start)
        sampled = [name for name in structure.active if space.sites[name].has_prior or not bayesian]
        self.sampled = Coordinates(space, start, sampled)
        self.points = Coordinates(space, start, [name for name in structure.active if name not in sampled])
        self.start = self._centre(start) if bayesian and not self.is_local else start
        self.frame = self._frame(self.sampled, diagonal)
        self.points_frame = self._frame(self.points, diagonal)
        self.marginal: Callable[[Tensor], Tensor] = partial(log_joint, self.compact)
        depth = structure.runner.layout.depth
        self.elbo = TraceEnum_ELBO(max_plate_nesting=depth, strict_enumeration_warning=False)
        self.is_stock = _is_plain(problem) and self._stock_agrees()

    def use_marginal(self, marginal: Callable[[Tensor], Tensor]) -> None:
        """Take the log joint from this function, and never from Pyro's own enumeration."""
        self.marginal, self.is_stock = marginal, False

    def _frame(self, coordinates: Coordinates, diagonal: bool) -> Frame:
        origin = coordinates.locate(self.start[None])
        if self.is_local:
            return Frame(origin, Basis(torch.ones(coordinates.size, dtype=FLOAT)))
        # Away from the optimum only the complete information is sure to be positive.
        expected = None if self.bayesian else self.compact.expect_at(self.start)
        return Frame(origin, local_basis(self.compact, coordinates, self.start, expected, diagonal))

    def _centre(self, start: Tensor) -> Tensor:
        """Variational Bayes finds where the mass lies, which for spare components is far from any mode."""
        if not_conjugate(self.problem.structure):
            return self._mode(start)
        vb = VariationalBayes(self.compact)
        return advance(Runs(vb, vb.state_at(start[None]), Limits(max_iter=300, tol=ROUGH))).vectors[0]

    def _mode(self, start: Tensor) -> Tensor:
        """The mode in unconstrained coordinates, where the curvature describes the posterior best."""
        leader = torch.tensor(0)
        ascent = Ascent(self.compact, start[None], self.sampled.charts, leader, None, ROUGH, _with_jacobian)
        return ascent.run(most_steps=100).vectors[0]

    def unpack(self, v: Tensor, points: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Parameter vectors from standardised ones [batch, size], and the log Jacobian up to `log_scale`."""
        rest = self.start
        if points is not None:
            rest = self.points.vector(self.points_frame(points), rest)
        return self.sampled.unpack(self.frame(v), rest)

    @property
    def log_scale(self) -> float:
        """The log determinant of the standardising map."""
        directions = self.frame.basis.directions
        return float(directions.log().sum() if directions.dim() == 1 else directions.slogdet()[1])

    @property
    def visible(self) -> Any:
        """The model as an autoguide must see it, without its discrete latents."""
        return pyro.poutine.block(self, expose=[SITE])

    def __call__(self, *_: Any) -> None:
        zeros = torch.zeros(self.sampled.size, dtype=FLOAT)
        v = pyro.sample(SITE, dist.Normal(zeros, 1.0).to_event(1).mask(False))
        points = None
        if self.points.size:
            points = pyro.param("points", torch.zeros(self.points.size, dtype=FLOAT))
        vector, log_jacobian = self.unpack(v[None], points)
        runner = self.problem.structure.runner
        if self.bayesian:
            pyro.factor("log Jacobian", log_jacobian[0])
        if self.is_stock:
            with Substitute(self.problem.space.restore(vector[0]), runner.priors):
                runner.program(*runner.args)
        else:
            pyro.factor("log marginal", self.marginal(vector)[0])

    def _stock_agrees(self) -> bool:
        """Whether Pyro's own enumeration gives the exact loss and gradient at the start."""

        def loss_and_gradient(is_stock: bool) -> Tensor:
            self.is_stock = is_stock
            v = torch.zeros(self.sampled.size, dtype=FLOAT, requires_grad=True)
            loss = self.elbo.differentiable_loss(self, lambda: pyro.sample(SITE, dist.Delta(v, event_dim=1)))
            return torch.cat([loss.detach()[None], torch.autograd.grad(loss, v)[0]])

        try:
            with private_pyro(0):
                stock, exact = loss_and_gradient(True), loss_and_gradient(False)
                return torch.allclose(stock, exact, rtol=1e-10, atol=1e-7)
        except (*FAILURES, KeyError):
            return False
