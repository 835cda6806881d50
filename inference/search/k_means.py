"""k-means on weighted rows, for the few starts of a costly model."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy

from ..core.tensors import normal
from ..passes.dense import product

STEPS, STEPS_WHEN_SPLIT = 8, 4
MOST_ROUNDS, LEAST_GAIN = 6, 1e-3


class Clustering(NamedTuple):
    """For a batch of runs. The centres are the means of the rows that have each label."""

    centres: np.ndarray  # [run, cluster, column]
    counts: np.ndarray
    labels: np.ndarray
    cost: np.ndarray  # the sum of squares within the clusters, less a constant


def _sums(x: Tensor, labels: np.ndarray, clusters: int) -> np.ndarray:
    """[run, cluster, column], from each run's rows end to end."""
    places = from_numpy((labels + clusters * np.arange(len(labels))[:, None]).ravel())
    sums = x.new_zeros(len(labels) * clusters, x.shape[1]).index_add_(0, places, x)
    return sums.numpy().reshape(len(labels), clusters, -1)


def lloyd(x: Tensor, weights: Tensor, centres: np.ndarray, steps: int = STEPS) -> Clustering:
    """Lloyd's algorithm, until no label changes."""
    x, labels = torch.constant_pad_nd(x, (0, 1), 1.0), np.zeros(0, int)
    weighted, rows = (x * weights[:, None]).repeat(len(centres), 1), x.numpy()
    for _ in range(steps):
        planes = np.concatenate([-2 * centres, np.square(centres).sum(2, keepdims=True)], 2)
        scores = product(rows, planes.reshape(-1, rows.shape[1]).T).reshape(len(rows), len(centres), -1)
        before, labels = labels, scores.argmin(2).T
        if np.array_equal(before, labels):
            break
        sums = _sums(weighted, labels, centres.shape[1])
        counts = sums[..., -1:]
        centres = np.divide(sums[..., :-1], counts, out=centres.copy(), where=counts > 0)
    return Clustering(centres, counts[..., 0], labels, -(counts * np.square(centres)).sum((1, 2)))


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


def mended(x: Tensor, weights: Tensor, centres: np.ndarray, random: torch.Generator) -> np.ndarray:
    """Among many groups, Lloyd's algorithm leaves some centres on two, and some groups with two centres.
    So split every cluster and merge back the closest pairs, for as long as that gains.
    """
    best, k, total = lloyd(x, weights, centres[None]), len(centres), float(weights @ x.square().sum(1))
    for _ in range(MOST_ROUNDS):
        # A direction drawn from a cluster's own covariance leans along the line between any two groups in it.
        residuals = x - from_numpy(best.centres[0, best.labels[0]])
        nudges = _sums(residuals * normal(random, len(x), 1) * weights[:, None], best.labels, k)
        nudges *= 0.1 / np.maximum(best.counts[..., None], 1e-300)
        split = lloyd(x, weights, np.hstack([best.centres + nudges, best.centres - nudges]), STEPS_WHEN_SPLIT)
        found = lloyd(x, weights, _merged(split.centres[0], split.counts[0], k)[None], STEPS_WHEN_SPLIT)
        gain, best = best.cost - found.cost, min(best, found, key=lambda each: each.cost[0])
        if not gain > LEAST_GAIN * (total + best.cost):
            break
    return best.centres[0]
