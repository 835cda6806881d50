"""Mixed emissions, and a class for each group on flat rows, against brute force."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp
from torch.distributions import constraints

import emzoo
from emzoo.distributions import Columns, HiddenChain


def simplex(name, *shape):
    return pyro.param(name, torch.ones(shape) / shape[-1], constraint=constraints.simplex)


def positive(name, *shape):
    return pyro.param(name, torch.ones(shape), constraint=constraints.positive)


def mixed(x):
    parts = [
        dist.Normal(pyro.param("means", torch.zeros(2)), positive("scale")),
        dist.Categorical(simplex("probs", 2, 3)),
        dist.Poisson(positive("rates", 2)),
    ]
    pyro.sample(
        "x", HiddenChain(simplex("start", 2), simplex("moves", 2, 2), Columns(parts), [len(x)]), obs=x
    )


def steps(n):
    random = np.random.default_rng(0)
    z = np.cumsum(random.random(n) < 0.1) % 2
    x = np.c_[random.normal(2.0 * z), random.binomial(2, 0.2 + 0.5 * z), random.poisson(1 + 4 * z)]
    return np.where(random.random(x.shape) < 0.1, np.nan, x)


@pytest.mark.parametrize("n", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_mixed_emissions_have_closed_forms_and_the_likelihood_of_all_paths(n):
    x = steps(n)
    assert set(emzoo.explain(mixed, x, show=False).updates.values()) == {"closed-form"}
    fit = emzoo.fit(mixed, x)
    p, head = fit.params, x[:9]
    assert np.sort(p["rates"]) == pytest.approx([1, 5], abs=0.4)
    codes = np.nan_to_num(head[:, 1]).astype(int)
    cells = [
        stats.norm.logpdf(head[:, :1], p["means"], p["scale"]),
        np.log(p["probs"].T[codes]) + 0 * head[:, 1:2],
        stats.poisson.logpmf(head[:, 2:], p["rates"]),
    ]
    logs, paths = np.nansum(cells, 0), np.array(list(itertools.product([0, 1], repeat=9)))
    priors = p["start"][paths[:, 0]] * p["moves"][paths[:, :-1], paths[:, 1:]].prod(1)
    assert fit.log_prob(head).sum() == pytest.approx(logsumexp(logs[np.arange(9), paths].sum(1), b=priors))
    assert fit.log_prob(x).sum() == pytest.approx(fit.log_likelihood)


def by_group(group, t, y, expands):
    weights, a, b = simplex("w", 2), pyro.param("a", torch.zeros(2)), pyro.param("b", torch.zeros(2))
    with pyro.plate("groups", int(group.max()) + 1):
        z = pyro.sample("z", dist.Categorical(weights))
    z = (z.expand(*z.shape[:-1], 40) if expands else z)[..., group]
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Poisson((a[z] + b[z] * t).exp()), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("expands", [False, True])
def test_a_class_for_each_group_of_flat_rows(expands):
    random = np.random.default_rng(0)
    group, t = random.integers(40, size=300), random.normal(size=300)
    y = random.poisson(np.exp(np.where(group % 2, 1 + 0.5 * t, -t))).astype(float)
    fit = emzoo.fit(lambda *data: by_group(*data, expands), group, t, y)
    p = fit.params
    logs = np.eye(40)[group].T @ stats.poisson.logpmf(y[:, None], np.exp(p["a"] + p["b"] * t[:, None]))
    assert fit.log_likelihood == pytest.approx(logsumexp(logs, 1, b=p["w"]).sum())
    assert np.sort(p["b"]) == pytest.approx([-1, 0.5], abs=0.2)


def test_a_site_may_lie_outside_the_plate_of_its_latent():
    def program(x):
        weights, means = simplex("w", 2), pyro.param("means", torch.tensor([0.0, 1.0]))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("x", dist.Normal(means[z], 1.0), obs=x)

    x = np.random.default_rng(0).normal(np.arange(60) % 2 * 4)
    fit = emzoo.fit(program, x, starts=1)
    densities = stats.norm.pdf(x[:, None], fit.params["means"]) @ fit.params["w"]
    assert fit.log_likelihood == pytest.approx(np.log(densities).sum())
