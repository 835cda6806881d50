"""The latent class model: naive Bayes without labels.

    z ~ Categorical(weights)        the columns are independent given z

A column is categorical (`<column>_probs`), normal (`<column>_means`, `<column>_variances`) or Poisson
(`<column>_rates`). Li Hang, Statistical Learning Methods, Exercise 9.4; Goodman (1974).
"""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError, Message, ModelError
from .base import (
    ENUMERATE,
    Model,
    rate_prior,
    sample_each,
    sample_gamma,
    sample_simplices,
    sample_variances,
    sample_weights,
    tensor,
)
from .support.measurements import refuse_measurements, refuse_yes_no
from .support.spread import spread
from .support.tables import categories_of, codes_of, column_names, frame, matrix

KINDS = ("categorical", "normal", "poisson")
MOST_COLUMNS = 1_000
IF_YES_NO = Message("Take it out of {option:columns=}, so that it is categorical.")


@dataclass(frozen=True, repr=False)
class LatentClass(Model):
    """A table of answers from k classes. Every column is categorical unless `columns` says otherwise.

    >>> LatentClass(2, columns={"age": "normal"})
    LatentClass(k=2, columns=(('age', 'normal'),))
    """

    name = "latent-class"
    inputs = ("table",)
    takes_labels = True

    k: int
    columns: Any = None
    _: KW_ONLY
    concentration: float = 1.1
    probs_concentration: float = 1.1
    priors: Any = None
    """Per column: its categories; (mean, strength, df, scale) if normal; (shape, rate) if Poisson."""

    def __post_init__(self) -> None:
        if isinstance(self.columns, Mapping):
            object.__setattr__(self, "columns", [(str(name), kind) for name, kind in self.columns.items()])
        super().__post_init__()
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in self.columns or ()):
            raise ModelError(
                "columns maps names to types, as {'age': 'normal'}. To use only some columns, pass only "
                "those."
            )
        for name, kind in self.columns or ():
            if kind not in KINDS:
                raise ModelError(
                    f"Column '{name}' is given the type '{kind}'. Choose {', '.join(KINDS)}.", column=name
                )

    def _kinds(self, names: tuple[str, ...] | None, width: int) -> dict[str, str]:
        kinds = dict.fromkeys(names or map(str, range(width)), "categorical")
        for name, _ in self.columns or ():
            if name not in kinds:
                raise DataError(f"columns names '{name}', but the data have: {', '.join(kinds)}.")
        return kinds | dict(self.columns or ())

    def described(self) -> Iterator[tuple[str, str, Any]]:
        """Each column's name, type and entry in `priors`."""
        kinds = self._kinds(self.names, len(self.priors))
        return zip(kinds, kinds.values(), self.priors, strict=True)

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        if self.priors is not None:
            return {}
        table, priors = frame(data[0], self.names), []
        if table.shape[1] > MOST_COLUMNS:
            raise DataError(
                f"The data have {table.shape[1]:,} columns; the limit is {MOST_COLUMNS:,}. Choose fewer."
            )
        kinds = self._kinds(column_names(table), table.shape[1])
        for (name, kind), (_, column) in zip(kinds.items(), table.items(), strict=True):
            if kind == "categorical":
                if name not in dict(self.columns or ()):
                    refuse_measurements(column, name)
                priors.append(categories_of(column, f"'{name}'"))
            elif kind == "poisson":
                priors.append((1.1, rate_prior(matrix(column), sample_weight)["prior_rate"]))
            else:
                x = matrix(column)
                if self.k > 1:
                    refuse_yes_no(x, sample_weight, [name], IF_YES_NO)
                found = spread(x, self.k, sample_weight, [name])
                priors.append((found.mean[0], found.strength, 3.0, 3 * found.within[0]))
        return {"priors": priors}

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        table = frame(data[0], self.names, len(self.priors))
        x = torch.empty(table.shape, dtype=torch.float64)
        for cells, (name, kind, prior), (_, column) in zip(x.T, self.described(), table.items(), strict=True):
            if kind == "categorical":
                cells.copy_(codes_of(column, prior, f"'{name}'"))
            else:
                cells.copy_(matrix(column)[:, 0])
        return (x,)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return (torch.zeros(n, len(self.priors), dtype=torch.float64),)

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        columns = {}
        for (name, kind, prior), values in zip(self.described(), drawn.values(), strict=True):
            columns[name] = pd.Index(prior)[values.numpy()] if kind == "categorical" else values.numpy()
        return pd.DataFrame(columns)

    def axes(self) -> dict[str, dict[str, Any]]:
        categorical = [(name, prior) for name, kind, prior in self.described() if kind == "categorical"]
        return {
            f"{name}_probs": {"component": None, f"{name}_category": labels} for name, labels in categorical
        }

    def _column(self, name: str, kind: str, prior: Any) -> Any:
        """Draw a column's parameters, and return its distribution as a function of the class."""
        if kind == "categorical":
            probs = sample_simplices(f"{name}_probs", self.probs_concentration, self.k, len(prior))
            return lambda z: dist.Categorical(probs[z])
        if kind == "poisson":
            shape, rate = prior
            rates = sample_gamma(f"{name}_rates", shape, rate, self.k)
            return lambda z: dist.Poisson(rates[z])
        mean, strength, df, scale = tensor(prior)
        variances = sample_variances(f"{name}_variances", df, scale, self.k)
        means = sample_each(f"{name}_means", dist.Normal(mean, (variances / strength).sqrt()), self.k)
        return lambda z: dist.Normal(means[z], variances[z].sqrt())

    def program(self, x: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        columns = {name: self._column(name, kind, prior) for name, kind, prior in self.described()}
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            for (name, given_class), column in zip(columns.items(), x.T, strict=True):
                pyro.sample(f"column {name}", given_class(z), obs=column)
