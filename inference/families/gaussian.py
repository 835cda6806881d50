"""The Gaussian family: normal, multivariate normal and linear regression in one.

    x ~ Normal((1, design) · coefficients, covariance)

The statistics are the moments of (design, residual). A missing cell is integrated out of the density,
and enters the statistics through its conditional mean and covariance given the rest of its row.
"""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..space import Doubt, Point
from ..tensors import LOG_2PI, distinct, fingerprints, has_nan, outer, padded, ratio, whitener
from .factor import Factor, Live


class Affine(NamedTuple):
    """Regression coefficients [state, context, 1 + design column, cell], linear in a few parameter cells."""

    cells: Tensor  # [state, context, slot]
    slope: Tensor  # [state, context, 1 + design column, cell, slot]
    offset: Tensor

    def __call__(self, vector: Tensor) -> Tensor:
        moves = self.slope.flatten(2, 3) @ padded(vector).T[self.cells]
        return moves.movedim(3, 0).unflatten(3, self.slope.shape[2:4]) + self.offset


class Scaled(NamedTuple):
    """Covariances [state, context, cell, cell], each a multiple of a parameter or a constant."""

    cells: Tensor
    multiplier: Tensor  # [state, context, 1, 1]; 0 for a constant
    constant: Tensor

    def __call__(self, vector: Tensor) -> Tensor:
        return self.multiplier * padded(vector)[:, self.cells] + self.constant


@dataclass
class Moments:
    """Per batch, state and context: the weight, mean and scatter about that mean of (design, residual)."""

    count: Tensor
    mean: Tensor
    scatter: Tensor
    coefficients: Tensor | None  # those in force when the moments were taken
    covariance: Tensor

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = ratio(other.count, count)[..., None]
        between = outer(self.count[..., None] * share * gap, gap)
        scatter = self.scatter + other.scatter + between
        return Moments(count, self.mean + share * gap, scatter, self.coefficients, self.covariance)

    def normal_equations(self) -> tuple[Tensor, Tensor]:
        """With u = (1, design) and r the residual: the sums of u uᵀ and of u rᵀ."""
        d = self.covariance.shape[-1]
        mean = torch.nn.functional.pad(self.mean, (1, 0), value=1.0)
        raw = torch.nn.functional.pad(self.scatter, (1, 0, 1, 0)) + outer(self.count[..., None] * mean, mean)
        return raw[..., :-d, :-d], raw[..., :-d, -d:]

    def squares(self, coefficients: Tensor | None) -> Tensor:
        """The sum of r rᵀ for the residuals from other coefficients."""
        d = self.covariance.shape[-1]
        mean, scatter = self.mean[..., -d:], self.scatter[..., -d:, -d:]
        if coefficients is not None and self.coefficients is not None:
            change = coefficients - self.coefficients
            mean = mean - change[..., 0, :]
            if change.shape[-2] > 1:
                slopes, design = change[..., 1:, :], slice(None, -d)
                mean = mean - (self.mean[..., design, None] * slopes).sum(-2)
                cross = slopes.mT @ self.scatter[..., design, -d:]
                scatter = scatter - cross - cross.mT + slopes.mT @ self.scatter[..., design, design] @ slopes
        return scatter + outer(self.count[..., None] * mean, mean)


