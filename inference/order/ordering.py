"""The order in which exchangeable components are reported."""

import torch
from torch import Tensor

from ..problem import Problem
from .components import Components, describe_components
from .rotation import Rotations
from .symmetry import Symmetry, align, favoured_order, find_symmetries, prefers_an_order, relabel


class Ordering:
    """Relabels a problem's parameter vectors. The swaps are found and tested on `sample`."""

    def __init__(self, problem: Problem, sample: Problem, labels: dict[str, Tensor]) -> None:
        self.problem, self.sample, self.labels = problem, sample, labels
        self._symmetries: list[Symmetry] | None = None
        self._told_apart: dict[str, bool] = {}
        self.rotations = problem.planned(Rotations)

    def symmetries(self, vector: Tensor) -> list[Symmetry]:
        """They belong to the model, so they are looked for once, near the first vector given."""
        if self._symmetries is None:
            may_move = self.sample.structure.active or self.sample.variational
            self._symmetries = find_symmetries(self.sample, vector, self.labels) if may_move else []
        return self._symmetries

    def _is_told_apart(self, symmetry: Symmetry, vector: Tensor) -> bool:
        """By the prior. That too is asked once."""
        if symmetry.latent not in self._told_apart:
            self._told_apart[symmetry.latent] = prefers_an_order(self.sample, symmetry, vector)
        return self._told_apart[symmetry.latent]

    def shared_by_the_prior(self, vector: Tensor) -> list[Symmetry]:
        return [each for each in self.symmetries(vector) if not self._is_told_apart(each, vector)]

    def as_the_prior_prefers(self, vector: Tensor) -> Tensor:
        """The same components, in the order that has the highest prior density."""
        for symmetry in self.symmetries(vector):
            if self._is_told_apart(symmetry, vector):
                order = favoured_order(self.sample, symmetry, vector, symmetry.identity)
                vector = symmetry.permute(vector, order)
        return vector

    def sorted(self, vectors: Tensor, components: dict[str, Components] | None = None) -> Tensor:
        """Relabel all the vectors alike, so that the first has its components in the documented order.

        The `components` of the first vector save a pass, and are relabelled in place.
        """
        vectors = self.rotations.conventional(vectors, vectors[0])
        for symmetry in self.symmetries(vectors[0]):
            components = components or describe_components(self.problem, vectors[0])
            order = symmetry.sorting(components[symmetry.latent].means)
            if self._is_told_apart(symmetry, vectors[0]):
                if self.sample.has_priors:  # another order would be another posterior density
                    continue
                order = favoured_order(self.sample, symmetry, vectors[0], order)
            vectors = symmetry.permute(vectors, order)
            self.problem.relabel(symmetry.latent, torch.tensor(order))
            components[symmetry.latent] = Components(*(x[order] for x in components[symmetry.latent]))
        return vectors

    def aligned(self, draws: Tensor, anchor: Tensor) -> Tensor:
        """Relabel each draw on its own, so that a label means in all of them what it does in `anchor`."""
        for symmetry in self.shared_by_the_prior(anchor):
            draws = align(self.sample, symmetry, draws, anchor)
        return self.rotations.aligned(draws, anchor)

    def matched(self, vectors: Tensor, reference: Tensor) -> Tensor:
        """Relabel all the vectors alike, so that the first agrees with `reference`."""
        for symmetry in self.shared_by_the_prior(vectors[0]):
            vectors = relabel(self.sample, symmetry, vectors, reference)
        return self.rotations.aligned_alike(vectors, reference)

    def sorted_like(self, leader: Tensor, vectors: Tensor) -> Tensor:
        """Relabel the vectors in the way that would sort `leader`."""
        return self.sorted(torch.cat([leader[None], vectors]))[1:]
