"""The latent class model: naive Bayes without labels.

    z ~ Categorical(weights)        the columns are independent given z

A column is categorical (`<column>_probs`), normal (`<column>_means`, `<column>_variances`) or Poisson
(`<column>_rates`). Li Hang, Statistical Learning Methods, Exercise 9.4; Goodman (1974).
"""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import torch
from torch import Tensor

from ..errors import DataError, Message, ModelError
from .base import ENUMERATE
from .support.columns import as_table, column_axes, column_prior, sample_column
from .support.measurements import refuse_measurements
from .support.membership import Membership
from .support.tables import codes_of, column_names, frame, matrix

KINDS = ("categorical", "normal", "poisson")
MOST_COLUMNS = 1_000
IF_YES_NO = Message("Take it out of {option:columns=}, so that it is categorical.")


@dataclass(frozen=True, repr=False)
class LatentClass(Membership):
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
            if kind == "categorical" and name not in dict(self.columns or ()):
                refuse_measurements(column, name)
            priors.append(column_prior(column, name, kind, self.k, sample_weight, IF_YES_NO))
        return {"priors": priors}

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        table = frame(data[0], self.names, len(self.priors))
        x = torch.empty(table.shape, dtype=torch.float64)
        for cells, (name, kind, prior), (_, column) in zip(x.T, self.described(), table.items(), strict=True):
            if kind == "categorical":
                cells.copy_(codes_of(column, prior, f"'{name}'"))
            else:
                cells.copy_(matrix(column)[:, 0])
        return x, *self.covariates_of(data[0], x)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return torch.zeros(n, len(self.priors), dtype=torch.float64), *self.blank_covariates(n, covariates)

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        return as_table(self.described(), drawn.values())

    def axes(self) -> dict[str, dict[str, Any]]:
        return column_axes(self.described()) | self.membership_axes(self.k)

    def program(self, x: Tensor, w: Tensor | None = None) -> None:
        classes = self.sample_membership(self.k, self.concentration, w)
        columns = {x[0]: sample_column(*x, self.k, self.probs_concentration) for x in self.described()}
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", classes, infer=ENUMERATE)
            for (name, given_class), column in zip(columns.items(), x.T, strict=True):
                pyro.sample(f"column {name}", given_class(z), obs=column)
