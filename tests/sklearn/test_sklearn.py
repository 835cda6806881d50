"""The scikit-learn estimator, against scikit-learn's own."""

import importlib
import inspect
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import emzoo
from emzoo.sklearn import GaussianMixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TYPES = ("full", "tied", "diag", "spherical")
ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "lower_bound_")
FAITHFUL = emzoo.datasets.load("faithful")
IRIS = emzoo.datasets.load("iris").select_dtypes("number").to_numpy()


def both(**arguments):
    return (kind(3, **arguments).fit(IRIS) for kind in (GaussianMixture, mixture.GaussianMixture))


def assert_same_fit(ours, theirs):
    for name in ATTRIBUTES:
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-7, atol=1e-9, err_msg=name)
    assert (ours.n_iter_, ours.converged_) == (theirs.n_iter_, theirs.converged_)


@pytest.mark.slow
def test_it_passes_check_estimator():
    results = check_estimator(GaussianMixture(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


def test_it_takes_the_same_arguments():
    ours, theirs = (inspect.signature(kind).parameters for kind in (GaussianMixture, mixture.GaussianMixture))
    assert [(x.name, x.kind) for x in ours.values()] == [(x.name, x.kind) for x in theirs.values()]


@pytest.mark.parametrize("reg_covar", [0, 1e-6, 0.3])
@pytest.mark.parametrize("kind", TYPES)
def test_iterates_from_one_start_are_the_same(kind, reg_covar):
    matrix = np.eye(4) + 0.2
    precisions = {"full": [matrix] * 3, "tied": matrix, "diag": np.full((3, 4), 2.0), "spherical": [1, 2, 3]}
    start = {"weights_init": [0.2, 0.3, 0.5], "means_init": IRIS[::-50], "precisions_init": precisions[kind]}
    assert_same_fit(*both(covariance_type=kind, reg_covar=reg_covar, tol=0, max_iter=7, **start))


@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_its_initialisations_and_stopping_rule_give_the_same_fit(init_params):
    arguments = {"reg_covar": 1e-3, "tol": 1e-3, "max_iter": 100, "n_init": 3, "random_state": 4}
    assert_same_fit(*both(init_params=init_params, **arguments))


def test_no_iterations_leave_the_start():
    assert_same_fit(*both(init_params="kmeans", reg_covar=1e-6, max_iter=0, random_state=0))


def test_a_warm_start_goes_on_from_the_last_fit():
    arguments = {"reg_covar": 1e-6, "tol": 1e-3, "max_iter": 2, "init_params": "kmeans", "random_state": 0}
    ours, theirs = both(warm_start=True, **arguments)
    for _ in range(3):
        assert_same_fit(ours.fit(IRIS), theirs.fit(IRIS))


@pytest.mark.parametrize("kind", TYPES)
def test_its_methods_give_the_same_answers(kind):
    ours, theirs = both(covariance_type=kind, init_params="kmeans", reg_covar=1e-4, tol=1e-3, random_state=1)
    for method in ("predict", "predict_proba", "score_samples", "score", "aic", "bic", "fit_predict"):
        assert_allclose(getattr(ours, method)(IRIS), getattr(theirs, method)(IRIS), atol=1e-7, err_msg=method)
    assert_allclose(ours.predict_proba(IRIS[:1]), theirs.predict_proba(IRIS[:1]), atol=1e-9)
    for drawn, expected in zip(ours.sample(20), theirs.sample(20), strict=True):
        assert_allclose(drawn, expected, atol=1e-6)


def test_the_defaults_find_the_best_optimum():
    x = emzoo.datasets.load("exercise-9.3")
    found = GaussianMixture(2).fit(x)
    assert found.converged_
    assert found.score(x) * 15 == pytest.approx(-71.06336186, abs=1e-7)
    assert found.lower_bound_ == pytest.approx(found.score(x))
    assert_allclose(found.covariances_.ravel(), [90.24987768, 429.45834271], rtol=1e-6)


def test_the_search_ends_at_a_fixed_point_of_the_regularised_step():
    ours = GaussianMixture(3, reg_covar=0.05).fit(IRIS)
    start = {"weights_init": ours.weights_, "means_init": ours.means_, "precisions_init": ours.precisions_}
    theirs = mixture.GaussianMixture(3, reg_covar=0.05, max_iter=1, **start).fit(IRIS)
    assert_allclose(ours.covariances_, theirs.covariances_, atol=1e-6)


def test_given_means_keep_their_order():
    found = GaussianMixture(2, means_init=[[4, 80], [2, 55]]).fit(FAITHFUL)
    assert_allclose(found.means_, GaussianMixture(2).fit(FAITHFUL).means_[::-1], rtol=1e-6)


def test_units_and_origin_do_not_matter():
    x, units = FAITHFUL.to_numpy(), np.array([1e-9, 1e3])
    moved = x * units + [0, 1e11]
    plain, scaled = (GaussianMixture(2, covariance_type="diag").fit(each) for each in (x, moved))
    assert_allclose(scaled.covariances_ / units**2, plain.covariances_, rtol=1e-5)
    assert_allclose(scaled.predict_proba(moved), plain.predict_proba(x), atol=1e-5)


DEGENERATE = {
    "as many components as rows": (3, IRIS[::50]),
    "a constant column": (2, np.c_[IRIS[::3, :2], np.full(50, 7.0)]),
    "two distinct rows": (3, np.repeat(IRIS[::75], 10, axis=0)),
    "one distinct row": (2, np.ones((10, 2))),
}


@pytest.mark.parametrize("kind", ["full", "diag"])
@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.slow
def test_only_a_reg_covar_of_zero_refuses_degenerate_data(case, kind):
    k, x = DEGENERATE[case]
    for reg_covar in (None, 1e-6):
        found = GaussianMixture(k, covariance_type=kind, reg_covar=reg_covar).fit(x)
        assert np.isfinite(found.score(x)) and found.weights_.sum() == pytest.approx(1)
    with pytest.raises(ValueError):
        GaussianMixture(k, covariance_type=kind, reg_covar=0).fit(x)


def test_collinear_columns_fit_unless_reg_covar_is_zero():
    x = np.c_[FAITHFUL, FAITHFUL.sum(axis=1)]
    assert_array_equal(GaussianMixture(2).fit_predict(x), GaussianMixture(2).fit_predict(x[:, :2]))
    start = {"weights_init": [0.5, 0.5], "means_init": x[:2], "precisions_init": [np.eye(3)] * 2}
    with pytest.raises(ValueError, match="reg_covar"):
        GaussianMixture(2, reg_covar=0, **start).fit(x)


GROUP = np.arange(450) % 3
RANDOM = np.random.default_rng(5)
BLOBS = RANDOM.normal(np.array([[0, 0], [6, 0], [0, 6]])[GROUP])
BESIDE_THE_BLOBS = {
    "a coin": RANDOM.random(450) < 0.5,
    "a rare flag": np.arange(450) % 100 == 0,
    "eight coins": RANDOM.random((450, 8)) < 0.3,
    "one-hot columns": np.eye(3)[RANDOM.integers(3, size=450)],
    "a column that is half zeros": RANDOM.exponential(size=450) * (RANDOM.random(450) < 0.5),
    "a flag of one group": GROUP == 1,
}


@pytest.mark.parametrize("kind", ["full", "diag"])
@pytest.mark.parametrize("case", BESIDE_THE_BLOBS)
@pytest.mark.slow
def test_ties_do_not_draw_the_components_from_the_groups(case, kind):
    x = np.c_[BLOBS, BESIDE_THE_BLOBS[case]]
    labels = GaussianMixture(3, covariance_type=kind).fit_predict(x)
    assert adjusted_rand_score(GROUP, labels) > 0.95
    units = 10.0 ** np.resize([-4, 3, 1], x.shape[1])
    assert_array_equal(GaussianMixture(3, covariance_type=kind).fit_predict(x * units + 50), labels)


def test_coarse_columns_keep_their_maximum_likelihood_where_it_exists():
    x = np.c_[BLOBS, BESIDE_THE_BLOBS["a coin"]]
    assert_allclose(GaussianMixture().fit(x).covariances_[0], np.cov(x.T, ddof=0), atol=1e-6)
    theirs = mixture.GaussianMixture(3, reg_covar=0, tol=1e-10, random_state=0).fit(x)
    assert GaussianMixture(3).fit(x).score(x) == pytest.approx(theirs.score(x))


def test_redundant_columns_leave_the_best_optimum():
    x = np.c_[np.full(150, 4.0), IRIS, IRIS[:, 2], IRIS[:, 0] - IRIS[:, 1]]
    assert_allclose(
        GaussianMixture(3).fit(x).predict_proba(x),
        GaussianMixture(3).fit(IRIS).predict_proba(IRIS),
        atol=1e-4,
    )


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.slow
def test_digits_cluster_about_as_well_as_in_scikit_learn(kind):
    x, y = (each[-900:] for each in datasets.load_digits(return_X_y=True))

    def over_seeds(estimator):
        """scikit-learn's own index moves by 0.15 from seed to seed."""
        labels = (estimator(10, covariance_type=kind, random_state=i).fit_predict(x) for i in range(4))
        return np.mean([adjusted_rand_score(y, each) for each in labels])

    assert over_seeds(GaussianMixture) > over_seeds(mixture.GaussianMixture) - 0.03


def test_a_lone_yes_no_column_splits_into_its_answers():
    x = np.arange(90)[:, None] % 3 == 0
    assert_array_equal(GaussianMixture(2).fit_predict(x), x[:, 0])


@pytest.mark.slow
def test_a_stack_of_identical_rows_gets_a_component_if_there_is_one_to_spare():
    x, group = np.r_[BLOBS, np.tile([7.5, 1.0], (40, 1))], np.r_[GROUP, [3] * 40]
    assert adjusted_rand_score(group, GaussianMixture(4).fit_predict(x)) > 0.97
    assert adjusted_rand_score(GROUP, GaussianMixture(3).fit(x).predict(BLOBS)) > 0.97


@pytest.mark.parametrize("kind", TYPES)
def test_attributes_set_by_hand_count_as_in_scikit_learn(kind):
    source = mixture.GaussianMixture(3, covariance_type=kind, random_state=0).fit(IRIS)
    by_hand = {
        "weights_": np.array([0.5, 0.1, 0.4]),
        "means_": IRIS[[0, 70, 140]],
        "covariances_": source.covariances_,
        "precisions_cholesky_": source.precisions_cholesky_ / 3,
    }
    arguments = {"covariance_type": kind, "reg_covar": 1e-6, "max_iter": 2, "tol": 0, "random_state": 1}
    new = [each(3, **arguments) for each in (GaussianMixture, mixture.GaussianMixture)]
    fitted = list(both(warm_start=True, **arguments))
    for ours, theirs in (new, fitted):
        vars(ours).update(by_hand)
        vars(theirs).update(by_hand)
        for method in ("predict", "predict_proba", "score_samples", "bic"):
            found = getattr(pickle.loads(pickle.dumps(ours)), method)(IRIS)
            assert_allclose(found, getattr(theirs, method)(IRIS), atol=1e-9)
        assert_array_equal(ours.sample(9)[0], theirs.sample(9)[0])
    assert_same_fit(*(each.fit(IRIS) for each in fitted))


def test_there_is_no_limit_on_the_components():
    x = np.random.default_rng(1).random((1500, 1))
    arguments = {"init_params": "random_from_data", "reg_covar": 1e-4, "max_iter": 2, "random_state": 0}
    assert_same_fit(*(each(520, **arguments).fit(x) for each in (GaussianMixture, mixture.GaussianMixture)))


def test_masked_cells_are_refused_and_an_empty_mask_is_not():
    found = GaussianMixture(2).fit(np.ma.array(IRIS, mask=False))
    for method in (found.fit, found.predict, found.predict_proba, found.score):
        with pytest.raises(emzoo.DataError, match="masked.*emzoo.fit"):
            method(np.ma.masked_greater(IRIS, 7.5))


def test_named_columns_must_come_in_the_order_of_the_fit():
    found = GaussianMixture(2).fit(FAITHFUL)
    assert list(found.feature_names_in_) == list(FAITHFUL)
    with pytest.raises(ValueError, match="same order"):
        found.predict(FAITHFUL.iloc[:, ::-1])


def test_a_grid_search_over_a_pipeline_finds_two_groups():
    grid = {"gaussianmixture__n_components": [1, 2]}
    pipeline = make_pipeline(StandardScaler(), GaussianMixture())
    search = GridSearchCV(pipeline, grid, cv=KFold(3), error_score="raise").fit(FAITHFUL)
    assert search.best_params_ == {"gaussianmixture__n_components": 2}
    assert_array_equal(search.predict(FAITHFUL), FAITHFUL["eruptions"] > 3)


def test_it_pickles_without_the_data_and_clones():
    x = np.random.default_rng(0).normal(size=(2000, 2))
    found = GaussianMixture(2, max_iter=5, n_init=2, random_state=3).fit(x)
    saved = pickle.dumps(found)
    assert len(saved) < x.nbytes / 5
    assert_array_equal(pickle.loads(saved).predict_proba(x), found.predict_proba(x))
    assert_array_equal(clone(found).fit(x).means_, found.means_)


def test_reaching_max_iter_warns_and_verbose_reports(capsys):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        found = GaussianMixture(3, max_iter=4, verbose=1, verbose_interval=2).fit(IRIS)
    assert (found.converged_, found.n_iter_) == (False, 4)
    assert capsys.readouterr().out.count("Iteration") == 2


@pytest.mark.parametrize(
    "wrong",
    [
        {"n_components": 151},
        {"covariance_type": "round"},
        {"reg_covar": -1},
        {"init_params": "best"},
        {"means_init": [1, 2, 3, 4]},
        {"precisions_init": [-np.eye(4)]},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        GaussianMixture(**wrong).fit(IRIS)


def test_without_scikit_learn_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "emzoo.sklearn")
    monkeypatch.delitem(sys.modules, "emzoo.sklearn.estimator")
    with pytest.raises(ImportError, match=r"emzoo\[sklearn\]"):
        importlib.import_module("emzoo.sklearn")
