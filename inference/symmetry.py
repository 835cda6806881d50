"""Which components of a model are exchangeable, and how to move the parameters when they trade places."""

import itertools
import math
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from .families.counts import Tallied
from .families.densities import log_density
from .families.gaussian import Gaussian
from .parts import Part
from .problem import Problem
from .reading.tracing import precise, run
from .search.units import jitter
from .updates.curvature import batch_limit

MOST_GUESSES = 64


def _apply(vectors: Tensor, swap: Tensor) -> Tensor:
    """A swap indexes the cells, followed by one minus each: a coin's sides trade places by p → 1 - p."""
    return torch.cat([vectors, 1 - vectors], -1)[..., swap]


def _swap_from_tables(problem: Problem, part: Part, latent: str, order: Tensor) -> tuple[Tensor, Tensor]:
    """The swap that the factors' tables imply, and which cells they speak for."""
    size, latents = problem.space.size, part.latents
    swap, known = torch.arange(size), torch.zeros(size, dtype=torch.bool)
    for number, factor in enumerate(part.factors):
        axes = latents.state_axes(number)
        states = torch.arange(math.prod(latents.latents[n].size for n in axes)).view(
            [latents.latents[n].size for n in axes]
        )
        for axis in (axis for axis, name in enumerate(axes) if name == latent):
            states = states.index_select(axis, order)
        tables = [factor.lookup.cells] if isinstance(factor, Tallied) else []
        if isinstance(factor, Gaussian):
            tables = [x.cells.where(x.cells < size, 2 * size) for x in (factor.mean, factor.covariance) if x]
        for table in tables:
            both = (table < 2 * size) & (table[states.flatten()] < 2 * size)
            target, source = table[both], table[states.flatten()][both]
            swap[target % size], known[target % size] = (source + target // size * size) % (2 * size), True
    return swap, known


def _candidate_swaps(problem: Problem, part: Part, latent: str, order: Tensor) -> Tensor:
    """For the sites that no table speaks for, try each of their axes that is as long as the latent."""
    swap, known = _swap_from_tables(problem, part, latent, order)
    choices = []
    for name in problem.structure.active:
        site = problem.space.sites[name]
        axes = [axis for axis, length in enumerate(site.shape) if length == len(order)]
        if axes and not known[site.cells].any():
            options = [axes[:1], [], *([axis] for axis in axes[1:]), *[axes] * (len(axes) > 1)]
            choices.append([(site, option) for option in options])
    candidates = []
    for choice in itertools.islice(itertools.product(*choices), MOST_GUESSES):
        candidates.append(swap.clone())
        for site, axes in choice:
            cells = site.view(candidates[-1])
            for axis in axes:
                cells.copy_(cells.index_select(axis, order))
    return torch.stack(candidates)


@dataclass
class Symmetry:
    """The values of one latent, in classes within which the likelihood cannot tell them apart."""

    latent: str
    classes: list[list[int]]
    swaps: dict[int, Tensor]  # between each value and the first of its class

    def permute(self, vectors: Tensor, order: list[int]) -> Tensor:
        """Parameters whose component i is the old component order[i]."""
        held = list(range(len(order)))
        for first, *others in self.classes:
            for value in others:
                for place in (held.index(order[value]), value) if held[value] != order[value] else ():
                    if place != first:
                        vectors, held[first], held[place] = (
                            _apply(vectors, self.swaps[place]),
                            held[place],
                            held[first],
                        )
        return vectors

    def sorting(self, keys: Tensor) -> list[int]:
        order = list(range(len(keys)))
        for members in self.classes:
            for place, value in zip(members, sorted(members, key=lambda i: float(keys[i])), strict=True):
                order[place] = value
        return order

    def matching(self, overlap: Tensor) -> list[int]:
        """The order with the most overlap [reference value, own value]."""
        order = list(range(len(overlap)))
        for members in self.classes:
            _, chosen = linear_sum_assignment(overlap[members][:, members].numpy(), maximize=True)
            for place, i in zip(members, chosen, strict=True):
                order[place] = members[i]
        return order


def find_symmetries(problem: Problem, vector: Tensor, labelled: dict[str, Tensor]) -> list[Symmetry]:
    """Guess each swap, and keep it only if it does swap the responsibilities, at a generic point."""
    space = problem.space
    generic = jitter(problem, vector)[None]
    expected = problem.answers(space.point(generic))

    def verified(part: Part, name: str, a: int, b: int) -> Tensor | None:
        order = torch.arange(part.latents.latents[name].size)
        order[a], order[b] = b, a
        if (
            name in labelled
            and labelled[name][0, [a, b]].eq(0).logical_and(labelled[name][0].ne(0).any(0)).any()
        ):
            return None
        for swap in _candidate_swaps(problem, part, name, order):
            moved = _apply(generic, swap)
            if not torch.allclose(space.pin(moved), moved, rtol=1e-12, atol=1e-15):
                continue
            found = problem.answers(space.point(moved))
            is_same = torch.allclose(found.log_marginal, expected.log_marginal, rtol=1e-8, atol=1e-7)
            if is_same and torch.allclose(
                found.marginals[name], expected.marginals[name][:, order], atol=1e-6
            ):
                return swap
        return None

    symmetries = []
    for name, latent in problem.latents.items():
        part = next(part for part in problem.parts if name in part.latents.latents)
        symmetry = Symmetry(name, [], {})
        for value in range(latent.size):
            for members in symmetry.classes:
                swap = verified(part, name, members[0], value)
                if swap is not None:
                    members.append(value)
                    symmetry.swaps[value] = swap
                    break
            else:
                symmetry.classes.append([value])
        symmetries += [symmetry] * bool(symmetry.swaps)
    return symmetries


def log_prior(problem: Problem, vector: Tensor) -> float:
    """From the program itself, since a method that ignores the priors has not read them."""
    runner, space = problem.structure.runner, problem.space
    inside = space.pin(
        vector.clamp(1e-6, 1 - 1e-6).where(space.is_a["simplex"] | space.is_a["probability"], vector)
    )
    sites = run(runner.program, runner.args, space.restore(inside), None).having("parameter")
    with precise():
        return sum(
            float(log_density(s.distribution, s.value).clamp(min=-1e6).sum())
            for s in sites
            if not s.is_hidden
        )


def prefers_an_order(problem: Problem, symmetry: Symmetry, vector: Tensor) -> bool:
    rotation = list(range(sum(map(len, symmetry.classes))))
    for members in symmetry.classes:
        for place, value in zip(members, members[1:] + members[:1], strict=True):
            rotation[place] = value
    logs = [log_prior(problem, x) for x in (vector, symmetry.permute(vector, rotation))]
    return not math.isclose(*logs, rel_tol=1e-9, abs_tol=1e-7)


def favoured_order(problem: Problem, symmetry: Symmetry, vector: Tensor, order: list[int]) -> list[int]:
    """Swap pairs of components for as long as that raises the prior."""
    best, improved = log_prior(problem, symmetry.permute(vector, order)), True
    while improved:
        improved = False
        for a, b in (pair for members in symmetry.classes for pair in itertools.combinations(members, 2)):
            trial = list(order)
            trial[a], trial[b] = order[b], order[a]
            value = log_prior(problem, symmetry.permute(vector, trial))
            if value > best + 1e-7:
                order, best, improved = trial, value, True
    return order


def _responsibilities(problem: Problem, latent: str, vectors: Tensor) -> Tensor:
    """On a few hundred evenly spaced rows."""
    rows = slice(None, None, max(1, problem.latents[latent].rows // 500))
    batches = (
        problem.answers(problem.space.point(x)).marginals[latent] for x in vectors.split(batch_limit(problem))
    )
    return torch.cat([x[..., rows].nan_to_num() for x in batches])


def align(problem: Problem, symmetry: Symmetry, draws: Tensor, start: Tensor) -> Tensor:
    """Relabel the draws to agree on which rows go together, with each other and with `start`."""
    own = _responsibilities(problem, symmetry.latent, draws)
    target = reference = _responsibilities(problem, symmetry.latent, start[None])[0]
    for _ in range(4):
        orders = torch.tensor([symmetry.matching(overlap) for overlap in target @ own.mT])
        target = own.take_along_dim(orders[..., None], 1).mean(0)
    orders, aligned = orders[:, symmetry.matching(reference @ target.T)], draws.clone()
    for order in orders.unique(dim=0):
        members = (orders == order).all(1)
        aligned[members] = symmetry.permute(draws[members], order.tolist())
    return aligned


def relabel(problem: Problem, symmetry: Symmetry, vectors: Tensor, reference: Tensor) -> Tensor:
    """Relabel all the vectors alike, so that the first agrees with the reference."""
    theirs, own = _responsibilities(problem, symmetry.latent, torch.stack([reference, vectors[0]]))
    return symmetry.permute(vectors, symmetry.matching(theirs @ own.T))
