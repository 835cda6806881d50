"""Stretches of the rows, and how each becomes a problem."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..latents.mixture import Mixture
from ..posing import Labels, pose
from ..problem import Answer, Problem
from ..reading.matching import Values
from ..reading.structure import Reading, survey
from ..reading.tracing import Program
from ..search.subsample import rerun_on
from ..tensors import bytes_beside, map_tensors, own_autograd


class Partition(NamedTuple):
    """The program's arguments for the rows from `first` on, with those rows' weights and labels."""

    args: Sequence[Any]
    weights: Tensor | None = None
    labels: Labels = None
    first: int = 0


class Partitions(Protocol):
    """Rows that are loaded one stretch at a time."""

    @property
    def lengths(self) -> list[int]:
        """How many rows each partition has."""

    def map(self, function: Callable[[Partition], Answer]) -> Iterable[Answer]:
        """Apply a function, which pickles, to every partition that has rows, in order."""


def _with_squared_weights(function: Callable[[Partition], Answer], rows: Partition) -> Answer:
    return function(rows._replace(weights=map_tensors(torch.square, rows.weights)))


@dataclass
class SquaredWeights:
    """Other partitions, with each weight squared."""

    source: Partitions

    @property
    def lengths(self) -> list[int]:
        return self.source.lengths

    def map(self, function: Callable[[Partition], Answer]) -> Iterable[Answer]:
        return self.source.map(partial(_with_squared_weights, function))


def count_rows(args: Sequence[Any]) -> int:
    """The length of the longest argument."""
    return max((len(x) for x in args if isinstance(x, Tensor) and x.dim()), default=0)


@own_autograd()
def has_independent_rows(program: Program, args: Sequence[Any], values: Values | None) -> bool:
    """Whether half of these rows have the same densities on their own as beside the others."""
    found = survey(program, args, values)
    problem = pose(found.unread() if found.runner.layout.local else found.read())
    if len(problem.data) != 1 or not isinstance(problem.data[0].latents, Mixture):
        return False
    rows = torch.arange(problem.data[0].latents.units)
    return len(rows) == count_rows(args) and rerun_on(problem, rows[len(rows) // 2 :], None) is not None


@dataclass
class Loader:
    """Reads partitions all in one way. While there is `room`, in bytes, it keeps what it has read."""

    reading: Reading
    compiled: bool
    room: int = 0
    kept: dict[int, Problem] = field(default_factory=dict)

    def read(self, partition: Partition) -> Problem:
        """The whole program on the partition, priors included."""
        problem = pose(self.reading.on(partition.args), partition.weights, partition.labels)
        return dataclasses.replace(problem, compiled=self.compiled, first_row=partition.first)

    def keep(self, partition: Partition, problem: Problem) -> None:
        """Spare the next passes a reading of this partition, if there is room."""
        size = bytes_beside(problem.data, partition)
        if size < self.room:
            self.room -= size
            self.kept[partition.first] = problem.only(problem.data, priors=False)

    @own_autograd()
    def apply(self, function: Callable[[Problem], Answer], partition: Partition) -> Answer:
        """The function of the partition's own share of the objective, which leaves out the priors."""
        problem = self.kept.get(partition.first) or self.read(partition)
        return function(problem.only(problem.data, priors=False))
