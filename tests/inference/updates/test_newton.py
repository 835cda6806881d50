"""Logits and log rates that are affine in the parameters, against Newton's method written out in NumPy."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, log_softmax, logsumexp, softmax
from torch.distributions import constraints

import emzoo
from emzoo.distributions import HiddenChain

random = np.random.default_rng(0)
X = np.c_[np.ones(200), random.normal(size=200), 2000 + 5 * random.normal(size=200)]
LINEAR, EXPOSURE = 0.3 + X[:, 1] - 0.1 * (X[:, 2] - 2000), random.uniform(1, 4, 200)
YES, COUNTS = random.binomial(1, expit(LINEAR)) + 0.0, random.poisson(EXPOSURE * np.exp(LINEAR)) + 0.0
YES[7] = COUNTS[7] = np.nan


def coefficients(name, *shape):
    return pyro.param(name, torch.zeros(shape))


def with_reference(logits):
    return torch.nn.functional.pad(logits, (1, 0))


def regression(law):
    def program(x, exposure, y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", law(x @ coefficients("b", 3), exposure), obs=y)

    return program


LOGISTIC, POISSON = (YES, 0, expit, lambda p: p * (1 - p)), (COUNTS, np.log(EXPOSURE), np.exp, lambda m: m)
CASES = {
    "logits": (lambda linear, _: dist.Bernoulli(logits=linear), *LOGISTIC),
    "sigmoid": (lambda linear, _: dist.Bernoulli(1 / (1 + (-linear).exp())), *LOGISTIC),
    "categorical": (
        lambda linear, _: dist.Categorical(with_reference(linear[:, None]).softmax(-1)),
        *LOGISTIC,
    ),
    "binomial": (lambda linear, _: dist.Binomial(1, logits=linear), *LOGISTIC),
    "exposure": (lambda linear, exposure: dist.Poisson(exposure * linear.exp()), *POISSON),
    "offset": (lambda linear, exposure: dist.Poisson((linear + exposure.log()).exp()), *POISSON),
}


@pytest.mark.parametrize("name", CASES)
def test_a_generalised_linear_model(name):
    law, y, offset, mean, variance = CASES[name]
    assert emzoo.explain(regression(law), X, EXPOSURE, y, show=False).updates == {"b": "newton"}
    b, seen = np.zeros(3), ~np.isnan(y)
    for _ in range(30):
        fitted = mean(X @ b + offset)
        information = (X.T * variance(fitted) * seen) @ X
        b += np.linalg.solve(information, np.nan_to_num(y - fitted) @ X)
    fit = emzoo.fit(regression(law), X, EXPOSURE, y)
    assert_allclose(fit.params["b"], b, rtol=1e-5)
    assert_allclose(fit.standard_errors()["b"], np.sqrt(np.linalg.inv(information).diagonal()), rtol=1e-3)
    assert not fit.findings


@pytest.mark.parametrize(
    "law",
    [lambda x, _: dist.Bernoulli(x.sigmoid().clamp(0.2, 0.8)), lambda x, _: dist.Bernoulli(logits=x.tanh())],
)
def test_another_link_is_not_taken_for_one(law):
    assert emzoo.explain(regression(law), X - [0, 0, 2000], EXPOSURE, YES, show=False).updates == {
        "b": "gradient"
    }


def zero_inflated(x, y):
    g, b = (pyro.sample(name, dist.Normal(0.0, 2.0).expand([2]).to_event(1)) for name in "gb")
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(logits=x @ g))
        pyro.sample("y", dist.Poisson((1 - z) * (x @ b).exp()), obs=y)


INFLATED = random.poisson(np.exp(1 + X[:, 1])) * (1 - np.nan_to_num(YES))


@pytest.mark.parametrize("method", ["em", "map-em"])
def test_structural_zeros(method):
    def height(v):
        zero, rate = expit(X[:, :2] @ v[:2]), np.exp(X[:, :2] @ v[2:])
        prior = stats.norm(0, 2).logpdf(v).sum() * (method == "map-em")
        return np.log(zero * (INFLATED == 0) + (1 - zero) * stats.poisson.pmf(INFLATED, rate)).sum() + prior

    fit = emzoo.fit(zero_inflated, X[:, :2], INFLATED, method=method)
    assert fit.objective[1] == pytest.approx(
        -optimize.minimize(lambda v: -height(v), np.zeros(4)).fun, abs=1e-6
    )


@pytest.mark.parametrize("seed", range(5))
def test_no_step_falls_or_runs_the_program(seed):
    start, runs = dict(zip("gb", 3 * np.random.default_rng(seed).normal(size=(2, 2)), strict=True)), []

    def fit(steps):
        runs.append(0)

        def counted(x, y):
            runs[-1] += 1
            zero_inflated(x, y)

        return emzoo.fit(counted, X[:, :2], INFLATED, init=start, max_iter=steps, tol=0, accelerate=False)

    fit(1)
    assert (np.diff(fit(60).history) > -1e-9).all() and runs[0] == runs[1]


def test_three_classes_from_a_covariate(both_passes):
    def program(x, y):
        g, means = coefficients("g", 2, 2), coefficients("means", 3)
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(logits=with_reference(x @ g)))
            pyro.sample("y", dist.Normal(means[z], 1.0), obs=y)

    x = X[:, :2]
    y = random.normal(4 * (x @ [[0, 0, 0], [0, 1, 2]] + random.gumbel(size=(200, 3))).argmax(1))
    fit = emzoo.fit(program, x, y)
    priors = log_softmax(np.c_[np.zeros(200), x @ fit.params["g"]], 1)
    joint = priors + stats.norm.logpdf(y[:, None], fit.params["means"])
    assert fit.log_likelihood == pytest.approx(logsumexp(joint, 1).sum())
    assert_allclose(x.T @ (softmax(joint, 1) - np.exp(priors)), 0, atol=1e-4)
    assert_allclose(fit.params["means"], [0, 4, 8], atol=0.3)


def test_covariates_on_the_moves_of_a_chain():
    def program(x, y):
        start = pyro.param("start", torch.ones(2) / 2, constraint=constraints.simplex)
        moves = with_reference((x @ coefficients("g", 2, 2))[..., None]).softmax(-1)
        pyro.sample(
            "y",
            HiddenChain(start, moves, dist.Normal(coefficients("means", 2), 1.0), [120, 80], by_step=True),
            obs=y,
        )

    def height(g):
        total, density = 0, stats.norm.pdf(y[:, None], fit.params["means"])
        for t, up in enumerate(expit(x @ g.reshape(2, 2))):
            forward = (fit.params["start"] if t in (0, 120) else forward @ np.c_[1 - up, up]) * density[t]  # noqa: F821
            total, forward = total + np.log(forward.sum()), forward / forward.sum()
        return total

    x, y = X[:, :2], random.normal(3 * np.nan_to_num(YES))
    fit = emzoo.fit(program, x, y)
    assert emzoo.explain(program, x, y, show=False).updates["g"] == "newton"
    assert fit.log_likelihood == pytest.approx(height(fit.params["g"]))
    assert_allclose(optimize.approx_fprime(fit.params["g"].ravel(), height, 1e-6), 0, atol=1e-3)


@pytest.mark.parametrize("kind", ["complete", "one level", "no events"])
def test_separation_is_named(kind):
    x = np.c_[X[:, :2], np.arange(200) < 15]
    y = (
        1.0 * (x[:, 1] > 0)
        if kind == "complete"
        else (COUNTS if kind == "no events" else YES) * (1 - x[:, 2])
    )
    fit = emzoo.fit(regression(CASES["offset" if kind == "no events" else "logits"][0]), x, EXPOSURE, y)
    assert [each.code for each in fit.findings] == ["separation"] and "'b'" in fit.findings[0].message
    assert fit.converged and len(fit.history) < 400 and np.isfinite(fit.params["b"]).all()
