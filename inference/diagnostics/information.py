"""The observed information at an optimum: standard errors, and the directions that the data leave open."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.linalg import qr
from torch import Tensor

from ...errors import ModelError
from ..core import Coordinates, Values
from ..core.coordinates import TransformChart
from ..core.tensors import FLOAT, outer
from ..em import EM
from ..order.rotation import Rotations
from ..problem import Problem
from ..search.boundary import at_boundary, lift
from ..search.infinity import runaways
from ..search.iteration import advance
from ..search.runs import Limits, Runs
from ..updates.curvature import MOST_COORDINATES, Curvature
from .separation import find_separation

UNIDENTIFIED = 1e-5
"""A direction is open if the data hold less than this share of what complete data would."""
EMPTY = 5e-3
"""A logarithm or logit with less information than this, about its expected count, is on a boundary."""
FLAT = 2e-8
"""Below this eigenvalue of the scaled complete information, not even complete data settle a direction."""
INSIDE = 0.02
"""A probability this far from 0 and 1 is clear of the boundary."""
JACOBIAN_BATCH = 256
NO_COST = 1e-4
RUNGS = torch.arange(1, 41, dtype=FLOAT)
SCORE_STEP = 1e-3
"""In standard errors."""


def _shares(complete: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """Whiten by the complete information. The observed one's eigenvalues are then shares of it."""
    scale = complete.diagonal().abs().rsqrt()
    values, axes = torch.linalg.eigh(complete * outer(scale, scale))
    is_flat = values.abs() < FLAT
    whiten = axes * values.abs().where(~is_flat, 1).rsqrt()
    curved = whiten * ~is_flat
    shares, turn = torch.linalg.eigh(curved.T @ (observed * outer(scale, scale)) @ curved)
    return shares, scale[:, None] * (whiten @ turn)


def is_plainly_identified(problem: Problem, vector: Tensor) -> bool:
    """Whether the units' scores span every direction. That takes a fraction of the work of a Hessian."""
    coordinates = Coordinates(problem.space, vector, problem.structure.active)
    if problem.is_streamed or len(problem.data) > 1 or problem.data[0].latents.units < 3 * coordinates.size:
        return False
    curvature = Curvature(problem, coordinates, vector, rough=True)
    complete, weights = curvature(problem.expect_at(vector)), problem.data[0].weights
    if not (complete.diagonal() > EMPTY * problem.unit_weight * ~coordinates.has_units).all():
        return False
    steps = SCORE_STEP * complete.diagonal().rsqrt()
    vectors = coordinates.vector(torch.cat([curvature.u[None], curvature.u + (curvature.frame * steps).T]))
    logs = torch.cat([problem.answers(point).log_marginal for point in problem.in_batches(vectors)])
    scores = ((logs[1:] - logs[0]) / steps[:, None]).nan_to_num(0, 0, 0)
    shares, _ = _shares(complete, (scores if weights is None else scores * weights) @ scores.T)
    return int((shares < 100 * UNIDENTIFIED).sum()) <= problem.planned(Rotations).dimension


def _off_the_boundary(problem: Problem, vector: Tensor) -> Tensor:
    """A ridge of equally good answers may end on a boundary. Only further along does it show as a ridge."""
    space, em = problem.space, EM(problem)
    cells = at_boundary(space, vector, min(1e-2, 0.1 / problem.n_observations))
    if not cells.any():
        return vector
    near = lift(space, vector, cells, 1e-9)
    objective, following = em.step(near[None])
    is_neutral = cells & ((following[0] - near).abs() < 1e-4 * near.minimum(1 - near))
    if not is_neutral.any():
        return vector
    run = advance(Runs(em, lift(space, vector, is_neutral, INSIDE)[None], Limits(max_iter=200)))
    return run.state[0] if (run.objective - objective).abs() < 1e-5 else vector


