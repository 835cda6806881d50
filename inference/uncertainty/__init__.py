"""Standard errors [quantity] and intervals [quantity, (low, high)], as functions of an `Estimate`.

Each kind has a file. `default.py` chooses among them.
"""

from collections.abc import Callable

from torch import Tensor

from . import bootstrap, linear_response, posterior, profile, sandwich, wald
from .estimate import Estimate

ERRORS: dict[str, Callable[[Estimate], Tensor]] = {
    "information": wald.errors,
    "sandwich": sandwich.errors,
    "bootstrap": bootstrap.errors,
    "posterior": posterior.errors,
    "linear-response": linear_response.errors,
}
INTERVALS: dict[str, Callable[[Estimate, float], Tensor]] = {
    "wald": wald.intervals,
    "profile": profile.intervals,
    "bootstrap": bootstrap.intervals,
    "posterior": posterior.intervals,
    "linear-response": linear_response.intervals,
}
