"""The intervals that cover: the cheap kind where the surface is seen to be near quadratic, else a profile."""

import math

from scipy.special import stdtrit
from torch import Tensor

from ...errors import ModelError
from ..core import count_rows
from . import linear_response, posterior, wald
from .estimate import Estimate
from .profile import KNOB, Profile, hull

TOLERANCE = 0.1
"""An end stands if the surface puts it within this share of its distance. That moves a tail by about 1%."""
MANY = 0.25
"""A surface that fails the check for this share of the quantities is not trusted for the rest."""
NO_STRETCH = 1.001
PASSES = 50
"""About how many gradients the two ends of a profile take."""


class TooSlowError(ModelError):
    """The intervals would take more work than was allowed."""

    def __init__(
        self, message: str = "Intervals take long on these data. Call intervals(), and they will be shown."
    ) -> None:
        super().__init__(message)


def small_sample_quantile(level: float, rows: float, parameters: int) -> float:
    """In place of z: the root of the likelihood ratio's quantile in a normal regression, which gives t's."""
    df = max(rows - parameters, rows / 2, 1)
    return math.sqrt(max(rows, 2) * math.log1p(stdtrit(df, (1 + level) / 2) ** 2 / df))


def _doubtful(profile: Profile, offered: Tensor) -> Tensor:
    """The quantities whose offered ends are not where the surface has fallen as far as it should."""
    x, is_free = profile.estimate.quantities[:, None], profile.possible & (profile.estimate.errors != 0)
    if not len(which := is_free.nonzero()[:, 0]):
        return is_free
    guessed = offered.index_put((which,), profile.top.guessed(which, profile.z))
    fails = is_free & ~((guessed - offered).abs() <= TOLERANCE * (offered - x).abs()).all(1)
    return is_free if fails.sum() > MANY * is_free.sum() else fails


def intervals(
    estimate: Estimate, level: float, errors_by: str, passes: float = math.inf
) -> tuple[str, Tensor]:
    """Their kind, and the intervals. `errors_by` is the kind of the default errors."""
    if errors_by == "posterior":
        return errors_by, posterior.intervals(estimate, level)
    is_vb = errors_by == "linear-response"
    by, found = (
        (errors_by, linear_response.intervals(estimate, level))
        if is_vb
        else ("wald", wald.intervals(estimate, level))
    )
    problem = estimate.problem
    if problem.variational or (
        is_vb and linear_response.stretched(estimate)[1] < NO_STRETCH and not problem.latents
    ):
        return by, found  # a bound has no profile worth the name; and without latents q is the posterior
    task = estimate.task  # a group is one observation, but its rows have degrees of freedom of their own
    rows = max(problem.n_observations, count_rows(task.args) if task.weights is None else 0)
    profile = Profile(estimate, small_sample_quantile(level, rows, estimate.n_params))
    if not (doubtful := _doubtful(profile, found)).any():
        return by, found
    if PASSES * int(doubtful.sum()) > passes:
        raise TooSlowError
    own = profile.ends(doubtful, profile.top, found)
    found = hull(found, own) if is_vb else own
    for rival in profile.rivals(level) if "NORIVAL" not in KNOB else []:
        spent = max(0.0, float(profile.top.height - rival.height)) if "SPENT" in KNOB else 0
        found = hull(found, profile.ends(profile.possible, rival, found, spent))
    return "profile", found
