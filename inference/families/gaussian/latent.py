"""A normal site whose residual is affine in continuous latents z: value - mean = residual - loadings · z.

To the M-step, the latents are covariates that are known only up to their posterior mean and covariance.
"""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import Entry, Point
from ...core.tensors import FLOAT, LOG_2PI, has_nan, one_hot, outer, whitener
from .factor import Gaussian
from .missing import Marginal
from .moments import Moments


def _contract(equation: str, x: Tensor, y: Tensor) -> Tensor:
    """`einsum`, which is slow where it multiplies many tiny matrices; so those are broadcast instead."""
    inputs, output = equation.split("->")
    first, second = inputs.split(",")
    summed = [axis for axis in first if axis in second and axis not in output]
    if min(x.shape[first.index(summed[0])], y.shape[second.index(summed[0])]) > 4:
        return torch.einsum(equation, x, y)
    order = output + "".join(summed)

    def arranged(x: Tensor, axes: str) -> Tensor:
        x = x.permute(*(axes.index(axis) for axis in order if axis in axes))
        return x[tuple(slice(None) if axis in axes else None for axis in order)]

    products = [
        a * b for a, b in zip(*(t.unbind(-1) for t in (arranged(x, first), arranged(y, second))), strict=True)
    ]
    return sum(products[1:], products[0])


class Whitened(NamedTuple):
    """-2 log p = |residual - loadings · z[slots]|² + log_norm. After [batch, state], the rows come last."""

    residual: Tensor  # [cell, row]
    loadings: Tensor  # [cell, slot, row or 1]
    log_norm: Tensor  # [row or 1]

    @classmethod
    def of(cls, residual: Tensor, loadings: Tensor, covariance: Tensor, seen: Tensor | None) -> "Whitened":
        """From [batch, state, position, row, d] and so on. `seen` is [position, row, d]."""
        d = residual.shape[-1]
        if seen is None:
            whiten, log_det = whitener(covariance)
            log_norm = (log_det + d * LOG_2PI).expand(-1, -1, residual.shape[2], -1)
        else:
            whiten, log_det = Marginal.of(covariance, seen)
            residual, log_norm = residual.where(seen, 0), log_det + seen.sum(-1, dtype=FLOAT) * LOG_2PI
        residual = _contract("bsprde,bspre->bspdr", whiten, residual)
        loadings = _contract("bsprde,bsprec->bspdcr", whiten, loadings).expand(
            -1, -1, residual.shape[2], -1, -1, -1
        )
        return cls(residual.flatten(2, 3), loadings.flatten(2, 3), log_norm.sum(2))

    @property
    def precision(self) -> Tensor:
        """[batch, state, slot, slot, row or 1]."""
        return _contract("bsecr,bsefr->bscfr", self.loadings, self.loadings)

    @property
    def information(self) -> Tensor:
        """[batch, state, slot, row]."""
        return _contract("bsecr,bser->bscr", self.loadings, self.residual)

    def log_density(self, mean: Tensor, covariance: Tensor | None = None) -> Tensor:
        """[batch, state, row] at the slots' means; with their covariance, its expectation."""
        cost = (self.residual - _contract("bsecr,bscr->bser", self.loadings, mean)).square().sum(
            2
        ) + self.log_norm
        return -(cost if covariance is None else cost + (self.precision * covariance).sum((2, 3))) / 2


@dataclass
class LatentRegression:
    """Such a site with closed forms. The last columns of its factor's design each multiply a latent."""

    factor: Gaussian
    slots: Tensor  # the slot of each of those columns

    def _affine(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """(1, design) · coefficients, where the latents are 0; and its loadings."""
        factor, (known, columns) = self.factor, self._designs
        fixed, latent = coefficients.tensor_split([-len(self.slots)], -2)
        offset = factor.spread(fixed[..., 0, :])
        if known.shape[-1]:
            offset = offset + factor.multiply(known, fixed[..., 1:, :])
        return offset, _contract("bsprwd,prwc->bsprdc", factor.spread(latent), columns)

    @cached_property
    def _designs(self) -> tuple[Tensor, Tensor]:
        """The known columns; and the others as [position, row or 1, column, slot]."""
        assert self.factor.design is not None
        known, multipliers = self.factor.design.tensor_split([-len(self.slots)], -1)
        multipliers = multipliers[:1, :1] if (multipliers == multipliers[:1, :1]).all() else multipliers
        return known.contiguous(), multipliers[..., None] * one_hot(
            self.slots[:, None], int(self.slots.max()) + 1
        )

    def whitened(self, point: Point) -> Whitened:
        factor = self.factor
        covariance, (offset, loadings) = factor.covariance(point), self._affine(factor.mean(point))
        seen = ~factor.value[0].isnan() if has_nan(factor.value) else None
        found = Whitened.of(factor.value - offset, loadings, factor.spread(covariance), seen)
        if point.uncertainty is None:
            return found
        # Each direction in which the parameters are uncertain adds one more squared residual.
        moves, log_gap = factor.moves(point.uncertainty, covariance)
        counted = torch.ones_like(factor.value[0, ..., :1]) if seen is None else seen[..., :1]
        offset, loadings = self._affine(moves)
        residual = (-offset * counted).movedim(3, -1).flatten(2, 3)
        loadings = (loadings * counted[..., None]).movedim(3, -1).flatten(2, 3)
        loadings = torch.cat([found.loadings.expand(-1, -1, -1, -1, loadings.shape[-1]), loadings], 2)
        log_norm = found.log_norm + (factor.spread(log_gap) * counted[..., 0]).sum(2)
        return Whitened(torch.cat([found.residual, residual], 2), loadings, log_norm)

    def entry(self, point: Point, weights: Tensor, mean: Tensor, covariance: Tensor) -> Entry:
        """The moments at the latents' means, plus the scatter that their covariance adds."""
        factor, (known, columns), slots = self.factor, self._designs, self.slots
        multipliers = columns.sum(-1)
        design = multipliers * mean[:, :, None, slots].mT
        if known.shape[-1]:
            shape = (*design.shape[:2], *known.shape[:2], -1)
            design = torch.cat([known.expand(shape), design.expand(shape)], -1)
        moments = dataclasses.replace(factor, design=design).statistics(point, weights)

        by_cell = weights[:, :, None] * (~factor.value[0, ..., 0].isnan() if has_nan(factor.value) else 1)
        covariance = covariance[:, :, slots[:, None], slots].expand(*weights.shape[:2], -1, -1, -1)
        if factor.contexts is None and multipliers.shape[1] == 1:
            spread = (
                torch.einsum("bspr,bswvr->bspwv", by_cell, covariance) * outer(multipliers, multipliers)[:, 0]
            )
        else:
            cells = (
                outer(by_cell[..., None] * multipliers, multipliers) * covariance.movedim(-1, 2)[:, :, None]
            )
            spread = factor.collect(
                cells.expand(-1, -1, factor.value.shape[1], -1, -1, -1), factor.n_contexts
            )
        return Entry(factor, self.with_spread(moments, spread), weights.sum(2), None)

    def with_spread(self, moments: Moments, spread: Tensor) -> Moments:
        """Add the covariance of the latent columns to their scatter, and through them to the residual's."""
        assert moments.coefficients is not None
        count, d = len(self.slots), moments.coefficients.shape[-1]
        slopes = moments.coefficients[..., -count:, :]
        moved = torch.cat([torch.eye(count, dtype=FLOAT).expand(*slopes.shape[:3], -1, -1), -slopes], -1)
        moments.scatter[..., -count - d :, -count - d :] += moved.mT @ spread @ moved
        return moments
