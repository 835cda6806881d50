"""Data larger than memory: read each partition as a problem of its own, and add up the statistics."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..errors import DataError
from .families.factor import Factor, Live
from .latents.mixture import Mixture
from .parts import SOFT, Rule
from .posing import pose
from .problem import Entry, Expected, Problem
from .reading.matching import Values
from .reading.structure import Reading, survey
from .reading.tracing import Program
from .search.subsample import rerun_on
from .space import Point
from .tensors import FLOAT, map_tensors, own_autograd

Answer = TypeVar("Answer")


class Partition(NamedTuple):
    """The program's arguments for one stretch of the rows, and those rows' weights."""

    args: Sequence[Any]
    weights: Tensor | None


class Partitions(Protocol):
    """Rows that are loaded one stretch at a time."""

    def map(self, function: Callable[[Partition], Answer]) -> Iterable[Answer]:
        """Apply a function, which pickles, to every partition that has rows, in order."""


def _problem(reading: Reading, partition: Partition, compiled: bool) -> Problem:
    problem = pose(reading.on(partition.args), partition.weights)
    return Problem(problem.structure, problem.data, compiled=compiled or None)


def _without_rows(factor: Factor) -> Factor:
    return map_tensors(Tensor.clone, factor.take(slice(0, 1)))


def _key(factor: Factor) -> str:
    """Equal for factors with equal tables, whose statistics can therefore be added."""
    digest = blake2b(digest_size=8)
    tables = [getattr(factor, name, None) for name in ("lookup", "mean", "covariance")]
    map_tensors(lambda x: digest.update(x.contiguous().numpy().tobytes()), tables)
    return f"{factor.name} {digest.hexdigest()}"


@own_autograd()
def _expect(
    reading: Reading, compiled: bool, point: Point, rule: Rule, partition: Partition
) -> tuple[Tensor, dict[str, Entry], float]:
    problem = _problem(reading, partition, compiled)
    expected = problem.expect(point, rule)
    entries = {
        _key(e.factor): e._replace(factor=_without_rows(e.factor), weights=None)
        for e in expected.entries.values()
    }
    return expected.log_likelihood, entries, problem.n_observations


def _live_slope(reading: Reading, anchor: Point, rule: Rule, vectors: Tensor, partition: Partition) -> Tensor:
    """The live factors' expected log density [batch, 1], followed by its gradient."""
    problem, vectors = _problem(reading, partition, False), vectors.clone().requires_grad_()
    with own_autograd():
        expected = problem.expect(anchor, rule)
    with torch.enable_grad():
        live = problem.structure.live(vectors)
        value = problem.live_term(problem.space.point(vectors), live, expected) + 0 * vectors.sum(1)
        return torch.cat([value.detach()[:, None], torch.autograd.grad(value.sum(), vectors)[0]], 1)


@own_autograd()
def has_independent_rows(program: Program, args: Sequence[Any], values: Values | None) -> bool:
    """Whether half of these rows have the same densities on their own as beside the others."""
    found = survey(program, args, values)
    problem = pose(found.unread() if found.runner.layout.local else found.read())
    if len(problem.data) != 1 or not isinstance(problem.data[0].latents, Mixture):
        return False
    rows = torch.arange(problem.data[0].latents.units)
    longest = max(len(x) for x in args if isinstance(x, Tensor) and x.dim())
    return len(rows) == longest and rerun_on(problem, rows[len(rows) // 2 :], None) is not None


@dataclass
class Streamed(Problem):
    """`parts` hold a sample of the rows and the priors. The E-step goes over the partitions instead."""

    partitions: Partitions | None = None
    counted: float = 0.0

    @property
    def n_observations(self) -> float:
        """As the last pass counted them; before any, as the sample's weights estimate."""
        return self.counted or super().n_observations

    def _map(self, function: Callable[..., Answer], *arguments: Any) -> Iterable[Answer]:
        assert self.partitions is not None
        try:
            yield from self.partitions.map(partial(function, self.structure.reading, *arguments))
        except DataError as error:
            raise DataError(f"In one partition (its rows count from 0): {error}") from error

    def expect(self, point: Point, rule: Rule = SOFT, live: Live | None = None) -> Expected:
        """The priors' E-step, with that of every partition added."""
        if "rest" not in self.cache:
            self.cache["rest"] = self.with_parts([part for part in self.parts if part.role != "data"])
        expected, self.counted = self.cache["rest"].expect(point, rule, live), 0.0
        compiled = any(map(self.compiles, self.parts))
        for log_likelihood, entries, count in self._map(_expect, compiled, point, rule):
            expected.log_likelihood = expected.log_likelihood + log_likelihood
            self.counted += count
            for key, (factor, statistics, counts, _) in entries.items():
                if earlier := expected.entries.get(key):
                    statistics = None if statistics is None else earlier.statistics + statistics
                    counts = earlier.counts + counts
                expected.entries[key] = Entry(factor, statistics, counts, None)
        return expected

    def live_term(self, point: Point, live: Live, expected: Expected) -> Tensor | float:
        """No graph can span the partitions, so their term enters as its tangent at `point`."""
        of_priors = super().live_term(point, live, expected)
        if not any(part.is_live for part in self.data):
            return of_priors
        vectors = point.value.detach()
        slopes = self._map(_live_slope, expected.point, expected.rule, vectors)
        total = sum(slopes, torch.zeros(1, dtype=FLOAT))
        value, gradient = total[:, 0], total[:, 1:]
        return of_priors + value + (gradient * (point.value - vectors)).sum(1)
