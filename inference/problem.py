"""A structure together with the rows to fit it to: the E-step, and the gradient that follows from it."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .coordinates import Coordinates
from .families.factor import Factor, Live
from .fast.gaps import GappedPass
from .fast.linear import LinearPass, is_worth_compiling, with_compiled_scan
from .fast.threads import cores_for_kernels
from .latents.graph import Graph
from .latents.mixture import Latent, Posterior
from .parts import SOFT, Part, Rule
from .reading.structure import Structure
from .space import Point, Space
from .tensors import FLOAT, map_tensors

CPU = torch.device("cpu")
BATCH_CELLS = 2**21
"""About how many numbers a batch of starts may hold at once."""
AUTOGRAD_OVERHEAD = 8
"""A pass holds about so many times more where autograd follows it."""

Answer = TypeVar("Answer")


class Entry(NamedTuple):
    """What an E-step found for one factor."""

    factor: Factor
    statistics: Any
    counts: Tensor  # [batch, state]
    weights: Tensor | None  # the responsibilities, for a factor that the program must evaluate


@dataclass(frozen=True)
class Expected:
    """What an E-step found, for a batch of starts."""

    log_likelihood: Tensor
    log_prior: Tensor
    entries: dict[str, Entry]
    point: Point
    rule: Rule

    @property
    def objective(self) -> Tensor:
        return self.log_likelihood + self.log_prior

    def take(self, members: Tensor) -> "Expected":
        """What it found for these members alone."""
        entries = {}
        for name, (factor, statistics, counts, weights) in self.entries.items():
            entries[name] = Entry(factor, *map_tensors(lambda x: x[members], (statistics, counts, weights)))
        log_likelihood, log_prior = self.log_likelihood[members], self.log_prior[members]
        return Expected(log_likelihood, log_prior, entries, self.point.take(members), self.rule)


def _is_same(point: Point, other: Point) -> bool:
    return point.value.equal(other.value) and point.natural.equal(other.natural)


@dataclass
class Problem:
    """A program as it was read, with its rows, their weights and labels, and where to compute."""

    structure: Structure
    parts: list[Part]
    device: torch.device = CPU
    compiled: bool | None = None  # None: decide by each part's size
    ridge: Tensor | None = None  # added to the parameters after each M-step
    first_row: int = 0  # of a partition
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def space(self) -> Space:
        return self.structure.space

    @property
    def latents(self) -> dict[str, Latent]:
        return {name: latent for part in self.parts for name, latent in part.latents.latents.items()}

    @property
    def labels(self) -> dict[str, Tensor]:
        return {name: x for part in self.parts for name, x in part.labels.items()}

    @property
    def data(self) -> list[Part]:
        """The parts whose units count as observations."""
        return [part for part in self.parts if part.role == "data"]

    @property
    def cost(self) -> int:
        return sum(part.cost for part in self.parts)

    @cached_property
    def unit_weight(self) -> float:
        """What one row counts for where rows are counted: 1, unless the weights are mostly fractions."""
        return min(
            [
                1.0,
                *(
                    float(part.weights[part.weights > 0].mean())
                    for part in self.data
                    if part.weights is not None and part.weights.any()
                ),
            ]
        )

    @property
    def n_observations(self) -> float:
        return sum(part.n_observations for part in self.data)

    @property
    def has_priors(self) -> bool:
        """Whether the objective includes the priors."""
        return self.structure.runner.priors

    @property
    def batch_limit(self) -> int:
        """How many parameter vectors may go through the data at once."""
        return self.batch_limit_for(self.cost)

    def batch_limit_for(self, cost: int) -> int:
        """How many parameter vectors fit in a batch, if each takes so many numbers beside its own."""
        uses_autograd = any(part.is_live or isinstance(part.latents, Graph) for part in self.data)
        overhead = AUTOGRAD_OVERHEAD if uses_autograd else 1
        return max(1, BATCH_CELLS // max(overhead * cost, 8 * self.space.size))

    def part_with(self, latent: str) -> Part:
        """The part that holds this latent."""
        return next(part for part in self.parts if latent in part.latents.latents)

    def compiles(self, part: Part) -> bool:
        """Whether numba's kernels serve this part."""
        wanted = is_worth_compiling(part, part.rows) if self.compiled is None else self.compiled
        return wanted and self.device == CPU and part.role == "data"

    def with_parts(self, parts: list[Part]) -> "Problem":
        """The same program and settings over other rows."""
        return Problem(self.structure, parts, self.device, self.compiled, self.ridge, self.first_row)

    def only(self, parts: list[Part], priors: bool) -> "Problem":
        """The share of the objective that some of its parts make up, with or without the conjugate priors."""
        conjugate = self.structure.conjugate if priors else None
        structure = dataclasses.replace(self.structure, parts=parts, conjugate=conjugate, matches={})
        return dataclasses.replace(self.with_parts(parts), structure=structure)

    @property
    def held(self) -> "Problem":
        """The problem over the rows that are in memory: all, or a sample that stands for the partitions."""
        return self

    @property
    def is_streamed(self) -> bool:
        return self.held is not self

    @property
    def lacks_responsibilities(self) -> bool:
        """Whether an E-step tells nothing of some factor: it has no statistics, and its rows are not kept."""
        return self.is_streamed and any(part.is_live for part in self.data)

    def each(self, function: Callable[["Problem"], Answer]) -> Iterable[Answer]:
        """The function, which pickles, of every partition as a problem; with no partitions, of this one."""
        return [function(self)]

    def compact(self) -> "Problem":
        """The same objective with less work. Its rows are no longer the user's."""
        return self.with_parts([part.compact() for part in self.parts])

    def without_padding(self) -> "Problem":
        """The same likelihood, without the latents that lead to no observation."""
        parts = [part.without_padding() for part in self.parts]
        return self if all(map(operator.is_, parts, self.parts)) else self.with_parts(parts)

    def _move(self, record: Any, device: torch.device) -> Any:
        return record if self.device == CPU else map_tensors(lambda x: x.to(device), record)

    @cached_property
    def _placed(self) -> list[Part]:
        return [self._move(with_compiled_scan(part, self.compiles(part)), self.device) for part in self.parts]

    @cached_property
    def shortcuts(self) -> list[LinearPass | None]:
        """For each part, the linear pass, if that can serve it."""
        conjugate = self.structure.conjugate
        tally = None if conjugate is None else conjugate.tally[: self.space.size]
        settings = [(part, self.compiles(part), tally) for part in self._placed]
        return [LinearPass.over(*each) or GappedPass.over(*each) for each in settings]

    def busy(self) -> AbstractContextManager[None]:
        """The setting in which to run many E-steps."""
        is_compiled = any(shortcut and shortcut.compiled for shortcut in self.shortcuts)
        return cores_for_kernels() if is_compiled else nullcontext()

    def expect(self, point: Point, rule: Rule = SOFT, live: Live | None = None) -> Expected:
        """The E-step, for a batch of starts. `live` saves a run of the program that was already made."""
        if len(point) > 1 or point.doubt is not None or rule.guesses is not None or live is not None:
            return self._expect(point, rule, live)
        # A fit's last step is asked for again by its grade, its census and its result.
        last = self.cache.get("expected")
        if last is None or last.rule != rule or not _is_same(last.point, point):
            self.cache["expected"] = last = self._expect(
                Point(point.value.clone(), point.natural), rule, None
            )
        return last

    def _expect(self, point: Point, rule: Rule, live: Live | None) -> Expected:
        live = self.structure.live(point.value) if live is None else live
        log_likelihood, log_prior = torch.zeros(2, len(point), dtype=FLOAT)
        entries = {}
        placed_point, placed_live, placed_rule = self._move((point, live, rule), self.device)
        for part, placed, shortcut in zip(self.parts, self._placed, self.shortcuts, strict=True):
            if shortcut is None:
                sums = placed.sums(placed_point, placed_live, placed_rule)
            else:
                sums = shortcut.sums(placed_point, placed_rule)
            sums = self._move(sums, CPU)
            if part.role == "prior":
                log_prior = log_prior + sums.log_likelihood
            else:
                log_likelihood = log_likelihood + sums.log_likelihood
            for i, factor in enumerate(part.factors):
                weights = sums.weights[i] if factor.is_live else None
                entries[factor.name] = Entry(factor, sums.statistics[i], sums.counts[i], weights)
        if self.structure.conjugate is not None:
            log_prior = log_prior + self.structure.conjugate.log_density(self.space, point)
        return Expected(log_likelihood, log_prior, entries, point, rule)

    def expect_at(self, vector: Tensor, rule: Rule = SOFT) -> Expected:
        """The E-step at one parameter vector, as a batch of one."""
        return self.expect(self.space.point(vector[None]), rule)

    def in_batches(self, vectors: Tensor) -> Iterator[Point]:
        """Any number of parameter vectors, as points that may each go through the data at once."""
        return map(self.space.point, vectors.split(self.batch_limit))

    def objectives(self, vectors: Tensor) -> Tensor:
        """The objective at each of any number of parameter vectors."""
        return torch.cat([self.expect(point).objective for point in self.in_batches(vectors)])

    def answers(self, point: Point, hard: bool = False) -> Posterior:
        """The log marginal of every unit, and the posterior of every latent."""
        point, live = self._move((point, self.structure.live(point.value)), self.device)
        log_marginals, pieces = [], defaultdict(list)
        for part in (part for part in self._placed if part.role == "data"):
            for block in part.answers(point, live, hard):
                block = self._move(block, CPU)
                log_marginals.append(block.log_marginal)
                for name, marginal in block.marginals.items():
                    pieces[name].append(marginal)
        marginals = {name: torch.cat(each, 2) for name, each in pieces.items()}
        return Posterior(torch.cat(log_marginals, 1), [], marginals)

    def answers_at(self, vector: Tensor) -> Posterior:
        """The answers at one parameter vector, as a batch of one."""
        return self.answers(self.space.point(vector[None]))

    def _live_term(self, point: Point, live: Live, expected: Expected) -> Tensor | float:
        """The expected log density of the factors that have no statistics."""
        return sum(
            (factor.log_density(point, live).where(weights != 0, 0) * weights).sum((1, 2))
            for factor, _, _, weights in expected.entries.values()
            if weights is not None
        )

    def slope(
        self,
        coordinates: Coordinates,
        u: Tensor,
        expected: Expected | None = None,
        rest: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The expected log joint, or without `expected` the objective itself; and its gradient in `u`."""
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            vector = coordinates.vector(u, rest)
            point, live = self.space.point(vector), self.structure.live(vector)
            anchor = expected
            if anchor is None:  # by Fisher's identity, the two gradients agree at the E-step's own point
                with torch.no_grad():
                    detached = map_tensors(Tensor.detach, live)
                    anchor = self.expect(self.space.point(vector.detach()), live=detached)
            total = self._live_term(point, live, anchor) + 0 * u.sum(1)  # in the graph even if constant
            for factor, statistics, *_ in anchor.entries.values():
                if statistics is not None and not factor.is_live:
                    total = total + factor.expected(point, statistics)
            if self.structure.conjugate is not None:
                total = total + self.structure.conjugate.log_density(self.space, point)
            (gradient,) = torch.autograd.grad(total.sum(), u)
        return total.detach() if expected else anchor.objective, gradient
