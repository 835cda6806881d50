"""Run several of Pyro's samplers side by side, so that one pass over the data serves them all.

A batch of points costs little more than one. But a sampler asks for its potential from deep inside its own
recursion, so each runs as a coroutine, which waits there until all the others have asked too.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from ..updates.lbfgs import Function

T = TypeVar("T")
Potential = Callable[[Tensor], Tensor]


def in_lockstep(jobs: Sequence[Callable[[Potential], T]], potential: Function) -> list[T]:
    """Each job's result. A job is given the potential at one point, which autograd can differentiate once."""
    caller = getcurrent()

    def at_one_point(z: Tensor) -> Tensor:
        intercept, gradient = caller.switch(z.detach())
        return intercept + z @ gradient

    runners = [greenlet(job) for job in jobs]
    try:
        said = [runner.switch(at_one_point) for runner in runners]  # a point, or at the end a result
        while waiting := [i for i, runner in enumerate(runners) if not runner.dead]:
            points = torch.stack([said[i] for i in waiting])
            values, gradients = potential(points)
            intercepts = values - (points * gradients).sum(1)
            for i, *tangent in zip(waiting, intercepts, gradients, strict=True):
                said[i] = runners[i].switch(tangent)
        return said
    finally:
        for runner in reversed(runners):  # after an error or an interrupt, let each unwind now
            runner.throw()
