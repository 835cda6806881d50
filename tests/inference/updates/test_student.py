"""Student's t by the EM of its scale mixture, against Peel and McLachlan's step written out."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import digamma, softmax

import emzoo
from emzoo.models import StudentMixture

X = np.random.default_rng(0).standard_t(3, (200, 2)) + 6 * (np.arange(200) % 2)[:, None]
START = {
    "weights": [0.4, 0.6],
    "means": [[1.0, 0], [4, 5]],
    "covariances": [np.eye(2), 2 * np.eye(2)],
    "degrees_of_freedom": [4.0, 8.0],
}


def test_a_step_is_the_textbook_step():
    laws = [stats.multivariate_t(*own) for own in zip(*[*START.values()][1:], strict=True)]
    shares = softmax(np.log(START["weights"]) + np.array([law.logpdf(X) for law in laws]).T, 1)
    fit = emzoo.fit(StudentMixture(2), X, init=START, max_iter=1, tol=0, accelerate=False)
    for k, (law, r) in enumerate(zip(laws, shares.T, strict=True)):
        u = (law.df + 2) / (law.df + ((X - law.loc) @ np.linalg.inv(law.shape) * (X - law.loc)).sum(1))
        mean = (r * u) @ X / (r @ u)
        rest = 1 + r @ (np.log(u) - u) / r.sum() + digamma(law.df / 2 + 1) - np.log(law.df / 2 + 1)
        assert_allclose(fit.params["means"][k], mean)
        assert_allclose(fit.params["covariances"][k], ((X - mean).T * r * u) @ (X - mean) / r.sum())
        df = optimize.brentq(lambda df, rest=rest: np.log(df / 2) - digamma(df / 2) + rest, 0.1, 100)
        assert fit.params["degrees_of_freedom"][k] == pytest.approx(df, rel=1e-5)


def test_a_robust_regression_has_closed_forms():
    def program(x, y):
        b = pyro.param("b", torch.zeros(2))
        scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.StudentT(3.0, b[0] + b[1] * x, scale), obs=y)

    best = optimize.minimize(
        lambda v: -stats.t(3, v[0] + v[1] * X[:, 0], np.exp(v[2])).logpdf(X[:, 1]).sum(), [0, 1, 0]
    )
    assert set(emzoo.explain(program, *X.T, show=False).updates.values()) == {"closed-form"}
    assert emzoo.fit(program, *X.T).log_likelihood == pytest.approx(-best.fun, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_normal_tails_are_no_saddle(seed):
    """One component of these data has its optimum at infinite degrees of freedom."""
    fit = emzoo.fit(StudentMixture(2), emzoo.datasets.load("faithful"), seed=seed)
    assert not fit.findings
    assert fit.params["degrees_of_freedom"][1] > 1e5
    assert np.isfinite(fit.standard_errors()["means"]).all()


def test_hard_em_ends_at_the_maximum_for_its_own_labels():
    fit = emzoo.fit(StudentMixture(2), X, method="hard-em")
    labels, expected = fit.predict(), 0
    for rows in X[labels == 0], X[labels == 1]:

        def loss(v, rows=rows):
            root = np.array([[np.exp(v[2]), 0], [v[3], np.exp(v[4])]])
            return -stats.multivariate_t(v[:2], root @ root.T, np.exp(v[5])).logpdf(rows).sum()

        best = optimize.minimize(loss, [*rows.mean(0), 0, 0, 0, 1])
        expected += len(rows) * np.log(len(rows) / len(X)) - best.fun
    assert fit.converged
    assert fit.n_iter < 200
    assert fit.history[-1] == pytest.approx(expected, abs=1e-5)
