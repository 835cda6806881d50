"""One of several categories: log p = log probs[code]. A latent's own site is such a factor too."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...distributions import safe_log
from ..core import EQUALS, Factor, Features, Point
from ..core.tensors import map_tensors, one_hot, padded, pick
from .family import Family, as_is, failure_and_success, simplex
from .multinomial import Multinomial

MOST_FEATURES = 32


@dataclass
class Categorical(Multinomial):
    """The multinomial with one trial, kept as codes so that its cost does not grow with the categories."""

    n_categories: int

    def log_density(self, point: Point) -> Tensor:
        table = self.natural(point)
        if self._is_its_state:
            return table.sum(2)
        places = self._places(table.shape[:2])
        return padded(table.flatten(2)).gather(2, places.flatten(2)).view(places.shape).sum(2)

    def statistics(self, point: Point, weights: Tensor) -> Tensor:
        weights = self.per_cell(weights)
        if self._is_its_state:
            return weights
        places = self._places(weights.shape[:2])
        counts = weights.new_zeros(*weights.shape[:2], self.n_contexts * self.n_categories + 1)
        counts.scatter_add_(2, places.flatten(2), weights.expand(places.shape).flatten(2))
        return counts[..., :-1].unflatten(2, (-1, self.n_categories))

    @cached_property
    def _is_its_state(self) -> bool:
        """A latent's own site holds just the probability of each state."""
        return not (self.is_observed or self.row_tensors()) and self.n_categories == self.value.shape[1] == 1

    def _places(self, batch_and_states: torch.Size) -> Tensor:
        """Where each code points in the flattened table. Missing codes point one past its end."""
        positions = torch.arange(self.value.shape[1], device=self.value.device)[:, None]
        contexts = positions if self.contexts is None else self.contexts
        places = contexts * self.n_categories + self.value[..., 0]
        return places.nan_to_num(self.n_contexts * self.n_categories).long().expand(*batch_and_states, -1, -1)

    @classmethod
    def build(cls, factor: Factor, width: int, by_row: dict[str, Tensor]) -> Factor | None:
        # A table has no place for a code that only some states can produce.
        return None if factor.log_base.any() else cls(**vars(factor), n_categories=width)

    def features(self, pseudo_statistics: Tensor | None) -> Features | None:
        if self.n_categories > MOST_FEATURES:
            return None
        columns, codes = torch.cartesian_prod(torch.arange(self.cost), torch.arange(self.n_categories)).T
        return Features(self, self.value[0], torch.full_like(codes, EQUALS), columns, codes)

    def first_column(
        self, statistics: Tensor, weights: Tensor | None, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        by_code = self.of_first_column(statistics)
        return (by_code * torch.arange(self.n_categories)).sum(-1), by_code.sum(-1)

    def embedding(self) -> Tensor:
        return one_hot(Factor.embedding(self), self.n_categories)

    @property
    def merge_key(self) -> object:
        probs = self.closed_form("probs")
        return self.is_observed and self.contexts is None and probs and (self.value.shape, probs.cells.shape)

    def merged(self, others: list[Any]) -> Factor:
        probs = map_tensors(lambda *tables: torch.cat(tables, 1), *(x.arguments for x in [self, *others]))
        value = _side_by_side([x.value for x in [self, *others]])
        return dataclasses.replace(self, value=value, n_contexts=value.shape[1], arguments=probs)


def _side_by_side(values: list[Tensor]) -> Tensor:
    """Joined along the positions, row by row in memory. Adjacent columns of one table need no copy."""
    first = values[0]
    states, positions, rows, _ = first.shape
    tables = {  # for each column, the table of which it would be the i-th
        (x.untyped_storage().data_ptr(), x.storage_offset() - i, x.stride(2)) for i, x in enumerate(values)
    }
    if states == positions == 1 and len(tables) == 1:
        return first.as_strided((1, len(values), rows, 1), (0, 1, first.stride(2), 1))
    return torch.cat([x.transpose(1, 2) for x in values], 2).transpose(1, 2)


def _log_prob(arguments: dict[str, Tensor], codes: Tensor) -> Tensor:
    return pick(safe_log(arguments["probs"]), codes)[..., 0]


BERNOULLI = Family(Categorical, failure_and_success, as_is, _log_prob, takes_codes=True)
CATEGORICAL = Family(Categorical, simplex, as_is, _log_prob, takes_codes=True)
