"""EM, as in the textbook, for whatever model has been read.

    E-step   q(z) = p(z | x, θ), kept only as expected sufficient statistics
    M-step   θ = argmax E_q[log p(x, z | θ)]

With the priors read too this is MAP-EM. Each row of `parameters` is one start. Searching, acceleration and
stopping wrap `step`.
"""

from torch import Tensor

from .core import Algorithm, Expected, Point, Rule
from .flat import FlatStep
from .problem import Problem
from .updates import plan_updates


class EM(Algorithm[Problem]):
    """The two steps over one problem."""

    def e_step(self, parameters: Tensor) -> Expected:
        """The objective and the expected statistics at `parameters`."""
        return self.problem.expect(Point(parameters))

    def m_step(self, expected: Expected) -> Tensor:
        """Each update in turn: means, covariances, probabilities and rates, then any numerical step."""
        parameters = expected.point.value
        for update in self.problem.planned(plan_updates):
            parameters = update(parameters, expected)
        return parameters

    def textbook_step(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        expected = self.e_step(parameters)
        return expected.objective, self.m_step(expected)

    def step(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The textbook's step, which `flat/` takes in fewer calls for a small mixture."""
        if not (flat := self.is_smooth and self.problem.planned(FlatStep.of)):
            return self.textbook_step(parameters)
        found = flat(Point(parameters))
        return found.step(parameters, flat.maximise(found), self.textbook_step)

    def state_after(self, point: Point, rule: Rule) -> Tensor:
        if (flat := self.problem.planned(FlatStep.of)) and (found := flat.exactly(point, rule)):
            return flat.maximise(found)
        return self.m_step(self.problem.expect(point, rule))
