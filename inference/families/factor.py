"""A factor: one site of the program, as data plus tables that say which parameters feed it.

Tensors here have their axes in one order:

    batch      the starts that run side by side
    state      the joint values of the latents
    position   the cells within a row: columns, raters, members of a group
    row

A table has a `context` axis in place of the last two. Usually each position is a context. When the
parameters vary by row, as in `confusion[rater, z]`, `contexts` holds the context of every cell.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..space import Point
from ..tensors import outer

Live = dict[str, Tensor]
"""What only a run of the program can tell, by factor name."""


def take_rows(x: Tensor, index: slice | Tensor, axis: int) -> Tensor:
    """Index the row axis, unless the tensor is the same for all rows."""
    return x if x.shape[axis] == 1 else x[(*[slice(None)] * axis, index)]


@dataclass
class Factor:
    """The interface of a family: a log density, statistics that add, and their expected log density."""

    name: str
    value: Tensor  # [state or 1, position, row or 1, cell]; NaN where missing
    contexts: Tensor | None  # [position, row]
    is_observed: bool

    ROW_AXES: ClassVar[dict[str, int]] = {"value": 2, "contexts": 1}

    def log_density(self, point: Point, live: Live) -> Tensor:
        """[batch, state, row or 1], summed over positions."""
        raise NotImplementedError

    def statistics(self, point: Point, live: Live, weights: Tensor) -> Any:
        """Sufficient statistics under weights [batch, state, row]. Those of two blocks add with `+`."""
        raise NotImplementedError

    def expected(self, point: Point, statistics: Any) -> Tensor:
        """[batch]: the expected log density under the statistics' weights, up to a constant."""
        raise NotImplementedError

    def level(self, statistics: Any, weights: Tensor | None, counts: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, state]: the numerator and denominator of the mean of the first column."""
        if weights is None:
            return torch.zeros_like(counts), counts
        first = self.value[:, 0, :, 0]
        return (weights * first.nan_to_num()).sum(2), (weights * ~first.isnan()).sum(2)

    def of_first_column(self, table: Tensor) -> Tensor:
        """[batch, state, ...] from a table by context. Contexts that vary by row all count."""
        return table[:, :, 0] if self.contexts is None else table.sum(2)

    def features(self) -> Tensor:
        """[position, row, feature]: numbers by which similar rows lie close, to draw starts from."""
        return self.value.nanmean(0) if len(self.value) > 1 else self.value[0]

    @property
    def is_continuous(self) -> bool:
        """Whether it observes numbers whose density can grow without bound."""
        return False

    @property
    def is_live(self) -> bool:
        """Whether the program must run to evaluate this factor."""
        return False

    @property
    def cost(self) -> int:
        """Roughly how many numbers one row takes under one state."""
        return self.value.shape[1] * self.value.shape[3]

    def row_tensors(self) -> dict[str, tuple[Tensor, int]]:
        """The fields that vary by row, each with its row axis."""
        fields = {name: (getattr(self, name), axis) for name, axis in self.ROW_AXES.items()}
        return {name: (x, axis) for name, (x, axis) in fields.items() if x is not None and x.shape[axis] > 1}

    def take(self, index: slice | Tensor) -> Self:
        """The factor over some of its rows."""
        taken: dict[str, Any] = {n: take_rows(x, index, axis) for n, (x, axis) in self.row_tensors().items()}
        return dataclasses.replace(self, **taken)

    def per_cell(self, weights: Tensor) -> Tensor:
        """Row weights as [batch, state, 1, row], or summed if no row differs from another."""
        return (weights if self.row_tensors() else weights.sum(-1, keepdim=True))[:, :, None]

    def spread(self, table: Tensor) -> Tensor:
        """From [batch, state, context, ...] to [batch, state, position, row or 1, ...]."""
        return table[:, :, :, None] if self.contexts is None else table[:, :, self.contexts]

    def collect(self, cells: Tensor, n_contexts: int) -> Tensor:
        """The transpose of `spread`: sum the cells of each context."""
        if self.contexts is None:
            return cells.sum(3)
        table = cells.new_zeros(*cells.shape[:2], n_contexts, *cells.shape[4:])
        return table.index_add_(2, self.contexts.flatten(), cells.flatten(2, 3))

    def multiply(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Each cell's row vector times its context's matrix."""
        if vectors.shape[-1] == 1:
            return vectors * self.spread(matrices)[..., 0, :]
        if self.contexts is None:
            return vectors @ matrices
        return (vectors[..., None] * self.spread(matrices)).sum(-2)

    def collect_products(self, left: Tensor, right: Tensor, n_contexts: int) -> Tensor:
        """The sum of outer products within each context."""
        if self.contexts is None and right.shape[-1] > 1:
            return left.mT @ right
        return self.collect(outer(left, right), n_contexts)


@dataclass
class Opaque(Factor):
    """A site whose density only the program can give. It takes a numerical M-step."""

    has_density: bool
    n_categories: int
    logs: Tensor | None  # [state or 1, row or 1], if no free parameter feeds the site

    ROW_AXES: ClassVar[dict[str, int]] = {**Factor.ROW_AXES, "logs": 1}

    def log_density(self, point: Point, live: Live) -> Tensor:
        return live[self.name] if self.logs is None else self.logs.expand(len(point), -1, -1)

    def statistics(self, point: Point, live: Live, weights: Tensor) -> None:
        return None

    def features(self) -> Tensor:
        return one_hot(super().features(), self.n_categories) if self.n_categories else super().features()

    @property
    def is_continuous(self) -> bool:
        return self.has_density

    @property
    def is_live(self) -> bool:
        return self.logs is None


def one_hot(codes: Tensor, n_categories: int) -> Tensor:
    """Indicators along the last axis, NaN where the code is."""
    return (codes == torch.arange(n_categories, device=codes.device)) + 0 * codes
