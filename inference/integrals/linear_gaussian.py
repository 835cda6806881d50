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
from ..core.tensors import FLOAT, LOG_2PI, padded
from ..families.gaussian.latent import Whitened
from .precision import Precision, Solution
from .sites import Compiled, InTorch, Site

BLIND = 1e-6
"""The weight that the data keep for a start."""
ROUNDING = 1e-15
COLLAPSED = 1e-5
"""Rounding of so many nats for each cell means that some variance is on its way to 0 without a top."""


@dataclass(kw_only=True)
class LinearGaussian(Integral):
    """The E-step is exact, and so is the M-step of every site that is a regression on the latents."""

    sites: dict[str, Site]
    precision: Precision
    compute: Callable[[Tensor], Mapping[Any, Tensor]]
    is_idle: Tensor  # the cells that no row meets
    factorisation: Tensor  # cells that mean field keeps together have the same number
    scores: Tensor  # a guess at the latents in prior standard deviations, where free loadings need one
    compiled: bool

    @property
    def algorithm(self) -> str:
        return f"exactly, as a Gaussian, {self.precision.in_words}"

    def integrator(self, point: Point, blind: bool) -> Integrator:
        is_plain = point.uncertainty is None and not point.is_drawn
        is_compiled = self.compiled and is_plain and not (self.is_mean_field and self.states > 1)
        computed, sites = self.compute(point.value) if self._is_numerical else {}, dict[str, Any]()
        for name, site in self.sites.items():
            is_fast = is_compiled and site.rows is not None
            sites[name] = (
                Compiled(site, point)
                if is_fast
                else InTorch(site, point, self._whitened(name, point, computed))
            )
        return partial(self._integrate, point, sites, blind)

    def covariances(self, point: Point) -> dict[str, Tensor]:
        """[state, slot, slot, row]: for each data site, the posterior's among the cells that it meets."""
        computed = self.compute(point.value) if self._is_numerical else {}
        sites = {n: InTorch(x, point, self._whitened(n, point, computed)) for n, x in self.sites.items()}
        covariance = self._posterior(1, sites, False, None)[0].covariance[0]
        return {name: covariance[:, site.places] for name, site in self.sites.items() if site.is_data}

    def _whitened(self, name: str, point: Point, computed: Mapping[Any, Tensor]) -> Whitened:
        if regression := self.sites[name].regression:
            return regression.whitened(point)
        residual, loadings, covariance = (
            computed[name, key] for key in ("residual", "loadings", "covariance")
        )
        return Whitened.of(residual, loadings, covariance, self.sites[name].seen)

    def _posterior(
        self, batch: int, sites: dict[str, Any], blind: bool, shares: Tensor | None
    ) -> tuple[Solution, Tensor]:
        """And each cell's share of the rounding in the log determinant."""
        shape = batch, self.states if shares is None else 1
        entries = self.value.new_zeros(*shape, self.precision.size + 1).index_fill_(2, self._idle_places, 1.0)
        information = self.value.new_zeros(*shape, len(self.cell_units) + 1)
        for each in sites.values():
            each.add_precision(entries, information, BLIND if blind and each.site.is_data else 1.0, shares)
        found = self.precision.solve(entries, information)
        if (
            self.is_mean_field and self._joins_factors.any()
        ):  # the same means, with no covariance between factors
            found = self.precision.solve(entries * ~self._joins_factors, information)._replace(
                mean=found.mean
            )
        variances, diagonal = self.precision.diagonal(found.covariance), self.precision.diagonal(entries)
        if blind and self.scores.any():
            mean = found.mean + padded((variances / 2).sqrt() * self.scores)
            found = Solution(mean, found.covariance / 2, found.log_pivots)
        return found, (variances * diagonal).mul_(ROUNDING)

    def _integrate(
        self, point: Point, sites: dict[str, Any], blind: bool, shares: Tensor | None
    ) -> Conditional:
        (mean, covariance, log_pivots), rounding = self._posterior(len(point), sites, blind, shares)
        # Less the rounding, so that no search can gain by it where a variance nears 0. Under its own
        # posterior, each cell's covariance costs exactly the 1/2 that its entropy has more than this.
        total = self._constant + self._counts * (LOG_2PI + (shares is not None)) / 2
        total = total - sum_by(self.cell_units, rounding.add(log_pivots, alpha=0.5), self.units)
        for each in sites.values():
            total = total + each.log_density(mean, None if shares is None else covariance)
        if point.is_drawn:  # the mean under noisy residuals is a draw (Papandreou and Yuille, 2010)
            noisy = {name: each.with_noise() for name, each in sites.items()}
            mean, covariance = self._posterior(len(point), noisy, blind, shares)[0].mean, 0 * covariance

        def statistics(weights: Tensor) -> tuple[list[Entry], Any]:
            found = {name: each.statistics(weights, mean, covariance) for name, each in sites.items()}
            entries = [found.pop(name) for name, site in self.sites.items() if site.regression]
            return entries, found

        def moments() -> tuple[Tensor, Tensor]:
            variance = self.precision.diagonal(covariance)
            return mean[..., :-1].masked_fill(self.is_idle, torch.nan), variance.masked_fill(
                self.is_idle, torch.nan
            )

        return Conditional(total, statistics, moments, rounding.mean(2))

    def expected_log_density(self, point: Point, statistics: Expectations) -> Tensor:
        total = super().expected_log_density(point, statistics)
        computed = self.compute(point.value) if statistics.by_row else {}
        for name, (weights, mean, covariance) in (statistics.by_row or {}).items():
            logs = self._whitened(name, point, computed).log_density(mean, covariance)
            total = total + (logs.where(weights != 0, 0) * weights).sum((1, 2))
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
    def _constant(self) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*(site.log_base for site in self.sites.values()))).sum(0)

    @cached_property
    def _counts(self) -> Tensor:
        """Of each unit's cells."""
        return sum_by(self.cell_units, (~self.is_idle).to(FLOAT), self.units)

    @cached_property
    def _idle_places(self) -> Tensor:
        return self.precision.places(*self.is_idle.nonzero().T.expand(2, -1))

    @cached_property
    def _joins_factors(self) -> Tensor:
        """For each place, whether it lies between two factors of the mean-field q."""
        joins = torch.zeros(self.precision.size + 1, dtype=torch.bool)
        for site in self.sites.values():
            factors = padded(self.factorisation)[site.index]
            joins[site.places] = factors[:, None] != factors
        return joins
