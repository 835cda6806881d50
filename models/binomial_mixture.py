"""A mixture of binomials.

    z ~ Categorical(weights)        successes | z ~ Binomial(trials, probs[z])

It takes at least 2k - 1 trials to identify k components. Teicher (1963), Identifiability of finite mixtures.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError
from .base import ENUMERATE, Model, sample_probability, sample_weights
from .support.roles import candidates, in_role_order
from .support.tables import by_name, column_names, frame, matrix

ROLES = {
    "successes": (
        "successes success",
        "hit head correct win event case positive conversion click",
        "k x y r",
    ),
    "trials": ("trial", "attempt tosses flip", "total", "n size"),
}
FAILURES = ("failure fail failed misses miss losses loss tail incorrect wrong negative",)


def _refuse_failures(names: Sequence[str]) -> None:
    if found := candidates(names, FAILURES):
        raise DataError(
            f"Column '{found[0]}' counts failures, but the model takes successes and trials. Add the "
            "successes to the failures, in a column named 'trials'."
        )


@dataclass(frozen=True, repr=False)
class BinomialMixture(Model):
    """Successes out of a known number of trials, from k groups.

    >>> BinomialMixture(2)
    BinomialMixture(k=2)
    """

    name = "binomial"
    inputs = ("successes", "trials")
    is_bounded = True

    k: int
    _: KW_ONLY
    concentration: float = 1.1
    probs_concentration: float = 1.1

    @staticmethod
    def roles(names: Sequence[str]) -> tuple[str, ...]:
        """The names of the successes and the trials."""
        if not candidates(names, ROLES["trials"]):
            _refuse_failures(names)
        return in_role_order(names, ROLES)

    def from_table(self, table: Any) -> tuple[Any, ...]:
        names = column_names(table := frame(table, self.names)) or ()
        table = by_name(table, self.roles(names)) if not self.names and len(names) > 1 else table
        return tuple(column if names else column.rename(None) for _, column in table.items())

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        _refuse_failures(() if self.names else column_names(data[1]) or ())
        names = [name for each in data for name in column_names(each) or ()]
        return {"names": tuple(names) if len(set(names)) == 2 else None}

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        successes = matrix(data[0], self.names and self.names[:1], 1)[:, 0]
        trials = np.atleast_1d(data[1]) if np.ndim(data[1]) == 0 else data[1]
        trials = matrix(trials, self.names and self.names[1:], 1)[:, 0]
        if len(trials) not in (1, len(successes)):
            raise DataError(
                f"There are {len(successes)} successes but {len(trials)} trials. Give one each, or one for "
                "all."
            )
        if trials.isnan().any():
            trials = trials.where(~(trials.isnan() & successes.isnan()), 0)  # a blank row
        wrong = ~((trials >= 0) & (trials == trials.round()))
        if wrong.any():
            row = int(wrong.nonzero()[0])
            raise DataError.of(
                "The trials of row {row} are {trials:g}. Give a whole number, 0 or more.",
                row=row,
                trials=float(trials[row]),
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
