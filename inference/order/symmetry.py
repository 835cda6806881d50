"""Which components of a model are exchangeable, and how to move the parameters when they trade places."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..core import Part, Point, Posterior
from ..families.densities import log_density
from ..problem import Problem
from ..reading.tracing import precise, run
from ..search.boundary import lift
from ..updates.units import jitter

MOST_GUESSES = 64
COMPARED_ROWS, COMPARED_STEPS = 250, 10
ALIGNMENT_ROUNDS = 4
SAME_LOG_PRIOR = 1e-7


def _apply(vectors: Tensor, swap: np.ndarray) -> Tensor:
    """A swap indexes the cells, followed by one minus each: a coin's sides trade places by p → 1 - p."""
    is_turned, cells = map(torch.from_numpy, np.divmod(swap, len(swap)))
    moved = vectors[..., cells]
    return moved.where(is_turned == 0, 1 - moved) if is_turned.any() else moved


def _then(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The one swap that does both."""
    size = len(first)
    return np.concatenate([first, (first + size) % (2 * size)])[second]


def _reordered_states(part: Part, factor: int, latent: str, order: list[int]) -> np.ndarray:
    """Which state of a factor takes the place of each, when the latent's values are put in this order."""
    axes = part.latents.state_axes(factor)
    shape = [part.latents.sites[name].size for name in axes]
    states = np.arange(math.prod(shape)).reshape(shape)
    for axis, name in enumerate(axes):
        if name == latent:
            states = states.take(order, axis)
    return states.ravel()


def _swap_from_tables(size: int, part: Part, latent: str, order: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The swap that the factors' tables imply, and which cells they speak for."""
    swap, known = np.arange(size), np.zeros(size, bool)
    for number, factor in enumerate(part.factors):
        states = _reordered_states(part, number, latent, order)
        for table in (found for x in factor.arguments.values() if (found := x.sources(size)) is not None):
            both = (table < 2 * size) & (table[states] < 2 * size)
            target, source = table[both], table[states][both]
            # Where the target is one minus a cell, the cell itself takes one minus the source.
            swap[target % size] = np.where(target < size, source, (source + size) % (2 * size))
            known[target % size] = True
    return swap, known


def _candidate_swaps(problem: Problem, latent: str, order: list[int]) -> Iterator[np.ndarray]:
    """For the sites that no table speaks for, try each of their axes that is as long as the latent."""
    swap, known = _swap_from_tables(problem.space.size, problem.part_with(latent), latent, order)
    choices = []
    for name in problem.structure.active:
        site = problem.space.sites[name]
        axes = [axis for axis, length in enumerate(site.shape) if length == len(order)]
        if axes and not known[site.cells].any():
            options = [axes[:1], []]  # the likeliest first: the leading axis, then none
            if len(axes) > 1:
                options += [[axis] for axis in axes[1:]] + [axes]
            choices.append([(site, option) for option in options])
    for choice in itertools.islice(itertools.product(*choices), MOST_GUESSES):
        candidate = swap.copy()
        for site, axes in choice:
            cells = candidate[site.cells].reshape(site.shape)
            for axis in axes:
                cells[:] = cells.take(order, axis)
        yield candidate


@dataclass
class Symmetry:
    """The values of one latent, in classes within which the likelihood cannot tell them apart."""

    latent: str
    classes: list[list[int]]
    swaps: dict[int, np.ndarray]  # between each value and the first of its class

    @property
    def identity(self) -> list[int]:
        """The order that moves nothing."""
        return list(range(sum(map(len, self.classes))))

    def permute(self, vectors: Tensor, order: list[int]) -> Tensor:
        """Parameters whose component i is the old component order[i]."""
        held, swaps = self.identity, []  # the old component that is now in each place, and how it got there
        for first, *others in self.classes:
            for value in others:
                if held[value] == order[value]:
                    continue
                # Every swap involves the first place, so a component goes by way of it.
                for place in (held.index(order[value]), value):
                    if place != first:
                        swaps.append(self.swaps[place])
                        held[first], held[place] = held[place], held[first]
        return _apply(vectors, reduce(_then, swaps)) if swaps else vectors

    def sorting(self, keys: Tensor) -> list[int]:
        """The order in which each class has rising keys."""
        order = self.identity
        for alike in self.classes:
            for place, value in zip(alike, sorted(alike, key=lambda i: float(keys[i])), strict=True):
                order[place] = value
        return order

    def matching(self, overlaps: Tensor) -> Tensor:
        """[batch, value]: the order with the most of each overlap [batch, reference value, own value]."""
        orders = torch.tensor(self.identity).repeat(len(overlaps), 1)
        for alike in map(torch.tensor, self.classes):
            own = overlaps[:, alike][:, :, alike]
            chosen = own.argmax(2)  # which is the answer, unless two choose the same
            for i in (chosen.sort(1).values != torch.arange(len(alike))).any(1).nonzero()[:, 0].tolist():
                chosen[i] = torch.from_numpy(linear_sum_assignment(own[i].numpy(), maximize=True)[1])
            orders[:, alike] = alike[chosen]
        return orders


def _is_labelled(potential: Tensor, values: list[int]) -> bool:
    """Whether some row is known to have one of these values."""
    allowed = potential[0] == 0
    return bool((allowed[values] & ~allowed.all(0)).any())


def _swaps_the_tables(
    problem: Problem, generic: Tensor, moved: Tensor, latent: str, order: list[int]
) -> bool:
    """A proof that needs no rows: the states of every table trade places. False proves nothing."""
    both = Point(torch.stack([generic, moved]))
    for part in problem.data:
        for number, factor in enumerate(part.factors):
            if factor.requests or len(factor.value) > 1 or len(factor.log_base) > 1:
                return False
            states = _reordered_states(part, number, latent, order)
            for before, after in (x(both).numpy() for x in factor.arguments.values()):
                if not (abs(after - before[states]) <= 1e-12 * abs(after)).all():
                    return False
    return True


def find_symmetries(problem: Problem, vector: Tensor, labels: dict[str, Tensor]) -> list[Symmetry]:
    """Guess each swap, and keep it only if it does swap the responsibilities, at a generic point."""
    structure, space = problem.structure, problem.space
    is_tabled = bool(structure.probed) and not (structure.newton or problem.integrals or problem.variational)
    probed = space.store(structure.probed) if is_tabled and space.free.all() and not labels else None

    @cache
    def near_the_rows() -> tuple[Tensor, Posterior]:
        return (generic := jitter(problem, vector)), problem.answers_at(generic)

    def holds(move: Callable[[Tensor], Tensor], latent: str, order: list[int]) -> bool:
        if probed is not None and _swaps_the_tables(problem, probed, move(probed), latent, order):
            return True
        generic, before = near_the_rows()
        if not torch.allclose(space.pin(moved := move(generic)), moved, rtol=1e-12, atol=1e-15):
            return False  # it moves a fixed cell
        problem.relabel(latent, torch.tensor(order))
        after = problem.answers_at(moved)
        problem.relabel(latent, torch.tensor(order).argsort())
        if not torch.allclose(after.log_marginal, before.log_marginal, rtol=1e-8, atol=1e-7):
            return False
        return torch.allclose(after.marginals[latent], before.marginals[latent][:, order], atol=1e-6)

    def candidates(latent: str, a: int, b: int) -> tuple[list[int], Iterator[np.ndarray]]:
        order = list(range(problem.latents[latent].size))
        order[a], order[b] = b, a
        return order, _candidate_swaps(problem, latent, order)

    def swap_between(latent: str, a: int, b: int) -> np.ndarray | None:
        if latent in labels and _is_labelled(labels[latent], [a, b]):
            return None
        order, swaps = candidates(latent, a, b)
        return next((swap for swap in swaps if holds(partial(_apply, swap=swap), latent, order)), None)

    def all_alike(latent: str, size: int) -> Symmetry | None:
        """One swap and one rotation make every order, so two tests can stand for many."""
        found = Symmetry(
            latent, [[*range(size)]], {i: next(candidates(latent, 0, i)[1]) for i in range(1, size)}
        )
        orders = [1, 0, *range(2, size)], [*range(1, size), 0]
        return found if all(holds(partial(found.permute, order=x), latent, x) for x in orders) else None

    symmetries = []
    for name, latent in problem.latents.items():
        if latent.size > 3 and name not in labels and (symmetry := all_alike(name, latent.size)):
            symmetries.append(symmetry)
            continue
        symmetry = Symmetry(name, [], {})
        for value in range(latent.size):
            for alike in symmetry.classes:
                swap = swap_between(name, alike[0], value)
                if swap is not None:
                    alike.append(value)
                    symmetry.swaps[value] = swap
                    break
            else:
                symmetry.classes.append([value])
        if symmetry.swaps:
            symmetries.append(symmetry)
    return symmetries


def log_prior(problem: Problem, vector: Tensor) -> float:
    """From the program itself, since a method that ignores the priors has not read them."""
    runner, space = problem.structure.runner, problem.space
    inside = lift(space, vector, space.is_probability, 1e-6)
    sites = run(runner.program, runner.args, space.restore(inside), None, until=space.sites).having(
        "parameter"
    )
    with precise():
        logs = [
            log_density(site.distribution, site.value, complete=True)
            for site in sites
            if not site.is_hidden and site.name in space.sites
        ]
        return sum(float(x.clamp(min=-1e6).sum()) for x in logs)


def prefers_an_order(problem: Problem, symmetry: Symmetry, vector: Tensor) -> bool:
    """Whether the prior tells apart the components that the likelihood does not."""
    rotation = symmetry.identity
    for alike in symmetry.classes:
        for place, value in zip(alike, alike[1:] + alike[:1], strict=True):
            rotation[place] = value
    logs = [log_prior(problem, x) for x in (vector, symmetry.permute(vector, rotation))]
    return not math.isclose(*logs, rel_tol=1e-9, abs_tol=SAME_LOG_PRIOR)


def favoured_order(problem: Problem, symmetry: Symmetry, vector: Tensor, order: list[int]) -> list[int]:
    """Swap pairs of components for as long as that raises the prior."""
    best, improved = log_prior(problem, symmetry.permute(vector, order)), True
    while improved:
        improved = False
        for a, b in (pair for alike in symmetry.classes for pair in itertools.combinations(alike, 2)):
            trial = list(order)
            trial[a], trial[b] = order[b], order[a]
            value = log_prior(problem, symmetry.permute(vector, trial))
            if value > best + SAME_LOG_PRIOR:
                order, best, improved = trial, value, True
    return order


def _responsibilities(problem: Problem, latent: str, vectors: Tensor) -> Tensor:
    """On a few hundred evenly spaced rows, or short windows of a chain."""
    part = problem.part_with(latent)
    if not (part.needs_rows or part.integral) and (windows := part.latents.windows(COMPARED_STEPS)):
        part = part.rearranged(*windows, slice(None))
    if part.splits or part.latents is not problem.part_with(latent).latents:
        units = torch.arange(0, part.latents.units, max(1, part.rows // COMPARED_ROWS))
        problem = problem.with_parts([part.take(units)])
    rows = slice(None, None, max(1, problem.latents[latent].rows // COMPARED_ROWS))
    batches = (problem.answers(point).marginals[latent] for point in problem.in_batches(vectors))
    return torch.cat([x[..., rows].nan_to_num() for x in batches])


def align(problem: Problem, symmetry: Symmetry, draws: Tensor, start: Tensor) -> Tensor:
    """Relabel the draws to agree on which rows go together, with each other and with `start`."""
    own = _responsibilities(problem, symmetry.latent, draws)
    target = reference = _responsibilities(problem, symmetry.latent, start[None])[0]
    for _ in range(ALIGNMENT_ROUNDS):
        orders = symmetry.matching(target @ own.mT)
        target = own.take_along_dim(orders[..., None], 1).mean(0)
    orders, aligned = orders[:, symmetry.matching(reference @ target.T[None])[0]], draws.clone()
    for order in orders.unique(dim=0):
        alike = (orders == order).all(1)
        aligned[alike] = symmetry.permute(draws[alike], order.tolist())
    return aligned


def relabel(problem: Problem, symmetry: Symmetry, vectors: Tensor, reference: Tensor) -> Tensor:
    """Relabel all the vectors alike, so that the first agrees with the reference."""
    theirs, own = _responsibilities(problem, symmetry.latent, torch.stack([reference, vectors[0]]))
    return symmetry.permute(vectors, symmetry.matching(theirs @ own.T[None])[0].tolist())
