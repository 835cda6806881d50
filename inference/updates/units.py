"""A natural unit for each parameter cell, so that distances do not depend on the units of the data."""

from collections.abc import Callable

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
    """A mean's unit is its standard deviation; a covariance's or rate's is itself; a probability's is 1.

    unit = √(factor · x[left] · x[right]) + floor, where x[size] is 1.
    """

    def __init__(self, problem: Problem) -> None:
        space, self.size = problem.space, problem.space.size
        self.left, self.right = torch.full((2, self.size), self.size)
        for site in space.having("covariance"):
            diagonal = site.matrices(torch.arange(self.size)).diagonal(0, -2, -1)
            site.matrices(self.left).copy_(diagonal[..., None])
            site.matrices(self.right).copy_(diagonal[..., None, :])
        self.factor, sites = torch.ones(self.size, dtype=FLOAT), space.having("rate", "other", "location")
        for site in sites:
            self.left[site.cells] = self.right[site.cells] = torch.arange(self.size)[site.cells]
        for factor in reversed(gaussians(problem.factors, "mean")):
            if covariance := factor.closed_form("covariance"):
                self._from_noise(factor.closed_form("mean"), covariance)
        self.is_by_noise = self.right == self.size
        """The cells whose unit follows from a standard deviation."""
        self.floored = [site for site in sites if not self.is_by_noise[site.cells].all()]

    def _from_noise(self, mean: Affine, covariance: Lookup) -> None:
        """A coefficient's unit is the change that moves the mean by one standard deviation."""
        cells, (steepest, column) = mean.cells, mean.matrix.abs().amax(2).max(2)
        owner = covariance.cells.diagonal(0, -2, -1).gather(2, column)
        variance = (covariance.multiplier + covariance.constant).diagonal(0, -2, -1).gather(2, column)
        used = (steepest > 0) & (cells < self.size)
        cells = cells[used]
        self.left[cells], self.right[cells] = owner[used], self.size
        self.factor[cells] = variance[used] / steepest[used] ** 2

    def near(self, origins: Tensor) -> Callable[[np.ndarray], np.ndarray]:
        """The units at any vectors. Where nothing else sets one, the sizes of these give it a floor."""
        floor = torch.zeros(self.size, dtype=FLOAT)
        for site in self.floored:
            level = origins[:, site.cells].abs().nanmedian(0).values.nan_to_num().mean()
            floor[site.cells] = (
                level * (1e-3 if site.link.kind == "rate" else 1) * ~self.is_by_noise[site.cells]
            )
        left, right, factor, least = (x.numpy() for x in (self.left, self.right, self.factor.sqrt(), floor))

        def units(vectors: np.ndarray) -> np.ndarray:
            x = np.ones((len(vectors), self.size + 1))
            x[:, :-1] = np.sqrt(abs(vectors[:, : self.size]))
            return np.maximum(factor * x.take(left, 1) * x.take(right, 1) + least, 1e-300)

        return units

    def at(self, vectors: Tensor) -> Tensor:
        return torch.from_numpy(self.near(vectors)(vectors.numpy()))


def jitter(problem: Problem, vector: Tensor) -> Tensor:
    """A generic point near the vector: no two cells are equal there unless the model ties them."""
    space, random = problem.space, generator(0)
    coordinates = Coordinates(space, vector)
    u = coordinates.locate(vector[None])
    # Toward 0, since a shape that has run off may be as large as it can be.
    shaken = u.clamp(-300, 300) - JITTER * normal(random, coordinates.size).abs().copysign(u)
    moved = coordinates.vector(u.where(coordinates.has_units, shaken))
    is_real = space.mask([site for site in space.having("location", "other") if site.domain == "real"])
    units = problem.planned(Units).at(moved)
    shift = JITTER * normal(random, space.size) * units.where(units > 1e-290, 0.1)
    return (moved + shift * (is_real & space.free))[0]
