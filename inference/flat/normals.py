"""The flat step's Gaussian factors, in the features' standardised units.

Here the axes are [cell, cell, state, position, start], so that NumPy's inner loops are the long ones.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy

from ..core import Factor, Uncertainty
from ..core.tensors import LOG_2PI
from ..families.gaussian.factor import Gaussian
from ..families.gaussian.features import FARTHEST, GaussianFeatures


def is_plain(factor: Factor) -> bool:
    """Whether it is Gaussian, each mean is some parameters plus a constant, and no covariance is constant."""
    if type(factor) is not Gaussian or factor.has_missing or factor.requests:
        return False
    return factor.closed_form("mean").is_identity and bool(factor.closed_form("covariance").multiplier.all())


class PseudoRows(NamedTuple):
    """The normal priors by cell. Each is a row observed at `value`, with a multiple of a covariance."""

    value: np.ndarray
    multiplier: np.ndarray  # infinite where a cell has no prior
    covariance: np.ndarray  # the cell of its variance

    @classmethod
    def of(cls, priors: list[Factor], size: int) -> "PseudoRows":
        found = cls(np.zeros(size + 1), np.full(size + 1, np.inf), np.full(size + 1, -1))
        for mean, covariance in ((x.closed_form("mean"), x.closed_form("covariance")) for x in priors):
            cells = mean.cells.numpy()
            found.value[cells], found.multiplier[cells] = -mean.offset[:, :, 0], covariance.multiplier[..., 0]
            found.covariance[cells] = covariance.cells.diagonal(0, -2, -1)
        return found

    def are_conjugate(self, factor: Factor) -> bool:
        """Whether the priors of this factor's means go with its own covariances."""
        cells = factor.closed_form("mean").cells.numpy()
        variances = factor.closed_form("covariance").cells.diagonal(0, -2, -1).numpy()
        multipliers = self.multiplier[cells]
        is_whole = (multipliers == multipliers[..., :1]).all()
        return bool(is_whole and ((self.covariance[cells] == variances) | np.isinf(multipliers)).all())


def _sweep(matrices: np.ndarray) -> np.ndarray:
    """Turn [[0, μᵀ], [μ, Σ]], in place, into [[-μᵀΣ⁻¹μ, μᵀΣ⁻¹], [Σ⁻¹μ, -Σ⁻¹]]. Returns log det Σ."""
    inverses = np.empty_like(matrices[0, 1:])
    for j, inverse in enumerate(inverses, 1):
        row = matrices[j] * np.reciprocal(matrices[j, j], out=inverse)
        matrices -= matrices[j, :, None] * row
        row[j] = -inverse
        matrices[j] = matrices[:, j] = row
    return -np.add.reduce(np.log(inverses))


def _cells_first(x: Tensor) -> np.ndarray:
    return np.moveaxis(x.numpy(), (0, 1), (-2, -1))


