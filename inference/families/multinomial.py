"""Counts of outcomes: log p = counts · log probs + a constant. The binomial has two outcomes.

The statistics are the expected counts. A missing cell has none, and so drops out exactly.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...distributions import safe_log
from ..core import VALUE, Factor, Features, Point
from ..core.tensors import has_nan, unbroadcast
from .family import Arguments, Family, as_is, failure_and_success, simplex


@dataclass
class Multinomial(Factor):
    """Each cell of the value is a count, which multiplies one natural parameter."""

    def natural(self, point: Point) -> Tensor:
        """[batch, state, context, count]."""
        return self.arguments["probs"].log(point)

    def log_density(self, point: Point) -> Tensor:
        return self.multiply(self.value, self.natural(point)[..., None]).sum((2, 4)) + self.log_base

    def statistics(self, point: Point, weights: Tensor) -> Tensor:
        counts = self.collect_products(self.per_cell(weights)[..., None], self.value, self.n_contexts)
        return counts[..., 0, :]

    def expected_log_density(self, point: Point, statistics: Tensor) -> Tensor:
        return (self.natural(point) * statistics).flatten(1).sum(1)

    def credit(self, argument: str, statistics: Tensor, parameters: Tensor, sums: Tensor) -> None:
        if probs := self.closed_form(argument):
            probs.add(statistics, sums)

    @classmethod
    def build(cls, factor: Factor, width: int, by_row: dict[str, Tensor]) -> Factor | None:
        if has_nan(factor.value):
            factor.value = factor.value.where(~factor.value.isnan().any(-1, keepdim=True), 0)
        return cls(**vars(factor))

    def features(self, pseudo_statistics: Tensor | None) -> Features | None:
        columns = torch.arange(self.cost)
        return Features(self, self.value[0], torch.full_like(columns, VALUE), columns, columns)

    def fraction(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Successes and trials."""
        return counts[..., 1 if counts.shape[-1] == 2 else 0 :], counts.sum(-1, keepdim=True)

    def first_column(
        self, statistics: Tensor, weights: Tensor | None, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        top, bottom = self.fraction(self.of_first_column(statistics))
        return top[..., 0], bottom[..., 0]

    def embedding(self) -> Tensor:
        top, bottom = self.fraction(self.value.mean(0))
        return (top / bottom).sqrt()  # the root evens out a count's variance; 0 / 0 marks a missing cell


def log_prob(arguments: Arguments, counts: Tensor) -> Tensor:
    return (counts * safe_log(arguments["probs"])).sum(-1)


def _with_coefficient(distribution: Any, counts: Tensor) -> tuple[Tensor, Tensor]:
    return counts, (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)


def _failures_and_successes(distribution: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    failures = unbroadcast(distribution.total_count) - x
    return _with_coefficient(distribution, torch.stack([failures, x.expand_as(failures)], -1))


BINOMIAL = Family(Multinomial, failure_and_success, _failures_and_successes, log_prob)
MULTINOMIAL = Family(Multinomial, simplex, _with_coefficient, log_prob)
ONE_HOT = Family(Multinomial, simplex, as_is, log_prob)
