"""A problem whose passes go over partitions."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import blake2b

import torch
from torch import Tensor

from ..coordinates import Coordinates
from ..families.factor import Factor, Live
from ..parts import Rule
from ..problem import Answer, Entry, Expected, Problem
from ..space import Point
from ..tensors import map_tensors
from .partitions import Loader, Partitions


def _without_rows(factor: Factor) -> Factor:
    return map_tensors(Tensor.clone, factor.take(slice(0, 1)))


def _key(factor: Factor) -> str:
    """Equal for factors with equal tables, whose statistics can therefore be added."""
    digest = blake2b(digest_size=8)
    tables = [getattr(factor, name, None) for name in ("lookup", "mean", "covariance")]
    map_tensors(lambda x: digest.update(x.contiguous().numpy().tobytes()), tables)
    return f"{factor.name} {digest.hexdigest()}"


def _batches(problem: Problem, count: int) -> tuple[Tensor, ...]:
    """Other passes go block by block, but the program takes all of a partition's rows at once."""
    return torch.arange(count).split(count if problem.data[0].splits else problem.batch_limit)


def _expect(point: Point, rule: Rule, problem: Problem) -> tuple[Tensor, dict[str, Entry]]:
    found = []
    for members in _batches(problem, len(point)):
        expected = problem.expect(point.take(members), rule)
        found.append((expected.log_likelihood, [entry[1:3] for entry in expected.entries.values()]))
    log_likelihood, sums = map_tensors(lambda *pieces: torch.cat(pieces), *found)
    pairs = zip(problem.data[0].factors, sums, strict=True)
    return log_likelihood, {_key(f): Entry(_without_rows(f), *own, None) for f, own in pairs}


def _slope(
    coordinates: Coordinates, u: Tensor, anchor: tuple[Point, Rule] | None, rest: Tensor, problem: Problem
) -> Tensor:
    """The value [batch, 1], followed by the gradient. No responsibilities were kept, so they are redone."""
    found = []
    for members in _batches(problem, len(u)):
        expected = anchor and problem.expect(anchor[0].take(members % len(anchor[0])), anchor[1])
        found.append(torch.column_stack(problem.slope(coordinates, u[members], expected, rest[members])))
    return torch.cat(found)


@dataclass(kw_only=True)
class Streamed(Problem):
    """`parts` hold the priors and a weighted sample of the rows. Passes go over the partitions instead."""

    partitions: Partitions
    loader: Loader
    counted: float

    @property
    def n_observations(self) -> float:
        return self.counted

    @cached_property
    def held(self) -> Problem:
        return self.with_parts(self.parts)

    @cached_property
    def _priors(self) -> Problem:
        return self.only([part for part in self.parts if part.role != "data"], priors=True)

    def compact(self) -> Problem:
        return self

    def each(self, function: Callable[[Problem], Answer]) -> Iterable[Answer]:
        return self.partitions.map(partial(self.loader.apply, function))

    def _expect(self, point: Point, rule: Rule, live: Live | None) -> Expected:
        """The priors' E-step, with that of every partition added."""
        of_priors = self._priors.expect(point, rule)
        total, entries = of_priors.log_likelihood, dict(of_priors.entries)
        for log_likelihood, found in self.each(partial(_expect, point, rule)):
            total = total + log_likelihood
            for key, (factor, statistics, counts, _) in found.items():
                if earlier := entries.get(key):
                    statistics = None if statistics is None else earlier.statistics + statistics
                    counts = earlier.counts + counts
                entries[key] = Entry(factor, statistics, counts, None)
        return dataclasses.replace(of_priors, log_likelihood=total, entries=entries)

    def slope(
        self,
        coordinates: Coordinates,
        u: Tensor,
        expected: Expected | None = None,
        rest: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From the statistics where they suffice. Otherwise each partition finds its own gradient."""
        if not self.data[0].is_live:
            return super().slope(coordinates, u, expected, rest)
        anchor = None if expected is None else (expected.point, expected.rule)
        rest = (coordinates.anchor if rest is None else rest).expand(len(u), -1)
        function = partial(_slope, coordinates, u, anchor, rest)
        of_priors = anchor and self._priors.expect(*anchor)
        total = sum(
            self.each(function), torch.column_stack(self._priors.slope(coordinates, u, of_priors, rest))
        )
        return total[:, 0], total[:, 1:]
