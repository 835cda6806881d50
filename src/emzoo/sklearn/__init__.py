"""scikit-learn's `GaussianMixture`, on emzoo's engine."""

from .estimator import GaussianMixture

__all__ = ["GaussianMixture"]
