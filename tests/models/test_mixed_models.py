"""Mixed models and growth mixtures against lme4, statsmodels and the reference optima."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from latent_rows.groups import ROWS

import emzoo
from emzoo import DataError
from emzoo.models import GrowthMixture, MixedModel
from emzoo.plots import kinds_for

pytestmark = pytest.mark.slow
SLEEP = emzoo.datasets.load("sleepstudy")
SLOPES = MixedModel("reaction ~ days", "subject", "~ days")
GROWTH = GrowthMixture(2, "reaction ~ days", "subject")


def test_sleepstudy_has_lme4s_estimates():
    fit = emzoo.fit(SLOPES, SLEEP)
    assert (fit.log_likelihood, fit.n_params) == (pytest.approx(-875.969672, abs=1e-4), 6)
    np.testing.assert_allclose(fit.params["coefficients"], [251.40505, 10.46728], rtol=1e-5)
    np.testing.assert_allclose(
        fit.params["random_covariance"], [[565.51, 11.055], [11.055, 32.682]], rtol=1e-3
    )
    assert fit.params["sigma"] == pytest.approx(25.5918, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_sleepstudy_has_two_growth_classes(seed):
    fit = emzoo.fit(GROWTH, SLEEP, seed=seed)
    assert (fit.log_likelihood, fit.n_params) == (pytest.approx(-881.300979, abs=1e-4), 7)
    np.testing.assert_allclose(np.sort(fit.params["coefficients"][:, 1]), [3.83817, 14.13606], rtol=1e-3)
    np.testing.assert_allclose(fit.params["sigmas"], [27.0479] * 2, rtol=1e-3)


def test_estimates_errors_and_effects_are_those_of_statsmodels():
    (table,) = ROWS["mixed"].data(80)
    table["arm"] = np.random.default_rng(0).choice(["a", "b", "c"], len(table))
    fit = emzoo.fit(MixedModel("y ~ t * arm", "id", "~ t"), table)
    peer = smf.mixedlm("y ~ t * arm", table, groups="id", re_formula="~ t").fit(reml=False, gtol=1e-9)
    names = [x.replace("[", "[T.").replace("inter", "Inter") for x in fit.model.design().terms]
    assert fit.log_likelihood == pytest.approx(peer.llf, abs=1e-5)
    np.testing.assert_allclose(fit.params["coefficients"], peer.fe_params[names], atol=1e-4)
    np.testing.assert_allclose(fit.standard_errors()["coefficients"], peer.bse_fe[names], rtol=1e-3)
    np.testing.assert_allclose(fit.predict(), pd.DataFrame(peer.random_effects).T, atol=1e-3)


@pytest.mark.parametrize("model", [SLOPES, GROWTH])
def test_missing_responses_row_order_and_the_ids_type_change_nothing(model):
    gaps = SLEEP.index % 7 == 0
    expected = emzoo.fit(model, SLEEP[~gaps])
    table = SLEEP.assign(subject=pd.to_datetime(SLEEP["subject"], unit="D"))
    table = table.assign(reaction=table["reaction"].mask(gaps), days=table["days"].mask(table.index == 0))
    fit = emzoo.fit(model, table.sample(frac=1, random_state=0).set_index("subject"))
    np.testing.assert_allclose(fit.log_prob(), expected.log_prob(), atol=1e-3)


def test_new_groups_are_answered_by_their_ids():
    fit, new = emzoo.fit(GROWTH, SLEEP), SLEEP[SLEEP["subject"].isin([308, 309])]
    found = fit.augment(new.assign(subject=new["subject"].map({308: "z", 309: "a"})))
    assert found.index.tolist() == ["a", "z"]
    np.testing.assert_allclose(found, fit.augment().loc[[309, 308]])


def test_a_group_has_one_weight():
    weights = SLEEP["subject"] % 3
    fit = emzoo.fit(SLOPES, SLEEP, sample_weight=weights)
    copies = [SLEEP[weights > j].assign(subject=lambda t, j=j: t["subject"] + 1000 * j) for j in (0, 1)]
    assert fit.log_likelihood == pytest.approx(emzoo.fit(SLOPES, pd.concat(copies)).log_likelihood, abs=1e-4)
    with pytest.raises(DataError, match="differs among the rows"):
        emzoo.fit(SLOPES, SLEEP, sample_weight=SLEEP["days"])


def test_a_fixed_slope_is_an_offset():
    fixed = emzoo.fit(SLOPES, SLEEP, fixed={"coefficients": [np.nan, 8]})
    moved = emzoo.fit(MixedModel("reaction ~ 1 + offset(8 * days)", "subject", "~ days"), SLEEP)
    assert (fixed.log_likelihood, fixed.n_params) == (pytest.approx(moved.log_likelihood, abs=1e-5), 5)


def test_words_are_failures_and_successes_and_counts_are_checked():
    (table,) = ROWS["mixed-binomial"].data(60)
    model = MixedModel("y ~ t", "id", family="binomial")
    fit = emzoo.fit(model, table.assign(y=np.where(table["y"] > 1, "yes", "no")))
    numbers = emzoo.fit(model, table.assign(y=table["y"] > 1))
    np.testing.assert_allclose(fit.params["coefficients"], numbers.params["coefficients"])
    assert set(fit.sample(len(table), table.drop(columns="y"))) == {"yes", "no"}
    with pytest.raises(DataError, match="trials"):
        emzoo.fit(model, table)
    with pytest.raises(DataError, match="whole numbers"):
        emzoo.fit(MixedModel("t ~ y", "id", family="poisson"), table)


def test_select_finds_the_classes_and_the_slopes():
    (table,) = ROWS["growth-mixture"].data(80)
    assert emzoo.select([GrowthMixture(k, "y ~ t", "id") for k in (1, 2, 3)], table).best.model.k == 2
    chosen = emzoo.select([MixedModel("reaction ~ days", "subject"), SLOPES], SLEEP, by="cv", folds=3)
    assert chosen.best.model.random == "~ days"


def test_shrinkage_shows_each_groups_own_line(tmp_path):
    fit = emzoo.fit(SLOPES, SLEEP)
    own = [np.polyfit(x["days"], x["reaction"], 1)[0] for _, x in SLEEP.groupby("subject")]
    drawn = fit.plot().axes[1].collections[-1].get_offsets()[:, 0]
    np.testing.assert_allclose(np.sort(drawn), np.sort(own) - fit.params["coefficients"][1])
    fit.save(tmp_path / "a")
    assert len(emzoo.load(tmp_path / "a").plot().axes) == 2


def test_trajectories_show_each_classs_line():
    fit = emzoo.fit(GROWTH, SLEEP)
    assert kinds_for(fit)[0] == "trajectories"
    for drawn, (intercept, slope) in zip(fit.plot().axes[0].lines, fit.params["coefficients"], strict=True):
        np.testing.assert_allclose(drawn.get_ydata(), intercept + slope * np.arange(10))
