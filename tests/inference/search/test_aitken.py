"""Jumps by the Jacobian end where the likelihood is highest, and never at a saddle."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats

import emzoo
from emzoo.inference.search import aitken
from emzoo.inputs import prepare
from emzoo.models import GaussianMixture, PoissonMixture

DEATHS = np.asarray(emzoo.datasets.load("london-deaths"), float).ravel()
START = {"weights": [0.5, 0.5], "rates": [1.0, 3.0]}


def em_step(point):
    weight, *rates = point
    joint = [weight, 1 - weight] * stats.poisson.pmf(DEATHS[:, None], rates)
    shares = joint / joint.sum(1, keepdims=True)
    return np.r_[shares[:, 0].mean(), DEATHS @ shares / shares.sum(0)]


FIXED_POINT = optimize.root(lambda x: em_step(x) - x, [0.36, 1.26, 2.66], tol=1e-14).x


def vector_at(model, x, **values):
    problem = prepare(model, (x,))[1].problem(priors=False)
    return problem, problem.space.store(
        {name: torch.tensor(np.array(v, float)) for name, v in values.items()}
    )


def test_it_finds_the_rate_at_which_em_converges():
    jacobian = optimize.approx_fprime(FIXED_POINT, em_step, 1e-7)
    weight, *rates = FIXED_POINT
    problem, vector = vector_at(PoissonMixture(2), DEATHS, weights=[weight, 1 - weight], rates=rates)
    found = aitken.contraction(problem, vector.numpy()).powers[0]
    assert abs(np.linalg.eigvals(found)).max() == pytest.approx(np.linalg.eigvals(jacobian).max(), abs=1e-4)


def test_a_slow_fit_ends_at_the_fixed_point_in_fewer_steps(monkeypatch):
    fit = emzoo.fit(PoissonMixture(2), DEATHS, init=START)
    assert_allclose([fit.params["weights"][0], *fit.params["rates"]], FIXED_POINT, atol=1e-6)
    assert fit.converged and (np.diff(fit.history) > -1e-9).all()
    monkeypatch.setattr(aitken, "MOST_WORK", 0)
    assert fit.n_iter < emzoo.fit(PoissonMixture(2), DEATHS, init=START).n_iter


def test_there_is_no_jump_at_a_saddle():
    """Two equal components are a fixed point of EM, from which any difference in their rates grows."""
    problem, vector = vector_at(PoissonMixture(2), DEATHS, weights=[0.5, 0.5], rates=[DEATHS.mean()] * 2)
    assert aitken.contraction(problem, vector.numpy()) is None


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_the_textbook_iteration(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(200, 2)) + [2.5, 1] * (np.arange(200) % 2)[:, None]
    init = {"weights": [0.5, 0.5], "means": [[0, 0], [2.5, 1]], "covariances": np.eye(2)}
    fit, plain = (
        emzoo.fit(GaussianMixture(2, "tied"), x, init=init, **options)
        for options in ({}, {"accelerate": False, "tol": 0, "max_iter": 1500})
    )
    for name, expected in plain.params.items():
        assert_allclose(fit.params[name], expected, atol=1e-6)
