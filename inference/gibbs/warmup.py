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
from ..updates.lbfgs import Basis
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
WORK = 2e6
"""The multiplications that the tries of one jump may take, where more sweeps would also do."""
CLOSE = 1.0
"""The proposal needs no more fitting if it nowhere falls short of the posterior by so many nats."""
DEAR, LONG_PERIOD = 5e4, 4
"""If a pass then takes so many multiplications, only one step in so many has a sweep."""
WANTED_ODDS, LEAST_ACCEPTANCE = 6.0, 0.3
"""The odds at which offers should be taken; and the share below which they are not worth making."""
LAG, SLOW = 10, 0.6
"""Above this correlation between draws so many steps apart, a Hamiltonian step is worth its cost."""
BURN_IN = 50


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


def _jumps(optimiser: Optimiser, sampler: Sampler, coordinates: Coordinates, basis: Basis) -> Jumps:
    """Begin with the curvature at the centre, and fit the proposal to many chains' draws in stages."""
    centre, chains = coordinates.anchor, len(sampler.point)
    images = partial(_relabellings, optimiser.ordering.shared_by_the_prior(centre))
    proposal = Proposal.standard(coordinates.size)
    work = sum(each.work for each in optimiser.problem.passes)
    most = int(max(FEWEST_TRIES, min(MOST_TRIES, WORK / work if sampler.swept else math.inf)))
    jumps = Jumps(optimiser.problem, coordinates, basis.directions, images, proposal, min(most, FIRST_TRIES))
    points = torch.cat([sampler.point.value, _other_modes(optimiser, centre, SCOUTS)])
    scouts, stages = dataclasses.replace(sampler, point=Point(points), jumps=jumps), []
    for _ in range(STAGES):
        draws = scouts.run(STEPS).flatten(0, 1)
        weights, (v, logs) = jumps.log_weights(draws), jumps.proposed(draws)
        if weights.max() - weights.median() < CLOSE:  # a jump is all but an independent draw
            sampler.period = 1 if work < DEAR else LONG_PERIOD
            break
        stages.append(v.take_along_dim(logs.argmax(0)[None, :, None], 0)[0])
        jumps.proposal = Proposal.fitted(torch.cat(stages[-2:]))
    odds = (scouts.acceptance + 1e-3) / (1 + 1e-3 - scouts.acceptance)
    jumps.tries = min(most, max(FEWEST_TRIES, round(jumps.tries * WANTED_ODDS / odds)))
    sampler.point = Point(scouts.point.value[:chains])
    return jumps


def _is_slow(path: Tensor) -> bool:
    """Whether some coordinate of [step, chain, coordinate] stays close to where it was."""
    moves = (path[LAG:] - path[:-LAG]).square().mean((0, 1))
    return not (moves > 2 * (1 - SLOW) * path.var((0, 1))).all()


def warm_up(optimiser: Optimiser, centre: Tensor, chains: int) -> Sampler:
    """The sampler, with its chains at draws from the posterior."""
    problem = optimiser.problem
    coordinates = Coordinates(problem.space, centre, problem.structure.active)
    basis = cache(partial(local_basis, problem, coordinates, centre, None))
    forms = (problem, optimiser.rows) if problem.structure.closed_form else ()
    swept = next((form for form in forms if all(map(can_draw, form.parts))), None)
    sampler = Sampler(Point(centre.repeat(chains, 1)), swept, optimiser.options.on_step)
    if coordinates.size <= MOST_JUMPING_COORDINATES:
        sampler.jumps = _jumps(optimiser, sampler, coordinates, basis())
    path = sampler.run(BURN_IN)
    if sampler.acceptance < LEAST_ACCEPTANCE:
        sampler.jumps = None
        path = sampler.run(2 * BURN_IN)
    aligned = optimiser.ordering.aligned(path.flatten(0, 1), centre)
    if _is_slow(coordinates.locate(aligned).unflatten(0, path.shape[:2])):
        _tune(sampler, Hamiltonian(problem, coordinates, basis()))
    return sampler


def warm_up_with_beliefs(optimiser: Optimiser, centre: Tensor, chains: int) -> Sampler:
    """Where the latents cannot be summed out, they are part of the state, and nothing jumps."""
    problem, structure = optimiser.problem, optimiser.problem.structure
    sampler = Sampler(Point(centre.repeat(chains, 1)), problem, optimiser.options.on_step)
    vector = sampler.run(2 * BURN_IN)[-1, 0]
    coordinates = Coordinates(problem.space, vector, [*structure.gradient, *structure.newton])
    if coordinates.size:
        basis = local_basis(problem, coordinates, vector, draw_latents(problem, sampler.point.take(slice(1))))
        _tune(sampler, Hamiltonian(problem, coordinates, basis))
    return sampler


def _tune(sampler: Sampler, hamiltonian: Hamiltonian) -> None:
    sampler.hamiltonian = hamiltonian
    for _ in range(BURN_IN):
        sampler.point = sampler.sweep(sampler.point)
    hamiltonian.adapts = False
