"""What one normal site adds to a linear-Gaussian E-step, at one point: in torch, or by the compiled loops."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core import Entry, Point, sum_by
from ..core.tensors import LOG_2PI, outer, ratio
from ..families.gaussian.latent import LatentRegression, Whitened
from ..families.gaussian.moments import Moments


@dataclass
class Site:
    """How a site's rows meet the latents."""

    index: Tensor  # [slot, row]: a cell, or one past the last
    places: Tensor  # [slot, slot, row]: in the precision
    units: Tensor  # [row]
    log_base: Tensor  # [state or 1, unit]
    seen: Tensor | None  # [position, row, d]
    is_data: bool
    regression: LatentRegression | None  # None: the program gives its residual, loadings and covariance

    @cached_property
    def rows(self) -> Any:
        """As the compiled loops take them; None unless they can."""
        from ..kernels.regressions import Rows

        if (
            self.regression is None
            or (factor := self.regression.factor).value.shape[3] > 1
            or len(factor.value) > 1
        ):
            return None
        assert factor.design is not None
        contexts = (
            torch.arange(factor.value.shape[1])[:, None] if factor.contexts is None else factor.contexts
        )
        numbers = factor.value[0, ..., 0].T, factor.design.transpose(0, 1)
        indices = contexts.T, self.index.T, self.places.movedim(2, 0), self.units, self.regression.slots
        # Unsigned indices spare the loops a test for negative ones.
        value, design = (x.contiguous().numpy() for x in numbers)
        context, cells, places, units, slots = (x.numpy().astype("uint32", "C") for x in indices)
        return Rows(value, design, context, cells, places, units, tuple(slots))


def _gather(x: Tensor, places: Tensor) -> Tensor:
    return x.index_select(2, places.flatten()).unflatten(2, places.shape)


@dataclass
class InTorch:
    """Means [batch, state, cell + 1] and covariances [batch, state, place] are the posterior's."""

    site: Site
    point: Point
    whitened: Whitened

    def with_noise(self) -> "InTorch":
        """Each whitened residual plus a standard normal draw."""
        residual = self.whitened.residual
        noise = residual.new_empty(len(self.point), 1, residual.shape[2], len(self.site.units)).normal_()
        return replace(self, whitened=self.whitened._replace(residual=residual + noise))

    def add_precision(
        self, entries: Tensor, information: Tensor, weight: float, shares: Tensor | None
    ) -> None:
        site = self.site
        for total, where, x in (
            (entries, site.places, self.whitened.precision),
            (information, site.index, self.whitened.information),
        ):
            x = x.expand(
                len(total), total.shape[1] if shares is None else shares.shape[1], *where.shape
            ).flatten(2, -2)
            x = x if shares is None else (x * shares[:, :, None, site.units]).sum(1, keepdim=True)
            total.index_add_(2, where.flatten(), x.flatten(2), alpha=weight)

    def log_density(self, mean: Tensor, covariance: Tensor | None) -> Tensor:
        """[batch, state, unit] at the means; with their covariance, its expectation."""
        site = self.site
        logs = self.whitened.log_density(
            _gather(mean, site.index), None if covariance is None else _gather(covariance, site.places)
        )
        return sum_by(site.units, logs, site.log_base.shape[1])

    def statistics(self, weights: Tensor, mean: Tensor, covariance: Tensor) -> Any:
        """An `Entry`; or for the numerical M-step, each row's weight, means and covariance."""
        site = self.site
        by_row = (
            weights.index_select(2, site.units),
            _gather(mean, site.index),
            _gather(covariance, site.places),
        )
        return site.regression.entry(self.point, *by_row) if site.regression else by_row


class Compiled:
    """The same for a scalar regression, at a point and with an exact posterior."""

    def __init__(self, site: Site, point: Point) -> None:
        assert site.regression is not None
        self.site, self.regression = site, site.regression
        self.coefficients, self.covariance = (
            self.regression.factor.mean(point),
            self.regression.factor.covariance(point),
        )
        self.arrays = _flat(self.coefficients[..., 0]), _flat(1 / self.covariance[..., 0, 0])

    def add_precision(self, entries: Tensor, information: Tensor, weight: float, shares: None) -> None:
        from ..kernels.regressions import add_precision

        coefficients, precisions = self.arrays
        add_precision(self.site.rows, coefficients, weight * precisions, _flat(entries), _flat(information))

    def log_density(self, mean: Tensor, covariance: None) -> Tensor:
        from ..kernels.regressions import add_log_density

        totals = mean.new_zeros(*mean.shape[:2], self.site.log_base.shape[1])
        add_log_density(
            self.site.rows,
            *self.arrays,
            _flat(self.covariance[..., 0, 0].log() + LOG_2PI),
            _flat(mean),
            _flat(totals),
        )
        return totals

    def statistics(self, weights: Tensor, mean: Tensor, covariance: Tensor) -> Entry:
        from ..kernels.regressions import add_moments

        (*shape, width, _), latent = self.coefficients.shape, len(self.regression.slots)
        origins, scratch = mean.new_full((*shape, width + 1), torch.nan), mean.new_empty(width + 1).numpy()
        sums, spread = mean.new_zeros(*shape, width + 1, width + 1), mean.new_zeros(*shape, latent, latent)
        add_moments(
            self.site.rows,
            self.arrays[0],
            *map(_flat, (weights, mean, covariance, origins, sums, spread)),
            scratch,
        )
        sums, spread = (x + x.tril(-1).mT for x in (sums, spread))
        count, first = sums[..., 0, 0], sums[..., 1:, 0]
        shift = ratio(first, count[..., None])
        found = count, origins[..., 1:].nan_to_num() + shift, sums[..., 1:, 1:] - outer(first, shift)
        moments = self.regression.with_spread(Moments(*found, self.coefficients, self.covariance), spread)
        return Entry(
            self.regression.factor, moments, count.sum(2) / len(self.regression.factor.value[0]), None
        )


def _flat(x: Tensor) -> Any:
    return x.contiguous().flatten(0, 1).numpy()
