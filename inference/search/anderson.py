"""Anderson acceleration: jump to the mixture of the last few steps whose own step would be shortest.

SQUAREM learns one slow direction and forgets it. This remembers several, as regressions on latents need.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .boundary import into_support
from .runs import Runs

MEMORY, MOST_JUMPS = 10, 40
ROUNDING = 2e-14


def anderson(runs: Runs, before: Tensor) -> Iterator[None]:
    """For one run that has just stepped from `before`. It ends at the first jump that does not gain."""
    units = runs.units(runs.state)
    starts, ends = torch.cat([before, runs.state]), torch.cat([runs.state, runs.following])
    for _ in range(MOST_JUMPS):
        steps = ((ends - starts) / units).nan_to_num(0, 0, 0)
        shares = steps[-1:] @ torch.linalg.pinv(steps.diff(dim=0), rtol=1e-9)
        jump = into_support(runs.problem.space, ends[-1:] - shares @ ends.diff(dim=0), runs.following)
        if not ((jump - runs.state) / units).norm() > runs.limits.tol / 3:
            return
        objective, following = runs.step_from(jump)
        gains = (objective >= runs.objective - ROUNDING * runs.objective.abs()) & objective.isfinite()
        runs.accept(gains & following.isfinite().all(1), jump, objective, following)
        yield
        if not runs.state.equal(jump):
            return
        starts, ends = torch.cat([starts[-MEMORY:], jump]), torch.cat([ends[-MEMORY:], following])
