"""What the updates of probabilities, rates and covariances share: each is a ratio of two sums."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..core import Expected, Site
from ..problem import Problem


class Conjugate:
    """A kind gives its `estimate`, and for variational Bayes its posterior, as a centre and a strength.

    Every tensor here is [batch, cell], over the update's own free cells.
    """

    argument: ClassVar[str]
    """The name of the argument that these parameters feed."""
    in_words: ClassVar[str]

    def __init__(self, problem: Problem, sites: list[Site]) -> None:
        self.problem, self.sites, self.has_priors = problem, sites, problem.has_priors
        self.cells = (problem.space.mask(sites) & problem.space.free).nonzero()[:, 0]
        is_run = len(self.cells) and self.cells[-1] - self.cells[0] + 1 == len(self.cells)
        self.span = slice(int(self.cells[0]), int(self.cells[-1]) + 1) if is_run else self.cells
        """The same cells, as an index that needs no copy where they lie side by side."""

    def __call__(self, parameters: Tensor, expected: Expected) -> Tensor:
        first, second = expected.sums(self.argument, parameters)[..., self.span].unbind(1)
        estimate = self.estimate(first, second)
        estimate = estimate.where(self.has_data(estimate, second, expected), parameters[:, self.span])
        if self.has_priors:
            estimate = estimate.masked_fill(self.has_no_mode(first, second), torch.nan)
        return parameters.index_copy(1, self.cells, estimate)

    def estimate(self, first: Tensor, second: Tensor) -> Tensor:
        """The maximum, from the two sums of `Expected.sums`."""
        raise NotImplementedError

    def in_numpy(self) -> Any:
        """A copy whose `estimate` and `has_no_mode` take NumPy's arrays, for the flat step."""
        found = copy.copy(self)
        vars(found).update({name: x.numpy() for name, x in vars(self).items() if isinstance(x, Tensor)})
        return found

    def has_data(self, estimate: Tensor, second: Tensor, expected: Expected) -> Tensor:
        """A cell that no row speaks of keeps its value."""
        return estimate.isfinite()

    def has_no_mode(self, first: Tensor, second: Tensor) -> Tensor:
        """A prior can make a count negative, and the density is then unbounded."""
        return (first < 0) | (second < 0)

    def posterior(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and the strength, from the same sums."""
        raise NotImplementedError

    def log_gaps(self, centre: Tensor, strength: Tensor) -> list[Tensor]:
        """E log θ - log centre; and where an argument may be 1 - θ, the same of that."""
        raise NotImplementedError

    def entropy(self, centre: Tensor, strength: Tensor) -> Tensor:
        """[batch], in the coordinates of the program's own sites, as the priors are."""
        raise NotImplementedError

    def draw(self, centre: Tensor, strength: Tensor) -> Tensor:
        """From torch's global generator."""
        raise NotImplementedError

    def mean(self, centre: Tensor, strength: Tensor) -> Tensor:
        """Where the site has its posterior mean; the centre if it has none."""
        return centre

    def is_proper(self, strength: Tensor) -> Tensor:
        """Extrapolation can take a shape out of its range, where the formulas give finite nonsense."""
        return (strength > 0).all(1)

    def signs(self) -> Tensor:
        """1 for a cell whose site is the quantity itself, and -1 where the site is its inverse."""
        inverted = self.problem.space.mask([site for site in self.sites if site.link.name != "identity"])
        return 1 - 2 * inverted[self.cells].double()


def gamma_log_gap(shape: Tensor) -> Tensor:
    """E log x - log E x, for a gamma variable of this shape."""
    return shape.digamma() - shape.log()
