"""The sandwich and the bootstrap."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import emzoo
from emzoo.models import GaussianMixture, HiddenMarkov, MixedModel, PoissonMixture, RegressionMixture

RANDOM = np.random.default_rng(0)
SCHOOL = np.arange(300) % 60
TABLE = pd.DataFrame({"x": RANDOM.normal(size=60)[SCHOOL], "school": [f"s{i}" for i in SCHOOL]})
TABLE["y"] = TABLE["x"] + RANDOM.normal(size=60)[SCHOOL] + TABLE["x"] * RANDOM.normal(size=300)


@pytest.fixture(scope="module")
def line():
    return emzoo.fit(RegressionMixture(1, formula="y ~ x"), TABLE)


@pytest.mark.slow
def test_the_sandwich_agrees_with_statsmodels(line):
    peer = pytest.importorskip("statsmodels.formula.api").ols("y ~ x", TABLE)
    assert_allclose(
        line.standard_errors("sandwich")["coefficients"][0], peer.fit(cov_type="HC0").bse, rtol=1e-4
    )
    plain = peer.fit(cov_type="cluster", cov_kwds={"groups": SCHOOL, "use_correction": False}).bse
    for cluster in "school", SCHOOL, TABLE["school"].iloc[::-1]:
        assert_allclose(
            line.standard_errors(cluster=cluster)["coefficients"][0], plain * (60 / 59) ** 0.5, 1e-4
        )
    assert_allclose(line.standard_errors("bootstrap", "school")["coefficients"][0], plain, rtol=0.1)


@pytest.mark.slow
def test_groups_cluster_by_a_column_of_the_long_table():
    table = TABLE.assign(town=SCHOOL // 4)
    means = table.groupby("town")["y"].mean()  # the design is balanced, so the estimate is their mean
    found = emzoo.fit(MixedModel("y ~ 1", "school"), table).standard_errors(cluster="town")
    assert found["coefficients"][0] == pytest.approx(means.sem(), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cluster": SCHOOL[:10]}, "10 values"),
        ({"cluster": "town"}, "no column 'town'"),
        ({"cluster": np.zeros(300)}, "only one"),
        ({"cluster": np.r_[SCHOOL[1:], np.nan]}, "Row 299"),
        ({"cluster": SCHOOL, "by": "information"}, "by='sandwich'"),
        ({"by": "profile"}, "information, sandwich"),
    ],
)
def test_bad_requests_say_why(line, options, cause):
    with pytest.raises((emzoo.DataError, emzoo.ModelError), match=cause):
        line.standard_errors(**options)


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_the_bootstrap_of_a_weighted_mean(weight_type):
    x, w = RANDOM.poisson(RANDOM.gamma(2, 2, 200)), RANDOM.integers(1, 6, 200)
    fit = emzoo.fit(PoissonMixture(1), x, sample_weight=w, weight_type=weight_type)
    squares = w if weight_type == "frequency" else w**2
    expected = (squares @ (x - np.average(x, weights=w)) ** 2) ** 0.5 / w.sum()
    assert fit.standard_errors("bootstrap")["rates"][0] == pytest.approx(expected, rel=0.07)
    assert np.ptp(fit.intervals(0.9, "bootstrap")["rates"]) == pytest.approx(2 * 1.645 * expected, rel=0.1)


@pytest.mark.slow
def test_the_bootstrap_keeps_the_labels():
    x = RANDOM.normal(size=200) + 12 * (np.arange(200) < 50)
    found = emzoo.fit(GaussianMixture(2), x).standard_errors("bootstrap")
    assert_allclose(found["means"][:, 0], [x[50:].std() / 150**0.5, x[:50].std() / 50**0.5], rtol=0.08)
    assert_allclose(found["weights"], (0.25 * 0.75 / 200) ** 0.5, rtol=0.08)


@pytest.mark.slow
def test_one_chain_is_simulated_and_has_no_sandwich(monkeypatch):
    monkeypatch.setattr("emzoo.inference.uncertainty.bootstrap.SLOW_REPLICATES", 50)
    states = np.arange(200) // 5 % 2
    fit = emzoo.fit(HiddenMarkov(2, "poisson"), RANDOM.poisson(3 + 27 * states))
    assert_allclose(fit.standard_errors("bootstrap")["rates"].ravel(), np.sqrt([0.03, 0.3]), rtol=0.3)
    with pytest.raises(emzoo.ModelError, match="all one"):
        fit.standard_errors("sandwich")
