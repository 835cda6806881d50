"""Data larger than memory give the fit that the same data give in memory."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from distributed import Client, LocalCluster

import emzoo
from emzoo.inference.data import opening
from emzoo.inputs import partitions
from emzoo.models import (
    DawidSkene,
    GaussianMixture,
    HiddenMarkov,
    LatentClass,
    PoissonMixture,
    RegressionMixture,
    StudentMixture,
)

START = {"weights": [0.5, 0.5], "means": [[1.0, 0.0], [2.0, 3.0]], "covariances": np.eye(2)}
STEPS = {"max_iter": 4, "tol": 0, "accelerate": False}


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """Otherwise the sample would hold all of such short data, and no pass would go over partitions."""
    monkeypatch.setattr(opening, "sample_size", lambda part: 15)


def two_blobs(rows, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, 2)) + np.outer(random.random(rows) < 0.3, [4, 3])


def assert_same(fit, expected, rtol=1e-9):
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, rel=rtol)
    assert (fit.n_rows, fit.n_params) == (expected.n_rows, expected.n_params)
    for name, value in expected.params.items():
        np.testing.assert_allclose(fit.params[name], value, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("method", ["em", "map-em", "vb"])
@pytest.mark.slow
def test_a_dask_array_equals_the_array(method):
    x = two_blobs(25_000)
    x[::17, 1] = np.nan
    expected = emzoo.fit(GaussianMixture(2), x, method=method, init=START, **STEPS)
    fit = emzoo.fit(GaussianMixture(2), da.from_array(x, (9_000, 1)), method=method, init=START, **STEPS)
    assert_same(fit, expected)
    np.testing.assert_allclose(fit.history, expected.history, rtol=1e-11)


@pytest.mark.slow
def test_a_parquet_folder_is_searched_weighted_and_predicted(tmp_path):
    table = pd.DataFrame(two_blobs(3000), columns=["a", "b"]).assign(count=np.arange(3000) % 3)
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    fit = emzoo.fit(GaussianMixture(2), lazy[["a", "b"]], sample_weight=lazy["count"])
    expected = emzoo.fit(GaussianMixture(2), table[["a", "b"]], sample_weight=table["count"])
    assert_same(fit, expected, 1e-6)
    np.testing.assert_array_equal(fit.predict(lazy[["b", "a"]]).compute(), expected.predict(table))
    np.testing.assert_allclose(fit.predict_proba(lazy).compute(), expected.predict_proba(table), atol=1e-5)
    assert fit.icl == pytest.approx(expected.icl)
    np.testing.assert_allclose(fit.standard_errors()["means"], expected.standard_errors()["means"], rtol=1e-4)


def test_a_category_in_one_row_of_one_partition_is_known():
    table = pd.DataFrame(np.random.default_rng(1).choice(["no", "yes"], (30_000, 3)), columns=list("abc"))
    table.loc[29_999, "b"] = "unsure"
    start = {
        "weights": [0.4, 0.6],
        "a_probs": [[0.3, 0.7], [0.6, 0.4]],
        "b_probs": [0.4, 0.2, 0.4],
        "c_probs": 0.5,
    }
    lazy = dd.from_pandas(table, npartitions=3)
    assert_same(*(emzoo.fit(LatentClass(2), each, init=start, **STEPS) for each in (lazy, table)))


@pytest.mark.parametrize("method", ["em", "vb"])
@pytest.mark.slow
def test_a_regression_whose_partitions_differ_in_their_covariates(method):
    random = np.random.default_rng(2)
    x = np.sort(random.normal(size=900))[:, None]
    y = np.where(random.random(900) < 0.5, 2 * x[:, 0], 1 - x[:, 0]) + 0.3 * random.normal(size=900)
    start = {"weights": 0.5, "intercepts": [0, 1], "slopes": [[1], [0]], "variances": 1}
    inputs = (da.from_array(x, 300), da.from_array(y, 200)), (x, y)
    assert_same(
        *(emzoo.fit(RegressionMixture(2), *each, method=method, init=start, **STEPS) for each in inputs)
    )


@pytest.mark.slow
def test_a_model_with_no_closed_form_takes_partitions():
    x = np.random.default_rng(3).standard_t(4, (300, 1))
    start = {"weights": 1, "means": 0, "covariances": 1, "degrees_of_freedom": 5}
    assert_same(
        *(emzoo.fit(StudentMixture(1), each, init=start) for each in (da.from_array(x, 150), x)), 1e-5
    )


@pytest.mark.slow
def test_a_memory_map_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions.mapped, "BLOCK_BYTES", 8_000)
    x = two_blobs(2000).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    fit, expected = (emzoo.fit(GaussianMixture(2), each, init=START, **STEPS) for each in (mapped, x))
    assert len(fit.task.partitions.lengths) == 4
    assert_same(fit, expected)
    kept = fit.task.problem(priors=False).loader.kept
    assert len(kept) == 4
    np.testing.assert_allclose(fit.log_prob(mapped), expected.log_prob(x))
    # A chain cannot be cut into blocks, so it is read whole.
    assert_same(
        *(emzoo.fit(HiddenMarkov(2), each, init={"means": START["means"]}, **STEPS) for each in (mapped, x))
    )


def test_what_partitions_cannot_serve_is_refused():
    def autoregression(x):
        slope = pyro.param("slope", torch.tensor(0.0))
        with pyro.plate("steps", len(x)):
            pyro.sample("x", dist.Normal(slope * x.roll(1), 1.0), obs=x)

    lazy = da.from_array(two_blobs(100)[:, 0], 50)
    for model in (HiddenMarkov(2), autoregression):
        with pytest.raises(emzoo.ModelError, match="independent rows"):
            emzoo.fit(model, lazy)
    with pytest.raises(emzoo.ModelError, match="larger than memory"):
        emzoo.fit(GaussianMixture(2), lazy, method="nuts")


def test_ratings_are_refused_since_an_item_may_span_partitions():
    ratings = pd.DataFrame(
        {"item": np.arange(900) % 300, "rater": np.arange(900) // 300, "rating": np.arange(900) % 2}
    )
    with pytest.raises(emzoo.ModelError, match="independent rows"):
        emzoo.fit(DawidSkene(), dd.from_pandas(ratings, npartitions=3))


def test_a_prior_taken_from_the_rows_is_refused():
    def empirical(x):
        mean = pyro.sample("mean", dist.Normal(x.mean(), 0.01))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, 1.0), obs=x)

    with pytest.raises(emzoo.ModelError, match="all its rows at once"):
        emzoo.fit(empirical, da.from_array(two_blobs(900)[:, 0], 300), method="map-em")


@pytest.mark.parametrize("row", [20_001, 20_005], ids=["among the evenly spaced rows", "between them"])
@pytest.mark.parametrize("value", [-1, np.inf])
def test_a_bad_row_is_named_by_its_place_in_the_data(row, value):
    counts = np.arange(30_000.0) % 7
    counts[row] = value
    with pytest.raises(emzoo.DataError, match=rf"[Rr]ow {row}\b"):
        emzoo.fit(PoissonMixture(2), da.from_array(counts, 10_000))


@pytest.mark.slow
def test_weights_that_are_0_on_every_evenly_spaced_row():
    x, weights = two_blobs(20_000), np.arange(20_000) % 2
    fit = emzoo.fit(GaussianMixture(2), da.from_array(x, 5000), sample_weight=weights, init=START, **STEPS)
    assert_same(fit, emzoo.fit(GaussianMixture(2), x[1::2], init=START, **STEPS))
    with pytest.raises(emzoo.DataError, match="Every sample_weight is 0"):
        emzoo.fit(GaussianMixture(2), da.from_array(x, 5000), sample_weight=0 * weights)


@pytest.mark.slow
def test_the_search_finds_a_cluster_of_a_few_rows_in_one_partition():
    x = two_blobs(60_000)
    x[40_001:40_041:2] += 60  # between the evenly spaced rows that the priors are taken from
    fit = emzoo.fit(GaussianMixture(3), da.from_array(x, 20_000))
    assert fit.params["weights"][2] == pytest.approx(20 / 60_000)
    np.testing.assert_allclose(fit.params["means"][2], x[40_001:40_041:2].mean(0))


@pytest.mark.slow
def test_a_cluster_fits_more_data_than_its_workers_may_hold():
    limit, pieces, rows, columns = 1.4e9, 72, 125_000, 20
    assert pieces * rows * columns * 8 > limit

    def piece(block_id):
        random = np.random.default_rng(block_id[0])
        return random.random((rows, columns)) + 10 * (np.arange(rows) % 4 == 0)[:, None]

    lazy = da.map_blocks(piece, chunks=((rows,) * pieces, (columns,)), meta=np.empty((0, 0)))
    start = {"weights": 0.5, "means": np.repeat([[1.0], [9.0]], columns, 1), "covariances": 1}
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # A worker past its limit is still killed. One that merely paused would hang the test.
    no_pause = dask.config.set({"distributed.worker.memory.pause": False})
    with no_pause, LocalCluster(memory_limit=limit, **settings) as cluster, Client(cluster):
        fit = emzoo.fit(GaussianMixture(2, "spherical"), lazy, init=start, max_iter=1)
        small = [
            emzoo.fit(GaussianMixture(2), x, init=START, **STEPS)
            for x in (da.from_array(two_blobs(900), 300), two_blobs(900))
        ]
    assert_same(*small)
    assert fit.n_rows == pieces * rows
    np.testing.assert_allclose(fit.params["weights"], [0.75, 0.25])
    np.testing.assert_allclose(fit.params["means"], np.repeat([[0.5], [10.5]], columns, 1), atol=2e-3)
    np.testing.assert_allclose(fit.params["covariances"], 1 / 12, rtol=1e-3)
