"""Segments of the rows, and how each becomes a problem."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core import Answer, Part, Partition, Rows
from ..core.tensors import bytes_beside, map_tensors, own_autograd, tensors_in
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


Kept = Callable[[Partition], Problem | None]


def _with(problem: Problem, parts: list[Part], args: Sequence[Any]) -> Problem:
    """As it was read, a structure holds every row, where the problem may hold only distinct ones."""
    runner = dataclasses.replace(problem.structure.runner, args=args)
    structure = dataclasses.replace(problem.structure, runner=runner, parts=parts, tabled=())
    return dataclasses.replace(problem, structure=structure, parts=parts)


def _without_rows(problem: Problem, partition: Partition) -> Kept:
    """Let go of the tensors that are views of the partition, and take them anew when it is loaded again."""
    given, views = tensors_in(partition), list[Any]()
    owners = {(x.untyped_storage().data_ptr(), x.dtype): (i, x.storage_offset()) for i, x in enumerate(given)}
    layouts = [(x.shape, x.stride()) for x in given]

    def let_go(x: Tensor) -> Tensor:
        owner, first = owners.get((x.untyped_storage().data_ptr(), x.dtype), (None, 0))
        views.append((owner, x.shape, x.stride(), x.storage_offset() - first))
        return x if owner is None else torch.empty(0)

    hollow = _with(problem, map_tensors(let_go, problem.parts), ())

    def on(partition: Partition) -> Problem | None:
        given, places = tensors_in(partition), iter(views)

        def take(x: Tensor) -> Tensor:
            i, shape, stride, offset = next(places)
            return x if i is None else given[i].as_strided(shape, stride, given[i].storage_offset() + offset)

        is_alike = [(x.shape, x.stride()) for x in given] == layouts
        return _with(hollow, map_tensors(take, hollow.parts), partition.args) if is_alike else None

    return on


@dataclass
class Loader:
    """Reads partitions all in one way. While there is `room`, in bytes, it keeps what it has read."""

    reading: Reading
    compiled: bool
    room: int = 0
    is_resident: bool = False
    """Whether the partitions stay in memory anyway."""
    kept: dict[int, Kept] = field(default_factory=dict)

    def read(self, partition: Partition) -> Problem:
        """The whole program on the partition, priors included."""
        problem = make_problem(self.reading.on(partition.args), partition.weights, partition.labels)
        return dataclasses.replace(problem, compiled=self.compiled, first_row=partition.first)

    def keep(self, partition: Partition, problem: Problem) -> None:
        """Spare the next passes a reading of this partition, if there is room."""
        size = bytes_beside(problem.data, partition)
        if size >= self.room or (problem.integrals and not self.is_resident):  # an integral holds its rows
            return
        self.room -= size
        whole = _with(problem, problem.parts, partition.args)
        self.kept[partition.first] = (
            (lambda _: whole) if self.is_resident else _without_rows(whole, partition)
        )

    @own_autograd()
    def apply(self, function: Callable[[Problem], Answer], partition: Partition) -> Answer:
        """The function of the partition's own share of the objective, which leaves out the priors."""
        kept = self.kept.get(partition.first)
        problem = (kept and kept(partition)) or self.read(partition)
        return function(problem.with_parts(problem.data))
