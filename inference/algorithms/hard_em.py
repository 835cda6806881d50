"""Classification EM: q is all on the most probable assignment. k-means is a case of it."""

from torch import Tensor

from ..core import Expected, Point, Rule
from ..em import EM


class HardEM(EM):
    """Its objective is log p(x, z) at that assignment."""

    is_smooth = False

    def e_step(self, parameters: Tensor) -> Expected:
        return self.problem.expect(Point(parameters), Rule("max"))
