"""What every zoo model with continuous latents promises, checked against SciPy and Pyro's own engines."""

import functools

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from covariate_rows import ROWS as COVARIATE_ROWS
from latent_rows import LATENT_ROWS
from numpy.testing import assert_allclose
from pyro import poutine
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from zoo_rows import assert_same_params

import emzoo
from emzoo.plots import kinds_for

pytestmark = pytest.mark.slow
every_model = pytest.mark.parametrize("name", LATENT_ROWS)
EXACT = {name: row for name, row in LATENT_ROWS.items() if row.is_exact}
every_exact = pytest.mark.parametrize("name", EXACT)


@functools.cache
def fitted(name):
    row = LATENT_ROWS[name]
    return emzoo.fit(row.model, *row.data(), init=row.wrong)


def with_missing(x, rng):
    """The same values, without a fifth of them."""
    if isinstance(x, list):
        return [with_missing(each, rng) for each in x]
    if isinstance(x, pd.DataFrame):  # only a response may be missing
        return x.assign(y=x["y"].mask(rng.random(len(x)) < 0.2))
    return np.where(rng.random(x.shape) < 0.2, np.nan, x)


@every_model
def test_the_objective_never_falls(name):
    assert fitted(name).converged
    assert np.diff(fitted(name).history).min() > -1e-4


@every_exact
def test_the_likelihood_is_the_integral_and_at_its_top(name):
    row, fit, rng = EXACT[name], fitted(name), np.random.default_rng(0)
    data, top = row.data(), {site: fit.params[site] for site in row.truth}
    expected = row.log_prob(top, *data)
    assert_allclose(fit.log_prob(*data), expected, atol=1e-4)
    assert fit.log_likelihood == pytest.approx(expected.sum(), abs=1e-3)
    for site in top.keys() - {"weights"}:
        move = 1e-3 * rng.normal(size=top[site].shape)
        move = move + move.T if site.endswith("covariance") else move
        up, down = (row.log_prob(top | {site: top[site] + x}, *data).sum() for x in (move, -move))
        assert max(up, down) < expected.sum() + 1e-6, site


@every_exact
def test_the_default_search_finds_the_same_optimum(name):
    fit = emzoo.fit(EXACT[name].model, *EXACT[name].data())
    assert fit.log_likelihood == pytest.approx(fitted(name).log_likelihood, abs=1e-3)


@pytest.mark.parametrize("name", [name for name, row in EXACT.items() if row.posterior])
def test_scores_follow_bayes_rule_on_new_rows_with_missing_cells(name):
    row, fit = EXACT[name], fitted(name)
    new = with_missing(*row.data(12, seed=1), np.random.default_rng(2))
    mean, spread = row.posterior(fit.params, new)
    assert_allclose(fit.predict(new, site=row.site), mean, atol=1e-4)
    assert_allclose(fit.predict_sd(new, site=row.site), spread, atol=1e-4)
    assert_allclose(fit.log_prob(new), row.log_prob(fit.params, new), atol=1e-4)
    assert_allclose(fit.augment(new).filter(like=row.site), np.c_[mean, spread], atol=1e-4)


@every_exact
def test_missing_cells_are_integrated_out_under_em_and_mle(name):
    row = EXACT[name]
    data = with_missing(*row.data(2 * row.units), np.random.default_rng(2))
    fit, other = (emzoo.fit(row.model, data, method=method, init=row.truth) for method in ("em", "mle"))
    assert fit.log_likelihood == pytest.approx(row.log_prob(fit.params, data).sum(), abs=1e-3)
    assert other.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-3)


@every_exact
def test_map_em_and_map_agree(name):
    row = EXACT[name]
    fit, other = (emzoo.fit(row.model, *row.data(), method=x, init=row.truth) for x in ("map-em", "map"))
    assert other.history[-1] == pytest.approx(fit.history[-1], abs=1e-3)
    assert fit.log_likelihood > fitted(name).log_likelihood - 1, "the priors are weak"


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, id=name)
        for rows in (LATENT_ROWS, COVARIATE_ROWS)
        for name, row in rows.items()
        if row.take
    ],
)
def test_weights_equal_repeated_units(row):
    data, counts = row.data(), np.random.default_rng(1).integers(0, 4, row.units)
    weighted = emzoo.fit(row.model, *data, sample_weight=counts, init=row.truth)
    repeated = emzoo.fit(row.model, *row.take(data, np.arange(row.units).repeat(counts)), init=row.truth)
    assert_same_params(weighted.params, repeated.params, rtol=1e-2, atol=1e-3)
    assert weighted.bic == pytest.approx(repeated.bic, abs=1e-3)


@every_exact
def test_fixed_values_stay_and_are_not_counted(name):
    row = EXACT[name]
    site = next(site for site in reversed(row.truth) if site != "loadings")
    fit = emzoo.fit(row.model, *row.data(), fixed={site: row.truth[site]})
    assert_allclose(fit.params[site], row.truth[site])
    assert fit.n_params == fitted(name).n_params - row.truth[site].size
    assert not fit.standard_errors()[site].any()
    assert fit.log_likelihood > row.log_prob(row.truth, *row.data()).sum()


@every_exact
def test_samples_follow_the_fitted_model(name):
    row, fit, n = EXACT[name], fitted(name), 1000
    drawn = row.draw(fit, n, *row.data(n, seed=3))
    again = emzoo.fit(row.model, *drawn, init=fit.params)
    # Wilks: twice the gain is chi-squared on n_params degrees of freedom.
    assert (
        0
        < 2 * (again.log_likelihood - fit.log_prob(*drawn).sum())
        < fit.n_params + 6 * np.sqrt(2 * fit.n_params)
    )


@every_exact
def test_stock_svi_runs_the_program(name):
    row = EXACT[name]
    data, model = row.data(), row.model.bind(*row.data())
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        guide = AutoNormal(poutine.block(model, hide=["z"]))
        elbo = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), elbo)
        losses = [svi.step(*data) for _ in range(20)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


@every_model
def test_a_saved_fit_answers_and_draws_as_it_did(name, tmp_path):
    fit, data = fitted(name), LATENT_ROWS[name].data()
    fit.save(tmp_path / "fit.emzoo")
    loaded = emzoo.load(tmp_path / "fit.emzoo")
    assert loaded.model == fit.model and loaded.summary() == fit.summary()
    assert_allclose(loaded.predict(*data), fit.predict(*data), atol=1e-4)
    for each in fit, loaded:
        assert all(each.plot(kind=kind).axes for kind in kinds_for(each))
        assert each.to_html().count("<img") >= 1
