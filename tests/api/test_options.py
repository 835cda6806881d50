"""Each option means one thing under every method, and a method that cannot honour it says so."""

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo import ModelError
from emzoo.datasets import load
from emzoo.models import GaussianMixture, HiddenMarkov, LatentClass, PoissonMixture

nan = np.nan
PAIRS = pytest.mark.parametrize(
    "methods", [("em", "mle"), ("map-em", "map")], ids=["likelihood", "posterior"]
)


def agreeing_fits(methods, model, *data, **options):
    ours, pyros = (emzoo.fit(model, *data, method=method, **options) for method in methods)
    assert ours.converged and pyros.converged
    assert np.diff(ours.history).min(initial=0) > -1e-8
    assert ours.history[-1] == pytest.approx(pyros.history[-1], abs=1e-4)
    assert ours.n_params == pyros.n_params
    assert_same_params(pyros.params, ours.params, rtol=5e-3, atol=2e-3)
    return ours, pyros


def assert_held(fit, fixed):
    for site, cells in fixed.items():
        held = ~np.isnan(cells)
        np.testing.assert_allclose(fit.params[site][held], np.array(cells)[held], rtol=1e-10, atol=1e-15)


FIXED = {  # the row, what is fixed, and how many parameters stay free
    "a whole site": ("gaussian-full", {"weights": [0.5, 0.5]}, 10),
    "a scalar": ("three-coin", {"p": 0.25}, 2),
    "one of two weights": ("poisson", {"weights": [0.3, nan]}, 2),
    "a simplex cell": ("hmm-categorical", {"probs": [[0.6, nan, nan], [nan] * 3]}, 6),
    "a rate": ("poisson", {"rates": [nan, 8.0]}, 2),
    "a mean cell": ("gaussian-full", {"means": [[0.5, nan], [nan, nan]]}, 10),
    "a mean cell, tied": ("gaussian-tied", {"means": [[0.5, nan], [nan, nan]]}, 7),
    "a variance": ("gaussian-diag", {"covariances": [[2.0, nan], [nan, nan]]}, 8),
    "a variance in a matrix": ("gaussian-tied", {"covariances": [[1.5, nan], [nan, nan]]}, 7),
    "a covariance": ("gaussian-tied", {"covariances": [[nan, 0.2], [0.2, nan]]}, 7),
    "no correlation": ("gaussian-full", {"covariances": [[[nan, 0], [0, nan]], [[nan, nan]] * 2]}, 10),
    "one matrix": ("gaussian-full", {"covariances": [np.eye(2), np.full((2, 2), nan)]}, 8),
    "a slope": ("regression", {"slopes": [[nan, 0.0], [nan, nan]]}, 8),
    "an intercept": ("regression", {"intercepts": [nan, 1.5]}, 8),
    "a zero transition": ("hmm-poisson", {"transitions": [[nan, nan], [0.0, nan]]}, 4),
    "a certain start": ("hmm-poisson", {"start": [1.0, 0.0]}, 4),
    "a zero probability": ("latent-class", {"colour_probs": [[nan, nan, 0.0], [nan] * 3]}, 10),
    "degrees of freedom": ("student", {"degrees_of_freedom": [4.0, 4.0]}, 11),
}


@PAIRS
@pytest.mark.parametrize("case", FIXED)
@pytest.mark.slow
def test_fixed_cells(case, methods):
    name, fixed, n_params = FIXED[case]
    row = ROWS[name]
    for fit in agreeing_fits(methods, row.model, *row.data(120), fixed=fixed, init=row.truth):
        assert_held(fit, fixed)
        assert fit.n_params == n_params


def test_a_fixed_mean_cell_moves_its_correlated_neighbour():
    (x,) = ROWS["gaussian-full"].data(100)
    slope, intercept = np.polyfit(x[:, 0], x[:, 1], 1)
    fit = emzoo.fit(GaussianMixture(1), x, fixed={"means": [[0.5, nan]]})
    assert fit.params["means"][0] == pytest.approx([0.5, intercept + slope * 0.5], abs=1e-5)


def test_free_simplex_cells_share_what_is_left():
    answers = np.repeat(["a", "b", "c"], [5, 10, 30])
    fit = emzoo.fit(LatentClass(1), answers, fixed={"0_probs": [[0.6, nan, nan]]})
    assert fit.params["0_probs"][0] == pytest.approx([0.6, 0.1, 0.3])


