"""Anderson acceleration: jump to the mixture of the last few steps whose own step would be shortest.

SQUAREM learns one slow direction and forgets it. This remembers several, as regressions on latents need.
"""

from collections.abc import Iterator

import numpy as np

from .runs import Runs

MEMORY, MOST_JUMPS = 10, 40


def anderson(runs: Runs, before: np.ndarray) -> Iterator[None]:
    """For one run that has just stepped from `before`. It ends at the first jump that does not gain."""
    now, units = runs.now, runs.units(runs.now.state)
    starts, ends = np.vstack([before, now.state]), np.vstack([now.state, now.following])
    for _ in range(MOST_JUMPS):
        steps = (ends - starts) / units
        steps[~np.isfinite(steps)] = 0
        shares = np.linalg.lstsq((steps[1:] - steps[:-1]).T, steps[-1], rcond=1e-9)[0]
        jump = runs.in_support(ends[-1:] - shares @ (ends[1:] - ends[:-1]))
        if not np.linalg.norm((jump - now.state) / units) > runs.limits.tol / 3:
            return
        has_gained = runs.try_jump(jump)
        yield
        if not has_gained:
            return
        starts, ends = np.vstack([starts[-MEMORY:], jump]), np.vstack([ends[-MEMORY:], now.following])
