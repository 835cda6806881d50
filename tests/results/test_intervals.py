import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import expit, logit
from torch.distributions import constraints

import emzoo
from emzoo.models import GaussianMixture, PoissonMixture

RANDOM = np.random.default_rng(0)
X = np.c_[np.ones(200), RANDOM.normal(size=200)]
COUNTS, WINS = RANDOM.poisson(np.exp(X @ [0.3, 0.5])), RANDOM.binomial(1, expit(X @ [-0.4, 1]))
Z = stats.norm.ppf(0.95) * np.array([-1, 1])


def regressions(x, counts, wins):
    a, b = pyro.param("a", torch.zeros(2)), pyro.param("b", torch.zeros(2))
    with pyro.plate("rows", len(x)):
        pyro.sample("counts", dist.Poisson((x @ a).exp()), obs=counts)
        pyro.sample("wins", dist.Bernoulli(logits=x @ b), obs=wins)


def coin(y):
    p = pyro.sample("p", dist.Beta(1.0, 1.0))
    pyro.deterministic("odds", p / (1 - p))
    pyro.deterministic("logit", p.logit())
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(p), obs=y)


def test_a_rare_events_interval_is_the_logits():
    found = emzoo.fit(coin, np.arange(40.0) == 0).intervals(0.9, "wald")
    logits = logit(1 / 40) + Z * np.sqrt(1 + 1 / 39)
    for name, expected in {"p": expit(logits), "odds": np.exp(logits), "logit": logits}.items():
        assert found[name] == pytest.approx(expected, rel=1e-3)


def test_variances_are_on_the_log_scale_and_covariances_are_not():
    fit = emzoo.fit(GaussianMixture(1), np.c_[X[:, 1], X[:, 1] + WINS][:12])
    found, (s,) = fit.intervals(0.9, "wald"), fit.params["covariances"]
    assert found["covariances"][0, 0, 0] == pytest.approx(s[0, 0] * np.exp(Z * np.sqrt(2 / 12)), rel=1e-3)
    error = np.sqrt((s[0, 0] * s[1, 1] + s[0, 1] ** 2) / 12)
    assert found["covariances"][0, 0, 1] == pytest.approx(s[0, 1] + Z * error, rel=1e-3)
    assert found["weights"].tolist() == [[1, 1]]


def test_an_interval_stays_between_any_bounds():
    def program(y):
        mean = pyro.param("mean", torch.tensor(2.5), constraint=constraints.interval(2.0, 3.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    found = emzoo.fit(program, [1.6, 3.6, 2.1, 3.1]).intervals(0.9, "wald")["mean"]
    assert found == pytest.approx(2 + expit(logit(0.6) + Z * 0.5 / 0.24), rel=1e-3)


def test_a_posterior_interval_has_equal_tails():
    fit = emzoo.fit(coin, np.arange(40.0) < 4, method="vb")
    assert fit.intervals(0.9)["p"] == pytest.approx(stats.beta(5, 37).interval(0.9), abs=0.01)
    assert fit.estimates(0.9).set_index("parameter").loc["p", "high"] == fit.intervals(0.9)["p"][1]


@pytest.mark.slow
def test_coefficients_and_ratios_agree_with_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    found = emzoo.fit(regressions, X, COUNTS, WINS).coefficients(0.9)
    assert found["kind"].tolist() == ["rate", "rate", "odds", "odds"]
    for kind, peer in {"rate": sm.Poisson(COUNTS, X), "odds": sm.Logit(WINS, X)}.items():
        own, peer = found[found["kind"] == kind], peer.fit(disp=False)
        assert own["error"].tolist() == pytest.approx(peer.bse, rel=1e-3)
        assert own["p_value"].tolist() == pytest.approx(peer.pvalues, rel=1e-2)
        assert own[["ratio_low", "ratio_high"]].to_numpy() == pytest.approx(
            np.exp(peer.conf_int(0.1)), rel=1e-3
        )


def test_a_saved_fit_keeps_its_tables(tmp_path):
    fit = emzoo.fit(regressions, X, COUNTS, WINS)
    fit.save(tmp_path / "fit")
    loaded = emzoo.load(tmp_path / "fit", regressions)
    pd.testing.assert_frame_equal(loaded.coefficients(), fit.coefficients())
    assert loaded.goodness() == pytest.approx(fit.goodness(), nan_ok=True)


def test_what_has_no_interval_says_why():
    fit, hard = (emzoo.fit(PoissonMixture(1), COUNTS, method=method) for method in ("em", "hard-em"))
    for options, cause in [
        ({"by": "sandwich"}, "wald, profile"),
        ({"by": "linear-response"}, "method='vb'"),
        ({"by": "posterior"}, "no posterior"),
        ({"level": 95}, "between 0"),
    ]:
        with pytest.raises(emzoo.ModelError, match=cause):
            fit.intervals(**options)
    assert hard.estimates().columns.tolist() == ["parameter", "estimate", "error", "low", "high"]
    assert hard.estimates()["low"].isna().all()
