import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import emzoo
from emzoo.models import GaussianMixture

RANDOM = np.random.default_rng(0)


def two_levels(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(y)):
        level = pyro.sample("level", dist.Normal(mean, 0.3))
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)


def test_it_is_exact_for_a_normal_posterior():
    fit = emzoo.fit(two_levels, RANDOM.normal(size=50), method="vb")
    exact = (50 / 1.09 + 0.01) ** -0.5
    assert fit.standard_errors("posterior")["mean"] == pytest.approx((50 / 0.09 + 0.01) ** -0.5, rel=0.04)
    assert fit.standard_errors()["mean"] == pytest.approx(exact, rel=0.04)
    assert np.ptp(fit.intervals(by="linear-response")["mean"]) == pytest.approx(2 * 1.96 * exact, rel=0.04)
    assert "by linear response" in fit.summary()


@pytest.mark.slow
def test_with_many_rows_it_has_the_inverse_information():
    x = RANDOM.normal(size=4000) + 3 * (RANDOM.random(4000) < 0.6)
    fit = emzoo.fit(GaussianMixture(2), x, method="vb")

    def loss(v):
        normals = torch.distributions.Normal(v[1:3], v[3:].sqrt())
        return -(normals.log_prob(torch.tensor(x)[:, None]).exp() @ torch.stack([v[0], 1 - v[0]])).log().sum()

    def flat(values):
        return np.r_[values["weights"][0], values["means"].ravel(), values["covariances"].ravel()]

    expected = (
        torch.autograd.functional.hessian(loss, torch.tensor(flat(fit.params))).inverse().diagonal() ** 0.5
    )
    assert_allclose(flat(fit.standard_errors()), expected, rtol=0.06)
    assert (flat(fit.standard_errors("posterior")) < 0.75 * expected.numpy()).all()


def test_a_site_without_a_prior_has_an_error_too():
    def program(y):
        mean, variance = pyro.param("mean", torch.tensor(0.0)), pyro.sample("v", dist.InverseGamma(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, variance.sqrt()), obs=y)

    y = RANDOM.normal(size=400)
    assert emzoo.fit(program, y, method="vb").standard_errors()["mean"] == pytest.approx(
        y.std() / 20, rel=0.04
    )