def _off_zero(problem: Problem, coordinates: Coordinates, vector: Tensor) -> tuple[Tensor, Tensor]:
    """The log spreads that could go to 0 for nothing; and the vector with them as large as costs nothing.

    Beside a variance of 1e-12, the gradient is all rounding.
    """
    sites = [problem.space.sites[name] for name in coordinates.charts]
    is_spread = [
        x.domain in ("positive", "definite", "cholesky") or x.link.kind == "covariance" for x in sites
    ]
    is_log = (
        torch.tensor(is_spread).repeat_interleave(torch.tensor(coordinates.sizes)) & ~coordinates.has_units
    )
    u, eye = coordinates.locate(vector[None]), torch.eye(coordinates.size, dtype=FLOAT)
    is_zero, here = torch.zeros_like(is_log), problem.expect_at(vector).objective

    def is_free(moves: Tensor) -> Tensor:
        return (
            problem.objectives(coordinates.vector(u + moves)) - here
        ).abs() < NO_COST * problem.unit_weight

    for axis in is_log.nonzero()[is_free(-eye[is_log]), 0] if is_log.any() else ():
        rungs = int(is_free(RUNGS[:, None] * eye[axis]).cumprod(0).sum())
        if rungs < len(RUNGS):  # or else the data say nothing of it
            is_zero[axis], u = True, u + rungs * eye[axis]
            here = problem.objectives(coordinates.vector(u))
    return is_zero, coordinates.vector(u)[0] if is_zero.any() else vector


def _shear(coordinates: Coordinates, u: Tensor) -> Tensor:
    """Axes along which the log diagonal of a Cholesky factor scales its whole column."""
    frame, places = torch.eye(len(u), dtype=FLOAT), torch.arange(len(u)).split(coordinates.sizes)
    for (name, chart), own in zip(coordinates.charts.items(), places, strict=True):
        site = coordinates.space.sites[name]
        if site.domain == "definite" and isinstance(chart, TransformChart):
            logs, below = own.view(-1, chart.shape[-1]).tensor_split([site.side], 1)
            frame[below, logs[:, torch.tril_indices(site.side, site.side, -1)[1]]] = u[below]
    return frame


def _pivots(coordinates: Coordinates, directions: Tensor) -> Tensor:
    """For each direction of the cells, a coordinate that stops it if held."""
    if not len(directions):
        return torch.zeros(0, dtype=torch.long)
    moves = coordinates.locate(coordinates.anchor + directions) - coordinates.locate(coordinates.anchor[None])
    return torch.from_numpy(qr(moves.numpy(), mode="r", pivoting=True)[1][: len(moves)]).long()


class _Measured(NamedTuple):
    frame: Tensor
    kept: Tensor
    shares: Tensor
    directions: Tensor


def _count_open(found: _Measured) -> int:
    return int((found.shares < UNIDENTIFIED).sum() + (~found.kept).sum())


