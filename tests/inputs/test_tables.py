"""Tables of every library, rows paired by index, columns matched by name, and results that join back."""

import datetime

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import emzoo
from emzoo import DataError
from emzoo.models import DawidSkene, GaussianMixture, HiddenMarkov, LatentClass, RegressionMixture
from emzoo.models.support.ordinal import natural_order

RNG = np.random.default_rng(11)
KIND = np.arange(60) % 2
BIRDS = pd.DataFrame(
    {"wing": RNG.normal(20 + 15 * KIND, 1.5), "eggs": RNG.poisson(6 + 5 * KIND)}, [f"b{i}" for i in range(60)]
)
ONE = GaussianMixture(1)


def shuffled(x, seed=0):
    return x.sample(frac=1, random_state=seed)


def line(x, y):
    a, b = (pyro.param(name, torch.tensor(0.0)) for name in "ab")
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(a + b * x, 1.0), obs=y.double())


def two_samples(first, second):
    for name, x in ("first", first), ("second", second):
        mean = pyro.param(f"{name}_mean", torch.tensor(0.0))
        with pyro.plate(f"{name} rows", len(x)):
            pyro.sample(name, dist.Normal(mean, 1.0), obs=x)


FORMS = {
    "polars": pl.from_pandas,
    "lazy polars": lambda x: pl.from_pandas(x).lazy(),
    "arrow": lambda x: pa.Table.from_pandas(x, preserve_index=False),
    "arrow batch": lambda x: pa.RecordBatch.from_pandas(x, preserve_index=False),
    "records": lambda x: x.to_records(index=False),
    "list of dicts": lambda x: x.to_dict("records"),
    "dict of arrays": lambda x: {name: x[name].to_numpy() for name in x},
    "dict of series": lambda x: {
        name: shuffled(x[name], i).sort_index().loc[x.index] for i, name in enumerate(x)
    },
    "dict of dicts": lambda x: x.to_dict(),
    "nullable": lambda x: x.convert_dtypes(),
    "arrow types": lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_any_table_is_fitted_and_matched_by_name(form):
    fit = emzoo.fit(ONE, FORMS[form](BIRDS))
    assert fit.model.names == ("wing", "eggs")
    expected = stats.multivariate_normal(BIRDS.mean(), BIRDS.cov(ddof=0)).logpdf(BIRDS)
    assert_allclose(fit.log_prob(FORMS[form](BIRDS[["eggs", "wing"]])), expected)
    assert "wing" in fit.to_html() if form == "lazy polars" else len(fit.augment()) == 60


@pytest.mark.parametrize("form", [sparse.coo_matrix, sparse.csc_array, lambda x: torch.tensor(x).to_sparse()])
def test_a_sparse_matrix_has_zeros_where_it_is_empty(form):
    x = BIRDS.to_numpy() * (np.arange(60) % 5 > 0)[:, None]
    assert_allclose(emzoo.fit(ONE, form(x)).params["means"][0], x.mean(0))


def test_masked_cells_of_any_type_are_missing():
    hidden = np.arange(60) % 7 == 0
    eggs = np.ma.array(BIRDS["eggs"].to_numpy(), mask=hidden)
    assert_allclose(emzoo.fit(ONE, eggs).params["means"][0, 0], eggs.mean())
    words = np.ma.array(np.where(hidden, "junk", np.array(["no", "yes"])[KIND]), mask=hidden)
    assert emzoo.fit(LatentClass(1), words).model.priors == (("no", "yes"),)


WAITS = pd.to_timedelta(BIRDS["wing"].round(1), "min").rename("wait")


@pytest.mark.parametrize(
    "waits",
    [
        WAITS,
        WAITS.astype("timedelta64[ms]").to_numpy(),
        pl.from_pandas(WAITS.to_frame()),
        WAITS.astype(pd.ArrowDtype(pa.duration("ns"))),
        [datetime.timedelta(minutes=x) for x in BIRDS["wing"].round(1)],
    ],
)
def test_durations_are_seconds(waits):
    assert_allclose(emzoo.fit(ONE, waits).params["means"][0, 0], 60 * BIRDS["wing"].round(1).mean(), 1e-6)


@pytest.mark.parametrize("form", [lambda x: x, pl.from_pandas, lambda x: x[["seen"]]])
def test_dates_are_refused_by_name(form):
    with pytest.raises(DataError, match="'seen' holds dates"):
        emzoo.fit(ONE, form(BIRDS.assign(seen=pd.date_range("2020", periods=60))))


@pytest.mark.parametrize(
    "labels",
    [
        ["2", "10", "10+"],
        ["item2", "item10", "item11b"],
        ["under 18", "18-24", "25-100", "over 100"],
        ["-2", "-1", "0.25", "0.5", "3"],
        ["$500", "$1,000", "$20,000"],
        ["Strongly disagree", "Disagree", "Neutral", "Agree", "Strongly agree", "Don't know"],
        ["never", "rarely", "sometimes", "often", "always"],
        [1, 2.5, "other"],
    ],
)
def test_labels_come_in_their_natural_order(labels):
    assert natural_order(labels[::-1]) == natural_order(labels[1:] + labels[:1]) == labels


def test_an_ordered_categorical_of_any_library_keeps_its_order():
    order = ["egg", "chick", "adult"]
    stages = pd.Categorical.from_codes([2, 0, 1, 1], order, ordered=True)
    arrow = pa.table({"stage": pa.array(stages)})
    enum = pl.DataFrame({"stage": pl.Series(list(stages), dtype=pl.Enum(order))})
    for table in stages, pd.Series(stages), arrow, enum, arrow.to_pandas(types_mapper=pd.ArrowDtype):
        assert emzoo.fit(LatentClass(1), table).model.priors == (tuple(order),)


@pytest.mark.parametrize(("fitted", "given"), [([0, 1], [1, 0]), ([1, 0], [0, 1]), ([1], [0, 1])])
def test_integer_names_are_names(fitted, given):
    table = pd.DataFrame(BIRDS.to_numpy())
    x = table[fitted]
    expected = stats.multivariate_normal(x.mean(), x.cov(ddof=0)).logpdf(x)
    assert_allclose(emzoo.fit(ONE, x).log_prob(table[given]), expected)


def test_a_function_refuses_its_series_swapped():
    fit = emzoo.fit(line, BIRDS["wing"], BIRDS["eggs"])
    with pytest.raises(DataError, match="no column 'wing', only 'eggs'"):
        fit.log_prob(BIRDS["eggs"], BIRDS["wing"])


SLOPE = np.polyfit(BIRDS["wing"], BIRDS["eggs"], 1)[0]


def test_arguments_are_paired_by_index():
    x, y = shuffled(BIRDS["wing"], 1), shuffled(BIRDS["eggs"], 2)
    assert_allclose(emzoo.fit(RegressionMixture(1), x, y).params["slopes"][0, 0], SLOPE)
    fit = emzoo.fit(line, x, y=y)
    assert_allclose(fit.params["b"], SLOPE, 1e-6)
    assert_allclose(fit.log_prob(BIRDS["wing"], y), pd.Series(fit.log_prob(), x.index)[BIRDS.index])


def test_an_input_without_an_index_goes_by_position():
    table = shuffled(BIRDS.reset_index(drop=True))
    for x in (
        pl.from_pandas(table[["wing"]]),
        table[["wing"]].to_numpy(),
        table[["wing"]].set_axis(BIRDS.index),
    ):
        y = table["eggs"].reset_index(drop=True) if isinstance(x, pd.DataFrame) else table["eggs"]
        assert_allclose(emzoo.fit(RegressionMixture(1), x, y).params["slopes"][0, 0], SLOPE)


def test_two_samples_are_not_paired():
    wing = BIRDS["wing"].reset_index(drop=True)
    for first, second in (wing[KIND == 0], wing[KIND == 1]), (wing[:10], wing):
        fit = emzoo.fit(two_samples, first, second)
        assert_allclose([fit.params["first_mean"], fit.params["second_mean"]], [first.mean(), second.mean()])


NUMBERED = BIRDS.reset_index(drop=True)
COUNTS = pd.Series(1 + np.arange(60) % 4)


@pytest.mark.parametrize("rows", [np.arange(60)[::-1], np.arange(5, 60, 2), np.arange(90) * 7 % 40])
def test_weights_may_come_from_the_whole_table(rows):
    fit = emzoo.fit(ONE, NUMBERED.iloc[rows], sample_weight=COUNTS)
    assert_allclose(fit.params["means"][0], np.average(NUMBERED.iloc[rows], 0, COUNTS.iloc[rows]))


def test_identical_indexes_may_repeat():
    fit = emzoo.fit(ONE, BIRDS.set_axis(KIND), sample_weight=COUNTS.set_axis(KIND))
    assert_allclose(fit.params["means"][0], np.average(BIRDS, 0, COUNTS))


@pytest.mark.parametrize(
    ("table", "weights"),
    [
        (NUMBERED[:40], COUNTS[20:]),
        (NUMBERED[::2], COUNTS[::2].reset_index(drop=True)),
        (NUMBERED[::2].reset_index(drop=True), COUNTS),
        (NUMBERED.set_axis(np.arange(60) % 30), COUNTS),
        (NUMBERED.set_axis(KIND), COUNTS.set_axis(KIND[::-1])),
    ],
)
def test_indexes_that_do_not_settle_the_pairs_are_refused(table, weights):
    with pytest.raises(DataError, match=r"index of sample_weight.*to_numpy"):
        emzoo.fit(ONE, table, sample_weight=weights)


def test_labels_may_cover_only_some_rows():
    known = pd.Series([0, 1, 0], ["b7", "b2", "b1"])
    assert_array_equal(emzoo.fit(GaussianMixture(2), BIRDS, labels=known, starts=8).predict(), 1 - KIND)


def test_a_chain_takes_labels_for_each_sequence():
    states = [pd.Series(x) for x in ([0, 0, 1, 1, 1], [1, 0, 0], [0, 1, 1, 0])]
    steps = [pd.Series(RNG.normal(x)) for x in states]
    fit = emzoo.fit(HiddenMarkov(2), steps, labels=[x[::-1] for x in states], starts=1)
    assert_allclose(fit.params["transitions"], [[2 / 4, 2 / 4], [2 / 5, 3 / 5]], atol=1e-6)
    assert fit.augment().index.tolist() == [(i, t) for i, x in enumerate(states) for t in x.index]
    with pytest.raises(DataError, match="Sequence 0 has 5 steps but 3 labels"):
        emzoo.fit(HiddenMarkov(2), steps, labels=[x.to_numpy() for x in (states[1], states[0], states[2])])


TRUTH = pd.Series(np.array(["cat", "dog"])[np.arange(12) % 3 % 2], [f"{i:03}" for i in range(12)])
RATINGS = shuffled(
    pd.DataFrame([(i, r, x) for i, x in TRUTH.items() for r in "abc"], columns=["item", "rater", "rating"])
)


def test_items_are_weighted_labelled_and_returned_by_id():
    weights = pd.Series(np.arange(1, 13), TRUTH.index)
    share = [weights[x == TRUTH].sum() / weights.sum() for x in ("cat", "dog")]
    for given in shuffled(weights), shuffled(RATINGS["item"].map(weights), 3):
        fit = emzoo.fit(DawidSkene(), RATINGS, sample_weight=given, method="em", starts=2)
        assert_allclose(fit.params["weights"], share, atol=1e-6)
    table = emzoo.fit(
        DawidSkene(), RATINGS, labels=pd.Series({"004": "dog", "000": "cat"}), starts=2
    ).augment()
    assert table.columns.tolist() == ["label", "probability_cat", "probability_dog"]
    assert table["label"].to_dict() == TRUTH.to_dict()


def test_augment_joins_back_after_loading(tmp_path):
    fit = emzoo.fit(GaussianMixture(2), BIRDS, starts=8)
    fit.save(tmp_path / "birds")
    table = emzoo.load(tmp_path / "birds").augment(shuffled(BIRDS))
    assert_array_equal(BIRDS.join(table)["label"], KIND)
    pd.testing.assert_frame_equal(table.loc[BIRDS.index], fit.augment())
    assert_allclose(table.iloc[:, 1:].sum(axis=1), 1)


@pytest.mark.parametrize("method", ["disk", "tasks"])
@pytest.mark.slow
def test_the_columns_of_a_shuffled_dask_frame_stay_together(method):
    table = NUMBERED.assign(n=COUNTS, kind=KIND, key=np.arange(60) % 7)
    lazy = dd.from_pandas(table, npartitions=4).shuffle("key", shuffle_method=method)
    fit = emzoo.fit(RegressionMixture(1), lazy[["wing"]], lazy["eggs"], sample_weight=lazy["n"], starts=1)
    assert_allclose(fit.params["slopes"][0, 0], np.polyfit(table["wing"], table["eggs"], 1, w=COUNTS**0.5)[0])
    fit = emzoo.fit(GaussianMixture(2), BIRDS, starts=8)
    rows, found = dask.compute(lazy, fit.predict(lazy))
    assert_array_equal(found.loc[rows.index] if method == "disk" else found, rows["kind"])
    assert_array_equal(fit.augment(lazy).compute().sort_index()["label"], KIND)


def test_partitions_that_each_count_from_0_are_paired_by_position():
    lazy = dd.from_pandas(NUMBERED, npartitions=3).reset_index(drop=True)
    assert_allclose(
        emzoo.fit(ONE, lazy, sample_weight=COUNTS).params["means"][0], np.average(BIRDS, 0, COUNTS)
    )
    with pytest.raises(DataError, match=r"index of sample_weight.*same order"):
        emzoo.fit(ONE, dd.from_pandas(NUMBERED, npartitions=3), sample_weight=COUNTS[::-1])


def test_an_array_cannot_be_paired_with_a_shuffled_frame():
    lazy = dd.from_pandas(NUMBERED, npartitions=3).shuffle("eggs", shuffle_method="disk")
    with pytest.raises(DataError, match=r"shuffled.*persist"):
        emzoo.fit(ONE, lazy, sample_weight=COUNTS.to_numpy())


@pytest.mark.parametrize("large", [1, 10**9])
@pytest.mark.parametrize(
    "form", [lambda x: x, torch.from_numpy, lambda x: pd.DataFrame(x, copy=False).copy(), lambda x: [x]]
)
@pytest.mark.slow
def test_a_fit_does_not_follow_its_inputs(form, large, monkeypatch):
    monkeypatch.setattr("emzoo.inputs.copying.LARGE", large)
    original = np.array(BIRDS)
    data, weights = form(original.copy()), np.array(COUNTS, float)
    is_chain = isinstance(data, list)
    fit = emzoo.fit(HiddenMarkov(1) if is_chain else ONE, data, sample_weight=None if is_chain else weights)
    (data[0] if is_chain else getattr(data, "iloc", data))[:30] = 0.0
    counts, weights[:] = np.ones(60) if is_chain else weights.copy(), 0
    expected = stats.multivariate_normal(fit.params["means"][0], fit.params["covariances"][0]).logpdf(
        original
    )
    assert_allclose(fit.log_prob(), expected.sum() if is_chain else expected)
    assert_allclose(
        fit.standard_errors()["means"][0], np.sqrt(np.diag(fit.params["covariances"][0]) / counts.sum()), 1e-4
    )
    assert_array_equal(np.squeeze(fit.data[0]), original)
