"""`Factor`: one site of the program, as data plus arguments. The kinds are in `families/`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .argument import Argument
from .features import Features
from .point import Point, Request
from .tensors import outer, take_rows


class Degeneracy(NamedTuple):
    """[batch, state]: the components that rest on few rows and are very narrow, or have no spread at all."""

    thin: Tensor
    collapsed: Tensor


class Yardstick(NamedTuple):
    """What a factor needs of the whole fit to judge its components."""

    unit_weight: float  # of one row
    counts: Tensor  # [batch, cell + 1]: the weight behind each covariance
    ridge: Tensor | None
    converged: Tensor  # [batch]


@dataclass
class Factor:
    """A log density, sufficient statistics that add, and the expected log density that follows from them."""

    name: str
    value: Tensor  # [state or 1, position, row or 1, cell]; NaN where missing
    contexts: Tensor | None  # [position, row]: each cell's context; None where that is its position
    n_contexts: int
    is_observed: bool
    arguments: dict[str, Argument]
    log_base: Tensor  # [state or 1, row or 1]: the terms of the density that no parameter changes

    ROW_AXES: ClassVar[dict[str, int]] = {"value": 2, "contexts": 1, "log_base": 1}
    has_continuous_latents: ClassVar[bool] = False
    can_draw: ClassVar[bool] = True
    """Whether it honours `Point.is_drawn`."""

    @classmethod
    def build(cls, factor: "Factor", width: int, by_row: dict[str, Tensor]) -> "Factor | None":
        """From the common fields, the length of the arguments' last axis, and any design or exposure.

        None if it cannot hold these data.
        """
        raise NotImplementedError

    def log_density(self, point: Point) -> Tensor:
        """[batch, state, row or 1], summed over positions."""
        raise NotImplementedError

    def log_support(self, point: Point) -> Tensor:
        """Anything that broadcasts to `log_density`, and is impossible just where that is."""
        return self.log_density(point)

    def statistics(self, point: Point, weights: Tensor) -> Any:
        """Sufficient statistics under responsibilities [batch, state, row]. Two blocks' add with `+`."""
        raise NotImplementedError

    def expected_log_density(self, point: Point, statistics: Any) -> Tensor:
        """[batch], up to a constant."""
        raise NotImplementedError

    def credit(self, argument: str, statistics: Any, parameters: Tensor, sums: Tensor) -> None:
        """Add to sums[batch, 2, cell + 1] what the statistics say of the cells behind that argument."""

    def features(self, pseudo_statistics: Tensor | None) -> Features | None:
        """Its exponential form, if it has one. It is asked only where all rows share their parameters."""
        return None

    def arguments_by_row(self, point: Point) -> dict[str, tuple[Tensor, Tensor]]:
        """Each closed-form argument [batch, state, position, row, ...] and its scale, to test the reading."""
        found = {name: self.spread(x(point)) for name, x in self.arguments.items() if not x.request}
        return {name: (x, x + 1e-5 * (name == "probs")) for name, x in found.items()}

    # What the search and the diagnostics ask. The defaults suit discrete data.

    @property
    def is_continuous(self) -> bool:
        """Whether it observes numbers whose density can grow without bound."""
        return False

    @property
    def completes_rows(self) -> bool:
        """Whether its statistics fill in something of each row, which two equal rows need not share."""
        return self.has_continuous_latents

    @property
    def is_regression(self) -> bool:
        """Whether its embedding is a response and then the predictors."""
        return False

    def embedding(self) -> Tensor:
        """[position, row, number]: coordinates in which similar rows lie close, to draw starts from."""
        return self.value.nanmean(0) if len(self.value) > 1 else self.value[0]

    def first_column(self, statistics: Any, weights: Tensor | None, counts: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, state]: the two sums whose ratio is the first column's mean, to order components by."""
        if weights is None:
            return torch.zeros_like(counts), counts
        first = self.value[:, 0, :, 0]
        return (weights * first.nan_to_num()).sum(2), (weights * ~first.isnan()).sum(2)

    def degeneracy(
        self, point: Point, statistics: Any, weights: Tensor | None, yardstick: Yardstick
    ) -> Degeneracy | None:
        """Which components are spikes, and not real groups."""
        return None

    # What all factors share.

    def closed_form(self, name: str) -> Any:
        """The argument of that name, if there is one and its parameters have a closed-form update."""
        argument = self.arguments.get(name)
        return None if argument is None or argument.request else argument

    @property
    def requests(self) -> list[Request]:
        """What the program must compute for it."""
        return [argument.request for argument in self.arguments.values() if argument.request]

    @property
    def needs_rows(self) -> bool:
        """Whether the M-step must go back to the rows, and not just to the statistics."""
        return any(argument.needs_rows for argument in self.arguments.values())

    @property
    def splits(self) -> bool:
        """Whether `take` gives a factor that can be fitted."""
        return not self.needs_rows

    @property
    def factors(self) -> list["Factor"]:
        """Itself, and any within it that have statistics of their own."""
        return [self]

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

    @property
    def merge_key(self) -> object:
        """Factors with the same true key are quicker as one."""
        return None

    def merged(self, others: list[Any]) -> "Factor":
        """One factor with the positions of all."""
        raise NotImplementedError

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

    def of_first_column(self, table: Tensor) -> Tensor:
        """[batch, state, ...] from a table by context. Contexts that vary by row all count."""
        return table[:, :, 0] if self.contexts is None else table.sum(2)
