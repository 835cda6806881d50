"""A part of a model: factors over latents, independent of the other parts. And the reference pass over it."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distributions import IMPOSSIBLE
from .families.counts import Categorical, Lookup
from .families.factor import Factor, Live, take_rows
from .latents.chain import Chain
from .latents.graph import Graph
from .latents.mixture import Latents, Mixture, Posterior, Potentials
from .space import Point
from .tensors import FLOAT, distinct, fingerprints, same

BLOCK_CELLS = 2**19
"""How many numbers the widest array of a block holds, so that a block stays in cache."""
FEWEST_BLOCK_ROWS = 128
ALL_BUT_IMPOSSIBLE = IMPOSSIBLE / 1e10
"""A log density below this holds an impossible event, even if under a small weight."""
GLANCED_ROWS = 5000
MOST_DISTINCT = 0.8
"""Repeated rows are counted once only if that leaves at most this share of them."""


class Rule(NamedTuple):
    """How an E-step weighs the latents' values."""

    hard: bool = False
    guesses: Potentials | None = None
    blind: bool = False
    """Whether the guesses stand in for the model, which then only rules out what is impossible."""


SOFT = Rule()
"""The textbook E-step."""


class Sums(NamedTuple):
    """What a pass over some rows adds up."""

    log_likelihood: Tensor  # [batch]
    statistics: list[Any]  # per factor
    counts: list[Tensor]  # per factor, [batch, state]
    weights: list[Tensor] | None  # per factor, kept only where the M-step must go back to the rows

    def plus(self, other: "Sums") -> "Sums":
        """The sums over both sets of rows."""
        pairs = zip(self.statistics, other.statistics, strict=True)
        statistics = [None if x is None else x + y for x, y in pairs]
        counts = [x + y for x, y in zip(self.counts, other.counts, strict=True)]
        return Sums(self.log_likelihood + other.log_likelihood, statistics, counts, None)


