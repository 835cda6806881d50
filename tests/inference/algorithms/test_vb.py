"""Method `vb`, against the book, scikit-learn, and the mean-field optimum found by brute force."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from conjugate_cases import BOOK_MODEL, CASES, COUNTS, POINTS
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.mixture import BayesianGaussianMixture

import emzoo
from emzoo import models

FAITHFUL = emzoo.datasets.load("faithful").to_numpy(float)


def assert_never_falls(fit):
    assert np.diff(fit.history).min(initial=0) > -1e-9 * abs(fit.elbo)


def test_the_bound_of_exercise_9_3():
    found = emzoo.fit(BOOK_MODEL, emzoo.datasets.load("exercise-9.3"), method="vb")
    assert found.converged and found.elbo == pytest.approx(-80.563066, abs=1e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_the_bound_and_the_draws_agree_with_brute_force(name):
    case = CASES[name]
    # Without acceleration nothing discards a step, so a fall would show.
    found = emzoo.fit(case.model, case.x[:-1], method="vb", starts=16, accelerate=False, **case.options)
    (bound, density), (estimate, error) = case.mean_field(), case.predictive(found)
    assert found.converged and found.elbo == pytest.approx(bound, abs=1e-6)
    assert found.elbo < case.exact()[0]
    assert estimate == pytest.approx(density, abs=4 * error)
    assert_never_falls(found)


def test_full_covariances_give_the_posterior_of_scikit_learn(both_passes):
    mean, scale = [3.0, 60.0], np.array([[0.5, 1.0], [1.0, 30.0]])
    theirs = BayesianGaussianMixture(
        n_components=2,
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=2.0,
        mean_prior=mean,
        mean_precision_prior=0.3,
        degrees_of_freedom_prior=5.0,
        covariance_prior=scale,
        reg_covar=0,
        tol=1e-12,
        random_state=0,
    ).fit(FAITHFUL)
    priors = {"prior_mean": mean, "prior_strength": 0.3, "prior_df": 5.0, "prior_scale": scale}
    ours = emzoo.fit(models.GaussianMixture(2, concentration=2.0, **priors), FAITHFUL, method="vb", starts=4)
    order, df = theirs.means_[:, 0].argsort(), theirs.degrees_of_freedom_[:, None, None]
    covariances = theirs.covariances_ * df / (df - 3)  # it reports the inverse of the mean precision
    spreads = np.sqrt(np.diagonal(covariances, 0, 1, 2) / theirs.mean_precision_[:, None])
    assert_allclose(ours.params["weights"], theirs.weights_[order], rtol=1e-6)
    assert_allclose(ours.params["means"], theirs.means_[order], rtol=1e-6)
    assert_allclose(ours.params["covariances"], covariances[order], rtol=1e-6)
    assert_allclose(ours.standard_errors()["means"], spreads[order], rtol=0.05)
    assert_never_falls(ours)


def independent_priors(x):
    precision = pyro.sample("precision", dist.Wishart(torch.tensor(4.0), torch.eye(2)))
    with pyro.plate("components", 2):
        means = pyro.sample("means", dist.MultivariateNormal(torch.zeros(2), 9 * torch.eye(2)))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Categorical(torch.tensor([0.5, 0.5])))
        pyro.sample("x", dist.MultivariateNormal(means[z], precision_matrix=precision), obs=x)


def test_semi_conjugate_priors_against_a_monte_carlo_elbo():
    found, x = emzoo.fit(independent_priors, POINTS, method="vb", starts=8), POINTS.numpy()
    means, precision = found.draws["means"][0], found.draws["precision"][0]
    residuals = x[None, :, None] - means[:, None]
    squares = np.einsum("sika,sab,sikb->sik", residuals, precision, residuals)
    logs = np.log(0.5 / (2 * np.pi)) + (np.linalg.slogdet(precision)[1][:, None, None] - squares) / 2
    r = special.softmax(logs.mean(0), 1)
    terms = (r * logs).sum((1, 2)) + special.entr(r).sum()
    factors = [(stats.wishart(4, np.eye(2)), stats.wishart(4 + 7, precision.mean(0) / 11), precision.T)]
    for mean in means.swapaxes(0, 1):
        q = stats.multivariate_normal(mean.mean(0), np.cov(mean.T))
        factors.append((stats.multivariate_normal([0, 0], 9), q, mean))
    terms += sum(prior.logpdf(draws) - q.logpdf(draws) for prior, q, draws in factors)
    assert found.elbo == pytest.approx(terms.mean(), abs=4 * terms.std() / len(terms) ** 0.5)
    scatter = np.einsum("ik,sika,sikb->ab", r, residuals, residuals) / len(means)
    assert_allclose(np.linalg.inv(found.params["precision"]), (np.eye(2) + scatter) / 11, atol=0.02)
    assert_never_falls(found)


def test_a_semi_conjugate_regression_is_at_the_fixed_point_of_its_updates():
    def program(x, y):
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(2), 2.0).to_event(1))
        precision = pyro.sample("precision", dist.Gamma(3.0, 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(x @ slopes, precision.rsqrt()), obs=y)

    found, x, y = emzoo.fit(program, POINTS, COUNTS, method="vb"), POINTS.numpy(), COUNTS.numpy()
    precision = found.params["precision"]
    covariance = np.linalg.inv(np.eye(2) / 4 + precision * x.T @ x)
    slopes = precision * covariance @ x.T @ y
    squares = np.sum((y - x @ slopes) ** 2) + np.trace(x @ covariance @ x.T)
    assert_allclose(found.params["slopes"], slopes, rtol=1e-5)
    assert precision == pytest.approx((3 + 7 / 2) / (2 + squares / 2), rel=1e-5)
    assert_allclose(np.cov(found.draws["slopes"][0].T), covariance, atol=0.1 * covariance.max())


INCOMPLETE = np.where(np.random.default_rng(0).random(FAITHFUL.shape) < 0.2, np.nan, FAITHFUL)
RATINGS = np.c_[np.arange(90) // 3, np.arange(90) % 3, (np.arange(90) // 3 + (np.arange(90) % 7 == 0)) % 3]
OTHERS = {
    "missing cells": (models.GaussianMixture(3), INCOMPLETE),
    "binomial": (models.BinomialMixture(2), np.c_[COUNTS, np.asarray(COUNTS) + np.arange(7)]),
    "zero-inflated": (models.ZeroInflatedPoisson(), np.r_[COUNTS, 0, 0]),
    "raters": (models.DawidSkene(), RATINGS),
    "mixed columns": (models.LatentClass(2, {"0": "normal", "1": "poisson"}), INCOMPLETE),
    "sequences": (models.HiddenMarkov(2, covariance="diag"), [INCOMPLETE[:40], INCOMPLETE[40:55]]),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.slow
def test_the_bound_rises_and_stays_under_the_expected_likelihood(name):
    found = emzoo.fit(*OTHERS[name], method="vb", starts=1, accelerate=False, tol=0, max_iter=25)
    assert found.history[-1] > found.history[0]
    assert found.elbo < found.pointwise_log_likelihood().sum(-1).mean()
    assert_never_falls(found)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_dirichlet_process_keeps_two_components_on_two_blobs(seed):
    x = emzoo.datasets.load("sheared-blobs").select_dtypes(float)
    found = emzoo.fit(models.DirichletProcessMixture(10), x, method="vb", seed=seed)
    assert found.converged and (found.params["weights"] > 0.01).sum() == 2
    assert_never_falls(found)


def test_a_prior_that_is_not_conjugate_is_named():
    def program(x):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
        rates = pyro.sample("rates", dist.LogNormal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Poisson(rates[pyro.sample("z", dist.Categorical(weights))]), obs=x)

    with pytest.raises(emzoo.ModelError, match="'rates'.*'svi'"):
        emzoo.fit(program, COUNTS, method="vb")


def test_a_parameter_without_a_prior_is_named():
    def program(x):
        rate = pyro.param("rate", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Poisson(rate), obs=x)

    with pytest.raises(emzoo.ModelError, match="'rate' has no prior"):
        emzoo.fit(program, COUNTS, method="exact")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_extrapolation_never_leaves_the_family_of_posteriors(seed):
    blobs = emzoo.datasets.load("sheared-blobs")[["x1", "x2"]]
    fit = emzoo.fit(models.DirichletProcessMixture(10), blobs, method="vb", starts=1, seed=seed)
    assert np.diff(fit.history).min() > -1e-8
