"""Student's t as a scale mixture: w ~ Gamma(ν/2, ν/2), and x | w ~ Normal(mean, covariance / w).

The E-step gives each row the expected precision E w = (ν + d) / (ν + distance). The means and covariances
then have the Gaussian's M-step under those weights (Peel and McLachlan, 2000).
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributions import Gamma

from ..core import Point
from ..core.tensors import LOG_2PI, unbroadcast
from .family import Arguments, Family, as_is
from .gaussian import MULTIVARIATE_NORMAL, NORMAL
from .gaussian.factor import Gaussian
from .gaussian.moments import Moments

LARGEST_SHAPE = 1e7
"""Past this, the log-gamma differences in a shape parameter are rounding noise, which an optimiser chases."""
LARGE = 1e3
"""From here on, Stirling's series is exact to rounding."""


def log_density_at(df: Tensor, d: Tensor | int, log_det: Tensor, distance: Tensor) -> Tensor:
    """At a squared Mahalanobis distance, in d dimensions."""
    x, a = df / 2, d / 2
    # log Γ(x + a) - log Γ(x) - a log x, by Stirling's series where the difference would lose its digits.
    series = a * (a - 1) * (1 / 2 - (2 * a - 1) / (12 * x) + a * (a - 1) / (12 * x**2)) / x
    ratio = series.where(x > LARGE * a, (x + a).lgamma() - x.lgamma() - a * x.log())
    return ratio - a * LOG_2PI - log_det / 2 - (x + a) * (distance / df).log1p()


def _log_gap(a: Tensor) -> Tensor:
    """ψ(a) - log a. The gradient in a large ν multiplies it by ν, so a series keeps its digits there."""
    return (-(6 + 1 / a) / (12 * a)).where(a > LARGE, a.digamma() - a.log())


def _log_normaliser(a: Tensor) -> Tensor:
    """a log a - a - log Γ(a), whose derivative is minus `_log_gap`."""
    return ((a.log() - LOG_2PI) / 2 - 1 / (12 * a)).where(a > LARGE, a * a.log() - a - a.lgamma())


@dataclass
class ScaledMoments(Moments):
    """The moments are weighted by E w too. `rows` are not, and `log_precision` sums E[log w - w + 1]."""

    own_rows: Tensor
    log_precision: Tensor

    @property
    def rows(self) -> Tensor:
        return self.own_rows

    def __add__(self, other: Any) -> "ScaledMoments":
        sums = self.own_rows + other.own_rows, self.log_precision + other.log_precision
        return ScaledMoments(**vars(super().__add__(other)), own_rows=sums[0], log_precision=sums[1])


@dataclass
class Student(Gaussian):
    """Its `covariance` is the scale matrix."""

    is_normal = False
    has_continuous_latents = True

    def _df(self, point: Point) -> Tensor:
        df = self.arguments["df"](point)
        return df.where((df > 0) & (df < LARGEST_SHAPE), math.nan)

    def log_density(self, point: Point) -> Tensor:
        distance, log_det, d = self.distances(point)
        logs = log_density_at(self.spread(self._df(point)), d, log_det, distance)
        return (logs.where(d > 0, 0) if self.has_missing else logs).sum(2) + self.log_base

    def statistics(self, point: Point, weights: Tensor) -> ScaledMoments:
        (distance, _, d), df = self.distances(point), self.spread(self._df(point))
        precision, weights = (df + d) / (df + distance), self.per_cell(weights) * (d > 0)
        excess = (d - distance) / (df + distance)
        logs = excess.log1p().where(excess > -0.5, precision.log())
        log_precision = _log_gap((df + d) / 2) + (logs - excess)
        if point.is_drawn:
            precision = Gamma((df + d) / 2, (df + distance) / 2, validate_args=False).sample()
            log_precision = precision.log() - precision + 1
        rows, logs = (
            self.collect(x, self.n_contexts) for x in (weights.expand_as(precision), weights * log_precision)
        )
        return ScaledMoments(
            **vars(self.moments(point, weights, precision)), own_rows=rows, log_precision=logs
        )

    def expected_log_density(self, point: Point, statistics: Any) -> Tensor:
        half = self._df(point) / 2
        of_precisions = statistics.rows * _log_normaliser(half) + half * statistics.log_precision
        return super().expected_log_density(point, statistics) + of_precisions.sum((1, 2))

    def features(self, pseudo_statistics: Tensor | None) -> None:
        return None


def _with_df(normal: Family) -> Family:
    def arguments(distribution: Any) -> Arguments:
        return normal.arguments(distribution) | {"df": unbroadcast(distribution.df)}

    return Family(Student, arguments, as_is)


STUDENT, MULTIVARIATE_STUDENT = _with_df(NORMAL), _with_df(MULTIVARIATE_NORMAL)
