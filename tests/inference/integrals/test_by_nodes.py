"""Conjugate latents and quadrature, alone and beside a discrete latent, against sums over a fine grid."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, logsumexp
from torch.distributions import constraints

import emzoo

random = np.random.default_rng(1)
GROUP, X = np.arange(20).repeat(8), random.normal(size=160)
B = random.normal(size=20) + 3 * (np.arange(20) % 2)
COUNTS = random.poisson(np.exp(0.5 * B[GROUP] + 0.3 * X)).astype(float)
COUNTS[3] = np.nan
SUCCESSES = random.binomial(5, expit(B[GROUP] - 1.5 + X * random.normal(size=20)[GROUP])).astype(float)
SPREAD = random.normal(1, np.exp(0.4 * B[GROUP]))
U = np.linspace(-14, 14, 5601)


def real(name):
    return pyro.param(name, torch.tensor(0.0))


def positive(name):
    return pyro.param(name, torch.tensor(1.0), constraint=constraints.positive)


def grouped(prior, likelihood):
    def program(group, x, y):
        with pyro.plate("groups", 20):
            b = pyro.sample("b", prior())
        with pyro.plate("rows", len(y)):
            pyro.sample("y", likelihood(b[group], x), obs=y)

    return program


# The program and its data; the grid of b, with the log of each point's width; and both densities in SciPy.
LINE = U, np.log(U[1] - U[0])
HALF_LINE, INTERVAL = (np.exp(U), LINE[1] + U), (expit(U), LINE[1] + np.log(expit(U) * expit(-U)))
CASES = {
    "gamma": (
        grouped(
            lambda: dist.Gamma(positive("p"), positive("q")),
            lambda b, x: dist.Poisson(b * (real("c") * x).exp()),
        ),
        COUNTS,
        HALF_LINE,
        lambda b, p, q, c: (stats.gamma(p, scale=1 / q), stats.poisson(b * np.exp(c * X))),
    ),
    "beta": (
        grouped(lambda: dist.Beta(positive("p"), positive("q")), lambda b, x: dist.Binomial(5, b)),
        SUCCESSES,
        INTERVAL,
        lambda b, p, q: (stats.beta(p, q), stats.binom(5, b)),
    ),
    "inverse gamma": (
        grouped(lambda: dist.InverseGamma(4.0, positive("q")), lambda b, x: dist.Normal(real("c"), b.sqrt())),
        SPREAD,
        HALF_LINE,
        lambda b, q, c: (stats.invgamma(4, scale=q), stats.norm(c, b**0.5)),
    ),
    "log link": (
        grouped(
            lambda: dist.Normal(real("p"), positive("q")),
            lambda b, x: dist.Poisson((b + real("c") * x).exp()),
        ),
        COUNTS,
        LINE,
        lambda b, p, q, c: (stats.norm(p, q), stats.poisson(np.exp(b + c * X))),
    ),
    "logit link": (
        grouped(
            lambda: dist.Normal(0.0, 1.0), lambda b, x: dist.Binomial(5, logits=real("p") + positive("q") * b)
        ),
        SUCCESSES,
        LINE,
        lambda b, p, q: (stats.norm(), stats.binom(5, expit(p + q * b).clip(1e-15, 1 - 1e-15))),
    ),
    "log-normal": (
        grouped(lambda: dist.LogNormal(real("p"), positive("q")), lambda b, x: dist.Normal(1.0, b)),
        SPREAD,
        HALF_LINE,
        lambda b, p, q: (stats.lognorm(q, scale=np.exp(p)), stats.norm(1, b)),
    ),
}
CONJUGATE = ["gamma", "beta", "inverse gamma"]


def log_joint(name, params):
    """[point, group], with each point's width."""
    _, y, (b, log_widths), laws = CASES[name]
    prior, law = laws(b[:, None], **params)
    logs = np.where(np.isnan(y), 0, getattr(law, "logpmf" if hasattr(law.dist, "pmf") else "logpdf")(y))
    return logs.reshape(len(b), 20, 8).sum(2) + (prior.logpdf(b) + log_widths)[:, None]


@cache
def fitted(name):
    return emzoo.fit(CASES[name][0], GROUP, X, CASES[name][1])


@pytest.mark.parametrize("name", CASES)
def test_the_fit_is_the_maximum_of_the_integral(name):
    fit = fitted(name)
    assert fit.converged and not fit.findings and fit.n_params == len(fit.params)
    assert_allclose(fit.log_prob(), logsumexp(log_joint(name, fit.params), 0), atol=2e-5)

    def height(x):
        return logsumexp(log_joint(name, dict(zip(fit.params, x, strict=True))), 0).sum()

    assert_allclose(optimize.approx_fprime(np.array([*fit.params.values()]), height, 1e-6), 0, atol=1e-2)
    text = emzoo.explain(CASES[name][0], GROUP, X, CASES[name][1], show=False).text
    assert (f"exactly, by its conjugate {name} posterior" if name in CONJUGATE else "not exact") in text


@pytest.mark.parametrize("name", CASES)
def test_the_posterior_moments(name):
    fit, b = fitted(name), CASES[name][2][0]
    logs = log_joint(name, fit.params)
    weights = np.exp(logs - logsumexp(logs, 0))
    assert_allclose(fit.predict(), b @ weights, rtol=1e-3, atol=1e-4)
    assert_allclose(fit.predict_sd(), np.sqrt(b**2 @ weights - (b @ weights) ** 2), rtol=5e-3)


