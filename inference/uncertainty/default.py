"""The intervals that cover: the cheap kind where the surface is seen to be near quadratic, else a profile.

That profile is wider than the textbook's in two ways. Its cutoff allows for few rows. And where several
optima compete, theory says only that one of them is the right one, so each gets the whole cutoff.
"""

import math

import torch
from scipy.special import stdtrit
from torch import Tensor

from ...errors import ModelError
from ..core import Integral, count_rows
from . import linear_response, wald
from .estimate import Estimate
from .profile import Profile, hull

TOLERANCE = 0.1
"""An end stands if the surface puts it within this share of its distance, which moves a tail by about 1%."""
MANY = 0.25
"""A surface that fails the check for this share of the quantities is not trusted for the rest."""
PASSES = 50
"""About how many gradients the two ends of a profile take."""
TOO_SLOW = "Intervals take long on these data. Call intervals(), and they will be shown."


def small_sample_quantile(level: float, rows: float, parameters: float) -> float:
    """In place of z: the root of the likelihood ratio's quantile in a normal regression, which gives t's."""
    df = max(rows - parameters, rows / 2, 1)
    return math.sqrt(max(rows, 2) * math.log1p(stdtrit(df, (1 + level) / 2) ** 2 / df))


def _quantile(estimate: Estimate, level: float, of_smallest: bool = False) -> float:
    """For all the rows; or for those of the smallest component, whose own spread can flatter them."""
    problem, task = estimate.problem, estimate.task
    observed = [x for x in problem.factors if x.is_observed and not isinstance(x, Integral)]
    columns = sum(x.value.shape[1] * (x.value.shape[3] if x.is_continuous else 1) for x in observed)
    # A group counts as one observation, but its rows bring degrees of freedom of their own.
    rows = max(problem.n_observations, count_rows(task.args) if task.weights is None else 0)
    parameters = estimate.n_params / max(1, columns)
    sizes = [(rows, max(0, parameters - 1))]  # in a regression, one of them is the variance
    for factor, _, counts, _ in problem.expect_at(estimate.vector).entries.values() if of_smallest else ():
        if factor.is_observed and factor.is_continuous and counts.numel() > 1:
            sizes.append((rows * float(counts.min() / counts.sum()), parameters / counts.numel()))
    return max(small_sample_quantile(level, *each) for each in sizes)


def _failures(profile: Profile, offered: Tensor, is_free: Tensor) -> Tensor:
    """The quantities whose offered ends are not where the surface has fallen as far as it should."""
    if not len(which := is_free.nonzero()[:, 0]):
        return is_free
    guessed = torch.cat([each.guessed() for each in profile.top.batches(which, profile.z)])
    misses = (offered.index_put((which,), guessed) - offered).abs()
    return is_free & ~(misses <= TOLERANCE * (offered - profile.estimate.quantities[:, None]).abs()).all(1)


def intervals(estimate: Estimate, level: float, passes: float = math.inf) -> tuple[str, Tensor]:
    """Their kind, and the intervals of a point estimate or of 'vb'. A profile may take so many `passes`."""
    is_point, problem = estimate.draws is None, estimate.problem
    by, cheap = ("wald", wald) if is_point else ("linear-response", linear_response)
    found = cheap.intervals(estimate, level)
    if problem.variational or not (is_point or problem.latents or problem.integrals):
        return by, found  # a bound has no profile; and without latents, q is as good as the posterior
    profile = Profile(estimate, z := _quantile(estimate, level))
    is_free = profile.possible & (estimate.errors != 0)
    if not (fails := _failures(profile, found, is_free)).any():
        return by, found
    profile.z[fails] *= _quantile(estimate, level, of_smallest=is_point) / z
    doubtful = is_free if fails.sum() > MANY * is_free.sum() else fails
    passes -= PASSES * int(doubtful.sum())
    rivals = profile.rivals(level) if passes >= 0 else []
    if passes < PASSES * len(rivals) * len(found):
        raise ModelError(TOO_SLOW)
    ends = profile.ends(doubtful, profile.top, found)
    found = ends if is_point else hull(ends, found)  # a posterior's mean may lie far from its top
    for rival in rivals:
        found = hull(found, profile.ends(profile.possible, rival, found))
    return "profile", found
