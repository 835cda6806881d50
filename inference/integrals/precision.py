"""A Gaussian posterior from its sparse precision: the means, and the covariances where it has entries.

The entries lie in one vector, at `places`. A last place takes whatever belongs to no cell.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor

from ...errors import ModelError
from ..core.tensors import FLOAT, padded

LARGEST_BLOCK = 3000
"""Of latent cells that hang together, unless they form a chain."""
MOST_ENTRIES = 2**25
WIDEST_BAND = 128
LARGEST_SMALL_BLOCK = 128


class Solution(NamedTuple):
    """Each is [batch, state, ...]."""

    mean: Tensor  # by cell, and then a 0
    covariance: Tensor  # by place
    log_pivots: Tensor  # by cell; over a block they add up to the log determinant of its precision


class Precision(Protocol):
    size: int
    in_words: str

    def places(self, first: Tensor, second: Tensor) -> Tensor:
        """Of the entries between these cells."""

    def diagonal(self, entries: Tensor) -> Tensor:
        """By cell."""

    def solve(self, entries: Tensor, information: Tensor) -> Solution:
        """For the density exp(informationᵀ z - zᵀ precision z / 2). NaN unless it is positive definite."""


def _ranks(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))


class Dense:
    """Each block as a full matrix, and the blocks of one size as a batch."""

    def __init__(self, blocks: Tensor) -> None:
        counts = blocks.bincount()
        self.order = (counts[blocks] * len(counts) + blocks).argsort(stable=True)
        self.rank, sides = self.order.argsort(), counts[blocks][self.order]
        self.sides, self.cells = (x.tolist() for x in sides.unique_consecutive(return_counts=True))
        slots = torch.cat([torch.arange(n) % side for side, n in zip(self.sides, self.cells, strict=True)])
        self.rows, self.slots = (padded(x[self.rank]) for x in (sides.cumsum(0) - sides, slots))
        self.size = int(sides.sum())
        self.in_words = "unit by unit" if len(counts) > 1 else "all at once"

    def places(self, first: Tensor, second: Tensor) -> Tensor:
        return (self.rows[first] + self.slots[second]).where(
            first.maximum(second) < len(self.rank), self.size
        )

    def diagonal(self, entries: Tensor) -> Tensor:
        return entries.index_select(2, (self.rows + self.slots)[:-1])

    def solve(self, entries: Tensor, information: Tensor) -> Solution:
        squares = entries[..., :-1].split(
            [side * n for side, n in zip(self.sides, self.cells, strict=True)], -1
        )
        found = []
        for side, square, own in zip(
            self.sides, squares, information[..., self.order].split(self.cells, -1), strict=True
        ):
            if side == 1:
                found.append((own / square, 1 / square, square.log()))
                continue
            root, failed = torch.linalg.cholesky_ex(square.unflatten(-1, (-1, side, side)))
            whiten = torch.linalg.solve_triangular(root, torch.eye(side, dtype=FLOAT), upper=False)
            mean = whiten.mT @ (whiten @ own.unflatten(-1, (-1, side, 1)))
            log_pivots = (2 * root.diagonal(0, -2, -1).log()).masked_fill(failed[..., None] > 0, torch.nan)
            found.append((mean.flatten(-3), (whiten.mT @ whiten).flatten(-3), log_pivots.flatten(-2)))
        mean, covariance, log_pivots = (torch.cat(x, -1) for x in zip(*found, strict=True))
        return Solution(padded(mean[..., self.rank]), padded(covariance), log_pivots[..., self.rank])


class Banded:
    """Cells in an order that keeps neighbours close. Along a chain this is the Kalman smoother, in its
    information form. Both halves of the matrix share their places.
    """

    def __init__(self, order: Tensor, width: int, is_chain: bool) -> None:
        self.order, self.rank, self.width, self.size = order, _ranks(order), width, len(order) * width
        self.is_in_order = bool((order.diff() == 1).all())
        self.in_words = "by a Kalman smoother" if is_chain else "unit by unit"

    def places(self, first: Tensor, second: Tensor) -> Tensor:
        i, j = padded(self.rank)[first], padded(self.rank)[second]
        return (i.minimum(j) * self.width + (i - j).abs()).where(
            first.maximum(second) < len(self.rank), self.size
        )

    def _by_cell(self, x: Tensor) -> Tensor:
        return x if self.is_in_order else x.index_select(2, self.rank)

    def diagonal(self, entries: Tensor) -> Tensor:
        return self._by_cell(entries[..., : -1 : self.width])

    def solve(self, entries: Tensor, information: Tensor) -> Solution:
        from ..kernels.banded import smooth

        mean = padded(information[..., :-1] if self.is_in_order else information.index_select(2, self.order))
        factor, covariance, pivots = (
            entries.clone(),
            torch.zeros_like(entries),
            torch.empty_like(mean[..., :-1]),
        )
        smooth(self.width, *(x.flatten(0, 1).numpy() for x in (factor, mean, covariance, pivots)))
        mean = mean if self.is_in_order else padded(self._by_cell(mean))
        return Solution(mean, covariance, self._by_cell(pivots.log_()))


def plan_precision(blocks: Tensor, indices: list[Tensor], compiled: bool, name: str) -> Precision:
    """The quickest form. Each of `indices` is [slot, row]: the cells that a row joins."""
    counts, size = blocks.bincount(), len(blocks)
    largest = int(counts.max())
    if largest <= LARGEST_SMALL_BLOCK:
        is_many = compiled and 1 < largest <= 16
        return Banded(blocks.argsort(stable=True), largest, False) if is_many else Dense(blocks)

    def width(order: Tensor) -> int:
        ranks = [(padded(_ranks(order))[x], x < size) for x in indices]
        return 1 + max(int((x.where(has, -1).amax(0) - x.where(has, size).amin(0)).max()) for x, has in ranks)

    order = torch.arange(size)
    if (narrowest := width(order)) > 2 * max(map(len, indices)):
        pairs = torch.cat([torch.stack([x.amin(0).expand_as(x), x]).flatten(1) for x in indices], 1)
        edges = pairs[:, pairs[1] < size].numpy()
        graph = coo_array((np.ones(edges.shape[1]), edges), shape=(size, size)).tocsr()
        order = min(order, torch.tensor(reverse_cuthill_mckee(graph).copy()).long(), key=width)
        narrowest = width(order)
    if narrowest <= min(WIDEST_BAND, largest // 4):
        return Banded(order, narrowest, True)
    if largest > LARGEST_BLOCK or counts.square().sum() > MOST_ENTRIES:
        raise ModelError(
            f"'{name}' has {largest:,} cells that hang together, and not as a chain. The limit is "
            f"{LARGEST_BLOCK:,}, and {MOST_ENTRIES:,} pairs in all. Use fewer crossed levels, or "
            f"method='svi'."
        )
    return Dense(blocks)