@pytest.mark.parametrize("name", ["gamma", "log link"])
def test_mean_field_is_exact_for_one_latent(name):
    fit = emzoo.fit(CASES[name][0], GROUP, X, CASES[name][1], method="vem")
    assert fit.elbo == pytest.approx(fitted(name).log_likelihood, abs=1e-4)


def two_effects(group, x, y):
    with pyro.plate("groups", 20):
        a = pyro.sample("a", dist.Normal(real("p"), positive("q")))
        b = pyro.sample("b", dist.Normal(0.0, positive("r")))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Binomial(5, logits=a[group] + b[group] * x), obs=y)


def test_two_dimensions_and_their_mean_field_bound():
    fit, grid = emzoo.fit(two_effects, GROUP, X + 1, SUCCESSES, method="vem"), np.linspace(-9, 9, 181)
    p, q, r = (fit.params[name] for name in "pqr")
    logits = grid[:, None, None] + grid[:, None] * (X + 1)
    logs = (
        stats.binom.logpmf(SUCCESSES, 5, expit(logits).clip(1e-15, 1 - 1e-15)).reshape(181, 181, 20, 8).sum(3)
    )
    logs += (stats.norm(p, q).logpdf(grid)[:, None] + stats.norm(0, r).logpdf(grid))[..., None] + 2 * np.log(
        0.1
    )
    first = second = np.full((181, 20), -np.log(181))
    for _ in range(200):
        first = (x := np.einsum("abg,bg->ag", logs, np.exp(second))) - logsumexp(x, 0)
        second = (x := np.einsum("abg,ag->bg", logs, np.exp(first))) - logsumexp(x, 0)
    bound = logsumexp(x, 0).sum() - (np.exp(first) * first).sum()
    assert fit.log_likelihood == pytest.approx(logsumexp(logs, (0, 1)).sum(), abs=1e-3)
    assert fit.elbo == pytest.approx(bound, abs=2e-3) and fit.elbo < fit.log_likelihood - 1


def classes(law):
    def program(group, y):
        weights = pyro.param("weights", torch.ones(2) / 2, constraint=constraints.simplex)
        means = pyro.param("means", torch.zeros(2))
        with pyro.plate("groups", 20):
            z = pyro.sample("z", dist.Categorical(weights))
            b = pyro.sample("b", dist.Normal(means[z], positive("q")))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", law(b[group]), obs=y)

    return program


NOISY = B[GROUP] + 2 * np.random.default_rng(2).normal(size=160)
MIXED = {
    "normal": (classes(lambda b: dist.Normal(b, 2.0)), NOISY, stats.norm(U[:, None], 2).logpdf),
    "binomial": (
        classes(lambda b: dist.Binomial(5, logits=b)),
        SUCCESSES,
        stats.binom(5, expit(U[:, None])).logpmf,
    ),
}


def by_state(name, params):
    """[state, point, group]."""
    _, y, density = MIXED[name]
    prior = stats.norm(params["means"][:, None], params["q"]).logpdf(U) + np.log(params["weights"])[:, None]
    return density(y).reshape(-1, 20, 8).sum(2) + (prior + LINE[1])[..., None]


@pytest.mark.parametrize("name", MIXED)
def test_beside_a_discrete_latent(name):
    fit = emzoo.fit(MIXED[name][0], GROUP, MIXED[name][1], fixed={"q": 0.7})
    logs = by_state(name, fit.params)
    weights = np.exp(logs - logsumexp(logs, (0, 1)))
    assert fit.log_likelihood == pytest.approx(logsumexp(logs, (0, 1)).sum(), abs=1e-4)
    assert_allclose(fit.predict_proba(), weights.sum(1).T, atol=1e-5)
    assert_allclose(fit.predict(site="b"), U @ weights.sum(0), atol=1e-4)
    assert_allclose(fit.params["weights"], weights.sum((1, 2)) / 20, atol=1e-3)
    assert fit.params["means"][0] + 1 < fit.params["means"][1]


@pytest.mark.parametrize("name", MIXED)
def test_the_bound_that_parts_the_class_from_the_effect(name):
    params = {"weights": np.array([0.4, 0.6]), "means": np.array([-0.5, 2.0]), "q": 1.0}
    fit, logs = (
        emzoo.fit(MIXED[name][0], GROUP, MIXED[name][1], method="vem", fixed=params),
        by_state(name, params),
    )
    bounds = []
    for start in np.eye(2):
        shares = np.tile(start[:, None], 20)
        for _ in range(300):
            log_q = (x := np.einsum("sug,sg->ug", logs, shares)) - logsumexp(x, 0)
            joint = ((logs - log_q) * np.exp(log_q)).sum(1)
            shares = np.exp(joint - logsumexp(joint, 0))
        bounds.append(logsumexp(joint, 0))
    assert fit.elbo == pytest.approx(np.max(bounds, 0).sum(), abs=1e-3) and fit.elbo < fit.log_likelihood


def test_crossed_effects_under_a_link_are_refused():
    def program(group, item, y):
        with pyro.plate("groups", 20):
            a = pyro.sample("a", dist.Normal(0.0, positive("q")))
        with pyro.plate("items", 8):
            b = pyro.sample("b", dist.Normal(0.0, positive("r")))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Binomial(5, logits=a[group] + b[item]), obs=y)

    with pytest.raises(
        emzoo.ModelError, match="'a' and 'b' cannot be integrated out.* 28 of its cells.*'svi'"
    ):
        emzoo.fit(program, GROUP, np.arange(160) % 8, SUCCESSES)
