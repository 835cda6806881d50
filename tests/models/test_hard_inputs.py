"""Small inputs on which mixture libraries go wrong, and changes of units that must not matter."""

import re

import numpy as np
import pandas as pd
import pytest
from zoo_rows import ROWS, assert_same_params, matrices

import emzoo
from emzoo import DataError
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass, RegressionMixture

on_both_passes = pytest.mark.usefixtures("both_passes")


def pair(seed, gap=8.0):
    """Two unit normal groups of 100 rows."""
    return np.random.default_rng(seed).normal(size=200) + np.repeat([0, gap], 100)


def deviations(fit):
    return np.sqrt(fit.params["covariances"].ravel())


@on_both_passes
def test_a_tiny_scale_meets_no_variance_floor():
    fit = emzoo.fit(GaussianMixture(2), pair(1) * 1e-5)
    assert deviations(fit) == pytest.approx([8.5156e-6, 9.9206e-6], rel=1e-4)
    assert fit.log_likelihood == pytest.approx(1897.034, abs=1e-3)


@on_both_passes
def test_a_noisy_column_in_large_units_does_not_lead():
    rng, group = np.random.default_rng(2), np.repeat([0, 1], 150)
    x = np.c_[rng.normal(8.0 * group), rng.normal(5e4, 1e4, 300)]
    fit = emzoo.fit(GaussianMixture(2), x)
    assert fit.log_likelihood == pytest.approx(-3817.651, abs=1e-3)
    np.testing.assert_array_equal(fit.predict(x), group)


@on_both_passes
@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_timestamps_keep_their_digits(covariance):
    fit = emzoo.fit(GaussianMixture(2, covariance), pair(3, gap=10) + 1.7e9)
    assert deviations(fit) == pytest.approx([1.06632, 0.98026], abs=1e-5)
    assert fit.log_likelihood == pytest.approx(-426.845, abs=1e-3)
    assert fit.findings == []


@on_both_passes
def test_a_far_tight_cluster_is_real():
    groups = np.random.default_rng(21).normal([[0], [1e6]], [[1], [1e-3]], (2, 200))
    fit = emzoo.fit(GaussianMixture(2), groups.ravel())
    assert fit.params["means"].ravel() == pytest.approx(groups.mean(1), rel=0, abs=1e-8)
    assert fit.params["covariances"].ravel() == pytest.approx(groups.var(1), rel=1e-6, abs=0)
    assert fit.findings == []


@on_both_passes
def test_narrow_types_are_widened():
    x = pair(4, gap=10)
    single, byte = (x + 2e4).astype(np.float32), np.round(10 * x + 60).astype(np.uint8)
    assert emzoo.fit(GaussianMixture(2), single).log_likelihood == pytest.approx(-420.558, abs=1e-3)
    assert emzoo.fit(GaussianMixture(2), byte).log_likelihood == pytest.approx(-881.949, abs=1e-3)


@on_both_passes
@pytest.mark.parametrize(
    ("extra", "named"), [({"batch": 3.0}, ["batch"]), ({"mm": 10 * pair(5)}, ["cm", "mm"])]
)
@pytest.mark.slow
def test_a_redundant_column_is_named_and_the_remedies_work(extra, named):
    table = pd.DataFrame({"cm": pair(5)} | extra)
    with pytest.raises(DataError, match="map-em") as caught:
        emzoo.fit(GaussianMixture(2), table)
    assert all(f"'{name}'" in str(caught.value) for name in named)
    for remedy in (
        emzoo.fit(GaussianMixture(2), table[["cm"]]),
        emzoo.fit(GaussianMixture(2), table, method="map-em"),
    ):
        np.testing.assert_array_equal(remedy.predict(table), np.repeat([0, 1], 100))


@on_both_passes
@pytest.mark.slow
def test_rounding_does_not_pass_for_clusters():
    x = np.random.default_rng(6).normal(10, 1.2, 400).round()
    best = emzoo.select([GaussianMixture(k) for k in range(1, 7)], x).best
    assert (best.model.k, best.bic) == (1, pytest.approx(1337.0, abs=0.05))


