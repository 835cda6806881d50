"""A continuous latent whose spread is far too small feels no gradient. So try other orders of magnitude."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from ..core import Coordinates
from ..core.tensors import FLOAT, padded
from ..families.gaussian.factor import gaussians
from ..problem import Problem

MOST_SPREADS = 16
LOG_FACTORS = torch.tensor([2.5, 5.0, 10.0, 15.0], dtype=FLOAT)
SHORT_OF_HOME = torch.tensor([1.0, 3.0, 5.5], dtype=FLOAT)
FLAT, LEAST_GAIN = 1.0, 1e-3


def _spreads(problem: Problem, vector: Tensor) -> tuple[Coordinates, Tensor]:
    """Coordinates, and the axes among them that are logs of a spread other than the data's own noise."""
    space, is_noise = problem.space, padded(problem.space.mask([]))
    for factor in gaussians(problem.factors, "covariance"):
        is_noise[factor.closed_form("covariance").cells] |= factor.is_observed
    sites = [space.sites[name] for name in problem.structure.active]
    names = [site.name for site in sites if site.domain != "simplex" and not is_noise[site.cells].any()]
    coordinates = Coordinates(space, vector, names)
    axes = torch.eye(coordinates.size, dtype=FLOAT)[~coordinates.has_units]
    return coordinates, axes if len(axes) <= MOST_SPREADS else axes[:0]


def _gains(problem: Problem, vector: Tensor, trials: Tensor) -> Tensor:
    objectives = problem.objectives(trials) - problem.expect_at(vector).objective.nan_to_num(-1e300)
    return objectives.nan_to_num(-math.inf)


def _best(problem: Problem, vector: Tensor, trials: Tensor) -> Tensor:
    gains = _gains(problem, vector, trials)
    return trials[gains.argmax()] if gains.max() > LEAST_GAIN else vector


def off_the_plateaus(problem: Problem, vector: Tensor) -> Tensor:
    """For a start: go far along each axis on which a short step changes next to nothing."""
    coordinates, axes = _spreads(problem, vector)
    for _ in range(2 * len(axes)):
        u = coordinates.locate(vector[None])
        flat = axes[_gains(problem, vector, coordinates.vector(u + axes)).abs() < FLAT]
        moves = (torch.cat([flat, -flat]) * LOG_FACTORS[:, None, None]).flatten(0, 1)
        if not len(flat) or (found := _best(problem, vector, coordinates.vector(u + moves))) is vector:
            break
        vector = found
    return vector


def revived(problem: Problem, vector: Tensor, home: Tensor) -> Tensor:
    """For an optimum: bring back each spread that has run far from `home`, if that gains.

    While a variance is 0 its correlations cannot change their signs, so they are tried the other way too.
    """
    coordinates, axes = _spreads(problem, vector)
    distances = axes @ (coordinates.locate(home[None]) - coordinates.locate(vector[None]))[0]
    if not (is_far := distances.abs() > SHORT_OF_HOME[1]).any():
        return vector
    mirrored = [vector]
    for site in (problem.space.sites[name] for name in coordinates.charts):
        is_matrix = site.side > 1 or isinstance(site.support, type(constraints.corr_cholesky))
        for signs in 1 - 2 * torch.eye(site.shape[-1], dtype=FLOAT)[:-1] if is_matrix else ():
            mirrored.append(vector.clone())
            site.view(mirrored[-1]).mul_(torch.outer(signs, signs))
    lengths = distances[is_far] - distances[is_far].sign() * SHORT_OF_HOME[:, None]
    moves = (lengths[..., None] * axes[is_far]).flatten(0, 1)
    return _best(
        problem,
        vector,
        coordinates.vector((coordinates.locate(torch.stack(mirrored))[:, None] + moves).flatten(0, 1)),
    )
