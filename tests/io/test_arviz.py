"""The export to ArviZ, and leave-one-out. These run under ArviZ 0.23 and 1.x alike."""

import dataclasses

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import emzoo
from emzoo import models
from emzoo.io import arviz_export
from emzoo.io.arviz_export import loo

IS_OLD = az.__version__.startswith("0.")
FAITHFUL = emzoo.datasets.load("faithful")[:60]
COUNTS, FREQUENCIES = np.arange(6.0), np.array([9, 14, 11, 0, 4, 2])
ONE_RATE = models.PoissonMixture(1, prior_shape=2.0, prior_rate=1.0)


def elpd(exported):
    return float(getattr(az.loo(exported), "elpd_loo" if IS_OLD else "elpd"))


def few_draws(fit):
    return dataclasses.replace(fit, draws={name: x[:, :50] for name, x in fit.draws.items()})


@pytest.fixture(scope="module")
def fit():
    return emzoo.fit(models.GaussianMixture(2), FAITHFUL, method="vb", starts=4)


@pytest.fixture(scope="module")
def exported(fit):
    return fit.to_arviz()


@pytest.fixture(scope="module")
def weighted():
    return emzoo.fit(ONE_RATE, COUNTS, sample_weight=FREQUENCIES, method="vb")


@pytest.mark.slow
def test_dimensions_are_named_and_labelled(exported):
    posterior = exported["posterior"]
    assert posterior["weights"].dims == ("chain", "draw", "component")
    assert posterior["covariances"].dims[2:] == ("component", "column", "other_column")
    assert exported["posterior_predictive"]["x"].dims == ("chain", "draw", "row", "column")
    assert_array_equal(exported["observed_data"]["x"].sel(column="waiting"), FAITHFUL["waiting"])


def test_the_pointwise_likelihood_sums_out_the_latent(exported):
    draw = {name: exported["posterior"][name].values[0, 7] for name in ("weights", "means", "covariances")}
    density = sum(
        w * stats.multivariate_normal(m, c).pdf(FAITHFUL) for w, m, c in zip(*draw.values(), strict=True)
    )
    assert_allclose(exported["log_likelihood"]["x"].values[0, 7], np.log(density), rtol=1e-9)


def test_each_replicate_comes_from_its_own_draw(exported):
    posterior = exported["posterior"]
    expected = (
        (posterior["weights"] * posterior["means"]).sum("component").sel(column="waiting").values.ravel()
    )
    found = exported["posterior_predictive"]["x"].sel(column="waiting").mean("row").values.ravel()
    line = stats.linregress(expected, found)
    assert line.slope == pytest.approx(1, abs=4 * line.stderr)
    assert found.mean() == pytest.approx(
        expected.mean(), abs=4 * (found - expected).std() / len(found) ** 0.5
    )


@pytest.mark.slow
def test_summary_loo_and_compare_work(fit, exported):
    row = az.summary(exported, var_names=["means"], round_to=4).loc["means[1, waiting]"]
    assert row["mean"] == pytest.approx(fit.params["means"][1, 1], abs=0.2 * row["sd"])
    assert elpd(exported) == pytest.approx(loo(fit)[0])
    single = emzoo.fit(models.GaussianMixture(1), FAITHFUL, method="vb").to_arviz()
    assert list(az.compare({"one": single, "two": exported}).index) == ["two", "one"]


def test_trace_and_predictive_plots_draw_the_export(exported):
    az.plot_trace(exported, var_names=["weights"])
    heights = [line.get_ydata() for axes in plt.gcf().axes for line in axes.lines]
    assert any(np.array_equal(y, exported["posterior"]["weights"].values[0, :, 0]) for y in heights)
    (az.plot_ppc(exported, num_pp_samples=5) if IS_OLD else az.plot_ppc_dist(exported, num_samples=5))
    assert sum(len(axes.lines) for axes in plt.gcf().axes) > 5
    plt.close("all")


