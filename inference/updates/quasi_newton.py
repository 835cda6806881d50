"""The numerical M-step: L-BFGS on the expected log joint, for the sites that have no closed form."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..core import Coordinates, Expected
from ..problem import Problem
from .curvature import local_basis
from .gradient import value_and_gradient
from .lbfgs import LBFGS

MOST_STEPS = 12
LEAST_GAIN = 1e-13
LEAST_GAIN_FOR_A_START = 0.05
"""A start need only be rough. Chasing the last gain would drive a shape parameter to infinity."""


class Ascent(LBFGS):
    """L-BFGS from a batch of parameter vectors, in unconstrained coordinates for the named sites.

    It raises the expected log joint, or without `expected` the objective itself. The starts differ but share
    their units, so the complete-data information at the `leader` preconditions them all.
    """

    def __init__(
        self,
        problem: Problem,
        vectors: Tensor,
        names: Iterable[str],
        leader: Tensor,
        expected: Expected | None,
        least_gain: float,
        is_density: bool = False,
    ) -> None:
        self.coordinates, self.rest = Coordinates(problem.space, vectors[leader], names), vectors
        at_leader = expected.take(leader[None]) if expected else problem.expect_at(vectors[leader])
        basis = local_basis(problem, self.coordinates, vectors[leader], at_leader)
        function = partial(
            value_and_gradient, problem, self.coordinates, expected, vectors, is_density=is_density
        )
        u, has_units = self.coordinates.locate(vectors), self.coordinates.has_units
        super().__init__(function, u, least_gain, basis, has_units)

    @property
    def vectors(self) -> Tensor:
        return self.coordinates.vector(self.u, self.rest)


@dataclass
class QuasiNewton:
    """A few steps are enough: EM needs only that the expected log joint rise."""

    problem: Problem

    def __call__(self, parameters: Tensor, expected: Expected) -> Tensor:
        leader = expected.objective.nan_to_num(-float("inf")).argmax()
        gain = LEAST_GAIN_FOR_A_START if expected.rule.blind else LEAST_GAIN
        ascent = Ascent(self.problem, parameters, self.problem.structure.gradient, leader, expected, gain)
        return ascent.run(MOST_STEPS).vectors
