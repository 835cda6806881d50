"""Anderson acceleration: jump to the mixture of the last few steps whose own step would be shortest.

SQUAREM learns one slow direction and forgets it. This remembers several, as regressions on latents need.
"""

from collections.abc import Iterator

import numpy as np
import torch

from .runs import Runs

MEMORY, MOST_JUMPS = 10, 40
ROUNDING = 2e-14


def anderson(runs: Runs, before: np.ndarray) -> Iterator[None]:
    """For one run that has just stepped from `before`. It ends at the first jump that does not gain."""
    now, units = runs.now, runs.units(runs.now.state)
    starts, ends = np.vstack([before, now.state]), np.vstack([now.state, now.following])
    for _ in range(MOST_JUMPS):
        steps = torch.from_numpy((ends - starts) / units).nan_to_num(0, 0, 0)
        shares = (steps[-1:] @ torch.linalg.pinv(steps.diff(dim=0), rtol=1e-9)).numpy()
        jump = runs.in_support(ends[-1:] - shares @ np.diff(ends, axis=0))
        if not np.linalg.norm((jump - now.state) / units) > runs.limits.tol / 3:
            return
        objective, following = runs.step_from(jump)
        gains = (objective >= now.objective - ROUNDING * abs(now.objective)) & np.isfinite(objective)
        runs.accept(gains & np.isfinite(following).all(1), jump, objective, following)
        yield
        if not np.array_equal(now.state, jump):
            return
        starts, ends = np.vstack([starts[-MEMORY:], jump]), np.vstack([ends[-MEMORY:], following])
