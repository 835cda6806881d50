"""Covariates that move the discrete latent, by a multinomial logit against its first value."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from ...errors import DataError
from ..base import sample_each, sample_weights
from .named_columns import NamedColumns


def with_reference(logits: Tensor) -> Tensor:
    """The logits of all values, from those of the second onward."""
    return torch.nn.functional.pad(logits, (1, 0))


def has_values(x: Tensor) -> np.ndarray:
    """For each row, whether any of its cells is observed."""
    return ~x.isnan().reshape(len(x), -1).all(1).numpy()


@dataclass(frozen=True, repr=False)
class Covariates(NamedColumns):
    """A model with `covariates`. Without a `formula`, the table's other columns are what it observes."""

    _: KW_ONLY
    covariates: str | None = None
    prior_logit_spread: float = 3.0

    def observed_columns(self, table: pd.DataFrame) -> list[str]:
        """Those that no setting names."""
        if not (names := self.names or [name for name in table if name not in self.named_columns]):
            raise DataError("Every column is a covariate or an id, so none is left to model. Pass more.")
        return list(names)

    def sample_logits(self, name: str, *shape: int) -> Tensor:
        """Coefficients [*shape, term] of the covariates."""
        return sample_each(name, self.design("covariates").prior(0.0, self.prior_logit_spread), *shape)


@dataclass(frozen=True, repr=False)
class Membership(Covariates):
    """Covariates of each row's class, or of each group's."""

    def bind(self, *data: Any, sample_weight: Any = None) -> Self:
        if self.learnt is not None or [*self.formulas] != ["covariates"]:
            return super().bind(*data, sample_weight=sample_weight)
        return self.bind_with_covariates(self.table(self.check_inputs(data)[0]), sample_weight)

    def bind_with_covariates(self, table: pd.DataFrame, sample_weight: Any) -> Self:
        """The priors are those of the model without covariates."""
        observed = table[self.observed_columns(table)]
        bound = replace(self, covariates=None).bind(observed, sample_weight=sample_weight)
        is_used, weights = observed.notna().any(axis=1).to_numpy(), self.weights_by_row(table, sample_weight)
        designs = [self.unlearnt("covariates", table).learnt(table, is_used, weights)]
        return replace(
            bound, covariates=self.covariates, designs=designs, learnt=(*(bound.learnt or ()), "designs")
        )

    def covariates_of(self, data: Any, observed: Tensor) -> tuple[Tensor, ...]:
        """The program's last argument [row or group, term], if there are covariates."""
        if self.covariates is None:
            return ()
        table, is_used = self.table(data, self.response_columns), has_values(observed)
        w = self.design("covariates").matrix(table, is_used)
        if (group := getattr(self, "group", None)) is None:
            return (w,)
        groups = self.groups(table).numpy()
        order = np.lexsort([~is_used, groups])
        by_group = w[order[np.unique(groups[order], return_index=True)[1]]]
        if (differs := (w != by_group[groups]).any(1).numpy() & is_used).any():
            raise DataError.of(
                "The covariates in row {row} differ from others of its '{column}'. A group has one class, so "
                "they must be constant within it. Put such a term in {option:formula}.",
                row=int(differs.argmax()),
                column=group,
            )
        return (by_group,)

    def blank_covariates(self, n: int, covariates: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """As `covariates_of`, for rows that are yet to be drawn."""
        return self.covariates_of(self.given_table(n, covariates), torch.zeros(n)) if self.covariates else ()

    def sample_membership(self, k: int, concentration: Any, w: Tensor | None) -> Any:
        """Draw `weights` or, with covariates, `membership`; and return the distribution of the class."""
        if w is None or k == 1:
            return dist.Categorical(sample_weights(k, concentration))
        return dist.Categorical(logits=with_reference(w @ self.sample_logits("membership", k - 1).T))

    def membership_axes(self, k: int) -> dict[str, dict[str, Any]]:
        """For `axes`."""
        if self.covariates is None:
            return {}
        contrasts = tuple(f"{j} vs 0" for j in range(1, k))
        return {"membership": {"contrast": contrasts, "term": self.design("covariates").terms}}
