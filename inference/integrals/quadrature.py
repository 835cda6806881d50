"""Adaptive Gauss-Hermite quadrature: a block's nodes are centred on its mode, scaled by its curvature."""

import math
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

from ..core import Expectations, Point
from ..core.tensors import FLOAT
from .nodes import ByNodes, LogJoint, Nodes

NODES = {1: (15, 25, 41, 65, 101, 151), 2: (7, 11, 17, 25, 37), 3: (5, 7, 11, 15)}
"""Along each axis, for so many dimensions. The next is taken until the likelihood settles."""
SETTLED = 1e-4
MOST_DENSITIES = 2**26
"""In one pass, for one start and one state."""
FEWEST_THINNED = 200
"""How many nodes, of all the blocks together, give a rough curvature."""
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
MOST_NEWTON_STEPS = 80
MOST_MEAN_FIELD_STEPS = 500


@cache
def _grid(count: int, dimensions: int) -> tuple[Tensor, Tensor]:
    """Standard nodes [node, slot], and the log of the volume that each stands for."""
    x, weights = map(torch.from_numpy, hermegauss(count))
    picks = torch.cartesian_prod(*[torch.arange(count)] * dimensions).view(-1, dimensions)
    return x[picks], (weights.log() + x.square() / 2)[picks].sum(1)


@cache
def _stencil(dimensions: int) -> tuple[Tensor, Tensor]:
    """Points, and the map from the values there to the gradient and Hessian of the quadratic through them."""
    eye, (first, second) = torch.eye(dimensions, dtype=FLOAT), torch.triu_indices(dimensions, dimensions, 1)
    x = torch.cat([0 * eye[:1], eye, -eye, eye[first] + eye[second]]) / 8
    design = torch.cat([x, (x[:, :, None] * x[:, None] / 2).flatten(1)], 1)
    return x, torch.linalg.pinv(design[1:])


def _placed(standard: Tensor, centre: Tensor, root: Tensor) -> Tensor:
    return centre[:, :, None] + torch.einsum("nj,bsgij->bsngi", standard, root)


