"""Tell a real normal component from a spike, with no absolute floor on any variance."""

from typing import Any

import torch
from torch import Tensor

from ...core import Degeneracy, Yardstick
from ...core.tensors import ratio
from .moments import Moments

THIN = 0.01
"""A component is thin if, in some direction, its variance is under this share of the average..."""
ROWS_PER_DIMENSION = 5
"""...and it rests on fewer rows than this many times (columns + 1)."""


def _falls_below(covariance: Tensor, bound: Tensor) -> Tensor:
    """Whether its variance in some direction is no more than the bound's, or is no number."""
    excess = covariance - bound
    is_definite = (
        excess[..., 0, 0] > 0 if excess.shape[-1] == 1 else torch.linalg.cholesky_ex(excess).info == 0
    )
    return ~(is_definite & excess.sum((-2, -1)).isfinite())


def is_singular(covariance: Tensor) -> Tensor:
    return _falls_below(covariance, torch.diag_embed(1e-12 * covariance.diagonal(0, -2, -1)))


def degeneracy(factor: Any, moments: Moments, yardstick: Yardstick) -> Degeneracy:
    covariance, weight = moments.covariance, moments.rows[..., None, None]
    if moments.coefficients is None:
        size = factor.value.nan_to_num().abs().amax((0, 1, 2))
    else:
        size = moments.coefficients.abs().sum(-2)
    is_lost_in_rounding = ~(covariance.diagonal(0, -2, -1).sqrt() > 1e-13 * size).all(-1)
    collapsed = is_lost_in_rounding | is_singular(covariance)

    average = ratio((covariance * weight).sum(1, True), weight.sum(1, True))
    count, is_used = moments.rows, moments.rows > 0
    if lookup := factor.closed_form("covariance"):  # which may be tied, or a constant
        owner = lookup.cells[..., 0, 0]
        count, is_used = yardstick.counts[:, owner], is_used & (owner < yardstick.counts.shape[1] - 1)
    columns = factor.value.shape[1] * moments.mean.shape[-1] if factor.contexts is None else 1
    thin = _falls_below(covariance, THIN * average)
    thin &= count / yardstick.unit_weight < ROWS_PER_DIMENSION * (columns + 1)
    if yardstick.ridge is not None and lookup:
        # A ridge holds up what would collapse. Such a component is legal, but loses to a sound one.
        ridge = yardstick.ridge[lookup.cells].diagonal(0, -2, -1)
        thin |= _falls_below(covariance, torch.diag_embed(1.001 * ridge))
        collapsed = torch.zeros_like(collapsed)
    return Degeneracy((thin & is_used).any(2), (collapsed & is_used).any(2))
