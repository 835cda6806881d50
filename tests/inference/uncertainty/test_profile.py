"""Profile intervals, and the default that turns to them."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit

import emzoo
from emzoo.models import GaussianMixture, LatentClass, MixedModel, PoissonMixture, RegressionMixture

pytestmark = pytest.mark.filterwarnings("ignore::emzoo.FitWarning")
FALL = stats.chi2(1).ppf(0.95) / 2


def coin(y):
    p = pyro.sample("p", dist.Beta(1.0, 1.0))
    pyro.deterministic("ratio", p / (2 - p))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(p), obs=y)


def crossings(log_likelihood, low, top, high):
    """Where it has fallen by χ²'s cutoff on each side of its top; or that side's limit, if it never does."""

    def room(x):
        return log_likelihood(x) - log_likelihood(top) + FALL

    return [end if room(end) > 0 else optimize.brentq(room, end, top) for end in (low, high)]


@pytest.mark.parametrize("heads", [0, 1, 12, 40])
def test_a_probability_and_what_is_derived_from_it(heads):
    found = emzoo.fit(coin, np.arange(40.0) < heads).intervals(by="profile")
    ends = np.array(crossings(lambda p: stats.binom.logpmf(heads, 40, p).clip(-1e6), 0, heads / 40, 1))
    assert_allclose(found["p"], ends, rtol=0.015)
    assert_allclose(found["ratio"], ends / (2 - ends), rtol=0.015)


@pytest.mark.slow
def test_a_mixtures_weight_against_brute_force():
    random = np.random.default_rng(0)
    counts = random.poisson(np.where(random.random(120) < 0.3, 2, 7))
    fit = emzoo.fit(PoissonMixture(2), counts)

    def profile(w):
        def loss(logs):
            return -np.log(stats.poisson.pmf(counts[:, None], np.exp(logs)) @ [w, 1 - w]).sum()

        return -optimize.minimize(loss, np.log(fit.params["rates"])).fun

    expected = crossings(profile, 0.05, fit.params["weights"][0], 0.7)
    assert_allclose(fit.intervals(by="profile")["weights"][0], expected, rtol=0.005)


@pytest.mark.slow
def test_variance_components_agree_with_lme4():
    """confint(lmer(Reaction ~ Days + (Days | Subject), sleepstudy)), as in Bates and others (2015)."""
    model = MixedModel("reaction ~ days", "subject", "~ days")
    found = emzoo.fit(model, emzoo.datasets.load("sleepstudy")).intervals(by="profile")
    deviations = np.sqrt(found["random_covariance"][[0, 1], [0, 1]])
    assert_allclose(deviations, [[14.381, 37.716], [3.801, 8.753]], rtol=2e-3)
    assert_allclose(found["sigma"], [22.898, 28.858], rtol=1e-3)
    assert_allclose(found["coefficients"], [[237.681, 265.130], [7.359, 13.576]], rtol=1e-3)


@pytest.mark.slow
def test_a_variance_at_zero_has_an_upper_end():
    y = np.random.default_rng(0).normal(size=(8, 5))
    y -= 0.8 * y.mean(1, keepdims=True)
    fit = emzoo.fit(MixedModel("y ~ 1", "g"), pd.DataFrame({"y": y.ravel(), "g": np.arange(40) // 5}))

    def profile(between):
        def loss(log):
            return (
                -stats.multivariate_normal([y.mean()] * 5, np.exp(log) * np.eye(5) + between).logpdf(y).sum()
            )

        return -optimize.minimize_scalar(loss).fun

    assert_allclose(
        fit.intervals(by="profile")["random_covariance"][0, 0], crossings(profile, 0, 0, 5), rtol=0.04
    )


@pytest.mark.slow
def test_separation_costs_only_the_coefficients_that_it_moves():
    random = np.random.default_rng(0)
    x, rare = random.normal(size=300), np.arange(300) < 30
    z = rare | (random.random(300) < expit(x))
    answers = pd.DataFrame({name: 1 * (random.random(300) < np.where(z, 0.97, 0.03)) for name in "abcdefg"})
    fit = emzoo.fit(LatentClass(2, covariates="~ x + rare"), answers.assign(x=x, rare=1 * rare))
    (errors,), (ends,) = fit.standard_errors()["membership"], fit.intervals()["membership"]
    design = np.c_[np.ones(300), x][~rare]  # the classes are all but known, so it is a logistic regression
    p = expit(design @ fit.params["membership"][0, :2])
    assert_allclose(errors[:2], np.linalg.inv(design.T * p * (1 - p) @ design).diagonal() ** 0.5, rtol=0.02)
    assert np.isnan(errors[2]) and np.isinf(ends[2]).sum() == 1 and 2 < abs(ends[2]).min() < 5


def test_the_default_of_a_small_regression_is_students():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 12))
    line = stats.linregress(x, y)
    found = emzoo.fit(RegressionMixture(1, formula="y ~ x"), pd.DataFrame({"x": x, "y": y}))
    assert "95% intervals (profile)" in found.summary()
    expected = stats.t(10, line.slope, line.stderr).interval(0.95)
    assert_allclose(found.intervals()["coefficients"][0, 1], expected, rtol=0.005)


def test_the_default_is_walds_where_the_likelihood_is_quadratic():
    fit = emzoo.fit(GaussianMixture(1), np.random.default_rng(0).normal(size=2000))
    assert "95% intervals (Wald)" in fit.summary()
    np.testing.assert_equal(fit.intervals(), fit.intervals(by="wald"))


@pytest.mark.slow
def test_fixed_cells_weights_and_units_change_nothing_else():
    random = np.random.default_rng(1)
    x, counts = random.normal(size=30) + 4 * (np.arange(30) < 12), random.integers(0, 3, 30)
    weighted = emzoo.fit(GaussianMixture(2), x, sample_weight=counts, fixed={"means": [[0], [np.nan]]})
    repeated = emzoo.fit(GaussianMixture(2), 1e6 * x.repeat(counts), fixed={"means": [[0], [np.nan]]})
    assert weighted.intervals()["means"][0].tolist() == [[0, 0]]
    for name, scale in {"weights": 1, "means": 1e6, "covariances": 1e12}.items():
        assert_allclose(scale * weighted.intervals()[name], repeated.intervals()[name], rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "cheap"), [("em", "wald"), ("vb", "posterior")])
def test_few_overlapping_rows_are_covered(method, cheap):
    truth = {"weights": [0.4, 0.6], "means": [0, 2], "covariances": 1}
    table = emzoo.study(GaussianMixture(2), truth, 40, [method], replicates=20, by=[None, cheap]).table
    assert table["coverage"].iloc[0] >= 0.85 and table["coverage"].iloc[1] < 0.75
