"""Factor models: their rotations, their long data, and the other methods."""

import dask.array
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.decomposition import FactorAnalysis

import emzoo
from emzoo.inference.data import condensing


def rows(n, seed=0):
    random = np.random.default_rng(seed)
    loadings = np.array([[2.0, 1.5, 1, 0.2, 0, 1], [0, 0.5, -1, 1, 1.5, 0.3]])
    return 5 + random.normal(size=(n, 2)) @ loadings + random.normal(size=(n, 6)) * np.linspace(0.5, 1, 6)


def factors(k=2, noise=6, shape=lambda x: x, in_a_plate=False):
    def program(x):
        mean = pyro.sample("mean", dist.Normal(torch.zeros(6), 10.0).to_event(1))
        loadings = shape(pyro.sample("loadings", dist.Normal(torch.zeros(6, k), 3.0).to_event(2)))
        variances = pyro.sample("variances", dist.InverseGamma(torch.ones(noise) * 2, 1.0).to_event(1))
        if in_a_plate:
            with pyro.plate("rows", len(x), dim=-2), pyro.plate("factors", k, dim=-1):
                z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(mean + z @ loadings.T, variances.sqrt()).to_event(2), obs=x)
            return
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(k), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(mean + z @ loadings.T, variances.sqrt()).to_event(1), obs=x)

    return program


X = rows(150)


def marginal(params):
    covariance = params["loadings"] @ params["loadings"].T + np.eye(6) * params["variances"]
    return stats.multivariate_normal(params["mean"], covariance)


def test_probabilistic_pca_has_its_closed_form():
    fit, (values, axes) = emzoo.fit(factors(noise=1), X), np.linalg.eigh(np.cov(X.T, bias=True))
    expected = axes[:, :-3:-1] * np.sqrt(values[:-3:-1] - values[:4].mean())
    assert_allclose(fit.params["loadings"], expected * np.sign(expected.sum(0)), atol=1e-4)
    assert fit.n_params == 6 + 12 - 1 + 1 and not fit.findings
    assert_allclose(
        fit.standard_errors()["mean"], np.sqrt(marginal(fit.params).cov.diagonal() / 150), rtol=1e-3
    )


def test_factor_scores_and_densities_of_new_rows():
    fit, new = emzoo.fit(factors(), X), rows(1, seed=1)
    law, loadings = marginal(fit.params), fit.params["loadings"]
    assert fit.log_likelihood == pytest.approx(
        150 * FactorAnalysis(2, tol=1e-8, svd_method="lapack").fit(X).score(X), abs=1e-4
    )
    assert_allclose(fit.log_prob(new), law.logpdf(new))
    assert_allclose(fit.predict(new), (new - law.mean) @ np.linalg.solve(law.cov, loadings))
    assert_allclose(fit.sample(40_000).var(0), law.cov.diagonal(), rtol=0.05)


@pytest.mark.slow
def test_the_errors_of_the_loadings_are_their_spread_over_samples():
    fits = [emzoo.fit(factors(), rows(3000, seed)) for seed in range(40)]
    ratios = fits[0].standard_errors()["loadings"] / np.std([fit.params["loadings"] for fit in fits], 0)
    assert ratios.min() > 0.7 and ratios.max() < 1.5


@pytest.mark.parametrize("method", ["mle", "vem"])
def test_the_methods_agree_on_the_rotation(method):
    fit, other = (
        emzoo.fit(factors(), X),
        emzoo.fit(factors(in_a_plate=method == "vem"), X, method=method, seed=3),
    )
    assert_allclose(other.params["loadings"], fit.params["loadings"], atol=2e-3)
    assert other.objective[1] == pytest.approx(fit.log_likelihood, abs=1e-4) and other.n_params == 23


def test_a_fixed_loading_leaves_only_the_signs():
    fixed = np.where(np.arange(12).reshape(6, 2) == 1, 0, np.nan)
    fit = emzoo.fit(factors(), X, fixed={"loadings": fixed})
    assert fit.log_likelihood == pytest.approx(emzoo.fit(factors(), X).log_likelihood, abs=1e-5)
    assert fit.n_params == 23 and (fit.params["loadings"].sum(0) > 0).all() and not fit.findings


def test_too_many_factors_are_still_a_finding():
    assert [x.code for x in emzoo.fit(factors(k=5), X).findings] == ["not-identifiable"]


