"""What the models promise with formulas, covariates, noise, lags and long tables."""

import functools

import numpy as np
import pytest
from covariate_rows import CHAINS, MIXTURES, ROWS
from numpy.testing import assert_allclose
from scipy.special import softmax

import emzoo
from emzoo.plots import kinds_for

pytestmark = pytest.mark.slow
every_model = pytest.mark.parametrize("name", ROWS)


@functools.cache
def data_of(name):
    """With a tenth of y missing."""
    (table,) = ROWS[name].data()
    return table.assign(y=table["y"].mask(np.random.default_rng(0).random(len(table)) < 0.1))


@functools.cache
def fitted(name):
    return emzoo.fit(ROWS[name].model, data_of(name), init=ROWS[name].wrong)


@every_model
def test_the_likelihood_is_scipys_and_never_falls(name):
    fit = fitted(name)
    assert fit.converged and np.diff(fit.history).min() > -1e-7
    assert_allclose(fit.log_prob(data_of(name)), ROWS[name].log_prob(fit.params, data_of(name)), atol=1e-8)
    assert fit.log_likelihood == pytest.approx(fit.log_prob().sum())


@every_model
def test_the_default_search_and_pyros_optimisers_agree_with_em(name):
    row, data, best = ROWS[name], data_of(name), fitted(name).log_likelihood
    assert emzoo.fit(row.model, data).log_likelihood > best - 1e-3
    mle, ours, pyros = (
        emzoo.fit(row.model, data, method=x, init=row.truth) for x in ("mle", "map-em", "map")
    )
    assert mle.log_likelihood == pytest.approx(best, abs=1e-3)
    assert pyros.history[-1] == pytest.approx(ours.history[-1], abs=1e-3)
    assert ours.log_likelihood > best - 1, "the priors are weak"


@every_model
def test_a_saved_fit_answers_alike_and_both_are_drawn(name, tmp_path):
    fit = fitted(name)
    fit.save(tmp_path / "fit")
    loaded = emzoo.load(tmp_path / "fit")
    assert loaded.model == fit.model
    assert loaded.augment(data_of(name)).equals(fit.augment())
    for each in fit, loaded:
        assert all(site in each.summary() for site in ROWS[name].truth)
        assert all(each.plot(kind=kind).axes for kind in kinds_for(each)[:-2])


@every_model
def test_samples_follow_the_fitted_model(name):
    row, fit, n = ROWS[name], fitted(name), 3000
    if name in MIXTURES:
        (drawn,) = row.draw(fit, n, *row.data(n, seed=3))
    else:
        drawn = row.data(n // 5, seed=3)[0].assign(id=0, t=np.arange(n))
        steps = fit.sample(n, drawn) if row.model.covariates else fit.sample(n)
        drawn[list(fit.model.names)] = np.asarray(steps)
    again = emzoo.fit(row.model, drawn, init=fit.params)
    # Wilks: twice the gain is chi-squared on n_params degrees of freedom.
    gain = again.log_likelihood - fit.log_prob(drawn).sum()
    assert 0 < 2 * gain < fit.n_params + 6 * np.sqrt(2 * fit.n_params)


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_tables_states_come_in_its_own_order(name):
    fit, table, lags = fitted(name), data_of(name), ROWS[name].model.lags
    paths, logs = ROWS[name].posterior(fit.params, table)
    scored = table[table["t"] >= lags]
    places = scored["id"], scored["t"] - lags
    found = fit.augment()
    assert found.index.equals(scored.index)
    assert_allclose(found["probability_1"], (softmax(logs, 1) @ paths)[places], atol=1e-8)
    assert_allclose(fit.predict_proba(table)[:, 1], found["probability_1"])
    assert fit.predict().tolist() == found["label"].tolist() == paths[logs.argmax(1)][places].tolist()
