"""Rotations and signs of continuous latents that a model leaves free, and the convention that fixes them.

The axes are turned until Lᵀ Ψ⁻¹ L is diagonal and falling, for loadings L and noise variances Ψ (or 1, where
there are none). Each then takes the sign that makes the sum of its column of Ψ^(-1/2) L positive.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..algorithms.pooled import pooled
from ..core import Point, Site
from ..core.tensors import FLOAT, generator, normal
from ..problem import Problem
from ..reading.conditional.runs import Variable
from ..updates.units import Units, jitter

MOST_GUESSES = 64

Turned = list[tuple[Site, tuple[int, ...]]]
"""The sites that turn with a latent, each with the axes that do. With none, a site only changes its sign."""


def _by_state(problem: Problem, point: Point) -> tuple[Tensor, Tensor, Tensor]:
    """[batch, state, cell]: the responsibilities, and the continuous latents' means and variances."""
    point, part = problem.computed_at(point), problem.parts[0]
    assert part.integral is not None
    found = part.integral.given_states(point)
    logs = [*(factor.log_density(point) for factor in part.factors[:-1]), found.log_marginal]
    shares = part.latents.infer(logs, part.labels, None, "mean").weights[0]
    return shares[..., part.integral.cell_units], *found.moments()


def continuous_moments(problem: Problem, point: Point) -> tuple[Tensor, Tensor]:
    """[batch, cell]: the posterior means and variances, over all the states."""
    shares, means, variances = _by_state(problem, point)
    mean = (shares * means).sum(1, keepdim=True)
    return mean[:, 0], (shares * (variances + (means - mean).square())).sum(1)


