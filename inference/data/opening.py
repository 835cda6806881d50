"""The opening pass over partitions: draw a sample to search on, and check that cutting changed nothing."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import ModelError
from ..core import Part, Partition, Point, Rows, count_rows, slice_rows
from ..core.tensors import FLOAT, bytes_beside, generator, map_tensors, own_autograd
from ..labelling import make_problem, no_values
from ..passes import is_worth_compiling
from ..problem import Problem
from ..reading.structure import Structure
from ..reading.traced import Reading
from .independence import agree, fingerprint, generic_point, stand_alone
from .partitions import Loader
from .sample import choose_units, sample_size
from .streamed import Streamed

SPARE_BYTES = 30_000_000
"""So much of what was read is kept for the next pass; for data in memory, their own size more."""
SAMPLES_WORTH = 8
"""The search draws its own sample from this one, which is so many times larger."""
FEWEST_CHOSEN = 10
"""Enough that a partition's most outlying row is among them."""


class _Draw(NamedTuple):
    """What one partition adds to the sample, and what the program made of those rows there."""

    rows: Partition
    numbers: Tensor
    log_marginal: Tensor
    shared: Tensor
    is_complete: bool
    n_observations: float


def _halves_agree(problem: Problem) -> bool:
    """The sample would not show a dependence that touches few rows, such as cells filled with the mean."""
    (part,), args = problem.data, problem.structure.runner.args
    is_as_given = not part.needs_rows and not bytes_beside([x.row_tensors() for x in part.factors], args)
    halves = torch.arange(part.latents.units).chunk(2)
    return is_as_given or part.latents.units < 4 or stand_alone(problem, halves)


def _dependence() -> ModelError:
    return ModelError(
        "The program depends on all its rows at once (through a mean, a length or a lag, perhaps), so it "
        "cannot take them in partitions. Pass such numbers in as constants, or load the data into memory."
    )


@own_autograd()
def _draw(loader: Loader, point: Point, share: float, seed: int, partition: Partition) -> _Draw | None:
    """About this share of the rows; or all that are distinct, if they are few. None if none has weight."""
    problem, length = loader.read(partition), count_rows(partition.args)
    if [part.latents.units for part in problem.data] != [length] or not _halves_agree(problem):
        raise _dependence()
    if not problem.n_observations:
        return None
    problem = problem.compact()
    loader.keep(partition, problem)
    (part,), count = problem.data, max(FEWEST_CHOSEN, round(share * length))
    chosen, weights = torch.arange(part.latents.units), part.weights
    if part.latents.units > 2 * count:
        random = generator((seed + partition.first) % 2**63)
        chosen, weights = choose_units(part, count, partition.args, random)
    rows = chosen if part.numbers is None else part.numbers[chosen]
    labels = map_tensors(lambda x: x[rows], partition.labels)
    weights = torch.ones(len(rows), dtype=FLOAT) if weights is None else weights
    drawn = Partition(slice_rows(partition.args, rows, length), weights, labels)
    densities, is_complete = fingerprint(problem, point, chosen), len(chosen) == part.latents.units
    return _Draw(drawn, partition.first + rows, *densities, is_complete, problem.n_observations)


def _joined(draws: list[_Draw], by_row: list[bool]) -> Partition:
    def join(*pieces: Any) -> Any:
        return map_tensors(lambda *tensors: torch.cat(tensors), *pieces)

    args, weights, labels, _ = zip(*(draw.rows for draw in draws), strict=True)
    arguments = zip(zip(*args, strict=True), by_row, strict=True)
    return Partition([join(*x) if varies else x[0] for x, varies in arguments], join(*weights), join(*labels))


def _wanted(part: Part, n_cells: int, longest: int) -> int:
    """The size of the sample: a few rows for each parameter, but no more than a partition holds."""
    return max(sample_size(part), min(longest, max(SAMPLES_WORTH * sample_size(part), 4 * n_cells)))


def stream(structure: Structure, partitions: Rows, seed: int, room: int | None = None) -> Problem:
    """The problem over all the partitions, read as `structure` was on some of their rows.

    Where they hold only a few distinct rows, as counts do, it is a plain problem over those.
    Data in memory come with the `room`, in bytes, that may be spent on keeping what was read.
    """
    head, total = make_problem(structure), sum(partitions.lengths)
    spare = SPARE_BYTES * getattr(partitions, "is_steady", False) if room is None else room
    loader = Loader(Reading.of(structure), is_worth_compiling(head.data[0], total), spare, room is not None)
    point = generic_point(head)
    share = _wanted(head.data[0], head.space.size, max(partitions.lengths)) / total
    draws = [draw for draw in partitions.map(partial(_draw, loader, point, share, seed)) if draw]
    if not draws:
        raise no_values()
    args = structure.runner.args
    rows = _joined(draws, [isinstance(x, Tensor) and x.shape[:1] == (count_rows(args),) for x in args])
    sample = dataclasses.replace(loader.read(rows), compiled=None)
    sample.data[0].numbers = torch.cat([draw.numbers for draw in draws])
    before = torch.cat([draw.log_marginal for draw in draws]), torch.stack([draw.shared for draw in draws])
    if not agree(fingerprint(sample, point), before):
        raise _dependence()
    if all(draw.is_complete for draw in draws):
        return sample
    counted = sum(draw.n_observations for draw in draws)
    own: dict[str, Any] = {"partitions": partitions, "loader": loader, "counted": counted}
    return Streamed(sample.structure, sample.parts, compiled=loader.compiled, **own)
