"""`vb` keeps a site without a prior as a point."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats
from torch.distributions import constraints

import emzoo

X = np.random.default_rng(0).normal(1, 2, 12)


def test_a_point_variance_beside_a_random_mean_maximises_the_evidence():
    def model(x):
        mean, scale = (
            pyro.sample("mean", dist.Normal(0.0, 1.5)),
            pyro.param("scale", torch.ones(()), constraints.positive),
        )
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, scale), obs=x)

    best = optimize.minimize_scalar(
        lambda s: -stats.multivariate_normal(np.zeros(12), s**2 * np.eye(12) + 2.25).logpdf(X),
        bounds=(0.5, 4),
        options={"xatol": 1e-8},
    )
    found = emzoo.fit(model, X, method="vb")
    assert found.elbo == pytest.approx(-best.fun) and found.params["scale"] == pytest.approx(best.x, rel=1e-5)
    assert np.ptp(found.draws["scale"]) < 1e-12 < np.ptp(found.draws["mean"])


def test_a_point_mean_beside_a_random_variance_maximises_the_evidence():
    def model(x):
        mean, variance = (
            pyro.param("mean", torch.zeros(())),
            pyro.sample("variance", dist.InverseGamma(2.0, 3.0)),
        )
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(mean, variance.sqrt()), obs=x)

    found = emzoo.fit(model, X, method="vb")
    assert found.elbo == pytest.approx(stats.multivariate_t(np.full(12, X.mean()), 1.5, df=4).logpdf(X))


@pytest.mark.slow
def test_a_point_with_a_numerical_update():
    def model(x, counts):
        rate, scale = (
            pyro.sample("rate", dist.Gamma(2.0, 1.0)),
            pyro.param("scale", torch.ones(()), constraints.positive),
        )
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Laplace(0.0, scale), obs=x)
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    found = emzoo.fit(model, X, np.arange(12.0), method="vb")
    assert found.params["scale"] == pytest.approx(np.abs(X).mean(), rel=1e-5)
    assert found.params["rate"] == pytest.approx(68 / 13)
