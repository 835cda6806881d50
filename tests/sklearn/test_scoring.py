"""The estimator's answers on new rows, few or many, are scikit-learn's."""

import numpy as np
import pytest
from sklearn import mixture

import emzoo
from emzoo.errors import DataError
from emzoo.sklearn import GaussianMixture, scoring

X = emzoo.datasets.load("faithful").to_numpy()


@pytest.mark.parametrize("most_cells", [0, 10**6], ids=["engine", "numpy"])
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_scores_are_scikit_learns(covariance_type, most_cells, monkeypatch):
    monkeypatch.setattr(scoring, "MOST_CELLS", most_cells)
    theirs = mixture.GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    ours = GaussianMixture(3, covariance_type=covariance_type)
    vars(ours).update({name: x for name, x in vars(theirs).items() if name.endswith("_")})
    for rows in X, X[:1], X.astype(np.float32).tolist():
        for name in "predict", "predict_proba", "score_samples":
            np.testing.assert_allclose(getattr(ours, name)(rows), getattr(theirs, name)(rows), 1e-7, 1e-12)


@pytest.mark.parametrize(("scale", "size"), [(1e-200, "small"), (1e200, "large")])
def test_units_whose_squares_no_float_holds_are_refused(scale, size):
    for fit in GaussianMixture(2).fit, lambda x: emzoo.fit(emzoo.models.GaussianMixture(2), x):
        with pytest.raises(DataError, match=f"Column 0 has a range of .* too {size}"):
            fit(X * scale)
