"""A natural unit for each parameter cell, so that distances do not depend on the units of the data."""

import torch
from torch import Tensor

from ..arguments.affine import Affine
from ..arguments.lookup import Lookup
from ..core import Coordinates
from ..core.tensors import FLOAT, generator, normal
from ..families.gaussian.factor import gaussians
from ..problem import Problem

JITTER = 0.2


class Units:
    """A mean's unit is its standard deviation; a covariance's or rate's is itself; a probability's is 1."""

    def __init__(self, problem: Problem, vectors: Tensor) -> None:
        space = problem.space
        size = space.size
        self.size = size
        # unit² = factor · x[left] · x[right] + floor², where x[size] is 1
        self.left, self.right = torch.full((2, size), size)
        for site in space.having("covariance"):
            diagonal = site.matrices(torch.arange(size)).diagonal(0, -2, -1)
            site.matrices(self.left).copy_(diagonal[..., None])
            site.matrices(self.right).copy_(diagonal[..., None, :])
        self.factor, self.floor = torch.ones(size, dtype=FLOAT), torch.zeros(size, dtype=FLOAT)
        sizes = vectors[:, :size].abs().nanmedian(0).values.nan_to_num()
        for site in space.having("rate", "other", "location"):
            self.left[site.cells] = self.right[site.cells] = torch.arange(size)[site.cells]
            self.floor[site.cells] = sizes[site.cells].mean() * (1e-3 if site.link.kind == "rate" else 1)
        for factor in reversed(gaussians(problem.factors, "mean")):
            if covariance := factor.closed_form("covariance"):
                self._from_noise(factor.closed_form("mean"), covariance)

    @property
    def is_by_noise(self) -> Tensor:
        """The cells whose unit follows from a standard deviation."""
        return self.right == self.size

    def _from_noise(self, mean: Affine, covariance: Lookup) -> None:
        """A coefficient's unit is the change that moves the mean by one standard deviation."""
        cells, (steepest, column) = mean.cells, mean.matrix.abs().amax(2).max(2)
        owner = covariance.cells.diagonal(0, -2, -1).gather(2, column)
        variance = (covariance.multiplier + covariance.constant).diagonal(0, -2, -1).gather(2, column)
        used = (steepest > 0) & (cells < self.size)
        cells = cells[used]
        self.left[cells], self.right[cells] = owner[used], self.size
        self.floor[cells] = 0
        self.factor[cells] = variance[used] / steepest[used] ** 2

    def __call__(self, vectors: Tensor) -> Tensor:
        x = torch.nn.functional.pad(vectors[:, : self.size], (0, 1), value=1.0).abs().sqrt()
        return (self.factor.sqrt() * x[:, self.left] * x[:, self.right] + self.floor).clamp(min=1e-300)


def jitter(problem: Problem, vector: Tensor) -> Tensor:
    """A generic point near the vector: no two cells are equal there unless the model ties them."""
    space, random = problem.space, generator(0)
    coordinates = Coordinates(space, vector)
    u = coordinates.locate(vector[None])
    shaken = u.clamp(-300, 300) + JITTER * normal(random, coordinates.size)
    moved = coordinates.vector(u.where(coordinates.has_units, shaken))
    is_real = space.mask([site for site in space.having("location", "other") if site.domain == "real"])
    units = Units(problem, moved)(moved)
    shift = JITTER * normal(random, space.size) * units.where(units > 1e-290, 0.1)
    return (moved + shift * (is_real & space.free))[0]