def test_a_search_keeps_a_fixed_cell_in_its_component():
    fixed = {"rates": [9.0, nan]}
    fit = emzoo.fit(PoissonMixture(2), *ROWS["poisson"].data(300), fixed=fixed)
    assert_held(fit, fixed)
    assert fit.params["rates"][1] == pytest.approx(2, abs=0.4)


def with_missing(name, n=120):
    *covariates, x = ROWS[name].data(n)
    rng = np.random.default_rng(1)

    def punched(x):
        return np.where(rng.random(x.shape) < 0.2, nan, x)

    if isinstance(x, list):
        return ([punched(each) for each in x],)
    if isinstance(x, np.ndarray):
        return (punched(covariates[0]), x) if name == "binomial" else (*covariates, punched(x))
    may_lack = ~x.columns.isin(["item", "rater"])
    return (x.mask((rng.random(x.shape) < 0.2) & may_lack),)


@PAIRS
@pytest.mark.parametrize(
    "name", [name for name in ROWS if not name.endswith(("spherical", "tied-diag", "process"))]
)
@pytest.mark.slow
def test_missing_cells_mean_the_same_under_every_method(name, methods):
    agreeing_fits(methods, ROWS[name].model, *with_missing(name), init=ROWS[name].truth)


@pytest.mark.parametrize("name", ["gaussian-full", "student"])
def test_missing_cells_are_integrated_out(name):
    (x,) = with_missing(name)
    fit, expected = emzoo.fit(ROWS[name].model, x, init=ROWS[name].truth), np.zeros(len(x))
    for i, seen in enumerate(~np.isnan(x)):
        if seen.any():
            marginal = {
                "means": fit.params["means"][:, seen],
                "covariances": fit.params["covariances"][:, seen][:, :, seen],
            }
            expected[i] = ROWS[name].log_prob(fit.params | marginal, x[[i, i]][:, seen])[0]
    np.testing.assert_allclose(fit.log_prob(x), expected, atol=1e-9)
    assert fit.log_likelihood == pytest.approx(expected.sum())
    empty = np.isnan(x).all(1)
    np.testing.assert_allclose(fit.predict_proba(x)[empty], [fit.params["weights"]] * empty.sum())


def test_full_labels_give_each_groups_own_estimates():
    x, species = load("iris").iloc[:130, :4], np.repeat([2, 0, 1], 50)[:130]
    groups = [x[species == z] for z in range(3)]
    expected = {
        "weights": [len(each) / len(x) for each in groups],
        "means": [each.mean() for each in groups],
        "covariances": [each.cov(ddof=0) for each in groups],
    }
    assert_same_params(emzoo.fit(GaussianMixture(3), x, labels=species).params, expected)


def test_partial_labels_maximise_the_semi_supervised_likelihood():
    (x,) = ROWS["poisson"].data(120)
    labels = np.where(np.arange(120) % 4 == 0, x < 6, -1)

    def loss(free):
        joint = np.log([free[0], 1 - free[0]]) + stats.poisson.logpmf(x[:, None], free[1:])
        return -np.where(labels < 0, logsumexp(joint, 1), joint[np.arange(120), labels]).sum()

    best = optimize.minimize(loss, [0.6, 9, 2], method="Nelder-Mead", tol=1e-9)
    fit = emzoo.fit(PoissonMixture(2), x, labels=labels)
    assert fit.history[-1] == pytest.approx(-best.fun, abs=1e-6)
    assert fit.params["rates"] == pytest.approx(best.x[1:], abs=1e-4)


@PAIRS
@pytest.mark.parametrize(
    "name", ["three-coin", "gaussian-full", "latent-class", "dawid-skene", "hmm-poisson"]
)
@pytest.mark.slow
def test_labels_and_weights_mean_the_same_under_every_method(name, methods):
    row, rng = ROWS[name], np.random.default_rng(2)
    data = row.data(120)
    n = sum(map(len, data[0])) if isinstance(row.model, HiddenMarkov) else 120
    labels, weights = rng.choice([-1, 0, 1], n, p=[0.94, 0.03, 0.03]), rng.choice([0, 0.5, 1, 3], 120)
    agreeing_fits(methods, row.model, *data, labels=labels, sample_weight=weights, init=row.truth)


