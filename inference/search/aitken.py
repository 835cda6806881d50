"""Aitken acceleration (Louis, 1982). Near an optimum each step is J times the last, so all the steps to come
add up to (I + J + J² + …) times the next. A small model finds J in one batch of steps.

The eigenvalues of J are the shares of the information that are missing (Dempster, Laird and Rubin, 1977).
A ridge has one of 1 and a saddle one above it, so at neither does the sum converge.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..em import EM
from ..passes.dense import product
from ..problem import Problem
from ..updates.units import Units
from .runs import Runs
from .starts import work

NUDGE = 1e-6
"""In each cell's natural unit."""
SQUARINGS, SHRUNK = 12, 1e-6
"""If 2¹² steps shrink every direction so far, the data hold at least 0.3% of the information along each."""
MOST_WORK = 2e7
"""A batch of so many multiplications takes about as long as a few steps of one run."""
NEAR, LONG_TAIL = 0.1, 10
"""J is sought within this distance of the optimum, if so many plain steps would not converge."""
LEAST_PROGRESS = 3
"""J serves for as long as each jump is so many times shorter than the last."""


class Contraction(NamedTuple):
    """The Jacobian of EM's step over these cells, in their units, where steps lead back from every side."""

    cells: np.ndarray
    units: np.ndarray
    powers: list[np.ndarray]  # Jᵀ, its square, the square of that, and so on


def has_closed_step(problem: Problem) -> bool:
    structure = problem.structure
    return not (structure.gradient or structure.newton or problem.integrals or problem.variational)


def contraction(problem: Problem, vector: np.ndarray) -> Contraction | None:
    """None unless the closed-form step shrinks every direction at this vector."""
    space = problem.space
    (cells,) = (space.mask(problem.structure.closed_form) & space.free).numpy().nonzero()
    units = problem.planned(Units).at(torch.from_numpy(vector[None])).numpy()[0]
    # A nudge must not take a probability past 1.
    units = np.where(space.is_probability.numpy() & (vector > 0.5), -units, units)[cells]
    moved = np.tile(vector, (1 + len(cells), 1))
    moved[1 + np.arange(len(cells)), cells] += NUDGE * units
    batches = torch.from_numpy(moved).split(problem.batch_limit())
    following = np.vstack([EM(problem).step(x)[1].numpy() for x in batches])[:, cells]
    with np.errstate(all="ignore"):  # where it repels, the powers overflow
        powers = [(following[1:] - following[0]) / (NUDGE * units)]
        for _ in range(SQUARINGS):
            if np.square(power := product(powers[-1], powers[-1])).sum() < SHRUNK**2:
                return Contraction(cells, units, powers)
            powers.append(power)
    return None


def is_worth_a_jacobian(runs: Runs) -> bool:
    """For one run, whose slowness has been measured."""
    problem, now, slowness = runs.problem, runs.now, runs.now.slowness.item()
    if problem.is_streamed or not has_closed_step(problem) or problem.space.size * work(problem) > MOST_WORK:
        return False
    distance = slowness * float(np.linalg.norm((now.following - now.state) / runs.units(now.state)))
    return distance < NEAR and distance * (1 - 1 / slowness) ** LONG_TAIL > runs.limits.tol > 0


def aitken(runs: Runs) -> Iterator[None]:
    """For one run. It ends at the first jump that does not gain, or that J does not foresee well."""
    now, last = runs.now, np.inf
    if not (found := contraction(runs.problem, now.state[0])):
        return
    while True:
        way = (now.following - now.state)[0, found.cells] / found.units
        for power in found.powers:
            way += way @ power
        if not (distance := float(np.linalg.norm(way))) < last / LEAST_PROGRESS:
            return
        jump, last = now.state.copy(), distance
        jump[0, found.cells] += way * found.units
        has_gained = runs.try_jump(runs.in_support(jump))
        now.converged = now.converged | (distance < runs.limits.tol)
        yield
        if not has_gained:
            return
