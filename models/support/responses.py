"""A response that a formula explains, in one of the families of generalised linear models."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy.special import logit
from torch import Tensor

from ...errors import DataError, ModelError
from .design import Design, refuse_missing
from .measurements import refuse_categories
from .named_columns import NamedColumns
from .tables import label, matrix

LINK_SPREAD = 3.0
"""The prior's standard deviation of a log rate or a log odds."""
NORMAL_SPREAD = 10.0
"""That of a mean, in standard deviations of the response."""


class Rows(NamedTuple):
    """A regression's arguments."""

    x: Tensor
    y: Tensor
    offset: Tensor
    trials: Tensor


def in_family(family: str, linear: Tensor, trials: Tensor, scale: Any = None) -> Any:
    """The response's distribution. `scale` is a normal's variance, or a negative binomial's dispersion."""
    if family == "normal":
        return dist.Normal(linear, scale.sqrt())
    if family == "poisson":
        return dist.Poisson(linear.exp())
    if family == "binomial":
        return dist.Binomial(trials, logits=linear)
    return dist.NegativeBinomial(scale, logits=linear - scale.log())


def residuals(rows: Rows, weights: np.ndarray) -> np.ndarray:
    """From least squares; 0 where the response is missing."""
    is_used = ~rows.y.isnan().numpy()
    x, y, roots = rows.x.numpy(), (rows.y - rows.offset).nan_to_num().numpy(), np.sqrt(weights * is_used)
    x = x / abs(x).max(0)
    return (y - x @ np.linalg.lstsq(x * roots[:, None], y * roots, rcond=None)[0]) * is_used


@dataclass(frozen=True, repr=False)
class Regression(NamedColumns):
    """The settings and the reading that the models with a `formula` share. Without one, it stands aside."""

    families: ClassVar[tuple[str, ...]] = ("normal",)

    if TYPE_CHECKING:  # each model declares them, in their own places among the arguments

        @property
        def family(self) -> str: ...

        @property
        def formula(self) -> str | None: ...

    _: KW_ONLY
    prior_mean: float | None = None
    """Of the linear predictor."""
    prior_spread: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family not in self.families:
            raise ModelError(f"There is no family {self.family!r} here. Choose {', '.join(self.families)}.")
        if self.formula is not None:
            object.__setattr__(self, "inputs", ("table",))
            object.__setattr__(self, "takes_labels", True)
        trials = getattr(self, "trials", None)
        if trials is not None and self.family != "binomial":
            raise ModelError.of("{option:trials} applies only with {option:family='binomial'}.")
        if not (isinstance(trials, str | None) or (type(trials) is int and trials > 0)):
            raise ModelError(f"trials is {trials!r}, but it must be a column's name or a whole number.")

    def _response_design(self, table: pd.DataFrame) -> Design:
        design = self.unlearnt("formula", table)
        response = design.formula.response or ""
        if response in table and table[response].dtype.kind not in "biuf":
            if self.family == "binomial" and table[response].nunique() == 2:  # the second level is a success
                return design.with_constants([response], table)
            refuse_categories(table[response])
        if response in table:
            return design
        return design.with_constants([response], table)

    def learn_regression(self, table: pd.DataFrame, weights: np.ndarray) -> tuple[dict[str, Any], Any]:
        """The designs of all its formulas and the coefficients' prior; and the model that has them."""
        first = self._response_design(table)
        is_used = ~first.response(table).isnan().numpy()
        if not (weights * is_used).any():
            raise DataError("The response has no values: every cell is missing.")
        others = [self.unlearnt(setting, table) for setting in self.formulas if setting != "formula"]
        designs = [design.learnt(table, is_used, weights) for design in (first, *others)]
        model = replace(self, designs=designs)
        _, y, offset, trials = (x.numpy()[is_used] for x in model.rows(table))
        own, spread = weights[is_used], LINK_SPREAD
        if self.family == "normal":
            centre = np.average(y - offset, weights=own)
            spread = NORMAL_SPREAD * (np.sqrt(np.average((y - offset - centre) ** 2, weights=own)) or 1)
        elif self.family == "binomial":
            centre = logit((own @ y + 0.5) / (own @ trials + 1)) - np.average(offset, weights=own)
        else:
            centre = np.log((own @ y + 0.5) / (own @ np.exp(offset - offset.max()))) - offset.max()
        found = {"names": tuple(model.named_columns), "designs": designs}
        return found | {"prior_mean": centre, "prior_spread": spread}, model

    def _trials(self, table: pd.DataFrame, is_used: np.ndarray) -> Tensor:
        given = getattr(self, "trials", None) or 1
        if not isinstance(given, str):
            return torch.full([len(table)], given, dtype=torch.float64)
        trials = matrix(table[given])[:, 0]
        if (lacks := trials.isnan().numpy() & is_used).any():
            raise refuse_missing(label([given], 0), int(lacks.argmax()))
        _check_counts(trials, given)
        return trials.nan_to_num(1)

    def rows(self, table: pd.DataFrame, is_blank: bool = False) -> Rows:
        """With `is_blank`, the responses are yet to be drawn."""
        design = self.design()
        y = torch.zeros(len(table), dtype=torch.float64) if is_blank else design.response(table)
        is_used, name = ~y.isnan().numpy(), design.formula.response or ""
        trials = self._trials(table, is_used)
        if self.family != "normal":
            _check_counts(y, name)
        if self.family == "binomial" and (over := (y > trials).numpy()).any():
            raise DataError.of(
                "'{column}' is {value:g} in row {row}, which has {most:g} trial(s). Name the column of "
                "trials with {option:trials=}, or correct the row.",
                column=name,
                row=(row := int(over.argmax())),
                value=float(y[row]),
                most=float(trials[row]),
            )
        return Rows(design.matrix(table, is_used), y, design.offset(table, is_used), trials)

    def arguments(self, table: pd.DataFrame, rows: Rows) -> tuple[Tensor, ...]:
        """The program's: the rows, and what else the model takes from the table."""
        return tuple(rows)

    def from_table(self, table: Any) -> tuple[Any, ...]:
        return super().from_table(table) if self.formula is None else (table,)

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        if self.formula is None:
            return super().encode(*data)
        table = self.table(data[0])
        return self.arguments(table, self.rows(table))

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        if self.formula is None:
            return super().blank(n, *covariates)
        table = self.given_table(n, covariates)
        return self.arguments(table, self.rows(table, is_blank=True))

    def decode(self, drawn: dict[str, Tensor], *tensors: Tensor) -> Any:
        y = super().decode(drawn, *tensors)
        levels = self.formula and dict(self.design().levels).get(self.design().formula.response)
        return pd.Index(levels)[y.astype(int)].to_numpy() if levels else y


def _check_counts(x: Tensor, name: str) -> None:
    if (wrong := ((x < 0) | (x % 1 > 0)).numpy()).any():
        raise DataError.of(
            "'{column}' is {value:g} in row {row}, but counts are whole numbers from 0. Correct it.",
            column=name,
            value=float(x[wrong.argmax()]),
            row=int(wrong.argmax()),
        )
