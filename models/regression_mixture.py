"""A mixture of regressions, and with covariates a mixture of experts.

    z ~ Categorical(weights)        link(E y | x, z) = x · coefficients[z]

Given X and y in place of a formula, the lines are `intercepts` and `slopes`. Their prior is normal-inverse-
gamma, stated for the line's height at the mean of x, so that it does not depend on where x has its zero.
De Veaux (1989), Mixtures of linear regressions; Grün and Leisch (2008), FlexMix version 2.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import ModelError, option_named
from .base import ENUMERATE, sample_each, sample_gamma, sample_variances, sample_weights, tensor
from .support.measurements import refuse_yes_no
from .support.membership import Membership
from .support.predictors import IF_YES_NO, Predictors
from .support.responses import Regression, Rows, in_family, residuals
from .support.spread import spread

DISPERSION_PRIOR = (1.1, 0.01)
"""The shape and the rate of a gamma."""


@dataclass(frozen=True, repr=False)
class RegressionMixture(Membership, Regression, Predictors):
    """A response that follows one of k regressions. Categories among the predictors become contrasts.

    >>> RegressionMixture(2, "visits ~ age + region", family="poisson")
    RegressionMixture(k=2, formula='visits ~ age + region', family='poisson')
    """

    name = "regression"
    inputs = ("X", "y")
    takes_labels = True
    families = ("normal", "poisson", "binomial", "negative-binomial")

    k: int
    formula: str | None = None
    family: str = "normal"
    _: KW_ONLY
    trials: str | int | None = None
    group: str | None = None
    """The rows of a group share a component."""
    concentration: float = 1.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.formula is not None and self.response is not None:
            raise ModelError.of("The formula names the response. Leave {option:response} out.")
        for name, default in {"family": "normal", "covariates": None, "group": None}.items():
            if self.formula is None and getattr(self, name) != default:
                raise ModelError.of("{name} needs {option:formula='y ~ x'}.", name=option_named(name))

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        if self.formula is None:
            return super().learn(*data, sample_weight=sample_weight)
        table = self.table(data[0])
        weights = self.weights_by_row(table, sample_weight)
        found, model = self.learn_regression(table, weights)
        if self.family != "normal":
            return found
        rows = model.rows(table)
        if self.k > 1 and self.prior_scale is None:
            refuse_yes_no(rows.y[:, None], weights, [model.design().formula.response], IF_YES_NO)
        left = tensor(residuals(rows, weights)).masked_fill(rows.y.isnan(), torch.nan)
        within = max(spread(left[:, None], self.k, weights).within[0], 1e-14 * found["prior_spread"] ** 2)
        strength = within / (self.prior_spread or found["prior_spread"]) ** 2
        return found | {"prior_scale": self.prior_df * within, "prior_strength": strength}

    def arguments(self, table: pd.DataFrame, rows: Rows) -> tuple[Any, ...]:
        return *rows, self.groups(table) if self.group else None, *self.covariates_of(table, rows.y)

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"sigmas": values["variances"].sqrt()} if self.formula and self.family == "normal" else {}

    def axes(self) -> dict[str, dict[str, Any]]:
        if self.formula is None:
            return {"slopes": {"component": None, "predictor": self.predictors}}
        return {"coefficients": {"component": None, "term": self.design().terms}} | self.membership_axes(
            self.k
        )

    def program(self, *args: Any) -> None:
        (self._lines if self.formula is None else self._regressions)(*args)  # type: ignore[operator]

    def _regressions(
        self,
        x: Tensor,
        y: Tensor,
        offset: Tensor,
        trials: Tensor,
        group: Tensor | None,
        w: Tensor | None = None,
    ) -> None:
        classes = self.sample_membership(self.k, self.concentration, w)
        spreads, scales = tensor(self.prior_spread), torch.ones(self.k)
        if self.family == "normal":
            scales = sample_variances("variances", self.prior_df, self.prior_scale, self.k)
            spreads = (scales / tensor(self.prior_strength)).sqrt()
        elif self.family == "negative-binomial":
            scales = sample_gamma("dispersions", *DISPERSION_PRIOR, self.k)
        coefficients = sample_each("coefficients", self.design().prior(self.prior_mean, spreads), self.k)
        rows = pyro.plate("rows", len(y), dim=-1)
        units = rows if group is None else pyro.plate("groups", int(group.max()) + 1, dim=-1)
        with units:
            z = pyro.sample("z", classes, infer=ENUMERATE)
        z = z if group is None else z.expand(*z.shape[:-1], units.size)[..., group]
        with rows:
            linear = offset + torch.einsum("...p,...p->...", coefficients[z], x)
            pyro.sample("y", in_family(self.family, linear, trials, scales[z]), obs=y)

    def _lines(self, x: Tensor, y: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        variances = sample_variances("variances", self.prior_df, self.prior_scale, self.k)
        spread = (variances / tensor(self.prior_strength)).sqrt()
        slope_spread = spread[:, None] / tensor(self.x_variance).sqrt()
        slopes = pyro.sample("slopes", dist.Normal(0.0, slope_spread).to_event(2))
        height = tensor(self.prior_mean) - slopes @ tensor(self.x_mean)
        intercepts = pyro.sample("intercepts", dist.Normal(height, spread).to_event(1))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            line = intercepts[z] + torch.einsum("...p,...p->...", slopes[z], x)
            pyro.sample("y", dist.Normal(line, variances[z].sqrt()), obs=y)
