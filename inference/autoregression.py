"""Forecasts of a switching autoregression: a normal for each path of the states (Kim, 1994)."""

import math

import pyro.distributions as dist
import torch
from torch import Tensor

from .core.tensors import FLOAT, outer
from .predictive import Piece
from .reading.terms import Axes, Term

MOST_PATHS = 1024
"""Paths that differ only in older states are merged. That keeps the means and the variances exact."""


def paths_ahead(
    shares: Tensor, moves: list[Tensor], past: Tensor, intercepts: Tensor, ar: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights [path, step], and the means and standard deviations [path, step, column].

    A step is `intercepts[state] + past @ ar[state]` plus noise; `past` has the latest step first. `shares`
    are those of the states at the first step, and `moves` lead to each later one.
    """
    k, size, d = ar.shape
    older = k ** max(1, int(math.log(MOST_PATHS, max(k, 2))) - 1)
    matrix = torch.cat([ar, torch.eye(size, dtype=FLOAT)[:, : size - d].expand(k, -1, -1)], 2)
    shift, noise = (torch.nn.functional.pad(x, (0, size - d) * (x.dim() - 1)) for x in (intercepts, noise))
    weights, mean, covariance = shares[None], past[None], past.new_zeros(1, size, size)
    found = []
    for move in [*moves, moves[0] if moves else torch.eye(k, dtype=FLOAT)]:
        mean = torch.einsum("pi,kij->pkj", mean, matrix) + shift
        covariance = matrix.mT @ covariance[:, None] @ matrix + noise
        step = weights, mean[..., :d], covariance.diagonal(0, -2, -1)[..., :d].sqrt()
        found.append([x.flatten(0, 1) for x in step])
        # [merged, kept, ...]: the newest state is the fastest axis, so the oldest is the first.
        kept = min(weights.numel(), older)
        weights = (weights[..., None] * move).reshape(-1, kept, k)
        mean, covariance = mean.reshape(-1, kept, size), covariance.reshape(-1, kept, size, size)
        own = weights.sum(2, keepdim=True) + 1e-300
        own = own / own.sum(0)
        centre = (own * mean).sum(0)
        covariance = (own[..., None] * (covariance + outer(mean - centre, mean - centre))).sum(0)
        weights, mean = weights.sum(0), centre
    paths = len(found[-1][0])  # the earlier steps repeat theirs
    found = [[x.repeat_interleave(paths // len(x), 0) for x in step] for step in found]
    weights, means, spreads = (torch.stack(x, 1) for x in zip(*found, strict=True))
    return weights / weights.sum(0), means, spreads


def as_piece(sequences: list[tuple[Tensor, Tensor, Tensor]]) -> Piece:
    """The `paths_ahead` of several sequences, end to end."""
    paths = max(len(own[0]) for own in sequences)
    weights, means, spreads = (
        torch.cat([x.repeat_interleave(paths // len(x), 0) for x in each], 1)
        for each in zip(*sequences, strict=True)
    )
    axes, blank = Axes(tuple(means.shape), (0,), (paths,), (1,)), torch.tensor(math.nan, dtype=FLOAT)
    term = Term(dist.Normal(means, spreads, validate_args=False), blank, None, axes, "observed")
    return Piece(term, weights / weights.sum(0))
