"""Where a posterior's mass lies: the point about which a sampler or a guide sets out."""

import torch
from torch import Tensor

from ..errors import ModelError
from .algorithms.vb import VariationalBayes, not_conjugate
from .core import Space
from .problem import Problem
from .reading.structure import Structure
from .search.iteration import advance
from .search.runs import Limits, Runs
from .updates.quasi_newton import Ascent

MARGIN = 1e-3
ROUGH = 1e-3
"""The tolerance to which a posterior's centre is found."""


def check_priors(structure: Structure, method: str) -> None:
    """Refuse a program that has no posterior to sample."""
    if not structure.active:
        raise ModelError.of(
            "Every parameter is fixed, so there is nothing to sample. Free one, or use {option:method='em'}."
        )
    for name in structure.active:
        if not structure.space.sites[name].has_prior:
            raise ModelError.of(
                "'{method}' needs a prior for '{site}'. Declare it with pyro.sample, hold it by "
                "{option:fixed}, or use {option:method='svi'}.",
                method=method,
                site=name,
            )


def off_the_boundary(space: Space, vector: Tensor) -> Tensor:
    """A mode may lie on a boundary, but the mass of a posterior does not."""
    vector = vector.clamp(MARGIN, 1 - MARGIN).where(space.is_probability, vector)
    is_clear = ~space.is_a["rate"] | (vector > 1e-6 * vector.abs().mean())
    return space.pin(vector.where(is_clear, vector + MARGIN))


def posterior_centre(problem: Problem, start: Tensor) -> Tensor:
    """By variational Bayes, which for spare components is far from any mode. If the model is not conjugate,
    the mode in unconstrained coordinates, where the curvature describes the posterior best.
    """
    start, structure = off_the_boundary(problem.space, start)[None], problem.structure
    if not_conjugate(structure):
        sampled = [name for name in structure.active if problem.space.sites[name].has_prior]
        ascent = Ascent(problem, start, sampled, torch.tensor(0), None, ROUGH, is_density=True)
        return ascent.run(most_steps=100).vectors[0]
    vb = VariationalBayes(problem)
    return advance(Runs(vb, vb.state_at(start), Limits(max_iter=300, tol=ROUGH))).vectors[0]
