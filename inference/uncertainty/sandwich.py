"""Errors that hold where the model's densities are wrong, the weights are a survey's, or units cluster.

The covariance is H⁻¹ (Σ s sᵀ) H⁻¹, for the information H and the score s of each unit or cluster.
"""

from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor

from ...errors import ModelError
from ..core import Part
from ..core.tensors import FLOAT
from ..diagnostics.information import SCORE_STEP
from ..passes.reference import blocks
from ..problem import Problem
from .estimate import Estimate


def _scores(vectors: Tensor, problem: Problem) -> Iterator[tuple[Part, Tensor]]:
    """Blocks, with their scores [direction, unit] by central differences between the halves of `vectors`."""
    for part in problem.data:
        for _, block in blocks(part, len(vectors)):
            alone = problem.with_parts([block])
            logs = [alone.answers(point).log_marginal for point in alone.in_batches(vectors)]
            above, below = torch.cat(logs).chunk(2)
            yield block, (above - below) / (2 * SCORE_STEP)


def _products(vectors: Tensor, problem: Problem) -> Tensor:
    total = torch.zeros(len(vectors) // 2, len(vectors) // 2, dtype=FLOAT)
    for block, scores in _scores(vectors, problem):
        total += (scores * block.unit_weights) @ scores.T
    return total


def _by_cluster(vectors: Tensor, problem: Problem, clusters: Tensor) -> Tensor:
    """The clusters' scores add up to 0, which the usual factor G / (G - 1) makes up for."""
    totals, start = torch.zeros(len(vectors) // 2, int(clusters.max()) + 1, dtype=FLOAT), 0
    for block, scores in _scores(vectors, problem):
        totals.index_add_(1, clusters[start : start + scores.shape[1]], scores * block.unit_weights)
        start += scores.shape[1]
    count = int(totals.any(0).sum())
    return totals @ totals.T * count / max(1, count - 1)


def errors(estimate: Estimate) -> Tensor:
    problem, found, task = estimate.problem, estimate.information, estimate.task
    if not problem.is_streamed and estimate.units < 2:
        raise ModelError.of(
            "The sandwich compares independent units, and these data are all one. Leave out {option:by}, or "
            "use 'bootstrap'."
        )
    if not (vectors := found.nudged()).numel():
        return estimate.flat(found.standard_errors(estimate.derive))
    if estimate.clusters is not None:
        filling = _by_cluster(vectors, problem, estimate.clusters)
    else:
        if task.weight_type == "sampling":
            checkpoints = problem.structure.checkpoints
            problem = task.with_squared_weights().problem(
                estimate.uses_priors, 0, checkpoints, any_program=True
            )
        filling = reduce(torch.add, problem.compact().each(partial(_products, vectors)))
    values, axes = torch.linalg.eigh(filling)
    return estimate.flat(found.standard_errors(estimate.derive, axes * values.clamp(min=0).sqrt()))
