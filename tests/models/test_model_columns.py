"""What a column means to a model: its role, and whether it is a measurement or a category."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import emzoo
from emzoo import DataError
from emzoo.models import (
    BinomialMixture,
    DirichletProcessMixture,
    GaussianMixture,
    HiddenMarkov,
    LatentClass,
    RegressionMixture,
    StudentMixture,
)

N = 90
rng = np.random.default_rng(3)
PLOTS = pd.DataFrame(
    {
        "rain": rng.normal(size=N),
        "soil": rng.choice(["sand", "clay", "loam"], N),
        "shaded": rng.random(N) < 0.4,
    }
)
DESIGN = np.c_[np.ones(N), PLOTS["rain"], PLOTS["soil"] == "loam", PLOTS["soil"] == "sand", PLOTS["shaded"]]
CROP = pd.Series(DESIGN @ [2, 1, 3, -2, 1] + rng.normal(size=N), name="crop")
TRIALS = rng.integers(5, 20, N)
WINS = rng.binomial(TRIALS, 0.3)
LINE = RegressionMixture(1)


def coefficients(fit):
    return np.r_[fit.params["intercepts"], fit.params["slopes"][0]]


def least_squares(design):
    return np.linalg.lstsq(design, CROP, rcond=None)[0]


@pytest.mark.parametrize(
    "table",
    [
        {"n": TRIALS, "germinated": WINS},
        {"Total": TRIALS, "n": WINS},
        {"batch": range(N), "n_trials": TRIALS, "failures": TRIALS - WINS, "Successes": WINS},
        {"boys": WINS, "children": TRIALS},
    ],
)
def test_successes_and_trials_by_name(table):
    fit = emzoo.fit(BinomialMixture(1), pd.DataFrame(table).reindex(range(N + 9)))
    assert fit.params["probs"] == pytest.approx(WINS.sum() / TRIALS.sum())
    assert fit.n_rows == N


def test_failures_are_not_taken_for_trials():
    table = pd.DataFrame({"wins": [1, 2, 0], "losses": [4, 3, 5]})
    for data in [table], [table.iloc[:, ::-1]], [table["wins"], table["losses"]]:
        with pytest.raises(DataError, match="'losses' counts failures"):
            BinomialMixture(1).bind(*data)


@pytest.mark.parametrize(("name", "place"), [("Target", 0), ("y", 1), ("outcome", 2), ("crop", 3)])
def test_the_response_of_one_table(name, place):
    table = PLOTS.copy()
    table.insert(place, name, CROP)
    fit = emzoo.fit(LINE, table)
    assert_allclose(coefficients(fit), least_squares(DESIGN))
    assert_allclose(fit.log_prob(table.iloc[:, ::-1]), fit.log_prob())


@pytest.mark.parametrize("names", [["y", "target", "a"], ["x", "y", "z"]])
def test_an_unclear_response_must_be_named(names):
    table = pd.DataFrame(np.c_[DESIGN[:, 1], CROP, DESIGN[:, 2]], columns=names)
    with pytest.raises(DataError, match="response="):
        LINE.bind(table)
    fit = emzoo.fit(RegressionMixture(1, response=names[1]), table)
    assert_allclose(coefficients(fit), least_squares(DESIGN[:, :3]))


def test_the_response_is_never_its_own_predictor():
    table = PLOTS.assign(crop=CROP)
    assert_allclose(coefficients(emzoo.fit(LINE, table, table["crop"])), least_squares(DESIGN))
    with pytest.raises(DataError, match="Column 1 of X is the response"):
        LINE.bind(np.c_[PLOTS["rain"], CROP], CROP.to_numpy())


def test_contrasts_are_named_frozen_and_saved(tmp_path):
    emzoo.fit(LINE, PLOTS, CROP).save(tmp_path / "fit")
    fit = emzoo.load(tmp_path / "fit")
    assert fit.model.axes()["slopes"]["predictor"] == ("rain", "soil[loam]", "soil[sand]", "shaded")
    assert "soil[sand]" in fit.summary()
    sand = PLOTS[PLOTS["soil"] == "sand"].astype({"soil": "category"})
    residuals, variance = (CROP - DESIGN @ least_squares(DESIGN))[sand.index], fit.params["variances"][0]
    right = -(np.log(2 * np.pi * variance) + residuals**2 / variance) / 2
    assert_allclose(fit.log_prob(sand, CROP[sand.index]), right)
    drawn = fit.sample(4000, PLOTS.iloc[[0] * 4000])
    assert drawn.mean() == pytest.approx(DESIGN[0] @ least_squares(DESIGN), abs=0.06)
    for soil, cause in ("peat", "'soil' holds 'peat'"), (None, "soil.*missing"):
        with pytest.raises(DataError, match=cause):
            fit.predict(PLOTS.assign(soil=soil), CROP)


def test_the_first_category_that_occurs_is_the_reference():
    soil = pd.Categorical(PLOTS["soil"].map({"clay": 1, "loam": 2, "sand": 3}), [9, 3, 1, 2])
    fit = emzoo.fit(LINE, pd.DataFrame({"soil": soil}), CROP)
    means = CROP.groupby(PLOTS["soil"]).mean()
    assert_allclose(coefficients(fit), [means["sand"], *(means[["clay", "loam"]] - means["sand"])])


@pytest.mark.parametrize(
    "column",
    [[f"plot {i}" for i in range(N)], PLOTS["rain"].round(1).astype(str), [0.5] * 89 + ["n/a"], "one"],
)
def test_text_that_is_no_category_is_refused(column):
    with pytest.raises(DataError, match="'odd'"):
        LINE.bind(PLOTS.assign(odd=column), CROP)


def test_rows_without_a_response_change_nothing():
    table = PLOTS.assign(crop=CROP)
    extra = pd.DataFrame({"rain": [80.0, np.nan, np.nan], "soil": ["peat", "clay", None]})
    padded = pd.concat([extra, table], ignore_index=True)
    right, fit = (emzoo.fit(LINE, each, method="map-em") for each in (table, padded))
    assert fit.model == right.model
    assert_allclose([*coefficients(fit), fit.bic], [*coefficients(right), right.bic])


@pytest.mark.parametrize(
    "model",
    [
        GaussianMixture(2, "tied"),
        StudentMixture(3),
        DirichletProcessMixture(5),
        HiddenMarkov(2),
        LatentClass(2, columns={"rain": "normal", "shaded": "normal"}),
    ],
    ids=repr,
)
@pytest.mark.parametrize("shaded", [PLOTS["shaded"], (PLOTS["shaded"] + 1).where(PLOTS["rain"] < 1)])
def test_a_yes_no_column_is_no_measurement(model, shaded):
    with pytest.raises(DataError, match="'shaded'.*yes/no.*columns="):
        model.bind(PLOTS[["rain"]].assign(shaded=shaded))


def test_a_yes_no_response_is_no_measurement():
    with pytest.raises(DataError, match="'shaded'.*yes/no"):
        RegressionMixture(2).bind(PLOTS)


def test_coarse_measurements_are_measurements():
    late = np.r_[np.arange(1500) % 2, 2.0]
    for x in np.c_[CROP, TRIALS % 5], CROP.round(), late, [[1, 2], [1, 4], [1, 0], [9, 2], [9, 4], [9, 0]]:
        assert_allclose(GaussianMixture(2).bind(x).prior_mean, np.mean(x, 0))
    for model in GaussianMixture(1), GaussianMixture(2, prior_scale=1):
        assert_allclose(model.bind(PLOTS[["shaded"]]).prior_mean, PLOTS["shaded"].mean())


def test_an_unordered_category_is_no_measurement():
    table = PLOTS[["rain"]].assign(site=pd.Categorical(TRIALS % 4))
    for model in GaussianMixture(1), HiddenMarkov(2), LINE:
        with pytest.raises(DataError, match="'site' is a category"):
            model.bind(table)


@pytest.mark.parametrize("column", [CROP.round(2), np.arange(N) % 40, [f"p{i}" for i in range(N)]])
def test_measurements_are_categories_only_if_the_user_says_so(column):
    table = PLOTS[["soil"]].assign(odd=column, codes=TRIALS, stars=TRIALS % 10 / 2)
    with pytest.raises(DataError, match="'odd'.*columns="):
        LatentClass(2).bind(table)
    told = LatentClass(2, columns={"odd": "categorical"}).bind(table)
    assert [*map(len, told.priors)] == table.nunique().tolist()
    assert LatentClass(2).bind(table.astype({"odd": "category"})).priors == told.priors
