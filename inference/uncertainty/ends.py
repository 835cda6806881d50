"""The ends of profile intervals: how far each quantity can go before the surface has fallen by z² / 2.

Each end is one run of a batch. It raises log(distance) - (r / z)^K / K, where r² is twice the fall (after
Neale and Miller, 1997). Any top of that lies on the profile, near r = z, where the distance grows as r to the
power (r / z)^K. So the rest of the way is known.
"""

import math

import torch
from torch import Tensor

from ..core.tensors import FLOAT
from ..updates.lbfgs import LBFGS
from .estimate import Estimate
from .surface import Surface, occupancy

K = 8
MOST_STEPS, LEAST_GAIN = 50, 1e-4
SCALINGS = 4
NEAR = 1e-3
"""An end with less than this share of the way to a bound left is at the bound."""
FAR = 30
"""An end is infinite if its run is still going so many standard errors out, and could go as far again."""
SIGNS = torch.tensor([-1.0, 1.0], dtype=FLOAT)


class Top:
    """An optimum, with axes along which the surface falls alike. A run's place is in their units."""

    def __init__(self, estimate: Estimate, surface: Surface, vector: Tensor) -> None:
        self.estimate, self.surface, self.u = estimate, surface, surface.inside(vector)
        self.height = surface.heights(surface.coordinates.locate(vector[None]))[0]
        self.axes, self.occupancy = (
            surface.basis(self.u).directions,
            occupancy(surface.problem.expect_at(vector)),
        )
        self.origin = estimate.at(surface.coordinates.vector(self.u[None]))[0]

    def place(self, w: Tensor) -> Tensor:
        return self.u + w @ self.axes.T

    def batches(self, which: Tensor, z: Tensor) -> list["Ends"]:
        return [Ends(self, some, z) for some in which.split(max(1, self.surface.batch // 2))]


class Ends:
    """The runs from one top toward the low and the high end of some quantities."""

    def __init__(self, top: Top, which: Tensor, z: Tensor) -> None:
        self.top, self.surface, self.estimate = top, top.surface, top.estimate
        self.which, self.signs = which.repeat_interleave(2), SIGNS.repeat(len(which))
        self.z, self.origin, self.bounds = (x[self.which] for x in (z, top.origin, self.estimate.bounds))
        self.rooms = SIGNS * (self.bounds - self.origin[:, None])
        # The parameters of a component with no rows could be anything, and would mean nothing.
        fewest = min(self.surface.problem.unit_weight, float(top.occupancy) / 2)
        self.fewest_rows, self.runs = self.bounds.isinf().any(1) * fewest, torch.arange(len(self.which))

    def _values(self, w: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        """Each run's own quantity, and its gradient."""
        with torch.enable_grad():
            w = w.detach().requires_grad_()
            found = self.estimate.at(self.surface.coordinates.vector(self.top.place(w)))
            found = found[torch.arange(len(w)), self.which[runs]]
            return found.detach(), torch.autograd.grad(found.sum() + 0 * w.sum(), w)[0].nan_to_num()

    def _distances(self, values: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        """How far each value has gone its way, in its log or logit if it has bounds; and the derivative."""
        rooms, moved, signs = self.rooms[runs] * (1 + NEAR), values - self.origin[runs], self.signs[runs]
        left = rooms - SIGNS * moved[:, None]
        logs, is_real = (-SIGNS * (left / rooms).log()).where(rooms.isfinite(), 0), rooms.isinf().all(1)
        return signs * moved.where(is_real, logs.sum(1)), signs * left.reciprocal().sum(1).where(~is_real, 1)

    def _shares(self, heights: Tensor, runs: Tensor) -> Tensor:
        """(r / z)²."""
        return (2 * (self.top.height - heights) / self.z[runs] ** 2).clamp(min=0)

    def _straight(self, scalings: int) -> tuple[Tensor, Tensor]:
        """Where a quadratic surface would have the ends, moved along that line to r = z; and r / z."""
        _, slopes = self._values(self.z.new_zeros(len(self.z), len(self.top.u)), self.runs)
        w = (self.signs * self.z)[:, None] * torch.nn.functional.normalize(slopes, dim=1, eps=1e-300)
        ratios = torch.ones_like(self.z)
        for _ in range(scalings):
            w = w / ratios.clamp(0.5, 4)[:, None]
            ratios = self._shares(self.surface.heights(self.top.place(w)), self.runs).sqrt()
        return w, ratios

    def guessed(self) -> Tensor:
        """[quantity, 2], from two passes. They are right if the surface is near quadratic."""
        w, ratios = self._straight(2)
        return (self.origin + (self._values(w, self.runs)[0] - self.origin) / ratios).view(-1, 2)

    def _goal(self, w: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = self._values(w, runs)
        distances, rates = self._distances(values, runs)
        heights, gradient, rows = self.surface.climbable(self.top.place(w))
        shares = self._shares(heights, runs)
        goal = (distances.log() - shares ** (K / 2) / K).where(rows >= self.fewest_rows[runs], -math.inf)
        pull = shares ** (K / 2 - 1) / self.z[runs] ** 2
        gradient = slopes * (rates / distances)[:, None] + pull[:, None] * (gradient @ self.top.axes)
        return goal, gradient.where(goal.isfinite()[:, None], 0)

    def _start(self) -> Tensor:
        """On the straight line, drawn back until the goal is finite and its penalty is small."""
        w, ratios = self._straight(SCALINGS)
        w = w / ratios.clamp(1, 30)[:, None]
        for _ in range(SCALINGS):
            if (is_valid := self._goal(w, self.runs)[0].isfinite()).all():
                break
            w = w.where(is_valid[:, None], w / 8)
        return w

    def _searched(self) -> LBFGS:
        start = self._start()
        last, goals, gradients = start + math.nan, torch.zeros_like(self.z), torch.zeros_like(start)

        def goal(w: Tensor) -> tuple[Tensor, Tensor]:
            if len(runs := (w != last).any(1).nonzero()[:, 0]):  # the others have ended
                last[runs] = w[runs]
                goals[runs], gradients[runs] = self._goal(w[runs], runs)
            return goals.clone(), gradients.clone()

        search = LBFGS(goal, start, LEAST_GAIN, has_units=False)
        search.scale = self.z[:, None] ** 2 / 2
        return search.run(MOST_STEPS)

    def found(self) -> Tensor:
        """[quantity, 2], by L-BFGS."""
        search = self._searched()
        w = search.u.where(search.value.isfinite()[:, None], 0)
        shares = self._shares(self.surface.heights(self.top.place(w)), self.runs)
        values, _ = self._values(w, self.runs)
        distances, rates = self._distances(values, self.runs)
        values = values + (distances / rates * (shares ** (-(shares ** (K / 2)) / 2) - 1)).nan_to_num()
        bounds, rooms = (x[self.runs, self.runs % 2] for x in (self.bounds, self.rooms))
        is_there = self.signs * (bounds - values) <= 2 * NEAR * rooms
        beyond = self._shares(self.surface.heights(self.top.place(2 * w)), self.runs)
        is_free = (beyond < 1) & ~search.done & (w.norm(dim=1) > FAR)
        return bounds.where(is_there.where(rooms.isfinite(), is_free), values).view(-1, 2)
