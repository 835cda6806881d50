"""The hidden Markov model.

    z_1 ~ Categorical(start)        z_t | z_{t-1} ~ Categorical(transitions[z_{t-1}])
    x_t | z_t ~ Normal, Poisson or Categorical, with the parameters of state z_t

EM on it is Baum-Welch. Li Hang, Statistical Learning Methods, chapter 10; Rabiner (1989).
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..distributions import HiddenChain
from ..errors import DataError, ModelError
from .base import check_count, rate_prior, sample_gamma, sample_simplices, sample_weights
from .support.components import GaussianComponents, normal
from .support.measurements import refuse_categories
from .support.sequences import split
from .support.spread import row_weights
from .support.tables import by_name, categories_of, codes_of, column_names, frame, matrix

EMISSIONS = ("gaussian", "poisson", "categorical")
MOST_STATES = 100


@dataclass(frozen=True, repr=False)
class HiddenMarkov(GaussianComponents):
    """One sequence, or a list of them, from k hidden states. Results per step come end to end.

    >>> HiddenMarkov(2, emission="poisson")
    HiddenMarkov(k=2, emission='poisson')
    """

    name = "hmm"
    inputs = ("sequences",)

    k: int
    emission: str = "gaussian"
    _: KW_ONLY
    covariance: str = "full"
    concentration: float = 1.1
    probs_concentration: float = 1.1
    prior_shape: float = 1.1
    prior_rate: float | None = None
    categories: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("k", self.k, MOST_STATES)
        if self.emission not in EMISSIONS:
            raise ModelError(f"There is no emission '{self.emission}'. Choose {', '.join(EMISSIONS)}.")
        if self.emission != "gaussian" and self.covariance != "full":
            raise ModelError(f"A {self.emission} emission has no covariance. Leave covariance out.")

    @property
    def takes_labels(self) -> bool:  # type: ignore[override]
        return self.emission == "categorical"

    def sequences(self, data: Any) -> list[Any]:
        """The sequences one by one, whatever form they came in."""
        width = self.n_columns if self.emission == "gaussian" else 1
        return split(data, width, self.takes_labels, self.categories)

    def _with_steps(self, data: Any) -> list[Any]:
        sequences = [each for each in self.sequences(data) if not hasattr(each, "__len__") or len(each)]
        if not sequences:
            raise DataError("The data have no rows. Pass some.")
        return sequences

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        sequences = self._with_steps(data[0])
        found: dict[str, Any] = {"names": self.names or column_names(sequences[0])}
        for names in {column_names(each) for each in sequences} if self.names is None else ():
            if extra := set(names or ()) - set(found["names"] or names or ()):
                raise DataError(f"Only some sequences have the column '{min(extra)}'. Give all the same.")
        if self.emission == "categorical":
            symbols = pd.concat([frame(each, found["names"], 1).iloc[:, 0] for each in sequences])
            return found | {"categories": categories_of(symbols, "of symbols")}
        x, lengths = self.encode(*data, names=found["names"])
        weights = sample_weight
        if weights is not None:
            weights = row_weights(weights, len(lengths)).repeat(lengths.numpy())
        if self.emission == "poisson":
            return found | rate_prior(x[:, None], weights)
        refuse_categories(by_name(sequences[0], found["names"]))
        return found | self.learn_components(x, self.k, weights, found["names"])

    def encode(self, *data: Any, names: Any = None) -> tuple[Tensor, ...]:
        """The steps of all sequences end to end, and each sequence's length."""
        sequences, names = self._with_steps(data[0]), self.names or names
        if self.emission == "categorical":
            steps = [
                codes_of(frame(each, names, 1).iloc[:, 0], self.categories, "of symbols")
                for each in sequences
            ]
        elif self.emission == "poisson":
            steps = [matrix(each, names, 1)[:, 0] for each in sequences]
        else:
            width = self.n_columns or matrix(sequences[0], names).shape[1]
            steps = [matrix(each, names, width) for each in sequences]
        x = steps[0] if len(steps) == 1 else torch.cat(steps)  # one sequence needs no copy
        return x, torch.tensor([len(each) for each in steps])

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        x = super().blank(n)[0]
        return (x if self.emission == "gaussian" else x[:, 0]), torch.tensor([n])

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        x = drawn["x"].numpy()
        return pd.Index(self.categories)[x].to_numpy() if self.emission == "categorical" else x

    def axes(self) -> dict[str, dict[str, Any]]:
        chain = {"transitions": {"component": None, "next_component": None}}
        if self.emission == "gaussian":
            return chain | super().axes()
        if self.emission == "categorical":
            return chain | {"probs": {"component": None, "symbol": self.categories}}
        return chain

    def _sample_emission(self, x: Tensor) -> Any:
        if self.emission == "gaussian":
            return normal(*self.sample_components(self.k, x.shape[1]))
        if self.emission == "poisson":
            return dist.Poisson(sample_gamma("rates", self.prior_shape, self.prior_rate, self.k))
        probs = sample_simplices("probs", self.probs_concentration, self.k, len(self.categories))
        return dist.Categorical(probs)

    def program(self, x: Tensor, lengths: Tensor) -> None:
        start = sample_weights(self.k, self.concentration, "start")
        transitions = sample_simplices("transitions", self.concentration, self.k, self.k)
        pyro.sample("x", HiddenChain(start, transitions, self._sample_emission(x), lengths), obs=x)
