"""A fit says when it should not be trusted, and only then."""

import warnings

import numpy as np
import pytest
from zoo_rows import ROWS

import emzoo
from emzoo import DataError, FitWarning
from emzoo.datasets import load
from emzoo.models import (
    BinomialMixture,
    GaussianMixture,
    LatentClass,
    PoissonMixture,
    RegressionMixture,
    ThreeCoin,
)

Y = load("exercise-9.3")["y"].to_numpy()


def fit_with(code, *args, **options):
    """A fit whose finding is listed, raised as a warning and shown in the summary. Also its message."""
    with pytest.warns(FitWarning, match=code):
        fit = emzoo.fit(*args, **options)
    message = next(finding.message for finding in fit.findings if finding.code == code)
    assert code in fit.summary()
    return fit, message


@pytest.mark.parametrize("method", ["em", "map-em", "mle"])
def test_the_iteration_cap(method):
    problem = PoissonMixture(2), load("london-deaths")
    fit, message = fit_with("not-converged", *problem, method=method, init={"rates": [1, 5]}, max_iter=3)
    assert not fit.converged and "max_iter" in message
    assert emzoo.fit(*problem, method=method, init={"rates": [1, 5]}, max_iter=3000).converged


@pytest.mark.parametrize("method", ["em", "mle"])
@pytest.mark.parametrize("k", [2, 10])
def test_the_symmetric_start_is_a_saddle(k, method):
    init = {"weights": np.full(k, 1 / k), "means": [[Y.mean()]] * k, "covariances": [[[Y.var()]]] * k}
    fit, message = fit_with("saddle", GaussianMixture(k), Y, init=init, method=method)
    assert fit.log_likelihood == pytest.approx(-75.22917965, abs=1e-7)
    assert "init" in message


def test_a_saddle_among_counts():
    init = {"weights": [0.5, 0.5], "rates": [3, 3]}
    fit, _ = fit_with("saddle", PoissonMixture(2), *ROWS["poisson"].data(200), init=init)
    assert fit.params["rates"][0] == pytest.approx(fit.params["rates"][1])


def test_ten_components_on_fifteen_points_need_a_prior():
    with pytest.raises(DataError, match="fewer components") as caught:
        emzoo.fit(GaussianMixture(10), Y)
    assert "map-em" in str(caught.value)
    fit = emzoo.fit(GaussianMixture(10), Y, method="map-em")
    assert fit.converged and np.isfinite(fit.log_likelihood) and fit.params["covariances"].min() > 0


def test_a_collapse_from_init_is_not_returned_as_an_answer():
    init = {"weights": [0.1, 0.9], "means": [[75], [20]], "covariances": [[[0.01]], [[1000]]]}
    with pytest.raises(DataError, match=r"rows? 14\b"):
        emzoo.fit(GaussianMixture(2), Y, init=init)


def test_a_spike_on_tied_rows_never_wins():
    x = np.append(np.random.default_rng(0).normal(np.repeat([0, 5], 100)), [2.4] * 4)
    fit = emzoo.fit(GaussianMixture(2), x)
    assert np.sqrt(fit.params["covariances"]).ravel() == pytest.approx([1, 1], abs=0.2)


def test_a_thin_component_is_returned_with_its_rows():
    x = np.append(np.random.default_rng(0).normal(size=100), [50, 50.01, 50.03])
    init = {"means": [[0], [50]], "covariances": [[[1]], [[1]]]}
    fit, message = fit_with("thin-component", GaussianMixture(2), x, init=init)
    assert fit.params["covariances"][1] == pytest.approx(x[100:].var())
    assert "100" in message and "102" in message


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (ThreeCoin(), [load("three-coin")]),
        (ThreeCoin(2), [np.repeat([0, 1, 2], [40, 20, 40])]),
        (BinomialMixture(3), [np.repeat(range(5), [30, 20, 20, 20, 30]), 4]),
        (LatentClass(2), [np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [40, 10, 15, 35], axis=0)]),
    ],
    ids=["one toss", "two tosses", "too few trials", "two questions"],
)
def test_more_parameters_than_the_data_have_cells(model, data):
    fit, _ = fit_with("not-identifiable", model, *data)
    assert fit.converged and "saddle" not in [finding.code for finding in fit.findings]


def test_collinear_predictors_are_named():
    x, y = ROWS["regression"].data(200)
    _, message = fit_with("not-identifiable", RegressionMixture(2), x[:, [0, 1, 1]], y, starts=8)
    assert "slopes" in message and "weights" not in message


@pytest.mark.parametrize("method", ["em", "hard-em"])
def test_an_emptied_component(method):
    with pytest.warns(FitWarning):
        fit = emzoo.fit(PoissonMixture(2), [1, 2, 3, 2, 1], method=method, init={"rates": [2, 5000]})
    assert fit.params["weights"] == pytest.approx([1, 0])


def test_five_tosses_identify_the_coins():
    assert emzoo.fit(ThreeCoin(5), *ROWS["three-coin"].data(500)).findings == []


def test_fixing_two_coins_identifies_the_third():
    fit = emzoo.fit(ThreeCoin(), load("three-coin"), fixed={"p": 0.9, "q": 0.3})
    assert fit.params["pi"] == pytest.approx(0.5, abs=1e-5) and fit.findings == []


def test_an_optimum_that_one_start_reached():
    """Pure noise has a great many optima."""
    x = np.random.default_rng(0).normal(size=(200, 8))
    _, message = fit_with("rare-optimum", GaussianMixture(5, "diag"), x, starts=8)
    assert "starts" in message


@pytest.mark.parametrize(
    ("model", "name", "columns"),
    [
        (GaussianMixture(2), "faithful", slice(None)),
        (GaussianMixture(2), "exercise-9.3", slice(None)),
        (GaussianMixture(3), "iris", slice(4)),
        (PoissonMixture(2), "london-deaths", slice(None)),
        (BinomialMixture(2), "saxony", slice(None)),
        (ROWS["hmm-poisson"].model, "earthquakes", slice(1, None)),
        (LatentClass(2), "carcinoma", slice(None)),
    ],
)
@pytest.mark.slow
def test_an_ordinary_good_fit_raises_nothing(model, name, columns):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert emzoo.fit(model, load(name).iloc[:, columns]).findings == []


@pytest.mark.parametrize("method", ["em", "vb"])
def test_a_stray_cell_is_named_by_its_row(method):
    x = np.random.default_rng(5).normal(size=(200, 3)) + 8 * np.repeat([0, 1], 100)[:, None]
    x[17, 1] = -9999
    (finding,) = emzoo.fit(GaussianMixture(2), x, method=method, missing=[]).findings
    assert finding.code == "thin-component" and "row 17" in finding.message
