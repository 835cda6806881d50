"""Normal, multivariate normal and regression in one: x ~ Normal((1, design) · coefficients, covariance).

A missing cell is integrated out of the density. It enters the statistics through its conditional mean and
covariance, given the rest of its row.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...core import Argument, Degeneracy, Factor, Features, Point, Uncertainty, Yardstick
from ...core.tensors import LOG_2PI, distinct, fingerprints, has_nan, map_tensors, outer, ratio, whitener
from .degeneracy import degeneracy
from .features import GaussianFeatures
from .missing import Marginal
from .moments import Moments


@dataclass
class Gaussian(Factor):
    """A normal vector at each position. A normal prior on a mean is one too."""

    design: Tensor | None = None  # [position, row, column], centred and scaled

    ROW_AXES: ClassVar[dict[str, int]] = {**Factor.ROW_AXES, "design": 1}

    is_normal: ClassVar[bool] = True

    def log_density(self, point: Point) -> Tensor:
        distance, log_det, d = self.distances(point)
        if self.has_missing:
            return -0.5 * (distance + log_det + d * LOG_2PI).where(d > 0, 0).sum(2) + self.log_base
        return -0.5 * ((distance + log_det).sum(2) + distance.shape[2] * d * LOG_2PI) + self.log_base

    def log_support(self, point: Point) -> Tensor:
        return self.log_base.expand(len(point), -1, -1)

    def distances(self, point: Point) -> tuple[Tensor, Tensor, Any]:
        """[batch, state, position, row]: each squared Mahalanobis distance, log det Σ, and the cells seen."""
        covariance, residuals = self.covariance(point), self.residuals(point)
        d = residuals.shape[-1]
        if self.has_missing and d > 1:
            cells, parents, seen = self._patterns
            whiten, log_det = Marginal.of(covariance[:, :, parents], seen)
        else:
            cells, (whiten, log_det) = self, whitener(covariance)
        distance, log_det = cells.multiply(residuals, whiten.mT).square().sum(-1), cells.spread(log_det)
        if point.uncertainty is not None:
            u = residuals.new_ones(1) if self.design is None else _with_intercept(self.design)
            moves, log_gap = self.moves(point.uncertainty, covariance)
            distance, log_det = (
                distance + (self.multiply(u, moves @ moves.mT) * u).sum(-1),
                log_det + self.spread(log_gap),
            )
        return (
            distance,
            log_det,
            (~self.value.isnan()).sum(-1, dtype=distance.dtype) if self.has_missing else d,
        )

    def statistics(self, point: Point, weights: Tensor) -> Moments:
        weights = self.per_cell(weights)
        return self.moments(point, weights * ~self.value.isnan().all(-1) if self.has_missing else weights)

    def moments(self, point: Point, weights: Tensor, precisions: Tensor | None = None) -> Moments:
        """The weighted count, mean and scatter. `precisions` scale each row's inverse covariance."""
        covariance, z, contexts = self.covariance(point), self.residuals(point), self.n_contexts
        weights, d = weights.expand(-1, -1, z.shape[2], -1), z.shape[-1]
        scaled = weights if precisions is None else weights * precisions
        if is_completed := self.has_missing and d > 1:
            cells, parents, seen = self._patterns
            own = covariance[:, :, parents]
            completion, unseen = Marginal.of(own, seen).conditional(own)
            noise: Any = 0.0
            if point.is_drawn:  # a draw of the whole row, moved to agree with the cells that were seen
                noise = self.multiply(torch.randn_like(z), torch.linalg.cholesky_ex(covariance).L.mT)
                noise = noise if precisions is None else noise * precisions[..., None].rsqrt()
            z = noise + cells.multiply(z - noise, completion.mT)
        if self.design is not None:
            z = torch.cat([self.design.expand(*z.shape[:-1], -1), z], -1)
        count = self.collect(scaled, contexts)
        mean = ratio(self.collect_products(scaled[..., None], z, contexts)[..., 0, :], count[..., None])
        centred = z - self.spread(mean)
        scatter = self.collect_products(centred * scaled[..., None], centred, contexts)
        if is_completed and not point.is_drawn:
            counts = cells.collect(weights, len(parents))
            scatter[..., -d:, -d:].index_add_(2, parents, unseen * counts[..., None, None])
        coefficients = None if self.mean.needs_rows else self.mean(point)
        return Moments(count, mean, scatter, coefficients, covariance.expand(*count.shape, d, d))

    def expected_log_density(self, point: Point, statistics: Moments) -> Tensor:
        whiten, log_det = whitener(self.covariance(point))
        trace = ((whiten @ statistics.scatter_about(self.mean(point))) * whiten).sum((-2, -1))
        return -0.5 * (statistics.rows * log_det + trace).sum((1, 2))

    def credit(self, argument: str, statistics: Moments, parameters: Tensor, sums: Tensor) -> None:
        if covariance := self.closed_form(argument):
            scatter = statistics.scatter_about(None if self.mean.request else self.mean(Point(parameters)))
            covariance.add(ratio(scatter, covariance.multiplier), sums)
            covariance.add(statistics.rows[..., None, None], sums, 1)

    @property
    def mean(self) -> Argument:
        return self.arguments["mean"]

    @property
    def covariance(self) -> Argument:
        return self.arguments["covariance"]

    def means(self, point: Point) -> Tensor:
        """[batch, state, position, row or 1, cell]."""
        coefficients = self.mean(point)
        if self.mean.needs_rows:
            return coefficients
        intercepts = self.spread(coefficients[..., 0, :])
        if self.design is None:
            return intercepts
        return intercepts + self.multiply(self.design, coefficients[..., 1:, :])

    def residuals(self, point: Point) -> Tensor:
        """[batch, state, position, row, cell], 0 where the cell is missing."""
        residuals = self.value - self.means(point)
        return residuals.where(~self.value.isnan(), 0) if self.has_missing else residuals

    def moves(self, uncertainty: Uncertainty, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Whitened coefficients along each uncertain direction; and E log det Σ less that at its centre."""
        mean, owners = self.closed_form("mean"), self.closed_form("covariance").cells[..., 0, 0]
        moves = mean.matrix @ uncertainty.roots[:, mean.cells][:, :, :, None]
        return (whitener(covariance)[0][:, :, :, None] @ moves).flatten(-2), uncertainty.log_gap[:, 0, owners]

    def penalty(self, uncertainty: Uncertainty, covariance: Tensor) -> Tensor:
        """What uncertain parameters add to a row's cost, as a quadratic form in (1, design)."""
        moves, log_gap = self.moves(uncertainty, covariance)
        form = moves @ moves.mT
        form[..., 0, 0] += log_gap
        return form

    @cached_property
    def has_missing(self) -> bool:
        return has_nan(self.value)

    @cached_property
    def _patterns(self) -> tuple["Gaussian", Tensor, Tensor]:
        """This factor with a context per missingness pattern; each one's own context; and its seen cells."""
        seen = ~self.value.isnan().all(0)
        positions = torch.arange(len(seen), device=seen.device)[:, None].expand(seen.shape[:2])
        own = positions if self.contexts is None else self.contexts
        keys = torch.cat([own[..., None], seen], -1).flatten(0, 1)
        first, contexts = distinct(fingerprints(keys.T))
        by_pattern = dataclasses.replace(self, contexts=contexts.view(seen.shape[:2]))
        return by_pattern, keys[first, 0], keys[first, 1:].bool()

    @classmethod
    def build(cls, factor: Factor, width: int, by_row: dict[str, Tensor]) -> Factor | None:
        design = by_row.get("design")
        return cls(
            **vars(factor), design=map_tensors(lambda x: x.expand(factor.value.shape[1], -1, -1), design)
        )

    def features(self, pseudo_statistics: Tensor | None) -> Features | None:
        return GaussianFeatures(self, pseudo_statistics)

    def arguments_by_row(self, point: Point) -> dict[str, tuple[Tensor, Tensor]]:
        found = {}
        if self.closed_form("covariance"):
            covariance = self.spread(self.covariance(point))
            spread = covariance.diagonal(0, -2, -1).sqrt()
            found["covariance"] = covariance, outer(spread, spread)
        if self.closed_form("mean"):
            sizes = map_tensors(torch.abs, self.mean)(Point(point.value.abs()))
            reach = 1.0 if self.design is None else math.sqrt(self.design.shape[1])
            scale = self.spread(sizes[..., 0, :] + reach * sizes[..., 1:, :].sum(-2))
            found["mean"] = self.means(point), scale
        return found

    @property
    def is_continuous(self) -> bool:
        return self.is_observed

    @property
    def completes_rows(self) -> bool:
        return super().completes_rows or (self.has_missing and self.value.shape[-1] > 1)

    @property
    def is_regression(self) -> bool:
        return self.is_observed and self.design is not None and self.value.shape[-1] == 1

    @property
    def cost(self) -> int:
        width = self.value.shape[3] + (0 if self.design is None else self.design.shape[-1])
        return self.value.shape[1] * width * (width if self.contexts is not None or self.has_missing else 1)

    def embedding(self) -> Tensor:
        x = super().embedding()
        return x if self.design is None else torch.cat([x, self.design], -1)

    def first_column(
        self, statistics: Moments, weights: Tensor | None, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        if statistics.coefficients is None:
            return super().first_column(statistics, weights, counts)
        design, residual = statistics.mean.tensor_split([-self.value.shape[-1]], -1)
        mean = residual[..., 0] + (_with_intercept(design) * statistics.coefficients[..., 0]).sum(-1)
        return self.of_first_column(statistics.count * mean), self.of_first_column(statistics.count)

    def degeneracy(
        self, point: Point, statistics: Moments, weights: Tensor | None, yardstick: Yardstick
    ) -> Degeneracy | None:
        return degeneracy(self, statistics, yardstick) if self.is_observed else None


def _with_intercept(design: Tensor) -> Tensor:
    return torch.nn.functional.pad(design, (1, 0), value=1.0)


def gaussians(factors: Any, closed_form: str) -> list[Gaussian]:
    """The factors in which the argument "mean" or "covariance" has a closed-form update."""
    return [factor for factor in factors if factor.closed_form(closed_form)]