@pytest.mark.parametrize("share", [0.0, 0.03])
def test_long_data_are_fitted_through_their_moments(share, monkeypatch):
    x, weights = rows(6000), np.arange(6000) % 3
    x[np.random.default_rng(0).random(x.shape) < share] = np.nan
    sizes, condense = [], condensing._moments
    monkeypatch.setattr(
        condensing, "_moments", lambda rows: sizes.append(len((found := condense(rows))[1])) or found
    )
    fit = emzoo.fit(factors(), x, sample_weight=weights)
    assert sizes[0] < 600 and fit.n_rows == pytest.approx(6000)
    assert fit.log_likelihood == pytest.approx(fit.log_prob(x) @ weights, rel=1e-11)
    monkeypatch.setattr(condensing, "FEWEST_ROWS", np.inf)
    assert_allclose(
        emzoo.fit(factors(), x, sample_weight=weights).params["loadings"], fit.params["loadings"], atol=1e-4
    )


def test_a_program_that_looks_across_its_rows_keeps_them():
    x = rows(6000)
    fit = emzoo.fit(lambda x: factors()(x / x.std(0)), x)
    assert fit.log_likelihood == pytest.approx(marginal(fit.params).logpdf(x / x.std(0, ddof=1)).sum())


def test_partitions_give_the_same_fit():
    x = rows(3000)
    fit, expected = emzoo.fit(factors(), dask.array.from_array(x, chunks=1500)), emzoo.fit(factors(), x)
    assert_allclose(fit.params["loadings"], expected.params["loadings"], atol=1e-3)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)


def test_a_constant_column_is_named():
    with pytest.raises(emzoo.DataError, match="Column 2 .*is constant"):
        emzoo.fit(factors(), np.where(np.arange(6) == 2, 1.0, X))


def hierarchy(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 2.0)), 1.0), obs=y)


Y = X[:30, 0]
CENTRE, VARIANCE = Y.sum() / 5 / (30 / 5 + 1 / 9), 1 / (30 / 5 + 1 / 9)
EVIDENCE = stats.multivariate_normal(cov=9 + 5 * np.eye(30)).logpdf(Y)


def test_vb_falls_short_of_the_evidence_by_the_divergence():
    precision = np.diag([30 / 4 + 1 / 9] + [1 / 4 + 1] * 30)
    precision[0, 1:] = precision[1:, 0] = -1 / 4
    divergence = (np.log(precision.diagonal()).sum() - np.linalg.slogdet(precision)[1]) / 2
    fit = emzoo.fit(hierarchy, Y, method="vb")
    assert (fit.elbo, fit.params["mean"]) == pytest.approx((EVIDENCE - divergence, CENTRE), abs=1e-6)


def test_vb_for_factors_stays_near_the_mode():
    fit, mode = emzoo.fit(factors(), X, method="vb"), emzoo.fit(factors(), X, method="map-em")
    assert fit.converged and (np.diff(fit.history) > -1e-8).all() and fit.n_params == 23
    assert_allclose(fit.params["loadings"], mode.params["loadings"], atol=0.1)


def whole_guide(y):
    mean = pyro.sample("mean", dist.Normal(pyro.param("a", torch.tensor(0.0)), VARIANCE**0.5))
    with pyro.plate("rows", len(y)):
        pyro.sample("z", dist.Normal((mean + 4 * y) / 5, 0.8**0.5))


def guide_of_the_mean(y):
    pyro.sample("mean", dist.Normal(pyro.param("a", torch.tensor(0.0)), VARIANCE**0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"method": "nuts", "max_iter": 300},
        *({"method": "svi", "guide": x} for x in (None, whole_guide, guide_of_the_mean)),
    ],
)
def test_pyros_posteriors_treat_the_site_as_a_latent(options):
    fit = emzoo.fit(hierarchy, Y, **options)
    law = stats.norm(fit.params["mean"], 5**0.5)
    assert fit.n_params == 1 and fit.params["mean"] == pytest.approx(CENTRE, abs=0.12)
    assert fit.standard_errors()["mean"] == pytest.approx(VARIANCE**0.5, rel=0.2)
    assert fit.log_likelihood == pytest.approx(law.logpdf(Y).sum()) and (
        fit.elbo or EVIDENCE
    ) == pytest.approx(EVIDENCE, abs=0.1)
    assert_allclose(fit.predict([1.0, 2.0]), (fit.params["mean"] + 4 * np.array([1, 2])) / 5)
    assert fit.pointwise_log_likelihood([1.0, 2.0]).shape[2] == 2
