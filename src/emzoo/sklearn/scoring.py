"""What the scikit-learn estimator says of new rows, from its fitted attributes."""

import math
from typing import Any

import numpy as np
from sklearn import mixture
from sklearn.utils.validation import check_is_fitted, validate_data

from ..errors import DataError
from ..inference.core.tensors import LOG_2PI
from ..inference.queries import Fixed
from .fitting import Mixture, Params

MOST_CELLS = 2**21
"""Of the residuals [component, row, column] that NumPy scores. More rows go to the engine."""


def unmasked(X: Any) -> Any:
    """scikit-learn would read the values under a mask."""
    if np.ma.isMaskedArray(X) and np.ma.is_masked(X):
        raise DataError("X has masked cells, but the estimator takes no missing values. Use emzoo.fit.")
    return X


class Scoring(mixture.GaussianMixture):
    """Labels, probabilities and densities."""

    @property
    def _has_matrices(self) -> bool:
        return self.covariance_type in ("full", "tied")

    @property
    def _fitted(self) -> Params:
        """As in scikit-learn, `precisions_cholesky_` counts and `covariances_` does not."""
        root = np.asarray(self.precisions_cholesky_, dtype=float)
        if self._has_matrices:
            inverse = np.linalg.inv(root)
            covariances = inverse.swapaxes(-1, -2) @ inverse
        else:
            covariances = root**-2
        weights = np.asarray(self.weights_, dtype=float)
        return {
            "weights": weights / weights.sum(),
            "means": np.asarray(self.means_),
            "covariances": covariances,
        }

    def _rows(self, X: Any) -> np.ndarray:
        """New rows, as float64. A plain array that fits is spared scikit-learn's slow way of saying so."""
        is_plain = type(X) is np.ndarray and X.dtype == np.float64 and not hasattr(self, "feature_names_in_")
        if is_plain and X.shape[1:] == (getattr(self, "n_features_in_", None),) and len(X):
            with np.errstate(over="ignore", invalid="ignore"):
                if hasattr(self, "weights_") and math.isfinite(X.sum()):
                    return X
        check_is_fitted(self)
        return validate_data(self, unmasked(X), dtype=np.float64, reset=False)

    def _on_the_engine(self, X: np.ndarray) -> Fixed | None:
        """The fitted mixture on these rows, if they are enough to repay reading it."""
        if len(X) * np.size(self.means_) <= MOST_CELLS:
            return None
        return Fixed(Mixture(X, len(self.weights_), self.covariance_type).task, self._fitted)

    def _log_joint(self, X: np.ndarray) -> np.ndarray:
        """[component, row]. For variances, scikit-learn's own formula cancels far from the origin."""
        residuals, roots = X - np.asarray(self.means_)[:, None], np.asarray(self.precisions_cholesky_)
        if self._has_matrices:
            whitened, log_det = residuals @ roots, np.log(roots.diagonal(0, -2, -1)).sum(-1)
        else:
            roots = roots.reshape(len(roots), -1)
            whitened, log_det = residuals * roots[:, None], X.shape[1] * np.log(roots).mean(1)
        heights = np.log(self.weights_) + log_det - X.shape[1] * LOG_2PI / 2
        return heights[:, None] - np.einsum("krd,krd->kr", whitened, whitened) / 2

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the most probable component of each row."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable component of each row."""
        model = self._on_the_engine(X := self._rows(X))
        return model.components(None).numpy() if model else self._log_joint(X).argmax(0)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probabilities of the components."""
        if model := self._on_the_engine(X := self._rows(X)):
            return model.probabilities(None).contiguous().numpy()
        logs = self._log_joint(X)
        shares = np.exp(logs - logs.max(0))
        return np.ascontiguousarray((shares / shares.sum(0)).T)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density of each row."""
        model = self._on_the_engine(X := self._rows(X))
        return model.log_prob().numpy() if model else np.logaddexp.reduce(self._log_joint(X))
