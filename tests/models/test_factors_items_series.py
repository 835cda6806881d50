"""Factor, item-response and state-space models: known optima, other libraries, units and bad input."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.decomposition import FactorAnalysis as PeerFactorAnalysis
from statsmodels.tsa.statespace.structural import UnobservedComponents

import emzoo
from emzoo import DataError, ModelError
from emzoo.datasets import load
from emzoo.models import FactorAnalysis, FactorMixture, ItemResponse, LocalLevel, StateSpace

SCORES, ANSWERS, CRABS = load("holzinger-swineford"), load("lsat6"), load("crabs").iloc[:, 2:]
NILE = load("nile").set_index("year")["flow"]

# The best known optima, which lavaan 0.6-14, scikit-learn 1.9.1, statsmodels 0.15.0 and mirt 1.41 also reach.
OPTIMA = {
    "three factors": (FactorAnalysis(3), SCORES, -3706.540533, 42),
    "missing cells": (FactorAnalysis(1), load("airquality"), -2329.795178, 12),
    "one component": (FactorAnalysis(1, "spherical"), CRABS, -1724.745582, 11),
    "two components": (FactorAnalysis(2, "spherical"), CRABS, -1665.556781, 15),
    "level": (LocalLevel(1000, 1e6), NILE, -640.380540, 2),
    "2pl": (ItemResponse(), ANSWERS, -2466.653377, 10),
    "graded with two answers": (ItemResponse("graded"), ANSWERS, -2466.653377, 10),
    "mixture of one": (FactorMixture(1, 3), SCORES, -3706.540533, 42),
}


@pytest.mark.parametrize("name", OPTIMA)
@pytest.mark.slow
def test_default_settings_reach_the_known_optimum(name):
    model, data, best, n_params = OPTIMA[name]
    fit = emzoo.fit(model, data)
    assert fit.log_likelihood == pytest.approx(best, abs=1e-3)
    assert (fit.n_params, fit.converged, fit.findings) == (n_params, True, [])


def test_the_factors_are_scikit_learns():
    peer = PeerFactorAnalysis(3, tol=1e-11, max_iter=20_000, svd_method="lapack").fit(SCORES)
    fit = emzoo.fit(FactorAnalysis(3), SCORES)
    signs = np.sign((peer.components_.T * fit.params["loadings"]).sum(0))
    assert_allclose(fit.params["loadings"], peer.components_.T * signs, atol=1e-3)
    assert_allclose(fit.predict(), peer.transform(SCORES) * signs, atol=1e-3)


@pytest.mark.slow
def test_probabilistic_pca_has_its_closed_form_with_more_columns_than_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 2)) @ rng.normal(size=(2, 40)) + rng.normal(size=(12, 40))
    fit, values = emzoo.fit(FactorAnalysis(2, "spherical"), x), np.linalg.eigvalsh(np.cov(x.T, ddof=0))[::-1]
    assert fit.params["noise_variance"] == pytest.approx(values[2:].mean(), rel=1e-5)
    assert_allclose((fit.params["loadings"] ** 2).sum(0), values[:2] - values[2:].mean(), rtol=1e-4)


@pytest.mark.slow
def test_zero_loadings_make_a_confirmatory_model():
    pattern = np.where(np.repeat(np.eye(3), 3, axis=0), np.nan, 0)
    whole = emzoo.fit(FactorAnalysis(3), SCORES, fixed={"loadings": pattern})
    parts = [emzoo.fit(FactorAnalysis(1), SCORES.iloc[:, i : i + 3]) for i in (0, 3, 6)]
    assert whole.log_likelihood == pytest.approx(sum(x.log_likelihood for x in parts), abs=1e-4)
    assert whole.n_params == 27


def test_the_level_is_statsmodels_with_gaps_at_both_ends():
    flow = NILE.astype(float).mask((NILE.index < 1878) | (NILE.index > 1967) | (NILE.index % 9 == 0))
    fit, peer = emzoo.fit(LocalLevel(1000, 1e6), flow), UnobservedComponents(flow.to_numpy(), "llevel")
    peer.ssm.initialize_known([1000.0], [[1e6]])
    peer.loglikelihood_burn = 0
    found, table = peer.smooth([fit.params["noise_variance"], fit.params["level_variance"]]), fit.augment()
    assert fit.log_likelihood == pytest.approx(found.llf) and fit.n_rows == flow.count()
    assert table.index.equals(flow.index)
    assert_allclose(table["level"], found.smoothed_state[0])
    assert_allclose(table["level_sd"] ** 2, found.smoothed_state_cov[0, 0])
    assert_allclose(fit.forecast(3), found.forecast(3))


@pytest.mark.slow
def test_the_default_start_is_as_good_as_diffuse():
    # Durbin and Koopman (2001), section 2.10.3.
    params = emzoo.fit(LocalLevel(), NILE).params
    assert (params["noise_variance"], params["level_variance"]) == pytest.approx((15099, 1469.1), rel=0.01)


@pytest.mark.slow
def test_each_series_is_forecast_from_its_own_end():
    series = [NILE[:70].to_frame(), NILE[70:].to_frame()]
    fit = emzoo.fit(StateSpace(1), series)
    ends, decay = fit.predict()[[69, 99]], fit.params["transition"][0, 0] ** np.arange(1, 4)
    assert_allclose(fit.forecast(3), ends[:, None] * decay[:, None])


@pytest.mark.parametrize(
    ("model", "data", "scales"),
    [
        (FactorAnalysis(3), SCORES, 10.0 ** np.arange(-8, 10, 2)),
        (FactorAnalysis(2, "spherical"), CRABS, np.full(5, 1e-7)),
        (FactorMixture(1, 1), CRABS, np.array([1e6, 1, 1e-6, 1, 1])),
        (LocalLevel(), NILE.to_frame(), np.array([1e-9])),
        (StateSpace(1), load("airquality"), np.array([1e5, 1, 1e-4, 1])),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
@pytest.mark.parametrize("method", ["em", "map-em"])
@pytest.mark.slow
def test_units_change_nothing(model, data, scales, method):
    first, second = (emzoo.fit(model, x, method=method) for x in (data, (data + 1e4) * scales))
    jacobian = data.count().to_numpy() @ np.log(scales)
    assert second.log_likelihood + jacobian == pytest.approx(first.log_likelihood, abs=1e-3)
    assert second.n_params == first.n_params


@pytest.mark.slow
def test_reversing_an_item_only_turns_its_curve():
    first, second = (emzoo.fit(ItemResponse(), x) for x in (ANSWERS, ANSWERS.assign(q2=1 - ANSWERS["q2"])))
    assert_allclose(
        second.params["discriminations"], first.params["discriminations"] * [1, -1, 1, 1, 1], 1e-3
    )
    assert_allclose(second.params["difficulties"], first.params["difficulties"], 1e-3)
    assert_allclose(first.params["difficulties"], [-3.3588, -1.3701, -0.2797, -1.8664, -3.1259], atol=1e-3)


@pytest.mark.slow
def test_difficulties_can_be_fixed_or_started_from():
    anchors = [-3, np.nan, np.nan, np.nan, -3]
    fit = emzoo.fit(ItemResponse(), ANSWERS, fixed={"difficulties": anchors})
    slopes, places = fit.params["discriminations"], fit.params["difficulties"]
    assert fit.n_params == 8 and places[[0, 4]].tolist() == [-3, -3]
    assert_allclose(expit(slopes * places + fit.params["intercepts"]), 0.5)
    free = emzoo.fit(ItemResponse(), ANSWERS, init={"discriminations": slopes, "difficulties": places})
    assert free.log_likelihood == pytest.approx(OPTIMA["2pl"][2], abs=1e-3)


@pytest.mark.parametrize(
    ("answers", "categories"),
    [
        ([1, 2], None),
        ([False, True], None),
        (["No", "Yes"], None),
        (["incorrect", "correct"], None),
        (["never", "sometimes", "always"], None),
        (["z", "m", "a"], ("z", "y", "m", "a")),
    ],
)
def test_answers_are_read_from_low_to_high(answers, categories):
    codes = np.arange(18).reshape(3, 6).T % len(answers)
    table = pd.DataFrame(np.array(answers)[codes[::-1]])
    model = ItemResponse("graded", categories=categories).bind(table)
    assert model.answers == (tuple(answers),) * 3
    assert_allclose(model.encode(table)[0], codes[::-1])


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (FactorAnalysis(9), SCORES, "9 factors are too many for 9 columns"),
        (FactorMixture(2, 5), CRABS, "5 factors are too many for 5 columns"),
        (FactorAnalysis(1), NILE, "only one"),
        (FactorAnalysis(1), SCORES.assign(c=2.0), "'c' is constant"),
        (FactorMixture(2), CRABS.assign(male=np.arange(200) % 2), "'male' has only 2 distinct values"),
        (ItemResponse(), load("election"), "'moralg' has the answers 1, 2, 3, 4.*graded"),
        (ItemResponse(), ANSWERS.assign(q6=1), "same answer in column 'q6'"),
        (ItemResponse(), ANSWERS.iloc[:, :2], "at least 3 items"),
        (ItemResponse(), ANSWERS.replace({0: "A", 1: "B"}), "order is not known"),
        (ItemResponse("graded"), SCORES, "different answers; the limit is 20"),
        (LocalLevel(), [1.0, np.nan, 2.0], "Only 2 step"),
        (LocalLevel(), np.ones(9), "ever changes"),
        (LocalLevel(), load("nile"), "takes 1 column"),
    ],
)
def test_unfit_data_are_refused(model, data, message):
    with pytest.raises(DataError, match=message):
        emzoo.fit(model, data)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (FactorAnalysis, {"k": 2, "noise": "full"}, "diag or spherical"),
        (FactorMixture, {"k": 2, "factors": 0}, "factors is 0"),
        (ItemResponse, {"kind": "3pl"}, "2pl, 1pl, graded"),
        (ItemResponse, {"categories": [1, 2, 3]}, "the two answers"),
        (LocalLevel, {"initial_variance": -1}, "positive"),
        (LocalLevel, {"initial_mean": np.nan}, "finite"),
        (StateSpace, {"k": 21}, "at most 20"),
    ],
)
def test_bad_settings_are_refused(kind, settings, message):
    with pytest.raises(ModelError, match=message):
        kind(**settings)
