"""Bad input is refused with a message that names the cause. Good input is taken in all its forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo import DataError, ModelError, models
from emzoo.datasets import load
from emzoo.models import (
    BinomialMixture,
    DawidSkene,
    GaussianMixture,
    HiddenMarkov,
    LatentClass,
    PoissonMixture,
    RegressionMixture,
    ThreeCoin,
    ZeroInflatedPoisson,
)

nan, inf = np.nan, np.inf
Y = load("exercise-9.3")["y"].to_numpy()
TWO = GaussianMixture(2)

BAD_DATA = {
    "no rows": (TWO, [np.empty((0, 2))], "no rows"),
    "an empty list": (PoissonMixture(2), [[]], "no rows"),
    "no columns": (TWO, [np.empty((5, 0))], "no columns"),
    "no data": (TWO, [], "takes rows"),
    "None": (TWO, [None], "."),
    "a dict": (TWO, [{"a": [1, 2, 3]}], "."),
    "a file name": (TWO, ["data.csv"], "data.csv"),
    "three axes": (TWO, [np.ones((4, 3, 2))], r"\(4, 3, 2\)"),
    "ragged rows": (TWO, [[[1, 2], [3]]], "length"),
    "infinity": (TWO, [pd.DataFrame({"a": Y, "b": np.where(Y == 6, inf, Y)})], "'b'.*row 2"),
    "text among numbers": (TWO, [pd.DataFrame({"a": [1, 2, "oops", 4]})], "'a'.*oops.*row 2"),
    "a text column": (TWO, [load("iris")], "species"),
    "complex numbers": (TWO, [Y * 1j], "number"),
    "dates": (TWO, [pd.DataFrame({"day": pd.date_range("2020", periods=9)})], "day"),
    "a name used twice": (TWO, [pd.DataFrame(np.c_[Y, Y**2], columns=["a", "a"])], "'a'"),
    "an empty column": (TWO, [pd.DataFrame({"a": Y, "b": nan})], "'b'"),
    "only missing cells": (PoissonMixture(2), [[nan] * 5], "missing|NaN|no value"),
    "one row": (TWO, [[1.0]], "1"),
    "a 2 among tosses": (ThreeCoin(), [[0, 1, 2, 1]], r"\b2\b"),
    "half a head": (ThreeCoin(), [[0, 0.5, 1]], "0.5"),
    "a negative count": (PoissonMixture(2), [[3, -1, 4]], "-1"),
    "a fractional count": (ZeroInflatedPoisson(), [[0, 2.5, 4]], "2.5"),
    "a negative count in a chain": (HiddenMarkov(2, "poisson"), [[3, -1, 4]], "-1"),
    "a negative count in a table": (
        LatentClass(2, columns={"n": "poisson"}),
        [pd.DataFrame({"a": [0, 1, 1], "n": [3, -1, 4]})],
        "-1",
    ),
    "two columns of counts": (PoissonMixture(2), [np.ones((5, 2))], "1 column"),
    "more successes than trials": (BinomialMixture(2), [[1, 7, 2], [5, 5, 5]], r"\b7\b"),
    "missing trials": (BinomialMixture(2), [[1, 2, 2], [5, nan, 5]], "row 1"),
    "too few trials": (BinomialMixture(2), [[1, 2, 2], [5, 5]], "3 successes but 2"),
    "a missing covariate": (RegressionMixture(2), [np.where(Y == 6, nan, Y), Y], "row 2"),
    "a short response": (RegressionMixture(2), [Y, Y[:-1]], "15.*14"),
    "no response": (RegressionMixture(2), [Y], "X and y"),
    "two columns of ratings": (DawidSkene(), [np.ones((5, 2))], "3 column"),
    "a missing rater": (DawidSkene(), [[[0, 0, 1], [0, nan, 0], [1, 1, 0]]], "Row 1"),
    "an unknown column": (LatentClass(2, columns={"age": "normal"}), [load("carcinoma")], "age"),
    "sequences of two widths": (HiddenMarkov(2), [[np.ones((4, 2)), np.ones((5, 3))]], "column"),
}


@pytest.mark.parametrize("method", ["em", "mle"])
@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data(case, method):
    model, data, cause = BAD_DATA[case]
    with pytest.raises(DataError, match=cause):
        emzoo.fit(model, *data, method=method)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "annealing"}, "annealing.*map-em"),
        ({"init": {"mu": [0, 1]}}, "mu.*means"),
        ({"fixed": {"mu": [0, 1]}}, "mu.*means"),
        ({"init": [0, 1]}, "init"),
        ({"fixed": [0, 1]}, "fixed"),
        ({"init": {"means": np.zeros((3, 1))}}, "means.*shape"),
        ({"init": {"means": [["a"], ["b"]]}}, "means"),
        ({"init": {"means": [[0], [inf]]}}, "means"),
        ({"init": {"weights": [0.7, 0.7]}}, "weights"),
        ({"init": {"covariances": [[[1]], [[-1]]]}}, "covariances"),
        ({"fixed": {"weights": [0.7, 0.7]}}, "weights"),
        ({"fixed": {"weights": [1.5, nan]}}, "weights"),
        ({"fixed": {"weights": [-0.5, nan]}}, "weights"),
        ({"fixed": {"covariances": [[[nan]], [[0]]]}}, "covariances"),
        ({"fixed": {"z": np.zeros(15)}}, "z"),
        ({"starts": 0}, "starts"),
        ({"starts": 10**9}, "starts"),
        ({"max_iter": 2.5}, "max_iter"),
        ({"tol": -1}, "tol"),
        ({"tol": nan}, "tol"),
        ({"seed": "a"}, "seed"),
        ({"device": "abacus"}, "abacus"),
        ({"sample_weight": np.ones(14)}, "14"),
        ({"sample_weight": -np.ones(15)}, "sample_weight"),
        ({"sample_weight": np.full(15, nan)}, "sample_weight"),
        ({"sample_weight": np.zeros(15)}, "sample_weight"),
        ({"sample_weight": np.ones((15, 2))}, "sample_weight"),
        ({"labels": np.zeros(14)}, "14"),
        ({"labels": np.full(15, 2)}, "labels?.*2"),
        ({"labels": np.full(15, -2)}, "labels?.*-2"),
        ({"labels": np.full(15, 0.5)}, "labels"),
        ({"labels": ["a"] * 15}, "labels"),
        ({"labels": {"w": np.zeros(15)}}, "'w'"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises((DataError, ModelError), match=cause):
        emzoo.fit(TWO, Y, **options)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: GaussianMixture(0), "k is 0"),
        (lambda: PoissonMixture(2.5), "k is 2.5"),
        (lambda: LatentClass("3"), "k is '3'"),
        (lambda: GaussianMixture(10**9), "at most"),
        (lambda: HiddenMarkov(400), "at most"),
        (lambda: models.DirichletProcessMixture(10**6), "at most"),
        (lambda: ThreeCoin(0), "tosses"),
        (lambda: GaussianMixture(2, "round"), "round.*spherical"),
        (lambda: HiddenMarkov(2, "gamma"), "gamma.*poisson"),
        (lambda: LatentClass(2, columns={"a": "gamma"}), "gamma.*poisson"),
        (lambda: LatentClass(2, columns=["height", "weight"]), "columns"),
        (lambda: PoissonMixture(2, concentration=0), "concentration"),
        (lambda: GaussianMixture(2, prior_scale=-1), "prior_scale"),
        (lambda: GaussianMixture(2, prior_mean=[0, 0, 0]), "prior_mean"),
        (lambda: GaussianMixture(2, concentration=[1, 2, 3]), "concentration"),
        (lambda: GaussianMixture, "not a model"),
        (lambda: "gaussian", "not a model"),
    ],
)
def test_bad_models(build, cause):
    with pytest.raises(ModelError, match=cause):
        emzoo.fit(build(), Y, method="map-em")


@pytest.mark.parametrize(
    ("model", "build"),
    [
        (LatentClass(2), lambda: pd.DataFrame({"id": np.arange(10**6), "answer": 1})),
        (LatentClass(2), lambda: np.zeros((3, 5000))),
        (HiddenMarkov(2, "categorical"), lambda: np.arange(10**6)),
        (DawidSkene(), lambda: np.c_[np.arange(10**6), np.zeros(10**6), np.arange(10**6)]),
        (DawidSkene(), lambda: np.c_[np.zeros(10**6), np.arange(10**6), np.arange(10**6) % 2]),
        (GaussianMixture(2, "diag"), lambda: np.zeros((2, 10**5))),
        (GaussianMixture(100), lambda: np.zeros((3, 2000))),
        (RegressionMixture(2), lambda: np.zeros((3, 5000))),
    ],
)
def test_what_would_exhaust_memory_meets_a_stated_limit(model, build):
    with pytest.raises(DataError, match="limit"):
        emzoo.fit(model, build())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu():
    with pytest.raises(ModelError, match="GPU.*device='cpu'"):
        emzoo.fit(TWO, Y, device="cuda")


def test_data_that_fixed_values_rule_out():
    with pytest.raises((DataError, ModelError), match="fixed|probability|impossible"):
        emzoo.fit(ThreeCoin(), [0, 1, 1], fixed={"p": 0.0, "q": 0.0})


@pytest.fixture(scope="module")
def faithful():
    return emzoo.fit(TWO, load("faithful"), starts=4)


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda fit: fit.predict(np.ones((4, 3))), "2 column"),
        (lambda fit: fit.predict(load("faithful")[["waiting"]]), "eruptions"),
        (lambda fit: fit.predict([[1, inf]]), "infinite"),
        (lambda fit: fit.predict(site="w"), "'w'"),
        (lambda fit: fit.predict_proba(filtered=True), "filtered"),
        (lambda fit: fit.forecast(3), "Forecast"),
        (lambda fit: fit.sample(0), "n is 0"),
        (lambda fit: fit.sample(3, [1, 2, 3]), "covariate"),
    ],
)
def test_bad_questions_to_a_fit(faithful, ask, cause):
    with pytest.raises((DataError, ModelError), match=cause):
        ask(faithful)


def test_bad_values_at_prediction():
    fit = emzoo.fit(PoissonMixture(2), [0, 1, 5, 7, 9], starts=4)
    with pytest.raises(DataError, match="-3"):
        fit.predict([1, -3])


@pytest.mark.parametrize("name", ["gaussian-full", "binomial", "regression", "latent-class", "dawid-skene"])
def test_columns_are_matched_by_name(name):
    row = ROWS[name]
    data = row.data(60)
    named = isinstance(data[0], pd.DataFrame)
    table = data[0] if named else pd.DataFrame(np.column_stack(data)).add_prefix("c")
    fit = emzoo.fit(row.model, table, init=row.truth)
    shuffled = table.iloc[:, ::-1].assign(note="ignored")
    np.testing.assert_allclose(fit.log_prob(shuffled), row.log_prob(fit.params, *data), atol=1e-9)


@pytest.mark.parametrize("name", [name for name in ROWS if not name.startswith("gaussian-")])
def test_a_single_new_unit_can_be_scored(name):
    row = ROWS[name]
    data = row.data(40)
    fit = emzoo.fit(row.model, *data, init=row.truth, max_iter=1)
    assert fit.log_prob(*row.take(data, [3])) == pytest.approx(row.log_prob(fit.params, *data)[[3]])


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        torch.tensor,
        pd.Series,
        lambda y: y[:, None].astype(np.int8),
        lambda y: y.astype(">f8"),
        lambda y: y.astype(object),
        lambda y: y[::-1].astype(float)[::-1],
        lambda y: torch.tensor(y, dtype=torch.bfloat16),
        lambda y: torch.tensor(y, dtype=torch.float32, requires_grad=True),
        lambda y: pd.DataFrame({"y": y}, index=y[::-1]).astype("Int64"),
    ],
)
def test_every_form_of_one_column(form):
    expected = {"means": [[Y.mean()]], "covariances": [[[Y.var()]]]}
    assert_same_params(emzoo.fit(GaussianMixture(1), form(Y)).params, expected)
