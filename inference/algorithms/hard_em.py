"""Classification EM: q is all on the most probable assignment. k-means is a case of it."""

from torch import Tensor

from ..core import Expected, Point, Rule
from ..em import EM
from ..problem import Problem


class HardEM(EM):
    """Its objective is log p(x, z) at that assignment."""

    is_smooth = False

    def surface(self) -> Problem | None:
        """Where an M-step only nears the optimum for its assignment, plain steps creep as EM's do."""
        problem = self.problem
        creeps = problem.structure.gradient or any(x.has_continuous_latents for x in problem.factors)
        return problem.under(Rule("max")) if creeps and not problem.is_streamed else None

    def e_step(self, parameters: Tensor) -> Expected:
        return self.problem.expect(Point(parameters), Rule("max"))