@dataclass
class Rotation:
    """One latent's freedom. Turns are [batch, state, old axis, new axis]."""

    variable: Variable
    turned: Turned
    side: int
    turns_freely: bool = False  # or only its signs are free
    states: int = 1  # how many turn apart

    @property
    def dimension(self) -> int:
        return self.turns_freely * self.states * self.side * (self.side - 1) // 2

    def apply(self, vectors: Tensor, turns: Tensor) -> Tensor:
        vectors = vectors.clone()
        for site, axes in self.turned:
            x = site.view(vectors)
            x = x if self.states > 1 else x[:, None]
            for axis in axes:
                moved = x.movedim(axis, -1)
                x = (
                    (moved.reshape(*moved.shape[:2], -1, self.side) @ turns)
                    .view(moved.shape)
                    .movedim(-1, axis)
                )
            x = x if axes else x * turns.view(*turns.shape[:2], *[1] * (x.dim() - 2))
            site.view(vectors).copy_(x.reshape(len(vectors), *site.shape))
        return vectors

    def posterior(self, problem: Problem, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The latent's means [batch, state, row, axis] and those rows' weights."""
        found = [_by_state(problem, point)[:2] for point in problem.in_batches(vectors)]
        shares, means = (torch.cat(x) for x in zip(*found, strict=True))
        part = problem.parts[0]
        assert part.integral is not None
        weights = shares * part.unit_weights[part.integral.cell_units]
        means, weights = (
            x[..., self.variable.cells].unflatten(-1, (-1, self.side))
            for x in (means.expand_as(shares), weights)
        )
        if self.states == 1:
            means, weights = means.flatten(1, 2)[:, None], weights.flatten(1, 2)[:, None]
        return means.nan_to_num(), weights

    def conventional(self, problem: Problem, vectors: Tensor) -> Tensor:
        """The turns that take each vector to the convention."""
        turns = torch.eye(self.side, dtype=FLOAT).expand(len(vectors), self.states, -1, -1)
        units = problem.planned(Units)
        scaled = self._loadings(vectors / units.at(vectors).where(units.is_by_noise, 1))
        if self.turns_freely:
            turns = torch.linalg.eigh((scaled.mT @ scaled).nan_to_num())[1].flip(-1)
        return turns * (1 - 2 * ((scaled @ turns).sum(2, keepdim=True) < 0))

    def _loadings(self, vectors: Tensor) -> Tensor:
        """[batch, state, row, axis]."""
        site, axes = next(((site, axes) for site, axes in self.turned if len(axes) < 2), self.turned[0])
        x = site.view(vectors).movedim(axes[0], -1) if axes else site.view(vectors)
        return x.reshape(len(x), self.states, -1, self.side)

    def matching(self, problem: Problem, vectors: Tensor, reference: Tensor) -> Tensor:
        """The turns under which each vector's posterior means lie closest to those of the reference."""
        (means, _), (target, weights) = (
            self.posterior(problem, vectors),
            self.posterior(problem, reference[None]),
        )
        overlap = means.mT @ (target * weights)
        if not self.turns_freely:
            return torch.diag_embed(1 - 2 * (overlap.diagonal(0, -2, -1) < 0).to(FLOAT))
        left, _, right = torch.linalg.svd(overlap)
        return left @ right


def _guesses(problem: Problem, side: int) -> list[Turned]:
    """The loadings first, and the fewest sites first."""
    structure, choices = problem.structure, list[list[Turned]]()
    for name in sorted(structure.active, key=lambda name: name not in structure.loadings):
        site = problem.space.sites[name]
        axes = [axis - len(site.shape) for axis, length in enumerate(site.shape) if length == side]
        if site.domain == "real" and side == 1:
            choices.append([[], [(site, ())]])
        elif site.domain in ("real", "definite") and axes and side > 1:
            options = [(axis,) for axis in reversed(axes) if site.domain == "real"] + [tuple(axes[-2:])] * (
                len(axes) > 1
            )
            choices.append([[], *([(site, option)] for option in options)])
    guesses = [
        sum(each, []) for each in itertools.islice(itertools.product(*choices[::-1]), 16 * MOST_GUESSES)
    ]
    guesses = [each[::-1] for each in guesses if any(site.name in structure.loadings for site, _ in each)]
    return sorted(guesses, key=len)[:MOST_GUESSES]


class Rotations:
    """Guessed, and kept only if they leave the likelihood as it was at a generic point."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem.held

    @cached_property
    def found(self) -> list[Rotation]:
        problem = self.problem
        if not problem.structure.loadings:
            return []
        generic = jitter(problem, problem.planned(pooled))[None]
        before, states = problem.expect(Point(generic)).log_likelihood, problem.parts[0].states
        slack = 1e-9 * before.abs() + 100 * problem.error

        def holds(rotation: Rotation, turn: Tensor) -> bool:
            turns = torch.eye(rotation.side, dtype=FLOAT).repeat(1, rotation.states, 1, 1)
            turns[0, 0] = turn
            moved = rotation.apply(generic, turns)
            is_allowed = torch.allclose(problem.space.pin(moved), moved, rtol=1e-12, atol=1e-15)
            return is_allowed and bool((problem.expect(Point(moved)).log_likelihood - before).abs() < slack)

        found: list[Rotation] = []
        for variable in problem.structure.variables.values():
            side = variable.shape[-1] if len(variable.shape) > 1 else 1
            turns = {True: torch.linalg.qr(normal(generator(0), side, side)).Q} if side > 1 else {}
            turns[False] = torch.diag(1 - 2 * torch.eye(side, dtype=FLOAT)[0])
            guesses = [x for x in _guesses(problem, side) if all(x != other.turned for other in found)]
            trials = (
                (Rotation(variable, turned, side, is_free, count), turn)
                for (is_free, turn), count, turned in itertools.product(
                    turns.items(), sorted({states, 1})[::-1], guesses
                )
                if count == 1
                or all(site.shape[:1] == (count,) and -len(site.shape) not in axes for site, axes in turned)
            )
            found += itertools.islice((rotation for rotation, turn in trials if holds(rotation, turn)), 1)
        return found

    @property
    def dimension(self) -> int:
        """How many of the parameters' degrees of freedom only turn the latents."""
        return sum(rotation.dimension for rotation in self.found)

    def conventional(self, vectors: Tensor, leader: Tensor | None = None) -> Tensor:
        """Each vector by the convention; or all turned alike, as the `leader` would be."""
        for rotation in self.found:
            turns = rotation.conventional(self.problem, vectors if leader is None else leader[None])
            leader = None if leader is None else rotation.apply(leader[None], turns)[0]
            vectors = rotation.apply(vectors, turns.expand(len(vectors), -1, -1, -1))
        return vectors

    def aligned(self, draws: Tensor, reference: Tensor) -> Tensor:
        """Each draw turned to agree with the reference."""
        for rotation in self.found:
            draws = rotation.apply(draws, rotation.matching(self.problem, draws, reference))
        return draws

    def aligned_alike(self, vectors: Tensor, reference: Tensor) -> Tensor:
        """All the vectors under the turn that makes the first agree with the reference."""
        for rotation in self.found:
            turns = rotation.matching(self.problem, vectors[:1], reference)
            vectors = rotation.apply(vectors, turns.expand(len(vectors), -1, -1, -1))
        return vectors
