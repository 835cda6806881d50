"""A regression that is given X and y, or one table, and no formula."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...errors import DataError, Message
from ..base import Model, tensor
from .contrasts import design, design_names, levels_of
from .design import refuse_missing
from .measurements import refuse_categories, refuse_yes_no
from .spread import row_weights, spread, stride_for
from .tables import by_name, column_names, frame, label, matrix

MOST_COEFFICIENTS = 2_000
RESPONSES = ("y", "response", "target", "outcome")
IF_YES_NO = Message(
    "A regression needs a measured response. If this is one, give {option:prior_scale} and "
    "{option:method='map-em'}."
)


def response_among(names: Sequence[str]) -> str:
    """The column with a response's usual name, or else the last."""
    found = [name for name in names if name.strip().casefold() in RESPONSES]
    if not found or names[-1] in found:
        return names[-1]
    if names[-1].casefold() == "z" and {"x", "y"} <= {name.casefold() for name in names}:  # coordinates?
        found.append(names[-1])
    if len(found) > 1:
        raise DataError.of(
            "The response could be '{first}' or '{second}'. Say which, with {option:response=}.",
            first=found[0],
            second=found[1],
        )
    return found[0]


def _check_lengths(x: Any, y: Any) -> None:
    if len(x) != len(y):
        raise DataError(f"X has {len(x)} rows but y has {len(y)}. Give one response for each row.")


@dataclass(frozen=True, repr=False)
class Predictors(Model):
    """Reads the predictors and the response, and scales a normal-inverse-gamma prior to them."""

    if TYPE_CHECKING:  # the model declares it, in its own place among the arguments

        @property
        def k(self) -> int: ...

    _: KW_ONLY
    prior_mean: float | None = None
    prior_strength: float | None = None
    prior_df: float = 3.0
    prior_scale: float | None = None
    x_mean: Any = None
    x_variance: Any = None
    response: str | None = None
    """The response's name. In one table it is by default y, response, target or outcome, or else the last."""
    levels: Any = None
    """For each column of X, its levels with the reference first, or None. None if X has only numbers."""

    @property
    def predictors(self) -> tuple[str, ...] | None:
        """The name of each slope, if X had names or categories."""
        names = self.names or (self.levels and [f"x{j}" for j in range(len(self.levels))])
        return design_names(names, self.levels) if names else None

    def from_table(self, table: Any) -> tuple[Any, ...]:
        table = frame(table, (*self.names, self.response) if self.names and self.response else None)
        names = column_names(table) or ()
        others = [name for name in names if name not in (self.names or ())]
        if table.shape[1] < 2 or (names and not others):
            return (table,)
        if not names:
            return table.iloc[:, :-1], table.iloc[:, -1].rename(None)
        if self.response and self.response not in names and not self.learnt:
            raise DataError(f"response is '{self.response}', but the data have: {', '.join(names[:12])}.")
        response = self.response if self.response in names else response_among(others)
        predictors = self.names or [name for name in names if name != response]
        return by_name(table, predictors), table.iloc[:, names.index(response)]

    def _learn_columns(self, x: Any, y: Any) -> dict[str, Any]:
        """The response, the predictors and their levels. X may be a whole table, response included."""
        values, (response,) = self._responses(y).numpy(), column_names(y) or (None,)
        refuse_categories(y)
        table, is_used = frame(x, self.names), ~np.isnan(values)
        _check_lengths(table, values)
        if not is_used.any():
            raise DataError("The response has no values: every cell is missing.")
        names = column_names(table)
        if names and len(names) > 1 and response in names:
            own = table.iloc[:, names.index(response)]
            if np.array_equal(own.to_numpy(na_value=np.nan)[is_used], values[is_used]):
                names = tuple(name for name in names if name != response)
                table = by_name(table, names)
        levels = self.levels or levels_of(table if is_used.all() else table[is_used])
        return {"names": names, "response": response, "levels": levels}

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        columns = self._learn_columns(*data)
        width = frame(data[0], columns["names"]).shape[1] + sum(
            len(x) - 2 for x in columns["levels"] or () if x
        )
        if self.k * (width + 1) > MOST_COEFFICIENTS:
            raise DataError(
                f"The lines have over {MOST_COEFFICIENTS:,} coefficients, the limit. Use fewer columns."
            )
        model = replace(self, **columns)
        x, y = model.encode(*data)
        if not (is_used := ~y.isnan()).all():
            x, y, sample_weight = x[is_used], y[is_used], row_weights(sample_weight, len(y))[is_used.numpy()]
        for j in (x[0] == y[0]).nonzero()[:, 0].tolist():
            if x[:, j].equal(y):
                raise DataError(
                    f"Column {label(model.predictors, j)} of X is the response itself. Leave it out."
                )
        if self.k > 1 and self.prior_scale is None:
            refuse_yes_no(y[:, None], sample_weight, [columns["response"] or "y"], IF_YES_NO)
        predictors, response = spread(x, 1, sample_weight), spread(y[:, None], 1, sample_weight)
        rows = slice(None, None, stride_for(len(y)))
        weights, centred = row_weights(sample_weight, len(y))[rows], y[rows].numpy() - response.mean
        roots = np.sqrt(weights)
        standardised = (x[rows].numpy() - predictors.mean) / np.sqrt(predictors.variance)
        terms = np.c_[np.ones(len(centred)), standardised]
        line = np.linalg.lstsq(terms * roots[:, None], centred * roots, rcond=None)[0]
        within = spread(tensor(centred - terms @ line)[:, None], self.k, weights).within[0]
        within = max(within, 1e-12 * response.variance[0])
        return columns | {
            "prior_mean": response.mean[0],
            "prior_strength": response._replace(within=within).strength,
            "prior_scale": self.prior_df * within,
            "x_mean": predictors.mean,
            "x_variance": predictors.variance,
        }

    def _responses(self, y: Any) -> Tensor:
        return matrix(y, [self.response] if self.names and self.response else None, 1)[:, 0]

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        y = self._responses(data[1])
        if self.levels is None:
            x = matrix(data[0], self.names, None if self.x_mean is None else len(self.x_mean))
            _check_lengths(x, y)
        else:
            table = frame(data[0], self.names, len(self.levels))
            _check_lengths(table, y)
            x = design(table, self.levels, ~y.isnan().numpy())
        if not x.sum().isnan():
            return x, y
        if len(lacking := (x.isnan() & ~y.isnan()[:, None]).nonzero()):
            row, column = lacking[0].tolist()
            name = label(self.predictors or column_names(data[0]), column)
            raise refuse_missing(name, row)
        # Without its response a row counts for nothing, whatever stands for its covariates.
        return x.where(~x.isnan(), tensor(self.x_mean or 0)), y

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        if len(covariates) != 1:
            raise DataError("A regression draws y given X. Call sample(n, X), with n rows in X.")
        return self.encode(covariates[0], torch.zeros(n))
