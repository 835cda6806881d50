"""Latents in which the log joint is quadratic: factors, random effects, and the states of a chain.

precision = Σ loadingsᵀ loadings        mean = precision⁻¹ Σ loadingsᵀ residual
log p(x) = log p(x, z = mean) - log det(precision / 2π) / 2
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..core import (
    Conditional,
    Degeneracy,
    Entry,
    Expectations,
    Factor,
    Integral,
    Integrator,
    Point,
    Yardstick,
    sum_by,
)
from ..core.tensors import LOG_2PI, padded
from ..families.gaussian.latent import LatentRegression, Whitened
from .precision import Precision, Solution

BLIND = 1e-6
"""The weight that the data keep for a start."""
ROUNDING = 1e-15
COLLAPSED = 1e-5
"""Rounding of so many nats for each cell means that some variance is on its way to 0 without a top."""


@dataclass
class Site:
    """How a site's rows meet the latents."""

    index: Tensor  # [slot, row]: a cell, or one past the last
    units: Tensor  # [row]
    log_base: Tensor  # [state or 1, row or 1]
    seen: Tensor | None  # [position, row, d]
    is_data: bool
    regression: LatentRegression | None  # None: the program gives its residual, loadings and covariance


@dataclass(kw_only=True)
class LinearGaussian(Integral):
    """The E-step is exact, and so is the M-step of every site that is a regression on the latents."""

    sites: dict[str, Site]
    precision: Precision
    compute: Callable[[Tensor], Mapping[Any, Tensor]]
    is_idle: Tensor  # the cells that no row meets
    factorisation: Tensor  # cells that mean field keeps together have the same number
    scores: Tensor  # a guess at the latents in prior standard deviations, where free loadings need one

    @property
    def algorithm(self) -> str:
        return f"exactly, as a Gaussian, {self.precision.in_words}"

    def integrator(self, point: Point, blind: bool) -> Integrator:
        return partial(self._integrate, point, self._whitened(point, self.sites), blind)

    def _whitened(self, point: Point, sites: Mapping[str, Site]) -> dict[str, Whitened]:
        computed = self.compute(point.value) if self._is_numerical else {}
        return {
            name: site.regression.whitened(point)
            if site.regression
            else Whitened.of(
                computed[name, "residual"],
                computed[name, "loadings"],
                computed[name, "covariance"],
                site.seen,
            )
            for name, site in sites.items()
        }

    def _posterior(
        self, whitened: dict[str, Whitened], blind: bool, shares: Tensor | None
    ) -> tuple[Solution, Tensor]:
        """And each cell's share of the rounding in the log determinant."""
        batch = len(next(iter(whitened.values())).residual), self.states if shares is None else 1
        entries = self.value.new_zeros(*batch, self.precision.size + 1)
        information = self.value.new_zeros(*batch, len(self.cell_units) + 1)
        entries[..., self._idle_places] = 1.0
        for name, own in whitened.items():
            site, places = self.sites[name], self._places[name]
            for total, where, x in (
                (entries, places, own.precision),
                (information, site.index, own.information),
            ):
                x = x.expand(batch[0], self.states, *where.shape).flatten(2, -2)
                x = x if shares is None else (x * shares[:, :, None, site.units]).sum(1, keepdim=True)
                total.index_add_(
                    2, where.flatten(), x.flatten(2), alpha=BLIND if blind and site.is_data else 1
                )
        found = self.precision.solve(entries, information[..., :-1])
        if (
            self.is_mean_field and self._joins_factors.any()
        ):  # the same means, with no covariance between factors
            apart = self.precision.solve(entries * ~self._joins_factors, information[..., :-1])
            found = apart._replace(mean=found.mean)
        variances = found.covariance.index_select(2, self._diagonal)
        if blind and self.scores.any():
            found = Solution(
                found.mean + (variances / 2).sqrt() * self.scores, found.covariance / 2, found.log_pivots
            )
        return found, ROUNDING * variances * entries.index_select(2, self._diagonal)

    def _integrate(
        self, point: Point, whitened: dict[str, Whitened], blind: bool, shares: Tensor | None
    ) -> Conditional:
        found, rounding = self._posterior(whitened, blind, shares)
        means = {name: _gather(padded(found.mean), site.index) for name, site in self.sites.items()}

        def covariance(name: str) -> Tensor:
            return _gather(found.covariance, self._places[name])

        # Less the rounding, so that no search can gain by it where a variance nears 0. Under its own
        # posterior, each cell's covariance costs exactly the 1/2 that its entropy has more than this.
        by_cell = (LOG_2PI + (shares is not None) - found.log_pivots) * ~self.is_idle / 2 - rounding
        total = sum_by(self.cell_units, by_cell, self.units)
        for name, site in self.sites.items():
            logs = whitened[name].log_density(means[name], None if shares is None else covariance(name))
            total = total + sum_by(site.units, logs + site.log_base, self.units)

        def statistics(weights: Tensor) -> tuple[list[Entry], Any]:
            entries, by_row = [], {}
            for name, site in self.sites.items():
                own = weights.index_select(2, site.units), means[name], covariance(name)
                if site.regression:
                    entries.append(site.regression.entry(point, *own))
                else:
                    by_row[name] = own
            return entries, by_row

        def moments() -> tuple[Tensor, Tensor]:
            mean, variance = found.mean, found.covariance[..., self._diagonal]
            return mean.masked_fill(self.is_idle, torch.nan), variance.masked_fill(self.is_idle, torch.nan)

        return Conditional(total, statistics, moments, rounding.mean(2))

    def expected_log_density(self, point: Point, statistics: Expectations) -> Tensor:
        total = super().expected_log_density(point, statistics)
        if not statistics.by_row:
            return total
        for name, own in self._whitened(
            point, {name: self.sites[name] for name in statistics.by_row}
        ).items():
            weights, mean, covariance = statistics.by_row[name]
            total = total + (own.log_density(mean, covariance).where(weights != 0, 0) * weights).sum((1, 2))
        return total

    def degeneracy(
        self, point: Point, statistics: Expectations, weights: Tensor | None, yardstick: Yardstick
    ) -> Degeneracy:
        collapsed = statistics.rounding > COLLAPSED
        return Degeneracy(torch.zeros_like(collapsed), collapsed)

    @property
    def factors(self) -> list[Factor]:
        return [
            *super().factors,
            *(site.regression.factor for site in self.sites.values() if site.regression),
        ]

    @property
    def is_continuous(self) -> bool:
        return True

    @property
    def needs_rows(self) -> bool:
        return self._is_numerical or super().needs_rows

    @property
    def _is_numerical(self) -> bool:
        return not all(site.regression for site in self.sites.values())

    @cached_property
    def _places(self) -> dict[str, Tensor]:
        return {name: self.precision.places(x.index[:, None], x.index) for name, x in self.sites.items()}

    @cached_property
    def _diagonal(self) -> Tensor:
        return self.precision.places(*torch.arange(len(self.cell_units)).expand(2, -1))

    @cached_property
    def _idle_places(self) -> Tensor:
        return self._diagonal[self.is_idle]

    @cached_property
    def _joins_factors(self) -> Tensor:
        """For each place, whether it lies between two factors of the mean-field q."""
        joins = torch.zeros(self.precision.size + 1, dtype=torch.bool)
        for name, site in self.sites.items():
            factors = padded(self.factorisation)[site.index]
            joins[self._places[name]] = factors[:, None] != factors
        return joins


def _gather(x: Tensor, places: Tensor) -> Tensor:
    return x.index_select(2, places.flatten()).unflatten(2, places.shape)
