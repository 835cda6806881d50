"""Gaussian components as shapes: their matrices, projections, ellipses and ellipsoids."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ..results.fitted import Fitted
from .scene import visible_components

MASS = 0.95


class Gaussians(NamedTuple):
    means: np.ndarray
    covariances: np.ndarray
    """[component, column, column], whatever the covariance type."""

    @classmethod
    def of(cls, fit: Fitted, basis: np.ndarray | None = None) -> "Gaussians":
        """The components of x @ basis; by default, of x."""
        means, given = fit.params["means"], fit.params["covariances"]
        basis = np.eye(means.shape[1]) if basis is None else basis
        if fit.model.is_full:
            covariances = basis.T @ given @ basis
        else:
            variances = given[..., None] if fit.model.is_spherical else given
            covariances = basis.T @ (variances[..., None] * basis)
        return cls(means @ basis, np.broadcast_to(covariances, (len(means), *covariances.shape[-2:])))


def outlines(fit: Fitted, basis: np.ndarray, sphere: np.ndarray | None = None) -> dict[int, np.ndarray]:
    """For each component, the unit circle or `sphere` stretched to hold 95% of its mass in the basis."""
    if sphere is None:
        turn = np.linspace(0, 2 * np.pi, 121)
        sphere = np.c_[np.cos(turn), np.sin(turn)]
    (means, covariances), d, found = Gaussians.of(fit, basis), basis.shape[1], {}
    freedom = fit.params.get("degrees_of_freedom")
    for j in visible_components(fit):
        radius = (
            stats.chi2.ppf(MASS, d) if freedom is None else d * stats.f.ppf(MASS, d, min(freedom[j], 1e6))
        )
        # By way of the correlations, so that columns in very different units keep their precision.
        scales = np.sqrt(covariances[j].diagonal())
        values, axes = np.linalg.eigh(covariances[j] / np.outer(scales, scales))
        found[j] = means[j] + (sphere * np.sqrt(radius * values.clip(0))) @ axes.T * scales
    return found
