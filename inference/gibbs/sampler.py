"""Markov chains in which each step is a jump, if one is taken, and then a sweep."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import Point
from ..problem import Problem
from .hamiltonian import Hamiltonian
from .jumps import Jumps
from .sweep import draw_latents, draw_parameters


@dataclass
class Sampler:
    """The chains are the batch of `point`. A step leaves out whichever move is None."""

    point: Point
    swept: Problem | None
    on_step: Callable[[], None]
    jumps: Jumps | None = None
    hamiltonian: Hamiltonian | None = None
    period: int = 1
    """With jumps, one step in so many has a sweep."""
    acceptance: float = 0.0
    """The share of the last run's offers that were taken."""

    def sweep(self, point: Point) -> Point:
        """The latents, the conjugate sites, and then any Hamiltonian step."""
        self.on_step()
        given = None
        if self.swept:
            expected = draw_latents(self.swept, point)
            point = Point(draw_parameters(self.swept, expected), beliefs=expected.point.beliefs)
            given = expected if self.swept.variational else None  # such latents cannot be summed out
        if self.hamiltonian:
            point = dataclasses.replace(point, value=self.hamiltonian(point.value, given))
        return point

    def run(self, steps: int) -> Tensor:
        """[step, chain, cell]."""
        if self.jumps:
            return self._run_with_jumps(self.jumps, steps)
        draws = []
        for _ in range(steps):
            self.point = self.sweep(self.point)
            draws.append(self.point.value)
        return torch.stack(draws)

    def _run_with_jumps(self, jumps: Jumps, steps: int) -> Tensor:
        """A step that jumps does not wait for the one before, so nearly all the steps can be one batch.

        Suppose that all jump. Then redo each step whose start turns out otherwise, until none does. What
        is kept of a step depends only on the steps before it, so this is the chain that a loop would give.
        """
        first, chains = self.point.value, len(self.point)
        offers, offered, bars = (x.unflatten(0, (steps, chains)) for x in jumps.offers(steps * chains))
        # Each chain's draws and their weights, after its starting point; and where each step set out from.
        draws, starts = torch.cat([first[None], offers]), torch.full_like(offers, math.nan)
        weights = torch.cat([jumps.log_weights(first)[None], torch.full_like(bars, -math.inf)])
        has_sweep = (torch.arange(steps)[:, None] % self.period == 0) & bool(self.swept or self.hamiltonian)
        while True:
            is_taken = weights[:-1] < bars
            wanted = offers.where(is_taken[..., None], draws[:-1])
            is_stale = (wanted.view(torch.long) != starts.view(torch.long)).any(2)
            if not is_stale.any():
                break
            is_stale[1:] &= is_taken[1:] | ~is_stale[:-1]
            starts[is_stale] = draws[1:][is_stale] = wanted[is_stale]
            weights[1:][is_stale] = offered.where(is_taken, weights[:-1])[is_stale]
            if (now := is_stale & has_sweep).any():
                moved = torch.cat([self.sweep(x).value for x in jumps.problem.in_batches(starts[now])])
                draws[1:][now], weights[1:][now] = moved, jumps.log_weights(moved)
        self.point, self.acceptance = Point(draws[-1]), float(is_taken.double().mean())
        return draws[1:]
