"""A natural unit for each parameter cell, so that distances do not depend on the units of the data."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..arguments.affine import Affine
from ..arguments.lookup import Lookup
from ..core import Coordinates
from ..core.tensors import generator, normal
from ..families.gaussian.factor import gaussians
from ..problem import Problem

JITTER = 0.2


class Units:
    """A mean's unit is its standard deviation; a covariance's or rate's is itself; a probability's is 1.

    unit = √(factor · x[left] · x[right]) + floor, where x[size] is 1.
    """

    def __init__(self, problem: Problem) -> None:
        space, self.size = problem.space, problem.space.size
        (self.left, self.right), cells = np.full((2, self.size), self.size), np.arange(self.size)
        for site in space.having("covariance"):
            matrices = cells[site.cells].reshape(-1, site.side, site.side)
            diagonal = matrices.diagonal(0, 1, 2)
            self.left[matrices], self.right[matrices] = diagonal[:, :, None], diagonal[:, None]
        self.factor, sites = np.ones(self.size), space.having("rate", "other", "location")
        for site in sites:
            self.left[site.cells] = self.right[site.cells] = cells[site.cells]
        for factor in reversed(gaussians(problem.factors, "mean")):
            if covariance := factor.closed_form("covariance"):
                self._from_noise(factor.closed_form("mean"), covariance)
        self.is_by_noise = torch.from_numpy(self.right == self.size)
        """The cells whose unit follows from a standard deviation."""
        self.floored = [site for site in sites if (self.right[site.cells] < self.size).any()]

    def _from_noise(self, mean: Affine, covariance: Lookup) -> None:
        """A coefficient's unit is the change that moves the mean by one standard deviation."""
        cells, slopes = mean.cells.numpy(), abs(mean.matrix.numpy()).max(2)
        steepest, column = slopes.max(2), slopes.argmax(2)
        owner, variance = (
            np.take_along_axis(x.numpy().diagonal(0, -2, -1), column, 2)
            for x in (covariance.cells, covariance.multiplier + covariance.constant)
        )
        used = (steepest > 0) & (cells < self.size)
        cells = cells[used]
        self.left[cells], self.right[cells] = owner[used], self.size
        self.factor[cells] = variance[used] / steepest[used] ** 2

    def near(self, origins: Tensor) -> Callable[[np.ndarray], np.ndarray]:
        """The units at any vectors. Where nothing else sets one, the sizes of these give it a floor."""
        least, factor = np.zeros(self.size), np.sqrt(self.factor)
        for site in self.floored:
            level = float(origins[:, site.cells].abs().nanmedian(0).values.nan_to_num().mean())
            share = 1e-3 if site.link.kind == "rate" else 1
            least[site.cells] = level * share * (self.right[site.cells] < self.size)

        def units(vectors: np.ndarray) -> np.ndarray:
            x = np.ones((len(vectors), self.size + 1))
            x[:, :-1] = np.sqrt(abs(vectors[:, : self.size]))
            return np.maximum(factor * x.take(self.left, 1) * x.take(self.right, 1) + least, 1e-300)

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
