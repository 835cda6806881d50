"""The opening pass over partitions: draw a sample to search on, and check that cutting changed nothing."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import ModelError
from ..fast.linear import is_worth_compiling
from ..parts import Part
from ..posing import no_values, pose
from ..problem import Problem
from ..reading.checks import bounds
from ..reading.structure import Structure, survey
from ..search.subsample import choose_units, sample_size, slice_rows
from ..search.units import jitter
from ..space import Point
from ..tensors import FLOAT, bytes_beside, generator, map_tensors, own_autograd
from .partitions import Loader, Partition, Partitions, count_rows
from .streamed import Streamed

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


def _shared(problem: Problem, point: Point) -> Tensor:
    """What no choice of rows may change: the density of everything else, and the parameters' bounds."""
    others = problem.only([part for part in problem.parts if part.role != "data"], priors=True)
    limits = [torch.tensor(x, dtype=FLOAT) for site in problem.space.sites.values() for x in bounds(site)]
    return torch.cat([others.expect(point).objective, *(x.flatten() for x in limits)])


def _log_marginal(problem: Problem, point: Point, rows: Tensor) -> Tensor:
    (part,) = problem.data
    if part.splits:
        return problem.with_parts([part.take(rows)]).answers(point).log_marginal[0]
    return problem.answers(point).log_marginal[0, rows]


def _halves_agree(problem: Problem, point: Point) -> bool:
    """Whether each row has the same density in half of the partition. The sample would not show a
    dependence that touches few rows, as filling gaps with the mean does.
    """
    (part,), runner, length = problem.data, problem.structure.runner, problem.data[0].latents.units
    is_as_given = not part.is_live and not bytes_beside([f.row_tensors() for f in part.factors], runner.args)
    if is_as_given or length < 4:
        return True
    values, logs = problem.space.restore(point.value[0]), []
    for half in slice(length // 2), slice(length // 2, None):
        structure = survey(runner.program, slice_rows(runner.args, half, length), values).read()
        logs.append(pose(structure).answers_at(structure.typical).log_marginal)
    whole = pose(problem.structure).answers(point).log_marginal
    return torch.allclose(torch.cat(logs, 1), whole, 1e-7, equal_nan=True)


def _dependence() -> ModelError:
    return ModelError(
        "The program depends on all its rows at once (through a mean, a length or a lag, perhaps), so it "
        "cannot take them in partitions. Pass such numbers in as constants, or load the data into memory."
    )


@own_autograd()
def _draw(loader: Loader, point: Point, share: float, seed: int, partition: Partition) -> _Draw | None:
    """About this share of the rows; or all that are distinct, if they are few. None if none has weight."""
    problem, length = loader.read(partition), count_rows(partition.args)
    if [part.latents.units for part in problem.data] != [length] or not _halves_agree(problem, point):
        raise _dependence()
    if not problem.n_observations:
        return None
    problem = problem.compact()
    loader.keep(partition, problem)
    (part,), count = problem.data, max(FEWEST_CHOSEN, round(share * length))
    chosen, weights = torch.arange(part.latents.units), part.weights
    if part.latents.units > 2 * count:
        chosen, weights = choose_units(
            part, count, partition.args, generator((seed + partition.first) % 2**63)
        )
    rows = chosen if part.numbers is None else part.numbers[chosen]
    labels = map_tensors(lambda x: x[rows], partition.labels)
    weights = torch.ones(len(rows), dtype=FLOAT) if weights is None else weights
    return _Draw(
        Partition(slice_rows(partition.args, rows, length), weights, labels),
        partition.first + rows,
        _log_marginal(problem, point, chosen),
        _shared(problem, point),
        len(chosen) == part.latents.units,
        problem.n_observations,
    )


def _joined(draws: list[_Draw], by_row: list[bool]) -> Partition:
    def join(*pieces: Any) -> Any:
        return map_tensors(lambda *tensors: torch.cat(tensors), *pieces)

    args, weights, labels, _ = zip(*(draw.rows for draw in draws), strict=True)
    arguments = zip(zip(*args, strict=True), by_row, strict=True)
    return Partition([join(*x) if varies else x[0] for x, varies in arguments], join(*weights), join(*labels))


def _wanted(part: Part, n_cells: int, longest: int) -> int:
    """The size of the sample: a few rows for each parameter, but no more than a partition holds."""
    return max(sample_size(part), min(longest, max(SAMPLES_WORTH * sample_size(part), 4 * n_cells)))


def stream(structure: Structure, partitions: Partitions, seed: int, room: int = 0) -> Problem:
    """The problem over all the partitions, read as `structure` was on some of their rows.

    Where they hold only a few distinct rows, as counts do, it is a plain problem over those.
    """
    head, total = pose(structure), sum(partitions.lengths)
    loader = Loader(structure.reading, is_worth_compiling(head.data[0], total), room)
    point = head.space.point(jitter(head, structure.typical)[None])
    share = _wanted(head.data[0], head.space.size, max(partitions.lengths)) / total
    draws = [draw for draw in partitions.map(partial(_draw, loader, point, share, seed)) if draw]
    if not draws:
        raise no_values()
    args = structure.runner.args
    rows = _joined(draws, [isinstance(x, Tensor) and x.shape[:1] == (count_rows(args),) for x in args])
    sample = dataclasses.replace(loader.read(rows), compiled=None)
    sample.data[0].numbers = torch.cat([draw.numbers for draw in draws])
    found = _shared(sample, point), sample.answers(point).log_marginal[0]
    before = torch.stack([draw.shared for draw in draws]), torch.cat([draw.log_marginal for draw in draws])
    if not all(torch.allclose(x, y, 1e-8, equal_nan=True) for x, y in zip(found, before, strict=True)):
        raise _dependence()
    if all(draw.is_complete for draw in draws):
        return sample
    counted = sum(draw.n_observations for draw in draws)
    return Streamed(
        sample.structure,
        sample.parts,
        compiled=loader.compiled,
        partitions=partitions,
        loader=loader,
        counted=counted,
    )
