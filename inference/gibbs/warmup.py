"""Choose and tune a sampler's moves, on many short chains from the posterior's centre."""

import dataclasses
import itertools
import math
from functools import cache, partial

import torch
from torch import Tensor

from ..centre import off_the_boundary
from ..core import Coordinates, Point
from ..optimise import Optimiser
from ..order.symmetry import Symmetry
from ..search.iteration import advance
from ..search.runs import Limits, Runs
from ..search.starts import Starts, has_components
from ..updates.curvature import local_basis
from .hamiltonian import Hamiltonian
from .jumps import Jumps
from .proposal import Proposal
from .sampler import Sampler
from .sweep import can_draw, draw_latents

SCOUTS, STAGES, STEPS = 28, 3, 8
"""So many more chains run in the warm-up, for so many stages of so many steps."""
SEARCH_STEPS, LOWEST_MODE = 16, 10.0
"""They look for other modes for so many steps, and stay in those within so many nats of the centre."""
MOST_JUMPING_COORDINATES = 150
MOST_RELABELLINGS = 24
FEWEST_TRIES, FIRST_TRIES, MOST_TRIES = 3, 8, 24
WANTED_ODDS, LEAST_ACCEPTANCE = 6.0, 0.05
"""The odds at which offers should be taken; and the share below which they are not worth making."""
SLOW = 0.9
"""Above this correlation from one step to the next, a Hamiltonian step is worth its cost."""
BURN_IN, TUNING = 50, 30


def _orders(symmetry: Symmetry) -> list[list[int]]:
    places = list(itertools.chain(*symmetry.classes))
    choices = itertools.product(*map(itertools.permutations, symmetry.classes))
    return [[value for _, value in sorted(zip(places, itertools.chain(*x), strict=True))] for x in choices]


def _relabellings(symmetries: list[Symmetry], vectors: Tensor) -> Tensor:
    """In all the orders of alike components, for as many latents as is affordable."""
    found = vectors[None]
    for symmetry in symmetries:
        if len(found) * math.prod(math.factorial(len(x)) for x in symmetry.classes) <= MOST_RELABELLINGS:
            found = torch.cat([symmetry.permute(found, order) for order in _orders(symmetry)])
    return found


def _other_modes(optimiser: Optimiser, centre: Tensor, count: int) -> Tensor:
    """Where so many fresh starts lead, or the centre in place of one that falls far below it."""
    if not has_components(optimiser.problem):
        return centre.expand(count, -1)
    algorithm = dataclasses.replace(optimiser.algorithm, problem=optimiser.sample)
    starts = Starts(algorithm, optimiser.options.seed).fresh(count)
    found = advance(Runs(algorithm, starts, Limits(tol=1e-2)), SEARCH_STEPS).vectors
    found = off_the_boundary(optimiser.space, found.where(optimiser.space.is_valid(found)[:, None], centre))
    found = optimiser.ordering.aligned(found, centre)
    heights = optimiser.problem.objectives(torch.cat([centre[None], found]))
    return found.where(heights[1:, None] > heights[0] - LOWEST_MODE, centre)


def _is_slow(path: Tensor) -> bool:
    """Whether some coordinate of [step, chain, coordinate] stays close to where it was."""
    moves = path.diff(dim=0).square().mean((0, 1))
    return not (moves > 2 * (1 - SLOW) * path.var((0, 1))).all()


def _adapt_jumps(sampler: Sampler, jumps: Jumps) -> Tensor:
    """Fit the proposal to the chains' draws, stage by stage. Returns the last two, in its coordinates."""
    stages: list[Tensor] = []
    for _ in range(STAGES):
        draws = sampler.run(STEPS)
        v, logs = jumps.proposed(draws.flatten(0, 1))
        nearest = v.take_along_dim(logs.argmax(0)[None, :, None], 0)[0]
        stages = [*stages[-1:], nearest.unflatten(0, draws.shape[:2])]
        jumps.proposal = Proposal.fitted(torch.cat(stages).flatten(0, 1))
    taken = sampler.acceptance
    jumps.tries = min(
        MOST_TRIES, max(FEWEST_TRIES, round(FIRST_TRIES * WANTED_ODDS * (1 - taken) / (taken + 1e-9)))
    )
    if taken < LEAST_ACCEPTANCE:
        sampler.jumps = None
    return torch.cat(stages)


def warm_up(optimiser: Optimiser, centre: Tensor, chains: int) -> Sampler:
    """The sampler, with its chains at draws from the posterior."""
    problem, on_step = optimiser.problem, optimiser.options.on_step
    coordinates = Coordinates(problem.space, centre, problem.structure.active)
    basis = cache(partial(local_basis, problem, coordinates, centre, None))
    forms = (problem, optimiser.rows) if problem.structure.closed_form else ()
    swept = next((form for form in forms if all(map(can_draw, form.parts))), None)
    sampler = Sampler(Point(centre.repeat(chains + SCOUTS, 1)), swept, None, on_step)
    if coordinates.size <= MOST_JUMPING_COORDINATES:
        sampler.point.value[chains:] = _other_modes(optimiser, centre, SCOUTS)
        images = partial(_relabellings, optimiser.ordering.shared_by_the_prior(centre))
        proposal = Proposal.standard(coordinates.size)
        sampler.jumps = Jumps(problem, coordinates, basis().directions, images, proposal, FIRST_TRIES)
        path = _adapt_jumps(sampler, sampler.jumps)
    else:
        path = coordinates.locate(sampler.run(STAGES * STEPS).flatten(0, 1)).unflatten(
            0, (STAGES * STEPS, -1)
        )
    sampler.point = Point(sampler.point.value[:chains])
    return _burnt_in(sampler, Hamiltonian(problem, coordinates, basis()) if _is_slow(path) else None)


def warm_up_with_beliefs(optimiser: Optimiser, centre: Tensor, chains: int) -> Sampler:
    """Where the latents cannot be summed out, they are part of the state, and nothing jumps."""
    problem, structure = optimiser.problem, optimiser.problem.structure
    sampler = Sampler(Point(centre.expand(chains, -1)), problem, None, optimiser.options.on_step)
    vector = sampler.run(STAGES * STEPS)[-1, 0]
    coordinates = Coordinates(problem.space, vector, [*structure.gradient, *structure.newton])
    if not coordinates.size:
        return _burnt_in(sampler, None)
    given = draw_latents(problem, sampler.point.take(slice(1)))
    return _burnt_in(
        sampler, Hamiltonian(problem, coordinates, local_basis(problem, coordinates, vector, given))
    )


def _burnt_in(sampler: Sampler, hamiltonian: Hamiltonian | None) -> Sampler:
    sampler.hamiltonian = hamiltonian
    if hamiltonian:
        for _ in range(TUNING):
            sampler.point = sampler.sweep(sampler.point)
        hamiltonian.adapts = False
    sampler.run(BURN_IN)
    return sampler
