"""Pyro's `svi` and `nuts`, against posteriors that are known exactly."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from conjugate_cases import BOOK_MODEL, CASES, COUNTS
from numpy.testing import assert_allclose
from scipy import stats

import emzoo
from emzoo import models

RANDOM = np.random.default_rng(0)
X = np.c_[np.ones(60), RANDOM.normal(2, 1, 60)]
Y = X @ [1.0, -2.0] + RANDOM.normal(size=60)
PRECISION = np.eye(2) / 25 + X.T @ X
COVARIANCE = np.linalg.inv(PRECISION)
MEAN, SPREAD = COVARIANCE @ X.T @ Y, np.sqrt(np.diag(COVARIANCE))
EVIDENCE = stats.multivariate_normal(cov=np.eye(60) + 25 * X @ X.T).logpdf(Y)
MEAN_FIELD_BOUND = EVIDENCE - (np.log(np.diag(PRECISION)).sum() - np.linalg.slogdet(PRECISION)[1]) / 2


def line(x, y, unit=1.0, subsample=None):
    slopes = pyro.sample("slopes", dist.Normal(torch.zeros(2), 5 * unit).to_event(1))
    with pyro.plate("rows", len(y), subsample_size=subsample) as rows:
        pyro.sample("y", dist.Normal(x[rows] @ slopes, unit), obs=y[rows])


def assert_reaches(fit, bound, shortfall):
    assert fit.converged
    assert bound - shortfall < fit.elbo < bound + 4 * fit.elbo_error + 1e-9


def assert_posterior(draws, mean, spread, tolerance):
    assert_allclose((draws.mean((0, 1)) - mean) / spread, 0, atol=2 * tolerance)
    assert_allclose(draws.std((0, 1)), spread, rtol=tolerance)


@pytest.mark.parametrize("unit", [1e-9, 1e12])
@pytest.mark.slow
def test_a_full_rank_guide_finds_a_normal_posterior_in_any_units(unit):
    found = emzoo.fit(line, X, Y * unit, unit, method="svi", guide="full-rank")
    assert_reaches(found, EVIDENCE - 60 * np.log(unit), 0.05)
    assert_posterior(found.draws["slopes"] / unit, MEAN, SPREAD, 0.1)
    assert np.corrcoef(found.draws["slopes"][0].T)[0, 1] == pytest.approx(
        COVARIANCE[0, 1] / SPREAD.prod(), abs=0.03
    )


@pytest.mark.slow
def test_a_mean_field_guide_finds_its_optimum_when_the_plate_subsamples():
    found = emzoo.fit(line, X, Y, 1.0, 10, method="svi", guide="mean-field")
    assert_reaches(found, MEAN_FIELD_BOUND, 0.1)
    assert_posterior(found.draws["slopes"], MEAN, np.diag(PRECISION) ** -0.5, 0.15)


@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.slow
def test_the_default_guide_has_the_correlations_of_few_parameters_and_of_many(width):
    random = np.random.default_rng(1)
    x = random.normal(size=(100, width)) + 2 * random.normal(size=(100, 1))
    y = x.sum(1) + random.normal(size=100)

    def regression(x, y):
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(width), 5.0).to_event(1))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(x @ slopes, 1.0), obs=y)

    found, covariance = emzoo.fit(regression, x, y, method="svi"), np.linalg.inv(np.eye(width) / 25 + x.T @ x)
    assert found.converged
    assert_posterior(found.draws["slopes"], covariance @ x.T @ y, np.diag(covariance) ** 0.5, 0.2)
    assert found.draws["slopes"].sum(-1).std() == pytest.approx(covariance.sum() ** 0.5, rel=0.2)


@pytest.mark.slow
def test_minibatches_find_the_same_posterior():
    found = emzoo.fit(line, X, Y, method="svi", guide="full-rank", batch_size=15)
    assert_reaches(found, EVIDENCE, 0.15)
    assert_posterior(found.draws["slopes"], MEAN, SPREAD, 0.15)


@pytest.mark.slow
def test_a_guide_of_ones_own_is_trained_in_a_private_store():
    def program(x):
        rate = pyro.sample("rate", dist.Gamma(2.0, 0.5))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Poisson(rate), obs=x)

    def guide(x):
        shape, mean = (pyro.param(n, torch.tensor(2.0), dist.constraints.positive) for n in ("shape", "mean"))
        pyro.sample("rate", dist.Gamma(shape, shape / mean))

    found = emzoo.fit(program, COUNTS, method="svi", guide=guide)
    prior, posterior = stats.gamma(2, scale=2), stats.gamma(2 + 33, scale=1 / 7.5)
    assert_reaches(found, stats.poisson.logpmf(COUNTS, 4).sum() + prior.logpdf(4) - posterior.logpdf(4), 0.1)
    assert_posterior(found.draws["rate"], posterior.mean(), posterior.std(), 0.2)
    assert "shape" not in pyro.get_param_store()


def effects(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        effect = pyro.sample("effect", dist.Normal(mean, 2.0))
        pyro.sample("y", dist.Normal(effect, 1.0), obs=y)


EFFECTS_MEAN, EFFECTS_SPREAD = 33 / 5 / (1 / 25 + 7 / 5), (1 / 25 + 7 / 5) ** -0.5


@pytest.mark.slow
def test_svi_takes_a_continuous_latent_for_each_row():
    found = emzoo.fit(effects, COUNTS, method="svi", guide="full-rank")
    assert_reaches(found, stats.multivariate_normal(cov=5 * np.eye(7) + 25).logpdf(COUNTS), 0.2)
    assert_posterior(found.draws["mean"], EFFECTS_MEAN, EFFECTS_SPREAD, 0.1)
    assert_allclose(found.predict(site="effect"), (EFFECTS_MEAN + 4 * COUNTS) / 5, atol=0.2)


@pytest.mark.parametrize("name", ["full", "weights", "labels", "fixed means", "poisson chain", "sticks"])
@pytest.mark.slow
def test_the_elbo_of_a_mixture_lies_between_the_evidence_and_about_the_mean_field_bound(name):
    case = CASES[name]
    options = {"guide": "mean-field", "starts": 8, "max_iter": 80, **case.options}
    found = emzoo.fit(case.model, case.x[:-1], method="svi", **options)
    # A normal guide fits gamma and Wishart factors less well than the conjugate ones do.
    assert case.mean_field()[0] - 0.2 * found.n_params < found.elbo < case.exact()[0] + 4 * found.elbo_error
    assert not found.converged and "not-converged" in [finding.code for finding in found.findings]


@pytest.mark.slow
def test_a_dirichlet_process_under_svi_keeps_two_components():
    x = emzoo.datasets.load("sheared-blobs").select_dtypes(float)
    found = emzoo.fit(models.DirichletProcessMixture(10), x, method="svi", starts=8, max_iter=100)
    assert (found.params["weights"] > 0.01).sum() == 2


def mean_and_error(draws):
    """The Monte Carlo mean of [chain, draw] values, and its error, allowing for autocorrelation."""
    return draws.mean(), draws.std() / float(az.ess(draws, method="mean")) ** 0.5


@pytest.mark.slow
def test_nuts_predicts_as_exact_does_on_exercise_9_3():
    x = emzoo.datasets.load("exercise-9.3")
    fits = emzoo.fit(BOOK_MODEL, x, method="nuts", max_iter=200), emzoo.fit(BOOK_MODEL, x, method="exact")
    densities = [np.exp(fit.pointwise_log_likelihood([-57.0, 0.0, 30.0])) for fit in fits]
    for point in range(3):
        (sampled, error), (exact, its_error) = (mean_and_error(each[..., point]) for each in densities)
        assert sampled == pytest.approx(exact, abs=4 * np.hypot(error, its_error))
    assert_allclose(fits[0].predictive_log_prob([-57.0, 0.0, 30.0]), np.log(densities[0].mean((0, 1))))


@pytest.mark.slow
def test_nuts_mixes_on_faithful():
    found = emzoo.fit(models.GaussianMixture(2), emzoo.datasets.load("faithful"), method="nuts", max_iter=150)
    cells = np.concatenate([x.reshape(4, 150, -1) for x in found.draws.values()], -1)
    assert max(float(az.rhat(cell)) for cell in cells.transpose(2, 0, 1)) < 1.05
    assert found.converged and found.diagnostics["r_hat"] < 1.05
    assert found.diagnostics["ess"] > 50 and found.diagnostics["divergences"] == 0
    assert (found.draws["means"][..., 0, 0] < found.draws["means"][..., 1, 0]).all()


@pytest.mark.slow
def test_nuts_honours_weights_and_a_fixed_cell():
    options = {"sample_weight": [2, 1, 1, 1, 3], "fixed": {"rates": [np.nan, 30.0]}}
    found = emzoo.fit(
        CASES["poisson"].model, [0, 1, 30, 36, 2], method="nuts", max_iter=100, chains=1, **options
    )
    assert (found.draws["rates"][..., 1] == 30).all()
    for site, expected in {"rates": (2 + 7) / (0.5 + 6), "weights": (1.1 + 6) / (2.2 + 8)}.items():
        mean, error = mean_and_error(found.draws[site][..., 0])
        assert mean == pytest.approx(expected, abs=4 * error)


@pytest.mark.slow
def test_nuts_takes_a_continuous_latent_for_each_row():
    found = emzoo.fit(effects, COUNTS, method="nuts", max_iter=50, chains=1)
    mean, error = mean_and_error(found.draws["mean"])
    assert mean == pytest.approx(EFFECTS_MEAN, abs=4 * error)
    assert found.draws["mean"].std() == pytest.approx(EFFECTS_SPREAD, rel=0.4)


def test_an_unknown_guide_is_refused():
    with pytest.raises(emzoo.ModelError, match="mean-field, full-rank, low-rank"):
        emzoo.fit(line, X, Y, method="svi", guide="flow")
