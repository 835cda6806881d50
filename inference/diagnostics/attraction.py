"""A quick proof that a point is a maximum at which the data identify every parameter.

The eigenvalues of the Jacobian of EM's step are the shares of the information that are missing (Dempster,
Laird and Rubin, 1977). A ridge has one of 1, and a saddle one above it.
"""

import numpy as np
import torch
from torch import Tensor

from ..em import EM
from ..passes.dense import product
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
    if any(x.counts.min() < problem.unit_weight for x in entries if x.factor.is_observed):
        return False  # a component that is fading away has a stable mean, of which the data say nothing
    (cells,), point = (space.mask(structure.closed_form) & space.free).numpy().nonzero(), vector.numpy()
    units = problem.planned(Units).at(vector[None]).numpy()[0]
    steps = STEP * np.where(space.is_probability.numpy() & (point > 0.5), -units, units)[cells]
    moved = np.tile(point, (1 + len(cells), 1))
    moved[1 + np.arange(len(cells)), cells] += steps
    batches = torch.from_numpy(moved).split(problem.batch_limit())
    following = np.vstack([EM(problem).step(x)[1].numpy() for x in batches])[:, cells]
    with np.errstate(all="ignore"):  # where it repels, the powers overflow
        power = (following[1:] - following[0]) / steps
        return any(np.square(power := product(power, power)).sum() < SHRUNK**2 for _ in range(SQUARINGS))
