"""Counts whose logits or log rates are affine in real parameters: logistic, softmax and Poisson regression.

The statistics are the gradient and the curvature of the expected log density in the coefficients. They add,
as sufficient statistics do, and `updates/newton.py` makes the M-step of them.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from ..core import Factor, Point
from ..core.tensors import FLOAT, distinct, fingerprints, one_hot, tensors_in

LARGEST_LOG = 300.0


@dataclass
class Expansion:
    """[batch, table, position, ...], about `coefficients` [1 + column, logit]."""

    coefficients: Tensor
    gradient: Tensor
    curvature: Tensor  # [1 + column, logit, 1 + column, logit]
    gram: Tensor  # [1 + column, 1 + column]: of the design, weighted by the trials or the rows
    first_column: Tensor  # [batch, state, 2]

    def __add__(self, other: "Expansion") -> "Expansion":
        sums = (x + y for x, y in zip([*vars(self).values()][1:], [*vars(other).values()][1:], strict=True))
        return Expansion(self.coefficients, *sums)


@dataclass
class Linked(Factor):
    """States with the same coefficients and offsets share a table. A kind gives its link."""

    design: Tensor  # [position, 1 + column, row], centred and scaled
    offset: Tensor  # [table, position, row or 1, outcome]
    reach: Tensor  # [position, 1 + column]: the largest size of each column
    tables: Tensor  # of each state
    leaders: Tensor  # a state of each table

    ROW_AXES: ClassVar[dict[str, int]] = {**Factor.ROW_AXES, "design": 2, "offset": 2}

    def natural(self, linear: Tensor) -> Tensor:
        """What each cell of the value multiplies, as [batch, table, position, cell, row]."""
        raise NotImplementedError

    def derivatives(self, natural: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In each row's logits: the gradient, the curvature [logit × logit], and the row's weight."""
        raise NotImplementedError

    def fraction(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The two sums whose ratio is the mean, from counts [..., cell]."""
        raise NotImplementedError

    def range_of(self, change: Tensor) -> Tensor:
        """[batch]: a bound on how far this change of coefficients moves any row's logits apart."""
        raise NotImplementedError

    @property
    def affine(self) -> Any:
        return next(iter(self.arguments.values()))

    def coefficients(self, point: Point) -> Tensor:
        return self.affine(point)[:, self.leaders]

    def _natural(self, point: Point) -> Tensor:
        return self.natural(self.coefficients(point).mT @ self.design)

    @cached_property
    def _counts(self) -> Tensor:
        return self.value.mT.contiguous()

    @cached_property
    def _is_own_site(self) -> bool:
        """Each state then holds one outcome, which can be picked."""
        return (
            not self.is_observed
            and self.value.shape[1] == self.value.shape[2] == 1
            and bool((self.value.sum(-1) == 1).all())
        )

    def log_density(self, point: Point) -> Tensor:
        natural = self._natural(point)
        if self._is_own_site:
            return natural[:, self.tables, 0, self.value[:, 0, 0].argmax(-1)]
        return (natural[:, self.tables] * self._counts).sum((2, 3)) + self.log_base

    def statistics(self, point: Point, weights: Tensor) -> Expansion:
        natural = self._natural(point)
        by_state = weights[:, :, None, None] * self._counts
        counts = torch.zeros_like(natural)
        for state, table in enumerate(self.tables.tolist()):
            counts[:, table] += by_state[:, state]
        gradient, curvature, rows = self.derivatives(natural, counts)
        width, logits = self.design.shape[1], gradient.shape[-2]
        products = self._grams(torch.cat([curvature, rows], -2))
        curvature = products[..., :-1, :].unflatten(-2, (logits, logits)).unflatten(-1, (width, width))
        first = torch.stack(self.fraction(by_state[:, :, 0].sum(-1)), -1)
        gram = products[..., -1, :].unflatten(-1, (width, width))
        return Expansion(
            self.coefficients(point),
            self.design @ gradient.mT,
            curvature.permute(0, 1, 2, 5, 3, 6, 4),
            gram,
            first,
        )

    def _grams(self, weights: Tensor) -> Tensor:
        """Σ w x xᵀ, flat, for weights [..., position, weight, row]; by the way with the smaller product."""
        x = self.design
        if weights[..., 0, :, 0].numel() > x.shape[1]:
            return weights @ (x[:, :, None] * x[:, None]).flatten(1, 2).mT
        weighted = (weights[..., None, :] * x[:, None]).flatten(-3, -2)
        return (weighted @ x.mT).unflatten(-2, (weights.shape[-2], -1)).flatten(-2)

    def expected_log_density(self, point: Point, statistics: Expansion) -> Tensor:
        """To second order, which is all that a gradient or an information needs."""
        change = self.coefficients(point) - statistics.coefficients
        bend = (statistics.curvature * change[:, :, :, None, None]).sum((-2, -1))
        return ((statistics.gradient - bend / 2) * change).flatten(1).sum(1)

    @classmethod
    def build(cls, factor: Factor, width: int, by_row: dict[str, Tensor]) -> Factor | None:
        offset, (states, positions) = by_row["offset"], next(iter(factor.arguments.values())).cells.shape[:2]  # type: ignore[attr-defined]
        if "codes" in by_row:
            factor.value = one_hot(
                by_row["codes"] if not factor.is_observed else factor.value, offset.shape[-1]
            )
        factor.value = factor.value.where(~factor.value.isnan().any(-1, keepdim=True), 0).expand(
            -1, positions, -1, -1
        )
        design = torch.nn.functional.pad(by_row["design"], (1, 0), value=1.0).mT.contiguous()
        offset = offset.expand(states, positions, -1, -1)
        summaries = [
            *tensors_in(factor.arguments),
            (offset * torch.arange(1, offset.shape[2] + 1).sqrt()[:, None]).sum(2),
        ]
        leaders, tables = distinct(
            fingerprints(x for table in summaries for x in table.flatten(1).T.contiguous())
        )
        return cls(
            **vars(factor),
            design=design.expand(positions, -1, -1),
            offset=offset[leaders],
            reach=design.abs().amax(2).expand(positions, -1),
            tables=tables,
            leaders=leaders,
        )

    def closed_form(self, name: str) -> None:
        return None

    def arguments_by_row(self, point: Point) -> dict[str, tuple[Tensor, Tensor]]:
        """Where the logits are large, so is their rounding."""
        (name,), natural = self.arguments, self._natural(point)[:, self.tables].mT
        sizes = (self.affine.matrix.abs().flatten(2, 3) @ point.cells.abs().T[self.affine.cells]).unflatten(
            2, self.affine.matrix.shape[2:4]
        )
        size = (sizes.sum(3)[..., 0] * self.reach).sum(-1)[None, :, :, None, None]
        if name == "rate":
            rate = natural[..., 0].exp()
            overflows = (natural[..., 0] + 1e-9 * size[..., 0]).amax(1, keepdim=True) > LARGEST_LOG
            return {name: (rate, (10 * rate * (1 + size[..., 0]) + 1e-100).masked_fill(overflows, math.inf))}
        probs = (natural.exp() * self.value).sum(-1, keepdim=True) if self._is_own_site else natural.exp()
        return {name: (probs, 10 * (probs + 1e-5) * (1 + size))}

    @property
    def cost(self) -> int:
        return self.value.shape[1] * (self.offset.shape[-1] + self.design.shape[1])

    @property
    def is_regression(self) -> bool:
        return self.is_observed

    def embedding(self) -> Tensor:
        top, bottom = self.fraction(self.value.mean(0))
        return torch.cat([(top / bottom).sqrt()[..., None], self.design[:, 1:].mT], -1)

    def first_column(
        self, statistics: Expansion, weights: Tensor | None, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        return statistics.first_column[..., 0], statistics.first_column[..., 1]


@dataclass
class Softmax(Linked):
    """probs = softmax(offset + (0, design · coefficients)). With two outcomes it is the logistic."""

    def natural(self, linear: Tensor) -> Tensor:
        logits = torch.nn.functional.pad(linear, (0, 0, 1, 0)) + self.offset.mT
        return logits.log_softmax(-2).clamp(min=IMPOSSIBLE)

    def derivatives(self, natural: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        trials, probs = counts.sum(-2, keepdim=True), natural[..., 1:, :].clamp(min=-LARGEST_LOG).exp()
        expected = trials * probs
        curvature = expected[..., None, :] * (
            torch.eye(probs.shape[-2], dtype=FLOAT, device=probs.device)[..., None] - probs[..., None, :, :]
        )
        return counts[..., 1:, :] - expected, curvature.flatten(-3, -2), trials

    def fraction(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        return (counts * torch.arange(counts.shape[-1], device=counts.device)).sum(-1), counts.sum(-1)

    def range_of(self, change: Tensor) -> Tensor:
        change = torch.nn.functional.pad(change, (1, 0))
        return (
            ((change[..., None] - change[..., None, :]).abs() * self.reach[..., None, None])
            .sum(3)
            .flatten(1)
            .amax(1)
        )


@dataclass
class LogLinear(Linked):
    """rate = exp(offset + design · coefficients). The cells of the value are (events, exposure)."""

    def natural(self, linear: Tensor) -> Tensor:
        logs = linear + self.offset.mT
        return torch.cat([logs, -logs.clamp(-LARGEST_LOG, LARGEST_LOG).exp()], -2)

    def derivatives(self, natural: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        events, exposure = counts.chunk(2, -2)
        expected = -exposure * natural[..., 1:, :]
        return events - expected, expected, (exposure > 0) * exposure

    def fraction(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        return counts[..., 0], counts[..., 1]

    def range_of(self, change: Tensor) -> Tensor:
        return (change.abs() * self.reach[..., None]).sum(3).flatten(1).amax(1)
