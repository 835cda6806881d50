"""EM, as in the textbook, for whatever model has been read.

    E-step   q(z) = p(z | x, θ), kept only as expected sufficient statistics
    M-step   θ = argmax E_q[log p(x, z | θ)]

With the priors read too this is MAP-EM. With `hard`, q is the most probable z: classification EM.
Each row of `parameters` is one start. Searching, acceleration and stopping wrap `step`.
"""

from dataclasses import dataclass

from torch import Tensor

from .parts import Rule
from .problem import Expected, Problem
from .space import Point
from .updates.closed import closed_form
from .updates.numerical import numerical_step


@dataclass
class EM:
    """The two steps over one problem."""

    problem: Problem
    hard: bool = False

    def point(self, parameters: Tensor) -> Point:
        return self.problem.space.point(parameters)

    def e_step(self, parameters: Tensor) -> Expected:
        """The objective and the expected statistics at `parameters`."""
        return self.problem.expect(self.point(parameters), Rule(self.hard))

    def m_step(self, expected: Expected) -> Tensor:
        """The closed forms, and then a numerical step for the sites that have none."""
        parameters = closed_form(self.problem, expected.point.value, expected)
        return numerical_step(self.problem, parameters, expected)

    def step(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The objective at `parameters`, and parameters at which it is no lower."""
        expected = self.e_step(parameters)
        return expected.objective, self.m_step(expected)
