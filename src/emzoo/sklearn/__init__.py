"""scikit-learn's `GaussianMixture`, on emzoo's engine."""

try:
    from .estimator import GaussianMixture
except ImportError as error:
    if not str(error.name).startswith("sklearn"):
        raise
    raise ImportError(
        "emzoo.sklearn needs scikit-learn 1.6 or later. Install the extra: pip install 'emzoo[sklearn]'."
    ) from error

__all__ = ["GaussianMixture"]
