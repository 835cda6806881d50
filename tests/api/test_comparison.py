"""Several methods on one model, from one point."""

import re

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo import ModelError
from emzoo.datasets import load
from emzoo.models import GaussianMixture, PoissonMixture, ThreeCoin

POINT_METHODS = ["em", "mle", "map-em", "map"]


def assert_pairs_agree(comparison):
    value = comparison.table["value"]
    assert value["em"] == pytest.approx(value["mle"], abs=1e-4)
    assert value["map-em"] == pytest.approx(value["map"], abs=1e-4)
    assert comparison.table["converged"].all()


@pytest.fixture(scope="module")
def exercise():
    return emzoo.compare(GaussianMixture(2), load("exercise-9.3"))


@pytest.mark.slow
def test_the_default_comparison_on_exercise_9_3_agrees(exercise):
    assert {*POINT_METHODS, "svi"} <= set(exercise.fits) == set(exercise.table.index)
    assert_pairs_agree(exercise)
    assert exercise.fits["em"].log_likelihood == pytest.approx(-71.06336186, abs=1e-6)
    assert "different optima" not in str(exercise)


@pytest.mark.slow
def test_each_methods_objective_is_named(exercise):
    objectives = exercise.table["objective"][["em", "mle", "map-em", "map", "svi"]].tolist()
    assert objectives == ["log likelihood"] * 2 + ["log posterior"] * 2 + ["ELBO"]
    assert all(objective in str(exercise) for objective in objectives)


@pytest.mark.slow
def test_components_are_aligned(exercise):
    assert all(np.diff(fit.params["means"].ravel()) > 0 for fit in exercise.fits.values())


@pytest.fixture(scope="module")
def iris():
    return emzoo.compare(GaussianMixture(3), load("iris").iloc[:, :4], methods=POINT_METHODS)


@pytest.mark.slow
def test_pyro_agrees_with_em_on_iris(iris):
    assert_pairs_agree(iris)
    assert_same_params(iris.fits["mle"].params, iris.fits["em"].params, rtol=1e-3, atol=1e-4)


def test_the_shared_start_is_stated_and_is_not_the_answer(iris):
    assert re.search(r"after \d+ iteration", iris.notes[0])
    for method in ("em", "mle"):
        assert iris.fits[method].history[0] < iris.fits[method].history[-1] - 1e-3


def test_pyro_agrees_with_em_on_the_three_coins():
    assert_pairs_agree(emzoo.compare(ThreeCoin(), load("three-coin"), methods=POINT_METHODS))


def test_the_table_scores_held_out_rows_and_agreement():
    row = ROWS["regression"]
    data, test = row.data(150), row.data(50, seed=1)
    both = emzoo.compare(row.model, *data, methods=["em", "hard-em"], test=test, init=row.wrong)
    for method, fit in both.fits.items():
        scores = both.table.loc[method]
        assert scores["held_out"] == pytest.approx(row.log_prob(fit.params, *test).mean())
        assert scores["agreement"] == pytest.approx(
            adjusted_rand_score(both.fits["em"].predict(), fit.predict())
        )


def test_different_optima_are_pointed_out():
    """From a start near a ridge between two basins, EM and gradients part ways."""
    model, y = GaussianMixture(2, "spherical"), load("exercise-9.3")
    init = {"weights": [0.5, 0.5], "means": [[10], [60]], "covariances": [100, 100]}
    both = emzoo.compare(model, y, methods=["em", "mle"], init=init)
    assert np.ptp(both.table["value"].to_numpy()) > 1
    assert "different optima" in str(both)
    polished = emzoo.fit(model, y, init=both.fits["mle"].params)
    assert polished.log_likelihood == pytest.approx(both.fits["mle"].log_likelihood, abs=1e-4)


def test_options_reach_every_method():
    row, weights = ROWS["poisson"], np.arange(100) % 3
    options = {"fixed": {"rates": [9, np.nan]}, "sample_weight": weights, "labels": [-1] * 99 + [0]}
    both = emzoo.compare(row.model, *row.data(100), methods=POINT_METHODS, **options)
    assert_pairs_agree(both)
    for fit in both.fits.values():
        assert (fit.params["rates"][0], fit.n_rows) == (pytest.approx(9), weights.sum())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["em", "slice"]}, "slice"),
        ({"methods": ["em", "mle"], "chains": 2}, "chains"),
        ({"methods": ["em", "mle"], "device": "abacus"}, "abacus|device"),
        ({"methods": ["em", "mle"], "init": {"rates": [1, 5]}, "starts": 9}, "starts"),
    ],
)
def test_bad_requests(options, cause):
    with pytest.raises(ModelError, match=cause):
        emzoo.compare(PoissonMixture(2), [0, 1, 5, 7], **options)


@pytest.mark.slow
def test_a_default_method_that_does_not_apply_is_left_out_with_its_cause():
    rows = [1.0, 2.0, 9.0]
    found = emzoo.compare(emzoo.models.GaussianMixture(2), rows, max_iter=20)
    assert list(found.fits) == ["map-em", "map", "vb", "svi", "gibbs"]
    assert any(note.startswith("Left out em, mle:") and "distinct rows" in note for note in found.notes)
    assert found.table.loc["gibbs", "gap"] == 0 and "from gibbs's" in str(found)
    assert found.fits["gibbs"].n_iter >= 2000  # the cap was for the others' steps
    with pytest.raises(emzoo.DataError, match="distinct rows"):
        emzoo.compare(emzoo.models.GaussianMixture(2), rows, methods=["vb", "em"])


@pytest.mark.slow
def test_the_raw_spread_stands_beside_the_corrected_one():
    random = np.random.default_rng(0)
    found = emzoo.compare(
        PoissonMixture(2), random.poisson(random.choice([3, 8], 2000)), methods=["em", "vb"]
    )
    weight = found.estimates.loc["weights[0]"]
    share = weight["vb", "estimate"]
    assert weight["vb", "raw_spread"] == pytest.approx((share * (1 - share) / 2000) ** 0.5, rel=0.05)
    assert weight["vb", "spread"] == pytest.approx(weight["em", "spread"], rel=0.1)
    assert "vb (raw)" in str(found)
