"""Iterate an algorithm's step until it converges, with acceleration that never lets the objective fall.

Each generator here yields after every E-step.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..updates.curvature import MOST_COORDINATES
from ..updates.quasi_newton import Ascent
from .anderson import anderson
from .boundary import into_support, lift, pull_back, trapped
from .infinity import through_infinity
from .runs import Runs

STALL_STEPS = 30
"""A run that gains next to nothing in so many steps has converged, however far it still moves."""
QUASI_NEWTON_STEPS = 60
SLOW = 30
"""Past this many plain steps per e-fold of the distance, a small model does better by quasi-Newton."""
MOST_QUASI_NEWTON_CELLS = 200
MOST_PULLED_BACK = 3
"""Pulling back takes a batch of trials for each run, so it waits until only so many are left."""


def advance(runs: Runs, steps: float = math.inf) -> Runs:
    """Take up to `steps` more E-steps, stopping at the cap or when every run has ended."""
    limits = runs.limits
    steps = min(steps, limits.max_iter - len(runs.objectives))
    moves = _by_gradient(runs) if runs.by_gradient else _by_steps(runs)
    with runs.problem.busy():
        while steps > 0 and runs.running.any():
            runs.steps, steps = runs.steps + ~(runs.converged | runs.decreased), steps - 1
            next(moves)
            runs.record()
            runs.converged = runs.converged | limits.until([runs.initial, *runs.objectives[-2:]][-2:])
            if limits.tol > 0 and len(runs.objectives) > STALL_STEPS and not runs.by_gradient:
                gain = (runs.objective - runs.objectives[-1 - STALL_STEPS]).abs()
                runs.converged = runs.converged | (gain < limits.tol / 100 + _noise(runs))
    return runs


def _by_steps(runs: Runs) -> Iterator[None]:
    """A plain step and a jump by turns. Now and then, look for slow progress and trapped probabilities."""
    problem = runs.problem
    most_cells = MOST_COORDINATES if problem.integrals else MOST_QUASI_NEWTON_CELLS
    is_small = not runs.algorithm.is_bayesian and problem.space.size <= most_cells
    is_one_point = runs.state.shape == (1, problem.space.size) and problem.ridge is None
    has_memory = is_one_point and bool(problem.integrals or problem.structure.newton)
    for turn in itertools.count():
        before = runs.state
        runs.accept_step(runs.following, *runs.step_from(runs.following))
        steps_to_go = _measure_progress(runs, before) if runs.limits.tol or runs.is_accelerated else None
        yield
        if steps_to_go is None or not runs.is_accelerated:
            continue
        is_slow = turn % 8 == 3 and len(runs) == 1 and runs.slowness > SLOW
        if is_slow and is_small and problem.ridge is None and not _trapped(runs).any():
            yield from _quasi_newton(runs)
            continue
        if turn % 2 and has_memory:
            yield from anderson(runs, before)
            continue
        yield from _squarem(runs, before, steps_to_go)
        if turn % 4 == 2:
            yield from _revive(runs)


def _by_gradient(runs: Runs) -> Iterator[None]:
    """A numerical M-step takes many gradients, so between M-steps they are spent on the objective itself."""
    while True:
        start = runs.objective
        yield from _revive(runs)
        yield from _quasi_newton(runs)
        state = runs.state
        if len(runs) <= MOST_PULLED_BACK:
            state = torch.stack([pull_back(runs.problem, through_infinity(runs.problem, x)) for x in state])
        runs.accept_step(state, *runs.step_from(state))
        if runs.limits.tol > 0:
            runs.converged = runs.alive & (runs.objective - start < 10 * runs.limits.tol)
        yield


def _measure_progress(runs: Runs, before: Tensor) -> Tensor:
    """Steps shrink by a factor λ, so the way still to go is the next step over 1 - λ. Returns 1 / (1 - λ)."""
    units, size = runs.units(runs.state), runs.problem.space.size
    last, following = runs.state[:, :size] - before[:, :size], runs.following[:, :size] - runs.vectors
    differences = torch.stack([last, following, following - last]).abs_() - 1e-15 * runs.vectors.abs()
    last, following, bend = (differences.clamp_(min=0) / units).norm(dim=2, keepdim=True)
    steps_to_go = (last / bend).nan_to_num(nan=1, posinf=1e8).clamp(min=1)
    runs.slowness = torch.maximum(steps_to_go, runs.slowness / 2)
    is_near = (following * runs.slowness < runs.limits.tol)[:, 0]
    if is_near.any():
        runs.converged = runs.converged | (is_near & runs.alive & ~_trapped(runs).any(1))
    return steps_to_go


def _noise(runs: Runs) -> Tensor:
    """The most that rounding alone moves the objective."""
    return 2e-15 * runs.objective.abs()


def _squarem(runs: Runs, before: Tensor, steps_to_go: Tensor) -> Iterator[None]:
    """Varadhan and Roland (2008): jump along two steps, take a third, and keep it if higher."""
    length = steps_to_go.minimum(runs.reach)
    first, bend = runs.state - before, runs.following - 2 * runs.state + before
    jump = into_support(runs.problem.space, before + 2 * length * first + length**2 * bend, runs.following)
    objective, landing = runs.step_from(jump)
    is_valid = objective.isfinite() & landing.isfinite().all(1) & runs.alive
    runs.accept(is_valid & (objective >= runs.objective), jump, objective, landing)
    yield
    landing = landing.where(is_valid[:, None], runs.following)
    objective, following = runs.step_from(landing)
    accepted = objective.isfinite() & (objective >= runs.objective - _noise(runs)) & runs.alive
    runs.accept(accepted, landing, objective, following)
    # A jump that took its whole reach and gained may go further next time. One that failed is cut.
    grown = runs.reach.where(length < runs.reach, 4 * runs.reach)
    runs.reach = grown.where((accepted & is_valid)[:, None], (length / 3).clamp(min=1))
    yield


def _trapped(runs: Runs) -> Tensor:
    return trapped(runs.problem.space, runs.vectors, runs.following[:, : runs.problem.space.size])


def _revive(runs: Runs) -> Iterator[None]:
    """A probability that fell too far grows back by only a factor a step, so lift it at once."""
    if (cells := _trapped(runs)).any():
        lifted = lift(runs.problem.space, runs.vectors, cells)
        state = torch.cat([lifted, runs.state[:, lifted.shape[1] :]], 1)
        objective, following = runs.step_from(state)
        runs.accept(objective > runs.objective, state, objective, following)
        yield


def _quasi_newton(runs: Runs) -> Iterator[None]:
    """L-BFGS on the objective, from the next plain step. Preconditioned as it is, it sets out like EM."""
    problem = runs.problem
    state = runs.following.where(runs.following.isfinite().all(1, keepdim=True), runs.state)
    least_gain = 100 * runs.limits.tol**2 if len(runs) == 1 else 1e-6
    ascent = Ascent(problem, state, problem.structure.active, runs.objective.argmax(), None, least_gain)
    is_finite = ascent.value.isfinite()
    objective = ascent.value.where(is_finite, runs.objective)
    runs.accept_step(state.where(is_finite[:, None], runs.state), objective, state)
    yield
    for _ in range(QUASI_NEWTON_STEPS):
        if ascent.done.all():
            break
        ascent.step()
        vectors = ascent.vectors  # the next plain step starts again from here
        runs.accept(ascent.value > runs.objective, vectors, ascent.value, vectors)
        yield
