"""A problem whose passes go over partitions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import blake2b

import torch
from torch import Tensor

from ..core import Answer, Entry, Expected, Factor, Point, Rows, Rule
from ..core.tensors import map_tensors, tensors_in
from ..problem import Problem
from .partitions import Loader


def _key(factor: Factor) -> str:
    """Equal for factors with equal tables, whose statistics can therefore be added."""
    tables = b"".join(x.contiguous().numpy().tobytes() for x in tensors_in(factor.arguments))
    return f"{factor.name} {blake2b(tables, digest_size=8).hexdigest()}"


def _expect(point: Point, rule: Rule, problem: Problem) -> tuple[Tensor, dict[str, Entry]]:
    """One partition's share, with nothing left of its rows."""
    # Other passes go block by block, but the program takes all of a partition's rows at once.
    found = []
    size = len(point) if problem.data[0].splits else problem.batch_limit()
    for starts in torch.arange(len(point)).split(size):
        expected = problem.expect(point.take(starts), rule)
        found.append((expected.log_likelihood, [entry[1:3] for entry in expected.entries.values()]))
    log_likelihood, sums = map_tensors(lambda *pieces: torch.cat(pieces), *found)
    stubs = [map_tensors(Tensor.clone, factor.take(slice(0, 1))) for factor, *_ in expected.entries.values()]
    return log_likelihood, {_key(x): Entry(x, *own, None) for x, own in zip(stubs, sums, strict=True)}


@dataclass(kw_only=True)
class Streamed(Problem):
    """`parts` hold the priors and a weighted sample of the rows. Passes go over the partitions instead."""

    partitions: Rows
    loader: Loader
    counted: float

    @cached_property
    def n_observations(self) -> float:
        return self.counted

    @cached_property
    def held(self) -> Problem:
        return self.with_parts(self.parts)

    def compact(self) -> Problem:
        return self

    def each(self, function: Callable[[Problem], Answer]) -> Iterable[Answer]:
        return self.partitions.map(partial(self.loader.apply, function))

    def _expect(self, point: Point, rule: Rule) -> Expected:
        """The priors' E-step, with that of every partition added."""
        bare = Point(point.value, point.uncertainty)
        of_priors = self.without_data.expect(bare, rule)
        total, entries = of_priors.log_likelihood, dict(of_priors.entries)
        for log_likelihood, found in self.each(partial(_expect, bare, rule)):
            total = total + log_likelihood
            entries |= {key: entries[key].plus(x) if key in entries else x for key, x in found.items()}
        point = bare if self.lacks_responsibilities else self.computed_at(point)
        return Expected(total, of_priors.log_prior, entries, point, rule)
