"""Optima on a boundary, at infinity or beyond it, against a fine grid and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.special import expit, log_expit, logsumexp

import emzoo
from emzoo.models import FactorAnalysis, ItemResponse, MixedModel

pytestmark = pytest.mark.slow
GRID = np.linspace(-7, 7, 141)


def answers(slopes, n, seed=0):
    random = np.random.default_rng(seed)
    logits = np.array(slopes) * (random.normal(size=(n, 1)) - random.normal(size=len(slopes)))
    return (random.random(logits.shape) < expit(logits)).astype(float)


def on_the_grid(x, slopes, intercepts):
    logits = np.outer(GRID, slopes) + intercepts
    logs = (x == 1) @ log_expit(logits).T + (x == 0) @ log_expit(-logits).T - GRID**2 / 2
    return logsumexp(logs - logsumexp(-(GRID**2) / 2), 1).sum()


def at_its_estimates(x, fit):
    return on_the_grid(x, fit.params["discriminations"], fit.params["intercepts"])


def codes(fit):
    return [each.code for each in fit.findings]


def test_map_em_finds_the_mode_of_the_marginal_posterior():
    x = answers([1, 1.5, 2, 1], 60)
    best = optimize.minimize(lambda u: u @ u / 18 - on_the_grid(x, u[:4], u[4:]), np.ones(8))
    fit = emzoo.fit(ItemResponse(), x, method="map-em")
    assert_allclose(fit.params["discriminations"], abs(best.x[:4]), atol=1e-3)
    assert_allclose(fit.params["intercepts"], best.x[4:], atol=1e-3)


def test_mle_from_init_adds_nodes_until_the_repeated_rows_together_settle():
    x = answers([3, 2.5, 3, 2, 2.5, 3], 300)
    init = {"discriminations": np.ones(6), "intercepts": np.zeros(6)}
    fit = emzoo.fit(ItemResponse(), x, method="mle", init=init)
    assert fit.log_likelihood == pytest.approx(at_its_estimates(x, fit), abs=2e-4)


def test_a_slope_changes_sign_though_its_difficulty_must_pass_through_infinity():
    x = answers([1.5, -1.5, 1, 2, -1, 1.2], 400, seed=3)
    fit = emzoo.fit(ItemResponse(by_difficulty=True), x)
    best = optimize.minimize(
        lambda u: -on_the_grid(x, u[:6], u[6:]), np.r_[1.5, -1.5, 1, 2, -1, 1.2, np.zeros(6)]
    )
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-3) and not fit.findings


def test_an_item_that_the_others_decide_is_a_separation():
    x = answers([1.5, 1, 2, 1.2, 1.5], 200)
    fit = emzoo.fit(ItemResponse(), np.c_[x, x.sum(1) > 2])
    assert fit.converged and codes(fit) == ["separation"] and "[5]" in fit.findings[0].message
    assert np.isnan(fit.standard_errors()["discriminations"]).tolist() == [False] * 5 + [True]


def test_a_heywood_case_has_the_errors_of_regressions_on_that_column():
    """With no noise in column 0, the factor is that column, and the likelihood is that of regressions."""
    n, correlation = 120, np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    z = np.random.default_rng(0).normal(size=(n, 3))
    x = np.linalg.qr(z - z.mean(0)).Q @ np.linalg.cholesky(n * correlation).T
    fit = emzoo.fit(FactorAnalysis(1), x)
    assert codes(fit) == ["boundary"] and "'noise_variances[0]'" in fit.findings[0].message
    errors, noise = fit.standard_errors(), np.array([np.nan, 0.36, 0.36])
    assert_allclose(errors["noise_variances"], noise * np.sqrt(2 / n), rtol=1e-3)
    assert_allclose(errors["mean"], np.full(3, n**-0.5), rtol=1e-3)
    expected = np.sqrt((np.nan_to_num(noise) + correlation[0] ** 2 / 2) / n)
    assert_allclose(errors["loadings"][:, 0], expected, rtol=1e-3)


@pytest.mark.parametrize(("rows", "factors"), [(3, 3), (3, 2), (2, 1)])
def test_factors_that_span_the_rows_are_refused(rows, factors):
    with pytest.raises(emzoo.DataError, match="map-em"):
        emzoo.fit(FactorAnalysis(factors), np.random.default_rng(0).normal(5, size=(rows, 9)))


def test_a_covariate_far_from_0_leaves_its_random_slope_identified():
    data, model = emzoo.datasets.load("sleepstudy"), MixedModel("reaction ~ days", "subject", "~ days")
    near, far = (emzoo.fit(model, data.assign(days=data.days + shift)) for shift in (0, 2000))
    assert not far.findings
    assert_allclose(*(fit.standard_errors()["random_covariance"][1, 1] for fit in (near, far)), rtol=5e-3)


def test_groups_far_apart_leave_the_intercept_identified():
    group, x = np.divmod(np.arange(120), 10)
    y = np.random.default_rng(0).normal(100 * group, 0.01)
    fit = emzoo.fit(MixedModel("y ~ x", "group"), {"y": y, "x": x, "group": group})
    assert not fit.findings
    assert fit.standard_errors()["coefficients"][0] == pytest.approx(100 * group.std() / 12**0.5, rel=5e-3)
