"""A quick proof that a point is a maximum at which the data identify every parameter.

The eigenvalues of the Jacobian of EM's step are the shares of the information that are missing (Dempster,
Laird and Rubin, 1977). A ridge has one of 1, and a saddle one above it.
"""

import torch
from torch import Tensor

from ..em import EM
from ..problem import Problem
from ..updates.units import Units

STEP = 1e-6
"""In each cell's natural unit."""
SQUARINGS, SHRUNK = 12, 1e-6
"""If 2¹² steps shrink every direction so far, the data hold at least 0.3% of the information along each."""


def attracts(problem: Problem, vector: Tensor) -> bool:
    """Whether closed-form steps lead back to the vector from every side. False proves nothing."""
    space, structure = problem.space, problem.structure
    if structure.gradient or structure.newton or problem.integrals or problem.variational:
        return False
    entries = problem.expect_at(vector).entries.values()
    if any((x.counts < problem.unit_weight).any() for x in entries if x.factor.is_observed):
        return False  # a component that is fading away has a stable mean, of which the data say nothing
    cells = (space.mask(structure.closed_form) & space.free).nonzero()[:, 0]
    units = problem.planned(Units).at(vector[None])[0, cells]
    steps = STEP * units * torch.where(space.is_probability & (vector > 0.5), -1, 1)[cells]
    moved = vector.repeat(1 + len(cells), 1)
    moved[1:, cells] += steps.diag()
    following = torch.cat([EM(problem).step(x)[1] for x in moved.split(problem.batch_limit())])[:, cells]
    power = (following[1:] - following[0]) / steps
    return any((power := power @ power).norm() < SHRUNK for _ in range(SQUARINGS))
