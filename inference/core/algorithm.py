"""`Algorithm`: a pure step and its objective. The kinds are `em.py` and those in `algorithms/`."""

from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from torch import Tensor

from .expected import Expected, Rule
from .point import Point

Problem = TypeVar("Problem")


@dataclass
class Algorithm(Generic[Problem]):
    """Its state is [batch, number], and begins with the parameter vector or the centre of its posterior."""

    problem: Problem

    is_smooth: ClassVar[bool] = True
    """Whether the step is differentiable, so that it can be extrapolated and ends at a zero gradient."""
    is_bayesian: ClassVar[bool] = False

    def surface(self) -> Problem | None:
        """The problem on whose objective a run may jump ahead; None if it takes only plain steps."""
        return self.problem if self.is_smooth else None

    def point(self, state: Tensor) -> Point:
        """What the E-step needs of a state."""
        return Point(state)

    def state_at(self, parameters: Tensor) -> Tensor:
        """The state from which to start at these parameters."""
        return parameters

    def state_after(self, point: Point, rule: Rule) -> Tensor:
        """The M-step from the responsibilities that this rule gives at the point."""
        raise NotImplementedError

    def e_step(self, state: Tensor) -> Expected:
        raise NotImplementedError

    def m_step(self, expected: Expected) -> Tensor:
        raise NotImplementedError

    def step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The objective [batch] at `state`, and a state at which it is no lower."""
        raise NotImplementedError
