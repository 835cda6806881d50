"""k-means on weighted rows, for the few starts of a costly model."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.tensors import normal, ratio

STEPS, STEPS_WHEN_SPLIT = 8, 4
MOST_ROUNDS, LEAST_GAIN = 6, 1e-3


class Clustering(NamedTuple):
    """For a batch of runs. The centres are the means of the rows that have each label."""

    centres: Tensor  # [run, cluster, column]
    counts: Tensor
    labels: Tensor
    cost: Tensor  # the sum of squares within the clusters, less a constant


def _sums(x: Tensor, labels: Tensor, clusters: int) -> Tensor:
    places = (labels + clusters * torch.arange(len(labels))[:, None]).flatten()
    sums = x.new_zeros(len(labels) * clusters, x.shape[1]).index_add_(0, places, x.repeat(len(labels), 1))
    return sums.view(len(labels), clusters, -1)


def lloyd(x: Tensor, weights: Tensor, centres: Tensor, steps: int = STEPS) -> Clustering:
    """Lloyd's algorithm, until no label changes."""
    x, before = torch.constant_pad_nd(x, (0, 1), 1.0), None
    weighted = x * weights[:, None]
    for _ in range(steps):
        scores = x @ torch.cat([-2 * centres, centres.square().sum(2, True)], 2).mT
        labels = torch.from_numpy(scores.numpy().argmin(2))  # five times quicker than torch's
        if before is not None and labels.equal(before):
            break
        totals, counts = _sums(weighted, labels, centres.shape[1]).tensor_split([-1], 2)
        centres, before = (totals / counts).where(counts > 0, centres), labels
    return Clustering(centres, counts[..., 0], labels, -(counts * centres.square()).sum((1, 2)))


def _merged(centres: np.ndarray, counts: np.ndarray, k: int) -> np.ndarray:
    """Ward's method: merge the pair that adds least to the sum of squares, until k are left."""
    centres, counts, is_left = centres.copy(), counts + 1e-100, np.ones(len(counts), bool)

    def costs_of(i: int) -> np.ndarray:
        costs = np.square(centres - centres[i]).sum(1) / (1 / counts + 1 / counts[i])
        return np.where(is_left & (np.arange(len(costs)) != i), costs, np.inf)

    costs = np.stack([*map(costs_of, range(len(counts)))])
    for _ in range(len(counts) - k):
        i, j = pair = [*divmod(int(costs.argmin()), len(counts))]
        centres[i], counts[i] = counts[pair] @ centres[pair] / counts[pair].sum(), counts[pair].sum()
        is_left[j], costs[j], costs[:, j] = False, np.inf, np.inf
        costs[i] = costs[:, i] = costs_of(i)
    return centres[is_left]


def mended(x: Tensor, weights: Tensor, centres: Tensor, random: torch.Generator) -> Tensor:
    """Among many groups, Lloyd's algorithm leaves some centres on two, and some groups with two centres.
    So split every cluster and merge back the closest pairs, for as long as that gains.
    """
    best, k, total = lloyd(x, weights, centres[None]), len(centres), weights @ x.square().sum(1)
    for _ in range(MOST_ROUNDS):
        # A direction drawn from a cluster's own covariance leans along the line between any two groups in it.
        residuals = (x - best.centres[0, best.labels[0]]) * normal(random, len(x), 1) * weights[:, None]
        nudges = 0.1 * ratio(_sums(residuals, best.labels, k), best.counts[..., None])
        split = lloyd(
            x, weights, torch.cat([best.centres + nudges, best.centres - nudges], 1), STEPS_WHEN_SPLIT
        )
        merged = torch.from_numpy(_merged(split.centres[0].numpy(), split.counts[0].numpy(), k))
        found = lloyd(x, weights, merged[None], STEPS_WHEN_SPLIT)
        gain, best = best.cost - found.cost, min(best, found, key=lambda each: float(each.cost))
        if not gain > LEAST_GAIN * (total + best.cost):
            break
    return best.centres[0]
