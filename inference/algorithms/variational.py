"""EM and variational Bayes where the E-step is itself an ascent, which goes on from where it left off."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..core import Algorithm, Expected, Point, Rule
from ..em import EM
from ..problem import Problem
from ..search.boundary import into_support
from .vb import VariationalBayes

FIRST_REACH = 4.0


@dataclass
class VariationalEM(Algorithm[Problem]):
    """A state is that of the `inner` algorithm, then the beliefs, then how far a jump may reach.

    The objective is the bound after the E-step. To the search it is not smooth, since the parameters alone
    do not settle it; so with `accelerate` each step is a whole cycle of SQUAREM.
    """

    accelerate: bool = True

    is_smooth = False

    @cached_property
    def inner(self) -> EM | VariationalBayes:
        return VariationalBayes(self.problem) if self.is_bayesian else EM(self.problem)

    @cached_property
    def _own_size(self) -> int:
        size = self.problem.space.size
        return (
            2 * size + self.inner.normal.padding.numel() if isinstance(self.inner, VariationalBayes) else size
        )

    def inner_state(self, state: Tensor) -> Tensor:
        return state[:, : self._own_size]

    def point(self, state: Tensor) -> Point:
        point = self.inner.point(self.inner_state(state))
        return dataclasses.replace(point, beliefs=state[:, self._own_size : -1])

    def state_at(self, parameters: Tensor) -> Tensor:
        self.problem.refine(parameters[0])
        return self._joined(self.inner.state_at(parameters), self.problem.expect(Point(parameters)))

    def state_after(self, point: Point, rule: Rule) -> Tensor:
        return self.m_step(self.problem.expect(point, rule))

    def e_step(self, state: Tensor) -> Expected:
        return self.problem.expect(self.point(state))

    def m_step(self, expected: Expected) -> Tensor:
        return self._joined(self.inner.m_step(expected), expected)

    def _joined(self, own: Tensor, expected: Expected) -> Tensor:
        assert expected.point.beliefs is not None
        return torch.cat(
            [own, expected.point.beliefs, torch.full_like(expected.objective, FIRST_REACH)[:, None]], 1
        )

    def _plain_step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        expected = self.e_step(state)
        if isinstance(self.inner, VariationalBayes):
            return self.inner.bound(self.inner_state(state), expected), self.m_step(expected)
        return expected.objective, self.m_step(expected)

    def step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        objective, first = self._plain_step(state)
        if not self.accelerate:
            return objective, first
        (to_beat, second), reach = self._plain_step(first), state[:, -1:]
        change, bend = first - state, second - 2 * first + state
        length = change[:, :-1].norm(dim=1, keepdim=True) / bend[:, :-1].norm(dim=1, keepdim=True)
        length = length.nan_to_num(1).clamp(min=1).minimum(reach)
        jump = state + 2 * length * change + length**2 * bend
        jump = torch.from_numpy(into_support(self.problem.space, jump.numpy(), second.numpy()))
        landed, third = self._plain_step(jump.where(jump.isfinite(), second))
        gains = ((landed >= to_beat) & third.isfinite().all(1))[:, None]
        following = third.where(gains, second)
        following[:, -1:] = reach.where(length < reach, 4 * reach).where(gains, (length / 3).clamp(min=1))
        return objective, following


class VariationalBayesEM(VariationalEM):
    """With a posterior over the parameters too."""

    is_bayesian = True
