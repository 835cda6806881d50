"""From the same start, textbook iterations equal scikit-learn's and hmmlearn's."""

import numpy as np
import pytest
from hmmlearn import hmm
from sklearn import mixture
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo.datasets import load
from emzoo.models import GaussianMixture, HiddenMarkov

pytestmark = [
    pytest.mark.usefixtures("both_passes"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
PLAIN = {"tol": 0, "accelerate": False}
UNIT = {
    "full": np.stack([np.eye(4)] * 3),
    "tied": np.eye(4),
    "diag": np.ones((3, 4)),
    "spherical": np.ones(3),
}


@pytest.mark.parametrize("steps", [1, 2, 15])
@pytest.mark.parametrize("covariance", UNIT)
def test_gaussian_iterates_equal_scikit_learns(covariance, steps):
    x = load("iris").iloc[:, :4].to_numpy()
    init = {"weights": [0.2, 0.3, 0.5], "means": x[[120, 0, 60]], "covariances": UNIT[covariance]}
    start = {
        "weights_init": init["weights"],
        "means_init": init["means"],
        "precisions_init": UNIT[covariance],
    }
    peer = mixture.GaussianMixture(3, covariance_type=covariance, reg_covar=0, tol=0, max_iter=steps, **start)
    peer.fit(x)
    fit = emzoo.fit(GaussianMixture(3, covariance), x, init=init, max_iter=steps, **PLAIN)
    expected = {"weights": peer.weights_, "means": peer.means_, "covariances": peer.covariances_}
    assert_same_params(fit.params, expected, rtol=0, atol=1e-8)
    assert fit.n_iter == steps
    assert (fit.aic, fit.bic) == pytest.approx((peer.aic(x), peer.bic(x)), abs=1e-7)
    np.testing.assert_allclose(fit.log_prob(x), peer.score_samples(x), atol=1e-8)
    np.testing.assert_allclose(fit.predict_proba(x), peer.predict_proba(x), atol=1e-8)


ATTRIBUTES = {
    "start": "startprob_",
    "transitions": "transmat_",
    "means": "means_",
    "covariances": "_covars_",
    "rates": "lambdas_",
    "probs": "emissionprob_",
}


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("lengths", [[200], [1, 120, 2, 77]], ids=["one", "unequal"])
@pytest.mark.parametrize("kind", ["full", "diag", "tied", "poisson", "categorical"])
@pytest.mark.slow
def test_baum_welch_iterates_equal_hmmlearns(kind, lengths, steps):
    settings = {"n_components": 2, "n_iter": steps, "tol": -np.inf, "init_params": ""}
    if kind in ("poisson", "categorical"):
        row = ROWS[f"hmm-{kind}"]
        model, init = row.model, row.wrong
        peer = {"poisson": hmm.PoissonHMM, "categorical": hmm.CategoricalHMM}[kind](**settings)
    else:
        row, model = ROWS["hmm-gaussian"], HiddenMarkov(2, covariance=kind)
        init = row.wrong | {"covariances": ROWS[f"gaussian-{kind}"].wrong["covariances"]}
        peer = hmm.GaussianHMM(covariance_type=kind, covars_prior=0, covars_weight=0, **settings)
    for site, x in init.items():
        setattr(peer, ATTRIBUTES[site], x[:, None].copy() if site == "rates" else x.copy())
    x = np.concatenate(row.data(60)[0])[:200].reshape(200, -1)
    peer.fit(x, lengths)

    sequences = np.split(x, np.cumsum(lengths)[:-1])
    fit = emzoo.fit(model, sequences, init=init, max_iter=steps, **PLAIN)
    expected = {site: getattr(peer, ATTRIBUTES[site]).squeeze() for site in init}
    assert_same_params(fit.params, expected, rtol=0, atol=1e-8)
    assert fit.log_likelihood == pytest.approx(peer.score(x, lengths), abs=1e-8)
    np.testing.assert_array_equal(fit.predict(sequences), peer.predict(x, lengths))
    np.testing.assert_allclose(fit.predict_proba(sequences), peer.predict_proba(x, lengths), atol=1e-8)
