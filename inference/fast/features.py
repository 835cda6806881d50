"""Each family in its exponential form, log p = natural · T(row) + bias, and back to its own statistics."""

from typing import Any

import torch
from torch import Tensor

from ..families.counts import Categorical, Counts
from ..families.factor import Factor
from ..families.gaussian import Gaussian, Moments
from ..space import Point
from ..tensors import FLOAT, LOG_2PI, outer, ratio, whitener
from .recipe import EQUALS, PRESENT, PRODUCT, VALUE

FARTHEST = 1e6
"""Raw moments cancel. Up to this squared Mahalanobis distance from the centre, ten digits survive."""
MOST_CATEGORIES = 32


class Features:
    """The features of one factor. `kind`, `first` and `second` are as in `Recipe`, for its own columns."""

    kind: Tensor
    first: Tensor
    second: Tensor

    def __init__(self, factor: Any, columns: Tensor) -> None:
        self.factor, self.columns = factor, columns.transpose(0, 1).flatten(1)
        self.centre, self.scale = torch.zeros_like(self.columns[0]), torch.ones_like(self.columns[0])

    def natural(self, point: Point) -> tuple[Tensor, Tensor | float, Any]:
        """The coefficients [batch, state, feature], the bias, and what `statistics` will need again."""
        return self.factor.lookup(point).flatten(2), 0.0, None

    def statistics(self, kept: Any, counts: Tensor, sums: Tensor) -> tuple[Any, Tensor | bool]:
        """The family's own statistics, and for which members too many digits were lost."""
        return sums.unflatten(2, self.factor.lookup.constant.shape[1:]), False


class CountFeatures(Features):
    """The counts themselves."""

    def __init__(self, factor: Counts) -> None:
        super().__init__(factor, factor.value[0])
        self.first = self.second = torch.arange(self.columns.shape[1])
        self.kind = torch.full_like(self.first, VALUE)


class CodeFeatures(Features):
    """An indicator for each category at each position."""

    def __init__(self, factor: Categorical) -> None:
        super().__init__(factor, factor.value[0])
        _, positions, categories = factor.lookup.constant.shape
        self.first, self.second = torch.cartesian_prod(torch.arange(positions), torch.arange(categories)).T
        self.kind = torch.full_like(self.first, EQUALS)


