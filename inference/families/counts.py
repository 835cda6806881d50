"""Families whose log density is a sum of counts times natural parameters, plus a constant.

    binomial      (failures, successes) · (log(1 - p), log p)
    multinomial   counts · log probs
    Poisson       (x, 1) · (log rate, -rate)
    exponential   (1, x) · (log rate, -rate)

Their statistics are the expected counts. A missing cell has none, and so drops out exactly.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..space import Point
from ..tensors import ratio
from .factor import Factor, Live, one_hot


class Lookup(NamedTuple):
    """A table [state, context, count] of `coefficient * point.natural[index].sum(-1) + constant`."""

    index: Tensor
    coefficient: Tensor
    constant: Tensor

    def __call__(self, point: Point) -> Tensor:
        return self.coefficient * point.natural[:, self.index].sum(-1) + self.constant

    def deposit(self, counts: Tensor, tally: Tensor) -> None:
        """Credit each expected count to the parameter cells behind it."""
        shares = (counts * self.coefficient)[..., None].expand(-1, *self.index.shape)
        tally.index_add_(1, self.index.flatten(), shares.flatten(1))


@dataclass
class Counts(Factor):
    lookup: Lookup
    log_base: Tensor  # [state or 1, row or 1]

    ROW_AXES: ClassVar[dict[str, int]] = {**Factor.ROW_AXES, "log_base": 1}

    def log_density(self, point: Point, live: Live) -> Tensor:
        return self.multiply(self.value, self.lookup(point)[..., None]).sum((2, 4)) + self.log_base

    def statistics(self, point: Point, live: Live, weights: Tensor) -> Tensor:
        weights = self.per_cell(weights)[..., None]
        return self.collect_products(weights, self.value, self.lookup.index.shape[1])[..., 0, :]

    def features(self) -> Tensor:
        counts = self.value.mean(0)
        present = counts.sum(-1, keepdim=True) > 0
        if self.lookup.index.shape[2] != 2:
            return ratio(counts, counts.sum(-1, keepdim=True)).where(present, torch.nan)
        # The angle between the two counts: successes against failures, or events against exposure.
        roots = counts.sqrt()
        scale = ratio(roots[..., 1:].mean(), roots[..., :1].mean())
        return torch.atan2(roots[..., 1:], roots[..., :1] * scale).where(present, torch.nan)


@dataclass
class Categorical(Factor):
    """The multinomial with one trial, kept as codes so that its cost does not grow with the categories."""

    lookup: Lookup

    def _cells(self, batch: int) -> Tensor:
        """Where each code points in the flattened table. Missing codes point one past its end."""
        states, n_contexts, n_categories = self.lookup.constant.shape
        positions = torch.arange(self.value.shape[1], device=self.value.device)[:, None]
        cells = (positions if self.contexts is None else self.contexts) * n_categories + self.value[..., 0]
        return cells.nan_to_num(n_contexts * n_categories).long().expand(batch, states, -1, -1)

    def log_density(self, point: Point, live: Live) -> Tensor:
        table, cells = torch.nn.functional.pad(self.lookup(point).flatten(2), (0, 1)), self._cells(len(point))
        return table.gather(2, cells.flatten(2)).view(cells.shape).sum(2)

    def statistics(self, point: Point, live: Live, weights: Tensor) -> Tensor:
        cells, shape = self._cells(len(point)), self.lookup.constant.shape
        counts = weights.new_zeros(len(point), shape[0], shape[1] * shape[2] + 1)
        counts.scatter_add_(2, cells.flatten(2), self.per_cell(weights).expand(cells.shape).flatten(2))
        return counts[..., :-1].unflatten(2, shape[1:])

    def features(self) -> Tensor:
        return one_hot(super().features(), self.lookup.constant.shape[2])
