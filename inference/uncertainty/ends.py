"""Profile intervals: how far each quantity can go before the log likelihood has fallen by z² / 2.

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
MOST_STEPS, LEAST_GAIN = 50, 2e-4
SCALINGS = 4
FAR = 30
"""An end is infinite if so many times the way to it still costs too little."""
SIGNS = torch.tensor([-1.0, 1.0], dtype=FLOAT)


class Ends:
    """The runs from one top toward the low and the high end of some quantities, in standard errors."""

    def __init__(self, top: "Top", which: Tensor, z: Tensor) -> None:
        self.top, self.surface, self.estimate = top, top.surface, top.estimate
        self.which, self.signs = which.repeat_interleave(2), SIGNS.repeat(len(which))
        self.z, self.origin = z[self.which], top.quantities[self.which]
        self.bounds = self.estimate.bounds[which].flatten()
        # The parameters of a component with no rows could be anything, and would mean nothing.
        is_open = self.estimate.bounds[self.which].isinf().any(1)
        self.fewest_rows = is_open * min(self.surface.problem.unit_weight, top.occupancy / 2)
        self.runs = torch.arange(len(self.which))

    def distances(self, w: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        """How far each run's quantity has gone its way, and the gradient of that."""
        with torch.enable_grad():
            w = w.detach().requires_grad_()
            found = self.estimate.at(self.surface.coordinates.vector(self.top.place(w)))
            found = self.signs[runs] * (found[torch.arange(len(w)), self.which[runs]] - self.origin[runs])
            return found.detach(), torch.autograd.grad(found.sum() + 0 * w.sum(), w)[0].nan_to_num()

    def shares(self, heights: Tensor, runs: Tensor) -> Tensor:
        """(r / z)²."""
        return (2 * (self.top.height - heights) / self.z[runs] ** 2).clamp(min=0)

    def straight(self, scalings: int) -> tuple[Tensor, Tensor]:
        """Where a quadratic surface would have the ends, moved along that line to r = z; and r / z."""
        _, slopes = self.distances(self.z.new_zeros(len(self.z), len(self.top.u)), self.runs)
        w = self.z[:, None] * torch.nn.functional.normalize(slopes, dim=1, eps=1e-300)
        ratios = torch.ones_like(self.z)
        for _ in range(scalings):
            w = w / ratios.clamp(0.5, 30)[:, None]
            ratios = self.shares(self.surface.heights(self.top.place(w)), self.runs).sqrt()
        return w, ratios

    def guessed(self) -> Tensor:
        """The ends, from two passes. They are right if the surface is near quadratic."""
        w, ratios = self.straight(2)
        return self.origin + self.signs * self.distances(w, self.runs)[0] / ratios

    def _goal(self, w: Tensor, runs: Tensor) -> tuple[Tensor, Tensor]:
        distances, slopes = self.distances(w, runs)
        heights, gradient, rows = self.surface.climbable(self.top.place(w))
        shares = self.shares(heights, runs)
        value = (distances.log() - shares ** (K / 2) / K).where(rows >= self.fewest_rows[runs], -math.inf)
        pull = shares ** (K / 2 - 1) / self.z[runs] ** 2
        return value, slopes / distances[:, None] + pull[:, None] * (gradient @ self.top.axes)

    def _start(self) -> Tensor:
        """On the straight line, drawn back until the goal is finite and its penalty is small."""
        w, ratios = self.straight(SCALINGS)
        w = w / ratios.clamp(1, 30)[:, None]
        for _ in range(SCALINGS):
            if (is_valid := self._goal(w, self.runs)[0].isfinite()).all():
                break
            w = w.where(is_valid[:, None], w / 4)
        return w

    def found(self) -> Tensor:
        """The ends, by L-BFGS."""
        start = self._start()
        last, values, gradients = start + math.nan, torch.zeros_like(self.z), torch.zeros_like(start)

        def goal(w: Tensor) -> tuple[Tensor, Tensor]:
            runs = (w != last).any(1).nonzero()[:, 0]  # the others have ended
            last[runs] = w[runs]
            values[runs], gradients[runs] = self._goal(w[runs], runs)
            return values.clone(), (gradients * values.isfinite()[:, None]).nan_to_num(0, 0, 0)

        search = LBFGS(goal, start, LEAST_GAIN, has_units=False)
        search.scale = self.z[:, None] ** 2 / 2
        w = search.run(MOST_STEPS).u.where(search.value.isfinite()[:, None], 0)
        shares = self.shares(self.surface.heights(self.top.place(w)), self.runs)
        distances = self.distances(w, self.runs)[0].clamp(min=0) * shares ** (-(shares ** (K / 2)) / 2)
        beyond, _, rows = self.surface.climbable(self.top.place(FAR * w))
        is_free = (self.shares(beyond, self.runs) < 1) & (rows >= self.fewest_rows) & self.bounds.isinf()
        room = self.signs * (self.bounds - self.origin)
        other_way = distances.view(-1, 2).flip(1).flatten()
        is_there = (room - distances < 0.005 * (distances + other_way)) | (is_free & (distances > 0))
        return self.bounds.where(is_there, self.origin + self.signs * distances)


class Top:
    """An optimum, with axes along which the surface falls alike. `height` is what falls are measured from."""

    def __init__(self, estimate: Estimate, surface: Surface, vector: Tensor) -> None:
        self.estimate, self.surface = estimate, surface
        self.height = surface.heights(surface.coordinates.locate(vector[None]))[0]
        self.quantities, self.u = estimate.at(vector[None])[0], surface.inside(vector[None])[0]
        self.axes, self.occupancy = (
            surface.basis(self.u).directions,
            float(occupancy(surface.problem.expect_at(vector))),
        )

    def place(self, w: Tensor) -> Tensor:
        return self.u + w @ self.axes.T

    def batches(self, which: Tensor, z: Tensor) -> list[Ends]:
        return [Ends(self, some, z) for some in which.split(max(1, self.surface.problem.batch_limit() // 2))]

    def ends(self, which: Tensor, z: Tensor) -> Tensor:
        return torch.cat([x.found() for x in self.batches(which, z)]).view(-1, 2)

    def guessed(self, which: Tensor, z: Tensor) -> Tensor:
        return torch.cat([x.guessed() for x in self.batches(which, z)]).view(-1, 2)