@on_both_passes
@pytest.mark.parametrize(
    ("k", "x", "counts"),
    [
        (5, np.repeat([[0.0, 1], [2, 5], [4, 2]], 20, axis=0), {"5", "3"}),
        (2, np.random.default_rng(7).normal(size=(12, 30)), {"12", "30"}),
    ],
)
def test_too_few_rows_are_counted_and_a_prior_helps(k, x, counts):
    with pytest.raises(DataError, match="map-em") as caught:
        emzoo.fit(GaussianMixture(k), x)
    assert counts <= set(re.findall(r"\d+", str(caught.value)))
    fit = emzoo.fit(GaussianMixture(k), x, method="map-em", starts=8)
    assert fit.converged and np.linalg.eigvalsh(fit.params["covariances"]).min() > 0


@on_both_passes
def test_a_sentinel_value_is_named_by_its_row():
    try:
        told = " ".join(map(str, emzoo.fit(GaussianMixture(2), np.append(pair(8), -9999)).findings))
    except DataError as error:
        told = str(error)
    assert re.search(r"rows? 200\b", told)


@on_both_passes
def test_cells_missing_at_random_do_not_bias_the_mean():
    x = np.random.default_rng(9).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 400)
    x[x[:, 0] > 0.3, 1] = np.nan
    means = emzoo.fit(GaussianMixture(1), x).params["means"]
    assert means[0] == pytest.approx([0.007314, -0.006362], abs=2e-6)


@on_both_passes
def test_a_frequency_table_counts_people_not_patterns():
    rng = np.random.default_rng(10)
    chance = np.where(rng.random((1000, 1)) < 0.35, 0.85, 0.2)
    patterns, counts = np.unique((rng.random((1000, 4)) < chance).astype(int), axis=0, return_counts=True)
    fit = emzoo.fit(LatentClass(2), patterns, sample_weight=counts)
    assert (fit.log_likelihood, fit.bic) == pytest.approx((-2379.2446, 4820.659), abs=1e-3)


@on_both_passes
@pytest.mark.slow
def test_slow_convergence_is_not_taken_for_arrival():
    x = np.random.default_rng(12).normal(np.repeat([0, 2.2], [1700, 300]))
    fit = emzoo.fit(GaussianMixture(2), x)
    assert fit.params["weights"] == pytest.approx([0.8604, 0.1396], abs=1e-4)
    assert fit.log_likelihood == pytest.approx(-3274.577, abs=1e-3)


@on_both_passes
@pytest.mark.slow
def test_regimes_that_differ_only_in_volatility():
    x = np.random.default_rng(13).normal(0, np.tile([0.001, 0.003], 3).repeat(80))
    fit = emzoo.fit(HiddenMarkov(2), x)
    assert sorted(deviations(fit)) == pytest.approx([0.00109, 0.00312], abs=1e-5)
    assert fit.log_likelihood == pytest.approx(2325.54, abs=0.01)


@on_both_passes
def test_a_chain_starts_at_its_first_observation():
    known = {"start": [0.9, 0.1], "transitions": [[0.2, 0.8], [0.6, 0.4]], "probs": [[0.9, 0.1], [0.2, 0.8]]}
    fit = emzoo.fit(HiddenMarkov(2, "categorical"), [0, 1, 1, 0], fixed=known)
    assert (fit.log_likelihood, fit.n_params) == (pytest.approx(-2.1049736906, abs=1e-9), 0)


@on_both_passes
@pytest.mark.parametrize(
    ("codes", "unseen"),
    [
        ([0, 1, 2], 3),
        ([1, 2, 3], 0),
        ([-5, 10**9, 99], 7),
        ([0.5, 1.5, 2.0], 2.5),
        (["no", "yes", "?"], "eh"),
    ],
)
@pytest.mark.slow
def test_categories_may_have_any_codes(codes, unseen):
    rng, probs = np.random.default_rng(15), [[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]]
    answers = [rng.choice(3, size=4, p=probs[z]) for z in rng.integers(0, 2, 300)]
    table = pd.DataFrame(np.array(codes)[answers], columns=["q1", "q2", "q3", "q4"])
    fit = emzoo.fit(LatentClass(2), table, starts=8)
    assert (fit.n_params, fit.log_likelihood) == (17, pytest.approx(-1116.348, abs=1e-3))
    with pytest.raises(DataError, match=f"q3.*{unseen}"):
        fit.predict(table.assign(q3=unseen))


