"""From a formula and a table to a design matrix, with the same levels and transforms for new rows."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy.linalg import solve_triangular
from torch import Tensor

from ...errors import DataError, InputError, Message, option_named
from .contrasts import levels_in
from .expressions import CATEGORICAL, as_floats, columns_in, evaluate, function_of, options_of
from .formulas import Formula, read
from .tables import codes_of, label

MOST_TERMS = 500
COLLINEAR = 1e-10
"""The share of a term's length that must be left once the terms before it are taken out."""


def refuse_missing(name: str, row: int) -> DataError:
    """The error for a covariate that a row needs."""
    return DataError.of(
        "The covariate {name} is missing (NaN) in row {row}. Fill it in, or drop the row.", name=name, row=row
    )


class Design(NamedTuple):
    """A formula, and all that it took from the rows that were fitted. It is saved as plain lists."""

    text: str
    setting: str
    others: tuple[str, ...] = ()
    """The columns that `.` stands for."""
    levels: Any = ()
    """(factor, its levels with the reference first), for each categorical factor."""
    states: Any = ()
    """(call, its constants), for each call such as scale(x)."""
    terms: tuple[str, ...] = ()
    """The name of each column of the matrix."""
    root: Any = ()
    """The Cholesky factor of (XᵀX / n)⁻¹."""
    constant: Any = ()
    """The coefficients that come nearest to 1 in every row."""

    @property
    def formula(self) -> Formula:
        return read(self.text, self.setting, self.others)

    @property
    def label_columns(self) -> list[str]:
        return [name for factor, _ in self.levels for name in columns_in(self.formula.factors[factor])]

    def _value(self, factor: str, table: pd.DataFrame, states: dict[str, str]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return evaluate(self.formula.factors[factor], table.__getitem__, states)
        except InputError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise DataError(f"{factor} cannot be worked out ({error}). Correct the formula.") from None

    def _numbers(self, factor: str, table: pd.DataFrame, is_used: np.ndarray, may_lack: bool = False) -> Any:
        """A factor's floats [row] or [row, column], or its codes; NaN where it has none."""
        values, levels = self._value(factor, table, dict(self.states)), dict(self.levels).get(factor)
        if levels is not None:
            values, name = pd.Series(values), label([factor], 0)
            codes_of(values[is_used], levels, name)  # only the rows that count must have known levels
            x = codes_of(values, levels, name, -1).numpy()
            x = np.where(x < 0, np.nan, x)
        else:
            x = as_floats(values)
        is_void = ~np.isfinite(x.reshape(len(x), -1)).all(1)
        if not is_void.any():
            return x
        lacks = table[columns_in(self.formula.factors[factor])].isna()
        is_missing = lacks.any(axis=1).to_numpy()
        if (wrong := is_void & is_used & ~is_missing).any():
            raise DataError.of(
                "{factor} is not a finite number in row {row}. Correct the row, or the formula.",
                factor=factor,
                row=int(wrong.argmax()),
            )
        if (wrong := is_missing & is_used).any() and not may_lack:
            row = int(wrong.argmax())
            raise refuse_missing(label([lacks.iloc[row].idxmax()], 0), row)
        return np.where(is_void, np.nan, x.T).T

    def response(self, table: pd.DataFrame) -> Tensor:
        """NaN where it is missing."""
        factor = self.formula.response or ""
        y = self._numbers(factor, table, np.ones(len(table), bool), may_lack=True)
        if y.ndim > 1:
            raise DataError(f"The response {factor} has several columns. Give it one.")
        return torch.tensor(y)

    def offset(self, table: pd.DataFrame, is_used: np.ndarray) -> Tensor:
        """The sum of the offset() terms."""
        total = sum((self._numbers(x, table, is_used) for x in self.formula.offsets), np.zeros(len(table)))
        return torch.from_numpy(np.nan_to_num(total))

    def _materialised(self, table: pd.DataFrame, is_used: np.ndarray) -> Any:
        levels, factors = dict(self.levels), {}
        for placeholder, factor in self.formula.predictors.items():
            # A row that does not count may hold anything.
            x = np.nan_to_num(self._numbers(factor, table, is_used))
            if factor in levels:
                x = pd.Series(pd.Categorical.from_codes(x.astype(int), pd.RangeIndex(len(levels[factor]))))
            factors[placeholder] = x
        rows = pd.DataFrame(index=range(len(table)))
        return self.formula.terms.get_model_matrix(rows, factors, output="numpy", na_action="ignore")

    def matrix(self, table: pd.DataFrame, is_used: np.ndarray) -> Tensor:
        """[row, term]. Only the rows that are used must have every covariate."""
        return torch.from_numpy(np.ascontiguousarray(self._materialised(table, is_used), float))

    def _term_name(self, name: str) -> str:
        """From formulaic's `_0[T.1]:_2` to `region[north]:age`."""

        def spelt(found: re.Match[str]) -> str:
            factor = self.formula.factor_at(found[1])
            if found[2] is None:
                return factor
            levels = dict(self.levels).get(factor)
            return f"{factor}[{levels[int(found[2])] if levels else int(found[2]) + 1}]"

        return "intercept" if name == "Intercept" else re.sub(r"(_\d+)(?:\[(?:T\.)?(\d+)\])?", spelt, name)

    def with_constants(self, factors: Sequence[str], table: pd.DataFrame) -> "Design":
        """With the levels and the transforms' constants that these rows give the factors."""
        levels, states = dict(self.levels), dict(self.states)
        for factor in factors:
            values, tree = self._value(factor, table, states), self.formula.factors[factor]
            is_told = function_of(tree) in CATEGORICAL
            if np.ndim(values) == 1 and (own := levels_in(pd.Series(values), label([factor], 0), is_told)):
                args, keywords = options_of(tree) if is_told else ([], {})
                levels[factor] = _reference_first(own, [*args, *keywords.values()], factor)
        return self._replace(levels=tuple(levels.items()), states=tuple(states.items()))

    def learnt(self, table: pd.DataFrame, is_used: np.ndarray, weights: np.ndarray) -> "Design":
        """The design of these rows, unless it is collinear."""
        formula, rows = self.formula, table if is_used.all() else table[is_used]
        for name in (
            x for factor in formula.predictors.values() for x in columns_in(formula.factors[factor])
        ):
            if (lacks := table[name].isna().to_numpy() & is_used).any():
                raise refuse_missing(label([name], 0), int(lacks.argmax()))
        for factor in formula.predictors.values():  # so that an error has the table's own row number
            self._value(factor, table, {})
        design = self.with_constants([*formula.predictors.values()], rows)
        sizes = {name: len(dict(design.levels).get(x, [0])) for name, x in formula.predictors.items()}
        width = sum(
            np.prod([sizes.get(x.expr, 1) for x in term.factors], dtype=float) for term in formula.terms
        )
        if not 0 < width <= MOST_TERMS:
            raise DataError(
                f"{self.text!r} has {width:,.0f} coefficients; the limits are 1 and {MOST_TERMS}."
            )
        found = design._materialised(table, is_used)
        design = design._replace(terms=tuple(map(design._term_name, found.model_spec.column_names)))
        # A row of no weight still shows that a level exists, as in a sample of long data.
        shares = weights[is_used] / (weights[is_used].sum() or 1) + 1e-12 / is_used.sum()
        return design._scaled(np.asarray(found, float)[is_used], np.sqrt(shares))

    def _scaled(self, x: np.ndarray, roots: np.ndarray) -> "Design":
        p = x.shape[1]
        r: Any = np.linalg.qr(np.c_[x, np.ones(len(x))] * roots[:, None], "r")
        r = np.vstack([r, np.zeros((p + 1 - len(r), p + 1))])
        lengths = np.linalg.norm(r, axis=0)
        for j in np.flatnonzero(abs(r.diagonal()) <= COLLINEAR * lengths)[:1].tolist():
            if j < p:
                parts = abs(solve_triangular(r[:j, :j], r[:j, j])) * lengths[:j] if j else np.zeros(0)
                causes = [self.terms[i] for i in np.flatnonzero(parts > 1e-6 * lengths[j])]
                raise DataError.of(
                    "The terms of {setting} are collinear: '{term}' {why}. Leave a term out.",
                    setting=option_named(self.setting),
                    term=self.terms[j],
                    why=Message("follows from {x}", x=", ".join(causes[:8]))
                    if causes
                    else "is 0 in every row",
                )
        inverse = solve_triangular(r[:p, :p], np.eye(p))
        root = np.transpose(np.linalg.qr(inverse.T, "r"))
        return self._replace(root=root * np.sign(root.diagonal()), constant=inverse @ r[:p, p])

    def prior(self, centre: Any, spread: Any) -> Any:
        """Zellner's g-prior: the linear predictor lies within about `spread` of `centre`, whatever the
        covariates' units and origins. `spread` may have an axis of components.
        """
        root, constant, centre, spread = (
            torch.as_tensor(x, dtype=torch.float64) for x in (self.root, self.constant, centre, spread)
        )
        return dist.MultivariateNormal(centre * constant, scale_tril=spread[..., None, None] * root)


def _reference_first(levels: tuple[Any, ...], given: list[Any], factor: str) -> tuple[Any, ...]:
    if len(given) > 1 or (given and given[0] not in levels):
        raise DataError(f"The reference in {factor} must be one of: {', '.join(map(repr, levels[:12]))}.")
    return tuple(sorted(levels, key=lambda level: level not in given))
