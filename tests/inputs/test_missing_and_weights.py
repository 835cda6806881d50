"""`missing=`, the search for codes that nobody named, and `weight_type`."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from test_tables import line

import emzoo
from emzoo import DataError, ModelError
from emzoo.inputs import prepare
from emzoo.models import BinomialMixture, DawidSkene, GaussianMixture, HiddenMarkov, LatentClass

RNG = np.random.default_rng(5)
N = 300
CLINIC = pd.DataFrame({"pulse": RNG.normal(70, 9, N).round(), "age": RNG.integers(18, 96, N)})
CLINIC.loc[0, "age"], CLINIC.loc[1, "pulse"] = 99, 99.0
IS_MISSING = np.arange(N) % 13 == 5
ONE = GaussianMixture(1, "diag")


def coded(code, column="pulse"):
    return CLINIC.assign(
        **{column: CLINIC[column].astype(type(code) if code == "n/a" else float).mask(IS_MISSING, code)}
    )


MEANS = [CLINIC["pulse"][~IS_MISSING].mean(), CLINIC["age"].mean()]


@pytest.mark.parametrize(
    ("data", "missing"),
    [
        (coded(-1), [-1]),
        (coded(-1), "-1"),
        (coded(-1).astype("Int64"), {"pulse": -1}),
        (coded(999.9).to_numpy(np.float32), [999.9]),
        (torch.tensor(coded(0).to_numpy(int)), {0: [0]}),
        (coded(-1).to_numpy().tolist(), [-1]),
        (coded("n/a"), ["n/a", -5]),
        (coded("n/a").to_numpy(), ["n/a"]),
        (dd.from_pandas(coded(-1), npartitions=3), {"pulse": [-1]}),
    ],
)
@pytest.mark.slow
def test_named_codes_are_missing_cells(data, missing):
    assert_allclose(emzoo.fit(ONE, data, missing=missing).params["means"][0], MEANS, 1e-6)


def test_codes_are_saved_and_applied_to_new_rows(tmp_path):
    emzoo.fit(ONE, CLINIC, missing={"pulse": [99]}).save(tmp_path / "fit")
    fit = emzoo.load(tmp_path / "fit")
    assert_allclose(fit.params["means"][0], [CLINIC["pulse"][CLINIC["pulse"] != 99].mean(), MEANS[1]])
    expected = fit.log_prob([[np.nan, 99]])
    assert np.isfinite(expected) and expected < -3
    assert_allclose([fit.log_prob([[99, 99]]), fit.log_prob({"age": [99], "pulse": [99]})], [expected] * 2)


def test_codes_reach_functions_chains_and_ratings_but_no_ids():
    fit = emzoo.fit(line, CLINIC["age"].to_numpy(), coded(-1)["pulse"].to_numpy(), missing={"y": [-1]})
    assert_allclose(
        fit.params["b"], np.polyfit(CLINIC["age"][~IS_MISSING], CLINIC["pulse"][~IS_MISSING], 1)[0], 1e-5
    )
    sequences = [x.tolist() for x in np.split(coded(-1)["pulse"].to_numpy(), [40, 100])]
    assert_allclose(emzoo.fit(HiddenMarkov(1), sequences, missing=[-1]).params["means"][0, 0], MEANS[0])
    ratings = pd.DataFrame(
        {"rating": [0, 0, 1, 9, 1, 1], "item": [8, 8, 9, 9, 999, 999], "rater": [9, 1] * 3}
    )
    fit = emzoo.fit(DawidSkene(), ratings, missing=[9], starts=1)
    assert (fit.model.categories, fit.model.raters, fit.n_rows) == ((0, 1), (1, 9), 3)


def with_values(x, *values):
    return pd.Series([*x, *values], name="it")


SCALE = np.arange(N) % 5 + 1


@pytest.mark.parametrize(
    ("model", "others", "codes"),
    [
        (ONE, CLINIC["pulse"], [999]),
        (ONE, CLINIC["age"], [-99]),
        (ONE, CLINIC["age"], [-9999, 9998, 9999]),
        (ONE, RNG.normal(12, 8, N), [-99.9]),
        (ONE, RNG.normal(15, 3, N), [99]),
        (ONE, RNG.lognormal(10, 0.7, N), [-999]),
        (ONE, RNG.lognormal(10, 0.7, N), [9999999]),
        (ONE, np.r_[RNG.uniform(5, 330, N - 2), 999, 999], [999]),
        (LatentClass(1), SCALE, [98, 99]),
        (LatentClass(1), SCALE % 2, [-9]),
    ],
)
def test_an_obvious_code_is_refused_even_once(model, others, codes):
    listed = ", ".join(map(str, codes))
    with pytest.raises(DataError, match=rf"'it' holds {listed}, .*missing=\[{listed}\]"):
        prepare(model, [with_values(others, *codes)])
    assert len(prepare(model, [with_values(others, *codes)], missing=[])[1].args[0]) == N + len(codes)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (ONE, [CLINIC]),
        (ONE, [with_values(RNG.lognormal(4, 0.7, N).round().clip(max=300), 999)]),
        (ONE, [with_values(RNG.uniform(0, 60, N).round(), 99, 99)]),
        (ONE, [with_values(RNG.normal(0, 30, N).round().clip(-80), -99)]),
        (ONE, [with_values(RNG.normal(0, 1, N), 5000)]),
        (ONE, [np.arange(1000)]),
        (ONE, [RNG.choice([4.99, 9.99, 14.99, 19.99, 99.99], N)]),
        (LatentClass(1), [with_values(SCALE, 9)]),
        (LatentClass(1), [with_values(SCALE * 10, 999)]),
        (LatentClass(1), [with_values(SCALE * 0, 99)]),
        (BinomialMixture(1), [with_values(SCALE, 99), np.r_[SCALE + 5, 999]]),
    ],
)
def test_ordinary_values_pass(model, data):
    assert len(prepare(model, data)[1].args[0]) == len(data[0])


def test_a_code_is_found_in_one_partition_and_in_new_rows(tmp_path, monkeypatch):
    x = np.r_[RNG.normal(size=50_000), -9999, 0.5]
    monkeypatch.setattr("emzoo.inputs.partitions.mapped.BLOCK_BYTES", 2**16)
    np.save(tmp_path / "x.npy", x)
    for data in da.from_array(x, chunks=7000), np.load(tmp_path / "x.npy", mmap_mode="r"):
        with pytest.raises(DataError, match="holds -9999"):
            emzoo.fit(ONE, data)
    fit = emzoo.fit(ONE, CLINIC)
    with pytest.raises(DataError, match="'pulse' holds 9999"):
        fit.predict(coded(9999))
    assert_allclose(fit.log_prob(coded(9999), missing=[9999]), fit.log_prob(coded(np.nan)))


def test_bad_options_are_named():
    with pytest.raises(DataError, match="missing names the column 'puls'"):
        emzoo.fit(ONE, CLINIC, missing={"puls": [0]})
    with pytest.raises(ModelError, match="numbers or words"):
        emzoo.fit(ONE, CLINIC, missing=True)
    with pytest.raises(ModelError, match="'frequency' or 'sampling'"):
        emzoo.fit(ONE, CLINIC, sample_weight=SCALE, weight_type="survey")


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("weights", "given", "found"),
    [
        (SCALE, None, "frequency"),
        (SCALE * 1.5, "frequency", "frequency"),
        (SCALE * 700, "sampling", "sampling"),
        (np.r_[SCALE[:-1], 0.5], None, "sampling"),
    ],
)
@pytest.mark.slow
def test_the_type_of_the_weights_sets_n_and_the_errors(weights, given, found, is_lazy):
    x = coded(np.nan)["pulse"].to_numpy()
    fit = emzoo.fit(
        ONE, da.from_array(x, chunks=110) if is_lazy else x, sample_weight=weights, weight_type=given
    )
    x, w = x[~IS_MISSING], weights[~IS_MISSING]
    squares = (x - np.average(x, weights=w)) ** 2
    is_sampling = found == "sampling"
    assert fit.weight_type == found and ("sampling weights" in fit.summary()) == is_sampling
    assert_allclose(fit.n_rows, len(x) if is_sampling else w.sum())
    error = np.sqrt((w**2 if is_sampling else w) @ squares) / w.sum()
    assert_allclose(fit.standard_errors()["means"][0, 0], error, 5e-3)