class Information:
    """The observed information as `shares` of the complete information, one for each of `directions`.

    Only the coordinates that are `kept` take part: the others lie on a boundary or a kink, or touch no row.
    """

    def __init__(self, problem: Problem, vector: Tensor) -> None:
        vector = _off_the_boundary(problem, vector)
        self.space, self.rotations = problem.space, problem.planned(Rotations)
        self.has_latents = any(factor.has_continuous_latents for factor in problem.factors)
        self.coordinates = coordinates = Coordinates(problem.space, vector, problem.structure.active)
        if coordinates.size > MOST_COORDINATES:
            raise ModelError.of(
                "The information of {size:,} parameters is past the limit of {limit:,}. Use "
                "{option:method='vb'} for their spread, or a smaller model.",
                size=coordinates.size,
                limit=MOST_COORDINATES,
            )
        is_zero = torch.zeros(coordinates.size, dtype=torch.bool)
        if coordinates.size and problem.integrals:
            is_zero, vector = _off_zero(problem, coordinates, vector)
        self.vector, self.at_zero = vector, coordinates.names(is_zero.nonzero()[:, 0])
        running = runaways(problem, vector)
        is_held = is_zero | torch.tensor([x in running for x in coordinates.labels], dtype=torch.bool)
        self.separation = find_separation(problem, vector)
        is_held[_pivots(coordinates, self.separation.directions)] = True
        self.frame, self.kept = torch.zeros(0, 0, dtype=FLOAT), ~is_held
        self.shares, self.directions = _shares(self.frame, self.frame)
        if not coordinates.size:
            return
        curvature = Curvature(problem, coordinates, vector)
        found = [self._measured(curvature, is_held)]
        if problem.integrals and (found[0].shares < UNIDENTIFIED).sum() > self.rotations.dimension:
            # A ridge is one along any axes. Parameters that are merely correlated part along the right ones.
            shear = _shear(coordinates, curvature.u)
            for frame in curvature.frame @ shear, shear:
                curvature.frame, curvature.steps = frame, None
                found.append(self._measured(curvature, is_held))
        self.frame, self.kept, self.shares, self.directions = min(found, key=_count_open)

    def _measured(self, curvature: Curvature, is_held: Tensor) -> _Measured:
        problem = curvature.problem
        complete = curvature(expected := problem.expect_at(self.vector))
        least = EMPTY * problem.unit_weight * (~self.coordinates.has_units).to(FLOAT)
        is_smooth = ~curvature.kinks(expected, complete) if problem.structure.gradient else True
        if self.has_latents:
            # Beside a variance near 0, complete data hold any multiple of the information that data do.
            # So each coordinate is judged by what it would hold with the others known.
            least, curvature.steps = least.maximum(FLAT**2 * complete.diagonal().abs()), None
        observed = curvature(None)
        complete = torch.diag(observed.diagonal().abs()) if self.has_latents else complete
        kept = (complete.diagonal().abs() > least) & is_smooth & ~is_held
        return _Measured(curvature.frame, kept, *_shares(*(x[kept][:, kept] for x in (complete, observed))))

    @property
    def is_saddle(self) -> bool:
        return bool((self.shares < -100 * UNIDENTIFIED).any())

    @cached_property
    def _jacobian(self) -> Tensor:
        """Of the sites' own values in the coordinates: [cell, coordinate]."""
        space, rows = self.space, []
        if not self.coordinates.size:
            return self.vector.new_zeros(space.size, 0)
        for cells in torch.arange(space.size).split(JACOBIAN_BATCH):
            with torch.enable_grad():
                u = self.coordinates.locate(self.vector[None]).repeat(len(cells), 1).requires_grad_()
                values = space.flatten(space.restore(self.coordinates.vector(u)))
                rows.append(torch.autograd.grad(values[torch.arange(len(cells)), cells].sum(), u)[0])
        return torch.cat(rows).nan_to_num() @ self.frame

    @cached_property
    def _loadings(self) -> Tensor:
        """How far each cell moves along each direction."""
        if not self.rotations.dimension:
            return self._jacobian[:, self.kept] @ self.directions
        # Along the convention, under which a rotation moves nothing.
        steps, u = (
            SCORE_STEP * (self.frame[:, self.kept] @ self.directions).T,
            self.coordinates.locate(self.vector[None]),
        )
        turned = self.rotations.conventional(self.coordinates.vector(torch.cat([u, u + steps, u - steps])))
        above, below = self.space.flatten(
            self.space.restore(self.rotations.aligned_alike(turned, self.vector))
        )[1:].chunk(2)
        return (above - below).T / (2 * SCORE_STEP)

    def _is_open(self) -> Tensor:
        """The cells that move along a direction which the data leave open."""
        return self._loadings[:, self.shares < UNIDENTIFIED].norm(dim=1) > 3e-3 * self._loadings.norm(dim=1)

    def _is_uninformed(self) -> Tensor:
        """The cells that move mostly with coordinates on which there is no information."""
        if self.kept.all():
            return torch.zeros(self.space.size, dtype=torch.bool)
        reach = torch.nn.functional.pad(self._jacobian.abs(), (0, 1))
        kept = torch.nn.functional.pad(self.kept, (0, 1), value=True)
        moving = [self.space.sites[name] for name, chart in self.coordinates.charts.items() if chart.size]
        varies = self.space.mask(moving) & self.space.free
        return varies & (reach[:, kept].amax(1) <= reach[:, ~kept].amax(1))

    def unidentified(self) -> list[str]:
        """The sites with a cell that could change without changing the likelihood. A boundary is not that."""
        if self.kept.all() and (self.shares < UNIDENTIFIED).sum() <= self.rotations.dimension:
            return []
        kinds, x = self.space.is_a, self.vector
        has_no_edge = kinds["location"] | kinds["covariance"]
        is_inside = (x.minimum(1 - x) > INSIDE).where(self.space.is_probability, has_no_edge)
        uninformed = self._is_uninformed()
        cells = (self._is_open() & ~uninformed) | (uninformed & is_inside)
        pieces = zip(
            self.coordinates.charts,
            (self.kept | self.coordinates.has_units).split(self.coordinates.sizes),
            strict=True,
        )
        at_zero = {name for name, kept in pieces if self.has_latents and not kept.all()}
        return [
            name for name, site in self.space.sites.items() if cells[site.cells].any() and name not in at_zero
        ]

    def nudged(self) -> Tensor:
        """The vectors a step up each direction that the data settle, and then a step down.

        The step is `SCORE_STEP` standard errors, so in its units the information is the identity.
        """
        sound, u = self.shares >= UNIDENTIFIED, self.coordinates.locate(self.vector[None])
        if not sound.any():
            return self.vector[None][:0]
        steps = (
            SCORE_STEP * (self.frame[:, self.kept] @ self.directions[:, sound] / self.shares[sound].sqrt()).T
        )
        return self.coordinates.vector(torch.cat([u + steps, u - steps]))

    def standard_errors(self, derive: Callable[[Values], Values], root: Tensor | None = None) -> Values:
        """Of the sites and what is derived from them: 0 if fixed; NaN on a boundary or if not identified.

        `root` is that of the covariance along the steps of `nudged`, if it is not the identity.
        """
        sound = self.shares >= UNIDENTIFIED
        spread = self._loadings[:, sound] / self.shares[sound].sqrt()
        spread = spread if root is None else spread @ root
        errors = spread.norm(dim=1)
        used = self.space.mask([self.space.sites[name] for name in self.coordinates.charts])
        unused = self.space.free & ~used
        is_single = self.space.mask([site for site in self.space.having("simplex") if site.shape[-1] == 1])
        is_unknown = self._is_open() | self._is_uninformed() | self.separation.moving | (unused & ~is_single)
        errors = errors.masked_fill(is_unknown, math.nan)
        for site in self.space.sites.values() if self.at_zero else ():
            if site.domain == "definite":  # a variance of 0 holds its covariances there too
                variances = site.matrices(errors).diagonal(0, -2, -1)
                is_held = outer(variances, variances).isnan() & site.matrices(self.space.free)
                site.matrices(errors).masked_fill_(is_held, math.nan)

        def by_site(flat: Tensor) -> Values:
            return {name: site.view(flat) for name, site in self.space.sites.items()}

        found, flat = by_site(errors), self.space.flatten(self.space.restore(self.vector))
        for name, value in derive(by_site(flat)).items():
            # `torch.func.jacrev` would wait to import torch's compiler, and `vectorize` waits for SymPy.
            jacobian = torch.autograd.functional.jacobian(
                lambda x, name=name: derive(by_site(x))[name], flat, vectorize=value.numel() > JACOBIAN_BATCH
            )
            is_unknown = ((jacobian != 0) & errors.isnan()).any(-1)
            found[name] = (jacobian @ spread).norm(dim=-1).masked_fill(is_unknown, math.nan)  # delta method
        return found
