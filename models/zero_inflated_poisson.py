"""The zero-inflated Poisson distribution.

    z ~ Bernoulli(zero_weight)        count = 0 if z = 1, else Poisson(rate)

With a formula, log rate = x · count_coefficients. With covariates, logit zero_weight = w · zero_coefficients.
Lambert (1992), Zero-inflated Poisson regression, with an application to defects in manufacturing.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .base import ENUMERATE, rate_prior, sample_probability, tensor
from .support.membership import Membership
from .support.responses import Regression, Rows


@dataclass(frozen=True, repr=False)
class ZeroInflatedPoisson(Membership, Regression):
    """Counts with more zeros than a Poisson distribution has. Component 1 is the structural zeros.

    >>> ZeroInflatedPoisson()
    ZeroInflatedPoisson()
    """

    name = "zip"
    inputs = ("counts",)
    family = "poisson"
    families = ("poisson",)

    formula: str | None = None
    _: KW_ONLY
    concentration: float = 1.1
    prior_shape: float = 1.1
    prior_rate: float | None = None

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        if self.formula is None:
            return rate_prior(self.encode(*data)[0][:, None], sample_weight)
        table = self.table(data[0])
        return self.learn_regression(table, self.weights_by_row(table, sample_weight))[0]

    def arguments(self, table: pd.DataFrame, rows: Rows) -> tuple[Any, ...]:
        return rows.y, rows.x, rows.offset, *self.covariates_of(table, rows.y)

    def encode(self, *data: Any) -> tuple[Any, ...]:
        found = super().encode(*data)
        is_whole = self.formula or not self.covariates
        return found if is_whole else (*found, None, None, *self.covariates_of(data[0], *found))

    def blank(self, n: int, *covariates: Any) -> tuple[Any, ...]:
        found = super().blank(n, *covariates)
        return found if self.formula else (*found, None, None, *self.blank_covariates(n, covariates))

    def axes(self) -> dict[str, dict[str, Any]]:
        sites = {"formula": "count_coefficients", "covariates": "zero_coefficients"}
        return {sites[name]: {"term": self.design(name).terms} for name in self.formulas}

    def program(
        self, counts: Tensor, x: Tensor | None = None, offset: Any = 0, w: Tensor | None = None
    ) -> None:
        if w is None:
            is_zero = dist.Bernoulli(sample_probability("zero_weight", self.concentration))
        else:
            is_zero = dist.Bernoulli(logits=w @ self.sample_logits("zero_coefficients"))
        if x is None:
            rate = pyro.sample("rate", dist.Gamma(tensor(self.prior_shape), tensor(self.prior_rate)))
        else:
            prior = self.design().prior(self.prior_mean, self.prior_spread)
            rate = (offset + x @ pyro.sample("count_coefficients", prior)).exp()
        with pyro.plate("rows", len(counts)):
            z = pyro.sample("z", is_zero, infer=ENUMERATE)
            # `where`, not a product with z, so that no gradient flows through the rate of 0.
            pyro.sample("counts", dist.Poisson(torch.where(z == 1, 0, rate)), obs=counts)
