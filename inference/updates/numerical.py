"""The numerical M-step: L-BFGS on the expected log joint, for the sites that have no closed form."""

from torch import Tensor

from ..coordinates import Coordinates
from ..problem import Expected, Problem
from .curvature import local_basis
from .quasi_newton import QuasiNewton

MOST_STEPS = 12
LEAST_GAIN = 1e-13
LEAST_GAIN_FOR_A_START = 0.05
"""A start need only be rough. Chasing the last gain would drive a shape parameter to infinity."""


def numerical_step(problem: Problem, vector: Tensor, expected: Expected) -> Tensor:
    """A batch of vectors at which the expected log joint is no lower."""
    if not problem.structure.gradient:
        return vector
    leader = expected.objective.nan_to_num(-float("inf")).argmax()
    coordinates = Coordinates(problem.space, vector[leader], problem.structure.gradient)
    if not coordinates.size:
        return vector
    # The starts differ, but share their units: the curvature at one serves them all.
    basis = local_basis(problem, coordinates, vector[leader], expected.take(leader[None]))

    def slope(u: Tensor) -> tuple[Tensor, Tensor]:
        return problem.slope(coordinates, u, expected, vector)

    gain = LEAST_GAIN_FOR_A_START if expected.rule.blind else LEAST_GAIN
    optimiser = QuasiNewton(slope, coordinates.locate(vector), basis, coordinates.has_units, gain)
    return coordinates.vector(optimiser.run(MOST_STEPS), vector)
