"""Events over an exposure: log p = events · log rate - exposure · rate + a constant.

A Poisson count is x events in an exposure of 1. An exponential wait is 1 event in an exposure of x.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...distributions import safe_log
from ..core import Factor, Point
from ..core.tensors import unbroadcast
from .family import Arguments, Family
from .multinomial import Multinomial


@dataclass
class Poisson(Multinomial):
    """The cells of the value are (events, exposure), and the statistics their expected totals."""

    def natural(self, point: Point) -> Tensor:
        rate = self.arguments["rate"]
        return torch.stack([rate.log(point), -rate(point)], -1)

    def credit(self, argument: str, statistics: Tensor, parameters: Tensor, sums: Tensor) -> None:
        if rate := self.closed_form(argument):
            events, exposure = statistics.unbind(-1)
            rate.add(events, sums)
            rate.add(exposure * rate.multiplier, sums, 1)

    @classmethod
    def build(cls, factor: Factor, width: int, by_row: dict[str, Tensor]) -> Factor | None:
        if (exposure := by_row.get("exposure")) is not None:
            factor.log_base = factor.log_base + (factor.value[..., 0] * safe_log(exposure)).nansum(1)
            factor.value = factor.value * torch.stack([torch.ones_like(exposure), exposure], -1)
        return super().build(factor, width, by_row)

    def fraction(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        return counts[..., :1], counts[..., 1:]


@dataclass
class Exponential(Poisson):
    """The same, but for what was measured."""

    def fraction(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        return counts[..., 1:], counts[..., :1]


def _rate(distribution: Any) -> Arguments:
    return {"rate": unbroadcast(distribution.rate)}


def _log_prob(arguments: Arguments, cells: Tensor) -> Tensor:
    return cells[..., 0] * safe_log(arguments["rate"]) - cells[..., 1] * arguments["rate"]


POISSON = Family(Poisson, _rate, lambda _, x: (torch.stack([x, 1 + 0 * x], -1), -(x + 1).lgamma()), _log_prob)
EXPONENTIAL = Family(Exponential, _rate, lambda _, x: (torch.stack([1 + 0 * x, x], -1), None), _log_prob)
