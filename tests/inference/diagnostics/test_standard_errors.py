"""Standard errors against formulas, a numerical Hessian and simulation."""

import numpy as np
import pytest
from zoo_rows import ROWS, assert_same_params

import emzoo
from emzoo import ModelError
from emzoo.datasets import load
from emzoo.models import GaussianMixture, HiddenMarkov, PoissonMixture, RegressionMixture, ThreeCoin

SIMPLEXES = ("weights", "start", "transitions", "confusion", "colour_probs")


def free_directions(row, name):
    """A basis of the moves that keep probabilities summing to 1 and matrices symmetric: (site, move)."""
    for site, x in row.truth.items():
        for cell in np.ndindex(x.shape):
            move = np.zeros(x.shape)
            move[cell] = 1
            if site in SIMPLEXES or (site, name) == ("probs", "hmm-categorical"):
                move[(*cell[:-1], -1)] -= 1
            elif site == "covariances" and row.model.is_full:
                move = np.tril(move) + np.tril(move, -1).swapaxes(-1, -2)
            if move.any():
                yield site, move


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.slow
def test_errors_invert_the_numerical_hessian(name):
    row, step = ROWS[name], 2e-4
    data = row.data(150, seed=2)
    fit, basis = emzoo.fit(row.model, *data, method="em", init=row.truth), list(free_directions(row, name))
    moves = {site: np.array([m if s == site else 0 * x for s, m in basis]) for site, x in row.truth.items()}

    def height(t):
        return row.log_prob(
            {s: fit.params[s] + np.tensordot(step * t, m, 1) for s, m in moves.items()}, *data
        ).sum()

    axes, top = np.eye(len(basis)), fit.log_likelihood
    bends = np.zeros_like(axes)
    for i, j in zip(*np.tril_indices(len(axes)), strict=True):
        bends[i, j] = bends[j, i] = 2 * top - height(axes[i] + axes[j]) - height(-axes[i] - axes[j])
    information = (bends - bends.diagonal() / 4 - bends.diagonal()[:, None] / 4) / (2 * step**2)
    covariance = np.linalg.inv(information)
    expected = {site: np.sqrt(np.einsum("i...,ij,j...->...", m, covariance, m)) for site, m in moves.items()}
    assert fit.n_params == len(basis)
    assert_same_params(fit.standard_errors(), expected, rtol=0.01)
    for site, errors in fit.standard_errors().items():
        assert errors.shape == fit.params[site].shape and np.isfinite(errors).all()


@pytest.mark.parametrize("method", ["em", "mle"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1, 1.7e9)])
def test_one_normal(method, scale, shift):
    y = load("exercise-9.3")["y"].to_numpy() * scale + shift
    errors = emzoo.fit(GaussianMixture(1), y, method=method).standard_errors()
    expected = {"means": [[y.std() / np.sqrt(15)]], "covariances": [[[y.var() * np.sqrt(2 / 15)]]]}
    assert_same_params(errors, expected, rtol=1e-4, atol=0)


def test_one_line():
    x, y = ROWS["regression"].data(80)
    design = np.c_[np.ones(80), x]
    variance = np.linalg.lstsq(design, y, rcond=None)[1] / 80
    expected = np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())
    errors = emzoo.fit(RegressionMixture(1), x, y).standard_errors()
    assert_same_params(errors, {"intercepts": expected[:1], "slopes": [expected[1:]]}, rtol=1e-4)


def test_a_posterior_mode_counts_its_prior():
    fit = emzoo.fit(PoissonMixture(1, prior_shape=11, prior_rate=2), [0, 1, 5, 7], method="map-em")
    assert fit.standard_errors()["rates"] == pytest.approx([np.sqrt(23) / 6], rel=1e-4)


def test_four_times_the_weight_halves_the_errors():
    row = ROWS["poisson"]
    once, four = (emzoo.fit(row.model, *row.data(99), init=row.truth, sample_weight=[w] * 99) for w in (1, 4))
    halved = {site: x / 2 for site, x in once.standard_errors().items()}
    assert_same_params(four.standard_errors(), halved, rtol=1e-4)


def test_known_labels_give_complete_data_errors():
    fit = emzoo.fit(PoissonMixture(2), [1, 3, 2, 4, 3, 5], labels=[0, 0, 1, 1, 1, 1])
    expected = {"weights": [np.sqrt(2 / 9 / 6)] * 2, "rates": np.sqrt([2 / 2, 3.5 / 4])}
    assert_same_params(fit.standard_errors(), expected, rtol=1e-4)


def test_a_fixed_cell_has_no_error():
    fit = emzoo.fit(PoissonMixture(2), *ROWS["poisson"].data(99), fixed={"rates": [2, np.nan]}, starts=4)
    held, free = fit.standard_errors()["rates"]
    assert held == 0 < free


def test_no_figure_for_what_is_not_identified():
    errors = emzoo.fit(ThreeCoin(), load("three-coin")).standard_errors()
    assert np.isnan([errors[site] for site in ("pi", "p", "q")]).all()


def test_no_figure_on_a_boundary():
    """One sequence starts in one state, so `start` ends at a corner."""
    errors = emzoo.fit(HiddenMarkov(2, "poisson"), load("earthquakes")["count"], starts=8).standard_errors()
    assert np.isnan(errors["start"]).all()
    assert (errors["rates"] > 0).all() and (errors["transitions"] > 0).all()


def test_no_figure_for_a_weight_that_ends_at_zero():
    counts = np.repeat([0, 1, 2, 3, 4], [2, 20, 30, 20, 8])
    errors = emzoo.fit(ROWS["zip"].model, counts).standard_errors()
    assert np.isnan(errors["zero_weight"])
    assert errors["rate"] == pytest.approx(np.sqrt(counts.mean() / 80), rel=1e-3)


def test_hard_em_has_none():
    fit = emzoo.fit(GaussianMixture(2), load("faithful"), method="hard-em", starts=4)
    with pytest.raises(ModelError, match="'em'"):
        fit.standard_errors()


@pytest.mark.slow
def test_95_percent_intervals_cover_the_truth():
    row, covered = ROWS["gaussian-diag"], []
    for seed in range(60):
        fit = emzoo.fit(row.model, *row.data(800, seed), init=row.truth)
        errors = fit.standard_errors()
        covered += [
            (np.abs(fit.params[site] - x) < 1.96 * errors[site]).ravel() for site, x in row.truth.items()
        ]
    assert 0.92 <= np.concatenate(covered).mean() <= 0.98