@pytest.mark.parametrize("method", ["em", "map-em", "hard-em"])
@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
@pytest.mark.slow
def test_shifting_rescaling_and_reordering_columns(covariance, method):
    rng = np.random.default_rng([len(covariance), len(method)])
    x = rng.normal(rng.normal(0, 3, (3, 3))[rng.choice(3, 180)])
    scale = 10 ** rng.uniform(-6, 6, 1 if covariance == "spherical" else 3) * rng.choice([-1, 1], 3)
    shift, order = 1e4 * scale * rng.normal(size=3), rng.permutation(3)
    plain, moved = (
        emzoo.fit(GaussianMixture(3, covariance), rows, method=method, starts=32)
        for rows in (x, (x * scale + shift)[:, order])
    )
    jacobian, back = len(x) * np.log(np.abs(scale)).sum(), order.argsort()
    assert moved.log_likelihood == pytest.approx(plain.log_likelihood - jacobian, abs=1e-4)
    means = (moved.params["means"][:, back] - shift) / scale
    spreads = matrices(moved.params["covariances"], covariance, 3, 3)[:, back][:, :, back]
    match = means[:, 0].argsort()
    found = {
        "weights": moved.params["weights"],
        "means": means,
        "covariances": spreads / np.outer(scale, scale),
    }
    expected = plain.params | {"covariances": matrices(plain.params["covariances"], covariance, 3, 3)}
    assert_same_params({site: each[match] for site, each in found.items()}, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ["em", "map-em"])
def test_the_units_of_a_regression_do_not_matter(method):
    x, y = ROWS["regression"].data(200)
    scale, shift = np.array([1e-6, 1e5]), np.array([1.0, -3e9])
    moved_data = x * scale + shift, 1e3 * y + 1e8
    plain, moved = (
        emzoo.fit(RegressionMixture(2), *d, method=method, starts=16) for d in ((x, y), moved_data)
    )
    np.testing.assert_allclose(moved.log_prob(*moved_data), plain.log_prob(x, y) - np.log(1e3), atol=1e-4)
    assert moved.findings == []


def test_the_order_of_rows_does_not_matter():
    (x,) = ROWS["gaussian-full"].data(200)
    first, second = (emzoo.fit(GaussianMixture(2), rows, starts=16) for rows in (x, x[::-1]))
    assert_same_params(first.params, second.params, rtol=1e-4, atol=1e-5)


def test_a_small_cluster_in_large_data_is_not_lost():
    rng = np.random.default_rng(0)
    x = rng.permutation(rng.normal(np.repeat([[0, 0], [5, 0], [2, 12]], [60_000, 60_000, 40], axis=0)))
    fit = emzoo.fit(GaussianMixture(3), x)
    assert np.bincount(fit.predict(x)).min() == 40


@pytest.mark.parametrize(("method", "columns"), [("em", 25), ("map-em", 13), ("vb", 13)])
@pytest.mark.slow
def test_one_telling_column_among_many(method, columns):
    x, group = np.random.default_rng(0).normal(size=(400, columns)), np.repeat([0, 1], 200)
    x[:, 0] += 8 * group
    assert (emzoo.fit(GaussianMixture(2), x, method=method, starts=12).predict(x) == group).all()


def test_the_default_prior_swamps_no_group():
    x = np.random.default_rng(0).normal(np.repeat([0, 1e6], 200), np.repeat([1, 1e-3], 200))
    variances = emzoo.fit(GaussianMixture(2), x, method="map-em", starts=4).params["covariances"]
    np.testing.assert_allclose(variances.ravel(), x.reshape(2, -1).var(1), rtol=0.05)
