"""Families whose log density is a sum of counts times natural parameters, plus a constant.

    binomial      (failures, successes) · (log(1 - p), log p)
    multinomial   counts · log probs
    Poisson       (x, 1) · (log rate, -rate)
    exponential   (1, x) · (log rate, -rate)

Their statistics are the expected counts. A missing cell has none, and so drops out exactly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..space import Point
from ..tensors import padded
from .factor import Factor, Live, one_hot


class Lookup(NamedTuple):
    """A table [state, context, count] of `coefficient * point.natural[cells].sum(-1) + constant`."""

    cells: Tensor
    coefficient: Tensor
    constant: Tensor

    def __call__(self, point: Point) -> Tensor:
        return self.coefficient * point.natural[:, self.cells].sum(-1) + self.constant

    def deposit(self, counts: Tensor, tally: Tensor) -> None:
        """Credit each expected count to the parameter cells behind it."""
        shares = (counts * self.coefficient)[..., None].expand(-1, *self.cells.shape)
        tally.index_add_(1, self.cells.flatten(), shares.flatten(1))


@dataclass
class Tallied(Factor):
    """A factor whose statistics are expected counts, each credited to cells through `lookup`."""

    lookup: Lookup

    def expected(self, point: Point, statistics: Tensor) -> Tensor:
        varying = self.lookup._replace(constant=torch.zeros_like(self.lookup.constant))
        return (varying(point) * statistics).flatten(1).sum(1)


@dataclass
class Counts(Tallied):
    """Each cell of the value holds the counts that multiply the natural parameters."""

    log_base: Tensor  # [state or 1, row or 1]
    measured: int | None  # for a rate, which of the two counts is the observation

    ROW_AXES: ClassVar[dict[str, int]] = {**Factor.ROW_AXES, "log_base": 1}

    def log_density(self, point: Point, live: Live) -> Tensor:
        return self.multiply(self.value, self.lookup(point)[..., None]).sum((2, 4)) + self.log_base

    def statistics(self, point: Point, live: Live, weights: Tensor) -> Tensor:
        weights = self.per_cell(weights)[..., None]
        return self.collect_products(weights, self.value, self.lookup.cells.shape[1])[..., 0, :]

    def _fraction(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Successes and trials, or the observation and its exposure."""
        if self.measured is None:
            return counts[..., 1 if counts.shape[-1] == 2 else 0 :], counts.sum(-1, keepdim=True)
        return counts[..., self.measured, None], counts[..., 1 - self.measured, None]

    def level(self, statistics: Tensor, weights: Tensor | None, counts: Tensor) -> tuple[Tensor, Tensor]:
        top, bottom = self._fraction(self.of_first_column(statistics))
        return top[..., 0], bottom[..., 0]

    def features(self) -> Tensor:
        top, bottom = self._fraction(self.value.mean(0))
        return (top / bottom).sqrt()  # the root evens out a count's variance; 0 / 0 marks a missing cell


@dataclass
class Categorical(Tallied):
    """The multinomial with one trial, kept as codes so that its cost does not grow with the categories."""

    def _places(self) -> Tensor:
        """Where each code points in the flattened table. Missing codes point one past its end."""
        _, n_contexts, n_categories = self.lookup.constant.shape
        positions = torch.arange(self.value.shape[1], device=self.value.device)[:, None]
        cells = (positions if self.contexts is None else self.contexts) * n_categories + self.value[..., 0]
        return cells.nan_to_num(n_contexts * n_categories).long()

    @cached_property
    def _shared_places(self) -> Tensor | None:
        """Kept only if every row has the same, as a latent's own site does."""
        return None if self.row_tensors() else self._places()

    def _cells(self, batch: int) -> Tensor:
        places = self._places() if self._shared_places is None else self._shared_places
        return places.expand(batch, len(self.lookup.constant), -1, -1)

    def log_density(self, point: Point, live: Live) -> Tensor:
        table, cells = padded(self.lookup(point).flatten(2)), self._cells(len(point))
        return table.gather(2, cells.flatten(2)).view(cells.shape).sum(2)

    def statistics(self, point: Point, live: Live, weights: Tensor) -> Tensor:
        cells, shape = self._cells(len(point)), self.lookup.constant.shape
        counts = weights.new_zeros(len(point), shape[0], shape[1] * shape[2] + 1)
        counts.scatter_add_(2, cells.flatten(2), self.per_cell(weights).expand(cells.shape).flatten(2))
        return counts[..., :-1].unflatten(2, shape[1:])

    def level(self, statistics: Tensor, weights: Tensor | None, counts: Tensor) -> tuple[Tensor, Tensor]:
        by_code = self.of_first_column(statistics)
        return (by_code * torch.arange(by_code.shape[-1])).sum(-1), by_code.sum(-1)

    def features(self) -> Tensor:
        return one_hot(super().features(), self.lookup.constant.shape[2])
