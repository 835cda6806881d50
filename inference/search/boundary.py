"""Keep parameters off the boundary unless they belong there: from an exact 0, EM never comes back."""

import numpy as np
import torch
from torch import Tensor

from ..core import ALL_BUT_IMPOSSIBLE, Coordinates, Space
from ..problem import Problem

TINY = 1e-6
"""A probability this close to a boundary may be trapped there..."""
LIFTED = 1e-4
"""...and is then tried this far from it."""
ZERO = 1e-14
"""What an estimated probability of 0 is reported as."""
FAR = 3
"""A coordinate this far from its typical value may have run off."""
LARGEST_LOGIT = 50
"""A real number past this is taken to be in the data's units."""
SHARES_OF_THE_WAY = (0.25, 0.5, 0.7, 0.85, 1.0)
COSTLY = 1.0
MOST_PULLED = 100
RETREATS = (1e-1, 1e-2, 1e-4, 0.0)


def into_support(space: Space, state: np.ndarray, safe: np.ndarray) -> np.ndarray:
    """An extrapolated state, stopped at a tenth of the way that a valid one has left to each boundary."""
    state, kinds = state.copy(), space.is_a
    vector, safe = state[:, : space.size], safe[:, : space.size]
    np.maximum(vector, safe / 10, out=vector, where=space.is_probability.numpy() | kinds["rate"].numpy())
    np.minimum(vector, 1 - (1 - safe) / 10, out=vector, where=kinds["probability"].numpy())
    space.pin_in_place(vector)
    return state


def trapped(space: Space, vector: np.ndarray, following: np.ndarray) -> np.ndarray:
    """The probabilities at a boundary that a step moves away from it, too slowly for any gain to show."""
    rises = (vector < TINY) & (vector > 0) & (following > 1.001 * vector)
    falls = (vector > 1 - TINY) & (1 - following > 1.001 * (1 - vector) + 1e-14)
    return (rises & space.is_a["simplex"].numpy()) | ((rises | falls) & space.is_a["probability"].numpy())


def lift(space: Space, vector: Tensor, cells: Tensor, margin: float = LIFTED) -> Tensor:
    """The vector with these probabilities at least `margin` from 0 and 1."""
    return space.pin(vector.clamp(margin, 1 - margin).where(cells, vector))


def at_boundary(space: Space, vector: Tensor, margin: float) -> Tensor:
    """The free probabilities within `margin` of a boundary."""
    is_near = (vector < margin) | ((vector > 1 - margin) & space.is_a["probability"])
    return is_near & space.is_probability & space.free


def with_even_zeros(problem: Problem, vector: Tensor, keeps_exact: bool) -> Tensor:
    """EM only nears a probability of 0, and what it leaves depends on the seed. With all such at one tiny
    value, a new row that the estimates rule out goes where it needs the fewest of them.
    """
    space = problem.space
    cells = at_boundary(space, vector, min(1e-7, 1e-4 * problem.unit_weight / problem.n_observations))
    cells &= (vector != vector.round()) | (not keeps_exact)
    return space.pin(vector.round().clamp(ZERO, 1 - ZERO).where(cells, vector)) if cells.any() else vector


def beyond_the_sample(problem: Problem, vectors: Tensor) -> Tensor:
    """Starts for all the rows, from a sample's optima. Those put whatever it lacks on a boundary."""
    space = problem.space
    vectors = lift(space, vectors, at_boundary(space, vectors, LIFTED))
    for site in space.having("rate"):
        rates = vectors[:, site.cells]
        top = rates.amax(1, keepdim=True)
        rates.clamp_(min=LIFTED * rates.where(rates > TINY * top, top).amin(1, keepdim=True))
    vectors = space.pin(vectors)
    if not problem.structure.gradient:
        return vectors
    # A coefficient may have run so far that some rows are impossible, and these give no gradient.
    coordinates = Coordinates(space, vectors[0], problem.structure.gradient)
    u, home = coordinates.locate(vectors), coordinates.locate(problem.structure.typical[None])
    is_lost = ~(problem.objectives(vectors) > ALL_BUT_IMPOSSIBLE)
    for share in RETREATS:
        if not is_lost.any():
            break
        nearer = coordinates.vector(home + share * (u - home), vectors)
        is_saved = is_lost & (problem.objectives(nearer) > ALL_BUT_IMPOSSIBLE)
        vectors, is_lost = nearer.where(is_saved[:, None], vectors), is_lost & ~is_saved
    return vectors


def pull_back(problem: Problem, vector: Tensor) -> Tensor:
    """A shape or logit that has run off to infinity feels no gradient. Try each part of the way home."""
    space, structure = problem.space, problem.structure
    coordinates = Coordinates(space, vector, structure.gradient)
    u, home = coordinates.locate(torch.stack([vector, structure.typical]))
    far = ((u - home).abs() > FAR) & (u.abs() < LARGEST_LOGIT).where(coordinates.has_units, True)
    if not far.any():
        return vector
    ways_home = torch.diag(home - u)[far][:MOST_PULLED]
    # Where the first part of the way already costs much, the gradient has not died.
    first = problem.held.objectives(
        coordinates.vector(torch.cat([u[None], u + SHARES_OF_THE_WAY[0] * ways_home]))
    )
    ways_home = ways_home[~(first[1:] < first[0] - COSTLY * problem.unit_weight)]
    if not len(ways_home):
        return vector
    moves = (torch.tensor(SHARES_OF_THE_WAY, dtype=u.dtype)[:, None, None] * ways_home).flatten(0, 1)
    trials = coordinates.vector(torch.cat([u[None], u + moves]))
    objective = problem.held.objectives(trials)
    best = int(objective.nan_to_num(-torch.inf).argmax())
    here, there = problem.objectives(trials[[0, best]]) if problem.is_streamed else objective[[0, best]]
    return trials[best] if there > here + 1e-5 else vector
