"""`study`: its measures against sampling theory, and its replicates on models of every layout."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import emzoo
from emzoo import models
from emzoo.results.replicates import replicate
from emzoo.results.studies import StudyRecord
from emzoo.results.truth import known

X = np.random.default_rng(0).normal(size=600)
TABLE = pd.DataFrame({"x": X, "g": np.arange(600) % 60})
PAIR = {"weights": [0.7, 0.3], "means": [8.0, 0.0], "covariances": 1.0}
MIXED = {"coefficients": [1.0, 2.0], "random_covariance": 4.0, "variance": 0.25}


def location(x):
    mean = pyro.sample("mean", dist.Normal(0.0, 100.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mean, 2.0), obs=x)


def slope(x, y, counts):
    b, rate = pyro.sample("b", dist.Normal(0.0, 10.0)), pyro.sample("rate", dist.Gamma(1.0, 0.1))
    with pyro.plate("rows", len(x)):
        pyro.sample("counts", dist.Poisson(rate), obs=counts)
        pyro.sample("y", dist.Normal(b * x, 0.01), obs=y)


def drawn(model, truth, *data, n=None):
    return replicate(known(model, truth, data, {}, None), n, np.random.default_rng(0))


def test_the_measures_by_hand():
    rows = [("m", i, "a", 1.0, x, x - 1, x + w) for i, (x, w) in enumerate([(0.5, 1), (1.5, 2), (4.0, 4)])]
    cells = pd.DataFrame(
        rows, columns=["method", "replicate", "parameter", "truth", "estimate", "low", "high"]
    )
    runs = pd.DataFrame({"method": "m", "replicate": range(4), "held_out_loss": [1, 2, 3, np.nan]})
    runs = runs.assign(seconds=1.0, converged=[True, True, False, False], failure=[None, None, None, "why"])
    found = StudyRecord("model", 10, 0.95, cells, runs, []).table.loc["m"]
    expected = {"bias": 1, "bias_error": stats.sem([-0.5, 0.5, 3]), "rmse": (9.5 / 3) ** 0.5, "width": 3}
    expected |= {"coverage": 2 / 3, "held_out_loss": 2, "failures": 1 / 4, "unconverged": 1 / 3}
    assert_allclose(found[list(expected)], list(expected.values()))


@pytest.mark.slow
def test_a_normal_mean_has_its_textbook_error_width_and_loss():
    found = emzoo.study(location, {"mean": 3.0}, 25, ["em"], 60, by=["wald"], level=0.8)
    row = found.table.loc["em (wald)"]
    assert row["width"] == pytest.approx(2 * stats.norm.ppf(0.9) * 0.4, rel=1e-4)
    assert abs(found.parameters["bias"].iloc[0]) < 4 * row["bias_error"]
    for name, expected in {"rmse": 0.4, "coverage": 0.8, "held_out_loss": 1 / 50}.items():
        assert row[name] == pytest.approx(expected, abs=4 * row[f"{name}_error"])
    assert row["bias_error"] == pytest.approx(0.4 / 60**0.5, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("covariates", [None, "~ x"])
def test_labels_follow_a_truth_that_is_out_of_order(covariates):
    truth = {"membership": [[0, 1]], "means": [8.0, 0.0], "covariances": 1.0} if covariates else PAIR
    model = models.GaussianMixture(2, covariates=covariates)
    found = emzoo.study(model, truth, TABLE[["x"]] if covariates else 600, ["em"], 2, by="wald")
    assert (found.parameters["rmse"] < 0.4).all()


@pytest.mark.slow
def test_a_study_repeats_with_its_seed_leaves_fixed_cells_out_and_shows_itself(tmp_path):
    first, again, other = (
        emzoo.study(
            models.GaussianMixture(2), PAIR, 80, "vb", 2, seed, by="posterior", fixed={"covariances": 1}
        )
        for seed in (1, 1, 2)
    )
    assert first.estimates.equals(again.estimates) and not first.estimates.equals(other.estimates)
    assert set(first.estimates["parameter"]) == {"weights[0]", "weights[1]", "means[0, 0]", "means[1, 0]"}
    assert "2 replicates of 80 rows" in str(first) and len(first.plot().axes) == 4 + 4
    assert first.to_html(tmp_path / "a.html") == (tmp_path / "a.html").read_text()


@pytest.mark.slow
def test_a_replicate_that_lacks_a_category_still_has_every_parameter():
    truth = {"weights": [1.0], "a_probs": [[0.5, 0.5 - 1e-9, 1e-9]], "b_probs": [[0.3, 0.7]]}
    found = emzoo.study(models.LatentClass(1), truth, 30, ["vb"], 2, by="posterior")
    assert found.table["failures"].item() == 0
    assert found.parameters.loc[("vb (posterior)", "a_probs[0, 2]"), "bias"] == pytest.approx(
        1.1 / 33.3, 0.01
    )


@pytest.mark.slow
def test_fits_that_fail_are_counted_and_their_cause_is_shown():
    found = emzoo.study(models.GaussianMixture(2), PAIR, 2, ["em"], 2)
    assert found.table.loc["em", "failures"] == 1 and "em failed on replicate 0" in str(found)
    assert len(found.plot().axes) == 4


@pytest.mark.slow
def test_a_mixed_model_keeps_its_covariates_and_groups():
    (table,) = drawn(models.MixedModel("y ~ x", "g"), MIXED, TABLE)
    residuals = (table["y"] - 2 * TABLE["x"]).groupby(TABLE["g"])
    assert table[["x", "g"]].equals(TABLE)
    assert residuals.var().mean() == pytest.approx(0.25, rel=0.25)
    assert residuals.mean().var() == pytest.approx(4, rel=0.6)


@pytest.mark.slow
def test_each_sequence_sets_out_from_the_start():
    truth = {"start": [1.0, 0], "transitions": [[0, 1.0], [0, 1.0]], "means": [0, 100.0], "covariances": 1}
    (table,) = drawn(models.HiddenMarkov(2, sequence="g"), truth, TABLE[["g"]][:180] % 9)
    assert (table["y0"] < 50).equals(~table["g"].duplicated())


def test_a_functions_draws_go_to_the_arguments_that_it_observes():
    x, y, counts = (each.numpy() for each in drawn(slope, {"b": 3, "rate": 50}, X, n=900))
    assert_allclose(x, np.r_[X, X[:300]])
    assert_allclose(y, 3 * x, atol=0.06)
    assert counts.mean() == pytest.approx(50, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "truth", "n", "options", "words"),
    [
        (location, {"men": 1}, 9, {}, "Did you mean 'mean'"),
        (location, {}, 9, {}, "no value for 'mean'"),
        (location, [1.0], 9, {}, "truth must be"),
        (location, {"mean": 1}, 2.5, {}, "whole number"),
        (location, {"mean": 1}, 9, {"replicates": 0}, "replicates is 0"),
        (location, {"mean": 1}, 9, {"methods": ["emm"]}, "no method 'emm'"),
        (location, {"mean": 1}, 9, {"by": {"svi": "wald"}}, "by names 'svi'"),
        (location, {"mean": 1}, 9, {"by": "guess"}, "guess"),
        (slope, {"b": 1, "rate": 1}, 9, {}, "pass the covariates"),
        (models.MixedModel("y ~ x", "g"), MIXED, 9, {}, "pass the covariates"),
        (models.GaussianMixture(2), PAIR | {"weights": [0.7, 0.7]}, 9, {}, "sum to 1"),
    ],
)
def test_bad_input_is_refused(model, truth, n, options, words):
    with pytest.raises((emzoo.ModelError, emzoo.DataError), match=words):
        emzoo.study(model, truth, n, **options)
