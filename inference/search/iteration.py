"""Iterate an algorithm's step until it converges, with acceleration that never lets the objective fall.

Each generator here yields after every E-step.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import from_numpy

from ..updates.curvature import MOST_COORDINATES
from ..updates.quasi_newton import Ascent
from .aitken import aitken, is_worth_a_jacobian
from .anderson import anderson
from .boundary import lift, pull_back, trapped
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
    limits, now = runs.limits, runs.now
    steps = min(steps, limits.max_iter - now.steps.max(initial=0))
    moves = _by_gradient(runs) if runs.by_gradient else _by_steps(runs)
    with runs.problem.busy(), np.errstate(all="ignore"):  # a run that has failed holds infinities and NaNs
        while steps > 0 and runs.begin_step():
            stepped, steps = ~(now.converged | now.decreased), steps - 1
            next(moves)
            runs.record(stepped)
            if limits.until:
                now.converged = now.converged | np.asarray(
                    limits.until([*map(from_numpy, runs.objectives[-2:])])
                )
            if limits.tol > 0 and len(runs.times) > STALL_STEPS and not runs.by_gradient:
                gain = abs(now.objective - runs.objectives[-1 - STALL_STEPS])
                has_stalled = gain < limits.tol / 100 + _noise(runs)
                if has_stalled.any():  # unless it was only waiting for others
                    now.converged = now.converged | (has_stalled & np.all(runs.stepped[-STALL_STEPS:], 0))
    return runs


def _by_steps(runs: Runs) -> Iterator[None]:
    """A plain step and a jump by turns. Now and then, look for slow progress and trapped probabilities."""
    problem, now = runs.problem, runs.now
    most_cells = MOST_COORDINATES if problem.integrals else MOST_QUASI_NEWTON_CELLS
    is_small = not runs.algorithm.is_bayesian and problem.space.size <= most_cells
    is_one_point = now.state.shape == (1, problem.space.size) and problem.ridge is None
    has_memory = is_one_point and bool(problem.integrals or problem.structure.newton)
    next_jacobian = 0
    for turn in itertools.count():
        before = now.state
        runs.accept_step(now.following, *runs.step_from(now.following))
        steps_to_go = _measure_progress(runs, before) if runs.limits.tol or runs.is_accelerated else None
        yield
        if steps_to_go is None or not runs.is_accelerated:
            continue
        if is_one_point and turn >= next_jacobian and is_worth_a_jacobian(runs):
            next_jacobian, here = 2 * turn + 1, now.state
            yield from aitken(runs)
            if not np.array_equal(now.state, here):
                continue
        is_slow = turn % 8 == 3 and len(runs) == 1 and now.slowness > SLOW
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
    problem, now = runs.problem, runs.now
    while True:
        start = now.objective
        yield from _revive(runs)
        yield from _quasi_newton(runs)
        state = now.state
        if len(runs) <= MOST_PULLED_BACK:
            state = np.stack([pull_back(problem, through_infinity(problem, x)).numpy() for x in runs.state])
        runs.accept_step(state, *runs.step_from(state))
        if runs.limits.tol > 0:
            now.converged = now.alive & (now.objective - start < 10 * runs.limits.tol)
        yield


def _measure_progress(runs: Runs, before: np.ndarray) -> np.ndarray:
    """Steps shrink by a factor λ, so the way still to go is the next step over 1 - λ. Returns 1 / (1 - λ)."""
    now, size = runs.now, runs.problem.space.size
    vectors = now.state[:, :size]
    last, following = vectors - before[:, :size], now.following[:, :size] - vectors
    differences = np.maximum(abs(np.array([last, following, following - last])) - 1e-15 * abs(vectors), 0)
    last, following, bend = np.sqrt(np.square(differences / runs.units(vectors)).sum(2, keepdims=True))
    steps_to_go = np.fmax(last / bend, 1)
    steps_to_go[steps_to_go == math.inf] = 1e8
    now.slowness = np.maximum(steps_to_go, now.slowness / 2)
    is_near = (following * now.slowness < runs.limits.tol)[:, 0] & now.alive & ~now.converged
    if is_near.any():
        now.converged = now.converged | (is_near & ~_trapped(runs).any(1))
    return steps_to_go


def _noise(runs: Runs) -> np.ndarray:
    """The most that rounding alone moves the objective."""
    return 2e-15 * abs(runs.now.objective)


def _squarem(runs: Runs, before: np.ndarray, steps_to_go: np.ndarray) -> Iterator[None]:
    """Varadhan and Roland (2008): jump along two steps, take a third, and keep it if higher."""
    now = runs.now
    length = np.minimum(steps_to_go, now.reach)
    first, bend = now.state - before, now.following - 2 * now.state + before
    jump = runs.in_support(before + 2 * length * first + length**2 * bend)
    objective, landing = runs.step_from(jump)
    is_valid = np.isfinite(objective) & np.isfinite(landing).all(1)
    runs.accept(is_valid & (objective >= now.objective), jump, objective, landing)
    yield
    landing = np.where(is_valid[:, None], landing, now.following)
    objective, following = runs.step_from(landing)
    accepted = np.isfinite(objective) & (objective >= now.objective - _noise(runs))
    runs.accept(accepted, landing, objective, following)
    # A jump that took its whole reach and gained may go further next time. One that failed is cut.
    grown = np.where(length < now.reach, now.reach, 4 * now.reach)
    now.reach = np.where((accepted & is_valid)[:, None], grown, np.maximum(length / 3, 1))
    yield


def _trapped(runs: Runs) -> np.ndarray:
    space = runs.problem.space
    return trapped(space, runs.now.state[:, : space.size], runs.now.following[:, : space.size])


def _revive(runs: Runs) -> Iterator[None]:
    """A probability that fell too far grows back by only a factor a step, so lift it at once."""
    if (cells := _trapped(runs)).any():
        lifted = lift(runs.problem.space, runs.vectors, from_numpy(cells))
        state = torch.cat([lifted, runs.state[:, lifted.shape[1] :]], 1).numpy()
        objective, following = runs.step_from(state)
        runs.accept(objective > runs.now.objective, state, objective, following)
        yield


def _quasi_newton(runs: Runs) -> Iterator[None]:
    """L-BFGS on the objective, from the next plain step. Preconditioned as it is, it sets out like EM."""
    problem, now = runs.problem, runs.now
    state = np.where(np.isfinite(now.following).all(1, keepdims=True), now.following, now.state)
    least_gain = 100 * runs.limits.tol**2 if len(runs) == 1 else 1e-6
    ascent = Ascent(
        problem, from_numpy(state), problem.structure.active, runs.objective.argmax(), None, least_gain
    )
    is_finite = ascent.value.isfinite().numpy()
    objective = np.where(is_finite, ascent.value.numpy(), now.objective)
    runs.accept_step(np.where(is_finite[:, None], state, now.state), objective, state)
    yield
    for _ in range(QUASI_NEWTON_STEPS):
        if ascent.done.all():
            break
        ascent.step()
        value, vectors = ascent.value.numpy(), ascent.vectors.numpy()  # the next plain step starts from here
        runs.accept(value > now.objective, vectors, value, vectors)
        yield
