"""Segments of the rows, and how each becomes a problem."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch

from ..core import Answer, Partition, Rows
from ..core.tensors import bytes_beside, map_tensors, own_autograd
from ..labelling import make_problem
from ..problem import Problem
from ..reading.traced import Reading


def _with_squared_weights(function: Callable[[Partition], Answer], rows: Partition) -> Answer:
    return function(rows._replace(weights=map_tensors(torch.square, rows.weights)))


@dataclass
class SquaredWeights:
    """Other partitions, with each weight squared."""

    source: Rows

    @property
    def lengths(self) -> list[int]:
        return self.source.lengths

    def map(self, function: Callable[[Partition], Answer]) -> Iterable[Answer]:
        return self.source.map(partial(_with_squared_weights, function))


@dataclass
class Loader:
    """Reads partitions all in one way. While there is `room`, in bytes, it keeps what it has read."""

    reading: Reading
    compiled: bool
    room: int = 0
    kept: dict[int, Problem] = field(default_factory=dict)

    def read(self, partition: Partition) -> Problem:
        """The whole program on the partition, priors included."""
        problem = make_problem(self.reading.on(partition.args), partition.weights, partition.labels)
        return dataclasses.replace(problem, compiled=self.compiled, first_row=partition.first)

    def keep(self, partition: Partition, problem: Problem) -> None:
        """Spare the next passes a reading of this partition, if there is room."""
        size = bytes_beside(problem.data, partition)
        if size < self.room:
            self.room -= size
            # As it was read, the structure holds every row, where the problem may hold only distinct ones.
            structure = dataclasses.replace(problem.structure, parts=problem.parts, tabled=())
            self.kept[partition.first] = dataclasses.replace(
                problem.with_parts(problem.data), structure=structure
            )

    @own_autograd()
    def apply(self, function: Callable[[Problem], Answer], partition: Partition) -> Answer:
        """The function of the partition's own share of the objective, which leaves out the priors."""
        problem = self.kept.get(partition.first) or self.read(partition)
        return function(problem.with_parts(problem.data))
