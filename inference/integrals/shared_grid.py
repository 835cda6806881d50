"""Bock and Aitkin's quadrature for many discrete answers to one normal latent, as in a test.

All blocks share evenly spaced nodes. An answer's log density at a node is then a cell of one small table, a
block's log joint is a sum of such cells, and the M-step needs only each cell's expected count.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import Conditional, Expectations, Integrator, Point, sum_by
from ..core.tensors import FLOAT
from .quadrature import Quadrature

GRIDS = ((71, 7.0), (141, 8.4), (281, 9.8), (561, 11.2))
"""So many nodes, out to so many of the prior's standard deviations. Each pass takes one that is fine."""
NODES_A_RUN = GRIDS[0][0]
"""One run of the program gives so many nodes of a table, each from rows of its own."""
FINE = 1e-3
"""For a block's `doubt`. Its error is then about the square of this."""


class _Posterior(NamedTuple):
    nodes: Tensor  # [batch, node]
    weights: Tensor  # [batch, node, block]
    log_integral: Tensor  # [batch, 1, block]

    @property
    def doubt(self) -> Tensor:
        """[batch, block]: the relative error of every second node alone, or else that of ending here."""
        return (2 * self.weights[:, ::2].sum(1) - 1).abs().maximum(self._at_the_ends / FINE).nan_to_num()

    @property
    def _at_the_ends(self) -> Tensor:
        return self.weights[:, 0] + self.weights[:, -1]

    @property
    def is_missed(self) -> bool:
        """Whether some posterior lies beyond the nodes, or between them."""
        return bool((self._at_the_ends > FINE**2).any() or (self.weights > 0.5).any())


@dataclass(kw_only=True)
class SharedGrid(Quadrature):
    """Where even the finest grid misses a posterior, the pass takes the adaptive nodes."""

    prior: Callable[[Tensor], dict[str, Tensor]]
    """From parameters to the latent's "loc" and "scale"."""
    table: Callable[[Tensor, Tensor], Tensor]
    """From parameters and nodes [batch, node] to log densities [batch, node, answer]."""
    answers: Tensor  # [answer, block]: 1 where the block gave it
    is_shared: bool = True
    _first: int = field(default=0, init=False)
    """The grid to try next. It moves back only with room to spare, so that nearby points share one."""

    @property
    def algorithm(self) -> str:
        shared = "by quadrature on one grid for all units (not exact: nodes are added until it settles)"
        return shared if self.is_shared else super().algorithm

    def _nodes(self, vectors: Tensor, count: int, reach: float) -> Tensor:
        prior = self.prior(vectors)
        return prior["loc"] + prior["scale"] * torch.linspace(-reach, reach, count, dtype=FLOAT)

    def holds(self, vector: Tensor) -> bool:
        """Whether the table gives the program's own log joint. It does not if a row has a covariate, say."""
        nodes = self._nodes(vector[None], 3, 1.3)
        own = self.log_joint(vector[None], nodes.view(1, 1, -1, 1, 1).expand(1, 1, -1, *self.cells.shape))
        turns = torch.arange(NODES_A_RUN) % 3  # so that every row of a run is tried
        return (self.table(vector[None], nodes[:, turns]) @ self.answers).allclose(own[:, 0, turns], 1e-11, 0)

    def _posterior(self, vectors: Tensor, count: int, reach: float) -> _Posterior:
        nodes = self._nodes(vectors.detach(), count, reach)
        table = self.table(vectors, nodes)
        # A node so far out that a formula overflows has no weight.
        logs = table.where(table.isfinite() | table.isnan().all(1, keepdim=True), -1e30) @ self.answers
        top = logs.amax(1, keepdim=True)
        densities = (logs - top).clamp(min=-230).exp()  # smaller numbers would slow the products
        totals, spacing = densities.sum(1, keepdim=True), nodes[:, 1, None, None] - nodes[:, 0, None, None]
        return _Posterior(nodes, densities / totals, top + (totals * spacing).log())

    def _fine(self, vectors: Tensor) -> _Posterior | None:
        """On a grid that is fine, or else on the finest. None if that one misses a posterior."""
        for level in range(self._first, len(GRIDS)) if self.is_shared else ():
            found = self._posterior(vectors, *GRIDS[level])
            doubt = float(found.doubt.detach().max())
            self._first = max(0, level - (doubt < FINE**3))
            if doubt < FINE or (level + 1 == len(GRIDS) and not found.is_missed):
                return found
        return None

    def integrator(self, point: Point, blind: bool) -> Integrator:
        if (found := self._fine(point.value)) is None:
            return super().integrator(point, blind)
        nodes, shares, log_integral = found

        def statistics(weights: Tensor) -> tuple[list[Any], Any]:
            counts = (shares * weights[..., self.block_units]) @ self.answers.T
            return [], (nodes, torch.threshold(counts, 1e-80, 0.0))

        def moments() -> tuple[Tensor, Tensor]:
            mean = nodes[:, None] @ shares
            variance = ((nodes[..., None] - mean).square() * shares).sum(1, keepdim=True)
            return self.by_cell(mean[..., None]), self.by_cell(variance[..., None])

        return lambda _: Conditional(sum_by(self.block_units, log_integral, self.units), statistics, moments)

    def expected_log_density(self, point: Point, statistics: Expectations) -> Tensor:
        if not _are_counts(statistics):
            return super().expected_log_density(point, statistics)
        nodes, counts = statistics.by_row
        return (self.table(point.value, nodes).where(counts != 0, 0) * counts).sum((1, 2))

    def thinned(self, statistics: Expectations) -> Expectations | None:
        return statistics if _are_counts(statistics) else super().thinned(statistics)

    def refine(self, point: Point, weights: Tensor | None) -> bool:
        if self.is_shared and not self.holds(point.value[0]):
            self.is_shared = False
            super().refine(point, weights)
            return True
        if (found := self._fine(point.value)) is None:
            return super().refine(point, weights)
        errors = found.doubt[0].square()
        self._error = float(errors.sum() if weights is None else errors @ weights[self.block_units])
        return False


def _are_counts(statistics: Expectations) -> bool:
    """Whether they come from a grid, and not from the adaptive nodes."""
    return statistics.by_row[0].dim() == 2