def test_a_row_without_weight_has_no_say():
    y = load("exercise-9.3")["y"].to_numpy()
    for method in ("em", "map-em"):
        weights = np.append(np.ones(15), 0)
        weighted = emzoo.fit(GaussianMixture(2), np.append(y, 1e12), sample_weight=weights, method=method)
        assert_same_params(weighted.params, emzoo.fit(GaussianMixture(2), y, method=method).params, rtol=1e-4)


@pytest.mark.parametrize("method", ["em", "map-em", "hard-em", "mle"])
@pytest.mark.parametrize("rates", [[1, 10], [10, 1]])
def test_a_partial_init_sets_the_order(method, rates):
    fit = emzoo.fit(PoissonMixture(2), *ROWS["poisson"].data(200), method=method, init={"rates": rates})
    assert fit.params["rates"] == pytest.approx(np.where(np.array(rates) > 5, 9, 2), abs=0.7)


@pytest.mark.parametrize(
    "name",
    ["three-coin", "gaussian-full", "binomial", "latent-class", "regression", "dawid-skene", "hmm-poisson"],
)
@pytest.mark.slow
def test_components_come_in_one_order_for_every_seed_and_method(name):
    row = ROWS[name]
    first, *others = (
        emzoo.fit(row.model, *row.data(150), seed=seed, method=method, starts=8)
        for seed, method in enumerate(["em", "em", "em", "mle", "map-em"])
    )
    for fit in others:
        assert np.mean(fit.predict() == first.predict()) > 0.9
        if fit.method != "map-em":
            assert_same_params(fit.params, first.params, rtol=1e-2, atol=2e-3)


@pytest.mark.slow
def test_the_seed_decides_the_fit():
    first, again, other = (
        emzoo.fit(GaussianMixture(3), load("faithful"), starts=4, seed=s) for s in (5, 5, 6)
    )
    assert_same_params(again.params, first.params, rtol=0, atol=0)
    assert again.history.tolist() == first.history.tolist() != other.history.tolist()


@pytest.mark.parametrize("method", ["em", "map-em", "mle", "map"])
@pytest.mark.parametrize("max_iter", [1, 2, 5])
@pytest.mark.slow
def test_max_iter_is_a_cap(method, max_iter):
    fit = emzoo.fit(PoissonMixture(2), load("london-deaths"), method=method, max_iter=max_iter, starts=4)
    assert fit.n_iter <= max_iter and not fit.converged


@pytest.mark.slow
def test_a_looser_tol_stops_sooner_but_near():
    row, data = ROWS["poisson"], load("london-deaths")
    loose, tight = (emzoo.fit(row.model, data, init=row.truth, tol=t, accelerate=False) for t in (1e-2, 3e-3))
    assert loose.converged and loose.n_iter < tight.n_iter
    assert loose.params["weights"] == pytest.approx([0.3599, 0.6401], abs=0.03)


@pytest.mark.parametrize(
    ("method", "option"),
    [
        ("em", {"guide": "full-rank"}),
        ("em", {"batch_size": 5}),
        ("map-em", {"chains": 2}),
        ("mle", {"accelerate": False}),
        ("map", {"batch_size": 5}),
        ("svi", {"accelerate": False}),
        ("nuts", {"tol": 1e-3}),
        ("exact", {"max_iter": 10}),
        ("exact", {"starts": 10}),
        ("em", {"starts": 5, "init": {"rates": [1, 2]}}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(method, option):
    with pytest.raises(ModelError, match=next(iter(option))):
        emzoo.fit(PoissonMixture(2), [0, 1, 5, 7], method=method, **option)


def test_default_priors_are_weak_on_separated_groups():
    x = np.random.default_rng(0).normal(np.repeat([0, 1e3, 1e6], 200))
    likely, mode = (emzoo.fit(GaussianMixture(3), x, method=method, starts=16) for method in ("em", "map-em"))
    assert_same_params(mode.params, likely.params, rtol=0.05, atol=0.01)


def test_a_given_prior_gives_its_conjugate_mode():
    fit = emzoo.fit(PoissonMixture(1, prior_shape=11, prior_rate=2), [0, 1, 5, 7], method="map-em")
    assert fit.params["rates"] == pytest.approx([(13 + 10) / (4 + 2)])
