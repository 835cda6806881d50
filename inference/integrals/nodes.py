"""What quadrature and the conjugate integrals share: the program's own log joint, at a few nodes.

The latents fall into small independent blocks, so one run of the program gives a node of every block. The
weighted nodes then stand for the posterior in the M-step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..core import Conditional, Expectations, Integral, Integrator, Point, sum_by
from ..core.tensors import LOG_2PI, padded

BATCH_CELLS = 2**20
"""How many densities are in hand at a time."""

LogJoint = Callable[[Tensor], Tensor]
"""From nodes [batch, state, node, block, slot], in unconstrained coordinates, to [batch, state, node, block].
"""


class Nodes(NamedTuple):
    """A rule's result, each [batch, state, ...]."""

    nodes: Tensor
    weights: Tensor  # [node, block]; they add up to 1
    log_integral: Tensor  # [block]
    entropy: Tensor  # [block]
    moments: Callable[[], tuple[Tensor, Tensor]] | None = None  # [block, slot]; None: those of the nodes


@dataclass(kw_only=True)
class ByNodes(Integral):
    """A kind gives its `rule`."""

    cells: Tensor  # [block, slot]: a cell, or one past the last
    places: Tensor  # of each cell in that table, flattened; one past its end for a cell that no row meets
    block_units: Tensor
    home: Tensor  # [block, slot]: the prior's centre
    log_joints: list[Callable[[Tensor], dict[str, Tensor]]]
    """For each state, from parameters and then latents [batch, cell] to [batch, block]."""
    constrain: Callable[[Tensor], Tensor]
    rows: int
    """How many densities one run takes."""

    can_draw = False

    def rule(self, log_joint: LogJoint, batch: tuple[int, int]) -> Nodes:
        """For so many starts and states."""
        raise NotImplementedError

    def log_joint(self, vectors: Tensor, nodes: Tensor) -> Tensor:
        """A slot that holds no cell has a standard normal density, which integrates to 1."""
        latents = padded(nodes.flatten(-2))[..., self.places].expand(-1, self.states, -1, -1)
        found = []
        for state, function in enumerate(self.log_joints):
            inputs = torch.cat([vectors[:, None].expand(-1, nodes.shape[2], -1), latents[:, state]], 2)
            chunks = inputs.flatten(0, 1).split(max(1, BATCH_CELLS // self.rows))
            if len(chunks) > 1 and vectors.requires_grad:  # keep one chunk's graph at a time
                function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
            found.append(
                torch.cat([function(chunk)["logs"] for chunk in chunks]).unflatten(0, inputs.shape[:2])
            )
        logs, is_spare = torch.stack(found, 1), self.cells == len(self.places)
        return logs - ((nodes.square() + LOG_2PI) * is_spare).sum(-1) / 2 if is_spare.any() else logs

    def by_cell(self, x: Tensor) -> Tensor:
        """From [..., block, slot]."""
        return torch.nn.functional.pad(x.flatten(-2), (0, 1), value=torch.nan)[..., self.places]

    def integrator(self, point: Point, blind: bool) -> Integrator:
        return partial(self._integrate, partial(self.log_joint, point.value), len(point))

    def _integrate(self, log_joint: LogJoint, batch: int, shares: Tensor | None) -> Conditional:
        if shares is None:
            found = self.rule(log_joint, (batch, self.states))
            logs = found.log_integral
        else:
            by_block = shares[:, :, None, self.block_units]
            found = self.rule(lambda nodes: (log_joint(nodes) * by_block).sum(1, keepdim=True), (batch, 1))
            logs = (log_joint(found.nodes).where(found.weights != 0, 0) * found.weights).sum(
                2
            ) + found.entropy

        def statistics(weights: Tensor) -> tuple[list[Any], Any]:
            return [], (found.nodes, found.weights * weights[:, :, None, self.block_units])

        def moments() -> tuple[Tensor, Tensor]:
            if found.moments:
                mean, variance = found.moments()
                return self.by_cell(mean), self.by_cell(variance)
            values, weights = (
                self.constrain(self.by_cell(found.nodes)),
                self.by_cell(found.weights[..., None].expand_as(found.nodes)),
            )
            mean = (values * weights).sum(2, keepdim=True)
            return mean[:, :, 0], ((values - mean).square() * weights).sum(2)

        return Conditional(sum_by(self.block_units, logs, self.units), statistics, moments)

    def expected_log_density(self, point: Point, statistics: Expectations) -> Tensor:
        nodes, weights = statistics.by_row
        return (self.log_joint(point.value, nodes).where(weights != 0, 0) * weights).flatten(1).sum(1)

    @property
    def needs_rows(self) -> bool:
        return True