class GaussianFeatures(Features):
    """With u = (1, standardised design and value), the upper triangle of u uᵀ at each position."""

    def __init__(self, factor: Gaussian, prior_tally: Tensor | None) -> None:
        value = factor.value[0]
        super().__init__(factor, value if factor.design is None else torch.cat([factor.design, value], -1))
        some = self.columns[:: max(1, len(self.columns) // 4096)]
        self.centre = some.nanmean(0).nan_to_num()
        self.scale = (some - self.centre).square().nanmean(0).sqrt()
        self.scale = self.scale.where(self.scale > 0, 1)
        positions, self.d = len(value), value.shape[-1]
        width = len(self.centre) // positions
        self.prior_scatter: Tensor | float = 0.0  # digits lost beside it do no harm
        if prior_tally is not None and factor.covariance is not None:
            scatter = factor.covariance(prior_tally[None].to(value.device))[0].diagonal(0, -2, -1)
            self.prior_scatter = scatter.clamp(min=0) / self.scale.view(positions, width)[:, -self.d :] ** 2
        # Without gaps the constant 1 needs no feature: it is the bias, and its sum is the count.
        self.skip = int(not factor.has_gaps)
        rows, columns = torch.triu_indices(width + 1, width + 1)
        self.triangle = torch.zeros(width + 1, width + 1, dtype=torch.long)
        self.triangle[rows, columns] = self.triangle[columns, rows] = torch.arange(len(rows))
        self.cells = (rows * (width + 1) + columns).to(value.device)
        self.halves = torch.where(rows == columns, -0.5, -1.0).to(value)
        kind = torch.where(rows > 0, PRODUCT, torch.where(columns > 0, VALUE, PRESENT))
        first, second = (rows.where(rows > 0, columns) - 1).clamp(min=0), (columns - 1).clamp(min=0)
        offsets = torch.arange(positions)[:, None] * width
        self.kind = kind[self.skip :].repeat(positions)
        self.first = (first[self.skip :] + offsets).flatten()
        self.second = (second[self.skip :] + offsets).flatten()
        centre, scale = self.centre.view(positions, width, 1), self.scale.view(positions, width)
        raw = torch.cat([centre, torch.diag_embed(scale)], -1)
        one = torch.eye(1, width + 1, dtype=FLOAT, device=raw.device).expand(positions, 1, -1)
        # The matrices that take u to (1, design), and to the value.
        self.predictors, self.observed = torch.cat([one, raw], 1).tensor_split([-self.d], 1)

    def natural(self, point: Point) -> tuple[Tensor, Tensor | float, Any]:
        d, coefficients = self.d, self.factor.mean(point.value)
        covariance = self.factor.covariance(point.value)
        whiten, log_det = whitener(covariance)
        residual = self.observed - coefficients.mT @ self.predictors
        whitened = whiten @ residual
        form = whitened.mT @ whitened
        too_far = (form.diagonal(0, -2, -1).sum(-1) > FARTHEST).flatten(1).any(1)
        natural = self.expanded(form, log_det + d * LOG_2PI, point, covariance)
        bias = natural[..., 0].sum(2) if self.skip else 0.0
        return natural[..., self.skip :].flatten(2), bias, (coefficients, covariance, residual, too_far)

    def expanded(self, form: Tensor, log_norm: Tensor, point: Point, covariance: Tensor) -> Tensor:
        """The coefficients of -(uᵀ form u + log_norm) / 2, with what uncertain parameters add to it."""
        if point.doubt is not None:
            form = form + self.predictors.mT @ self.factor.penalty(point.doubt, covariance) @ self.predictors
        natural = form.flatten(-2).index_select(-1, self.cells) * self.halves
        natural[..., 0].sub_(log_norm, alpha=0.5)
        return natural

    def statistics(self, kept: Any, counts: Tensor, sums: Tensor) -> tuple[Moments, Tensor]:
        coefficients, covariance, residual, too_far = kept
        sums = sums.unflatten(2, (len(self.observed), -1))
        if self.skip:
            sums = torch.cat([counts[:, :, None, None].expand(*sums.shape[:3], 1), sums], -1)
        count, raw = sums[..., 0], sums[..., self.triangle[1:]]
        mean = ratio(raw[..., 0], count[..., None])
        scatter = raw[..., 1:] - outer(raw[..., 0], mean)
        # A design column may well be constant within a component; only the residual's digits matter.
        left, whole = (x.diagonal(0, -2, -1)[..., -self.d :] for x in (scatter, raw[..., 1:]))
        cancelled = (
            (((left + self.prior_scatter) * FARTHEST < whole) & (count[..., None] > 1e-6)).flatten(1).any(1)
        )
        if self.factor.design is None:
            scale = self.scale.view(-1, self.d)
            mean, scatter = residual[..., 0] + scale * mean, scatter * outer(scale, scale)
        else:
            design = self.predictors[:, 1:].expand(*residual.shape[:3], -1, -1)
            shift, slope = torch.cat([design, residual], -2).tensor_split([1], -1)
            mean, scatter = (shift + slope @ mean[..., None])[..., 0], slope @ scatter @ slope.mT
        return Moments(count, mean, scatter, coefficients, covariance), too_far | cancelled


def has_one_table(factor: Factor) -> bool:
    """Whether all its rows share their parameters, and all states their data."""
    base = getattr(factor, "log_base", factor.value)
    return factor.contexts is None and len(factor.value) == len(base) == 1 and factor.value.shape[2] > 1


def features_of(factor: Factor, prior_tally: Tensor | None) -> Features | None:
    """None without one table, and where the gaps would need a pattern each."""
    if not has_one_table(factor):
        return None
    if isinstance(factor, Gaussian):
        is_scalar = factor.design is None and factor.value.shape[-1] == 1
        return GaussianFeatures(factor, prior_tally) if is_scalar or not factor.has_gaps else None
    if isinstance(factor, Categorical):
        return CodeFeatures(factor) if factor.lookup.constant.shape[2] <= MOST_CATEGORIES else None
    return CountFeatures(factor) if isinstance(factor, Counts) else None
