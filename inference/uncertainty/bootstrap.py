"""The bootstrap: refit to resampled units or clusters, from the estimate, and align the labels.

Where the data are only a few units, as one long chain is, new data are drawn from the fit instead.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...errors import DataError, ModelError
from ..core import Part
from ..core.tensors import generator
from ..data.sample import subsample
from ..latents.mixture import Mixture
from ..order.ordering import Ordering
from ..problem import Problem
from ..queries import read_at
from ..reading.simulating import observing, simulate
from .estimate import Estimate
from .posterior import equal_tails, spread
from .surface import Surface

REPLICATES, SLOW_REPLICATES = 1000, 200
"""Where they are refitted as a batch, and where one at a time."""
FEWEST_UNITS = 8


@dataclass
class Resampled(Part):
    """Independent rows under other weights for each run of a batch: `weights` are [batch, 1, unit]."""

    needs_rows = True  # which keeps it to the reference pass, the only one that never takes a batch apart

    @property
    def splits(self) -> bool:
        return False

    def total(self, log_marginal: Tensor) -> Tensor:
        return (log_marginal * self.unit_weights[:, 0]).sum(1)


def _weights(estimate: Estimate, count: int, random: np.random.Generator) -> Tensor:
    """[replicate, unit]. A frequency is so many units; a sampling weight goes with its unit."""
    weights = torch.cat([part.unit_weights for part in estimate.problem.data])
    groups = torch.arange(len(weights)) if estimate.clusters is None else estimate.clusters
    sizes = groups.bincount(weights).numpy()
    if estimate.clusters is not None or estimate.task.weight_type == "sampling":
        sizes = (sizes > 0) * 1.0
    copies = random.multinomial(max(1, round(sizes.sum())), sizes / sizes.sum(), count)
    return torch.from_numpy(copies / np.where(sizes > 0, sizes, 1))[:, groups] * weights


def _resampled(estimate: Estimate) -> Iterator[tuple[Problem, int]]:
    """Problems, each with the number of replicates that it holds."""
    problem, random = dataclasses.replace(estimate.problem, compiled=False), np.random.default_rng(0)
    others = [part for part in problem.parts if part.role != "data"]
    is_batched = all(type(part.latents) is Mixture for part in problem.data)
    batches = torch.arange(REPLICATES if is_batched else SLOW_REPLICATES)
    for count in map(len, batches.split(problem.batch_limit() if is_batched else 1)):
        shares = _weights(estimate, count, random).split([part.latents.units for part in problem.data], 1)
        parts = [
            Resampled(x.role, x.latents, x.factors, own[:, None], x.labels)
            if is_batched
            else dataclasses.replace(x, weights=own[0])
            for x, own in zip(problem.data, shares, strict=True)
        ]
        yield (problem if is_batched else estimate.problem).with_parts([*parts, *others]), count


def _simulated(estimate: Estimate) -> Iterator[tuple[Problem, int]]:
    task = estimate.task
    for seed in range(SLOW_REPLICATES):
        drawn = simulate(task.program, task.args, estimate.sites, seed)
        other = dataclasses.replace(task, program=observing(task.program, drawn))
        yield read_at(partial(other.problem, estimate.uses_priors, any_program=True), estimate.sites)[0], 1


def _refits(estimate: Estimate) -> Tensor:
    estimate = dataclasses.replace(estimate, keeps_units=estimate.task.weight_type == "sampling")
    problem, is_density = estimate.problem, estimate.draws is not None
    if problem.variational:
        raise ModelError.of(
            "The bootstrap needs the likelihood, and this model has only a bound. Leave out {option:by}."
        )
    if problem.is_streamed:
        raise ModelError.of(
            "The bootstrap needs every row at once, and these are read in parts. Leave out {option:by}, or "
            "use 'sandwich'."
        )
    estimate.check_size("The bootstrap")
    surface = Surface(problem, estimate.vector, is_density)
    basis = surface.basis(start := surface.inside(estimate.vector))
    replicates = _simulated if estimate.units < FEWEST_UNITS and estimate.clusters is None else _resampled
    refits = []
    for each, count in replicates(estimate):
        own = Surface(each, estimate.vector, is_density)
        vectors, _ = own.climbed(start.expand(count, -1), basis)
        refits.append(vectors[own.are_sound(vectors)])
    found = torch.cat(refits)
    if len(found) < SLOW_REPLICATES / 2:
        raise DataError.of(
            "Most replicates of these data have no fit. Leave out {option:by}, or use a smaller model."
        )
    ordering = Ordering(problem, subsample(problem, generator(0)), problem.labels)
    return estimate.at(ordering.aligned(found, estimate.vector)).where(
        ~estimate.quantities.isnan(), torch.nan
    )


def errors(estimate: Estimate) -> Tensor:
    return spread(estimate.remember("bootstrap", partial(_refits, estimate)))


def intervals(estimate: Estimate, level: float) -> Tensor:
    """Efron's percentile intervals."""
    return equal_tails(estimate.remember("bootstrap", partial(_refits, estimate)), level)