@pytest.mark.slow
def test_loo_of_a_weighted_table_is_the_exact_one_of_its_repeated_rows(weighted):
    rows = COUNTS.repeat(FREQUENCIES)
    # Given the other rows the rate is gamma, so the row left out is negative binomial.
    exact = stats.nbinom.logpmf(rows, 2 + rows.sum() - rows, len(rows) / (len(rows) + 1))
    total, error = loo(weighted)
    assert total == pytest.approx(exact.sum(), abs=0.2)
    assert error == pytest.approx(len(rows) ** 0.5 * exact.std(ddof=1), rel=0.03)
    exported = weighted.to_arviz()
    assert elpd(exported) == pytest.approx(total)
    assert_array_equal(exported["observed_data"]["counts"], rows)
    copies = exported["posterior_predictive"]["counts"].values[0]
    assert (copies[:, 0] != copies[:, 1]).mean() > 0.5


def test_fractional_weights_are_no_rows_to_leave_out():
    found = emzoo.fit(ONE_RATE, COUNTS, sample_weight=FREQUENCIES / 4, method="vb")
    with pytest.raises(emzoo.DataError, match="whole numbers"):
        loo(found)
    with pytest.warns(emzoo.FitWarning, match="fractional"):
        assert "log_likelihood" not in found.to_arviz()


def test_a_row_with_nothing_observed_is_dropped(fit):
    incomplete = FAITHFUL.astype(float)
    incomplete.iloc[3], incomplete.iloc[0, 1] = np.nan, np.nan
    exported = few_draws(fit).to_arviz(incomplete)
    assert_array_equal(exported["observed_data"]["x"], incomplete.drop(index=3))
    assert_array_equal(np.isnan(exported["posterior_predictive"]["x"][0, 0]), incomplete.drop(index=3).isna())
    assert exported["log_likelihood"].sizes["row"] == 59 and np.isfinite(elpd(exported))


def test_long_data_stay_within_the_memory_limit(fit, monkeypatch):
    whole = loo(fit)
    monkeypatch.setattr(arviz_export, "MOST_CELLS", 120 * 250)
    exported = fit.to_arviz()
    assert exported["posterior_predictive"]["x"].size <= 120 * 250
    assert exported["posterior"].sizes["draw"] == exported["log_likelihood"].sizes["draw"] == 250
    with pytest.warns(emzoo.FitWarning, match="too long"):
        assert "log_likelihood" not in fit.to_arviz(pd.concat([FAITHFUL] * 2))
    monkeypatch.setattr(arviz_export, "MOST_CELLS", 8 * 1000 * 25)
    assert loo(fit) == pytest.approx(whole)


def test_a_fit_without_its_data_exports_the_posterior_and_says_so(fit):
    with pytest.warns(emzoo.FitWarning, match="Pass them"):
        exported = dataclasses.replace(fit, task=None, data=None).to_arviz()
    assert "posterior" in exported and "log_likelihood" not in exported


def test_a_point_estimate_is_refused():
    with pytest.raises(emzoo.ModelError, match="'vb', 'exact', 'svi' or 'nuts'"):
        emzoo.fit(ONE_RATE, COUNTS).to_arviz()


@pytest.mark.parametrize(
    ("method", "options"), [("exact", {}), ("svi", {"max_iter": 5}), ("nuts", {"max_iter": 10})]
)
@pytest.mark.slow
def test_every_posterior_exports(method, options):
    found = few_draws(emzoo.fit(models.PoissonMixture(2), [0, 1, 9, 12, 2], method=method, **options))
    exported = found.to_arviz()
    assert_array_equal(exported["posterior"]["rates"], found.draws["rates"])
    assert_allclose(exported["log_likelihood"]["counts"], found.pointwise_log_likelihood())
    assert exported["posterior_predictive"]["counts"].shape == exported["log_likelihood"]["counts"].shape


