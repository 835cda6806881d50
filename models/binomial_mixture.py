"""A mixture of binomials.

    z ~ Categorical(weights)        successes | z ~ Binomial(trials, probs[z])

It takes at least 2k - 1 trials to identify k components. Teicher (1963), Identifiability of finite mixtures.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError
from .base import ENUMERATE, Model, sample_probability, sample_weights
from .tables import by_name, column_names, frame, matrix


@dataclass(frozen=True, repr=False)
class BinomialMixture(Model):
    """Successes out of a known number of trials, from k groups.

    >>> BinomialMixture(2)
    BinomialMixture(k=2)
    """

    name = "binomial"
    inputs = ("successes", "trials")

    k: int
    _: KW_ONLY
    concentration: float = 1.1
    probs_concentration: float = 1.1

    def from_table(self, table: Any) -> tuple[Any, ...]:
        table = frame(by_name(table, self.names))
        return tuple(column for _, column in table.items())

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        names = [name for each in data for name in column_names(each) or ()]
        return {"names": tuple(names) if len(names) == 2 else None}

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        successes = matrix(data[0], width=1)[:, 0]
        trials = matrix(np.atleast_1d(data[1]) if np.ndim(data[1]) == 0 else data[1], width=1)[:, 0]
        if len(trials) not in (1, len(successes)):
            raise DataError(
                f"There are {len(successes)} successes but {len(trials)} trials. Give one each, or one for "
                "all."
            )
        wrong = ~((trials >= 0) & (trials == trials.round()))
        if wrong.any():
            row = int(wrong.nonzero()[0])
            raise DataError(
                f"The trials of row {row} are {float(trials[row]):g}. Give a whole number, 0 or more."
            )
        return successes, trials.expand(len(successes))

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return self.encode(*self.check_inputs((torch.zeros(n), *covariates)))

    def program(self, successes: Tensor, trials: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        probs = sample_probability("probs", self.probs_concentration, self.k)
        with pyro.plate("rows", len(successes)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            pyro.sample("successes", dist.Binomial(trials, probs[z]), obs=successes)
