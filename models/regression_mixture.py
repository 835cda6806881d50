"""A mixture of linear regressions.

    z ~ Categorical(weights)        y | x, z ~ Normal(intercepts[z] + slopes[z] · x, variances[z])

The prior is normal-inverse-gamma, stated for the line's height at the mean of x, so that it does not
depend on where x has its zero. De Veaux (1989), Mixtures of linear regressions.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError
from .base import ENUMERATE, Model, sample_variances, sample_weights, tensor
from .spread import row_weights, spread, stride_for
from .tables import by_name, column_names, frame, label, matrix

MOST_COEFFICIENTS = 2_000


@dataclass(frozen=True, repr=False)
class RegressionMixture(Model):
    """A response that follows one of k regression lines. In a single table, the response is the last column.

    >>> RegressionMixture(2)
    RegressionMixture(k=2)
    """

    name = "regression"
    inputs = ("X", "y")

    k: int
    _: KW_ONLY
    concentration: float = 1.1
    prior_mean: float | None = None
    prior_strength: float | None = None
    prior_df: float = 3.0
    prior_scale: float | None = None
    x_mean: Any = None
    x_variance: Any = None
    response: str | None = None

    def from_table(self, table: Any) -> tuple[Any, ...]:
        names = (*self.names, self.response) if self.names and self.response else None
        table = frame(by_name(table, names))
        return (table.iloc[:, :-1], table.iloc[:, -1]) if table.shape[1] > 1 else (table,)

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        x, y = self.encode(*data)
        if self.k * (x.shape[1] + 1) > MOST_COEFFICIENTS:
            raise DataError(
                f"The lines have over {MOST_COEFFICIENTS:,} coefficients, the limit. Use fewer columns."
            )
        predictors, response = spread(x, 1, sample_weight), spread(y[:, None], 1, sample_weight)
        rows = slice(None, None, stride_for(len(y)))
        weights, centred = row_weights(sample_weight, len(y))[rows], y[rows].numpy() - response.mean
        roots = np.sqrt(weights * ~np.isnan(centred))
        standardised = (x[rows].numpy() - predictors.mean) / np.sqrt(predictors.variance)
        design = np.c_[np.ones(len(centred)), standardised]
        line = np.linalg.lstsq(design * roots[:, None], np.nan_to_num(centred) * roots, rcond=None)[0]
        within = spread(tensor(centred - design @ line)[:, None], self.k, weights).within[0]
        within = max(within, 1e-12 * response.variance[0])
        named = column_names(data[1])
        return {
            "prior_mean": response.mean[0],
            "prior_strength": response._replace(within=within).strength,
            "prior_scale": self.prior_df * within,
            "x_mean": predictors.mean,
            "x_variance": predictors.variance,
            "response": named[0] if named else None,
        }

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        x = matrix(data[0], self.names, None if self.x_mean is None else len(self.x_mean))
        y = matrix(data[1], width=1)[:, 0]
        if len(x) != len(y):
            raise DataError(f"X has {len(x)} rows but y has {len(y)}. Give one response for each row.")
        if x.sum().isnan():
            row, column = x.isnan().nonzero()[0].tolist()
            name = label(self.names or column_names(data[0]), column)
            raise DataError(
                f"The covariate {name} is missing (NaN) in row {row}. Fill it in, or drop the row."
            )
        return x, y

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        if len(covariates) != 1:
            raise DataError("A regression draws y given X. Call sample(n, X), with n rows in X.")
        return self.encode(covariates[0], torch.zeros(n))

    def axes(self) -> dict[str, dict[str, Any]]:
        return {"slopes": {"component": None, "predictor": self.names}}

    def program(self, x: Tensor, y: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        variances = sample_variances("variances", self.prior_df, self.prior_scale, self.k)
        doubt = (variances / tensor(self.prior_strength)).sqrt()
        slope_doubt = doubt[:, None] / tensor(self.x_variance).sqrt()
        slopes = pyro.sample("slopes", dist.Normal(0.0, slope_doubt).to_event(2))
        height = tensor(self.prior_mean) - slopes @ tensor(self.x_mean)
        intercepts = pyro.sample("intercepts", dist.Normal(height, doubt).to_event(1))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            line = intercepts[z] + torch.einsum("...p,...p->...", slopes[z], x)
            pyro.sample("y", dist.Normal(line, variances[z].sqrt()), obs=y)