ANSWERS = pd.DataFrame({"km/h": list("aabbab") * 2, "age": np.arange(12.0) ** 2})
RATINGS = pd.DataFrame({"item": [0, 0, 1, 1, 2, 3, 3], "rater": list("pqpqpqp"), "rating": list("xxyyxyx")})
SEQUENCES = [FAITHFUL[:9], FAITHFUL[9:15], FAITHFUL[15:30]]
ZOO = [
    (models.ThreeCoin(3), [0, 3, 3, 1], "pi", (), 4),
    (models.DirichletProcessMixture(3, "tied-diag"), FAITHFUL, "weights", ("component",), 60),
    (models.LatentClass(2, {"age": "normal"}), ANSWERS, "km|h_probs", ("component", "km|h_category"), 12),
    (models.RegressionMixture(2), FAITHFUL, "slopes", ("component", "predictor"), 60),
    (models.DawidSkene(), RATINGS, "confusion", ("rater", "true_class", "rating_given"), 4),
    (models.HiddenMarkov(2), SEQUENCES, "transitions", ("component", "next_component"), 3),
]


@pytest.mark.parametrize(("model", "data", "site", "axes", "units"), ZOO, ids=[case[0].name for case in ZOO])
@pytest.mark.slow
def test_zoo_models_export(model, data, site, axes, units):
    found = few_draws(emzoo.fit(model, data, method="vb", starts=1, max_iter=10))
    exported = found.to_arviz()
    assert exported["posterior"][site].dims[2:] == axes
    (logs,) = exported["log_likelihood"].data_vars.values()
    assert logs.sizes["row"] == units
    assert_allclose(logs, found.pointwise_log_likelihood())
    for name, observed in exported["observed_data"].data_vars.items():
        assert_array_equal(np.isnan(exported["posterior_predictive"][name][0, 0]), np.isnan(observed))


def test_a_single_sequence_has_no_loo():
    found = emzoo.fit(models.HiddenMarkov(2), FAITHFUL, method="vb", starts=1, max_iter=5)
    with pytest.raises(emzoo.DataError, match="at least two"):
        loo(found)


def test_a_function_whose_rows_cannot_be_split_exports_with_plain_names():
    def program(counts):
        rates = pyro.sample("rates", dist.Gamma(torch.ones(2), 0.2).to_event(1))
        with pyro.plate("rows", 6):
            pyro.sample("y", dist.Poisson(rates[torch.arange(6) % 2]), obs=counts)

    found = few_draws(emzoo.fit(program, COUNTS, method="vb"))
    exported = found.to_arviz()
    assert exported["posterior"]["rates"].dims == ("chain", "draw", "rates_dim_0")
    expected = stats.poisson.logpmf(COUNTS, np.tile(found.draws["rates"], 3))
    assert_allclose(exported["log_likelihood"]["y"], expected)
    assert loo(found)[0] == pytest.approx(elpd(exported))


def test_select_by_loo_finds_two_groups():
    chosen = emzoo.select(
        [models.GaussianMixture(k) for k in (1, 2)], FAITHFUL, by="loo", method="vb", starts=4
    )
    assert chosen.best.model.k == 2
    assert (chosen.table["loo"] < chosen.table["log_likelihood"]).all()


@pytest.mark.skipif(not IS_OLD, reason="ArviZ 1.x has only the log scale")
@pytest.mark.parametrize("scale", ["deviance", "negative_log"])
def test_loo_does_not_follow_arvizs_own_scale(weighted, scale):
    expected = loo(weighted)
    with az.rc_context({"stats.ic_scale": scale}):
        assert loo(weighted) == expected


def test_a_row_that_the_posterior_hangs_on_is_reported():
    counts = np.resize([1.0, 0, 2], 12)
    calm = emzoo.select([ONE_RATE], counts, by="loo", method="vb")
    assert calm.table["pareto_k"][0] < 0.5 and not calm.best.findings
    counts[7] = 150
    with pytest.warns(emzoo.FitWarning, match="pareto-k.*row 7"):
        found = emzoo.select([ONE_RATE], counts, by="loo", method="vb")
    assert found.table["pareto_k"][0] > 0.7 and "pareto-k" in found.table["findings"][0]


def test_equal_sampling_weights_are_plain_rows():
    weights = {"sample_weight": np.full(6, 40.0), "weight_type": "sampling"}
    plain, sampled = (emzoo.fit(ONE_RATE, COUNTS, method="vb", **each) for each in ({}, weights))
    assert loo(sampled) == pytest.approx(loo(plain))
