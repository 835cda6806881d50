"""MAP-EM on users' priors: conjugate ones keep the closed form, and the rest take a gradient step."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from user_models import POSITIVE, REAL, SIMPLEX, Case, check_optimum, mix, normal, poisson

import emzoo
from emzoo.models import GaussianMixture

random = np.random.default_rng(3)
Z = random.random(60) < 0.4
X, COUNTS = random.normal(np.where(Z, 4, -1)), random.poisson(np.where(Z, 12, 2))
START = {"w": (SIMPLEX, [0.5, 0.5]), "mu": (REAL, [0, 3]), "s": (POSITIVE, [1.5, 1.5])}


def weights():
    return pyro.sample("w", dist.Dirichlet(torch.tensor([3.0, 2.0])))


def weights_prior(w):
    return stats.beta.logpdf(w[0], 3, 2)


def gaussians(draw, power, prior, gradient=(), **more):
    """`draw` samples the means and `s`, whose `power` is the scale."""

    def program(x):
        w, (mu, s) = weights(), draw()
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(w))
            pyro.sample("x", dist.Normal(mu[z], s[z] ** power), obs=x)

    def likelihood(x, w, mu, s, *_):
        return mix(w, normal(x[:, None], mu, s**power))

    return Case(
        program, (X,), START | more, likelihood, set(gradient), lambda w, *p: weights_prior(w) + prior(*p)
    )


def independent(mean_prior, spread_prior):
    def draw():
        with pyro.plate("components", 2):
            return pyro.sample("mu", mean_prior), pyro.sample("s", spread_prior)

    return draw


def normal_gamma():
    with pyro.plate("components", 2):
        s = pyro.sample("s", dist.Gamma(2.0, 1.0))
        return pyro.sample("mu", dist.Normal(1.0, (0.5 * s).rsqrt())), s


def hierarchical():
    centre, spread = (
        pyro.sample("centre", dist.Normal(0.0, 1.0)),
        pyro.sample("spread", dist.InverseGamma(3.0, 4.0)),
    )
    return independent(dist.Normal(centre, spread.sqrt()), dist.InverseGamma(2.0, 1.0))()


def hierarchical_prior(mu, s, centre, spread):
    top = normal(centre, 0, 1) + stats.invgamma.logpdf(spread, 3, scale=4)
    return top + (normal(mu, centre, np.sqrt(spread)) + stats.invgamma.logpdf(s, 2)).sum()


def rates(link):
    def program(x):
        w, top = weights(), pyro.sample("top", dist.Gamma(40.0, 2.0))
        rate = pyro.sample("rate", dist.Gamma(link(top), 1.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Poisson(rate[pyro.sample("z", dist.Categorical(w))]), obs=x)

    def prior(w, top, rate):
        below = stats.gamma.logpdf(rate, link(torch.tensor(top)).numpy()).sum()
        return weights_prior(w) + stats.gamma.logpdf(top, 40, scale=0.5) + below

    start = {"w": START["w"], "top": (POSITIVE, 15), "rate": (POSITIVE, [3, 9])}
    return Case(
        program,
        (COUNTS,),
        start,
        lambda x, w, _, r: mix(w, poisson(x[:, None], r)),
        {"top", "rate"},
        prior,
        1,
    )


def logistic_normal(x):
    logits = pyro.sample("logits", dist.Normal(torch.tensor([0.0, 1.0]), 0.3).to_event(1))
    rate = pyro.sample("rate", dist.Exponential(0.2).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Poisson(rate[pyro.sample("z", dist.Categorical(logits=logits))]), obs=x)


NORMAL = dist.Normal(0.5, 2.0)
CASES = {
    "inverse-gamma": gaussians(
        independent(NORMAL, dist.InverseGamma(2.0, 1.0)),
        0.5,
        lambda mu, s: (normal(mu, 0.5, 2) + stats.invgamma.logpdf(s, 2)).sum(),
    ),
    "normal-gamma": gaussians(
        normal_gamma, -0.5, lambda mu, s: (normal(mu, 1, (0.5 * s) ** -0.5) + stats.gamma.logpdf(s, 2)).sum()
    ),
    "gamma-on-a-scale": gaussians(
        independent(NORMAL, dist.Gamma(2.0, 1.0)),
        1,
        lambda mu, s: (normal(mu, 0.5, 2) + stats.gamma.logpdf(s, 2)).sum(),
        "s",
    ),
    "log-normal-scale": gaussians(
        independent(NORMAL, dist.LogNormal(0.0, 0.5)),
        1,
        lambda mu, s: (normal(mu, 0.5, 2) + stats.lognorm.logpdf(s, 0.5)).sum(),
        "s",
    ),
    "cauchy-mean": gaussians(
        independent(dist.Cauchy(0.0, 1.0), dist.Gamma(2.0, 1.0)),
        -0.5,
        lambda mu, s: (stats.cauchy.logpdf(mu) + stats.gamma.logpdf(s, 2)).sum(),
        ["mu"],
    ),
    "hierarchical": gaussians(hierarchical, 0.5, hierarchical_prior, centre=(REAL, 0), spread=(POSITIVE, 2)),
    "hyperprior": rates(lambda top: top / 2),
    "clamped-hyperprior": rates(lambda top: 2 + (top - 5).relu() * (19.5 - top).relu() / 20),
    "logistic-normal": Case(
        logistic_normal,
        (COUNTS,),
        {"logits": (REAL, [0, 0]), "rate": (POSITIVE, [3, 9])},
        lambda x, logits, rate: mix(special.softmax(logits), poisson(x[:, None], rate)),
        {"logits"},
        lambda logits, rate: normal(logits, [0, 1], 0.3) + stats.expon.logpdf(rate, scale=5),
    ),
}
CASES["hierarchical"].redundant = 2  # the likelihood does not depend on hyperparameters


@pytest.mark.parametrize("name", CASES)
def test_prior(name):
    check_optimum(CASES[name])


@pytest.mark.parametrize("name", ["normal-gamma", "hierarchical", "hyperprior"])
def test_pyro_finds_the_same_mode(name):
    found = CASES[name].fitted(method="map", init=CASES[name].init)
    assert found.history[-1] == pytest.approx(CASES[name].direct[0], abs=1e-4)


@pytest.mark.parametrize("name", ["hierarchical", "log-normal-scale"])
def test_the_search_needs_no_start(name):
    assert CASES[name].fitted(starts=6).history[-1] > CASES[name].direct[0] - 1e-4


def test_em_ignores_the_priors():
    each = CASES["hierarchical"]
    plain = Case(None, each.data, START, each.likelihood)
    assert each.fitted(method="em", starts=4).log_likelihood == pytest.approx(plain.direct[0], abs=1e-4)


@pytest.mark.parametrize("method", ["map-em", "vb"])
def test_every_parameter_may_be_fixed(method):
    x, params = [-1.0, 0.5, 2.0], {"weights": [1.0], "means": [[0.0]], "covariances": [[[1.0]]]}
    fit = emzoo.fit(GaussianMixture(1), x, fixed=params, method=method)
    assert fit.log_likelihood == pytest.approx(-5.25 / 2 - 1.5 * np.log(2 * np.pi))
