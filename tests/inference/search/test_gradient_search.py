"""The search on models without closed forms: the optimum, in one order, from poor initial values."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import emzoo
from emzoo.models import StudentMixture


def gated(x, y):
    gate = pyro.param("gate", torch.zeros(2))
    means = pyro.param("means", torch.zeros(2))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Bernoulli(logits=gate[0] + gate[1] * x))
        pyro.sample("y", dist.Normal(means[z.long()], 1.0), obs=y)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_components_against_a_reference_logit_are_sorted(seed):
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    y = random.normal(size=200) + 5 * (random.random(200) < 1 / (1 + np.exp(-2 * x)))
    fit = emzoo.fit(gated, x, y, starts=2, seed=seed)
    assert fit.params["means"] == pytest.approx([0, 5], abs=0.3) and fit.params["gate"][1] > 1


def test_degrees_of_freedom_come_back_from_infinity():
    x = np.random.default_rng(1).standard_t(4, 300)
    fit = emzoo.fit(StudentMixture(1), x, init={"degrees_of_freedom": 5e6})
    assert fit.log_likelihood == pytest.approx(stats.t.logpdf(x, *stats.t.fit(x)).sum(), abs=1e-4)


def mixture(component, **initial):
    """Two components of one family, with a `pyro.param` for each argument: positive if it starts at 1."""

    def model(y, *covariates):
        weights = pyro.param("weights", torch.ones(2) / 2, constraint=dist.constraints.simplex)
        supports = {0.0: dist.constraints.real, 1.0: dist.constraints.positive}
        values = [
            pyro.param(name, torch.full((2,), x), constraint=supports[x]) for name, x in initial.items()
        ]
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(weights))
            pyro.sample("y", component(*(x[z] for x in values), *covariates), obs=y)

    return model


def assert_no_worse_than_the_truth(model, first, second, *covariates):
    random = np.random.default_rng(0)
    y = np.where(random.random(400) < 0.5, first.rvs(400, random), second.rvs(400, random))
    densities = [each.pmf(y) if hasattr(each, "pmf") else each.pdf(y) for each in (first, second)]
    fit = emzoo.fit(model, y.astype(float), *covariates, starts=8)
    assert fit.log_likelihood >= np.log(np.mean(densities, 0)).sum() and fit.findings == []


def test_crossing_poisson_regressions_are_told_apart():
    years = np.linspace(1990, 2020, 400)
    model = mixture(lambda a, b, x: dist.Poisson((a + b * x).exp()), a=0.0, b=0.0)
    rates = np.exp(1 + 0.1 * (years - 1990)), np.exp(4 - 0.05 * (years - 1990))
    assert_no_worse_than_the_truth(model, *map(stats.poisson, rates), years)


def test_a_pole_in_a_density_is_no_collapse():
    model = mixture(dist.Gamma, shape=1.0, rate=1.0)
    assert_no_worse_than_the_truth(model, stats.gamma(0.3, scale=1e-6), stats.gamma(40, scale=1e-6))


def test_initial_values_at_which_the_density_overflows():
    model = mixture(dist.Gumbel, loc=0.0, scale=1.0)
    assert_no_worse_than_the_truth(model, stats.gumbel_r(-2000, 30), stats.gumbel_r(-1700, 30))


@pytest.mark.parametrize("unit", [1e-5, 1e4])
@pytest.mark.slow
def test_means_kept_in_order_by_positive_gaps(unit):
    def ordered(y):
        positive = dist.constraints.positive
        first, gaps = (
            pyro.param("first", torch.zeros(1)),
            pyro.param("gaps", torch.ones(3), constraint=positive),
        )
        scale = pyro.param("scale", torch.tensor(1.0), constraint=positive)
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Categorical(torch.ones(4)))
            pyro.sample("y", dist.Normal(torch.cat([first, gaps]).cumsum(0)[z], scale), obs=y)

    y = unit * np.random.default_rng(0).normal(np.repeat([100, 108, 120, 130], 60))
    gaps = emzoo.fit(ordered, y, starts=8).params["gaps"]
    np.testing.assert_allclose(gaps, np.diff(y.reshape(4, -1).mean(1)), rtol=1e-3)
