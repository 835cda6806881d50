"""A quick proof that a point is a maximum at which the data identify every parameter."""

from torch import Tensor

from ..problem import Problem
from ..search.aitken import contraction, has_closed_step


def attracts(problem: Problem, vector: Tensor) -> bool:
    """Whether closed-form steps lead back to the vector from every side. False proves nothing."""
    if not has_closed_step(problem):
        return False
    entries = problem.expect_at(vector).entries.values()
    if any(x.counts.min() < problem.unit_weight for x in entries if x.factor.is_observed):
        return False  # a component that is fading away has a stable mean, of which the data say nothing
    return contraction(problem, vector.numpy()) is not None
