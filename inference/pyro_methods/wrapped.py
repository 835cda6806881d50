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

from ..centre import off_the_boundary, posterior_centre
from ..core import Coordinates
from ..core.tensors import FLOAT, has_nan
from ..problem import Problem
from ..reading.probes import FAILURES
from ..reading.tracing import Substitute, isolated
from ..updates.curvature import local_basis
from ..updates.gradient import log_joint
from ..updates.lbfgs import Basis

SITE, DENSITY = "standardised parameters", "log posterior"
CORRELATION_TIME = 2
"""About how many draws of NUTS are worth an independent one, for a covariance."""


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
            start = off_the_boundary(space, start)
        sampled = [name for name in structure.active if space.sites[name].has_prior or not bayesian]
        self.sampled = Coordinates(space, start, sampled)
        self.points = Coordinates(space, start, [name for name in structure.active if name not in sampled])
        self.start = posterior_centre(self.compact, start) if bayesian and not self.is_local else start
        self.frame = self._frame(self.sampled, diagonal)
        self.points_frame = self._frame(self.points, diagonal)
        self.marginal: Callable[[Tensor], Tensor] = partial(log_joint, self.compact)
        depth = structure.runner.layout.depth
        self.elbo = TraceEnum_ELBO(max_plate_nesting=depth, strict_enumeration_warning=False)
        self.is_stock = not bayesian and _is_plain(problem) and self._stock_agrees()
        self.batch_limit = self.compact.batch_limit()

    def _frame(self, coordinates: Coordinates, diagonal: bool) -> Frame:
        origin = coordinates.locate(self.start[None])
        if self.is_local:
            return Frame(origin, Basis(torch.ones(coordinates.size, dtype=FLOAT)))
        # Away from the optimum only the complete information is sure to be positive.
        expected = None if self.bayesian else self.compact.expect_at(self.start)
        return Frame(origin, local_basis(self.compact, coordinates, self.start, expected, diagonal))

    def unpack(self, v: Tensor, points: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Parameter vectors from standardised ones [batch, size], and the log Jacobian up to `log_scale`."""
        rest = self.start
        if points is not None:
            rest = self.points.vector(self.points_frame(points), rest)
        return self.sampled.unpack(self.frame(v), rest)

    def log_density(self, v: Tensor, points: Tensor | None = None) -> Tensor:
        """The log posterior of standardised variables [batch, size], up to `log_scale`."""
        vectors, log_jacobian = self.unpack(v, points)
        return self.marginal(vectors) + log_jacobian

    def restandardise(self, draws: Tensor) -> Tensor:
        """Whiten by these draws [chain, draw, size] too, as far as their number allows. Returns them anew."""
        size, directions = draws.shape[-1], self.frame.basis.directions
        centred = (draws - draws.mean(1, keepdim=True)).flatten(0, 1)
        if directions.dim() == 1:  # it has no curvature to trust, and only scales
            scales = centred.std(0).where(centred.std(0) > 0, 1)
            self.frame = Frame(self.frame.origin, Basis(directions * scales))
            return draws / scales
        # As Ledoit and Wolf do, keep only so much of the departure from white as noise does not explain.
        covariance, white = centred.T @ centred / len(centred), torch.eye(size, dtype=FLOAT)
        noise = CORRELATION_TIME * (covariance.trace() ** 2 + covariance.square().sum()) / len(centred)
        trust = (1 - noise / (covariance - white).square().sum()).clamp(0, 0.99)
        root = torch.linalg.cholesky(white + trust * (covariance - white))
        self.frame = Frame(self.frame.origin, Basis(directions @ root))
        return draws @ root.inverse().T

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
        if self.bayesian:  # the ELBO may ask for several particles at once
            pyro.factor(DENSITY, self.log_density(torch.atleast_2d(v), points).view(v.shape[:-1]))
            return
        vector, runner = self.unpack(v[None])[0], self.problem.structure.runner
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
