"""How a hidden chain reads its data: sequences in any form, or a long table with covariates and times."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...errors import DataError, ModelError
from .components import GaussianComponents
from .membership import Covariates
from .sequences import split
from .steps import Steps, ids_of, steps_of
from .tables import codes_of, column_names, frame, label, matrix

EMISSIONS = ("gaussian", "poisson", "categorical")
MOST_LAGS = 50


@dataclass(frozen=True, repr=False)
class Chain(Covariates, GaussianComponents):
    """Its program takes the steps end to end and their sequences' lengths; then past and covariates."""

    inputs = ("sequences",)

    k: int
    emission: Any = "gaussian"
    """A family for all the columns, or a dict from each column to its own."""
    lags: int = 0
    _: KW_ONLY
    sequence: str | None = None
    time: str | None = None
    categories: Any = None
    priors: Any = None
    """With a dict of emissions, each column's, as in `LatentClass`."""

    def __post_init__(self) -> None:
        if isinstance(self.emission, Mapping):
            object.__setattr__(self, "emission", [(str(name), kind) for name, kind in self.emission.items()])
        super().__post_init__()
        for kind in self.kinds.values() or [self.emission]:
            if kind not in EMISSIONS:
                raise ModelError(f"There is no emission '{kind}'. Choose {', '.join(EMISSIONS)}.")
        if both := self.kinds.keys() & self.named_columns.keys():
            raise ModelError(
                f"'{min(both)}' cannot be both an emission and a covariate or an id. Choose one."
            )
        if type(self.lags) is not int or not 0 <= self.lags <= MOST_LAGS:
            raise ModelError(f"lags is {self.lags!r}, but it must be a whole number from 0 to {MOST_LAGS}.")
        if self.lags and self.emission != "gaussian":
            raise ModelError.of("{option:lags} applies only to {option:emission='gaussian'}.")

    @property
    def kinds(self) -> dict[str, str]:
        """Each column's family, if `emission` gave them one by one."""
        is_by_column = isinstance(self.emission, tuple) and all(np.shape(x) == (2,) for x in self.emission)
        return dict(self.emission) if is_by_column else {}

    @property
    def takes_labels(self) -> bool:  # type: ignore[override]
        return "categorical" in (self.emission, *self.kinds.values())

    def sequences(self, data: Any) -> list[Any]:
        """The sequences one by one, whatever form they came in. A long table stays whole."""
        if isinstance(data, pd.DataFrame) and (self.named_columns or self.kinds):
            return [data]
        width = self.n_columns if self.emission == "gaussian" else len(self.kinds) or 1
        return split(data, width, self.takes_labels, self.categories)

    def read(self, data: Any) -> tuple[list[Any], Steps | None]:
        """The sequences that have steps; or, if settings name columns, one table and where its steps are."""
        sequences = [each for each in self.sequences(data) if not hasattr(each, "__len__") or len(each)]
        if not sequences:
            raise DataError("The data have no rows. Pass some.")
        if not self.named_columns:
            return sequences, None
        if self.sequence is not None and len(sequences) > 1:
            raise DataError("sequence tells apart the rows of one table. Join these tables, or leave it out.")
        table = pd.concat(map(self.table, sequences), ignore_index=True)
        numbers = np.arange(len(sequences)).repeat([*map(len, sequences)])
        numbers = numbers if self.sequence is None else ids_of(table[self.sequence])[0]
        return [table], steps_of(numbers, None if self.time is None else table[self.time])

    def sequence_ids(self, *data: Any) -> tuple[np.ndarray, pd.Index] | None:
        return None if self.sequence is None else ids_of(self.table(data[0])[self.sequence])

    def step_rows(self, *data: Any) -> np.ndarray | None:
        if not (self.lags or self.sequence or self.time):
            return None
        steps = self.values(*self.read(data[0]), self.names)[1]
        return np.asarray(steps.rows)[steps.after(self.lags)]

    def _cells(self, sequence: Any, names: Any, width: int | None) -> Tensor:
        if self.emission == "gaussian":
            return matrix(sequence, names, width)
        if self.emission == "poisson":
            return matrix(sequence, names, 1)[:, 0]
        if self.emission == "categorical":
            return codes_of(frame(sequence, names, 1).iloc[:, 0], self.categories, "of symbols")
        columns = zip(frame(sequence, names, len(names)).items(), names, self.priors, strict=True)
        return torch.stack(
            [
                codes_of(x, prior, label([name], 0)) if self.kinds[name] == "categorical" else matrix(x)[:, 0]
                for (_, x), name, prior in columns
            ],
            1,
        )

    def values(self, tables: list[Any], steps: Steps | None, names: Any) -> tuple[Tensor, Steps]:
        """The observations of all steps in order, from what `read` gives."""
        first = self._cells(tables[0], names, self.n_columns)
        rest = [self._cells(each, names, first.shape[-1]) for each in tables[1:]]
        x = torch.cat([first, *rest]) if rest else first  # one sequence needs no copy
        if steps is not None:
            return x[steps.rows], steps
        return x, Steps(range(len(x)), np.array([len(each) for each in (first, *rest)]))

    def names_in(self, tables: list[Any]) -> tuple[str, ...] | None:
        """The observed columns."""
        if self.names or self.kinds:
            return self.names or tuple(self.kinds)
        if self.named_columns:
            return tuple(self.observed_columns(tables[0]))
        first = column_names(tables[0])
        for names in {column_names(each) for each in tables}:
            if extra := set(names or ()) - set(first or names or ()):
                raise DataError(f"Only some sequences have the column '{min(extra)}'. Give all the same.")
        return first

    def moving_rows(self, steps: Steps) -> np.ndarray:
        """For each row, whether its covariates drive a move: those of a sequence's last step do not."""
        found = np.zeros(len(steps.rows), bool)
        found[np.asarray(steps.rows)[steps.after(self.lags)]] = True
        found[steps.rows[steps.lengths.cumsum() - 1]] = False
        return found

    def with_past(self, x: Tensor, steps: Steps) -> tuple[Tensor, Tensor]:
        """The steps that are scored, and [step, lag × column] those before, which a step must have."""
        kept = steps.after(self.lags)
        past = torch.cat([x[kept - lag] for lag in range(1, self.lags + 1)], 1)
        return x[kept].masked_fill(past.isnan().any(1, keepdim=True), torch.nan), past.nan_to_num()

    def _moves(self, table: pd.DataFrame, steps: Steps) -> Tensor:
        """For each step that is scored, the covariates of the step before."""
        w = self.design("covariates").matrix(table, self.moving_rows(steps))
        return w[steps.rows[steps.after(self.lags)]].roll(1, 0)

    def encode(self, *data: Any) -> tuple[Any, ...]:
        tables, steps = self.read(data[0])
        x, steps = self.values(tables, steps, self.names)
        lengths = torch.from_numpy(steps.lengths - self.lags)
        if not (self.lags or self.covariates):
            return x, lengths
        x, past = self.with_past(x, steps) if self.lags else (x, None)
        return x, lengths, past, self._moves(tables[0], steps) if self.covariates else None

    def blank(self, n: int, *covariates: Any) -> tuple[Any, ...]:
        """One sequence, whose past is drawn with it. A table of covariates is taken in its own order."""
        x = torch.zeros(n, self.n_columns or len(self.kinds) or 1, dtype=torch.float64)
        x, w = x[:, 0] if self.emission in ("poisson", "categorical") else x, None
        if self.covariates is not None:
            table = self.given_table(n, covariates, [self.sequence, self.time])
            w = self.design("covariates").matrix(table, np.arange(n) < n - 1).roll(1, 0)
        elif covariates:
            raise DataError(f"This chain has no covariates. Call sample({n}) with nothing more.")
        return x, torch.tensor([n]), None, w
