"""A structure together with the rows to fit it to, and the E-step over them."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .core import (
    Answer,
    Entry,
    Expected,
    Factor,
    Integral,
    Latent,
    Mode,
    Part,
    Point,
    Posterior,
    Request,
    Rule,
    Space,
    Variational,
)
from .core.tensors import FLOAT, map_tensors
from .core.variational import MOST_SWEEPS
from .kernels.threads import cores_for_kernels
from .passes import is_worth_compiling, plan_pass
from .passes.compact import compact
from .passes.reference import ReferencePass
from .passes.variational import VariationalPass
from .reading.structure import Structure

CPU = torch.device("cpu")
BATCH_CELLS = 2**21
"""About how many numbers a batch of starts may hold at once."""
AUTOGRAD_OVERHEAD = 8
"""A pass holds about so many times more where autograd follows it."""
TEXTBOOK = Rule()


@dataclass
class Problem:
    """A program as it was read, with its rows, their weights and labels, and where to compute."""

    structure: Structure
    parts: list[Part]
    device: torch.device = CPU
    compiled: bool | None = None  # None: decide by each part's size
    ridge: Tensor | None = None  # added to the covariances after each M-step
    first_row: int = 0  # of a partition
    _rule: Rule = field(default=TEXTBOOK, init=False)
    _plans: dict[Any, Any] = field(default_factory=dict, init=False)
    _last: Expected | None = field(default=None, init=False)

    def expect(self, point: Point, rule: Rule | None = None) -> Expected:
        """The E-step, for a batch of starts."""
        rule = rule or self._rule
        if rule.mode == "draw":
            return self._expect(dataclasses.replace(point, is_drawn=True), rule)
        if len(point) > 1 or point.uncertainty or point.computed or rule.guesses or point.beliefs is not None:
            return self._expect(point, rule)
        # A fit's last step is asked for again by its grade, its order and its result.
        last = self._last
        if last is None or last.rule != rule or not last.point.value.equal(point.value):
            self._last = last = self._expect(Point(point.value.clone()), rule)
        return last

    def _expect(self, point: Point, rule: Rule) -> Expected:
        point, entries = self.computed_at(point), dict[str, Entry]()
        totals = dict.fromkeys(["likelihood", "prior"], torch.zeros(len(point), dtype=FLOAT))
        for part, its_pass in zip(self.parts, self.passes, strict=True):
            if self.device == CPU or part.role != "data":
                total, found, beliefs = its_pass(point, rule)
                point = point if beliefs is None else dataclasses.replace(point, beliefs=beliefs)
            else:
                total, found, _ = its_pass(*map_tensors(lambda x: x.to(self.device), (point, rule)))
                pairs = zip(part.factors, found, strict=True)
                total, found = total.to(CPU), [Entry(f, *x.map(lambda x: x.to(CPU))[1:]) for f, x in pairs]
            key = "prior" if part.role == "prior" else "likelihood"
            totals[key] = totals[key] + total
            entries |= {entry.factor.name: entry for entry in found}
        return Expected(totals["likelihood"], totals["prior"], entries, point, rule)

    def answers(self, point: Point, mode: Mode = "mean") -> Posterior:
        """The log marginal of every unit, and the posterior of every latent."""
        point = map_tensors(lambda x: x.to(self.device), self.computed_at(point))
        log_marginals, pieces = [], defaultdict(list)
        for part in self.data:
            its_pass = (VariationalPass if isinstance(part.latents, Variational) else ReferencePass)(
                self._placed(part)
            )
            for block in its_pass.answers(point, mode):
                log_marginals.append(block.log_marginal.to(CPU))
                for name, marginal in block.marginals.items():
                    pieces[name].append(marginal.to(CPU))
        return Posterior(torch.cat(log_marginals, 1), [], {n: torch.cat(x, 2) for n, x in pieces.items()})

    def computed_at(self, point: Point) -> Point:
        """The point, with the formulas and densities that only the program can give."""
        if not self._requests or point.computed:
            return point
        return dataclasses.replace(point, computed=self.structure.compute(point.value, self._requests))

    def expect_at(self, vector: Tensor, rule: Rule | None = None) -> Expected:
        """The E-step at one parameter vector, as a batch of one."""
        return self.expect(Point(vector[None]), rule)

    def answers_at(self, vector: Tensor) -> Posterior:
        return self.answers(Point(vector[None]))

    def in_batches(self, vectors: Tensor) -> Iterator[Point]:
        """Any number of parameter vectors, as points that may each go through the data at once."""
        return map(Point, vectors.split(self.batch_limit()))

    def objectives(self, vectors: Tensor) -> Tensor:
        return torch.cat([self.expect(point).objective for point in self.in_batches(vectors)])

    # What is settled once, so that a step is short.

    def planned(self, plan: Callable[["Problem"], Answer]) -> Answer:
        """`plan(self)`, worked out on the first call."""
        if plan not in self._plans:
            self._plans[plan] = plan(self)
        return self._plans[plan]

    @cached_property
    def passes(self) -> list[ReferencePass]:
        """For each part, the quickest pass that serves it."""
        return [plan_pass(self._placed(part), self.structure.pseudo_statistics) for part in self.parts]

    @cached_property
    def _requests(self) -> tuple[Request, ...]:
        return tuple(request for factor in self.factors for request in factor.requests)

    def compiles(self, part: Part) -> bool:
        """Whether numba's kernels serve this part."""
        wanted = is_worth_compiling(part, part.rows) if self.compiled is None else self.compiled
        return wanted and self.device == CPU and part.role == "data"

    def _placed(self, part: Part) -> Part:
        if self.device != CPU and part.role == "data":
            return map_tensors(lambda x: x.to(self.device), part)
        latents = dataclasses.replace(part.latents, compiled=self.compiles(part))
        return dataclasses.replace(part, latents=latents)

    def busy(self) -> AbstractContextManager[None]:
        """The setting in which to run many E-steps."""
        is_compiled = any(each.is_linear and each.part.latents.compiled for each in self.passes)
        return cores_for_kernels() if is_compiled else nullcontext()

    def batch_limit(self, meets_rows: bool = True) -> int:
        """How many parameter vectors fit in a batch."""
        uses_autograd = any(part.needs_rows or part.latents.memory > 1 for part in self.data)
        cells = self.cost * meets_rows * (AUTOGRAD_OVERHEAD if uses_autograd else 1)
        return max(1, BATCH_CELLS // max(1, cells, 8 * self.space.size))

    # The same program over other rows. `data.streamed` overrides these.

    def with_parts(self, parts: list[Part]) -> "Problem":
        return Problem(self.structure, parts, self.device, self.compiled, self.ridge, self.first_row)

    def under(self, rule: Rule) -> "Problem":
        """With this rule wherever none is given, so that its objective is that rule's."""
        found = copy.copy(self)
        found._rule, found.passes = rule, self.passes
        return found

    def with_mean_field(self) -> "Problem":
        """With q factorised over the sites and plates of the continuous latents, which gives a bound."""
        integrals = {id(x): dataclasses.replace(x, is_mean_field=True) for x in self.integrals}
        factors = [[integrals.get(id(x), x) for x in part.factors] for part in self.parts]
        return self.with_parts(
            [dataclasses.replace(x, factors=own) for x, own in zip(self.parts, factors, strict=True)]
        )

    def compact(self) -> "Problem":
        """The same objective with less work. Its rows are no longer the user's."""
        return self.with_parts([compact(part) for part in self.parts])

    @property
    def held(self) -> "Problem":
        """The problem over the rows that are in memory: all, or a sample that stands for the partitions."""
        return self

    def each(self, function: Callable[["Problem"], Answer]) -> Iterable[Answer]:
        """The function, which pickles, of every partition as a problem; with no partitions, of this one."""
        return [function(self)]

    @cached_property
    def n_observations(self) -> float:
        return sum(part.n_observations for part in self.data)

    # What it holds.

    @property
    def space(self) -> Space:
        return self.structure.space

    @property
    def has_priors(self) -> bool:
        """Whether the objective includes the priors."""
        return self.structure.runner.priors

    @property
    def data(self) -> list[Part]:
        """The parts whose units count as observations."""
        return [part for part in self.parts if part.role == "data"]

    @cached_property
    def without_data(self) -> "Problem":
        """The share of the objective that no row changes."""
        return self.with_parts([part for part in self.parts if part.role != "data"])

    @property
    def factors(self) -> list[Factor]:
        return [each for part in self.parts for factor in part.factors for each in factor.factors]

    @property
    def integrals(self) -> list[Integral]:
        return [part.integral for part in self.parts if part.integral]

    def refine(self, vector: Tensor) -> bool:
        """Integrate more finely if the likelihood at this vector has not settled, and say whether it did.

        Where there is only a bound, anchor it at the best q that can be found there.
        """
        if latents := self.variational:
            self.anchor(latents.search(self.parts[0], self.computed_at(Point(vector[None]))))
        self._last = None if self.integrals else self._last
        point = Point(vector[None])
        refined = [x.integral.refine(self.computed_at(point), x.weights) for x in self.parts if x.integral]
        return any(refined)

    @property
    def error(self) -> float:
        """How far the log likelihood may be from the exact one, where it was last refined."""
        return sum(integral.error for integral in self.integrals)

    @property
    def variational(self) -> Variational | None:
        """The latents that have no exact E-step. They are always in the first part."""
        return next((x.latents for x in self.parts if isinstance(x.latents, Variational)), None)

    def anchor(self, beliefs: Tensor | None, sweeps: int = MOST_SWEEPS) -> None:
        """From now on, an ascent sets out from these beliefs."""
        assert self.variational
        self._last, self.variational.anchor.beliefs, self.variational.anchor.sweeps = None, beliefs, sweeps

    def relabel(self, latent: str, order: Tensor) -> None:
        """Keep any anchor in step with parameters whose components are being put in this order."""
        if (latents := self.variational) and latents.anchor.beliefs is not None:
            self.anchor(latents.relabelled(latents.anchor.beliefs, latent, order), latents.anchor.sweeps)

    @property
    def latents(self) -> dict[str, Latent]:
        return {name: latent for part in self.parts for name, latent in part.latents.sites.items()}

    @property
    def labels(self) -> dict[str, Tensor]:
        return {name: x for part in self.parts for name, x in part.labels.items()}

    def part_with(self, latent: str) -> Part:
        return next(part for part in self.parts if latent in part.latents.sites)

    @cached_property
    def cost(self) -> int:
        return sum(part.cost for part in self.parts)

    @cached_property
    def unit_weight(self) -> float:
        """What one row counts for where rows are counted: 1, unless the weights are mostly fractions."""
        weights = [part.weights[part.weights > 0] for part in self.data if part.weights is not None]
        return min([1.0, *(float(x.mean()) for x in weights if len(x))])

    @property
    def is_streamed(self) -> bool:
        return self.held is not self

    @property
    def lacks_responsibilities(self) -> bool:
        """Whether an E-step tells nothing of some factor: it has no statistics, and its rows are not kept."""
        return self.is_streamed and any(part.needs_rows for part in self.data)
