"""Missing cells and mean responses, against the formulas for conditional means."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, special, stats

import emzoo
from emzoo import models
from emzoo.errors import DataError, ModelError

QUICK = {"starts": 1, "max_iter": 15}
pytestmark = pytest.mark.filterwarnings("ignore")


def with_holes(x, share=0.2):
    return np.where(np.random.default_rng(1).random(x.shape) < share, np.nan, x)


def blobs(n=90, d=3):
    random = np.random.default_rng(0)
    return random.normal(size=(n, d)) @ random.normal(size=(d, d)) + 2 * (np.arange(n) % 2)[:, None]


def conditional_means(x, weights, means, covariances):
    found = x.copy()
    for row, seen in zip(found, ~np.isnan(x), strict=True):
        shares, guesses = np.array(weights, float), []
        for j, (mean, c) in enumerate(zip(means, covariances, strict=True)):
            own = c[np.ix_(seen, seen)]
            shares[j] *= stats.multivariate_normal.pdf(row[seen], mean[seen], own) if seen.any() else 1
            guesses.append(mean[~seen] + c[np.ix_(~seen, seen)] @ np.linalg.solve(own, (row - mean)[seen]))
        row[~seen] = shares @ np.array(guesses) / shares.sum()
    return found


def test_a_mixture_regresses_the_missing_cells_on_the_others():
    x = with_holes(blobs())
    x[3] = np.nan
    table = pd.DataFrame(x, np.arange(len(x))[::-1] * 2, list("abc"))
    fit = emzoo.fit(models.GaussianMixture(2), table, **QUICK)
    expected = conditional_means(x, *(fit.params[n] for n in ("weights", "means", "covariances")))
    pd.testing.assert_frame_equal(fit.impute(), pd.DataFrame(expected, table.index, table.columns))
    shuffled = table[["c", "a", "b"]].assign(note="kept")
    found = fit.impute(shuffled)
    assert list(found) == list(shuffled) and shuffled.isna().any(axis=None)
    np.testing.assert_allclose(found[list("abc")], expected)
    np.testing.assert_allclose(fit.impute(np.nan_to_num(x, nan=-999), missing=[-999]), expected)


@pytest.mark.slow
def test_factor_models_give_the_conditional_normal():
    x = with_holes(blobs(d=4))
    fit = emzoo.fit(models.FactorAnalysis(1), x, **QUICK)
    p = fit.params
    covariance = p["loadings"] @ p["loadings"].T + np.diag(p["noise_variances"])
    np.testing.assert_allclose(fit.impute(x), conditional_means(x, [1], [p["mean"]], [covariance]), atol=1e-7)
    p = (fit := emzoo.fit(models.FactorMixture(2, 1), x, **QUICK)).params
    noises = np.broadcast_to(p["noise_variances"], (2, 4))
    covariances = [w @ w.T + np.diag(noise) for w, noise in zip(p["loadings"], noises, strict=True)]
    np.testing.assert_allclose(
        fit.impute(x), conditional_means(x, p["weights"], p["means"], covariances), atol=1e-7
    )


def test_a_category_gets_its_most_probable_level():
    random = np.random.default_rng(0)
    z = random.random(120) < 0.5
    table = pd.DataFrame({name: np.where(z ^ (random.random(120) < 0.1), "yes", "no") for name in "abc"})
    table["n"] = pd.array(random.poisson(1 + 5 * z), "Int64")
    table = table.astype({"b": "category"}).mask(random.random(table.shape) < 0.15)
    fit = emzoo.fit(models.LatentClass(2, columns={"n": "poisson"}), table, **QUICK)
    found, shares = fit.impute(table), fit.predict_proba(table)
    assert found.dtypes[:3].equals(table.dtypes[:3])
    for name in "abc":
        best = np.array(["no", "yes"])[(shares @ fit.params[f"{name}_probs"]).argmax(1)]
        assert found[name].tolist() == np.where(table[name].isna(), best, table[name]).tolist()
    expected = np.where(table.n.isna(), shares @ fit.params["n_rates"], table.n.fillna(0))
    np.testing.assert_allclose(found.n.to_numpy(float), expected.astype(float))


def test_a_chain_fills_each_sequence_from_all_its_paths():
    counts = np.random.default_rng(0).poisson(np.repeat([2, 9, 2, 9], 15))
    fit = emzoo.fit(models.HiddenMarkov(2, "poisson"), counts, **QUICK)
    start, moves, rates = (fit.params[n] for n in ("start", "transitions", "rates"))
    sequences = [np.array([1, np.nan, 8, np.nan]), np.array([np.nan, 3.0, 7])]
    for x, found in zip(sequences, fit.impute(sequences), strict=True):
        paths = np.array([*itertools.product([0, 1], repeat=len(x))])
        weights = start[paths[:, 0]] * moves[paths[:, :-1], paths[:, 1:]].prod(1)
        weights *= np.nanprod(stats.poisson.pmf(x, rates[paths]), 1)
        np.testing.assert_allclose(found, np.where(np.isnan(x), weights @ rates[paths] / weights.sum(), x))


def lines(x, y):
    weights = pyro.param("weights", torch.ones(2) / 2, constraint=dist.constraints.simplex)
    slopes = pyro.param("slopes", torch.tensor([-1.0, 1.0]))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("y", dist.Poisson((slopes[z] * x).exp()), obs=y)


def test_a_program_of_ones_own():
    x = np.linspace(-1, 2, 60)
    y = np.random.default_rng(0).poisson(np.exp(x * np.tile([-1, 1], 30))).astype(float)
    fit = emzoo.fit(lines, x, y, **QUICK)
    expected = np.exp(np.outer(x, fit.params["slopes"])) @ fit.params["weights"]
    np.testing.assert_allclose(fit.predict_response(x[:5]), expected[:5])
    np.testing.assert_allclose(fit.predict_response(), expected)
    y = pd.Series(with_holes(y), name="y")
    same, found = fit.impute(x, y)
    np.testing.assert_array_equal(same, x)
    pd.testing.assert_series_equal(found, y.fillna(pd.Series(expected)))


def test_a_transformed_argument_is_not_filled_with_the_wrong_mean():
    def logged(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("mean", torch.tensor(0.0)), 1.0), obs=y.log())

    y = np.array([1.0, 2, np.nan, 4])
    with pytest.raises(DataError, match="transformed"):
        emzoo.fit(logged, y, **QUICK).impute(y)


def test_a_regression_mixture_averages_its_lines():
    table = pd.DataFrame(blobs(), columns=["a", "y", "b"])
    fit = emzoo.fit(models.RegressionMixture(2), table, **QUICK)
    p, x = fit.params, table[["a", "b"]]
    expected = (p["intercepts"] + x.to_numpy() @ p["slopes"].T) @ p["weights"]
    np.testing.assert_allclose(fit.predict_response(x), expected)
    np.testing.assert_allclose(fit.predict_response(table), expected)
    holed = table.assign(y=with_holes(table.y))
    np.testing.assert_allclose(fit.impute(holed).y, holed.y.fillna(pd.Series(expected)))
    np.testing.assert_allclose(fit.impute(x, holed.y)[1], holed.y.fillna(pd.Series(expected)))


def grouped():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=60), "g": np.arange(60) % 10})
    return table.assign(y=random.poisson(np.exp(0.5 * table.x + random.normal(size=10)[table.g])))


@pytest.mark.slow
def test_a_mixed_model_averages_over_new_groups_and_imputes_within_known_ones():
    table = grouped()
    fit = emzoo.fit(models.MixedModel("y ~ x", "g", family="poisson"), table, **QUICK)
    (a, b), variance = fit.params["coefficients"], fit.params["random_covariance"].item()
    np.testing.assert_allclose(
        fit.predict_response(table[["x"]]), np.exp(a + b * table.x + variance / 2), 1e-5
    )
    table.loc[0, "y"] = np.nan
    rest = table[table.g == 0][1:]

    def moment(power):
        def density(u):
            likelihood = stats.poisson.pmf(rest.y, np.exp(a + b * rest.x + u)).prod()
            return np.exp(power * u - u**2 / variance / 2) * likelihood

        return integrate.quad(density, -6, 6, epsabs=0)[0]

    expected = np.exp(a + b * table.x[0]) * moment(1) / moment(0)
    assert fit.impute(table).y[0] == pytest.approx(expected, rel=1e-5)
    fit = emzoo.fit(models.MixedModel("y ~ x", "g"), table, **QUICK)
    a, b = fit.params["coefficients"]
    np.testing.assert_allclose(fit.predict_response(table[["x"]]), a + b * table.x)


@pytest.mark.slow
def test_an_item_gets_its_probability_given_the_other_answers():
    random = np.random.default_rng(0)
    x = with_holes(random.random((80, 4)) < special.expit(2 * random.normal(size=(80, 1))))
    fit = emzoo.fit(models.ItemResponse(), x, **QUICK)
    grid = np.linspace(-8, 8, 801)
    probs = special.expit(np.outer(grid, fit.params["discriminations"]) + fit.params["intercepts"])
    weights = stats.norm.pdf(grid) * np.nanprod(stats.bernoulli.pmf(x[:, None], probs), 2)
    expected = np.where(np.isnan(x), weights @ probs / weights.sum(1, keepdims=True), x)
    np.testing.assert_allclose(fit.impute(x), expected, atol=1e-3)


@pytest.mark.slow
def test_a_conjugate_latent():
    def gamma_poisson(x):
        shape = pyro.param("shape", torch.tensor(2.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(x)):
            rate = pyro.sample("rate", dist.Gamma(shape, 1.0))
            pyro.sample("x", dist.Poisson(rate[..., None].expand(*rate.shape, 3)).to_event(1), obs=x)

    random = np.random.default_rng(0)
    x = with_holes(random.poisson(random.gamma(3, size=(40, 1)), (40, 3)))
    fit = emzoo.fit(gamma_poisson, x, **QUICK)
    means = (fit.params["shape"] + np.nansum(x, 1)) / (1 + (~np.isnan(x)).sum(1))
    np.testing.assert_allclose(fit.impute(x), np.where(np.isnan(x), means[:, None], x), 1e-5)


def test_a_model_without_covariates_says_so():
    with pytest.raises((DataError, ModelError), match="no covariates"):
        emzoo.fit(models.GaussianMixture(1), blobs(), **QUICK).predict_response(blobs())


def test_structural_zeros_lower_the_mean_and_a_missing_covariate_is_named():
    table = grouped()
    fit = emzoo.fit(models.ZeroInflatedPoisson(formula="y ~ x", covariates="~ g"), table, **QUICK)
    (a, b), (c, d) = fit.params["count_coefficients"], fit.params["zero_coefficients"]
    expected = np.exp(a + b * table.x) * special.expit(-c - d * table.g)
    np.testing.assert_allclose(fit.predict_response(table[["g", "x"]]), expected)
    table.loc[7, ["x", "y"]] = np.nan
    with pytest.raises(DataError, match="'x'.* row 7"):
        fit.impute(table)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_noise_guesses_the_middle_of_its_box(covariance):
    x = np.r_[blobs(d=2), [[25, -25], [-20, 30]]]
    fit = emzoo.fit(models.GaussianMixture(1, covariance, noise=True), x, **QUICK)
    mean, spread, row = fit.params["means"][0], fit.params["covariances"][0], np.array([[np.nan, 5.0]])
    own = mean[0] + (spread[0, 1] / spread[1, 1] * (5 - mean[1]) if covariance == "full" else 0)
    assert fit.impute(row)[0, 0] == pytest.approx(fit.predict_proba(row)[0] @ [own, 2.5])


@pytest.mark.slow
def test_a_graded_item_gets_its_most_probable_answer():
    random = np.random.default_rng(0)
    x = np.digitize(2 * random.normal(size=(80, 1)) + random.normal(size=(80, 3)), [-1, 1]) + 1.0
    fit = emzoo.fit(models.ItemResponse("graded"), x, **QUICK)
    rows = np.array([[np.nan, 1, 1], [np.nan, 2, 2], [np.nan, 3, 3]])
    logs = [fit.log_prob(np.nan_to_num(rows, nan=answer)) for answer in (1, 2, 3)]
    np.testing.assert_array_equal(fit.impute(rows)[:, 0], 1 + np.argmax(logs, 0))
