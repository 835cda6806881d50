"""Keep probabilities and rates off the boundary unless they belong there: from an exact 0, EM never comes back."""

import torch
from torch import Tensor

from ..space import Space

TINY = 1e-6
LIFTED = 1e-4


def into_support(space: Space, state: Tensor, safe: Tensor) -> Tensor:
    """An extrapolated state, stopped at a tenth of the way that a valid one has left to each boundary."""
    vector, safe, kinds = state[:, : space.size], safe[:, : space.size], space.is_a
    vector = vector.maximum(safe / 10).where(kinds["simplex"] | kinds["probability"] | kinds["rate"], vector)
    vector = vector.minimum(1 - (1 - safe) / 10).where(kinds["probability"], vector)
    return torch.cat([space.pin(vector), state[:, space.size :]], 1)


def trapped(space: Space, vector: Tensor, ahead: Tensor) -> Tensor:
    """The probabilities at a boundary that a step moves away from it, too slowly for any gain to show."""
    rises = (vector < TINY) & (vector > 0) & (ahead > 1.001 * vector)
    falls = (vector > 1 - TINY) & (1 - ahead > 1.001 * (1 - vector) + 1e-14)
    return (rises & space.is_a["simplex"]) | ((rises | falls) & space.is_a["probability"])


def lift(space: Space, vector: Tensor, cells: Tensor, margin: float = LIFTED) -> Tensor:
    return space.pin(vector.clamp(margin, 1 - margin).where(cells, vector))


def at_boundary(space: Space, vector: Tensor, margin: float) -> Tensor:
    is_near = (vector < margin) | ((vector > 1 - margin) & space.is_a["probability"])
    return is_near & (space.is_a["simplex"] | space.is_a["probability"]) & space.free
