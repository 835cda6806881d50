"""`Integral`: continuous latents, integrated out under each discrete state. The kinds are in `integrals/`.

To the discrete latents it is one more factor, whose rows are the units. The cells of all the continuous
latents lie end to end in one vector.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .expected import Entry
from .factor import Factor
from .point import Point
from .tensors import take_rows

MOST_MEAN_FIELD_STEPS = 500


class Conditional(NamedTuple):
    """The continuous latents' posterior, given each discrete state."""

    log_marginal: Tensor  # [batch, state, unit]
    statistics: Callable[[Tensor], tuple[list[Entry], Any]]
    """From the units' responsibilities: entries for the closed forms, and what the numerical M-step needs."""
    moments: Callable[[], tuple[Tensor, Tensor]]
    """Each cell's mean and variance, [batch, state, cell]."""
    rounding: Tensor | float = 0.0  # [batch, state]: the digits lost, in nats for each cell


Integrator = Callable[[Tensor | None], Conditional]
"""With shares [batch, state, unit], the mean-field q that all states have in common, and its bound."""


@dataclass
class Expectations:
    """The statistics of an integral itself. Those `by_row` do not add, and so are not kept for partitions."""

    first_column: Tensor  # [batch, state, 2]
    rounding: Tensor
    by_row: Any

    def __add__(self, other: "Expectations") -> "Expectations":
        return Expectations(
            self.first_column + other.first_column, self.rounding.maximum(other.rounding), None
        )


def sum_by(units: Tensor, x: Tensor, count: int) -> Tensor:
    """From [..., row or 1] to [..., unit], given each row's unit."""
    x = x.expand(*x.shape[:-1], len(units))
    if count == 1:
        return x.sum(-1, keepdim=True)
    return x.new_zeros(*x.shape[:-1], count).index_add(-1, units, x)


@dataclass(kw_only=True)
class Integral(Factor):
    """`value` describes each unit, to draw starts from and to order components by.

    As it stands it has no continuous latents, and only gathers each unit's rows, as under `z[group]`.
    """

    states: int
    cell_units: Tensor
    numbers: int
    """Roughly how many a pass holds, for one start and one state."""
    grouped: list[tuple[Factor, Tensor]] = field(default_factory=list)
    """The factors that no continuous latent feeds, but whose rows are not the units; with each row's unit."""
    is_mean_field: bool = False

    has_continuous_latents = True

    def integrator(self, point: Point, blind: bool) -> Integrator:
        """With `blind` the posterior may all but ignore the data, so that one M-step makes a start."""
        nothing = point.value.new_zeros(len(point), 1, self.units)
        return lambda _: Conditional(
            nothing, lambda _: ([], None), lambda: (nothing[..., :0], nothing[..., :0])
        )

    @property
    def algorithm(self) -> str:
        """How the latents are integrated out, and whether exactly, in words."""
        return ""

    def refine(self, point: Point, weights: Tensor | None) -> bool:
        """Integrate more finely if the likelihood has not settled at this point, and say whether it did."""
        return False

    @property
    def error(self) -> float:
        """How far the log likelihood may be from the exact one."""
        return 0.0

    def given_states(self, point: Point, others: Tensor | float = 0.0, blind: bool = False) -> Conditional:
        """`others` is the rest of each state's log joint, which only mean field needs."""
        own = [sum_by(units, factor.log_density(point), self.units) for factor, units in self.grouped]
        integrate, grouped = self.integrator(point, blind), sum(own)
        shares = None
        if self.is_mean_field and self.states > 1 and not blind:
            shares = _mean_field(
                integrate, point.value.new_zeros(len(point), self.states, self.units) + others + grouped
            )
        found = integrate(shares)
        return found._replace(log_marginal=(found.log_marginal + grouped).expand(-1, self.states, -1))

    def entries(self, point: Point, found: Conditional, weights: Tensor) -> list[Entry]:
        """Its own and those of its `factors`, under the units' responsibilities."""
        entries, by_row = found.statistics(weights)
        for factor, units in self.grouped:
            own = weights[..., units]
            entries.append(
                Entry(factor, factor.statistics(point, own), own.sum(2), own if factor.needs_rows else None)
            )
        counts = weights.sum(2)
        first = torch.stack(Factor.first_column(self, None, weights, counts), -1)
        return [Entry(self, Expectations(first, found.rounding + 0 * counts, by_row), counts, None), *entries]

    def log_density(self, point: Point) -> Tensor:
        return self.given_states(point).log_marginal

    def expected_log_density(self, point: Point, statistics: Expectations) -> Tensor:
        return point.value.new_zeros(len(point))

    def thinned(self, statistics: Expectations) -> Expectations | None:
        """Statistics that give about the same expected log density with far less work, if there are any."""
        return None

    def first_column(
        self, statistics: Expectations, weights: Tensor | None, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        return statistics.first_column[..., 0], statistics.first_column[..., 1]

    @property
    def factors(self) -> list[Factor]:
        return [self, *(factor for factor, _ in self.grouped)]

    @property
    def needs_rows(self) -> bool:
        return any(factor.needs_rows for factor, _ in self.grouped)

    @property
    def is_continuous(self) -> bool:
        return any(factor.is_continuous for factor, _ in self.grouped)

    @property
    def units(self) -> int:
        return self.value.shape[2]

    @property
    def splits(self) -> bool:
        return False

    @property
    def cost(self) -> int:
        return max(1, self.numbers // self.units)

    def take(self, index: slice | Tensor) -> Self:
        """Only the description of those units. To fit them alone, the program is run on them."""
        factor = Factor(self.name, take_rows(self.value, index, 2), None, 1, True, {}, self.log_base)
        stub: Any = Integral(**vars(factor), states=self.states, cell_units=self.cell_units[:0], numbers=0)
        return stub


def _mean_field(integrate: Integrator, others: Tensor) -> Tensor:
    """q(state) and q(latents) in turn. Their bound can have a top near each state, so start from them all."""
    best, chosen = torch.full_like(others[:, :1], -torch.inf), others.softmax(1)
    for start in torch.eye(others.shape[1], dtype=others.dtype):
        shares = start[:, None].expand_as(others)
        for _ in range(MOST_MEAN_FIELD_STEPS):
            joint = others + integrate(shares).log_marginal
            before, shares = shares, joint.softmax(1)
            if not ((shares - before).abs() > 1e-7).any():
                break
        bound = joint.logsumexp(1, keepdim=True)
        best, chosen = best.fmax(bound), shares.where(bound > best, chosen)
    return chosen
