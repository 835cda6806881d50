"""Profile intervals: the values of a quantity at which the log likelihood, or posterior, can stay within
z² / 2 of its top. They need no parabola, so they serve on a boundary, along a ridge and with few rows.
"""

from functools import cached_property

import torch
from scipy.special import chdtri
from torch import Tensor

from ..order.rotation import Rotations
from . import wald
from .ends import Top
from .estimate import Estimate, normal_quantile
from .rivals import find_rivals
from .surface import Surface


class Profile:
    """`z` is the normal quantile, or what stands for it."""

    def __init__(self, estimate: Estimate, z: float) -> None:
        estimate.check_size("A profile")
        self.estimate, self.z = estimate, torch.full_like(estimate.quantities, z)
        self.surface = Surface(estimate.problem, estimate.vector, is_density=estimate.draws is not None)
        if estimate.task.weight_type == "sampling" and estimate.draws is None:
            # Rao and Scott (1984): the fall is on the scale of the design effect.
            self.z *= (estimate.errors / wald.errors(estimate)).nan_to_num(1, 1)

    @cached_property
    def possible(self) -> Tensor:
        """The quantities that have a profile. One that a rotation changes could be anything."""
        estimate = self.estimate
        rotations = [x for x in estimate.problem.planned(Rotations).found if x.turns_freely]
        turned = {site.name for rotation in rotations for site, _ in rotation.turned}
        marks = {name: ~x.isnan() & (name not in turned) for name, x in estimate.params.items()}
        return estimate.flat(marks) & bool(self.surface.coordinates.size)

    @cached_property
    def top(self) -> Top:
        """The estimate's own, which a posterior mean is only near."""
        vector = self.estimate.vector[None]
        if self.estimate.draws is not None or self.estimate.method == "vem":
            vector, _ = self.surface.tops(vector)
        return Top(self.estimate, self.surface, vector[0])

    def rivals(self, level: float) -> list[Top]:
        """The other optima that a joint confidence region of this level would hold."""
        reach = float(chdtri(self.surface.coordinates.size, 1 - level)) / 2
        return [
            Top(self.estimate, self.surface, x) for x in find_rivals(self.surface, self.top.height, reach)
        ]

    def ends(self, which: Tensor, top: Top, others: Tensor, spent: float = 0.0) -> Tensor:
        """`others`, with these quantities' ends about a top. `spent` is a fall already taken."""
        z = (self.z**2 - 2 * spent).sqrt()
        if not len(which := (which & self.possible & (z > 0)).nonzero()[:, 0]):
            return others
        found = torch.cat([each.found() for each in top.batches(which, z)])
        return others.index_put((which,), hull(found, self.estimate.quantities[which, None].expand(-1, 2)))


def hull(first: Tensor, second: Tensor) -> Tensor:
    """The least intervals that hold both. NaN yields to a number."""
    return torch.stack([first[:, 0].fmin(second[:, 0]), first[:, 1].fmax(second[:, 1])], 1)


def intervals(estimate: Estimate, level: float) -> Tensor:
    """The textbook's, with χ²'s cutoff, over every optimum that is within it."""
    profile = Profile(estimate, normal_quantile(level))
    found = wald.intervals(estimate, level)
    if profile.possible.any():
        found = profile.ends(profile.possible, profile.top, found)
        for rival in profile.rivals(level):
            spent = max(0.0, float(profile.top.height - rival.height))
            found = hull(found, profile.ends(profile.possible, rival, found, spent))
    return found
