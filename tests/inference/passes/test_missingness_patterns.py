"""Normal vectors with missing cells on the compiled pass, against EM written out row by row."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import emzoo
from emzoo.inference.passes import patterns
from emzoo.inference.passes.reference import ReferencePass
from emzoo.models import GaussianMixture, RegressionMixture

K = 3


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.setenv("EMZOO_COMPILED", "always")


def with_missing(seed, rows=700, columns=3, missing=0.25):
    """Columns of unlike units, a row with no cells, and a start."""
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-3, 4, columns)
    centres = rng.normal(size=(K, columns)) * 2
    x = centres[rng.integers(K, size=rows)] + rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    x[rng.random(x.shape) < missing] = np.nan
    x[5] = np.nan
    roots = rng.normal(size=(K, columns, columns)) * 0.4 + np.eye(columns) * 1.5
    start = {
        "weights": rng.dirichlet(np.full(K, 20)),
        "means": (centres + 50) * units,
        "covariances": roots @ roots.swapaxes(1, 2) * np.outer(units, units),
    }
    return (x + 50) * units, start


def textbook_step(x, start, weights, labels, hard):
    """Ghahramani and Jordan (1994). A row with no cells counts only for its label, if it has one."""
    weights = weights * (~np.isnan(x).all(1) | (labels >= 0))
    shares, filled = np.zeros((len(x), K)), np.zeros((K, *x.shape))
    spread_given = np.zeros((K, *x.shape, x.shape[1]))
    for i, row in enumerate(x):
        o = ~np.isnan(row)
        logs = np.log(start["weights"])
        for k, (mean, cov) in enumerate(zip(start["means"], start["covariances"], strict=True)):
            if o.any():
                spread = np.sqrt(np.diag(cov))[o]
                correlation = cov[np.ix_(o, o)] / np.outer(spread, spread)
                logs[k] += multivariate_normal.logpdf((row - mean)[o] / spread, cov=correlation)
                logs[k] -= np.log(spread).sum()
                gain = np.linalg.solve(cov[np.ix_(o, o)], cov[o]).T
                filled[k, i], spread_given[k, i] = mean + gain @ (row - mean)[o], cov - gain @ cov[o]
        if labels[i] >= 0:
            logs[np.arange(K) != labels[i]] = -np.inf
        shares[i] = weights[i] * (np.arange(K) == logs.argmax() if hard else np.exp(logs - logsumexp(logs)))
    counted = shares.T * ~np.isnan(x).all(1)
    counted /= counted.sum(1, keepdims=True)
    means = np.einsum("ki,kid->kd", counted, filled)
    centred = filled - means[:, None]
    covariances = np.einsum(
        "ki,kide->kde", counted, spread_given + centred[..., None] * centred[..., None, :]
    )
    return {"weights": shares.sum(0) / shares.sum(), "means": means, "covariances": covariances}


def assert_same_parameters(found, expected, rtol=1e-8):
    for name, values in expected.items():
        assert_allclose(found[name], values, rtol=rtol, err_msg=name)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_a_step_is_the_textbook_step(seed, monkeypatch):
    x, start = with_missing(seed, columns=2 + seed % 3)
    rng, hard = np.random.default_rng(seed), seed in (3, 6)
    weights = rng.integers(0, 4, len(x)) if seed % 2 else None
    labels = np.where(rng.random(len(x)) < 0.1, rng.integers(K, size=len(x)), -1) if seed > 4 else None
    if seed % 4 > 1:  # several segments, and a few patterns at a time
        monkeypatch.setattr(patterns, "SORTED_CELLS", 900)
        monkeypatch.setattr(patterns, "PATTERN_CELLS", 150)
    options = {"max_iter": 1, "tol": 0, "accelerate": False, "method": "hard-em" if hard else "em"}
    fit = emzoo.fit(GaussianMixture(K), x, init=start, sample_weight=weights, labels=labels, **options)
    weights = np.ones(len(x)) if weights is None else weights
    labels = np.full(len(x), -1) if labels is None else labels
    assert_same_parameters(fit.params, textbook_step(x, start, weights, labels, hard))


def test_the_rows_never_take_the_reference_pass(monkeypatch):
    x, start = with_missing(0)
    monkeypatch.delattr(ReferencePass, "__call__")
    assert emzoo.fit(GaussianMixture(K), x, init=start).converged


@pytest.mark.parametrize("method", ["em", "map-em", "vb"])
@pytest.mark.parametrize("covariance", ["full", "tied"])
@pytest.mark.slow
def test_a_searched_fit_equals_that_of_the_reference_pass(method, covariance, monkeypatch):
    x, _ = with_missing(1, rows=400, missing=0.1)
    fit = emzoo.fit(GaussianMixture(2, covariance), x, method=method, starts=6)
    monkeypatch.setenv("EMZOO_COMPILED", "never")
    reference = emzoo.fit(GaussianMixture(2, covariance), x, method=method, starts=6)
    assert fit.objective[1] == pytest.approx(reference.objective[1], abs=1e-7)
    assert_same_parameters(fit.params, reference.params, rtol=1e-4)


def test_rows_with_no_response_leave_a_regression_as_it_was():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2)) + 100
    y = np.where(rng.random(600) < 0.4, x @ [1, 2], x @ [3, 0]) + 0.3 * rng.normal(size=600)
    has_response = rng.random(600) < 0.8
    fit = emzoo.fit(RegressionMixture(2), x, np.where(has_response, y, np.nan))
    without = emzoo.fit(RegressionMixture(2), x[has_response], y[has_response])
    assert fit.log_likelihood == pytest.approx(without.log_likelihood, abs=1e-7)
    assert_same_parameters(fit.params, without.params, rtol=1e-4)


def test_a_far_tight_cluster_keeps_its_digits():
    rng = np.random.default_rng(0)
    wide, tight = rng.normal(size=(600, 2)), 1e7 + 1e-3 * rng.normal(size=(300, 2))
    wide[::7, 0] = wide[3::7, 1] = np.nan
    start = {"weights": [0.5, 0.5], "means": [[0, 0], [1e7, 1e7]], "covariances": [np.eye(2)] * 2}
    fit = emzoo.fit(GaussianMixture(2), np.r_[wide, tight], init=start)
    assert_allclose(fit.params["covariances"][1], np.cov(tight.T, bias=True), rtol=1e-5)


def test_the_thread_count_changes_only_rounding():
    x, start = with_missing(2, rows=60_000)
    before, fits = torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            fits.append(emzoo.fit(GaussianMixture(K), x, init=start, max_iter=3, tol=0, accelerate=False))
    finally:
        torch.set_num_threads(before)
    assert_same_parameters(fits[0].params, fits[1].params, rtol=1e-11)
