"""Tell a real optimum from a spike, with no absolute floor on any variance."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..families.factor import Opaque
from ..families.gaussian import Gaussian
from ..latents.graph import Graph
from ..problem import Expected, Problem
from ..tensors import outer, padded, ratio, whitener
from ..updates.closed import tally

THIN = 0.01
"""A component is thin if, in some direction, its variance is under this share of the average..."""
ROWS_PER_DIMENSION = 5
"""...and it rests on fewer rows than this many times (columns + 1)."""
TWIN_GAP = 2e-3
"""Two components are identical if their log densities differ by less than this in every row."""
COMPARED_ROWS = 500
ABSURD = 1e15
"""An objective above this, or a numerical parameter past it on the way up, is running off to infinity."""
NATS_PER_COLUMN = 2
"""Each further column spreads the log densities of sound rows by up to about so much."""


class Grade(IntEnum):
    """How far a fit can be trusted; lower is better."""

    SOUND = 0
    THIN = 1
    DUPLICATE = 2
    COLLAPSED = 3


class Flaws(NamedTuple):
    """[batch, state] for one factor."""

    thin: Tensor
    collapsed: Tensor


def _smallest_eigenvalue(matrices: Tensor) -> Tensor:
    matrices = matrices.nan_to_num(0, 0, 0)
    return matrices[..., 0, 0] if matrices.shape[-1] == 1 else torch.linalg.eigvalsh(matrices)[..., 0]


def _is_singular(covariance: Tensor) -> Tensor:
    spread = covariance.diagonal(0, -2, -1).sqrt()
    return _smallest_eigenvalue(covariance / outer(spread, spread)) < 1e-12


def _gaussian_flaws(
    problem: Problem, factor: Gaussian, expected: Expected, key: str, support: Tensor
) -> Flaws:
    moments = expected.entries[key].statistics
    covariance, weight = moments.covariance, moments.count[..., None, None]
    spread = covariance.diagonal(0, -2, -1).sqrt()
    if moments.coefficients is None:
        size = factor.value.nan_to_num().abs().amax((0, 1, 2))
    else:
        size = moments.coefficients.abs().sum(-2)
    is_lost_in_rounding = ~(spread > 1e-13 * size).all(-1)
    collapsed = is_lost_in_rounding | _is_singular(covariance)
    whiten, _ = whitener(ratio((covariance * weight).sum(1, True), weight.sum(1, True)))
    thinness = _smallest_eigenvalue(whiten @ covariance @ whiten.mT)
    count, is_free = moments.count, torch.tensor(True)
    if factor.covariance is not None:
        owner = factor.covariance.cells[..., 0, 0]
        count, is_free = padded(support)[:, owner], owner < problem.space.size
    columns = 1
    if factor.contexts is None:
        columns = min(factor.value.shape[1], count.shape[2]) * moments.mean.shape[-1]
    is_used = is_free & (moments.count > 0)
    thin = (thinness < THIN) & (count / problem.unit_weight < ROWS_PER_DIMENSION * (columns + 1))
    if problem.ridge is not None and factor.covariance is not None:
        # A ridge holds up what would collapse. Such a component is legal, but loses to a sound one.
        ridge = problem.ridge[factor.covariance.cells].diagonal(0, -2, -1).sqrt()
        thin = thin | (_smallest_eigenvalue(covariance / outer(ridge, ridge)) < 1.001)
        collapsed = torch.zeros_like(collapsed)
    return Flaws((thin & is_used).any(2), (collapsed & is_used).any(2))


def _opaque_flaws(factor: Opaque, logs: Tensor, weights: Tensor, settled: Tensor) -> Flaws:
    """With no variance to look at, judge a component by the height of its peak and the rows under it."""
    logs, columns = logs.expand(weights.shape), factor.cost
    share = ratio(weights, weights.sum(1, True))
    own = logs.where(share > 0.5, -math.inf)
    peak, summit = own.max(2, keepdim=True)
    height = peak[..., 0] - (logs.where(share > 0, 0) * share).sum(1).nanmedian(1, True).values
    near = own > peak - 3 - columns
    rows = factor.features().transpose(0, 1).flatten(1).nan_to_num()
    others = (near & (rows.sum(1) != rows.sum(1)[summit])).sum(2)
    # A pole, as in a gamma density of shape below 1, is as high as a spike but belongs to many rows.
    few = weights.sum(2) < ROWS_PER_DIMENSION * (columns + 1)
    is_on_ties = (weights * near).sum(2) > 2.5
    # A true spike has no top, so an ascent on it never settles.
    excess = height - NATS_PER_COLUMN * (columns - 1)
    is_spike = (few | is_on_ties) & (others < columns) & (excess > 4) & (~settled[:, None] | (excess > 8))
    # The two heights are those of a normal component that is thin, and of one with a millionth the spread.
    is_thin = few & (height > 1 + columns / 2 - math.log(THIN) / 2)
    # If every component collapses alike, none stands out; but it then pins the data to many digits.
    sizes = rows.abs().amax(0)
    digits = (peak[..., 0] + sizes.where(sizes > 0, 1).log().sum()) / columns / math.log(10)
    is_lost = ((few | is_on_ties) & (digits > 12)) | (is_on_ties & (others == 0) & (digits > 5))
    return Flaws(is_thin, collapsed=is_spike | is_lost | (few & (height > 14 * columns)))


def flaws(problem: Problem, expected: Expected, settled: Tensor) -> dict[str, Flaws]:
    """For each continuous observed factor. `settled` marks the members that have converged."""
    if problem.lacks_responsibilities:
        problem, expected = problem.held, problem.held.expect(expected.point, expected.rule)
    support = tally(problem, expected.point.value, expected)[1]
    found, live = {}, None
    for key, (factor, *_, weights) in expected.entries.items():
        if isinstance(factor, Gaussian) and factor.is_observed:
            found[key] = _gaussian_flaws(problem, factor, expected, key, support)
        elif isinstance(factor, Opaque) and factor.is_continuous and weights is not None:
            live = live or problem.structure.live(expected.point.value)
            found[key] = _opaque_flaws(factor, live[factor.name], weights / problem.unit_weight, settled)
    return found


def _has_run_off(problem: Problem, expected: Expected) -> Tensor:
    """Gradient steps can reach where no closed form goes: overflow, or the pole of a prior."""
    vectors, conjugate = expected.point.value, problem.structure.conjugate
    found = (vectors.abs() > 1e150).any(1)
    if conjugate is not None and expected.point.doubt is None:
        has_pole = (conjugate.tally[:-1] < 0) & ~problem.space.is_a["covariance"].repeat(2)
        found |= (has_pole & (torch.cat(tally(problem, vectors, expected), 1) < 0)).any(1)
    return found


def grades(problem: Problem, expected: Expected, settled: Tensor) -> Tensor:
    """Each member's `Grade`, duplicates apart."""
    grade = torch.where(
        expected.objective.isfinite() & (expected.objective < ABSURD), Grade.SOUND, Grade.COLLAPSED
    )
    if problem.structure.gradient:
        grade = grade.masked_fill(_has_run_off(problem, expected), Grade.COLLAPSED)
    for thin, collapsed in flaws(problem, expected, settled).values():
        if not problem.has_priors:  # a prior is the user's own word on how thin is too thin
            grade = grade.maximum(torch.where(thin.any(1), Grade.THIN, Grade.SOUND))
        grade = grade.masked_fill(collapsed.any(1), Grade.COLLAPSED)
    for site in problem.space.having("other"):
        if site.domain == "definite" and site.name in problem.structure.gradient:
            grade = grade.masked_fill(
                _is_singular(site.matrices(expected.point.value)).any(1), Grade.COLLAPSED
            )
    return grade


def twins(problem: Problem, vectors: Tensor) -> Tensor:
    """[batch, value, value]: the pairs of components that give every row the same density."""
    parts = [part for part in problem.data if part.latents.latents]
    if len(problem.latents) != 1 or isinstance(parts[0].latents, Graph):
        return torch.zeros(len(vectors), 1, 1, dtype=torch.bool)
    part, point = parts[0], problem.space.point(vectors)
    some = slice(None, None, max(1, part.rows // COMPARED_ROWS))
    live = problem.structure.live(vectors)
    observed = [f for f in part.factors if f.is_observed] or part.factors
    logs = sum(
        f.log_density(point, live)[..., some] if f.is_live else f.take(some).log_density(point, {})
        for f in observed
    )
    assert isinstance(logs, Tensor)
    logs = logs.expand(-1, part.states, -1).clamp(min=-1e6)
    return (torch.cdist(logs, logs, math.inf) < TWIN_GAP) & ~torch.eye(part.states, dtype=torch.bool)