@dataclass
class Part:
    """Factors that share latents. `role` is "data", "extra" or "prior", as in `reading.layout.Outline`."""

    role: str
    latents: Latents
    factors: list[Factor]
    weights: Tensor | None = None  # per unit
    labels: Potentials = field(default_factory=dict)
    numbers: Tensor | None = None  # where only some units are here: each one's place in the data
    has_value: dict[int, Tensor] = field(default_factory=dict)
    """As read, if some rows are blank: for each observed factor, the rows that are not."""

    @property
    def is_live(self) -> bool:
        return any(factor.is_live for factor in self.factors)

    @property
    def splits(self) -> bool:
        """Whether any set of rows can be taken on its own."""
        return isinstance(self.latents, Mixture) and not self.is_live

    @property
    def states(self) -> int:
        sizes = [latent.size for latent in self.latents.latents.values()]
        return self.latents.states if isinstance(self.latents, Mixture) else max(sizes)

    @property
    def rows(self) -> int:
        return max([self.latents.units, *(latent.rows for latent in self.latents.latents.values())])

    @property
    def cost(self) -> int:
        """Roughly how many numbers one start takes in a pass."""
        return self.states * sum(factor.cost * factor.value.shape[2] for factor in self.factors)

    @property
    def n_observations(self) -> float:
        """The n of BIC: the weighted count of units, or of steps for a chain."""
        weights = self.weights
        if weights is None:
            weights = torch.ones(1, dtype=FLOAT).expand(self.latents.units)
        return float((weights * self.latents.unit_sizes(self.has_value)).sum())

    def take(self, index: slice | Tensor, weights: Tensor | None = None) -> "Part":
        """The part over some of its rows, with their own weights unless others are given."""
        assert isinstance(self.latents, Mixture)
        units = len(range(self.latents.units)[index]) if isinstance(index, slice) else len(index)
        if weights is None and self.weights is not None:
            weights = self.weights[index]
        labels = {name: take_rows(x, index, 2) for name, x in self.labels.items()}
        factors = [factor.take(index) for factor in self.factors]
        return Part(self.role, self.latents.resized(units), factors, weights, labels)

    def select(self, rows: Tensor, weights: Tensor | None = None) -> "Part":
        """As `take`, but the rows keep their numbers."""
        numbers = rows if self.numbers is None else self.numbers[rows]
        return dataclasses.replace(self.take(rows, weights), numbers=numbers)

    def labels_of(self, rows: Tensor) -> Potentials:
        """The known labels of these rows."""
        return {name: x[..., rows] for name, x in self.labels.items()}

    def blocks(self, batch: int) -> Iterator[tuple[slice, "Part"]]:
        """The part in stretches of rows that fit in cache; whole, if it is small or does not split."""
        width = batch * self.states * max(factor.cost for factor in self.factors)
        size = max(FEWEST_BLOCK_ROWS, BLOCK_CELLS // width)
        if not self.splits or self.latents.units <= 4 * size:
            yield slice(None), self
            return
        for start in range(0, self.latents.units, size):
            yield slice(start, start + size), self.take(slice(start, start + size))

    def logs(self, point: Point, live: Live) -> list[Tensor]:
        """Each factor's log density [batch, state, row or 1]."""
        return [factor.log_density(point, live) for factor in self.factors]

    def posterior(self, logs: list[Tensor], rule: Rule, rows: slice = slice(None)) -> Posterior:
        """The latents' posterior under the labels and the rule. `rows` are this block's, in the guesses."""
        potentials = dict(self.labels)
        for name, guess in (rule.guesses or {}).items():
            if name in self.latents.latents:
                potentials[name] = take_rows(guess, rows, 2) + potentials.get(name, 0)
        if rule.blind:
            logs = [(x <= ALL_BUT_IMPOSSIBLE).to(FLOAT) * IMPOSSIBLE for x in logs]
        return self.latents.posterior(logs, potentials, self.weights, rule.hard)

    def total(self, log_marginal: Tensor) -> Tensor:
        """The weighted sum over units."""
        return log_marginal.sum(1) if self.weights is None else (log_marginal * self.weights).sum(1)

    def sums(self, point: Point, live: Live, rule: Rule) -> Sums:
        """The E-step, block by block. No array of rows by states outlives its block."""
        blocks = self.blocks(len(point))
        return reduce(Sums.plus, (block._block_sums(point, live, rule, rows) for rows, block in blocks))

    def _block_sums(self, point: Point, live: Live, rule: Rule, rows: slice) -> Sums:
        log_marginal, weights, _ = self.posterior(self.logs(point, live), rule, rows)
        statistics = [f.statistics(point, live, w) for f, w in zip(self.factors, weights, strict=True)]
        # A mixture's factors all share one tensor of weights, which is summed once.
        shared = {id(w): w for w in weights}
        totals = {key: w.sum(2) for key, w in shared.items()}
        counts = [totals[id(w)] for w in weights]
        return Sums(self.total(log_marginal), statistics, counts, weights if self.is_live else None)

    def answers(self, point: Point, live: Live, hard: bool) -> Iterator[Posterior]:
        """Block by block, each unit's log marginal and each latent's posterior, with no row weights."""
        for _, block in self.blocks(len(point)):
            posterior = block.latents.posterior(block.logs(point, live), block.labels, None, hard)
            yield posterior._replace(weights=[])

    def compact(self) -> "Part":
        """The same likelihood with less work: like columns as one factor, and repeated rows counted once."""
        if not self.splits or self.role != "data":
            return self
        part = dataclasses.replace(self, factors=_merge_columns(self.factors))
        if part.weights is not None and (part.weights == 0).any():
            part = part.select(part.weights.nonzero()[:, 0])
        if not part._has_repeats():
            return part
        first, codes = distinct(fingerprints(part._columns()))
        if len(first) > MOST_DISTINCT * len(codes):
            return part
        if not all(same(x, x[first][codes]) for x in part._columns()):  # two rows share a fingerprint
            return part
        weights = torch.ones(len(codes), dtype=FLOAT) if part.weights is None else part.weights
        return part.select(first, torch.zeros(len(first), dtype=FLOAT).index_add_(0, codes, weights))

    def without_padding(self) -> "Part":
        """A latent that leads to no observation changes no likelihood, but counts in a path or a bound."""
        if not self.has_value or isinstance(self.latents, Mixture):
            return self
        is_labelled = {name: x[0].amin(0) < 0 for name, x in self.labels.items()}
        if isinstance(self.latents, Graph):
            return dataclasses.replace(
                self, latents=self.latents.without_padding(self.has_value, is_labelled)
            )
        assert isinstance(self.latents, Chain)
        chain, steps = self.latents.without_padding(
            reduce(torch.logical_or, is_labelled.values(), self.has_value[2])
        )
        if self.is_live or len(steps) == self.rows:
            return self
        factors = [self.factors[0], *(factor.take(steps) for factor in self.factors[1:])]
        has_value = {2: self.has_value[2][steps]}
        return Part(self.role, chain, factors, self.weights, self.labels_of(steps), has_value=has_value)

    def _columns(self) -> Iterator[Tensor]:
        """Everything that varies by row, as vectors over the rows."""
        varying = [pair for factor in self.factors for pair in factor.row_tensors().values()]
        for x, axis in varying + [(x, 2) for x in self.labels.values()]:
            yield from x.movedim(axis, -1).flatten(0, -2)

    def _has_repeats(self) -> bool:
        """A cheap look at some rows, so that continuous data are never sorted."""
        units = self.latents.units
        hashes = fingerprints(self.take(slice(0, units, max(1, units // GLANCED_ROWS)))._columns())
        return hashes.dim() > 0 and len(hashes.unique()) < 0.95 * len(hashes)


def _merge_columns(factors: list[Factor]) -> list[Factor]:
    """Categorical sites of one shape become the positions of one factor."""
    alike: dict[object, list[Any]] = defaultdict(list)
    for factor in factors:
        key: object = factor.name
        if isinstance(factor, Categorical) and factor.is_observed and factor.contexts is None:
            key = factor.value.shape, factor.lookup.cells.shape
        alike[key].append(factor)
    return [_joined(columns) if len(columns) > 1 else columns[0] for columns in alike.values()]


def _joined(columns: list[Categorical]) -> Categorical:
    by_field = zip(*(column.lookup for column in columns), strict=True)
    lookup = Lookup(*(torch.cat(tables, 1) for tables in by_field))
    value = _side_by_side([column.value for column in columns])
    return dataclasses.replace(columns[0], value=value, lookup=lookup)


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