class Normals:
    """A Gaussian factor whose every mean is parameters of its own."""

    def __init__(self, features: GaussianFeatures, columns: slice, size: int) -> None:
        mean, covariance, d = features.factor.mean, features.factor.covariance, features.d
        states, positions, _ = mean.cells.shape
        centre, scale = (x.numpy().reshape(-1, d).T[:, None] for x in (features.centre, features.scale))
        self.multiplier = covariance.multiplier.numpy()[..., 0, 0, None]
        # [[0, μᵀ], [μ, Σ]] is (θ[cells] - origin) / unit.
        self.cells = cells = np.zeros((1 + d, 1 + d, states, positions), int)
        origin, unit = np.zeros(cells.shape), np.full(cells.shape, np.inf)
        cells[0, 1:] = cells[1:, 0] = _cells_first(mean.cells)
        origin[0, 1:] = origin[1:, 0] = centre - _cells_first(mean.offset[:, :, 0])
        unit[0, 1:] = unit[1:, 0] = scale
        cells[1:, 1:] = _cells_first(covariance.cells)
        unit[1:, 1:] = scale[:, None] * scale / self.multiplier[..., 0]
        self.origin, self.unit = origin[..., None], unit[..., None]
        self.log_norm = d * LOG_2PI + 2 * np.log(scale).sum(0).T
        # [feature, state]: the cell of the swept form that gives each natural parameter.
        upper, numbers = features.cells.numpy()[1:], np.arange(cells.size).reshape(-1, states, positions)
        self.columns, self.upper = columns, numbers[upper].transpose(2, 0, 1).reshape(-1, states)
        self.halves = -np.tile(features.halves.numpy()[1:], positions)[:, None, None]
        # Where each sum of u uᵀ is among a start's totals; the first is the state's count.
        triangle = features.triangle.numpy()[..., None, None]
        own = columns.start - 1 + triangle + len(upper) * np.arange(positions)
        self.totals = np.where(triangle > 0, own, 0) * states + np.arange(states)[:, None]
        places = np.stack([cells[1:, 1:], cells[1:, 1:] + size + 1]).ravel()
        self.places, uses = np.unique(places, return_counts=True)
        # [use, place]: the credits to each place. Where one has fewer, a credit of 0 stands for the rest.
        self.credited = np.full((uses.max(), len(uses)), len(places))
        self.credited.T[np.arange(uses.max()) < uses[:, None]] = places.argsort(kind="stable")
        self.prior_totals: np.ndarray | None = None

    def add_priors(self, rows: PseudoRows, shares: np.ndarray) -> None:
        """A conjugate prior is more sums of u uᵀ, and a count. `shares` are the covariances' own."""
        means, covariances, d = self.cells[0, 1:], self.cells[1:, 1:], len(self.cells) - 1
        multiplier = rows.multiplier[means[0], None]
        u = (rows.value[self.cells[0], None] - self.origin[0]) / self.unit[0]
        u[0], has_prior = 1, np.isfinite(multiplier)
        self.prior_totals = u[:, None] * u * self.multiplier / multiplier
        self.prior_totals[1:, 1:] += shares[0, covariances, None] / self.unit[1:, 1:]
        self.prior_count = shares[1, covariances[0, 0], None] + has_prior
        log_units = np.log(self.unit[1:, 1:].diagonal()).sum(-1)
        log_norms = np.where(has_prior, d * (LOG_2PI + np.log(multiplier)), 0)
        self.prior_norm = (self.prior_count * log_units + log_norms).sum()

    def add_natural(
        self, parameters: np.ndarray, uncertainty: Uncertainty | None, natural: np.ndarray
    ) -> tuple[np.ndarray | float, np.ndarray]:
        """Returns the log prior; and where a density lies too far from the centre, in its own deviations."""
        form = (parameters.take(self.cells, 0) - self.origin) / self.unit
        log_det = _sweep(form)
        is_far, log_prior = (form.trace() < -FARTHEST) & (log_det == log_det), 0.0
        if uncertainty is not None:
            roots = uncertainty.roots.numpy().T.take(self.cells[0, 1:], 1) / self.unit[0, 1:]
            form[0, 0] += np.einsum("ki...,ij...,kj...->...", roots, form[1:, 1:], roots)
            log_det += uncertainty.log_gap.numpy()[:, 0].T.take(self.cells[1, 1], 0)
        if self.prior_totals is not None:
            terms = (form * self.prior_totals).sum((0, 1)) - self.prior_count * log_det
            log_prior = (terms.sum((0, 1)) - self.prior_norm) / 2
        np.multiply(form.reshape(-1, form.shape[-1]).take(self.upper, 0), self.halves, natural[self.columns])
        natural[0] += np.add.reduce(form[0, 0] - log_det - self.log_norm, 1) / 2
        return log_prior, is_far

    def update(
        self, totals: np.ndarray, parameters: np.ndarray, sums: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Move the means, and credit the scatter about them. Returns their weights, and what was lost."""
        raw, means = totals.take(self.totals, 0), self.cells[0, 1:]
        count = raw[0, 0]
        if self.prior_totals is not None:
            raw, count = raw + self.prior_totals, count + self.prior_count
        weight, whole = raw[0, 0], raw[1:, 1:]
        mean = raw[0, 1:] / np.maximum(weight, 1e-300)
        scatter = whole - raw[1:, :1] * mean
        moved = self.origin[0, 1:] + self.unit[0, 1:] * mean
        parameters[means] = np.where(weight > 0, moved, parameters.take(means, 0))
        credits = np.zeros((2 * self.cells[1:, 1:].size + 1, sums.shape[1]))
        first, second = credits[:-1].reshape(2, *scatter.shape)
        first[:], second[:] = scatter * self.unit[1:, 1:], count
        sums[self.places] += np.add.reduce(credits.take(self.credited, 0))
        return weight, (scatter.diagonal() * FARTHEST < whole.diagonal()) & (weight > 1e-6)[..., None]

    def set_roots(self, parameters: np.ndarray, weight: np.ndarray, roots: np.ndarray) -> None:
        """As `Uncertainty.roots`: a mean's covariance is that of a row, over the weight of its rows."""
        spread = parameters.take(self.cells[1:, 1:], 0) * (self.multiplier / weight)
        factor = torch.linalg.cholesky_ex(from_numpy(spread.T)).L.numpy()
        roots[:, self.cells[0, 1:].T, : len(spread)] = factor