@dataclass
class Gaussian(Factor):
    """A normal vector at each position. At most one of its mean and covariance is left to the program."""

    design: Tensor | None  # [position, row, column], centred and scaled
    mean: Affine | None  # None: the program supplies it
    covariance: Scaled | None
    log_base: Tensor  # [state or 1, row or 1]

    ROW_AXES: ClassVar[dict[str, int]] = {**Factor.ROW_AXES, "design": 1, "log_base": 1}

    @property
    def is_continuous(self) -> bool:
        return self.is_observed

    @property
    def is_live(self) -> bool:
        return self.mean is None or self.covariance is None

    @cached_property
    def has_gaps(self) -> bool:
        return has_nan(self.value)

    @property
    def cost(self) -> int:
        positions, d = self.value.shape[1], self.value.shape[3]
        width = d + (0 if self.design is None else self.design.shape[-1])
        return positions * width * (width if self.contexts is not None or self.has_gaps else 1)

    def covariances(self, point: Point, live: Live) -> Tensor:
        return live[self.name] if self.covariance is None else self.covariance(point.value)

    def coefficients(self, vector: Tensor) -> Tensor | None:
        return None if self.mean is None else self.mean(vector)

    def means(self, point: Point) -> Tensor:
        """[batch, state, position, row or 1, cell]."""
        assert self.mean is not None
        coefficients = self.mean(point.value)
        intercepts = self.spread(coefficients[..., 0, :])
        if self.design is None:
            return intercepts
        return intercepts + self.multiply(self.design, coefficients[..., 1:, :])

    def penalty(self, doubt: Doubt, covariance: Tensor) -> Tensor:
        """What uncertain parameters add to a row's cost, as a quadratic form in (1, design)."""
        assert self.mean is not None and self.covariance is not None
        moves = self.mean.slope @ doubt.roots[:, self.mean.cells][:, :, :, None]
        whitened = (whitener(covariance)[0][:, :, :, None] @ moves).flatten(-2)
        form = whitened @ whitened.mT
        form[..., 0, 0] += doubt.log_det_gap[:, self.covariance.cells[..., 0, 0]]
        return form

    def residuals(self, point: Point, live: Live) -> Tensor:
        """[batch, state, position, row, cell], 0 where the cell is missing."""
        residuals = self.value - (live[self.name] if self.mean is None else self.means(point))
        return residuals.where(~self.value.isnan(), 0) if self.has_gaps else residuals

    @cached_property
    def _patterns(self) -> tuple["Gaussian", Tensor, Tensor]:
        """This factor with a context per pattern of gaps; each one's parent; and the cells that it keeps."""
        seen = ~self.value.isnan().all(0)
        positions = torch.arange(len(seen), device=seen.device)[:, None].expand(seen.shape[:2])
        parents = positions if self.contexts is None else self.contexts
        keys = torch.cat([parents[..., None], seen], -1).flatten(0, 1)
        first, contexts = distinct(fingerprints(keys.T))
        split = dataclasses.replace(self, contexts=contexts.view(seen.shape[:2]))
        return split, keys[first, 0], outer(keys[first, 1:], keys[first, 1:]).bool()

    def _by_pattern(self, covariance: Tensor) -> tuple["Gaussian", Tensor, Tensor, Tensor]:
        """The split factor and its parents, with each pattern's whitener and log determinant."""
        split, parents, kept = self._patterns
        eye = torch.eye(kept.shape[-1], dtype=covariance.dtype, device=kept.device)
        whiten, log_det = whitener(covariance[:, :, parents].where(kept, eye))
        return split, parents, whiten * kept, log_det

    def log_density(self, point: Point, live: Live) -> Tensor:
        covariance, residuals = self.covariances(point, live), self.residuals(point, live)
        d = residuals.shape[-1]
        if self.has_gaps and d > 1:
            cells, _, whiten, log_det = self._by_pattern(covariance)
        else:
            cells, (whiten, log_det) = self, whitener(covariance)
        cost = cells.multiply(residuals, whiten.mT).square().sum(-1) + cells.spread(log_det)
        if point.doubt is not None:
            u = residuals.new_ones(1) if self.design is None else _with_intercept(self.design)
            cost = cost + (self.multiply(u, self.penalty(point.doubt, covariance)) * u).sum(-1)
        if self.has_gaps:
            seen = (~self.value.isnan()).sum(-1, dtype=cost.dtype)
            return -0.5 * (cost + seen * LOG_2PI).where(seen > 0, 0).sum(2) + self.log_base
        return -0.5 * (cost.sum(2) + cost.shape[2] * d * LOG_2PI) + self.log_base

    def statistics(self, point: Point, live: Live, weights: Tensor) -> Moments:
        covariance, z = self.covariances(point, live), self.residuals(point, live)
        n_contexts, d = covariance.shape[2:4]
        weights = self.per_cell(weights)
        weights = weights.expand(-1, -1, z.shape[2], -1)
        unseen: Tensor | None = None
        if self.has_gaps:
            weights = weights * ~self.value.isnan().all(-1)
        if self.has_gaps and d > 1:
            cells, parents, whiten, _ = self._by_pattern(covariance)
            regress = whiten @ covariance[:, :, parents]
            z = cells.multiply(z, whiten.mT @ regress)
            conditional = covariance[:, :, parents] - regress.mT @ regress
            conditional = conditional * cells.collect(weights, len(parents))[..., None, None]
            unseen = conditional.new_zeros(*conditional.shape[:2], n_contexts, d, d)
            unseen.index_add_(2, parents, conditional)
        if self.design is not None:
            z = torch.cat([self.design.expand(*z.shape[:-1], -1), z], -1)
        count = self.collect(weights, n_contexts)
        mean = ratio(self.collect_products(weights[..., None], z, n_contexts)[..., 0, :], count[..., None])
        centred = z - self.spread(mean)
        scatter = self.collect_products(centred * weights[..., None], centred, n_contexts)
        if unseen is not None:
            scatter[..., -d:, -d:] += unseen
        covariance = covariance.expand(*count.shape, d, d)
        return Moments(count, mean, scatter, self.coefficients(point.value), covariance)

    def expected(self, point: Point, statistics: Moments) -> Tensor:
        whiten, log_det = whitener(self.covariances(point, {}))
        trace = ((whiten @ statistics.squares(self.coefficients(point.value))) * whiten).sum((-2, -1))
        return -0.5 * (statistics.count * log_det + trace).sum((1, 2))

    def level(self, statistics: Moments, weights: Tensor | None, counts: Tensor) -> tuple[Tensor, Tensor]:
        if statistics.coefficients is None:
            return super().level(statistics, weights, counts)
        design, residual = statistics.mean.tensor_split([-self.value.shape[-1]], -1)
        mean = residual[..., 0] + (_with_intercept(design) * statistics.coefficients[..., 0]).sum(-1)
        return self.of_first_column(statistics.count * mean), self.of_first_column(statistics.count)

    def features(self) -> Tensor:
        values = super().features()
        return values if self.design is None else torch.cat([values, self.design], -1)


def _with_intercept(design: Tensor) -> Tensor:
    return torch.nn.functional.pad(design, (1, 0), value=1.0)
