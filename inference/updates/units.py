"""A natural unit for each parameter cell, so that distances do not depend on the units of the data."""

from functools import cached_property

import numpy as np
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

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        x = np.ones((len(vectors), self.size + 1))
        x[:, :-1] = np.sqrt(abs(vectors[:, : self.size]))
        left, right, factor, floor = self._arrays
        return np.maximum(factor * x.take(left, 1) * x.take(right, 1) + floor, 1e-300)

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [x.numpy() for x in (self.left, self.right, self.factor.sqrt(), self.floor)]


def jitter(problem: Problem, vector: Tensor) -> Tensor:
    """A generic point near the vector: no two cells are equal there unless the model ties them."""
    space, random = problem.space, generator(0)
    coordinates = Coordinates(space, vector)
    u = coordinates.locate(vector[None])
    shaken = u.clamp(-300, 300) + JITTER * normal(random, coordinates.size)
    moved = coordinates.vector(u.where(coordinates.has_units, shaken))
    is_real = space.mask([site for site in space.having("location", "other") if site.domain == "real"])
    units = torch.from_numpy(Units(problem, moved)(moved.numpy()))
    shift = JITTER * normal(random, space.size) * units.where(units > 1e-290, 0.1)
    return (moved + shift * (is_real & space.free))[0]
