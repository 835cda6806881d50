"""What the models share whose settings name columns of one table: formulas, groups and trials."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...errors import DataError, ModelError, option_named
from ..base import Model
from .design import Design
from .formulas import EXAMPLES, Formula, read
from .ratings import items_of
from .spread import row_weights
from .tables import column_names, frame

IDS = ("group", "sequence", "time")


@dataclass(frozen=True, repr=False)
class NamedColumns(Model):
    """A model with some of the settings formula, random, covariates, group, sequence, time and trials."""

    designs: Any = field(default=None, kw_only=True)
    """For each formula, the fields of its `Design`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in (*EXAMPLES, *IDS):
            if not isinstance(value := getattr(self, setting, None), str | None):
                wanted = f"text, as {EXAMPLES[setting]!r}" if setting in EXAMPLES else "a column's name"
                raise ModelError(f"{setting} must be {wanted}, not of type {type(value).__name__}.")
        self.formulas  # noqa: B018  (a formula is checked as soon as it is given or loaded)

    @property
    def formulas(self) -> dict[str, Formula]:
        """By setting."""
        given = {
            name: read(text, name) for name in EXAMPLES if (text := getattr(self, name, None)) is not None
        }
        return given | {own[1]: Design(*own).formula for own in self.designs or ()}

    def design(self, setting: str = "formula") -> Design:
        """Of a bound model."""
        return next(Design(*own) for own in self.designs if own[1] == setting)

    @property
    def named_columns(self) -> dict[str, str]:
        named: dict[str, str] = {}
        for setting, formula in self.formulas.items():
            named |= {name: named.get(name, setting) for name in formula.columns}
        others = {getattr(self, setting, None): setting for setting in ("trials", *IDS)}
        return named | {name: setting for name, setting in others.items() if isinstance(name, str)}

    def table(self, data: Any, optional: Any = ()) -> pd.DataFrame:
        """A table that has every named column, also those that came in its index."""
        table = frame(data)
        names = column_names(table) or ()
        table = table.set_axis(names, axis=1) if names else table
        for name, setting in self.named_columns.items():
            if name not in names and name in table.index.names:
                table = table.assign(**{name: table.index.get_level_values(name)})
            elif name not in names and name not in optional:
                raise DataError.of(
                    "{setting} names the column '{column}', but the data have {others}.",
                    setting=option_named(setting),
                    column=name,
                    others=f"only: {', '.join(names[:20])}" if names else "no names. Pass a DataFrame",
                )
        return table.reset_index(drop=True)

    def unlearnt(self, setting: str, table: pd.DataFrame) -> Design:
        """A setting's design, with its `.` settled: the columns that are not the response or an id."""
        formulas, others = self.formulas, []
        if formulas[setting].has_dot:
            if "formula" not in formulas:
                raise ModelError("Beside observed columns, '.' has no meaning. Name each covariate.")
            taken = [*self.response_columns, *(getattr(self, x, None) for x in ("trials", *IDS))]
            others = [name for name in table if name not in taken]
        return Design(getattr(self, setting), setting, tuple(others))

    @property
    def response_columns(self) -> list[str]:
        """Those on the left of the formula."""
        return self.formulas["formula"].response_columns if "formula" in self.formulas else []

    @property
    def label_columns(self) -> list[str]:
        """Those that were fitted as categories."""
        return [name for own in self.designs or () for name in Design(*own).label_columns]

    def id_columns(self, table: Any) -> tuple[int, ...]:
        ids = [getattr(self, setting, None) for setting in IDS]
        return tuple(j for j, name in enumerate(column_names(table) or ()) if name in ids)

    def units(self, *data: Any) -> np.ndarray | None:
        if (group := getattr(self, "group", None)) is None:
            return None
        table = self.table(data[0], self.response_columns)
        places = items_of(table[group])[0]
        if (places < 0).any():
            has_value = table.filter(self.named_columns).notna().any(axis=1).to_numpy()
            if (lacking := (places < 0) & has_value).any() or not has_value.any():
                raise DataError.of(
                    "Row {row} lacks its '{column}'. Fill it in, or drop the row.",
                    row=int(lacking.argmax()),
                    column=group,
                )
        return places

    def unit_ids(self, *data: Any) -> pd.Index | None:
        group = getattr(self, "group", None)
        return None if group is None else items_of(self.table(data[0], self.response_columns)[group])[1]

    def groups(self, table: pd.DataFrame) -> Tensor:
        """Each row's group. A blank row has none, and adds nothing to the first."""
        return torch.from_numpy(np.asarray(self.units(table)).clip(min=0))

    def weights_by_row(self, table: pd.DataFrame, sample_weight: Any) -> np.ndarray:
        """A row has its group's weight."""
        if sample_weight is None or (units := self.units(table)) is None:
            return row_weights(sample_weight, len(table))
        return row_weights(sample_weight, units.max() + 1)[units]

    def given_table(self, n: int, covariates: tuple[Any, ...], unneeded: Any = ()) -> pd.DataFrame:
        """The table that `sample` draws for."""
        optional = [*self.response_columns, *unneeded]
        needed = [name for name in self.named_columns if name not in optional]
        if not needed and not covariates:
            return pd.DataFrame({"": np.zeros(n)})
        if len(covariates) != 1 or len(frame(covariates[0])) != n:
            raise DataError(f"The draws depend on {', '.join(needed)}. Call sample(n, table), with n rows.")
        return self.table(covariates[0], optional)
