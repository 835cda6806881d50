"""Formulas and covariates against the optima of flexmix, pscl, poLCA and depmixS4, and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from covariate_rows import ROWS
from numpy.testing import assert_allclose

import emzoo
from emzoo import DataError, ModelError
from emzoo.datasets import load
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass, RegressionMixture, ZeroInflatedPoisson

STUDENTS, VOTERS, SPEED = load("biochemists-full"), load("election-party"), load("speed")
CASES = {
    "sleepstudy_growth_k3": (
        RegressionMixture(3, "reaction ~ days", group="subject"),
        load("sleepstudy"),
        -873.047631,
        11,
    ),
    "biochemists_poisson_regression_k2": (
        RegressionMixture(2, "articles ~ .", "poisson"),
        STUDENTS,
        -1561.070871,
        13,
    ),
    "tribolium_binomial_regression_k2": (
        RegressionMixture(2, "remaining ~ species", "binomial", trials="total"),
        load("tribolium"),
        -80.567513,
        7,
    ),
    "tone_experts_k2": (
        RegressionMixture(2, "tuned ~ stretchratio", covariates="~ stretchratio"),
        load("tone"),
        145.650315,
        8,
    ),
    "biochemists_zip_regression": (
        ZeroInflatedPoisson("articles ~ .", covariates="~ ."),
        STUDENTS,
        -1604.772853,
        12,
    ),
    "election_party_k3": (LatentClass(3, covariates="~ party"), VOTERS, -20609.272809, 112),
    "election_party_complete_k3": (LatentClass(3, covariates="~ party"), VOTERS.dropna(), -16222.323348, 112),
    "speed_hmm_pacc_k2": (
        HiddenMarkov(2, covariates="~ pacc", sequence="series"),
        SPEED.drop(columns="corr"),
        -38.121898,
        9,
    ),
    "speed_hmm_pacc_one_sequence_k2": (
        HiddenMarkov(2, covariates="~ pacc"),
        SPEED[["rt", "pacc"]],
        -44.199479,
        9,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_default_settings_reach_the_best_known_optimum(name):
    model, table, log_likelihood, n_params = CASES[name]
    fit = emzoo.fit(model, table)
    assert (fit.log_likelihood, fit.n_params) == (pytest.approx(log_likelihood, abs=0.01), n_params)


@pytest.mark.slow
def test_count_regressions_are_those_of_statsmodels():
    y, x = STUDENTS["articles"], sm.add_constant(STUDENTS[["kid5", "ment"]])
    peer = sm.NegativeBinomial(y, x).fit(method="newton", disp=False)
    fit = emzoo.fit(RegressionMixture(1, "articles ~ kid5 + ment", "negative-binomial"), STUDENTS)
    assert_allclose([*fit.params["coefficients"][0], *1 / fit.params["dispersions"]], peer.params, rtol=1e-3)
    assert_allclose(fit.standard_errors()["coefficients"][0], peer.bse[:3], rtol=1e-3)
    peer = sm.ZeroInflatedPoisson(y, x, x).fit(maxiter=500, gtol=1e-7, disp=False)
    fit = emzoo.fit(ZeroInflatedPoisson("articles ~ kid5 + ment", covariates="~ kid5 + ment"), STUDENTS)
    assert_allclose(
        [*fit.params["zero_coefficients"], *fit.params["count_coefficients"]], peer.params, atol=1e-3
    )


@pytest.mark.slow
def test_one_state_with_lags_is_a_vector_autoregression():
    series = load("geyser")
    fit, peer = emzoo.fit(HiddenMarkov(1, lags=2), series), sm.tsa.VAR(series.to_numpy()).fit(2)
    assert_allclose(np.r_[fit.params["intercepts"], fit.params["ar"][0]], peer.params, rtol=1e-6)
    assert (fit.log_likelihood, fit.n_rows) == (pytest.approx(peer.llf), len(series) - 2)
    both = fit.augment([series[:5], series[5:9]])
    assert both.index.tolist() == [(0, 2), (0, 3), (0, 4), (1, 7), (1, 8)]


@pytest.mark.slow
def test_a_long_table_takes_labels_by_row_and_weights_by_sequence():
    (table,) = ROWS["driven"].data(40)
    model, labels = ROWS["driven"].model, (table["y"] > 2).astype(int)
    weights = 1 + table["id"] % 3
    fit = emzoo.fit(model, table, labels=labels, sample_weight=weights)
    expected = [np.average(table["y"], weights=weights * (labels == j)) for j in range(2)]
    assert_allclose(fit.params["means"][:, 0], expected)


@pytest.mark.parametrize(
    "times", [["2024-01-31", "2023-12-01", "2024-01-02"], ["2024Q3", "2023Q4", "2024Q1"], [10, 2, 9.5]]
)
def test_times_put_the_steps_in_order(times):
    table = pd.DataFrame({"y": [3.0, 1, 2], "t": times})
    assert HiddenMarkov(1, time="t").bind(table).encode(table)[0].flatten().tolist() == [1, 2, 3]


def test_the_noise_takes_its_box_from_the_rows_that_count():
    x = np.array([[0, 1], [2, np.nan], [1, 5], [90, 90.0]])
    assert GaussianMixture(1, noise=True).bind(x, sample_weight=np.array([1, 1, 1, 0])).bounds == (
        (0, 1),
        (2, 5),
    )


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (
            HiddenMarkov(1, sequence="id", time="t"),
            {"t": [0, 1, 2, 0, 1, 1]},
            "Row 5 repeats the time 1 of 't'",
        ),
        (HiddenMarkov(1, time="t"), {}, "Row 3 repeats .* sequence="),
        (HiddenMarkov(1, time="t"), {"t": [f"{d}/2/2024" for d in range(1, 7)]}, "order is not certain"),
        (HiddenMarkov(1, sequence="id"), {"id": [0, 0, None, 1, 1, 1]}, "Row 2 lacks its 'id'"),
        (HiddenMarkov(1, lags=3, sequence="id"), {}, "no more steps than lags"),
        (
            HiddenMarkov(2, covariates="~ t"),
            {"t": [0, np.nan, 1, 2, 3, 4]},
            "covariate 't' is missing .* row 1",
        ),
        (LatentClass(2, covariates="~ age"), {}, "covariates names the column 'age'"),
        (LatentClass(2, covariates="~ id + t + y"), {}, "none is left"),
        (GaussianMixture(2, covariates="~ t + u"), {"u": lambda x: 2 * x["t"]}, "collinear"),
        (
            RegressionMixture(2, "y ~ 1", covariates="~ t", group="id"),
            {},
            "row 1 differ from others of its 'id'",
        ),
    ],
)
def test_bad_data_are_named(model, change, message):
    table = pd.DataFrame({"id": [0, 0, 0, 1, 1, 1], "t": [0, 1, 2] * 2, "y": [0.3, 1.2, 0.7, 2.1, 1.6, 0.1]})
    with pytest.raises(DataError, match=message):
        emzoo.fit(model, table.assign(**change))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RegressionMixture(2, family="poisson"), "family needs formula"),
        (lambda: RegressionMixture(2, "y ~ x", "gamma"), "no family 'gamma'"),
        (lambda: LatentClass(2, covariates=["age"]), "covariates must be text"),
        (lambda: LatentClass(2, covariates="y ~ age"), "nothing before ~"),
        (lambda: HiddenMarkov(2, "poisson", lags=1), "lags applies only"),
        (lambda: HiddenMarkov(2, {"y": "gamma"}), "no emission 'gamma'"),
        (lambda: HiddenMarkov(2, {"y": "poisson"}, covariates="~ y"), "both"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ModelError, match=message):
        make()