@dataclass(kw_only=True)
class Quadrature(ByNodes):
    """For any smooth log joint, in blocks of up to three cells."""

    factorisation: Tensor  # the slots that mean field keeps together have the same number
    level: int = 0
    _error: float = field(default=SETTLED, init=False)
    _last: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    @property
    def count(self) -> int:
        return NODES[self.cells.shape[1]][self.level]

    @property
    def algorithm(self) -> str:
        return "by adaptive Gauss-Hermite quadrature (not exact: nodes are added until it settles)"

    def _adapt(self, log_joint: LogJoint, batch: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Each block's mode and a root of its covariance, by Newton's method from where they last were."""
        q, (points, fit) = self.cells.shape[1], _stencil(self.cells.shape[1])
        cold = self.home, torch.eye(q, dtype=FLOAT).expand(len(self.home), q, q)
        is_warm = self._last is not None and self._last[0].shape[1] in (1, batch[1])
        last = self._last if is_warm and self._last else [x[None, None] for x in cold]
        centre, root = (x[: len(x) if len(x) == batch[0] else 1].expand(*batch, *x.shape[2:]) for x in last)
        best, safe = torch.full(centre.shape[:3], -math.inf, dtype=FLOAT), self.home.expand_as(centre)
        for _ in range(MOST_NEWTON_STEPS):
            values = log_joint(_placed(points, centre, root)).movedim(2, -1)
            here, differences = values[..., 0], values[..., 1:] - values[..., :1]
            gradient, hessian = (differences @ fit.T).tensor_split([q], -1)
            is_sound = differences.isfinite().all(-1) & (here >= best - 1e-3) & (here > -1e20)
            curvature, axes = torch.linalg.eigh(-hessian.nan_to_num(0, 0, 0).unflatten(-1, (q, q)))
            turn = (axes * curvature.clamp(1e-2, 1e4).rsqrt()[..., None, :]) @ axes.mT
            step = (turn @ gradient[..., None])[..., 0]  # in the new standard deviations
            is_flat = (curvature < 1e-2).any(-1, keepdim=True)
            step = step * (3 / step.norm(dim=-1, keepdim=True)).clamp(max=1).where(
                is_flat | (curvature > 1e4).any(-1, keepdim=True), 1
            )
            best, safe = here.where(is_sound, best), centre.where(is_sound[..., None], safe)
            root = (root @ turn).where(is_sound[..., None, None], root / 2)
            centre = (centre + (root @ step[..., None])[..., 0]).where(
                is_sound[..., None], (centre + 3 * safe) / 4
            )
            is_there = is_sound & (step.abs() < 0.2).all(-1) & ((curvature - 1).abs() < 0.3).all(-1)
            is_hopeless = here.isnan().all(-1, keepdim=True) | ~(
                root.abs().amax((-2, -1)) > 1e-12 * (1e-100 + centre.abs().amax(-1))
            )
            if (is_there | is_hopeless).all():
                break
        self._last = (
            centre.where(is_there[..., None], cold[0]),
            root.where(is_there[..., None, None], cold[1]),
        )
        return centre, root

    def rule(self, log_joint: LogJoint, batch: tuple[int, int]) -> Nodes:
        centre, root = self._adapt(log_joint, batch)
        q, is_factorised = centre.shape[-1], self.is_mean_field and len(self.factorisation.unique()) > 1
        # A triangular root does not depend on the way there. Mean field needs a grid that is a product.
        precision = torch.linalg.inv_ex(root @ root.mT).inverse
        precision = (
            precision * (self.factorisation[:, None] == self.factorisation) if is_factorised else precision
        )
        root = torch.linalg.inv_ex(torch.linalg.cholesky_ex(precision).L).inverse.mT
        standard, log_volumes = _grid(self.count, q)
        nodes = _placed(standard, centre, root)
        logs = log_joint(nodes)
        # A node so far out that a formula overflows has no weight.
        logs = logs.where(logs.isfinite() | logs.isnan().all(2, keepdim=True), -1e30)
        log_volumes = log_volumes[:, None] + root.diagonal(0, -2, -1).log().sum(-1)[:, :, None]
        log_weights = (
            self._factorised(logs + log_volumes) if is_factorised else (logs + log_volumes).log_softmax(2)
        )
        weights = torch.threshold(log_weights.exp(), 1e-100, 0.0)
        entropy = ((log_volumes - log_weights).where(weights != 0, 0) * weights).sum(2)
        return Nodes(nodes, weights, (logs * weights).sum(2) + entropy, entropy)

    def _factorised(self, logs: Tensor) -> Tensor:
        """The log weights of the best product of one distribution for each factor, by coordinate ascent."""
        table = logs.unflatten(2, (self.count,) * len(self.factorisation))
        groups = [
            (2 + (self.factorisation == x).nonzero()[:, 0]).tolist() for x in self.factorisation.unique()
        ]
        others = [[axis for axes in groups if axes is not own for axis in axes] for own in groups]
        factors = [logs.log_softmax(2).view(table.shape).logsumexp(axes, keepdim=True) for axes in others]
        for _ in range(MOST_MEAN_FIELD_STEPS):
            before = factors[0].exp()
            for i, own in enumerate(groups):
                rest = torch.as_tensor(sum(factors[:i] + factors[i + 1 :]))
                expected = (table * rest.exp()).sum(others[i], keepdim=True)
                factors[i] = expected - expected.logsumexp(own, keepdim=True)
            if not ((factors[0].exp() - before).abs() > 1e-9).any():
                break
        return torch.as_tensor(sum(factors)).flatten(2, -2)

    def thinned(self, statistics: Expectations) -> Expectations | None:
        """A few of each block's nodes, at evenly spread quantiles: over many blocks, their errors cancel."""
        nodes, weights = statistics.by_row
        blocks = weights.shape[3]
        count = math.ceil(FEWEST_THINNED / blocks)
        if 2 * count > weights.shape[2]:
            return None
        offsets = (torch.arange(1, blocks + 1, dtype=FLOAT) * GOLDEN_RATIO).frac()
        totals, quantiles = weights.sum(2, keepdim=True), (torch.arange(count)[:, None] + offsets) / count
        picks = (weights.cumsum(2)[:, :, None] < (quantiles * totals)[:, :, :, None]).sum(3)
        chosen = nodes.take_along_dim(picks.clamp(max=weights.shape[2] - 1)[..., None], 2)
        return replace(statistics, by_row=(chosen, (totals / count).expand_as(picks)))

    def refine(self, point: Point, weights: Tensor | None) -> bool:
        weights = torch.ones(self.units, dtype=FLOAT) if weights is None else weights
        counts, first = NODES[self.cells.shape[1]], self.level
        if first + 1 == len(counts):  # with no finer rule, measure the error by the last but one
            self.level -= 1
        logs = self.log_density(point)
        while (
            self.level + 1 < len(counts)
            and counts[self.level + 1] ** self.cells.shape[1] * self.rows <= MOST_DENSITIES
        ):
            self.level += 1
            coarser, logs = logs, self.log_density(point)
            self._error = float(((logs - coarser) * logs.softmax(1) * weights).abs().sum())
            if not self._error > SETTLED * max(1, float(weights.sum()) / 1000):
                self.level -= 1
                break
        self.level = max(self.level, first)
        return self.level > first

    @property
    def error(self) -> float:
        return self._error
