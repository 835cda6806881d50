"""The worked examples of Li Hang's chapter 9, and the classic demonstrations of Gaussian mixtures."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import cluster, mixture
from zoo_rows import assert_same_params

import emzoo
from emzoo.datasets import load
from emzoo.models import BinomialMixture, GaussianMixture, ThreeCoin

pytestmark = pytest.mark.usefixtures("both_passes")


def coins(values):
    return dict(zip(("pi", "p", "q"), values, strict=True))


def one_column(weights, means, variances):
    return {
        "weights": weights,
        "means": np.reshape(means, (-1, 1)),
        "covariances": np.reshape(variances, (-1, 1, 1)),
    }


def error_rate(predicted, truth):
    """For two groups, after matching the labels."""
    return min(np.mean(predicted == truth), np.mean(predicted != truth))


@pytest.mark.parametrize("options", [{}, {"max_iter": 1, "tol": 0, "accelerate": False}])
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ((0.5, 0.5, 0.5), (0.5, 0.6, 0.6)),
        ((0.4, 0.6, 0.7), (0.40641711, 0.53684211, 0.64324324)),
        ((0.46, 0.55, 0.67), (0.46186284, 0.53459500, 0.65613464)),
    ],
)
def test_three_coins(start, end, options):
    fit = emzoo.fit(ThreeCoin(), load("three-coin"), init=coins(start), **options)
    assert_same_params(fit.params, coins(end), rtol=0, atol=1e-7)
    assert fit.log_likelihood == pytest.approx(-6.73011667, abs=1e-7)


def test_exercise_9_2_the_free_energy_falls_short_by_the_divergence():
    heads, params = load("three-coin"), coins((0.4, 0.6, 0.7))
    joint = [0.6, 0.4] * stats.bernoulli.pmf(heads, [0.7, 0.6])
    posterior, log_likelihood = joint / joint.sum(1, keepdims=True), np.log(joint.sum(1)).sum()
    for q in (posterior, softmax(np.random.default_rng(0).normal(size=(10, 2)), 1)):
        expected = log_likelihood - stats.entropy(q, posterior, axis=1).sum()
        assert emzoo.free_energy(ThreeCoin(), heads, q=q, params=params) == pytest.approx(expected)


def test_exercise_9_3_from_default_settings():
    fit = emzoo.fit(GaussianMixture(2), load("exercise-9.3"))
    best = one_column([0.13317228, 0.86682772], [-57.51107686, 32.98488732], [90.24987768, 429.45834271])
    assert_same_params(fit.params, best, rtol=1e-5)
    assert fit.log_likelihood == pytest.approx(-71.06336186, abs=1e-7)


def test_exercise_9_3_stays_in_the_basin_of_init():
    init = one_column([0.4, 0.6], [20, 22], [80, 1900])
    fit = emzoo.fit(GaussianMixture(2), load("exercise-9.3"), init=init)
    local = one_column([0.3423, 0.6577], [19.7221, 21.5637], [68.891, 1984.695])
    assert_same_params(fit.params, local, rtol=2e-4)
    assert fit.log_likelihood == pytest.approx(-73.7559, abs=1e-4)


def test_one_component_is_plain_maximum_likelihood():
    assert emzoo.fit(BinomialMixture(1), [7], [10]).params["probs"] == pytest.approx([0.7])
    y = load("exercise-9.3")["y"].to_numpy()
    assert_same_params(emzoo.fit(GaussianMixture(1), y).params, one_column([1], y.mean(), y.var()))


def test_hard_em_is_lloyds_algorithm():
    x = load("iris").iloc[:, :4].to_numpy()
    centres = x[[0, 1, 60]] + 0.013
    lloyd = cluster.KMeans(3, init=centres, n_init=1, tol=0).fit(x)
    options = {"init": {"means": centres}, "fixed": {"weights": [1 / 3] * 3}}
    fit = emzoo.fit(GaussianMixture(3, "tied-spherical"), x, method="hard-em", **options)
    np.testing.assert_allclose(fit.params["means"], lloyd.cluster_centers_, atol=1e-10)
    np.testing.assert_array_equal(fit.predict(x), lloyd.labels_)
    assert fit.params["covariances"] == pytest.approx(lloyd.inertia_ / x.size)


def test_means_only():
    rng = np.random.default_rng(0)
    known = {"weights": [0.5, 0.5], "covariances": [36.0, 36.0]}
    x = rng.normal(rng.choice([40, 20], 10_000), 6)
    fit = emzoo.fit(GaussianMixture(2, "spherical"), x, fixed=known)
    assert fit.params["means"][:, 0] == pytest.approx([20, 40], abs=0.3)
    assert_same_params(fit.params, known, rtol=1e-12, atol=0)
    assert fit.n_params == 2


def test_three_dimensions():
    x = np.random.default_rng(0).normal(np.repeat([[0, 0, 0], [2, 2, 1]], 100, axis=0))
    peer = mixture.GaussianMixture(2, reg_covar=0, tol=1e-13, max_iter=5000, random_state=0).fit(x)
    fit = emzoo.fit(GaussianMixture(2), x)
    assert fit.log_likelihood == pytest.approx(peer.score(x) * len(x), abs=1e-6)
    np.testing.assert_allclose(fit.params["means"], peer.means_[peer.means_[:, 0].argsort()], atol=1e-4)


def test_height_and_weight_reveal_sex():
    table = load("height-weight")
    fit = emzoo.fit(GaussianMixture(2), table[["height", "weight"]])
    assert fit.log_likelihood == pytest.approx(-1408.38821, abs=1e-5)
    assert error_rate(fit.predict(table), table["sex"] == "M") == pytest.approx(0.13, abs=0.0051)


@pytest.mark.parametrize(
    ("covariance", "bic", "errors"),
    [("spherical", 8049.67, 0.044), ("diag", 7771.86, 0.011), ("tied", 7347.49, 0.001), ("full", 6850.91, 0)],
)
@pytest.mark.slow
def test_sheared_blobs_reach_the_best_known_bic(covariance, bic, errors):
    table = load("sheared-blobs")
    fit = emzoo.fit(GaussianMixture(2, covariance), table[["x1", "x2"]])
    assert fit.bic == pytest.approx(bic, abs=0.01)
    assert error_rate(fit.predict(table), table["group"]) == pytest.approx(errors, abs=5e-4)
